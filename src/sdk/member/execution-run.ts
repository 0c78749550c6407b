// One attempt of an execution, from its grant to the release that reports it.
import type { ChildCounts } from "../../events/catalog.ts";
import { LeaseholdError, Rejection } from "../../protocol/errors.ts";
import { parseDrainReason } from "../../protocol/reasons.ts";
import { serializePayload } from "../../protocol/json.ts";
import type { ExecutionGrant, ExecutionInfo, Submitted } from "../../protocol/results.ts";
import { LeaseTrace } from "./lease-trace.ts";
import type { AttemptEnd } from "./lease-trace.ts";
import { hasOwnError, reportLateError } from "./attribution.ts";
import type { ErrorOwner } from "./attribution.ts";
import { listChildren, NO_CHILDREN, WAITING_FOR_CHILDREN } from "./children.ts";
import { toFailure, isInstance } from "./failure.ts";
import { LeaseHandle } from "./lease-handle.ts";
import type { Changes, ExecutionLease, HandIn, LeaseState, Yielded } from "./lease.ts";
import { LogWriter } from "./log-writer.ts";
import { ProgressReporter } from "./progress.ts";
import type { Release } from "./release-queue.ts";
import { runLeaseLifecycle } from "./lease-lifecycle.ts";
import type { LifecycleResult } from "./lease-lifecycle.ts";
import type { Session } from "./session.ts";
import { NonRetryable, RetryAfter } from "./retry-errors.ts";

export type Work = (lease: ExecutionLease) => unknown;
/** The value is the serialized output, or why it is invalid. */
export type WorkResult = LifecycleResult<string | undefined | Rejection>;

/** Leaves out the code of a thrown error, which is tenant content. */
function describeAttemptEnd({ outcome, reason, error }: Omit<Release, "lease">, { step }: WorkResult): AttemptEnd {
  if (outcome === "expired") return { outcome, errorType: "lease_expired" };
  if (outcome !== "failed") return { outcome, reason: error === undefined ? reason : "retry_after" };
  return { outcome, errorType: step === "done" ? "invalid_output" : getDefaultErrorCode(step) };
}

function getDefaultErrorCode(step: WorkResult["step"]): string {
  return step === "uncaught" ? "uncaught_error" : `${step}_failed`;
}

class RunningLease implements ExecutionLease {
  readonly tenantId: string;
  readonly token: number;
  readonly executionId: string;
  readonly pipeline: string;
  readonly pipelineName: string | null;
  readonly instance: string | null;
  readonly input: unknown;
  readonly traceparent: string | null;
  readonly tracestate: string | null;
  readonly schedule: ExecutionLease["schedule"];
  readonly attempt: number;
  readonly waitCount: number;
  readonly memberId: string;
  readonly #run: ExecutionRun;

  constructor(run: ExecutionRun, grant: ExecutionGrant) {
    this.tenantId = grant.tenantId;
    this.token = grant.token;
    this.executionId = grant.executionId;
    this.pipeline = grant.pipeline;
    this.pipelineName = grant.pipelineName ?? null;
    this.instance = grant.instance ?? null;
    this.input = grant.input ?? null;
    this.traceparent = grant.traceparent ?? null;
    this.tracestate = grant.tracestate ?? null;
    this.schedule = grant.schedule ?? null;
    this.attempt = grant.attempt;
    this.waitCount = grant.waitCount ?? 0;
    this.memberId = grant.memberId;
    this.#run = run;
  }

  get signal(): AbortSignal {
    return this.#run.leaseHandle.signal;
  }

  get state(): LeaseState {
    return this.#run.leaseHandle.state;
  }

  // Getters, so that the methods can be destructured, as in `work({ submit, extend })`.
  get submit(): (work: HandIn) => Promise<Submitted> {
    return (work) => this.#run.leaseHandle.submit(work);
  }

  get commit(): (changes: Changes) => Promise<Submitted[]> {
    return (changes) => this.#run.leaseHandle.commit(changes);
  }

  get extend(): (ms: number) => Promise<void> {
    return (ms) => this.#run.extend(ms);
  }

