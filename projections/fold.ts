// Applies an event to the projections. The commands have validated it already, so a fold makes no decisions.
import type { EventData } from "../src/events/catalog.ts";
import type { DomainEvent, EventMetadata } from "../src/events/envelope.ts";
import { createExecution } from "./executions.ts";
import { foldAttachment, foldChildSubmit, foldRetainedResults } from "./fold-children.ts";
import { foldDeparture, foldLateError } from "./fold-crashes.ts";
import {
  foldContainerGrant,
  foldExecutionGrant,
  foldLeaseEnd,
  getExecutionOrThrow,
  getLeaseOrThrow,
} from "./fold-leases.ts";
import { foldRetry } from "./fold-retry.ts";
import { foldSchedulingMode } from "./fold-shares.ts";
import { assertDefined, InvariantError } from "./invariant.ts";
import { TOKENS_PER_MS } from "./leases.ts";
import { ERASED } from "./payloads.ts";
import type { PoolState } from "./pool-state.ts";
import { joinKey } from "./tables.ts";

export function foldEvent(state: PoolState, event: DomainEvent, metadata: EventMetadata): void {
  const { progress, settings, members, leases, containers, throttling } = state;
  if (metadata.position !== progress.position + 1) {
    throw new InvariantError(`event ${metadata.position} does not follow event ${progress.position}`);
  }
  const payload = metadata.isErased ? ERASED : event.payload;
  const previousEventAt = progress.at;
  progress.position = metadata.position;
  progress.at = metadata.at;
  if (metadata.requestDigest !== undefined) state.appliedRequests.recordRequest(metadata.requestDigest, metadata.at);
  if (state.tenantErasures.activeCount > 0) state.tenantErasures.applyProgress(event, metadata);

  switch (event.type) {
    case "PoolCreated":
      state.retention.applyFormat(event.data.format, metadata.position);
      return settings.applyCreation(event.data);
    case "FormatUpgraded":
      state.payloads.releaseRetained();
      return state.retention.applyFormat(event.data.format, metadata.position);
    case "SnapshotTaken":
      return state.retention.applySnapshot(event.data, metadata);
    case "HistoryTrimmed":
    case "ContentExpired":
    case "TenantErased":
      state.retention.applyRemoval(event, metadata);
      if (event.type === "TenantErased") return state.workloads.deleteTenant(event.data.tenantId);
      return state.workloads.deleteThrough(state.retention.startPosition);
    case "TenantErasureRequested":
      state.tenantErasures.applyRequest(event.data.tenantId, progress.lastToken, metadata);
      return updateBlocked(state, event.data);
    case "RemovalCompleted":
      return state.retention.applyCompletion(event.data, metadata);
    case "PoolConfigured":
      return foldConfiguration(state, event.data, metadata);
    case "LedgerImported":
      state.activity.applyDiscontinuity(previousEventAt);
      return leases.addUnobservedTime(metadata.at - previousEventAt);
    case "LedgerRestored":
      state.activity.applyDiscontinuity(previousEventAt);
      leases.addUnobservedTime(metadata.at - previousEventAt);
      return settings.applyRestore(event.data, metadata);
    case "ControllerElected":
      leases.addUnobservedTime(metadata.at - previousEventAt);
      skipLostTokens(state, metadata.at, previousEventAt);
      state.activity.applyElection(event.data.rulesVersion);
      settings.applyElection(event.data, metadata, previousEventAt);
      return members.applyRulesVersion();

    case "LeasingPaused":
      throttling.applyPause(event.data);
      return updateBlocked(state, event.data);
    case "LeasingResumed":
      throttling.applyResume(event.data.tenantId);
      return updateBlocked(state, event.data);
    case "InstancePaused":
      state.instancePauses.applyPause(event.data, metadata.at);
      return state.instances.updatePause(event.data);
    case "InstanceResumed":
      state.instancePauses.applyResume(event.data);
      return state.instances.updatePause(event.data);
    case "TenantThrottled":
      throttling.applyThrottle({ ...event.data, until: metadata.at + event.data.forMs });
      return updateBlocked(state, event.data);
    case "TenantUnthrottled":
      throttling.clearThrottle(event.data.tenantId);
      return updateBlocked(state, event.data);

    case "ScheduleEnsured":
      return state.schedules.applyEnsure(event.data, payload, metadata.position);
    case "ScheduleTicked":
      return state.schedules.applyTick(event.data);
    case "ScheduleRemoved":
      return state.schedules.applyRemoval(event.data);
    case "SchedulePaused":
      return state.schedules.applyPause(event.data);
    case "ScheduleResumed":
      return state.schedules.applyResume(event.data);

    case "MemberRegistered":
      return members.applyRegistration(event.data, metadata.at, foldRegistrationTokens(state, event.data));
    case "MemberResumed":
      return foldResume(state, event.data);
    case "MemberDrainRequested":
      return members.applyDrain(members.getOrThrow(event.data), event.data, metadata.at);
    case "MemberFreed":
      return members.markSlotFree(assertDefined(members.getSlot(event.data.memberId), "member", event.data));
    case "MemberSuperseded":
    case "MemberLeft":
    case "MemberDeclaredDead":
      return foldDeparture(state, event);

    case "ExecutionQueued":
      state.payloads.add(metadata.position, event.data.tenantId, payload);
      state.workloads.applyStatus(event.data);
      state.activity.increment("submitted");
      return state.indexExecution(foldChildSubmit(state, createExecution(event.data, payload, metadata)));
    case "ExecutionJoined":
      return foldDedupeJoin(state, event.data, metadata);
    case "ChildrenAttached":
      return foldAttachment(state, event.data);
    case "ChildResultsRetained":
    case "ChildResultsReleased":
      return foldRetainedResults(state, event, payload);
    case "ExecutionAdmitted":
      return state.setExecutionStatus(getExecutionOrThrow(state, event.data), "queued");
    case "ExecutionHeld":
      return state.setExecutionStatus(getExecutionOrThrow(state, event.data), "held");
    case "ExecutionCancelled": {
      const execution = getExecutionOrThrow(state, event.data);
      execution.decidedBy = metadata.correlationId;
      return state.setExecutionStatus(execution, "cancelled");
    }
    case "ExecutionRetried":
      state.activity.increment("submitted");
      return foldRetry(state, event.data, payload, metadata);

    case "LeaseGranted":
      return foldExecutionGrant(state, event.data);
    case "LeaseExtended":
      return leases.extend(getLeaseOrThrow(state, event.data), event.data, metadata.at);
    case "InterruptRequested":
      return foldInterrupt(state, event.data, metadata);
    case "ProgressReported":
      return foldProgress(state, event.data, payload);
    case "LogWritten": {
      const execution = getExecutionOrThrow(state, event.data);
      state.logs.applyWrite(execution, event.data, payload);
      return state.executions.markDirty(execution);
    }
    case "LeaseReleased":
    case "LeaseExpired":
    case "LeaseLost":
      return foldLeaseEnd(state, event, payload);
    case "LateErrorReported":
      return foldLateError(state, event.data, payload);

    case "StateWritten":
      leases.recordWrite(getLeaseOrThrow(state, event.data), event.data.sequence, metadata.at);
      return state.instanceState.applyWrite(event.data, payload, metadata.position);
    case "StateSet":
      if (event.data.writeId !== undefined) {
        state.history.greatestIds.add(event.data.tenantId, event.data.writeId);
        state.appliedWriteIds.put(joinKey(event.data.tenantId, event.data.writeId), true);
      }
      return state.instanceState.applyWrite(event.data, payload, metadata.position);

    case "ContainerEnsured":
      return stopContainerLease(state, containers.applyEnsure(event.data, payload, metadata).token);
    case "ContainerRemoved":
      stopContainerLease(state, containers.get(event.data)?.token);
      return containers.applyRemoval(event.data, progress.lastToken, metadata);
    case "ContainerAssigned":
      return foldContainerGrant(state, event.data);
    case "ContainerReclaimed":
      return foldContainerGrant(state, event.data, event.data.previousToken);
    case "ContainerFailed":
      return containers.applyFailure(
        containers.getOrThrow(event.data),
        event.data.failures,
        payload,
        metadata.position,
      );
  }
}

