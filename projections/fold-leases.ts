// Folds the grant and the end of a lease, each of which updates several projections.
import { isUnstarted } from "../src/events/batch-rules.ts";
import type { EventData, LeaseFields } from "../src/events/catalog.ts";
import type { DomainEvent } from "../src/events/envelope.ts";
import { isFinished } from "./executions.ts";
import type { Execution } from "./executions.ts";
import { foldBatchGrowth, foldBatchLeaseEnd } from "./fold-batches.ts";
import { foldWait } from "./fold-children.ts";
import { advanceRound, chargeBatchedGrant } from "./fold-deficits.ts";
import { foldShareGrant, foldShareLeaseEnd } from "./fold-shares.ts";
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import type { PoolState } from "./pool-state.ts";

export type LeaseEndEvent = DomainEvent<"LeaseReleased" | "LeaseExpired" | "LeaseLost">;

/** `ref` may be a lease or its event, but not a container's, whose `executionId` is null. */
export function getExecutionOrThrow(state: PoolState, ref: Pick<Lease, "tenantId" | "executionId">): Execution {
  const { tenantId, executionId } = ref;
  return assertDefined(executionId === null ? null : state.executions.get(tenantId, executionId), "execution", ref);
}

export function getLeaseOrThrow(state: PoolState, ref: { token: number }): Lease {
  return assertDefined(state.leases.get(ref.token), "lease", ref);
}

type LeaseTerms = Pick<Lease, "instance" | "processKey" | "slot" | "previousToken" | "expiresAt" | "batchToken">;

function openLease(state: PoolState, data: LeaseFields, waitingSince: number, terms: LeaseTerms): Lease {
  const { progress } = state;
  const lease: Lease = {
    token: data.token,
    tenantId: data.tenantId,
    executionId: data.executionId,
    containerId: data.containerId,
    instance: terms.instance,
    memberId: data.memberId,
    processKey: terms.processKey,
    slot: terms.slot,
    grantedAt: progress.at,
    waitedMs: progress.at - waitingSince,
    previousToken: terms.previousToken,
    expiresAt: terms.expiresAt,
    ttlEndsAt: terms.expiresAt,
    activeAt: progress.at,
    unobservedMs: 0,
    isGraced: false,
    isStopping: false,
    isRequeuing: undefined,
    lastWrite: 0,
    lastReport: 0,
    lostBecause: undefined,
    sharedCrashRole: undefined,
    ringKey: undefined,
    batchToken: terms.batchToken,
  };
  progress.lastToken = data.token;
  state.leases.add(lease);
  state.members.attachLease(lease);
  return lease;
}

function acquireInstance(state: PoolState, execution: Execution, instance: string): void {
  const { owner } = assertDefined(state.instances.get(execution.tenantId, instance), "instance", execution);
  // Only a history with rules version 1 grants an instance whose owner is not waiting for its children.
  if (owner !== undefined && owner !== execution && owner.status !== "waiting")
    state.reindexExecution(owner, () => void (owner.ownsInstance = undefined));
  execution.ownsInstance = true;
}

export function foldExecutionGrant(state: PoolState, data: EventData<"LeaseGranted">): void {
  const { at } = state.progress;
  const slot = assertDefined(state.members.getSlot(data.memberId), "member", data);
  const ring = assertDefined(slot.process.ring, "ring", data);
  // The granted execution is normally the head of the ring, and finding it there avoids a store query.
  const { batchToken } = data;
  const next = batchToken === undefined ? state.queue.peekNext(ring) : state.queue.peekTenant(ring, data.tenantId);
  const isNext = next?.executionId === data.executionId && next.tenantId === data.tenantId;
  const execution = isNext ? next : getExecutionOrThrow(state, data);
  if (batchToken === undefined) advanceRound(state, ring, data.tenantId);
  else foldBatchGrowth(state, data);
  const lease = openLease(state, data, execution.changedAt, {
    instance: execution.instance,
    processKey: slot.process.key,
    slot: slot.index,
    previousToken: undefined,
    expiresAt: at + data.ttlMs,
    batchToken,
  });
  foldShareGrant(state, lease, ring);
  state.activity.applyGrant(lease.waitedMs);
  execution.token = data.token;
  execution.attempts = data.attempt;
  if (execution.instance !== undefined) acquireInstance(state, execution, execution.instance);
  state.setExecutionStatus(execution, "leased");
  const { rateLimit } = state.settings.getTenantSettings(execution.tenantId);
  if (rateLimit !== null) state.throttling.applyGrant(execution.tenantId, rateLimit, at);
  // A batch is one lease for `maxConcurrent`, and its further grants are counted when they are released.
  if (batchToken !== undefined) return state.queue.adjustLeaseCount(execution.tenantId, -1);
  const tenantQueue = state.queue.getTenantQueue(execution);
  if (tenantQueue !== undefined) state.queue.rings.countGrant(tenantQueue, ring);
  state.queue.updateBlocked(execution.tenantId);
}

