// The least wait that a tenant's backoff and rate limit allow.
import { findGrantTime } from "../../../../projections/grant-log.ts";
import type { GrantLog } from "../../../../projections/grant-log.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";

/** A log may be long and on disk, and a page needs it for each of the tenant's entries. */
const lastReads = new WeakMap<PoolState, { tenantId: string; position: number; log: GrantLog | undefined }>();

function getGrantLog(state: PoolState, tenantId: string): GrantLog | undefined {
  const { position } = state.progress;
  const lastRead = lastReads.get(state);
  if (lastRead?.tenantId === tenantId && lastRead.position === position) return lastRead.log;
  const log = state.throttling.grantTimes.get(tenantId);
  lastReads.set(state, { tenantId, position, log });
  return log;
}

/** For the grant that follows `grantCount` further grants to the tenant. */
export function getThrottleWaitMs(state: PoolState, now: number, tenantId: string, grantCount: number): number {
  const throttledMs = Math.max(0, (state.throttling.throttles.get(tenantId)?.until ?? now) - now);
  const { rateLimit } = state.settings.getTenantSettings(tenantId);
  if (rateLimit === null) return throttledMs;
  const { max, perMs } = rateLimit;
  const log = getGrantLog(state, tenantId);
  // Each grant follows the one that is `max` earlier by at least `perMs`.
  const earlierGrantAt = (log && findGrantTime(log, max - (grantCount % max))) ?? -Infinity;
  return Math.max(throttledMs, earlierGrantAt + perMs - now) + Math.floor(grantCount / max) * perMs;
}
