// Folds the events that add a child to a run, and the effects of a wait and of an outcome on parents and children.
import type { EventData, FinalStatus } from "../src/events/catalog.ts";
import type { DomainEvent } from "../src/events/envelope.ts";
import { getChildCounts, getChildKey } from "./children.ts";
import type { ChildGroup, ChildLink } from "./children.ts";
import type { Execution } from "./executions.ts";
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import type { PoolState } from "./pool-state.ts";

function getLiveExecution(state: PoolState, tenantId: string, executionId: string): Execution {
  return assertDefined(state.executions.get(tenantId, executionId), "execution", { tenantId, executionId });
}

/** Undefined for a container's lease. */
export function findLeaseGroup(state: PoolState, { tenantId, executionId }: Lease): ChildGroup | undefined {
  if (executionId === null || state.children.groupTable.size === 0) return undefined;
  return state.children.findGroup(getLiveExecution(state, tenantId, executionId));
}

/** Returns the new child's index. */
function addChild({ row }: ChildGroup): number {
  row.repeatedWaitCount = 0;
  return row.total++;
}

function countOutcome(
  { children }: PoolState,
  group: ChildGroup,
  { executionId, childIndex }: Pick<Execution, "executionId" | "childIndex">,
  status: FinalStatus,
  finishPosition: number,
): void {
  const { row } = group;
  row[status] += 1;
  row.firstOutcomePosition = Math.min(row.firstOutcomePosition ?? Infinity, finishPosition);
  if (group.parent !== undefined) children.finishedIds.put(getChildKey(row.id, childIndex!), executionId);
  children.markChanged(group);
}

/** Call before a newly submitted execution is indexed. */
export function foldChildSubmit(state: PoolState, child: Execution): Execution {
  if (child.parentExecutionId === undefined) return child;
  const parent = getLiveExecution(state, child.tenantId, child.parentExecutionId);
  const group = state.children.getOrCreateGroup(parent, state.progress);
  child.parentGroupId = group.row.id;
  child.childIndex = addChild(group);
  state.children.markChanged(group);
  return child;
}

export function foldAttachment(state: PoolState, data: EventData<"ChildrenAttached">): void {
  const { children, instances } = state;
  const parent = getLiveExecution(state, data.tenantId, data.executionId);
  const group = children.getOrCreateGroup(parent, state.progress);
  const groupId = group.row.id;
  if (data.isIncomplete) group.row.isIncomplete = true;
  for (const {
    executionId,
    outcome,
    retriedStatus,
    instanceAncestorId,
    childIndex = addChild(group),
  } of data.children) {
    if (retriedStatus !== undefined) {
      group.row[retriedStatus] -= 1;
      children.finishedIds.delete(getChildKey(groupId, childIndex));
      state.childResults.deleteResult(group.row, childIndex);
    }
    if (outcome !== undefined) {
      children.attachedIds.put(getChildKey(groupId, executionId), childIndex);
      countOutcome(state, group, { executionId, childIndex }, outcome.status, outcome.position);
      continue;
    }
    const child = getLiveExecution(state, data.tenantId, executionId);
    const isOwn = child.parentExecutionId === parent.executionId;
    const link = { groupId, position: child.position, executionId, childIndex, isOwn, instanceAncestorId };
    children.attachChild(link, child);
    if (instanceAncestorId !== undefined) instances.updateBorrower(child, instanceAncestorId);
  }
  children.markChanged(group);
}

export function foldRetainedResults(
  state: PoolState,
  { type, data }: DomainEvent<"ChildResultsRetained" | "ChildResultsReleased">,
  payload: string | undefined,
): void {
  const parent = getLiveExecution(state, data.tenantId, data.executionId);
  const group = assertDefined(state.children.findGroup(parent), "child group", data);
  if (type === "ChildResultsReleased") state.childResults.deleteAll(group.row);
  else state.childResults.addChunk(group.row, data, state.progress.position, payload);
  state.children.markChanged(group);
}

/** Call before the status of `parent` changes. */
export function foldWait(state: PoolState, parent: Execution): void {
  const group = state.children.getOrCreateGroup(parent, state.progress);
  group.row.waitCount += 1;
  group.row.repeatedWaitCount += 1;
  group.row.awaitedCount = group.row.total;
  state.children.markChanged(group);
  parent.hasWrittenState = true;
}

function countInParents(state: PoolState, child: Execution, status: FinalStatus): void {
  const { children, progress } = state;
  const creator = children.findCreatorGroup(child);
  if (creator !== undefined) countOutcome(state, creator, child, status, progress.position);
  for (const link of children.listLinks(child)) {
    const group = children.getLinkGroup(link);
    children.deleteLink(link);
    if (group.parent !== undefined)
      children.attachedIds.put(getChildKey(link.groupId, link.executionId), link.childIndex);
    countOutcome(state, group, link, status, progress.position);
  }
}

/** For a run that has ended. A child that may yet be cancelled keeps its link, but not its right to an instance. */
function detachChild(state: PoolState, { row }: ChildGroup, link: ChildLink, isCancellable: boolean): void {
  const { executionId, instanceAncestorId } = link;
  if (isCancellable && link.isOwn) state.children.clearInstanceAncestor(link);
  else {
    state.children.deleteLink(link);
    row.total -= 1;
  }
  if (instanceAncestorId !== undefined)
    state.instances.updateBorrower(getLiveExecution(state, row.tenantId, executionId), instanceAncestorId);
}

/** The groups whose cancellation cancels `child`. That of its parent's latest run is last. */
function listCancellingGroups({ children }: PoolState, child: Execution): ChildGroup[] {
  const ownLinks = [...children.listLinks(child)].filter(({ isOwn }) => isOwn);
  return [children.findCreatorGroup(child), ...ownLinks.map((link) => children.getLinkGroup(link))]
    .filter((group) => group !== undefined)
    .sort((a, b) => a.row.id - b.row.id);
}

function endGroup(state: PoolState, group: ChildGroup, parent: Execution): void {
  parent.finalChildCounts = Object.values(getChildCounts(group)).join();
  state.childResults.deleteAll(group.row);
  const outerGroups = listCancellingGroups(state, parent);
  const isCancelled =
    outerGroups.some(({ row }) => row.isCancelling) || (parent.status === "cancelled" && group.row.waitCount > 0);
  for (const link of group.links ?? []) detachChild(state, group, link, isCancelled || outerGroups.length > 0);
  if (isCancelled) state.children.beginCancellation(group);
  else state.children.detachGroup(group, outerGroups.at(-1));
}

/** Call when `execution` has its final status, and is in no index. */
export function foldChildOutcome(state: PoolState, execution: Execution): void {
  if (state.children.groupTable.size === 0) return;
  const group = state.children.findGroup(execution);
  // First, because counting the outcome can delete the group that becomes the outer one.
  if (group !== undefined) endGroup(state, group, execution);
  countInParents(state, execution, execution.status as FinalStatus);
}
