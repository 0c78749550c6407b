// Extends a grant to a batch. Its further executions are the tenant's next ones, so a batch ends at the first that it
// cannot take.
import { isEvictable } from "../../../projections/execution-size.ts";
import type { Execution } from "../../../projections/executions.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Slot } from "../../../projections/process.ts";
import type { Ring } from "../../../projections/ring.ts";
import { getBatchMarginMs } from "../../events/batch-rules.ts";
import type { EventData } from "../../events/catalog.ts";
import { MAX_BATCH_BYTES } from "../../protocol/limits.ts";
import type { CommandContext } from "./command-context.ts";
import { createGrant } from "./leases.ts";

/** A grant's field names, its numbers and ids of usual length. */
const GRANT_BYTES = 512;

function estimateGrantBytes({ inputBytes, tracestate = "" }: Execution): number {
  return GRANT_BYTES + inputBytes + tracestate.length;
}

/** So that the next loss is charged to the execution that causes it, one that has lost a lease runs alone. */
function getBatchLimit({ batchLimit = Infinity, lostLeases, sharedCrashCount = 0 }: Execution): number {
  return lostLeases + sharedCrashCount > 0 ? 1 : batchLimit;
}

/** The idle members that could start `execution` now, and that no other tenant is waiting for. */
function countIdleMembers({ queue }: PoolState, execution: Execution): number {
  let idleCount = 0;
  for (const { ring } of queue.getPipelineQueueOrThrow(execution).ringEntries)
    idleCount += Math.max(0, ring.idleSlots.length - (ring.active.size - 1));
  return Math.max(0, Math.min(idleCount, queue.getRemainingConcurrency(execution.tenantId)));
}

/** Whether the tenant's queue and its rate limit leave as many executions for each idle member as the batch then has. */
function isFairToIdleMembers({ state, now }: CommandContext, execution: Execution, batchSize: number): boolean {
  const { tenantId } = execution;
  const reservedCount = batchSize * countIdleMembers(state, execution);
  if (reservedCount > 0 && state.queue.getPipelineQueueOrThrow(execution).items.size <= reservedCount) return false;
  const { rateLimit } = state.settings.getTenantSettings(tenantId);
  if (rateLimit === null) return true;
  const max = rateLimit.max - reservedCount;
  return max > 0 && state.throttling.getRateLimitDelayMs(tenantId, { ...rateLimit, max }, now) === 0;
}

/** Call right after `grant`, which has leased `first` to `slot`. */
export function growBatch(
  context: CommandContext,
  ring: Ring,
  { process: { registration } }: Slot,
  first: Execution,
  grant: EventData<"LeaseGranted">,
): void {
  const { queue } = context.state;
  const { tenantId, memberId } = grant;
  let maxSize = Math.min(registration.maxBatchSize ?? 1, getBatchLimit(first));
  let freeBytes = Math.min(MAX_BATCH_BYTES, context.maxPageBytes) - estimateGrantBytes(first);
  for (let size = 1; size < maxSize && context.hasSpace; size += 1) {
    const execution = queue.peekTenant(ring, tenantId, maxSize - size);
    if (execution === undefined) return;
    maxSize = Math.min(maxSize, getBatchLimit(execution));
    freeBytes -= estimateGrantBytes(execution);
    if (size >= maxSize || freeBytes < 0 || !isFairToIdleMembers(context, execution, size)) return;
    if (isEvictable(execution) && !context.memory.admitsRequeue(tenantId)) return;
    const data = createGrant(context, execution, memberId);
    // The batch expires as a whole, so a longer TTL would delay the expiry of a shorter one.
    if (data.ttlMs !== grant.ttlMs) return;
    data.ttlMs += getBatchMarginMs(registration);
    data.batchToken = grant.token;
    context.emit({ type: "LeaseGranted", data });
  }
}
