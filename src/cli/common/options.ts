// Options that many commands share.
import { Option } from "commander";
import type { Command } from "commander";
import { parseNotedHead } from "../../audit/noted-head.ts";
import { parseTime } from "./values.ts";

export const DEFAULT_DATA_DIR = ".leasehold";

export const createPoolOption = (description: string): Option =>
  new Option("--pool <name>", description).env("LEASEHOLD_POOL");

/** Factories, because each command needs its own `Option`. */
const SHARED_OPTIONS = {
  data: () => new Option("--data <dir>", "the data directory").env("LEASEHOLD_DATA").default(DEFAULT_DATA_DIR),
  ledger: () =>
    new Option(
      "--ledger <file or URL>",
      "a file, or a postgres:// or kurrentdb:// URL (default: ledger.db in the data directory)",
    ).env("LEASEHOLD_LEDGER"),
  nats: () =>
    new Option(
      "--nats <url>",
      "the broker (default: LEASEHOLD_NATS_URL, or the one that `leasehold dev` recorded in the data directory)",
    ),
  pool: () => createPoolOption("the pool"),
  optionalPool: () => createPoolOption("the pool; optional if there is only one"),
  tenant: () => new Option("--tenant <id>", "the tenant"),
  requiredTenant: () => new Option("--tenant <id>", "the tenant").makeOptionMandatory(),
  json: () => new Option("--json", "print JSON instead of a table"),
  actor: () =>
    new Option("--actor <name>", "the actor to record in the ledger (default: your user name)").env("LEASEHOLD_ACTOR"),
  head: () =>
    new Option("--head <position:hash>", "a head noted earlier, which the history must contain").argParser(
      parseNotedHead,
    ),
};
type SharedOption = keyof typeof SHARED_OPTIONS;

export function addOptions(command: Command, ...names: SharedOption[]): Command {
  return names.reduce((each, name) => each.addOption(SHARED_OPTIONS[name]()), command);
}

/** Returns the new subcommand of `parent`. */
export function addCommand(parent: Command, usage: string, description: string, ...options: SharedOption[]): Command {
  return addOptions(parent.command(usage).description(description), ...options);
}

export function addExamples(command: Command, ...examples: string[]): Command {
  const lines = examples.map((example) => `  leasehold ${example}`);
  return command.addHelpText("after", `\nExample${lines.length > 1 ? "s" : ""}:\n${lines.join("\n")}`);
}

/** Adds the common options and the examples of a command that reads from a running pool. */
export function addReadOptions(command: Command, ...examples: string[]): Command {
  return addExamples(addOptions(command, "optionalPool", "json", "nats", "data"), ...examples);
}

/** Like `addReadOptions`, for a command that changes a running pool. */
export function addWriteOptions(command: Command, ...examples: string[]): Command {
  return addReadOptions(addOptions(command, "actor"), ...examples);
}

export interface PeriodFlags {
  readonly since?: string | undefined;
  readonly until?: string | undefined;
}

export function addPeriodOptions(command: Command): Command {
  return command
    .option("--since <time>", "from this date in UTC, or this time with its zone", parseTime)
    .option("--until <time>", "up to this date or time, exclusive", parseTime);
}
