// Usage for any time range: full hours are read from the projection, and partial hours from the events.
import { addLeaseUsage, addUsage, HOUR_MS } from "../../events/usage-totals.ts";
import type { UsageTotals } from "../../events/usage-totals.ts";
import { compareStrings } from "../../platform/collections/ranked-list.ts";
import type { Result } from "../../protocol/operations.ts";
import { readEvents, serializeTime } from "./events.ts";
import { iteratePages } from "../rpc/pages.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { createInputError } from "../rpc/arguments.ts";

/** The length of the ISO time prefix that identifies each period. `START_OF_TIME` supplies the remainder. */
const PERIODS = { hour: 13, day: 10, month: 7, total: 0 };
const START_OF_TIME = "0000-01-01T00:00:00.000Z";

export interface UsageQuery {
  readonly tenantId?: string | undefined;
  /** A lease is counted at its end time. `since` is inclusive, and `until` is exclusive. */
  readonly since?: Date | string | undefined;
  readonly until?: Date | string | undefined;
  /** In UTC. Default: `total`, one row for each tenant. */
  readonly period?: keyof typeof PERIODS | undefined;
}

export interface UsageEntry extends UsageTotals {
  readonly tenantId: string;
  /** Null for the total. */
  readonly periodStartUtc: string | null;
  /** The elapsed time of open leases, reported in the current period. It is not included in `heldMs`. */
  runningMs: number;
}

async function parseTime(field: string, time: Date | string | undefined, defaultMs: number): Promise<number> {
  if (time === undefined) return defaultMs;
  // Imported lazily, so that a client loads zod only if it queries usage.
  const { instant } = await import("../../protocol/fields.ts");
  const parsed = instant.safeParse(serializeTime(field, time));
  if (!parsed.success) throw createInputError(`${field}: ${parsed.error.issues[0]!.message}`);
  return Date.parse(parsed.data);
}

/** Sorted by period, then by tenant. */
export async function queryUsage(rpcClient: RpcClient, query: UsageQuery): Promise<UsageEntry[]> {
  const { period = "total", since: _since, until: _until, ...filter } = query;
  if (!Object.hasOwn(PERIODS, period)) {
    throw createInputError(`period: must be one of ${Object.keys(PERIODS).join(", ")}`);
  }
  const since = await parseTime("since", query.since, -Infinity);
  const until = await parseTime("until", query.until, Infinity);
  const entries = new Map<string, UsageEntry>();
  const getEntry = (tenantId: string, at: string): UsageEntry => {
    const periodStartUtc =
      period === "total" ? null : at.slice(0, PERIODS[period]) + START_OF_TIME.slice(PERIODS[period]);
    const key = `${periodStartUtc} ${tenantId}`;
    const empty = { tenantId, periodStartUtc, leases: 0, waitedMs: 0, heldMs: 0, workMs: 0, runningMs: 0 };
    return entries.getOrInsert(key, empty);
  };
  const buildFilter = (from: number, to: number): { since?: string; until?: string } => {
    const [start, end] = [from, to].map((ms) => (Number.isFinite(ms) ? new Date(ms).toISOString() : undefined));
    return { ...filter, since: start, until: end };
  };
  async function* readHours(from: number, to: number): AsyncGenerator<Result<"usage">["entries"][number]> {
    for await (const rows of iteratePages((paging) => rpcClient.call("usage", { ...buildFilter(from, to), ...paging })))
      yield* rows;
  }

  const firstHour = Math.min(Math.ceil(since / HOUR_MS) * HOUR_MS, until);
  const lastHour = Math.max(Math.floor(until / HOUR_MS) * HOUR_MS, firstHour);
  if (firstHour < lastHour) {
    for await (const row of readHours(firstHour, lastHour)) {
      const entry = getEntry(row.tenantId, row.hourUtc);
      addUsage(entry, row, row.leases);
      entry.runningMs += row.runningMs;
    }
  }
  for (const [from, to] of [
    [since, firstHour],
    [lastHour, until],
  ] as const) {
    if (from >= to) continue;
    const types = ["LeaseReleased", "LeaseExpired", "LeaseLost"] as const;
    for await (const { data, at } of readEvents(rpcClient, { ...buildFilter(from, to), types }))
      addLeaseUsage(getEntry(data.tenantId, at), data);
    const now = Date.now();
    if (now < from || now >= to) continue;
    for await (const { tenantId, hourUtc, runningMs } of readHours(from - (from % HOUR_MS), to)) {
      if (runningMs > 0) getEntry(tenantId, hourUtc).runningMs += runningMs;
    }
  }
  return [...entries].sort(([a], [b]) => compareStrings(a, b)).map(([, entry]) => entry);
}