  get draining(): AbortSignal {
    return this.#run.draining;
  }

  get yield(): () => Yielded {
    return () =>
      this.#run.leaseHandle.abort(new LeaseholdError("yielded", "the work called yield(), and is requeued")) as Yielded;
  }

  get waitForChildren(): () => Yielded {
    return () => {
      this.#run.isWaitRequested = true;
      return WAITING_FOR_CHILDREN;
    };
  }

  get children(): Readonly<ChildCounts> {
    return this.#run.leaseHandle.childCounts ?? NO_CHILDREN;
  }

  get listChildren(): () => AsyncIterable<ExecutionInfo> {
    return () => listChildren(this.#run.leaseHandle);
  }

  get progress(): (value: unknown) => void {
    return (value) => this.#run.reportProgress(value);
  }

  get log(): (message: string, fields?: object) => void {
    return (message, fields) => this.#run.writeLog(message, fields);
  }
}

export class ExecutionRun {
  readonly leaseHandle: LeaseHandle;
  readonly lease: ExecutionLease;
  isWaitRequested = false;
  readonly #session: Session;
  readonly #grant: ExecutionGrant;
  readonly #grantedAt: number;
  readonly #onExtend: (run: ExecutionRun) => void;
  #workStartedAt: number | undefined;
  /** Undefined for work that was abandoned after an uncaught error. */
  #workEndedAt: number | undefined;
  /** If true, the work's outcome is kept even if the lease is aborted while participants leave. */
  #endedBeforeAbort = false;
  #draining: AbortController | undefined;
  #progress: ProgressReporter | undefined;

  constructor(session: Session, grant: ExecutionGrant, onExtend: (run: ExecutionRun) => void) {
    this.#session = session;
    this.#onExtend = onExtend;
    this.leaseHandle = new LeaseHandle(session, grant.token);
    this.#grant = grant;
    this.#grantedAt = session.runtime.clock.monotonicMs();
    this.leaseHandle.deadline = this.#grantedAt + grant.ttlMs;
    this.leaseHandle.childCounts = grant.children;
    this.leaseHandle.minChildCount = grant.children?.total ?? 0;
    this.lease = new RunningLease(this, grant);
  }

  /** Only once the lease has a scope. */
  get errorOwner(): ErrorOwner {
    const { scope } = this.leaseHandle;
    return scope!.attribution.findOwner(scope);
  }

  /** Never rejects. */
  async run(work: Work): Promise<Release> {
    const { leaseHandle, lease } = this;
    const abort = (reason: LeaseholdError): void => leaseHandle.abort(reason);
    this.startTrace();
    return this.finish(await runLeaseLifecycle(leaseHandle, lease, () => this.runWork(work), abort));
  }

