// Formats an event as one line of English, for `audit show`.
import type { EventData, Failure, LeaseEndData, LeaseFields } from "../events/catalog.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { quoteValue } from "../protocol/errors.ts";

const LOSS_REASONS = new Map([
  ["declared_dead", "its process was silent for the member timeout, and was declared dead"],
  ["superseded", "another process registered under the same id"],
  ["crashed", "its process crashed"],
  ["bystander", "other work crashed its process"],
  ["erased", "its tenant was being erased"],
  ["left", "its process left the pool without releasing it"],
  ["ledger_replaced", "the ledger was replaced, and its holder no longer ran it"],
]);

function formatSubject(data: { tenantId: string; executionId?: string | null; containerId?: string }): string {
  const { tenantId, executionId, containerId } = data;
  const subject =
    containerId === undefined ? `execution ${quoteValue(executionId ?? "")}` : `container ${quoteValue(containerId)}`;
  return `${subject} of ${quoteValue(tenantId)}`;
}

function formatLease(data: LeaseFields): string {
  return `lease ${data.token} on ${formatSubject(data)}`;
}

function formatSchedule({ tenantId, scheduleId }: EventData<"ScheduleRemoved">): string {
  return `schedule ${quoteValue(scheduleId)} of ${quoteValue(tenantId)}`;
}

function formatScope(tenantId: string | null): string {
  return tenantId === null ? "the pool" : `tenant ${quoteValue(tenantId)}`;
}

/** The parts of a payload that a formatted event shows. */
function parseTexts(payload: string | undefined): { error?: Failure; reason?: string } {
  return payload === undefined ? {} : (JSON.parse(payload) as object);
}

function formatError(payload: string | undefined): string {
  const { error } = parseTexts(payload);
  return error === undefined ? "" : `; ${error.code}: ${quoteValue(error.message)}`;
}

function formatReason(reason: string | undefined): string {
  return reason === undefined ? "" : `: ${JSON.stringify(reason)}`;
}

function formatLeaseEnd(data: LeaseEndData, payload?: string): string {
  const { heldMs, status, delayMs } = data;
  const next = status === null ? "" : `; now ${status}${delayMs === undefined ? "" : ` for ${delayMs} ms`}`;
  return `; held ${heldMs} ms${next}${data.outcome === "completed" ? "" : formatError(payload)}`;
}

export function formatEvent(event: LedgerEvent): string {
  return describeEvent(event) + (event.isErased ? " (payload removed)" : "");
}

