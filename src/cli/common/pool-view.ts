// `--at`: the same queries on a live pool or on its past state.
import { Option, InvalidArgumentError } from "commander";
import type { Command } from "commander";
import type { PositionOrTime, PastPool, PastPoolOptions } from "../../audit/time-travel.ts";
import { instant } from "../../protocol/fields.ts";
import { addReadOptions, addOptions } from "./options.ts";
import { withPool } from "./connection.ts";
import type { TenantFlags } from "./connection.ts";
import { printDiagnostic } from "./output.ts";

export type PoolView = Omit<PastPool, "position" | "atUtc">;

export interface ViewFlags extends TenantFlags {
  readonly at?: PositionOrTime;
  readonly ledger?: string;
}

/** Parses `--at`. */
export function parsePositionOrTime(text: string): PositionOrTime {
  if (/^[1-9]\d{0,14}$/.test(text)) return { position: Number(text) };
  if (instant.safeParse(text).success) return { time: Date.parse(text) };
  throw new InvalidArgumentError("Specify a position from 1, or a time with its zone, such as 2027-01-31T09:00:00Z.");
}

/** Like `addReadOptions`, for a command that supports `--at`. */
export function addViewOptions(command: Command, ...examples: string[]): Command {
  const at = new Option("--at <position or time>", "as it was then, read from the ledger").argParser(
    parsePositionOrTime,
  );
  return addReadOptions(addOptions(command.addOption(at), "ledger"), ...examples);
}

export async function withView(
  flags: ViewFlags,
  action: (pool: PoolView) => Promise<void>,
  options: PastPoolOptions = {},
): Promise<void> {
  if (flags.at === undefined) return withPool(flags, action);
  const { withPoolAt } = await import("../../audit/time-travel.ts");
  return withPoolAt({ ...flags, ...options }, flags.at, (past) => {
    printDiagnostic(`as of position ${past.position}, ${past.atUtc}`);
    return action(past);
  });
}
