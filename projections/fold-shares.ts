// Folds the changes to fair share's accounts. Under round robin there are none.
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import type { PoolState } from "./pool-state.ts";
import type { Ring } from "./ring.ts";
import type { Share } from "./shares.ts";
import { joinKey, KEY_SEPARATOR } from "./tables.ts";

/** Undefined for a lease that fair share does not count. */
export function findShare({ queue }: PoolState, lease: Lease): Share | undefined {
  if (lease.ringKey === undefined) return undefined;
  return assertDefined(queue.rings.shares.get(lease.ringKey, lease.tenantId), "share", lease);
}

/** Call before the execution leaves the queue. `Rings.countGrant` then reorders the ring. */
export function foldShareGrant(state: PoolState, lease: Lease, ring: Ring): void {
  const { rings } = state.queue;
  if (!rings.isFairShare) return;
  state.leases.update(lease, { ringKey: ring.key });
  if (state.leases.batches.isFirst(lease)) rings.shares.applyGrant(findShare(state, lease)!);
}

/** A batch counts as one lease until its last has ended. */
export function foldShareLeaseEnd(state: PoolState, lease: Lease, heldMs: number, isLast: boolean): void {
  const share = findShare(state, lease);
  if (share === undefined) return;
  const { queue, settings, progress } = state;
  const { tenantId, ringKey } = share;
  if (!isLast) share.leaseCount += 1;
  queue.rings.shares.applyLeaseEnd(share, heldMs / settings.getTenantSettings(tenantId).weight, progress.at);
  const [poolKey, kindId] = ringKey.split(KEY_SEPARATOR);
  const tenantQueue = queue.getTenantQueue({ tenantId, poolKey });
  if (tenantQueue !== undefined) queue.rings.updateOrder(tenantQueue, kindId);
}

/** Every account starts at zero, and the leases that are already running count. */
export function foldSchedulingMode({ queue, leases, members, progress }: PoolState): void {
  const { rings } = queue;
  rings.shares.clear();
  for (const lease of leases.byExpiry) {
    const process = rings.isFairShare ? members.table.get(lease.processKey) : undefined;
    const ringKey = process && joinKey(process.poolKey, members.getKind(process).id);
    leases.update(lease, { ringKey });
    if (ringKey !== undefined && leases.batches.isFirst(lease))
      rings.shares.applyGrant(rings.shares.activate(ringKey, lease.tenantId, progress.at));
  }
  rings.applySchedulingMode();
}
