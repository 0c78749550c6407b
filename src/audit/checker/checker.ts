// An independent check of a history against the guarantees. It shares no code with the commands that produce events or
// the projections that fold them: of their modules it imports only the event catalogue and the chain, which a test enforces.
import { isUnstarted } from "../../events/batch-rules.ts";
import type { EventData } from "../../events/catalog.ts";
import { isRuleActive } from "../../events/rules-version.ts";
import type { VersionedRule } from "../../events/rules-version.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import { ErasureChecker } from "./erasures.ts";
import { ExecutionChecker, WAITING } from "./executions.ts";
import { FaultChecker } from "./faults.ts";
import type { ChunkStore } from "./finished-executions.ts";
import { InterruptChecker } from "./interrupts.ts";
import { LeaseChecker } from "./leases.ts";
import { LogChecker } from "./logs.ts";
import { ProcessChecker } from "./processes.ts";
import { RetentionChecker } from "./retention.ts";
import { RotationChecker } from "./rotation.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { TenantLimitChecker } from "./tenant-limits.ts";
import { TickChecker } from "./ticks.ts";
import { quoteId, ViolationError, fail } from "./violation.ts";

export class Checker {
  #at = 0;
  #rulesVersion: number | undefined;
  readonly #isRuleActive = (rule: VersionedRule): boolean => isRuleActive(rule, this.#rulesVersion);
  readonly #processes = new ProcessChecker((member, acceptsWork) => this.#rotation.setAcceptsWork(member, acceptsWork));
  readonly #leases = new LeaseChecker(this.#isRuleActive);
  readonly #logs = new LogChecker();
  readonly #faults = new FaultChecker();
  readonly #erasures = new ErasureChecker();
  readonly #retention = new RetentionChecker();
  readonly #limits = new TenantLimitChecker(this.#erasures);
  readonly #rotation: RotationChecker = new RotationChecker(this.#limits, this.#isRuleActive);
  readonly #ticks = new TickChecker();
  readonly #interrupts = new InterruptChecker();
  readonly #executions: ExecutionChecker;

  /** `chunks` grows with the history. */
  constructor(chunks: ChunkStore) {
    this.#executions = new ExecutionChecker(this.#isRuleActive, this.#rotation, this.#retention, chunks);
  }