/**
 * While tokens are ahead of the clock they are consecutive, so a restored ledger would repeat those of its discarded
 * grants. An election skips as many tokens as the time since the previous event could have produced.
 */
function skipLostTokens({ progress }: PoolState, at: number, previousEventAt: number): void {
  if (progress.lastToken >= (at + 1) * TOKENS_PER_MS)
    progress.lastToken += Math.max(1, at - previousEventAt) * TOKENS_PER_MS;
}

/** Updates `lastToken` from a registration. For a reclaiming worker, returns the highest token that is stale. */
function foldRegistrationTokens(
  { progress }: PoolState,
  data: { highestToken: number; isReclaiming: boolean },
): number | null {
  progress.lastToken = Math.max(progress.lastToken, data.highestToken);
  if (!data.isReclaiming) return null;
  progress.reclaimingSince = progress.at;
  return progress.lastToken;
}

function foldResume(state: PoolState, data: EventData<"MemberResumed">): void {
  const process = state.members.getOrThrow(data);
  const { staleThrough } = process;
  const reclaimThrough = foldRegistrationTokens(state, data);
  if (reclaimThrough === null && staleThrough !== null) {
    // The worker has finished reclaiming, so it no longer runs the leases that it did not reclaim.
    for (const lease of process.leases)
      if (lease.token <= staleThrough) state.leases.markOrphaned(lease, "ledger_replaced");
  }
  state.members.applyResume(process, reclaimThrough === null ? null : (staleThrough ?? reclaimThrough), data.sequence);
}

