// Derives each tenant's flow in a ring from its queues, its settings and its recent workload.
import { getArrivalRate } from "../../../../projections/arrivals.ts";
import { assertDefined } from "../../../../projections/invariant.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Ring, RingEntry } from "../../../../projections/ring.ts";
import type { Workload } from "../../../../projections/workloads.ts";
import type { Flow } from "./fluid-model.ts";
import { getMeanMs, getRecentLoad } from "./recent-load.ts";
import type { RecentLoad } from "./recent-load.ts";
import { getBatchSize } from "./running-leases.ts";

/** Of one tenant in one ring. Its further queues are assumed to have the same mean duration. */
export const MAX_READ_QUEUES = 64;

export interface TenantFlow extends Flow {
  readonly batchSize: number;
  /** The mean time that remains of one of its batches at a random time. */
  readonly residualMs: number;
}

/** What the flows of one ring have in common. */
export interface FlowContext {
  readonly state: PoolState;
  readonly now: number;
  readonly ring: Ring;
  readonly recentLoad: RecentLoad;
  /** Means over the ring's slots. */
  readonly maxBatchSize: number;
  readonly maxBatchMs: number;
}

export function createFlowContext(state: PoolState, now: number, ring: Ring): FlowContext {
  let [sizeSum, sumMs] = [0, 0];
  for (const process of state.members.listProcesses()) {
    if (process.ring !== ring) continue;
    const { slots, maxBatchSize = 1, maxBatchMs = 0 } = process.registration;
    sizeSum += slots * maxBatchSize;
    sumMs += slots * maxBatchMs;
  }
  const recentLoad = getRecentLoad(state, now);
  return { state, now, ring, recentLoad, maxBatchSize: sizeSum / ring.slotCount, maxBatchMs: sumMs / ring.slotCount };
}

/** Whether the tenant's work waits for something other than time and members. */
export function isSuspended({ queue, settings }: PoolState, tenantId: string): boolean {
  if (settings.getTenantSettings(tenantId).maxConcurrent === 0) return true;
  const reason = queue.getBlockReason(tenantId);
  return reason === "tenant_paused" || reason === "tenant_erasing" || reason === "memory_limit";
}

export function getSlotsPerTenant({ slotCount, active, blocked }: Ring): number {
  return slotCount / Math.max(1, active.size + blocked.size);
}

/** The part of a tenant's executions of `pipeline` that `ring` is expected to run. */
export function getRingFraction({ queue }: PoolState, ring: Ring, pipeline: string): number {
  if (!ring.takes(pipeline)) return 0;
  const rings = assertDefined(queue.rings.routingTables.get(ring.poolKey), "table", ring.key).getRings(pipeline);
  if (rings.length === 1) return 1;
  return getSlotsPerTenant(ring) / rings.reduce((sum, each) => sum + getSlotsPerTenant(each), 0);
}

function getArrivalSlots(state: PoolState, now: number, ring: Ring, workload: Workload | undefined): number {
  const rate = workload === undefined ? 0 : getArrivalRate(workload.arrivals, now);
  if (workload === undefined || rate === 0) return 0;
  let [ringMs, totalMs] = [0, 0];
  for (const { pipeline, durations } of workload.pipelines) {
    const workMs = durations.sampleCount * getMeanMs(durations);
    ringMs += workMs * getRingFraction(state, ring, pipeline);
    totalMs += workMs;
  }
  return (rate * getMeanMs(workload.durations) * ringMs) / totalMs;
}

/** Without `entry`, the tenant has only future submits in `ring`. */
export function createFlow(
  { state, now, ring, recentLoad, maxBatchSize, maxBatchMs }: FlowContext,
  tenantId: string,
  entry?: RingEntry,
): TenantFlow {
  const ref = { tenantId, poolKey: ring.poolKey };
  const queuedCount = state.queue.getQueuedCount(tenantId);
  const queueCount = entry?.pipelineQueues.size ?? 0;
  let [itemCount, sumMs, squareSum] = [0, 0, 0];
  for (let index = 0; index < Math.min(queueCount, MAX_READ_QUEUES); index += 1) {
    const { pipeline, items } = entry!.pipelineQueues.at(index)!;
    const durations = recentLoad.getDurations(ref, pipeline);
    const ringItemCount = items.size * getRingFraction(state, ring, pipeline);
    itemCount += ringItemCount;
    sumMs += ringItemCount * getMeanMs(durations);
    squareSum += (ringItemCount * durations.squareSum) / durations.sampleCount;
  }
  const meanMs = entry === undefined ? getMeanMs(recentLoad.getDurations(ref)) : sumMs / itemCount;
  if (queueCount > MAX_READ_QUEUES) itemCount = queuedCount;

  const { weight, maxConcurrent, rateLimit } = state.settings.getTenantSettings(tenantId);
  // A limit covers all of the tenant's rings.
  const limitFraction = entry === undefined ? 1 : itemCount / queuedCount;
  const limitMs = rateLimit === null ? Infinity : rateLimit.max * meanMs * limitFraction;
  const batchSize = getBatchSize(Math.min(maxBatchSize, itemCount), maxBatchMs, meanMs);
  return {
    weight,
    meanMs,
    batchSize,
    residualMs: (Math.max(meanMs, entry === undefined ? 0 : squareSum / sumMs) + (batchSize - 1) * meanMs) / 2,
    backlogMs: itemCount * meanMs,
    arrivalSlots: getArrivalSlots(state, now, ring, state.workloads.get(ref)),
    maxSlots: maxConcurrent === null ? Infinity : Math.max(1, maxConcurrent * limitFraction),
    // The exact allowance is in a grant log that may be on disk, so it is taken to be half used.
    allowanceMs: rateLimit !== null && state.throttling.isThrottled(tenantId) ? 0 : limitMs / 2,
    allowanceSlots: limitMs / (rateLimit?.perMs ?? 1),
  };
}
