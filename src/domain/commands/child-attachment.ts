// Decides which executions become children of a run, and which ancestor lends them its instance.
import { countUnfinishedChildren, getChildKey } from "../../../projections/children.ts";
import type { ChildGroup } from "../../../projections/children.ts";
import { isFinished } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { EventData } from "../../events/catalog.ts";
import { MAX_ATTACHED_PARENTS } from "../../protocol/limits.ts";
import type { CommandContext } from "./command-context.ts";

export type Attachments = EventData<"ChildrenAttached">;

/** An execution and every unfinished one that counts it among its descendants, found nearest first and on demand. */
export class Lineage {
  readonly parent: Execution;
  readonly #state: PoolState;
  readonly #found: Set<Execution>;
  /** A set's iterator includes the items that are added later. */
  readonly #unvisited: Iterator<Execution, undefined>;
  #byInstance: Map<string | undefined, Execution[]> | undefined;

  constructor(state: PoolState, parent: Execution) {
    this.parent = parent;
    this.#state = state;
    this.#found = new Set([parent]);
    this.#unvisited = this.#found.values();
  }

  /** Whether `execution` cannot finish before the parent does: it is in the lineage, or has lent its instance to it. */
  isAwaitedBy(execution: Execution): boolean {
    if (this.#includes(execution)) return true;
    const owner = execution.ownsInstance && this.findInstanceAncestor(execution.instance);
    const { instances } = this.#state;
    return owner !== undefined && instances.getOwnerRank(owner) > instances.getOwnerRank(execution);
  }

  /** Of the owners of `instance` in the lineage, the one that started last. */
  findInstanceAncestor(instance: string | undefined): Execution | undefined {
    const { instances } = this.#state;
    const owners = instance === undefined ? undefined : instances.get(this.parent.tenantId, instance);
    if (owners?.owner === undefined) return undefined;
    if (this.#includes(owners.owner)) return owners.owner;
    if (!owners.outerOwners?.size) return undefined;
    while (this.#visitNext());
    this.#byInstance ??= Map.groupBy(
      [...this.#found].sort((a, b) => instances.getOwnerRank(b) - instances.getOwnerRank(a)),
      (each) => each.instance,
    );
    return this.#byInstance.get(instance)?.[0];
  }

  #includes(execution: Execution): boolean {
    const group = this.#state.children.findGroup(execution);
    if (group === undefined || countUnfinishedChildren(group) === 0) return execution === this.parent;
    while (!this.#found.has(execution)) if (!this.#visitNext()) return false;
    return true;
  }

  #visitNext(): boolean {
    const { children } = this.#state;
    const execution = this.#unvisited.next().value;
    if (execution === undefined) return false;
    const creator = children.findCreatorGroup(execution)?.parent;
    if (creator !== undefined) this.#found.add(creator);
    for (const link of children.listLinks(execution)) {
      const { parent } = children.getLinkGroup(link);
      if (parent !== undefined) this.#found.add(parent);
    }
    return true;
  }
}

function isChild({ children }: PoolState, group: ChildGroup, execution: Execution): boolean {
  const { id } = group.row;
  return (
    (execution.parentExecutionId === group.parent?.executionId && execution.position >= id) ||
    children.hasLink(group, execution) ||
    children.attachedIds.get(getChildKey(id, execution.executionId)) !== undefined
  );
}

/**
 * Of the executions that a lease's submissions duplicate or join, those that are new to its run. A limit does not reject
 * the submit, because the run may never wait; `checkWait` fails one that does. Undefined if there is nothing to record.
 */
export function findAttachments(
  context: CommandContext,
  lineage: Lineage,
  submissions: readonly { readonly existing?: Execution | undefined }[],
): Attachments | undefined {
  const { state } = context;
  const group = state.children.findGroup(lineage.parent);
  const attachments = new Map<string, Attachments["children"][number]>();
  const parentRef = { tenantId: lineage.parent.tenantId, executionId: lineage.parent.executionId };
  let isIncomplete: true | undefined;
  for (const { existing: execution } of submissions) {
    if (execution === undefined) continue;
    const { executionId, status } = execution;
    if (group !== undefined && isChild(state, group, execution)) continue;
    if (isFinished(status)) {
      const position = assertDefined(execution.finishPosition, "outcome position", execution);
      attachments.set(executionId, { executionId, outcome: { status, position } });
      continue;
    }
    // They would wait for each other forever.
    if (lineage.isAwaitedBy(execution)) continue;
    if (state.children.countLinks(execution) >= MAX_ATTACHED_PARENTS || !context.memory.admits(parentRef.tenantId)) {
      if (!group?.row.isIncomplete) isIncomplete = true;
      continue;
    }
    attachments.set(executionId, {
      executionId,
      instanceAncestorId: lineage.findInstanceAncestor(execution.instance)?.executionId,
    });
  }
  if (attachments.size === 0 && !isIncomplete) return undefined;
  return { ...parentRef, children: [...attachments.values()], isIncomplete };
}

/**
 * Call after the retry of `finished`. Its parent waits for the new run too, unless it has been resumed: it may then be
 * acting on the counts, in which the earlier outcome stays.
 */
export function reattachRetriedChild(context: CommandContext, finished: Execution): void {
  const { state } = context;
  const { tenantId, executionId, parentExecutionId, status } = finished;
  const parent = parentExecutionId === undefined ? undefined : state.executions.get(tenantId, parentExecutionId);
  const group = parent && state.children.findGroup(parent);
  if (parent === undefined || group === undefined) return;
  const { id, waitCount } = group.row;
  const childIndex =
    finished.parentGroupId === id ? finished.childIndex : state.children.attachedIds.get(getChildKey(id, executionId));
  const isResumed = parent.status !== "waiting" && waitCount > 0;
  if (childIndex === undefined || isResumed || !isFinished(status) || group.row[status] === 0) return;
  const instanceAncestorId = new Lineage(state, parent).findInstanceAncestor(finished.instance)?.executionId;
  const children = [{ executionId, retriedStatus: status, childIndex, instanceAncestorId }];
  context.emit({ type: "ChildrenAttached", data: { tenantId, executionId: parent.executionId, children } });
}