  /** Continues from a snapshot instead of the first event. Call it before `check`. */
  restore(rows: SnapshotRows): void {
    this.#at = rows.get("progress").at;
    this.#rulesVersion = rows.get("pool").election?.rulesVersion;
    this.#logs.restore(rows);
    this.#leases.restore(rows, this.#processes.restore(rows));
    const parts = [this.#retention, this.#erasures, this.#faults, this.#ticks, this.#limits, this.#executions];
    for (const part of [...parts, this.#interrupts, this.#executions.instances.pauses, this.#rotation])
      part.restore(rows);
  }

  get counts(): { executions: number; leases: number; openLeases: number } {
    return { executions: this.#executions.count, leases: this.#leases.count, openLeases: this.#leases.openCount };
  }

  /** Call with each event in order. Throws `ViolationError` at the first that violates a guarantee. */
  check(event: LedgerEvent): void {
    try {
      this.#checkEvent(event);
    } catch (error) {
      throw error instanceof ViolationError ? new ViolationError(error.rule, event.position, error.problem) : error;
    }
  }

  #checkEvent(event: LedgerEvent): unknown {
    const { type, data, position } = event;
    const { at } = event;
    if (at < this.#at) fail("time", `it is ${this.#at - at} ms earlier than the event before it`);
    this.#at = this.#rotation.at = at;
    this.#retention.recordTime(position, at);
    const processes = this.#processes;
    const leases = this.#leases;
    const executions = this.#executions;
    const erasures = this.#erasures;
    switch (type) {
      case "PoolCreated":
      case "FormatUpgraded":
        return undefined;
      case "SnapshotTaken":
        return this.#retention.onSnapshotTaken(data, position);
      case "HistoryTrimmed":
        return this.#retention.onTrimmed(data, at);
      case "ContentExpired":
        return this.#retention.onExpired(data, at);
      case "TenantErasureRequested":
        erasures.onRequested(data.tenantId, leases.highestToken);
        return this.#rotation.updateBlocked(position, [data.tenantId]);
      case "TenantErased":
        return erasures.onErased(data.tenantId, position, this.#describeRemainingWork(data.tenantId));
      case "RemovalCompleted":
        if (data.throughPosition >= position) fail("retention", "it completes a removal that is not recorded yet");
        return this.#rotation.updateBlocked(position, erasures.onCompleted(data));
      case "ContainerEnsured":
        return erasures.onContainerEnsured(data);
      case "ContainerRemoved":
        return erasures.onContainerRemoved(data);
      case "LedgerImported":
      case "LedgerRestored":
        return leases.recordGap();
      case "ControllerElected":
        this.#rulesVersion = data.rulesVersion;
        this.#rotation.onElected();
        return leases.recordGap();
      case "PoolConfigured":
        this.#retention.onConfigured(data);
        this.#limits.onConfigured(data, at);
        return this.#rotation.onConfigured(data, leases.listOpen(), position);

      case "LeasingPaused":
      case "LeasingResumed":
        this.#limits.setPaused(data.tenantId, type === "LeasingPaused");
        return this.#rotation.updateBlocked(position, data.tenantId === null ? [] : [data.tenantId]);
      case "InstancePaused":
      case "InstanceResumed":
        erasures.setInstancePaused(data, type === "InstancePaused");
        return executions.instances.setPaused(data, type === "InstancePaused");
      case "TenantThrottled":
        if (data.isBackoff) this.#faults.checkBackoff(data, at);
        this.#limits.onThrottled(data, at);
        return this.#rotation.updateBlocked(position, [data.tenantId]);
      case "TenantUnthrottled":
        this.#limits.onUnthrottled(data.tenantId);
        return this.#rotation.updateBlocked(position, [data.tenantId]);

      case "ScheduleEnsured":
        erasures.onScheduleEnsured(data);
        return this.#ticks.onEnsured(data);
      case "ScheduleRemoved":
        erasures.onScheduleRemoved(data);
        return this.#ticks.onRemoved(data);
      case "SchedulePaused":
        return this.#ticks.onPaused(data);
      case "ScheduleResumed":
        return this.#ticks.onResumed(data, at);
      case "ScheduleTicked":
        this.#ticks.onTicked(data, at);
        return (
          data.executionId !== null && executions.expectStatus({ ...data, executionId: data.executionId }, WAITING)
        );

      case "MemberRegistered":
        leases.observeToken(data.highestToken);
        return processes.onRegistered(data);
      case "MemberResumed":
        leases.observeToken(data.highestToken);
        return processes.onResumed(data);
      case "MemberDrainRequested":
        return processes.onDrainRequested(data);
      case "MemberFreed":
        return processes.expectProcess(data.memberId, "member").busy.delete(data.memberId);
      case "MemberSuperseded":
        return processes.onRemoved(data, position);
      case "MemberLeft":
      case "MemberDeclaredDead":
        return leases.markAbandoned(processes.onRemoved(data, position));

      case "ExecutionQueued":
        erasures.checkMayAdd(data);
        this.#ticks.onSubmitted(data, at);
        return executions.onSubmitted(data, position);
      case "ExecutionJoined":
        erasures.checkMayAdd(data);
        return executions.onJoined(data, position);
      case "ChildrenAttached":
        erasures.checkMayAdd(data);
        return executions.onChildrenAttached(data);
      case "ChildResultsRetained":
      case "ChildResultsReleased":
        return executions.checkIsParent(data);
      case "ExecutionAdmitted":
        return executions.onAdmitted(data, position);
      case "ExecutionHeld":
        return executions.onHeld(data, position);
      case "ExecutionCancelled":
        leases.batches.onFinished(data);
        return executions.onCancelled(data, position);
      case "ExecutionRetried":
        erasures.checkMayAdd(data);
        return executions.onRetried(data, position);

      case "LeaseGranted":
        return this.#onGranted(data, position, at);
      case "ContainerAssigned":
        return leases.onGranted(data, processes.expectAvailable(data.memberId, "worker"), data.containerId, at);
      case "ContainerReclaimed":
        erasures.checkMayAdd(data);
        return leases.onGranted(data, processes.expectProcess(data.memberId, "worker"), data.containerId, at);
      case "LeaseExtended":
        return data.isGrace ? leases.expectOpen(data, "one-ending") : leases.onExtended(data, at);
      case "InterruptRequested":
        this.#interrupts.onRequested(data);
        return leases.expectOpen(data, "one-ending");
      case "ContainerFailed":
        return leases.expectHeld(data, "no-stale-write");
      case "ProgressReported":
        return leases.onProgress(data);
      case "LogWritten":
        erasures.checkMayAdd(data);
        leases.expectHeld(data, "no-stale-write");
        return this.#logs.onWritten(data, executions.expectStatus(data, ["leased"]).attempts);
      case "StateSet":
        erasures.onStateChanged(data);
        leases.onStateSet(data);
        return executions.instances.checkUnowned(data);
      case "StateWritten":
        erasures.checkMayAdd(data);
        erasures.onStateChanged(data);
        return leases.onStateWritten(data, position, processes.reclaiming.size > 0);
      case "LeaseReleased":
      case "LeaseExpired":
      case "LeaseLost":
        return this.#onLeaseEnded(event);
      case "LateErrorReported":
        erasures.checkLateError(data);
        executions.checkAttempted(data);
        return data.fault && this.#faults.recordFault(data.tenantId, data.fault, at);

      default:
        // A new event type is a compile error until it is handled here.
        return event satisfies never;
    }
  }

  #onGranted(data: EventData<"LeaseGranted">, position: number, at: number): void {
    const execution = this.#executions.expectStatus(data, ["queued"]);
    const { instance, poolKey } = execution;
    this.#leases.checkNoneAbandoned();
    const holder = this.#processes.expectAvailable(data.memberId, "member");
    if (holder.poolKey !== poolKey) fail("one-lease", `${quoteId(data.memberId)} has another pool key than the work`);
    this.#leases.batches.onGranted(data, holder, position);
    this.#leases.onGranted(data, holder, instance, at, data.ttlMs);
    this.#executions.onGranted(execution, data, holder, position);
  }

  #onLeaseEnded({ type, data, position, at }: LedgerEvent<"LeaseReleased" | "LeaseExpired" | "LeaseLost">): void {
    const { tenantId, containerId, token } = data;
    const { batch, holder, grantedAt } = this.#leases.onEnded(data, type === "LeaseReleased", at);
    if (type === "LeaseLost" && data.reason === "erased") this.#erasures.checkRevoked(data);
    if (containerId !== undefined) this.#erasures.onContainerLeaseEnded(tenantId, containerId);
    if (data.fault !== undefined) this.#faults.recordFault(tenantId, data.fault, at);
    this.#logs.onLeaseEnded(token);
    this.#interrupts.onLeaseEnded(data);
    this.#executions.onLeaseEnded(data, batch, position);
    if (batch === undefined || batch.token === token) return;
    if (isUnstarted(data)) this.#limits.refundGrant(tenantId, grantedAt);
    else if (type === "LeaseReleased") this.#rotation.chargeBatchedGrant(holder, tenantId, position);
  }

  #describeRemainingWork(tenantId: string): string | undefined {
    const [executionId, token] = [this.#executions.findUnfinishedId(tenantId), this.#leases.findOpenToken(tenantId)];
    if (executionId !== undefined) return `execution ${quoteId(executionId)}`;
    return token === undefined ? undefined : `lease ${token}`;
  }
}
