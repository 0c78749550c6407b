// One lease that a program serves or has served: when the program must stop, and what it is charged for afterwards.
import { systemClock as clock } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { hasOwnError } from "../member/attribution.ts";
import { toFailure } from "../member/failure.ts";
import type { ExecutionLease } from "../member/lease.ts";
import { getScope, runInScope } from "../member/scope.ts";

/** The controller's TTL starts before the member's, so the program is killed this long, or 5%, before its end. */
const EXPIRY_MARGIN_MS = 250;
const MAX_EXPIRY_MARGIN_FRACTION = 0.05;

interface ProgramControls {
  readonly notify: (message: object) => void;
  /** `code` is that of the lease's abort reason. */
  readonly kill: (code: string) => void;
}

/** Construct it in the scope of the lease. */
export class ServedLease {
  readonly #scope = getScope()!;
  readonly attribution = this.#scope.attribution;
  readonly owner = this.attribution.owner;
  readonly handle = this.owner.leaseHandle;
  hasSentMessage = false;
  /** The error of the last request, if that was `fenced` or `unavailable`. A failure after it is requeued. */
  unreachableError: unknown;
  #killAt: number | undefined;
  #isDrainNotified = false;

  /** Undefined once it has ended. */
  get lease(): ExecutionLease | undefined {
    return this.#scope.lease as ExecutionLease | undefined;
  }

  /** Relays the lease's signals during one call, and kills a program that is still in it `graceMs` after an abort. */
  watch(graceMs: number, { notify, kill }: ProgramControls): Cancel {
    const { token, signal, draining } = this.lease!;
    // In a batch, `leave` has the first lease, and runs within the TTL of the last.
    const current = this.attribution.leaseHandle;
    const marginMs = Math.min(EXPIRY_MARGIN_MS, (current.deadline - clock.monotonicMs()) * MAX_EXPIRY_MARGIN_FRACTION);
    let cancelTimer: Cancel | undefined;

    const checkDeadlines = (): void => {
      cancelTimer?.();
      const now = clock.monotonicMs();
      const killAt = this.#killAt ?? Infinity;
      if (killAt <= now) return kill(this.handle.abortReason!.code);
      // `extend` moves the deadline.
      const remainingMs = Math.min(killAt, current.deadline - marginMs) - now;
      if (remainingMs > 0) {
        cancelTimer = runInScope(undefined, () => clock.setTimer(remainingMs, checkDeadlines));
        return;
      }
      current.abort(new LeaseholdError("lease_expired", "the lease exceeded its TTL; increase the TTL, or extend it"));
      kill("lease_expired");
    };
    const onAbort = (): void => {
      const { code } = this.handle.abortReason!;
      if (this.#killAt !== undefined || code === "yielded") return;
      // An expired or lost lease may be running elsewhere already.
      this.#killAt = clock.monotonicMs() + (code === "lease_expired" || code === "lease_lost" ? 0 : graceMs);
      notify({ type: "abort", token, code });
      runInScope(undefined, checkDeadlines);
    };
    const onDrain = (): void => {
      if (!this.#isDrainNotified) notify({ type: "draining", token });
      this.#isDrainNotified = true;
    };

    if (draining.aborted) onDrain();
    if (signal.aborted) onAbort();
    draining.addEventListener("abort", onDrain);
    signal.addEventListener("abort", onAbort);
    runInScope(undefined, checkDeadlines);
    return () => {
      draining.removeEventListener("abort", onDrain);
      signal.removeEventListener("abort", onAbort);
      cancelTimer?.();
    };
  }

  /** Whether the program was told to stop, or was ended by a service manager's signal to every process. */
  async isExitExpected(signal: string | undefined): Promise<boolean> {
    if (this.handle.abortReason !== undefined) return true;
    this.attribution.subprocesses.wasChildTerminated ||= signal === "SIGTERM" || signal === "SIGINT";
    return this.attribution.wasStoppedByShutdown();
  }

  /** Keeps the outcome that the program has sent, records `error` as the execution's `lateError`, and drains. */
  recordLateError(error: Error): void {
    const { attribution, owner, handle } = this;
    if (!attribution.isRunning) return void attribution.chargeError(error, owner);
    // While the participants are leaving, `chargeError` would replace the outcome.
    const failure = toFailure(error, "uncaught_error");
    if (!hasOwnError(owner)) owner.lateError = failure;
    handle.session.drain.beginAfterCrash(`lease ${handle.token} caused an uncaught error (${failure.code})`);
  }
}
