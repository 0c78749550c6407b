// The memory and time budgets that all pools of one controller share.
import { MemoryBudget } from "../../../storage/checkpoints/memory-budget.ts";
import { MAX_BACKLOG_BYTES } from "../../../protocol/limits.ts";
import type { Clock } from "../../../platform/clock.ts";
import { MaintenanceScheduler } from "../maintenance/scheduler.ts";
import { Quota } from "../resources/quota.ts";
import { PayloadCache } from "../reads/payload-cache.ts";
import { ScanScheduler } from "../reads/scan-scheduler.ts";
import { TimeShare } from "../resources/time-share.ts";

/** Fractions of the heap size. Most of a queued request's bytes are off-heap. */
const REQUEST_SHARE = 1 / 10;
const IDEMPOTENCY_SHARE = 1 / 32;
const PAYLOAD_CACHE_SHARE = 1 / 64;
const MAX_PAYLOAD_CACHE_BYTES = 16 * 1024 * 1024;

export interface Resources {
  readonly memory: MemoryBudget;
  readonly requestQuota: Quota;
  readonly idempotencyQuota: Quota;
  readonly timeShare: TimeShare;
  readonly scans: ScanScheduler;
  readonly payloadCache: PayloadCache;
  readonly maintenance: MaintenanceScheduler;
}

export function createResources(clock: Clock, heapBytes: number): Resources {
  const timeShare = new TimeShare();
  return {
    memory: new MemoryBudget(heapBytes),
    requestQuota: new Quota(Math.min(REQUEST_SHARE * heapBytes, MAX_BACKLOG_BYTES)),
    idempotencyQuota: new Quota(Math.min(IDEMPOTENCY_SHARE * heapBytes, MAX_BACKLOG_BYTES)),
    timeShare,
    scans: new ScanScheduler(clock, timeShare),
    payloadCache: new PayloadCache(Math.min(PAYLOAD_CACHE_SHARE * heapBytes, MAX_PAYLOAD_CACHE_BYTES)),
    maintenance: new MaintenanceScheduler(clock),
  };
}
