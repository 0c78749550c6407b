// A member process: slots that each run one execution at a time.
import type { AdvertisedPipeline } from "../../events/catalog.ts";
import { listMemberIds } from "../../events/member-ids.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { DEFAULT_MAX_BATCH_MS, MAX_BATCH_MS, MAX_BATCH_SIZE, MAX_SLOTS } from "../../protocol/limits.ts";
import type { ExecutionGrant } from "../../protocol/results.ts";
import { DeadlineTimer } from "../../platform/deadline-timer.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { BatchRun, createUnstartedRelease } from "./batch-run.ts";
import { ExecutionRun } from "./execution-run.ts";
import { ProcessHandle } from "./handle.ts";
import type { ProcessSettings } from "./handle.ts";
import type { LeaseHandle } from "./lease-handle.ts";
import type { ExecutionLease } from "./lease.ts";
import { HeartbeatThread } from "./heartbeat-thread.ts";
import type { Release } from "./release-queue.ts";
import { validateFunction, validateInteger } from "../rpc/arguments.ts";

export interface MemberSettings<Input = unknown> extends ProcessSettings<ExecutionLease<Input>> {
  /** The default is unique. A second process under the same id supersedes the first. */
  readonly memberId?: string | undefined;
  /** Its result is the execution's output, and what it throws is the execution's error. */
  readonly work: (lease: ExecutionLease<Input>) => unknown;
  /** How many executions run at once in this process. Above 1, tenants share its globals. Default: 1. */
  readonly slots?: number | undefined;
  /** How many executions of one tenant may run, in order, between one `enter` and its `leave`. Default: 1. */
  readonly maxBatchSize?: number | undefined;
  /** A batch starts executions for this long after `enter`. The others are then requeued. Default: 1 s. */
  readonly maxBatchMs?: number | undefined;
  /** Reported by `members()`. */
  readonly pipelines?: readonly AdvertisedPipeline[] | undefined;
}

interface Slot {
  /** In a batch, the execution that started last. */
  run: ExecutionRun | undefined;
  batch: BatchRun | undefined;
  highestToken: number;
  tenantIds: readonly string[];
}

function hasLease({ run, batch }: Slot, token: number): boolean {
  return (batch?.listRuns() ?? [run]).some((each) => each?.leaseHandle.token === token);
}

export class Member extends ProcessHandle {
  readonly memberId: string;
  /** Safe for a member: the next attempt has a higher token, and this process accepts no other tenant. */
  protected readonly mayLeaveWhileRunning = true;
  readonly #slots: ReadonlyMap<string, Slot>;
  readonly #work: MemberSettings["work"];
  readonly #maxBatchMs: number;
  #runningCount = 0;
  /** For the TTLs of all slots. */
  readonly #expiryTimer: DeadlineTimer;

  private constructor(runtime: Runtime, memberId: string, settings: MemberSettings) {
    const { slots = 1, maxBatchSize = 1, maxBatchMs = DEFAULT_MAX_BATCH_MS } = settings;
    validateFunction("work", settings.work);
    validateInteger("slots", slots, 1, MAX_SLOTS);
    validateInteger("maxBatchSize", maxBatchSize, 1, MAX_BATCH_SIZE);
    validateInteger("maxBatchMs", maxBatchMs, 1, MAX_BATCH_MS);
    const batchFields = maxBatchSize > 1 ? { maxBatchSize, maxBatchMs } : undefined;
    super(runtime, memberId, settings, {
      registrationFields: { role: "member", slots, ...batchFields, pipelines: settings.pipelines?.slice() },
      listBusyMemberIds: () => [...this.#slots].filter(([, { run }]) => run !== undefined).map(([id]) => id),
      startLease: (grant) => this.#startLease(grant as ExecutionGrant),
      stopLease: (token) => this.#interruptLease(token),
    });
    this.memberId = memberId;
    this.#maxBatchMs = maxBatchMs;
    this.#work = (lease) => settings.work(lease);
    this.#expiryTimer = new DeadlineTimer(runtime.clock, () => this.#expireLeases());
    this.#slots = new Map(
      listMemberIds(memberId, slots).map((id) => [
        id,
        { run: undefined, batch: undefined, highestToken: 0, tenantIds: [] },
      ]),
    );
  }

  /**
   * Takes ownership of `runtime.transport`, unless it throws synchronously. With `connection`, the member has a
   * heartbeat thread. Users call `startMember`.
   */
  static start(runtime: Runtime, settings: MemberSettings, connection?: ConnectionOptions): Promise<Member> {
    const member = new Member(runtime, settings.memberId ?? `member-${runtime.random.id()}`, settings);
    if (connection === undefined) return member.open();
    member.session.heartbeatThread = new HeartbeatThread(member.session, connection);
    return member.session.heartbeatThread.prepare().then(() => member.open());
  }

  /** The number of releases without a reply. They are retried until the controller replies. */
  get pendingReleaseCount(): number {
    return this.session.releases.size;
  }

  /** The current and the previous tenant of each slot, without duplicates. */
  get recentlyLeasedTenantIds(): string[] {
    const perSlot = [...this.#slots.values()].flatMap(({ run, tenantIds }) =>
      tenantIds.slice(0, run === undefined ? 1 : 2),
    );
    return [...new Set(perSlot)];
  }

