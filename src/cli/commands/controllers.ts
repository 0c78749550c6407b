import type { Command } from "commander";
import { LeaseholdError } from "../../protocol/errors.ts";
import { formatFault } from "../../protocol/controller-list.ts";
import type { ControllerReport } from "../../protocol/controller-list.ts";
import { EXIT_FAILED } from "../common/exit.ts";
import { connectRuntime } from "../common/connection.ts";
import type { ConnectionFlags } from "../common/connection.ts";
import { addExamples, addCommand } from "../common/options.ts";
import { printRows } from "../common/output.ts";
import type { JsonFlag } from "../common/output.ts";

const NO_CONTROLLER_MESSAGE =
  "no controller answered; start `leasehold serve`, or see in its log or its /readyz whether the broker rejects it";

/** During a rolling upgrade, a controller of the previous release answers without `faults`. */
function formatProblems({ problem, faults = [] }: Partial<ControllerReport>): string | null {
  const messages = new Set([problem ?? [], faults.map(formatFault)].flat());
  return messages.size === 0 ? null : [...messages].join("; ");
}

async function listControllers(flags: ConnectionFlags & JsonFlag): Promise<void> {
  const { listControllers } = await import("../../sdk/client/list-controllers.ts");
  const runtime = await connectRuntime(flags);
  const reports = await listControllers(runtime).finally(() => runtime.transport.close());
  if (reports.length === 0) throw new LeaseholdError("unavailable", NO_CONTROLLER_MESSAGE);
  printRows(flags, reports, {
    CONTROLLER: (report) => report.controllerId,
    HOST: (report) => report.host,
    LEADS: (report) => report.leads,
    FOLLOWS: (report) => report.follows,
    PROBLEM: formatProblems,
  });
  if (reports.some(({ problem }) => problem !== null)) process.exitCode = EXIT_FAILED;
}

export function addControllers(program: Command): void {
  const description = "list the controllers that answer; fails if none does, or if one has a problem";
  const command = addCommand(program, "controllers", description, "json", "nats", "data");
  addExamples(command, "controllers").action(listControllers);
}
