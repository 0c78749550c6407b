// The filters that `execution list`, `cancel` and `retry` share.
import type { Command } from "commander";
import type { ExecutionQuery } from "../../sdk/client/pool.ts";

export interface ExecutionFilterFlags {
  readonly pipeline?: string;
  readonly instance?: string;
  readonly parent?: string;
}

export function addExecutionFilterOptions(command: Command): Command {
  return command
    .option("--pipeline <name>", "only this pipeline")
    .option("--instance <name>", "only this instance")
    .option("--parent <execution>", "only the children of this execution");
}

export function toExecutionFilter(
  flags: ExecutionFilterFlags,
): Pick<ExecutionQuery, "pipeline" | "instance" | "parentExecutionId"> {
  return { pipeline: flags.pipeline, instance: flags.instance, parentExecutionId: flags.parent };
}
