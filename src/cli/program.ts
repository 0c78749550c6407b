// The `leasehold` command. Subcommands import their dependencies lazily, to keep startup fast.
import { createRequire } from "node:module";
import { Command, CommanderError } from "commander";
import { EXIT_FAILED, EXIT_USAGE, UsageError } from "./common/exit.ts";
import { printDiagnostic, escapeLinesForTerminal } from "./common/output.ts";
import { addAudit } from "./commands/audit.ts";
import { addPauseAndResume } from "./commands/pause.ts";
import { addContainer } from "./commands/container.ts";
import { addControllers } from "./commands/controllers.ts";
import { addDev, addServe } from "./commands/serve.ts";
import { addEvents } from "./commands/events.ts";
import { addExecution } from "./commands/execution.ts";
import { addLedger } from "./commands/ledger.ts";
import { addLogs } from "./commands/logs.ts";
import { addMembers } from "./commands/members.ts";
import { addNatsConfig } from "./commands/nats-config.ts";
import { addPool } from "./commands/pool.ts";
import { addProjections } from "./commands/projections.ts";
import { addQueue } from "./commands/queue.ts";
import { addRun } from "./commands/run.ts";
import { addSchedule } from "./commands/schedule.ts";
import { addState } from "./commands/state.ts";
import { addExecutionControl } from "./commands/execution-control.ts";
import { addSubmit } from "./commands/submit.ts";
import { addTenant } from "./commands/tenant.ts";
import { addTokens } from "./commands/tokens.ts";
import { addUsage } from "./commands/usage.ts";

const GROUPS = {
  "Run:": [addDev, addServe, addRun, addNatsConfig],
  "Operate a running pool:": [
    addPool,
    addSubmit,
    addQueue,
    addExecution,
    addLogs,
    addExecutionControl,
    addPauseAndResume,
    addSchedule,
    addMembers,
    addContainer,
    addState,
    addEvents,
    addUsage,
    addTenant,
    addControllers,
    addTokens,
  ],
  "Work on a ledger, with or without a controller:": [addAudit, addLedger, addProjections],
};

export function reportError(error: unknown): void {
  const { code, message = String(error) } = Object(error) as Partial<NodeJS.ErrnoException>;
  // The message of a system error already begins with its code.
  printDiagnostic(code === undefined ? `error: ${message}` : `error (${code}): ${message.replace(`${code}: `, "")}`);
  process.exitCode = error instanceof UsageError ? EXIT_USAGE : EXIT_FAILED;
}

export function createProgram(): Command {
  const { version } = createRequire(import.meta.url)("leasehold/package.json") as { version: string };
  const program = new Command("leasehold")
    .description("Lends a pool of worker processes to many tenants, fairly and one tenant at a time.")
    .version(version)
    // Otherwise a value such as `--input -V` would be parsed as an option of the top-level command.
    .enablePositionalOptions()
    .showHelpAfterError("(add --help to see the options)")
    .configureOutput({ outputError: (text, write) => write(escapeLinesForTerminal(text)) })
    .exitOverride();
  for (const [heading, adders] of Object.entries(GROUPS)) {
    for (const add of adders) add(program.commandsGroup(heading));
  }
  return program.commandsGroup("Help:").helpCommand(true);
}

/** Never rejects: a failure is printed to standard error and sets the exit code. */
export async function runCommand(args: readonly string[]): Promise<void> {
  try {
    await createProgram().parseAsync(args, { from: "user" });
  } catch (error) {
    if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : EXIT_USAGE;
    else reportError(error);
  }
}