function describeEvent({ type, data, payload }: LedgerEvent): string {
  const getReason = (): string | undefined => parseTexts(payload).reason ?? (data as { reason?: string }).reason;
  switch (type) {
    case "PoolCreated":
      return `the pool was created, with ledger id ${data.ledgerId}`;
    case "PoolConfigured":
      return `settings were changed: ${JSON.stringify(data)}`;
    case "LedgerImported":
      return `the ${data.eventCount} events before this one were imported`;
    case "LedgerRestored":
      return `the ledger was restored from a backup that ended at position ${data.backupHead.position}`;
    case "FormatUpgraded":
      return `the pool continues in ledger format ${data.format}`;
    case "SnapshotTaken":
      return `a snapshot of ${data.bytes} bytes was stored for position ${data.head.position}`;
    case "HistoryTrimmed":
      return `the history up to position ${data.start.position} is past its retention`;
    case "ContentExpired":
      return `the content of finished work up to position ${data.throughPosition} is past its retention`;
    case "TenantErasureRequested":
      return `the erasure of tenant ${quoteValue(data.tenantId)} was requested`;
    case "TenantErased":
      return `tenant ${quoteValue(data.tenantId)} was erased`;
    case "RemovalCompleted":
      return `the removals that are recorded up to position ${data.throughPosition} are complete`;
    case "ControllerElected":
      return `controller ${quoteValue(data.controllerId)} took the lead`;

    case "LeasingPaused":
      return `${formatScope(data.tenantId)} was paused${formatReason(getReason())}`;
    case "LeasingResumed":
      return `${formatScope(data.tenantId)} was resumed`;
    case "InstancePaused":
      return `instance ${quoteValue(data.instance)} of ${quoteValue(data.tenantId)} was paused${formatReason(getReason())}`;
    case "InstanceResumed":
      return `instance ${quoteValue(data.instance)} of ${quoteValue(data.tenantId)} was resumed`;
    case "TenantThrottled":
      return `${formatScope(data.tenantId)} ${data.isBackoff ? "is backed off after repeated faults" : data.isOverBudget ? "reached its memory limit" : "used up its rate limit"}, and waits ${data.forMs} ms`;
    case "TenantUnthrottled":
      return `${formatScope(data.tenantId)} is no longer throttled`;

    case "ScheduleEnsured":
      return `${formatSchedule(data)} was set to ${data.cron === undefined ? `every ${data.everyMs} ms` : quoteValue(data.cron)}`;
    case "ScheduleTicked": {
      const result =
        data.executionId === null ? `was skipped (${data.skipped})` : `is execution ${quoteValue(data.executionId)}`;
      return `the tick of ${formatSchedule(data)} for ${new Date(data.tickAt).toISOString()} ${result}`;
    }
    case "ScheduleRemoved":
      return `${formatSchedule(data)} was removed`;
    case "SchedulePaused":
      return `${formatSchedule(data)} was paused${formatReason(getReason())}`;
    case "ScheduleResumed":
      return `${formatSchedule(data)} was resumed`;

    case "MemberRegistered":
      return `${data.role} ${quoteValue(data.memberId)} registered${data.slots > 1 ? ` with ${data.slots} slots` : ""}`;
    case "MemberResumed":
      return `${quoteValue(data.memberId)} came back, still running ${data.leaseCount} of its leases`;
    case "MemberSuperseded":
      return `${quoteValue(data.memberId)} was superseded by a new process with its id`;
    case "MemberDrainRequested":
      return `${quoteValue(data.memberId)} began to drain${formatReason(getReason())}`;
    case "MemberFreed":
      return `${quoteValue(data.memberId)} reported itself empty`;
    case "MemberLeft":
      return `${quoteValue(data.memberId)} ${data.crash === undefined ? "left" : "crashed"}`;
    case "MemberDeclaredDead":
      return `${quoteValue(data.memberId)} was silent for the member timeout, and was declared dead`;

    case "ExecutionQueued":
      return `${formatSubject(data)} was submitted for ${quoteValue(data.pipeline)}; now ${data.status}`;
    case "ExecutionJoined":
      return `submit ${quoteValue(data.submittedAs)} joined ${formatSubject(data)}, now of class ${data.executionClass}`;
    case "ChildrenAttached":
      if (data.children.length === 0)
        return `${formatSubject(data)} can attach no further children, and so cannot wait`;
      return `${formatSubject(data)} counts ${data.children.map(({ executionId }) => quoteValue(executionId)).join(", ")} among its children`;
    case "ChildResultsRetained":
      return `${formatSubject(data)} keeps the results of ${data.childIndexes.length} of its children from retention`;
    case "ChildResultsReleased":
      return `${formatSubject(data)} no longer keeps its children's results from retention`;
    case "ExecutionAdmitted":
      return `${formatSubject(data)} joined the queue`;
    case "ExecutionHeld":
      return `${formatSubject(data)} waits for its instance`;
    case "ExecutionCancelled":
      return `${formatSubject(data)} was cancelled`;
    case "ExecutionRetried":
      return `${formatSubject(data)} was retried as run ${data.run}; now ${data.status}`;

    case "LeaseGranted":
      return `${quoteValue(data.memberId)} got ${formatLease(data)}, attempt ${data.attempt}, for ${data.ttlMs} ms${data.batchToken === undefined ? "" : `, in the batch of lease ${data.batchToken}`}`;
    case "LeaseExtended":
      return `${formatLease(data)} was given ${data.ttlMs} ms${data.isGrace ? " of grace after an outage" : " from now"}`;
    case "InterruptRequested":
      return `${formatLease(data)} was interrupted${data.isRequeue ? " to be requeued" : ""}`;
    case "ProgressReported":
      return `${formatLease(data)} reported progress`;
    case "LogWritten":
      return `${formatLease(data)} logged ${data.lineCount} line${data.lineCount === 1 ? "" : "s"}${data.isTruncated ? ", and reached its limit" : ""}`;
    case "LeaseReleased": {
      const reason = getReason();
      const outcome = data.outcome + (reason === undefined ? "" : ` (${quoteValue(reason)})`);
      return `${quoteValue(data.memberId)} released ${formatLease(data)} as ${outcome}${formatLeaseEnd(data, payload)}`;
    }
    case "LeaseExpired":
      return `${quoteValue(data.memberId)} lost ${formatLease(data)}: it ran past its TTL${formatLeaseEnd(data, payload)}`;
    case "LeaseLost": {
      const reason = LOSS_REASONS.get(data.reason ?? "") ?? data.reason;
      return `${quoteValue(data.memberId)} lost ${formatLease(data)}: ${reason}${formatLeaseEnd(data, payload)}`;
    }
    case "LateErrorReported":
      return `attempt ${data.attempt} of ${formatSubject(data)} threw after its lease had ended${formatError(payload)}`;

    case "StateWritten":
      return `${formatLease(data)} ${data.isDeleted ? "deleted" : "wrote"} ${quoteValue(data.name)} in ${quoteValue(data.instance)}`;
    case "StateSet":
      return `an operator ${data.isDeleted ? "deleted" : "wrote"} ${quoteValue(data.name)} in ${quoteValue(data.instance)} of ${quoteValue(data.tenantId)}`;

    case "ContainerEnsured":
      return `${formatSubject(data)} was defined${data.isDynamic ? " as dynamic" : ""}`;
    case "ContainerRemoved":
      return `${formatSubject(data)} was removed`;
    case "ContainerAssigned":
      return `${quoteValue(data.memberId)} got ${formatLease(data)}`;
    case "ContainerReclaimed":
      return `${quoteValue(data.memberId)} reclaimed ${formatLease(data)}, which was ${data.previousToken} in the replaced ledger${data.missingSubmits ? `; ${data.missingSubmits.count} or more of its submissions may be missing` : ""}`;
    case "ContainerFailed":
      return `${formatSubject(data)} failed on ${quoteValue(data.memberId)} (failure ${data.failures})${formatError(payload)}`;
  }
}
