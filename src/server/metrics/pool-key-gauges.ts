// The gauges that have a series for each pool key. None of them iterates over the queued executions.
import type { PoolState } from "../../../projections/pool-state.ts";
import { getExecutionClass } from "../../../projections/queue-item.ts";
import type { QueueItem } from "../../../projections/queue-item.ts";
import { NO_POOL_KEY } from "../../../projections/queue.ts";
import type { PipelineQueue } from "../../../projections/tenant-queue.ts";
import { getDemand, listRunnableQueues } from "../../domain/queries/demand.ts";
import { findFirstIndex } from "../../platform/collections/ranked-list.ts";

/** Always has `NO_POOL_KEY`, so that a pool with a leader has a series. */
type ValuesByPoolKey = Record<string, number>;

/** Has only the pool keys with a busy slot. Includes draining members, whose pool key may have no routing table. */
function countBusySlots({ members }: PoolState): Map<string, number> {
  const counts = new Map<string, number>();
  for (const { poolKey, slots } of members.listProcesses()) {
    const busyCount = slots.filter(({ lease, isBusy }) => lease !== undefined || isBusy).length;
    if (busyCount > 0) counts.set(poolKey, (counts.get(poolKey) ?? 0) + busyCount);
  }
  return counts;
}

/** Every gauge has the same pool keys, because in PromQL the sum of a series and a missing one is missing. */
function mapPoolKeys(state: PoolState, getValue: (poolKey: string) => number): ValuesByPoolKey {
  const poolKeys = new Set([NO_POOL_KEY, ...state.queue.rings.routingTables.keys(), ...countBusySlots(state).keys()]);
  return Object.fromEntries(poolKeys.values().map((poolKey) => [poolKey, getValue(poolKey)]));
}

/** Each class counts, or batch work that starves behind interactive work would never be reported. */
function listFirstOfEachClass({ items: entries }: PipelineQueue): QueueItem[] {
  const firstEntries = [entries.first()!];
  while (getExecutionClass(firstEntries.at(-1)!) !== getExecutionClass(entries.last()!)) {
    const previousClass = getExecutionClass(firstEntries.at(-1)!);
    firstEntries.push(
      entries.at(findFirstIndex(entries.size, (rank) => getExecutionClass(entries.at(rank)!) > previousClass))!,
    );
  }
  return firstEntries;
}

function getOldestWaitSeconds({ queue }: PoolState, now: number, pipelineQueues: PipelineQueue[]): number {
  return Math.max(0, now - queue.getOldestWaitStart(pipelineQueues.flatMap(listFirstOfEachClass))) / 1000;
}

/** Includes the work of a throttled tenant, or an alert would reset at each throttle. A pause is deliberate. */
function listUnroutableQueues({ queue, throttling }: PoolState, poolKey: string): PipelineQueue[] {
  const ring = queue.rings.routingTables.get(poolKey)?.unroutedRing;
  if (ring === undefined || throttling.isPaused(null)) return [];
  return [...ring.active, ...ring.blocked]
    .filter(({ tenantQueue }) => !throttling.isPaused(tenantQueue.tenantId))
    .flatMap(({ pipelineQueues }) => pipelineQueues.toArray());
}

export function countRunnableExecutions(state: PoolState, now: number): ValuesByPoolKey {
  return mapPoolKeys(state, (poolKey) => getDemand(state, now, { poolKey }).queued);
}

export function getRunnableWaitSeconds(state: PoolState, now: number): ValuesByPoolKey {
  return mapPoolKeys(state, (poolKey) =>
    getOldestWaitSeconds(state, now, [...listRunnableQueues(state, { poolKey })].flat()),
  );
}

export function countUnroutableExecutions(state: PoolState): ValuesByPoolKey {
  return mapPoolKeys(state, (poolKey) =>
    listUnroutableQueues(state, poolKey).reduce((sum, { items }) => sum + items.size, 0),
  );
}

export function getUnroutableWaitSeconds(state: PoolState, now: number): ValuesByPoolKey {
  return mapPoolKeys(state, (poolKey) => getOldestWaitSeconds(state, now, listUnroutableQueues(state, poolKey)));
}

export function countBusyMembers(state: PoolState): ValuesByPoolKey {
  const counts = countBusySlots(state);
  return mapPoolKeys(state, (poolKey) => counts.get(poolKey) ?? 0);
}