  /** Call it when the execution starts, before its scope is created. */
  startTrace(): void {
    this.leaseHandle.trace = LeaseTrace.create(this.#session.options.pool, this.lease.tenantId);
    this.leaseHandle.trace?.startAttempt(this.#grant, this.#session.runtime.clock.monotonicMs() - this.#grantedAt);
  }

  /** Call it after the participants have left. */
  finish(result: WorkResult): Release {
    const { leaseHandle } = this;
    leaseHandle.end();
    this.#progress?.end();
    leaseHandle.log?.end();
    const endedAt = this.#workEndedAt ?? this.#session.runtime.clock.monotonicMs();
    const workMs = Math.round(endedAt - (this.#workStartedAt ?? endedAt));
    const isCrash = hasOwnError(this.errorOwner) || undefined;
    const isInterrupted = !this.#endedBeforeAbort && leaseHandle.abortReason?.code === "interrupted";
    const isPartial = (isInterrupted && leaseHandle.isSignalRead && !isCrash) || undefined;
    const ending = this.#decideOutcome(result);
    leaseHandle.trace?.endAttempt(describeAttemptEnd(ending, result));
    return { lease: leaseHandle, workMs, isCrash, isPartial, log: leaseHandle.log, ...ending };
  }

  /** Call it once the release is queued. */
  reportLateError(): void {
    reportLateError(this.errorOwner, this.lease.tenantId);
  }

  async extend(ms: number): Promise<void> {
    const { ttlMs } = await this.leaseHandle.call("extend", { ttlMs: ms });
    // In a batch, `ttlMs` includes the time that is reserved for the other executions.
    const deadline = this.#session.runtime.clock.monotonicMs() + Math.min(ms, ttlMs);
    this.leaseHandle.deadline = Math.max(this.leaseHandle.deadline, deadline);
    this.#onExtend(this);
  }

  get draining(): AbortSignal {
    this.#draining ??= new AbortController();
    this.signalDrain();
    return this.#draining.signal;
  }

  signalDrain(): void {
    const drainReason = this.#session.drain.reportedReason;
    if (drainReason === null || this.#draining?.signal.aborted !== false) return;
    // The rest of the reason may be another tenant's text, and this error can become the work's own.
    this.leaseHandle.abortInScope(
      this.#draining,
      new LeaseholdError("closed", `this process is draining: ${parseDrainReason(drainReason).phrase}`),
    );
  }

  reportProgress(value: unknown): void {
    (this.#progress ??= new ProgressReporter(this.#session, this.leaseHandle.token)).report(value);
  }

  writeLog(message: unknown, fields: unknown): void {
    const { isEnded, token } = this.leaseHandle;
    if (!isEnded) (this.leaseHandle.log ??= new LogWriter(this.#session, token)).write(message, fields);
  }

  /** The output is serialized before the participants leave, because they may clear the objects that it refers to. */
  async runWork(work: Work): Promise<string | undefined | Rejection> {
    const { clock } = this.#session.runtime;
    this.#workStartedAt = clock.monotonicMs();
    const { trace } = this.leaseHandle;
    trace?.startStep("work");
    try {
      return serializePayload("output", await (trace ? trace.runInContext(() => work(this.lease)) : work(this.lease)));
    } catch (thrown) {
      trace?.endStep("work", this.leaseHandle.abortReason?.code !== "yielded" && !isInstance(thrown, RetryAfter));
      throw thrown;
    } finally {
      trace?.endStep("work", false);
      this.#workEndedAt = clock.monotonicMs();
      this.#endedBeforeAbort = this.leaseHandle.abortReason === undefined;
    }
  }

  #decideOutcome(result: WorkResult): Omit<Release, "lease"> {
    // Aborted work often returns a partial result, which must not be recorded as its output.
    const abortCode = this.#endedBeforeAbort ? undefined : this.leaseHandle.abortReason?.code;
    if (abortCode === "lease_expired") return { outcome: "expired" };
    if (this.leaseHandle.isLost || abortCode === "closed" || abortCode === "yielded" || result.step === "skipped") {
      const { hasUncaughtError } = this.leaseHandle.scope!.attribution;
      const isBystander = abortCode === "closed" && this.#session.drain.isAfterCrash && !hasUncaughtError;
      return { outcome: "returned", reason: isBystander ? "bystander" : abortCode };
    }
    if (result.step === "shutdown") return { outcome: "returned", reason: "closed" };
    if (result.step !== "done") {
      const { thrown } = result;
      const error = toFailure(thrown, getDefaultErrorCode(result.step));
      if (isInstance(thrown, RetryAfter)) {
        const { code, delayMs } = thrown;
        return { outcome: "returned", reason: code, delayMs, error: { ...error, stack: undefined } };
      }
      if (isInstance(thrown, NonRetryable)) return { outcome: "failed", error, isFinal: true };
      return this.leaseHandle.isUnreachableError(thrown)
        ? { outcome: "returned", reason: "out_of_touch" }
        : { outcome: "failed", error };
    }
    if (this.isWaitRequested)
      return { outcome: "returned", reason: "children", childCount: this.leaseHandle.minChildCount };
    if (!(result.value instanceof Rejection)) return { outcome: "completed", payload: result.value };
    const { code, message } = result.value;
    return { outcome: "failed", isFinal: true, error: { code, message } };
  }
}
