// What a lease reads about the children of its run.
import { CHILDREN_PER_RESULT_PAGE } from "../../../projections/child-results.ts";
import type { ResultRef } from "../../../projections/child-results.ts";
import { countUnfinishedChildren, getChildCounts, getChildKey } from "../../../projections/children.ts";
import type { ChildGroup } from "../../../projections/children.ts";
import { findLeaseGroup } from "../../../projections/fold-children.ts";
import { getLeaseOrThrow } from "../../../projections/fold-leases.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { ChildCounts, EventPayload } from "../../events/catalog.ts";
import { Rejection } from "../../protocol/errors.ts";
import { HISTORY_MISSING } from "../history.ts";
import { serializeExecution } from "./executions.ts";
import { INVALID_PAGE_CURSOR } from "./page.ts";
import type { ScanResult } from "./page.ts";

const CHILDREN_TRIMMED = new Rejection(
  "not_found",
  "listChildren: retention has removed some of this run's children, because the run did not wait within an hour of its first child, or their results exceeded the tenant's maxQueuedBytes; lease.children still counts them",
);

export function getLeaseChildCounts(state: PoolState, token: number): ChildCounts | undefined {
  const group = findLeaseGroup(state, getLeaseOrThrow(state, { token }));
  return group && getChildCounts(group);
}

export function mayLackChildren({ history }: PoolState, { row }: ChildGroup): boolean {
  return history.mayLackSubmits((row.firstOutcomePosition ?? Infinity) - 1);
}

/** Returns a function that finds the copy of a child's result. It reads each page and each chunk once. */
function createCopyReader(state: PoolState, { row }: ChildGroup): (childIndex: number) => string | undefined {
  const pages = new Map<number, Map<number, ResultRef>>();
  const chunks = new Map<number, unknown[]>();
  const readChunk = (position: number): unknown[] => {
    const text = state.payloads.getContent(position);
    return text === undefined ? [] : (JSON.parse(text) as EventPayload<"ChildResultsRetained">).children;
  };
  return (childIndex) => {
    const pageIndex = Math.floor(childIndex / CHILDREN_PER_RESULT_PAGE);
    const ref = pages.getOrInsertComputed(pageIndex, () => state.childResults.getPage(row, childIndex)).get(childIndex);
    return ref && JSON.stringify(chunks.getOrInsertComputed(ref.position, readChunk)[ref.offset]);
  };
}

/** Undefined if the child has no outcome yet. */
function serializeChild(state: PoolState, group: ChildGroup, childIndex: number): string | Rejection | undefined {
  const { id, tenantId, awaitedCount = 0 } = group.row;
  const executionId = state.children.finishedIds.get(getChildKey(id, childIndex));
  const child = executionId === undefined ? undefined : state.executions.get(tenantId, executionId);
  if (child !== undefined) return serializeExecution(state, child);
  if (mayLackChildren(state, group)) return HISTORY_MISSING;
  const hasOutcome = executionId !== undefined || childIndex < awaitedCount || countUnfinishedChildren(group) === 0;
  return hasOutcome ? CHILDREN_TRIMMED : undefined;
}

function* scanFinishedChildren(state: PoolState, group: ChildGroup, firstIndex: number): Generator<ScanResult> {
  const findCopy = createCopyReader(state, group);
  for (let index = firstIndex; index < group.row.total; index += 1)
    yield [String(index + 1), findCopy(index) ?? serializeChild(state, group, index)];
}

/** Rejects instead of omitting a child, because the parent would compute a wrong result. */
export function listChildEntries(
  state: PoolState,
  lease: Lease,
  after: string | null | undefined,
): Iterable<ScanResult> | Rejection {
  if (!/^\d{1,15}$/.test(after ?? "0")) return INVALID_PAGE_CURSOR;
  const group = findLeaseGroup(state, lease);
  return group === undefined ? [] : scanFinishedChildren(state, group, Number(after ?? 0));
}
