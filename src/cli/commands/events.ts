import { InvalidArgumentError } from "commander";
import type { Command } from "commander";
import { eventTypes } from "../../events/catalog.ts";
import type { EventType } from "../../events/catalog.ts";
import type { PoolEvent } from "../../events/envelope.ts";
import { addPeriodOptions, addReadOptions, addCommand } from "../common/options.ts";
import type { PeriodFlags } from "../common/options.ts";
import { streamLine } from "../common/output.ts";
import { Pool } from "../../sdk/client/pool.ts";
import { createPoolAction } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";

const POSITION_CHARS = 6;
const TYPE_CHARS = Math.max(...eventTypes.map((type) => type.length));

interface EventsFlags extends TenantFlags, PeriodFlags {
  readonly type?: EventType[];
  readonly after?: string;
  readonly payloads?: boolean;
  readonly follow?: boolean;
}

function parseEventTypes(text: string, previous: readonly EventType[] = []): EventType[] {
  const names = text.split(",").map((name) => name.trim()) as EventType[];
  if (names.every((name) => eventTypes.includes(name))) return [...previous, ...names];
  throw new InvalidArgumentError(`The types are ${eventTypes.join(", ")}.`);
}

/** Quotes everything except a simple token, so that a value cannot be mistaken for another field. */
function formatValue(value: unknown): string {
  return typeof value === "string" && /^[\w.:#-]+$/.test(value) ? value : JSON.stringify(value);
}

function formatEventLine({ position, at, type, data, payload, actor }: PoolEvent): string {
  const fields = Object.entries({ ...data, ...payload, by: actor.name })
    .filter(([, value]) => value !== null && value !== undefined)
    .map(([name, value]) => `${name}=${formatValue(value)}`);
  return [String(position).padStart(POSITION_CHARS), at, type.padEnd(TYPE_CHARS), fields.join(" ")].join("  ");
}

async function printEvents(pool: Pool, flags: EventsFlags): Promise<void> {
  const { tenant: tenantId, type: types, after, since, until, payloads, follow } = flags;
  for await (const event of pool.events({ tenantId, types, after, since, until, payloads, follow })) {
    await streamLine(flags.json ? JSON.stringify(event) : formatEventLine(event));
  }
}

export function addEvents(program: Command): void {
  const command = addCommand(program, "events", "print the pool's history, one event per line", "tenant");
  addPeriodOptions(command)
    .option("--type <types>", "only these types, separated by commas", parseEventTypes)
    .option("--after <cursor or now>", "continue after an event's cursor, which --json shows")
    .option("--payloads", "add inputs, outputs, errors, state values and metadata")
    .option("--follow", "wait for new events until Ctrl-C");
  addReadOptions(
    command,
    "events --pool etl --after now --follow",
    "events --pool etl --type LeaseExpired,LeaseLost --since 2027-01-31 --json",
  ).action(createPoolAction(printEvents));
}
