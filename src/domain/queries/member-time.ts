// Each tenant's member time in the current hour and the previous one, summed from the usage rows in small steps.
import type { PoolState } from "../../../projections/pool-state.ts";
import { joinKey } from "../../../projections/tables.ts";
import { Usage } from "../../../projections/usage.ts";
import { HOUR_MS } from "../../events/usage-totals.ts";
import { formatIsoTime } from "./page.ts";
import type { RunningUsageRow } from "./running-usage.ts";

/** About 2 ms of reads from the checkpoint store. */
const ROWS_PER_STEP = 256;
/** A sum is reused for this multiple of the time that it took. One that took a single step is never reused. */
const CACHE_FACTOR = 20;
/** The time that a sum took includes its waits behind other requests. */
const MAX_CACHE_MS = 30_000;

export interface MemberTime {
  readonly sinceAt: number;
  readonly asOf: number;
  readonly msByTenant: ReadonlyMap<string, number>;
  readonly totalMs: number;
}

interface SharedSum {
  readonly steps: Generator<void, MemberTime>;
  result?: MemberTime;
  expiresAt: number;
}

const sharedSums = new WeakMap<PoolState, SharedSum>();

function* sumMemberTime(
  { usage: { table } }: PoolState,
  asOf: number,
  runningRows: readonly RunningUsageRow[],
): Generator<void, MemberTime> {
  const sinceAt = asOf - (asOf % HOUR_MS) - HOUR_MS;
  const msByTenant = new Map(runningRows.map(({ tenantId, runningMs }) => [tenantId, runningMs]));
  let totalMs = runningRows.reduce((sum, { runningMs }) => sum + runningMs, 0);
  const seenKeys = new Set<string>();
  // The current hour first: its changed rows are listed first, which keeps them close in time to `runningRows`.
  for (const hourAt of [sinceAt + HOUR_MS, sinceAt]) {
    for (const key of table.scanKeys(Usage.PREFIX + joinKey(formatIsoTime(hourAt), ""))) {
      if (seenKeys.has(key)) continue;
      const { tenantId, heldMs } = table.get(key)!;
      msByTenant.set(tenantId, (msByTenant.get(tenantId) ?? 0) + heldMs);
      totalMs += heldMs;
      if (seenKeys.add(key).size % ROWS_PER_STEP === 0) yield;
    }
  }
  return { sinceAt, asOf, msByTenant, totalMs };
}

/** Concurrent calls share one sum. Each yields after a step, and is resumed with the current time. */
export function* readMemberTime(
  state: PoolState,
  now: number,
  listRunningRows: () => readonly RunningUsageRow[],
): Generator<void, MemberTime, number> {
  let sum = sharedSums.get(state);
  if (sum === undefined || now >= sum.expiresAt) {
    sum = { steps: sumMemberTime(state, now, listRunningRows()), expiresAt: now + MAX_CACHE_MS };
    sharedSums.set(state, sum);
  }
  while (sum.result === undefined) {
    const step = sum.steps.next();
    if (!step.done) now = yield;
    else {
      sum.result = step.value;
      sum.expiresAt = now + Math.min(CACHE_FACTOR * (now - step.value.asOf), MAX_CACHE_MS);
    }
  }
  return sum.result;
}
