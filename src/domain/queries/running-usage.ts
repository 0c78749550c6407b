// The time of open leases, as a field of the current hour's usage rows.
import type { PoolState } from "../../../projections/pool-state.ts";
import { joinKey } from "../../../projections/tables.ts";
import { HOUR_MS, createUsageRow } from "../../events/usage-totals.ts";
import type { UsageRow } from "../../events/usage-totals.ts";
import { getRunningMs } from "../commands/billing.ts";
import type { LeaseHeartbeats } from "../commands/billing.ts";
import { formatIsoTime } from "./page.ts";

export interface RunningUsageRow extends UsageRow {
  runningMs: number;
}

/** In the store's order, which is by UTF-8 bytes. */
function compareKeys(a: string, b: string): number {
  return Buffer.compare(Buffer.from(a), Buffer.from(b));
}

function getRowKey({ hourUtc, tenantId }: UsageRow): string {
  return joinKey(hourUtc, tenantId);
}

/** One row for each tenant that has an open lease, with only `runningMs` filled in. */
export function getRunningUsage(
  { leases, settings }: PoolState,
  heartbeats: LeaseHeartbeats,
  now: number,
  tenantFilter: string | undefined,
): RunningUsageRow[] {
  const hourUtc = formatIsoTime(now - (now % HOUR_MS));
  const rows = new Map<string, RunningUsageRow>();
  for (const lease of leases.listLeases()) {
    const { tenantId } = lease;
    if ((tenantFilter ?? tenantId) !== tenantId || !leases.batches.isFirst(lease)) continue;
    const row = rows.getOrInsertComputed(tenantId, () => ({ ...createUsageRow(tenantId, hourUtc), runningMs: 0 }));
    const runningMs = getRunningMs(lease, heartbeats.getLastHeartbeatAt(lease), now, settings.pool.heartbeatMs);
    row.runningMs += Math.max(0, runningMs - leases.batches.getBilledMs(lease));
  }
  return [...rows.values()].sort((a, b) => compareKeys(a.tenantId, b.tenantId));
}

/** Merges two sorted lists of rows. `storedRows` begin after `afterKey`, and so does the result. Bare keys pass through. */
export function* mergeRunningUsage(
  storedRows: Iterable<UsageRow | string>,
  runningRows: readonly RunningUsageRow[],
  afterKey: string,
): Generator<RunningUsageRow | string> {
  const pendingRows = runningRows.filter((row) => compareKeys(getRowKey(row), afterKey) > 0).reverse();
  for (const row of storedRows) {
    const key = typeof row === "string" ? row : getRowKey(row);
    while (pendingRows.length > 0 && compareKeys(getRowKey(pendingRows.at(-1)!), key) < 0) yield pendingRows.pop()!;
    const isRunning = pendingRows.length > 0 && getRowKey(pendingRows.at(-1)!) === key;
    yield typeof row === "string" ? row : { ...row, runningMs: isRunning ? pendingRows.pop()!.runningMs : 0 };
  }
  yield* pendingRows.reverse();
}