function foldInterrupt(state: PoolState, data: EventData<"InterruptRequested">, metadata: EventMetadata): void {
  const execution = getExecutionOrThrow(state, data);
  state.leases.update(getLeaseOrThrow(state, data), { isStopping: true, isRequeuing: data.isRequeue });
  execution.decidedBy = metadata.correlationId;
  state.executions.markDirty(execution);
  if (!data.isRequeue) state.children.removeFromIndex(execution);
}

function foldProgress(state: PoolState, data: EventData<"ProgressReported">, payload: string | undefined): void {
  const execution = getExecutionOrThrow(state, data);
  state.leases.recordProgress(getLeaseOrThrow(state, data), data.sequence, state.progress.at);
  state.payloads.release(execution.progressPosition);
  execution.progressPosition = state.payloads.add(state.progress.position, data.tenantId, payload);
  state.executions.markDirty(execution);
}

function foldDedupeJoin(state: PoolState, data: EventData<"ExecutionJoined">, { at }: EventMetadata): void {
  const execution = getExecutionOrThrow(state, data);
  state.history.greatestIds.add(data.tenantId, data.submittedAs);
  state.dedupe.joined.put(joinKey(data.tenantId, data.submittedAs), data.executionId);
  state.reindexExecution(execution, () => {
    execution.executionClass = data.executionClass;
    if (data.delayMs !== undefined) execution.dueAt = at + data.delayMs;
  });
}

function foldConfiguration(state: PoolState, data: EventData<"PoolConfigured">, metadata: EventMetadata): void {
  const { settings, queue, throttling } = state;
  const { scheduling } = settings.pool;
  settings.applyConfiguration(data, metadata, state.members.table.size > 0);
  if (settings.pool.scheduling !== scheduling) foldSchedulingMode(state);
  const throttledIds = [...throttling.throttles.values()].map(({ tenantId }) => tenantId);
  const configuredIds = data.tenants.map(({ tenantId }) => tenantId);
  const affectedIds = data.tenantDefaults === undefined ? configuredIds : [...queue.listTenantIds(), ...throttledIds];
  for (const tenantId of affectedIds) {
    const throttle = throttling.throttles.get(tenantId);
    // The rate limit may have changed, so the throttle is due for a check now.
    if (throttle !== undefined) throttling.applyThrottle({ ...throttle, until: metadata.at, isOverBudget: false });
    queue.updateBlocked(tenantId);
    for (const tenantQueue of queue.listTenantQueues(tenantId)) queue.rings.updateOrder(tenantQueue);
  }
}

function updateBlocked({ queue }: PoolState, { tenantId }: { tenantId: string | null }): void {
  if (tenantId !== null) queue.updateBlocked(tenantId);
}

function stopContainerLease(state: PoolState, token: number | undefined): void {
  if (token !== undefined) state.leases.update(getLeaseOrThrow(state, { token }), { isStopping: true });
}
