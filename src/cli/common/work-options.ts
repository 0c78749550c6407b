// The flags that describe an execution, shared by `submit` and `schedule ensure`.
import { InvalidArgumentError } from "commander";
import type { Command } from "commander";
import type { Submission } from "../../sdk/client/pool.ts";
import { parseDuration, parseJsonArgument, parseInteger } from "./values.ts";
import type { JsonArgument } from "./values.ts";

const CLASS_NAMES = ["interactive", "batch"];

type SameNameField = "pipeline" | "pipelineName" | "instance" | "poolKey" | "dedupeKey" | "retries";

export interface WorkFlags extends Partial<Pick<Submission, SameNameField>> {
  readonly input?: JsonArgument;
  readonly class?: number;
  readonly delay?: number;
  readonly leaseTtl?: number;
}

export function formatExecutionClass(executionClass: number): string {
  return CLASS_NAMES[executionClass] ?? String(executionClass);
}

function parseExecutionClass(text: string): number {
  if (CLASS_NAMES.includes(text)) return CLASS_NAMES.indexOf(text);
  if (/^-?\d{1,9}$/.test(text)) return Number(text);
  throw new InvalidArgumentError("Specify interactive, batch or an integer.");
}

export function addWorkOptions(command: Command): Command {
  return command
    .option("--pipeline <name>", "the pipeline to run")
    .option("--pipeline-name <text>", "a display name")
    .option("--input <json>", "the input", parseJsonArgument)
    .option("--class <class>", "interactive goes before the tenant's batch work (default: batch)", parseExecutionClass)
    .option("--instance <name>", "the instance whose state it uses; an instance runs one execution at a time")
    .option("--pool-key <key>", "run only on members that have this key")
    .option("--dedupe-key <key>", "join waiting work of the tenant that has the same key, instead of adding more")
    .option("--delay <duration>", "delay before it is queued", parseDuration)
    .option("--lease-ttl <duration>", "how long one attempt may take (default: the pool's)", parseDuration)
    .option("--retries <n>", "further attempts after a failure (default: the pool's)", parseInteger);
}

export function buildSubmission(flags: WorkFlags): Partial<Submission> {
  const { pipeline, pipelineName, instance, poolKey, dedupeKey, retries } = flags;
  const renamed = { executionClass: flags.class, delayMs: flags.delay, leaseTtlMs: flags.leaseTtl };
  return { pipeline, pipelineName, input: flags.input?.value, instance, poolKey, dedupeKey, retries, ...renamed };
}
