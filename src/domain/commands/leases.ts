// Logic common to all leases: fencing tokens, the holder check, and ending a lease.
import type { Execution } from "../../../projections/executions.ts";
import { getExecutionOrThrow } from "../../../projections/fold-leases.ts";
import type { LeaseEndEvent } from "../../../projections/fold-leases.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import { TOKENS_PER_MS } from "../../../projections/leases.ts";
import type { Lease, LossReason, SharedCrashRole } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { EventData, ExecutionStatus, Failure, LeaseFields } from "../../events/catalog.ts";
import { getBackoffMs } from "../../platform/clock.ts";
import { Rejection } from "../../protocol/errors.ts";
import type { Request } from "../../protocol/operations.ts";
import { getBatchedHeldMs, getLostHeldMs, getReleasedHeldMs } from "./billing.ts";
import type { CommandContext } from "./command-context.ts";
import { decideFault, MAX_FAULT_COUNT } from "./faults.ts";
import { updateThrottle } from "./throttling.ts";

/** Includes the wall clock, so that tokens keep increasing after the ledger is replaced by an empty one. */
export function getNextToken({ state, wallMs }: CommandContext): number {
  return Math.max(state.progress.lastToken + 1, wallMs * TOKENS_PER_MS);
}

export function createGrant(
  context: CommandContext,
  execution: Execution,
  memberId: string,
): EventData<"LeaseGranted"> {
  const { tenantId, executionId, pipeline, attempts, leaseTtlMs = context.state.settings.pool.leaseTtlMs } = execution;
  const token = getNextToken(context);
  return { tenantId, executionId, memberId, token, pipeline, attempt: attempts + 1, ttlMs: leaseTtlMs };
}

export function getLeaseFields({ tenantId, executionId, containerId, memberId, token }: Lease): LeaseFields {
  return { tenantId, executionId, containerId, memberId, token };
}

export type LeaseClaim = Pick<Request<"extend">, "incarnation" | "token" | "epoch">;

export function checkEpoch({ settings }: PoolState, epoch: string | undefined): Rejection | undefined {
  if (epoch === undefined || epoch === settings.election?.epoch) return undefined;
  return new Rejection("controller_changed", "another controller leads the pool now; register or resume first");
}

/** Returns the lease if this incarnation of the process still holds it. */
export function requireHeldLease(state: PoolState, processId: string, claim: LeaseClaim): Lease | Rejection {
  const rejection = checkEpoch(state, claim.epoch);
  if (rejection !== undefined) return rejection;
  const process = state.members.getProcess(processId);
  const lease = state.leases.get(claim.token);
  if (lease !== undefined && process?.incarnation === claim.incarnation && process.leases.has(lease)) return lease;
  return new Rejection("lease_lost", `lease ${claim.token} has ended, or is not this process's; stop its work`);
}

export type Outcome = LeaseEndEvent["data"]["outcome"];

export interface LeaseEnd {
  readonly outcome: Outcome;
  readonly reason?: string | undefined;
  readonly workMs?: number | undefined;
  readonly payload?: string | undefined;
  readonly isFinal?: boolean | undefined;
  readonly delayMs?: number | undefined;
  /** The holder did not request it, so it is no evidence that the holder is alive. */
  readonly isByController?: boolean | undefined;
  readonly isCrash?: boolean | undefined;
  readonly sharedCrashRole?: SharedCrashRole | undefined;
  /** Why the process of a lost lease crashed. */
  readonly error?: Failure | undefined;
}

export function isWait({ outcome, reason }: LeaseEnd): boolean {
  return outcome === "returned" && reason === "children";
}

function isLoss({ outcome, reason }: LeaseEnd): boolean {
  return (
    outcome === "expired" || (outcome === "lost" && reason !== "left" && reason !== "bystander" && reason !== "erased")
  );
}

function mayBeUnstarted({ batchToken, token, lastWrite, lastReport }: Lease): boolean {
  return batchToken !== undefined && batchToken !== token && lastWrite + lastReport === 0;
}

/** Whether another tenant caused the lease to end, or may have, or its batch did not start it. */
function isWaived(
  { throttling }: PoolState,
  lease: Lease,
  { outcome, reason, delayMs, sharedCrashRole }: LeaseEnd,
): boolean {
  if (reason === "not_started") return outcome === "returned" && delayMs === undefined && mayBeUnstarted(lease);
  if (reason === "bystander") return outcome === "lost" || (outcome === "returned" && delayMs === undefined);
  if (sharedCrashRole !== "suspect") return sharedCrashRole !== undefined;
  // At `MAX_FAULT_COUNT` the crashes have persisted through hours of backoff. Waiving them would retry indefinitely.
  return throttling.faults.getCount(lease.tenantId, lease.grantedAt) < MAX_FAULT_COUNT;
}

/** The controller cannot tell which execution of a batch has crashed or hung, so each then runs alone. */
function isBatchLoss({ leases }: PoolState, lease: Lease, leaseEnd: LeaseEnd): boolean {
  const batch = leases.batches.get(lease);
  if (batch === undefined || !leaseEnd.isByController || !isLoss(leaseEnd)) return false;
  return batch.length > 1 || lease.hasBatchLoss === true;
}

function isFault(leaseEnd: LeaseEnd): boolean {
  return leaseEnd.isCrash === true || (isLoss(leaseEnd) && leaseEnd.sharedCrashRole !== "unsuspected");
}

