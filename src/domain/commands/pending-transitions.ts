// Transitions that follow from the state, without a request. Each is small and derived from the state alone, so a
// fan-out of any size can stop at a full commit or a controller crash, and resume from there.
import { isEvictable } from "../../../projections/execution-size.ts";
import type { Execution } from "../../../projections/executions.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import { getExpiryTime } from "../../../projections/leases.ts";
import type { Process } from "../../../projections/process.ts";
import type { Ring } from "../../../projections/ring.ts";
import { growBatch } from "./batches.ts";
import { resumeNextParent } from "./children.ts";
import type { CommandContext } from "./command-context.ts";
import { selectMember } from "./faults.ts";
import { expireLease } from "./lease-calls.ts";
import { createGrant, getLeaseFields, loseLease } from "./leases.ts";
import { updateThrottle } from "./throttling.ts";

/** How long a tenant is throttled when its requeued executions exceed its memory share. */
const MEMORY_THROTTLE_MS = 1_000;

export function emitStatusChange(
  context: CommandContext,
  type: "ExecutionAdmitted" | "ExecutionHeld",
  execution: Execution,
): void {
  context.emit({ type, data: { tenantId: execution.tenantId, executionId: execution.executionId } });
}

function grantNextLease(context: CommandContext, ring: Ring): void {
  const { queue } = context.state;
  const execution = assertDefined(queue.peekNext(ring), "queued execution", ring.key);
  const { tenantId } = execution;
  // The tenant's rate limit may have been lowered since its last grant.
  if (updateThrottle(context, tenantId)) return;
  // It was admitted at the size of a reference, and uses far more memory if it is requeued.
  if (isEvictable(execution) && !context.memory.admitsRequeue(tenantId)) {
    return context.emit({ type: "TenantThrottled", data: { tenantId, forMs: MEMORY_THROTTLE_MS, isOverBudget: true } });
  }
  const slot = selectMember(context, ring, tenantId);
  const data = createGrant(context, execution, slot.memberId);
  context.emit({ type: "LeaseGranted", data });
  if (slot.process.registration.maxBatchSize !== undefined) growBatch(context, ring, slot, execution, data);
  updateThrottle(context, tenantId);
}

function applyNextTransition(context: CommandContext): boolean {
  const { leases, instances, queue, throttling } = context.state;
  const orphan = leases.orphans.first();
  if (orphan !== undefined) {
    loseLease(context, orphan, assertDefined(orphan.lostBecause, "loss reason", orphan));
  } else if (context.state.children.resumable.size > 0) {
    resumeNextParent(context);
  } else if (instances.pendingInstances.size > 0) {
    const instance = instances.pendingInstances.values().next().value!;
    const { admitted, displaced } = assertDefined(
      instances.findPendingChange(instance),
      "pending change",
      instance.active,
    );
    // Admit first, so that the tenant queue is never empty and keeps its turn.
    if (admitted !== undefined) emitStatusChange(context, "ExecutionAdmitted", admitted);
    if (displaced !== undefined) emitStatusChange(context, "ExecutionHeld", displaced);
  } else if (queue.rings.grantable.size > 0 && !throttling.isPaused(null)) {
    grantNextLease(context, queue.rings.findNextGrantable()!);
  } else {
    return false;
  }
  return true;
}

/** Runs after every command. Returns whether the commit has space for another command. */
export function applyPendingTransitions(context: CommandContext): boolean {
  while (context.hasSpace) if (!applyNextTransition(context)) return true;
  return false;
}

/**
 * Ends expired leases. One that expired before `reachableSince`, while its holder could not reach a controller to
 * release it, first gets one grace period.
 */
export function expireLeases(context: CommandContext, reachableSince: number): void {
  const { state, now } = context;
  while (applyPendingTransitions(context)) {
    const lease = state.leases.byExpiry.first();
    if (lease === undefined || getExpiryTime(lease) > now) return;
    if (lease.isGraced || getExpiryTime(lease) > reachableSince) {
      expireLease(context, lease);
    } else {
      const ttlMs = state.settings.pool.memberTimeoutMs;
      context.emit({ type: "LeaseExtended", data: { ...getLeaseFields(lease), ttlMs, isGrace: true } });
    }
  }
}

/**
 * For a process that missed heartbeats for its whole timeout, and so has fenced itself. Returns false if the commit is
 * full, in which case it must be called again.
 */
export function expireProcess(context: CommandContext, process: Process): boolean {
  if (context.state.members.table.get(process.key) !== process) return true;
  if (!applyPendingTransitions(context)) return false;
  if (!process.isSuperseded) {
    context.emit({ type: "MemberDeclaredDead", data: { memberId: process.id, incarnation: process.incarnation } });
    return true;
  }
  for (const lease of process.leases) {
    if (!applyPendingTransitions(context)) return false;
    loseLease(context, lease, "superseded");
  }
  return true;
}
