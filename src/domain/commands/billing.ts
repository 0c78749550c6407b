// How much of a lease's duration is billed. Time is billed only where there is evidence that the holder had the lease.
import type { Lease } from "../../../projections/leases.ts";

/** The time of the last heartbeat that listed the lease in this leader's term. Heartbeats are not in the ledger. */
export interface LeaseHeartbeats {
  getLastHeartbeatAt(lease: Lease): number | undefined;
}

function getElapsedMs({ grantedAt, ttlEndsAt }: Lease, until: number): number {
  return Math.max(0, Math.min(until, ttlEndsAt ?? Infinity) - grantedAt);
}

/** For a lease that the controller ends: up to its last event or heartbeat. */
export function getLostHeldMs(lease: Lease, heartbeatAt = 0): number {
  return getElapsedMs(lease, Math.max(lease.activeAt, heartbeatAt));
}

/**
 * For a lease that its holder ends. An interval without a leader, or one that a restore removed, is billed only as far
 * as the reported `workMs` requires: the work may have ended long before the release could be recorded.
 */
export function getReleasedHeldMs(lease: Lease, now: number, workMs = 0): number {
  return Math.min(getElapsedMs(lease, now), Math.max(now - lease.grantedAt - lease.unobservedMs, workMs));
}

/**
 * For a lease of `batch` that its holder ends. Together they are billed like one lease: each for its work, and the last
 * also for the rest. `billedMs` is the total of those that have ended.
 */
export function getBatchedHeldMs(
  lease: Lease,
  batch: readonly Lease[],
  billedMs: number,
  now: number,
  workMs = 0,
): number {
  const remainingMs = Math.max(0, getReleasedHeldMs(lease, now, billedMs + workMs) - billedMs);
  return batch.length === 1 ? remainingMs : Math.min(workMs, remainingMs);
}

/** For an open lease: up to `now`, unless its holder has missed a heartbeat or has not confirmed it since an election. */
export function getRunningMs(lease: Lease, heartbeatAt: number | undefined, now: number, heartbeatMs: number): number {
  if (heartbeatAt === undefined && lease.unobservedMs > 0) return getLostHeldMs(lease);
  return getElapsedMs(lease, Math.min(now, Math.max(lease.activeAt, heartbeatAt ?? 0) + heartbeatMs));
}