function decideNextStatus(state: PoolState, execution: Execution, lease: Lease, leaseEnd: LeaseEnd): ExecutionStatus {
  const { retries, maxLostLeases } = state.settings.pool;
  if (leaseEnd.outcome === "completed") return "completed";
  if (lease.isStopping && !lease.isRequeuing) return "cancelled";
  if (leaseEnd.outcome === "failed") {
    return !leaseEnd.isFinal && execution.failures < (execution.retries ?? retries) ? "scheduled" : "failed";
  }
  if (isWait(leaseEnd)) return "waiting";
  if (leaseEnd.outcome === "returned" && leaseEnd.delayMs !== undefined) return "scheduled";
  const isLost =
    isLoss(leaseEnd) && !isWaived(state, lease, leaseEnd) && !isBatchLoss(state, lease, leaseEnd) && !lease.isRequeuing;
  return isLost && execution.lostLeases + 1 >= maxLostLeases ? "failed" : "queued";
}

function decideDelayMs({ state, random }: CommandContext, { failures }: Execution, leaseEnd: LeaseEnd): number {
  if (leaseEnd.outcome === "returned" && leaseEnd.delayMs !== undefined) return leaseEnd.delayMs;
  const { retryBackoffMs, maxRetryBackoffMs, retryJitter } = state.settings.pool;
  return Math.round(
    getBackoffMs(failures + 1, retryBackoffMs, maxRetryBackoffMs) * (1 + retryJitter * random.fraction()),
  );
}

function serializeLostLeasesError(execution: Execution, { outcome, reason, error }: LeaseEnd): string {
  const [code, cause] =
    outcome === "expired" ? ["lease_expired", "ran past its TTL"] : ["lease_lost", `lost its member (${reason})`];
  const message = `the work ${cause}; with ${execution.lostLeases + 1} lost, the pool's maxLostLeases is reached`;
  return JSON.stringify({ error: { ...error, code, message: error ? `${message}: ${error.message}` : message } });
}

function getHeldMs(
  { state, now, heartbeats }: CommandContext,
  lease: Lease,
  { isByController, workMs }: LeaseEnd,
): number {
  const { batches } = state.leases;
  const [batch, billedMs] = [batches.get(lease), batches.getBilledMs(lease)];
  if (isByController)
    return Math.max(0, getLostHeldMs(lease, Math.min(heartbeats?.getLastHeartbeatAt(lease) ?? 0, now)) - billedMs);
  return batch ? getBatchedHeldMs(lease, batch, billedMs, now, workMs) : getReleasedHeldMs(lease, now, workMs);
}

function getAssignmentCount({ containers }: PoolState, lease: Lease): number {
  const containerId = assertDefined(lease.containerId, "container", lease);
  return containers.getOrThrow({ tenantId: lease.tenantId, containerId }).assignments;
}

export function endLease(context: CommandContext, lease: Lease, leaseEnd: LeaseEnd): void {
  const { state, now } = context;
  const execution = lease.executionId === null ? undefined : getExecutionOrThrow(state, lease);
  const status = execution === undefined ? null : decideNextStatus(state, execution, lease, leaseEnd);
  const type =
    leaseEnd.outcome === "expired" ? "LeaseExpired" : leaseEnd.outcome === "lost" ? "LeaseLost" : "LeaseReleased";
  const isCancelled = status === "cancelled" && (leaseEnd.outcome === "failed" || leaseEnd.outcome === "returned");
  const isLeaseWaived = isWaived(state, lease, leaseEnd);
  const wasUnstarted = isLeaseWaived && leaseEnd.reason === "not_started";
  const heldMs = isLeaseWaived ? 0 : getHeldMs(context, lease, leaseEnd);
  const fault = execution !== undefined && isFault(leaseEnd) ? decideFault(context, lease) : undefined;
  const payload = leaseEnd.error === undefined ? leaseEnd.payload : JSON.stringify({ error: leaseEnd.error });
  const hasLostTooMany = execution !== undefined && status === "failed" && type !== "LeaseReleased";
  context.emit({
    type,
    data: {
      tenantId: lease.tenantId,
      executionId: lease.executionId,
      containerId: lease.containerId,
      memberId: lease.memberId,
      token: lease.token,
      pipeline: execution?.pipeline ?? null,
      attempt: execution?.attempts ?? getAssignmentCount(state, lease),
      outcome: isCancelled ? "cancelled" : leaseEnd.outcome,
      status,
      delayMs: execution && status === "scheduled" ? decideDelayMs(context, execution, leaseEnd) : undefined,
      reason: leaseEnd.reason,
      hasReasonOnly: payload?.startsWith('{"reason":') || undefined,
      // The wait of an unstarted execution is counted with its next lease.
      waitedMs: wasUnstarted ? 0 : lease.waitedMs,
      heldMs,
      unbilledMs: now - lease.grantedAt - heldMs || undefined,
      // `workMs` is used for billing, so the member's report is capped at `heldMs`.
      workMs: Math.min(leaseEnd.workMs ?? 0, heldMs),
      isWaived: isLeaseWaived || undefined,
      isBatchLoss: isBatchLoss(state, lease, leaseEnd) || undefined,
      fault,
    },
    payload: hasLostTooMany ? serializeLostLeasesError(execution, leaseEnd) : payload,
  } as LeaseEndEvent);
  if (fault !== undefined || (wasUnstarted && state.throttling.isRateLimited(lease.tenantId)))
    updateThrottle(context, lease.tenantId);
}

export function loseLease(context: CommandContext, lease: Lease, reason: LossReason): void {
  endLease(context, lease, { outcome: "lost", isByController: true, reason, sharedCrashRole: lease.sharedCrashRole });
}
