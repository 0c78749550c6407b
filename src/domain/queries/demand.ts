// The queued work that more members could take. The cost is independent of the number of executions.
import type { PoolState } from "../../../projections/pool-state.ts";
import type { QueueItem } from "../../../projections/queue-item.ts";
import { NO_POOL_KEY } from "../../../projections/queue.ts";
import type { PipelineQueue, TenantQueue } from "../../../projections/tenant-queue.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { Demand } from "../../protocol/results.ts";

/**
 * Yields the runnable pipeline queues of each tenant. `pipelines` is what the further members would declare. Without it
 * they are like the registered ones or, if there are none, take any pipeline.
 */
export function* listRunnableQueues(
  { queue, throttling }: PoolState,
  { poolKey = NO_POOL_KEY, pipelines }: Fields<"demand">,
): Generator<PipelineQueue[]> {
  const table = queue.rings.routingTables.get(poolKey);
  if (table === undefined || throttling.isPaused(null)) return;
  const declared = new Set(pipelines);
  const isRunnable = ({ pipeline, isRouted }: PipelineQueue): boolean =>
    pipelines === undefined ? isRouted || table.memberRings.size === 0 : declared.size === 0 || declared.has(pipeline);
  const tenantQueues = new Set<TenantQueue>();
  for (const { active } of table.listRings()) for (const { tenantQueue } of active) tenantQueues.add(tenantQueue);
  for (const { pipelineQueues } of tenantQueues) {
    const runnable = [...pipelineQueues.values()].filter(isRunnable);
    if (runnable.length > 0) yield runnable;
  }
}

export function getDemand(state: PoolState, now: number, scope: Fields<"demand"> = {}): Demand {
  let queued = 0;
  const firstItems: QueueItem[] = [];
  for (const pipelineQueues of listRunnableQueues(state, scope)) {
    const itemCount = pipelineQueues.reduce((sum, { items }) => sum + items.size, 0);
    queued += Math.min(itemCount, state.queue.getRemainingConcurrency(pipelineQueues[0]!.tenantQueue.tenantId));
    for (const { items } of pipelineQueues) firstItems.push(items.first()!);
  }
  const waitingSince = Math.min(now, state.queue.getOldestWaitStart(firstItems));
  const unassignedContainers = state.containers.unassigned.get(scope.poolKey ?? NO_POOL_KEY)?.size ?? 0;
  return { queued, longestWaitMs: now - waitingSince, unassignedContainers };
}
