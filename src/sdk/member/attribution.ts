// What one lease has started and is charged for. For a container, there is one of these for each start of its code.
// The executions of a batch share one, because they share what the participants have opened.
import type { Failure } from "../../events/catalog.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { yieldToEventLoop, sleep } from "../../platform/clock.ts";
import type { Cancel, Clock } from "../../platform/clock.ts";
import { toFailure } from "./failure.ts";
import type { LeaseHandle } from "./lease-handle.ts";
import type { ContainerLease, ExecutionLease } from "./lease.ts";
import { hasUnansweredFirstRequest, hasUnansweredRequest } from "./connections.ts";
import type { Connection } from "./connections.ts";
import type { PendingWork } from "./pending-work.ts";
import { processState } from "./scope.ts";
import type { Scope } from "./scope.ts";
import { LeaseSubprocesses } from "./subprocesses.ts";

/** How long work gets to stop after its uncaught error, which may have left it waiting permanently. */
const ABORT_TIMEOUT_MS = 1_000;
/** How long the end of a lease waits for its pending work. */
const PENDING_WORK_TIMEOUT_MS = 1_000;
/** A handle that is being closed needs a few iterations of the event loop, and no timer. */
const IMMEDIATE_POLL_COUNT = 3;
const POLL_INTERVAL_MS = 5;
/** How long a failure waits for the signal that ended its subprocess to reach this process too. */
const SIGNAL_TIMEOUT_MS = 1_000;
/** The same, where it is unknown why the subprocess ended: one that traps the signal can exit with any code. */
const UNKNOWN_EXIT_SIGNAL_TIMEOUT_MS = 100;

const UNANSWERED_REQUEST: PendingWork = { isPending: () => true, describe: () => "a request on a socket" };

type Abort = (reason: LeaseholdError) => void;

/** The execution or container that an uncaught error is charged to. */
export interface ErrorOwner {
  readonly leaseHandle: LeaseHandle;
  /** Undefined for a container. */
  readonly execution: { readonly executionId: string; readonly attempt: number } | undefined;
  /** The first uncaught error before the outcome was decided. It becomes the outcome. */
  uncaught: { readonly thrown: unknown } | undefined;
  lateError: Failure | undefined;
}

function createErrorOwner(leaseHandle: LeaseHandle, lease: ExecutionLease | ContainerLease): ErrorOwner {
  const execution = "executionId" in lease ? { executionId: lease.executionId, attempt: lease.attempt } : undefined;
  return { leaseHandle, execution, uncaught: undefined, lateError: undefined };
}

export function hasOwnError({ uncaught, lateError }: ErrorOwner): boolean {
  return uncaught !== undefined || lateError !== undefined;
}

/** Call it once the release is queued, for an error that occurred after the outcome was decided. */
export function reportLateError({ leaseHandle, execution, lateError }: ErrorOwner, tenantId: string): void {
  if (lateError === undefined || execution === undefined) return;
  leaseHandle.session.drain.reportLateError({ token: leaseHandle.token, tenantId, ...execution, error: lateError });
}

export class Attribution {
  readonly tenantId: string;
  /** In a batch, the execution that started last. */
  owner: ErrorOwner;
  /** Earlier executions of the batch have outcomes that are not reported yet. */
  hasEarlierOutcomes = false;
  hasUncaughtError = false;
  readonly subprocesses: LeaseSubprocesses;
  /** The connections that it has written to. */
  readonly connections = new Set<Connection>();
  readonly pendingWork = new Set<PendingWork>();
  /** In `ending`, the outcome is decided and the member waits for what the lease has left behind. */
  #phase: "running" | "ending" | "ended" = "running";
  #abort: Abort | undefined;
  #abandon: (() => void) | undefined;
  #cancelAbandon: Cancel | undefined;
  readonly #clock: Clock;
  readonly #guard = processState.guard;
  #subprocessExitCountAtStart = this.#guard?.subprocessExitCount;

