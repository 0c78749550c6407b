// The transitions of a parent that waits: its resumption, and the cancellation of its descendants.
import { countUnfinishedChildren } from "../../../projections/children.ts";
import type { ChildGroup } from "../../../projections/children.ts";
import { findLeaseGroup } from "../../../projections/fold-children.ts";
import { getExecutionOrThrow, getLeaseOrThrow } from "../../../projections/fold-leases.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { MAX_ATTACHED_PARENTS, MAX_REPEATED_WAITS } from "../../protocol/limits.ts";
import type { CommandContext } from "./command-context.ts";
import { getLeaseFields, isWait } from "./leases.ts";
import type { LeaseEnd } from "./leases.ts";

/** Bounds one call of `cancelDescendants` to a few milliseconds. */
const CANCELLATIONS_PER_STEP = 128;

/** A parent is held if work that it no longer waits for has started on its instance. */
export function resumeNextParent(context: CommandContext): void {
  const { children, instances } = context.state;
  const parent = assertDefined(children.resumable.first()?.parent, "resumable parent", context.state.progress);
  const { tenantId, executionId } = parent;
  const type = instances.isBlocked(parent) ? "ExecutionHeld" : "ExecutionAdmitted";
  context.emit({ type, data: { tenantId, executionId } });
}

function toFinalFailure(leaseEnd: LeaseEnd, code: string, message: string): LeaseEnd {
  const payload = JSON.stringify({ error: { code, message } });
  return { ...leaseEnd, outcome: "failed", reason: undefined, isFinal: true, payload };
}

/**
 * Returns `leaseEnd`, unless it is an invalid wait. The work is requeued if a restored ledger lacks some of the
 * `childCount` children that its member knows of, and fails if it lacks a child, or keeps waiting without one.
 */
export function checkWait(state: PoolState, lease: Lease, leaseEnd: LeaseEnd, childCount = 0): LeaseEnd {
  if (!isWait(leaseEnd)) return leaseEnd;
  const group = findLeaseGroup(state, lease);
  if (childCount > (group?.row.total ?? 0)) return { ...leaseEnd, reason: "stale" };
  if (group?.row.isIncomplete) {
    const message = `waitForChildren: this run joined or repeated work that did not become its child, because that work had ${MAX_ATTACHED_PARENTS} parents or the tenant had used its share of the controller's memory; retry the execution`;
    return toFinalFailure(leaseEnd, "queue_full", message);
  }
  if (group === undefined || group.row.repeatedWaitCount < MAX_REPEATED_WAITS || countUnfinishedChildren(group) > 0)
    return leaseEnd;
  const message = `the work called waitForChildren() more than ${MAX_REPEATED_WAITS} times without a new child; use lease.waitCount to detect that a wait has ended`;
  return toFinalFailure(leaseEnd, "no_children", message);
}

/** The youngest child first, so that the end of one does not admit the next of its instance. */
function cancelNextChild(context: CommandContext, { row, cancellable }: ChildGroup): void {
  const { state } = context;
  const { tenantId } = row;
  const item = assertDefined(cancellable.last(), "cancellable child", row);
  const { executionId, token } =
    typeof item === "number"
      ? state.queue.loadExecutions([item])[0]!
      : getExecutionOrThrow(state, { tenantId, executionId: item.executionId });
  if (token === undefined) context.emit({ type: "ExecutionCancelled", data: { tenantId, executionId } });
  else context.emit({ type: "InterruptRequested", data: getLeaseFields(getLeaseOrThrow(state, { token })) });
}

/** One step of the tenant's cancellations. The remaining ones follow from the state, so any leader continues them. */
export function cancelDescendants(context: CommandContext, tenantId: string): void {
  for (let count = 0; count < CANCELLATIONS_PER_STEP && context.hasSpace; count += 1) {
    const group = context.state.children.cancelling.peekTenant(tenantId);
    if (group === undefined) return;
    cancelNextChild(context, group);
  }
}