export function foldContainerGrant(
  state: PoolState,
  data: EventData<"ContainerAssigned">,
  previousToken?: number,
): void {
  const container = state.containers.getOrThrow(data);
  openLease(state, data, container.changedAt, {
    instance: data.containerId,
    processKey: assertDefined(state.members.getProcess(data.memberId), "worker", data).key,
    slot: 0,
    previousToken,
    expiresAt: null,
    batchToken: undefined,
  });
  state.containers.applyAssignment(container, data.token, state.progress.at);
}

export function foldLeaseEnd(state: PoolState, { type, data }: LeaseEndEvent, payload: string | undefined): void {
  const { position, at } = state.progress;
  const lease = getLeaseOrThrow(state, data);
  const { batchToken } = lease;
  const holder = batchToken === undefined ? undefined : state.members.table.get(lease.processKey);
  const successor =
    batchToken === undefined ? undefined : foldBatchLeaseEnd(state, lease, getExecutionOrThrow(state, data), data);
  state.leases.remove(lease);
  const hourUsage = state.usage.applyLeaseEnd(data, at);
  foldShareLeaseEnd(state, lease, data.heldMs, successor === undefined);
  // The work of a lease that an erasure has revoked may still be running.
  const isBusy = data.outcome === "refused" || (type === "LeaseLost" && data.reason === "erased");
  state.members.detachLease(lease, type === "LeaseReleased", isBusy, successor);

  const { tenantId, containerId, status, delayMs, fault } = data;
  if (fault !== undefined) state.throttling.faults.record(tenantId, fault, at, state.progress.lastToken);
  if (containerId !== undefined)
    return state.containers.applyLeaseEnd(state.containers.getOrThrow({ tenantId, containerId }), at);

  const execution = getExecutionOrThrow(state, data);
  const isRecurring = hourUsage.leases > 1 || execution.scheduleId !== undefined || state.getWaitingCount(tenantId) > 0;
  state.workloads.applyLeaseEnd(execution, data, isRecurring);
  execution.token = undefined;
  if (lease.lastWrite > 0) execution.hasWrittenState = true;
  execution.isReturned = status === "queued" || undefined;
  if (data.outcome === "failed") execution.failures += 1;
  const isLost = type !== "LeaseReleased" && data.reason !== "left" && !lease.isRequeuing;
  if (isLost && !data.isWaived && !data.isBatchLoss) execution.lostLeases += 1;
  if ((isLost || data.outcome === "failed") && !isFinished(status!)) state.activity.increment("retried");
  if (type === "LeaseLost" && data.isWaived && data.reason !== "bystander") {
    execution.sharedCrashCount = (execution.sharedCrashCount ?? 0) + 1;
  }
  const hasOutcome = payload !== undefined && !(type === "LeaseReleased" && data.hasReasonOnly);
  if (hasOutcome || status === "completed") {
    state.payloads.release(execution.outcomePosition);
    execution.outcomePosition = state.payloads.add(position, tenantId, payload);
  }
  if (data.reason === "children" && (status === "waiting" || status === "cancelled")) foldWait(state, execution);
  const dueAt = delayMs === undefined ? undefined : at + delayMs;
  state.setExecutionStatus(execution, assertDefined(status, "next status", data), dueAt);
  state.queue.updateBlocked(tenantId);
  if (batchToken === undefined || batchToken === lease.token) return;
  // It has not stopped waiting.
  if (isUnstarted(data) && status === "queued") execution.changedAt = lease.grantedAt - lease.waitedMs;
  if (type === "LeaseReleased" && !isUnstarted(data)) chargeBatchedGrant(state, holder!, tenantId);
}
