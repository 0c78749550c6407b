// Builds the timeline of recent leases from their grant and end events. A live page requests nearly the same range each
// second, so the last range is cached and only new events are read.
import { findLastEventBefore, hasHistory, readEventAt, readEvents } from "../../storage/ledger/lookups.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import { EMPTY_HEAD, toHead } from "../../storage/ledger/ledger.ts";
import type { Head, Ledger } from "../../storage/ledger/ledger.ts";
import type { LeaseInterval, Timeline } from "./types.ts";

/** Above either limit the timeline covers less time, so that its cost is independent of the pool's event rate. */
const MAX_EVENTS = 50_000;
const MAX_INTERVALS = 1_500;

interface IntervalEntry {
  readonly position: number;
  readonly interval: LeaseInterval;
}

interface CachedRange {
  readonly pool: string;
  readonly after: number;
  readonly head: Head;
  readonly entries: readonly IntervalEntry[];
}

function parseInterval(event: LedgerEvent): LeaseInterval | undefined {
  const { type, at: time, data } = event;
  if (!("attempt" in data && "token" in data)) return undefined;
  const { token, memberId, tenantId, executionId } = data;
  if (executionId === null) return undefined;
  const lease = { token, memberId, tenantId, executionId };
  if ("heldMs" in data)
    return { ...lease, start: time - data.heldMs - (data.unbilledMs ?? 0), end: time, outcome: data.outcome };
  // The further leases of a batch have not started at their grant. Each gets its bar when it ends.
  return type === "LeaseGranted" && data.batchToken === undefined
    ? { ...lease, start: time, end: null, outcome: null }
    : undefined;
}

export class TimelineReader {
  readonly #ledger: Ledger;
  #cache: CachedRange | undefined;

  constructor(ledger: Ledger) {
    this.#ledger = ledger;
  }

  /** Covers `spanMs` up to the time `to`. No event occurred between `last` and `to`. */
  async readTimeline(pool: string, last: LedgerEvent, to: number, spanMs: number): Promise<Timeline> {
    const before = (await findLastEventBefore(this.#ledger, pool, to - spanMs, last)).position;
    const after = Math.max(before, last.position - MAX_EVENTS);
    // For a pool that is younger than `spanMs`, the timeline starts at its first retained event.
    const first = Math.max((await this.#ledger.readStart(pool)).position + 1, after);
    const firstAt = (await readEventAt(this.#ledger, pool, first))!.at;
    let from = Math.max(to - spanMs, firstAt);

    const byToken = new Map<number, LeaseInterval>();
    for (const { position, interval } of await this.#readEntries(pool, after, last.position)) {
      if (position <= last.position) byToken.set(interval.token, interval);
    }
    const bars = [...byToken.values()].sort((a, b) => (a.end ?? to) - (b.end ?? to));
    const dropped = bars.splice(0, bars.length - MAX_INTERVALS).at(-1);
    from = Math.min(Math.max(from, dropped?.end ?? from), to - 1);
    return { from, to, isCut: after > before || dropped !== undefined, bars };
  }

  async #readEntries(pool: string, after: number, last: number): Promise<readonly IntervalEntry[]> {
    const cache = this.#cache;
    const isCacheUsable =
      cache?.pool === pool &&
      cache.after <= after &&
      after <= cache.head.position &&
      (await hasHistory(this.#ledger, pool, cache.head));
    const entries = isCacheUsable ? cache.entries.filter(({ position }) => position > after) : [];
    let head = isCacheUsable ? cache.head : EMPTY_HEAD;
    for await (const events of readEvents(this.#ledger, pool, Math.max(after, head.position), last)) {
      for (const event of events) {
        const interval = parseInterval(event);
        if (interval !== undefined) entries.push({ position: event.position, interval });
      }
      head = toHead(events.at(-1)!);
    }
    this.#cache = { pool, after, head, entries };
    return entries;
  }
}
