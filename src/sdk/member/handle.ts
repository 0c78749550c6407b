// The public API that members and workers share: status properties, draining and closing.
import { LeaseholdError } from "../../protocol/errors.ts";
import { validateId, validatePoolName } from "../../protocol/ids.ts";
import { DeadlineTimer } from "../../platform/deadline-timer.ts";
import { waitWithTimeout } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";
import type { Labels } from "./labels.ts";
import type { LeaseHandle } from "./lease-handle.ts";
import type { Lease, Participant } from "./lease.ts";
import { isInScope } from "./scope.ts";
import { attributionStorage } from "./scope.ts";
import { Session } from "./session.ts";
import type { Role } from "./session.ts";
import type { ProcessStatus } from "./status.ts";
import { createInputError, validateTimeout } from "../rpc/arguments.ts";

const DEFAULT_CLOSE_GRACE_MS = 5_000;

export interface ProcessSettings<LeaseType extends Lease> {
  /** It is created if it does not exist. */
  readonly pool: string;
  /** Entered in this order before the work, and left in reverse after it. */
  readonly participants?: readonly Participant<LeaseType>[] | undefined;
  /** Accepts only executions and containers with this key, or, if it is undefined, only those without a key. */
  readonly poolKey?: string | undefined;
  /** Processes under one pool key must agree on it. The supervisor sets it. */
  readonly configDigest?: string | undefined;
  /** Recorded with the registration, and reported by `members()`. They are merged into `hostname` and `pid`. */
  readonly labels?: Labels | undefined;
  /** The total timeout of a call, including retries. Default: 30 s. */
  readonly requestTimeoutMs?: number | undefined;
  /** How long `close()` waits for aborted work to end, and then for the controller's reply. Default: 5 s. */
  readonly closeGraceMs?: number | undefined;
}

type SubclassRole = Omit<Role, "onChange" | "onFatalError" | "loseLease" | "listTokens">;

export abstract class ProcessHandle {
  protected readonly session: Session;
  readonly #closeGraceMs: number;
  readonly #closed = Promise.withResolvers<LeaseholdError | undefined>();
  readonly #idle = Promise.withResolvers<void>();
  readonly #drainTimer: DeadlineTimer;
  #isClosing = false;
  #isDrainedAndIdle = false;

  protected constructor(runtime: Runtime, processId: string, settings: ProcessSettings<Lease>, role: SubclassRole) {
    const { participants = [], poolKey, configDigest } = settings;
    if (!Array.isArray(participants) || participants.includes(undefined) || participants.includes(null))
      throw createInputError("participants: must be an array of { name, enter, leave }");
    this.#closeGraceMs = validateTimeout("closeGraceMs", settings.closeGraceMs) ?? DEFAULT_CLOSE_GRACE_MS;
    const options = {
      pool: validatePoolName(settings.pool),
      processId: validateId("the process's id", processId),
      requestTimeoutMs: validateTimeout("requestTimeoutMs", settings.requestTimeoutMs),
      poolKey,
      configDigest,
      participants,
    };
    this.#drainTimer = new DeadlineTimer(runtime.clock, () => void this.shutDown(undefined));
    this.session = new Session(runtime, options, {
      ...role,
      registrationFields: { ...role.registrationFields, labels: settings.labels as Record<string, string> | undefined },
      listTokens: () => [...this.listLeaseHandles()].filter(({ isLost }) => !isLost).map(({ token }) => token),
      loseLease: (token) => this.findLeaseHandle(token)?.markLost(),
      onChange: () => this.updateDrain(),
      onFatalError: (error) => void this.shutDown(error),
    });
  }

  /** Whether the controller has a registration for this process, as of its last reply. */
  get isRegistered(): boolean {
    return this.session.isRegistered;
  }

  /** The number of `register` and `resume` calls. */
  get registrationCount(): number {
    return this.session.registrar.requestCount;
  }

  /** No heartbeat was acknowledged in time, so its leases may be reassigned. State calls and submits throw `fenced`. */
  get isFenced(): boolean {
    return this.session.fence.isFenced;
  }

  /** True until the process has registered again. */
  get isDeclaredDead(): boolean {
    return this.session.fence.isDeclaredDead;
  }

  get isDraining(): boolean {
    return this.session.drain.reason !== null;
  }

  get drainReason(): string | null {
    return this.session.drain.reason;
  }

  /** Draining, with no running lease and no pending release. The process then leaves the pool and closes. */
  get isDrainedAndIdle(): boolean {
    return this.#isDrainedAndIdle;
  }