  constructor(leaseHandle: LeaseHandle, lease: ExecutionLease | ContainerLease, abort: Abort) {
    this.tenantId = lease.tenantId;
    this.owner = createErrorOwner(leaseHandle, lease);
    this.#abort = abort;
    this.#clock = leaseHandle.session.runtime.clock;
    this.subprocesses = new LeaseSubprocesses(this.#clock);
    this.#guard?.activeLeases.add(this);
  }

  get isRunning(): boolean {
    return this.#phase === "running";
  }

  get isEnded(): boolean {
    return this.#phase === "ended";
  }

  get leaseHandle(): LeaseHandle {
    return this.owner.leaseHandle;
  }

  /** The outcome of the batch's previous execution is decided from here on. */
  beginNextExecution(leaseHandle: LeaseHandle, lease: ExecutionLease, abort: Abort): void {
    this.owner = createErrorOwner(leaseHandle, lease);
    this.hasEarlierOutcomes = true;
    this.#abort = abort;
    this.#subprocessExitCountAtStart = this.#guard?.subprocessExitCount;
  }

  /** For code that runs in `scope`. That of a participant or an earlier lease's connection serves the current owner. */
  findOwner(scope: Scope | undefined): ErrorOwner {
    return (scope?.attribution === this ? scope.owner : undefined) ?? this.owner;
  }

  /** Resolves with `work`, which must not reject, or with undefined `ABORT_TIMEOUT_MS` after an uncaught error. */
  waitForWork<Value>(work: Promise<Value>): Promise<Value | undefined> {
    if (this.#guard === undefined) return work;
    return new Promise((resolve) => {
      this.#abandon = () => resolve(undefined);
      void work.then(resolve);
    });
  }

  /** Records an uncaught error of this lease. Returns whether the process drains because of it. */
  chargeError(thrown: unknown, owner: ErrorOwner): boolean {
    const { leaseHandle } = owner;
    const failure = toFailure(thrown, "uncaught_error");
    // A worker's tenants share it anyway, and a drain would let one container's errors move all the others repeatedly.
    const isFatal = owner.execution !== undefined || leaseHandle.isEnded;
    const isCurrent = owner === this.owner;
    const mustAbort = this.isRunning && !this.hasUncaughtError;
    this.hasUncaughtError = true;
    if (!hasOwnError(owner)) {
      if (this.isRunning && isCurrent) owner.uncaught = { thrown };
      else owner.lateError = failure;
      if (leaseHandle.isEnded) reportLateError(owner, this.tenantId);
    }
    if (mustAbort) {
      this.#cancelAbandon = this.#clock.setTimer(ABORT_TIMEOUT_MS, () => this.#abandon?.());
      // The current execution may be waiting for what has failed, so it is requeued.
      this.#abort!(
        isCurrent
          ? new LeaseholdError("interrupted", "the work caused an uncaught error", { cause: thrown })
          : new LeaseholdError("closed", "an earlier execution of the batch caused an uncaught error"),
      );
    }
    // Last, because an idle process leaves the pool as soon as it drains, unless a report is pending.
    const { token, session } = leaseHandle;
    if (isFatal) session.drain.beginAfterCrash(`lease ${token} caused an uncaught error (${failure.code})`);
    return isFatal;
  }

  /**
   * For work that has thrown: whether a service manager's signal to every process ended a subprocess under it. The
   * processes get that signal in any order, so this one may have to wait for its own.
   */
  async wasStoppedByShutdown(): Promise<boolean> {
    const { subprocesses } = this;
    const guard = this.#guard;
    if (guard === undefined && !subprocesses.hasSpawned) return false;
    // Signals that arrived during a synchronous subprocess are read in the next poll phase.
    await yieldToEventLoop(this.#clock);
    await yieldToEventLoop(this.#clock);
    const hasSubprocessExited = guard?.subprocessExitCount !== this.#subprocessExitCountAtStart;
    const isShutdown = (): boolean =>
      (subprocesses.wasChildTerminated && this.leaseHandle.session.drain.reason !== null) ||
      (hasSubprocessExited && guard!.hasTerminationSignal);
    let timeoutMs = hasSubprocessExited ? UNKNOWN_EXIT_SIGNAL_TIMEOUT_MS : 0;
    if (subprocesses.wasChildTerminated) timeoutMs = SIGNAL_TIMEOUT_MS;
    const deadline = this.getDeadline(timeoutMs);
    while (!isShutdown() && this.#clock.monotonicMs() < deadline) await sleep(this.#clock, POLL_INTERVAL_MS);
    return isShutdown();
  }

  /** Call it after the last participant has left. Returns undefined where there is nothing to wait for. */
  end(): Promise<void> | undefined {
    if (this.#guard !== undefined || this.subprocesses.hasSpawned) return this.#cleanUp();
    this.#dispose();
    return undefined;
  }

  async #cleanUp(): Promise<void> {
    // Node.js reports an unhandled rejection only after the microtask queue is empty.
    await yieldToEventLoop(this.#clock);
    this.#phase = "ending";
    // A lease that has used up the file descriptors makes /proc unreadable.
    const remaining = await this.#waitUntilIdle().catch(
      (error: unknown) => `subprocesses that cannot be listed (${toFailure(error, "error").code})`,
    );
    if (remaining !== undefined) this.leaseHandle.drainReason ??= `lease ${this.leaseHandle.token} left ${remaining}`;
    this.#dispose();
  }

  /** Kills the subprocesses and waits for the pending work. Resolves with a description of what remains, if anything. */
  async #waitUntilIdle(): Promise<string | undefined> {
    const { subprocesses } = this;
    const deadline = this.getDeadline(PENDING_WORK_TIMEOUT_MS);
    // Pending work can start a subprocess, and a subprocess's exit can start pending work.
    for (let pollCount = 0; ;) {
      const needsWait = subprocesses.killRemaining() || subprocesses.hasSpawned;
      if (needsWait && !(await subprocesses.waitUntilKilled())) return "a subprocess that cannot be killed";
      // A module that caches the subprocess, such as a browser or a compiler service, would fail every later lease.
      if (this.#guard !== undefined && subprocesses.wasRunningChildKilled) return "a subprocess, which was killed";
      if (!this.#canPendingWorkFinish(deadline)) return this.#listPendingWork()[0]?.describe();
      do {
        await (pollCount++ < IMMEDIATE_POLL_COUNT
          ? yieldToEventLoop(this.#clock)
          : sleep(this.#clock, POLL_INTERVAL_MS));
      } while (this.#canPendingWorkFinish(deadline));
    }
  }

  #listPendingWork(): PendingWork[] {
    const pendingWork = [...this.pendingWork].filter((work) => work.isPending());
    return hasUnansweredRequest(this) ? [...pendingWork, UNANSWERED_REQUEST] : pendingWork;
  }

  /** After an uncaught error there is no reason to wait: the error is recorded, and the process drains. */
  #canPendingWorkFinish(deadline: number): boolean {
    if (this.hasUncaughtError) return false;
    const remainingMs = deadline - this.#clock.monotonicMs();
    if (remainingMs <= 0) return false;
    if (hasUnansweredFirstRequest(this)) return true;
    return this.#listPendingWork().some((work) => (work.getRemainingMs?.() ?? 0) < remainingMs);
  }

  /** A wait must leave time for the release, or work that has finished would expire. */
  getDeadline(timeoutMs: number): number {
    const now = this.#clock.monotonicMs();
    return now + Math.min(timeoutMs, (this.leaseHandle.deadline - now) / 2);
  }

  /** Sockets keep this object for as long as they are open, so it drops its references to the work. */
  #dispose(): void {
    this.#phase = "ended";
    this.#cancelAbandon?.();
    this.#abort = this.#abandon = undefined;
    if (this.#guard === undefined) return;
    this.#guard.activeLeases.delete(this);
    this.subprocesses.dispose();
    for (const { users } of this.connections) users.delete(this);
    this.connections.clear();
    this.pendingWork.clear();
  }
}