  /** The controller rejected `resume`, so the member registers only after its lease has ended. */
  get isResumptionUnsupported(): boolean {
    return this.session.registrar.isResumptionUnsupported;
  }

  protected *listLeaseHandles(): Generator<LeaseHandle> {
    for (const { run, batch } of this.#slots.values()) {
      if (batch !== undefined) for (const { leaseHandle } of batch.listRuns()) yield leaseHandle;
      else if (run !== undefined) yield run.leaseHandle;
    }
  }

  protected findLeaseHandle(token: number): LeaseHandle | undefined {
    return [...this.listLeaseHandles()].find((leaseHandle) => leaseHandle.token === token);
  }

  protected get isRunning(): boolean {
    return this.#runningCount > 0;
  }

  protected releaseResources(): Promise<void> | undefined {
    this.#expiryTimer.stop();
    return this.session.heartbeatThread?.close();
  }

  protected override updateDrain(): void {
    if (this.isDraining) {
      for (const { run, batch } of this.#slots.values()) {
        batch?.returnUnstarted();
        run?.signalDrain();
      }
    }
    super.updateDrain();
  }

  #interruptLease(token: number): void {
    const reason = new LeaseholdError("interrupted", "the execution was interrupted");
    const slot = this.#slots.values().find((each) => hasLease(each, token));
    if (slot?.batch === undefined) slot?.run?.leaseHandle.abort(reason);
    else slot.batch.interrupt(token, reason);
  }

  #startLease(grant: ExecutionGrant): void {
    const { session } = this;
    const slot = this.#slots.get(grant.memberId);
    if (slot === undefined) return;
    if (slot.run !== undefined || grant.token <= slot.highestToken || this.isDraining)
      return this.#rejectGrant(slot, grant);

    const run = new ExecutionRun(session, grant, this.#scheduleExpiry);
    const lastToken = (grant.batch?.at(-1) ?? grant).token;
    slot.run = run;
    this.#runningCount += 1;
    slot.highestToken = lastToken;
    slot.tenantIds = [grant.tenantId, ...slot.tenantIds.slice(0, 1)];
    this.#scheduleExpiry(run);
    if (grant.batch === undefined) {
      run.leaseHandle.finished = run
        .run(this.#work)
        .then((release) => this.#endLease(slot, lastToken, [run], [release]));
      return;
    }
    const runs = [run, ...grant.batch.map((each) => new ExecutionRun(session, each, this.#scheduleExpiry))];
    const batch = new BatchRun(session, runs, this.#maxBatchMs, (next) => this.#scheduleExpiry((slot.run = next)));
    slot.batch = batch;
    const finished = batch
      .run(this.#work)
      .then((releases) => this.#endLease(slot, lastToken, batch.listRuns(), releases));
    for (const { leaseHandle } of runs) leaseHandle.finished = finished;
  }

  /** Usually for a delayed duplicate of an ended grant, whose release the controller ignores. It is never started later. */
  #rejectGrant(slot: Slot, grant: ExecutionGrant): void {
    const { releases, drain } = this.session;
    const pendingTokens = new Set(releases.listTokens());
    for (const { token } of [grant, ...(grant.batch ?? [])]) {
      if (hasLease(slot, token) || pendingTokens.has(token)) continue;
      const isNew = token > slot.highestToken;
      const outcome = slot.run !== undefined && isNew ? "refused" : "returned";
      const drainingReason = drain.isAfterCrash ? "bystander" : "draining";
      const reason = this.isDraining ? drainingReason : outcome === "refused" ? "busy" : "stale";
      slot.highestToken = Math.max(slot.highestToken, token);
      releases.add(
        isNew && token !== grant.token ? createUnstartedRelease(token) : { lease: { token }, outcome, reason },
      );
    }
  }

  #endLease(slot: Slot, lastToken: number, runs: readonly ExecutionRun[], releases: readonly Release[]): void {
    const { session } = this;
    slot.run = slot.batch = undefined;
    for (const release of releases) session.releases.add(release);
    for (const run of runs) run.reportLateError();
    if (--this.#runningCount === 0) {
      session.heartbeatThread?.clearLeaseDeadline();
      // No other slot's release can share the message.
      session.rpcClient.flush();
    }
    // The controller may still count this slot as busy, or a postponed registration may now be possible.
    if (slot.highestToken !== lastToken || session.registrar.isResumptionUnsupported) session.scheduleHeartbeat();
  }

  readonly #scheduleExpiry = ({ leaseHandle: { deadline } }: ExecutionRun): void => {
    this.session.heartbeatThread?.extendLeaseDeadline(deadline);
    this.#expiryTimer.scheduleBy(deadline, this.session.runtime.clock.monotonicMs());
  };

  #expireLeases(): void {
    const now = this.session.runtime.clock.monotonicMs();
    for (const { run } of this.#slots.values()) {
      if (run === undefined) continue;
      if (run.leaseHandle.deadline > now) {
        this.#scheduleExpiry(run);
      } else {
        // This includes a lost lease: work that ignores its signal would otherwise keep the slot busy permanently.
        const message = "the lease exceeded its TTL; increase the TTL, or call extend()";
        run.leaseHandle.abort(new LeaseholdError("lease_expired", message));
        this.session.drain.begin(`lease ${run.leaseHandle.token} ran past its TTL`);
      }
    }
  }
}
