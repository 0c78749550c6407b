// The parts of a grant's and a lease end's fold that apply only to a batch.
import type { EventData, LeaseEndData } from "../src/events/catalog.ts";
import { isUnstarted } from "../src/events/batch-rules.ts";
import type { Execution } from "./executions.ts";
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import type { PoolState } from "./pool-state.ts";

/** Call before the further lease is opened. The batch expires as a whole, since its outcomes are reported together. */
export function foldBatchGrowth({ leases, progress }: PoolState, data: EventData<"LeaseGranted">): void {
  const first = assertDefined(leases.get(data.batchToken), "first lease of the batch", data);
  if (first.batchToken !== undefined) return;
  first.batchToken = first.token;
  leases.batches.add(first);
  leases.setExpiry(first, progress.at + data.ttlMs);
}

/** The size of the largest batch that the execution may be in from now on. Undefined if it does not change. */
function getBatchLimit(data: LeaseEndData, index: number): number | undefined {
  // The leases before it are those that started, which shows how many executions fit the member's time.
  if (isUnstarted(data)) return Math.max(1, index);
  const isLost = data.outcome === "expired" || (data.outcome === "lost" && data.reason !== "left");
  return isLost || data.reason === "bystander" ? 1 : undefined;
}

/** Call before the lease is removed. Returns the lease that then represents the batch, if any remains. */
export function foldBatchLeaseEnd(
  state: PoolState,
  lease: Lease,
  execution: Execution,
  data: LeaseEndData,
): Lease | undefined {
  const { leases, queue, throttling } = state;
  const batch = assertDefined(leases.batches.get(lease), "batch", lease);
  const batchLimit = getBatchLimit(data, batch.indexOf(lease));
  if (batchLimit !== undefined) execution.batchLimit = Math.min(batchLimit, execution.batchLimit ?? Infinity);
  if (isUnstarted(data)) {
    execution.attempts -= 1;
    throttling.refundGrant(lease.tenantId, lease.grantedAt);
  }
  if (batch.length === 1) return undefined;
  const { batchBilledMs = 0, hasBatchLoss } = batch.at(-1)!;
  leases.update(batch.at(batch.at(-1) === lease ? -2 : -1)!, {
    batchBilledMs: batchBilledMs + data.heldMs,
    hasBatchLoss: hasBatchLoss ?? data.isBatchLoss,
  });
  // Offsets the execution's change of status: the batch counts as one lease until its last has ended.
  queue.adjustLeaseCount(lease.tenantId, 1);
  return batch[batch[0] === lease ? 1 : 0];
}
