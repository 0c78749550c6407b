// Finds parents that wait for each other through their instances. It runs on a read, and no decision depends on it.
import type { Execution } from "../../../projections/executions.ts";
import type { PoolState } from "../../../projections/pool-state.ts";

/** Bounds the cost of one entry of a list. Only the deadlocked children remain once the others have finished. */
const MAX_VISITED_EDGES = 128;

/** The executions that must finish before `execution` is queued. A child that is not in the heap is undefined. */
function* listAwaited(state: PoolState, execution: Execution): Generator<Execution | undefined> {
  const { children, executions, instances } = state;
  if (execution.status === "held") return yield instances.findBlockingOwner(execution);
  const group = execution.status === "waiting" ? children.findGroup(execution) : undefined;
  for (const items of [group?.links, group?.cancellable]) {
    for (const item of items ?? [])
      yield typeof item === "number" ? undefined : executions.findInHeap(execution.tenantId, item.executionId);
  }
}

/** Whether `execution` waits, directly or not, for executions that wait for each other. */
export function isDeadlocked(state: PoolState, execution: Execution): boolean {
  if (execution.status !== "waiting" && execution.status !== "held") return false;
  const path = new Set<Execution>();
  let edgeCount = 0;
  const reachesCycle = (current: Execution): boolean => {
    if (path.has(current)) return true;
    path.add(current);
    for (const awaited of listAwaited(state, current)) {
      if (++edgeCount > MAX_VISITED_EDGES) break;
      if (awaited !== undefined && reachesCycle(awaited)) return true;
    }
    path.delete(current);
    return false;
  };
  return reachesCycle(execution);
}