  /** Status events, such as reconnects, fencing and reclaims, from this call until the process closes. */
  status(): AsyncIterable<ProcessStatus> {
    return this.session.status.read();
  }

  /**
   * Permanently stops accepting work. Work that still runs after `deadlineMs` is aborted and requeued, as by `close()`.
   * Resolves once the process has closed, or immediately when called from within a lease.
   */
  async drain(reason = "drain() was called", { deadlineMs }: { deadlineMs?: number | undefined } = {}): Promise<void> {
    if (deadlineMs !== 0) validateTimeout("deadlineMs", deadlineMs);
    if (typeof reason !== "string" || reason === "") throw createInputError("reason: must be a non-empty string");
    const token = attributionStorage.getStore()?.leaseHandle.token;
    this.session.drain.begin(
      reason,
      deadlineMs,
      token === undefined ? reason : `lease ${token} called drain(): ${reason}`,
    );
    if (!isInScope()) await this.#closed.promise;
  }

  /** Aborts running work, requeues it without using a retry, and leaves the pool. */
  async close(): Promise<void> {
    void this.shutDown(undefined);
    if (!isInScope()) await this.#closed.promise;
  }

  /** Resolves once the process has closed: with undefined after a drain or `close()`, and otherwise with the cause. */
  closed(): Promise<LeaseholdError | undefined> {
    return this.#closed.promise;
  }

  /** The leases whose code is running. */
  protected abstract listLeaseHandles(): Iterable<LeaseHandle>;
  protected abstract findLeaseHandle(token: number): LeaseHandle | undefined;
  protected abstract get isRunning(): boolean;
  protected abstract releaseResources(): Promise<void> | undefined;
  /** Leaving the pool frees all leases immediately, including those whose code ignores its signal. */
  protected abstract readonly mayLeaveWhileRunning: boolean;

  /** Performs the first registration, and releases all resources if it fails. */
  protected async open(): Promise<this> {
    try {
      await this.session.register();
      return this;
    } catch (error) {
      this.#isClosing = true;
      await this.#finishClose(undefined);
      throw error;
    }
  }

  /** Call it whenever a lease ends. */
  protected updateDrain(): void {
    const { drain, runtime, releases } = this.session;
    if (!this.#isClosing) this.#drainTimer.scheduleBy(drain.deadline, runtime.clock.monotonicMs());
    if (!this.isDraining || this.isRunning || releases.size > 0 || drain.pendingReportCount > 0) return;
    this.#isDrainedAndIdle = true;
    this.#idle.resolve();
    void this.shutDown(undefined);
  }

  /** With a `cause`, no `leave` is sent, so the controller reassigns the leases only after `memberTimeoutMs`. */
  protected async shutDown(cause: LeaseholdError | undefined): Promise<void> {
    if (this.#isClosing) return;
    this.#isClosing = true;
    const { session } = this;
    const { clock } = session.runtime;
    if (cause !== undefined) session.close();
    const reason = new LeaseholdError("closed", "this process is closing, and its work is requeued");
    for (const leaseHandle of this.listLeaseHandles()) {
      if (cause === undefined) leaseHandle.abort(reason);
      else leaseHandle.markLost();
    }
    session.drain.begin("close() was called");
    this.updateDrain();
    await waitWithTimeout(clock, this.#closeGraceMs, cause === undefined ? this.#idle.promise : this.waitForLeases());
    if (cause === undefined && (this.mayLeaveWhileRunning || !this.isRunning)) {
      for (const leaseHandle of this.listLeaseHandles()) leaseHandle.markLost();
      const options = { isUrgent: true, timeoutMs: Math.min(this.#closeGraceMs, session.rpcClient.timeoutMs) };
      session.forget();
      await session.rpcClient.call("leave", { incarnation: session.incarnation }, options).catch(() => {});
    }
    await this.#finishClose(cause);
  }

  /** Resolves when the code of every lease has ended. */
  protected waitForLeases(): Promise<unknown> {
    return Promise.all([...this.listLeaseHandles()].map(({ finished }) => finished!));
  }

  async #finishClose(cause: LeaseholdError | undefined): Promise<void> {
    for (const leaseHandle of this.listLeaseHandles()) leaseHandle.markLost();
    this.#drainTimer.stop();
    this.session.close();
    await Promise.all([this.releaseResources(), this.session.runtime.transport.close()]);
    this.#closed.resolve(cause);
  }
}
