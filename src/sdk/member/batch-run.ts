// Runs several executions of one tenant, in order, between one entry of the participants and their leave.
import { yieldToEventLoop } from "../../platform/clock.ts";
import type { LeaseholdError } from "../../protocol/errors.ts";
import type { ExecutionRun, Work, WorkResult } from "./execution-run.ts";
import { applyUncaughtError, classifyError, runLeaseLifecycle } from "./lease-lifecycle.ts";
import type { Release } from "./release-queue.ts";
import { processState, runInScope } from "./scope.ts";
import type { Scope } from "./scope.ts";
import type { Session } from "./session.ts";

export function createUnstartedRelease(token: number): Release {
  return { lease: { token }, outcome: "returned", reason: "not_started" };
}

export class BatchRun {
  readonly #session: Session;
  /** The participants get its lease. It counts as started from the beginning, so it is held until they have left. */
  readonly #first: ExecutionRun;
  readonly #started: ExecutionRun[];
  readonly #unstarted: ExecutionRun[];
  /** Of the started executions whose work has ended, by index. */
  readonly #results: WorkResult[] = [];
  readonly #maxBatchMs: number;
  readonly #onStart: (run: ExecutionRun) => void;

  /** `onStart` is called for each execution after the first. */
  constructor(
    session: Session,
    runs: readonly ExecutionRun[],
    maxBatchMs: number,
    onStart: (run: ExecutionRun) => void,
  ) {
    this.#session = session;
    this.#first = runs[0]!;
    this.#started = [this.#first];
    this.#unstarted = runs.slice(1);
    this.#maxBatchMs = maxBatchMs;
    this.#onStart = onStart;
  }

  /** The executions that have not been returned. */
  listRuns(): ExecutionRun[] {
    return [...this.#started, ...this.#unstarted];
  }

  /** Resolves with the releases of the executions that have started. Never rejects. */
  async run(work: Work): Promise<Release[]> {
    const { leaseHandle, lease } = this.#first;
    const abort = (reason: LeaseholdError): void => leaseHandle.abort(reason);
    this.#first.startTrace();
    const result = await runLeaseLifecycle(leaseHandle, lease, () => this.#runExecutions(work), abort);
    this.returnUnstarted();
    const writes = this.#started.flatMap((run) => run.leaseHandle.waitForPendingWrites() ?? []);
    if (writes.length > 0) await Promise.all(writes);
    // Where `enter` has thrown, no work has run, and the error is the outcome of the first execution.
    if (result.step === "enter" || result.step === "shutdown") this.#results.push(result);
    return this.#started.map((run, index) => {
      run.leaseHandle.scope!.lease = undefined;
      return run.finish(applyUncaughtError(run.errorOwner, this.#results[index]));
    });
  }

  /** An execution that has ended keeps its outcome, and its signal is left alone: a participant may be using it. */
  interrupt(token: number, reason: LeaseholdError): void {
    const { leaseHandle } = this.#started.at(-1)!;
    if (leaseHandle.token === token) return leaseHandle.abort(reason);
    const index = this.#unstarted.findIndex((run) => run.leaseHandle.token === token);
    if (index >= 0) this.#returnRuns(this.#unstarted.splice(index, 1));
  }

  /** Does not wait for the running execution, so that other members can take the rest immediately. */
  returnUnstarted(): void {
    this.#returnRuns(this.#unstarted.splice(0));
  }

  #returnRuns(runs: readonly ExecutionRun[]): void {
    // The timers and writes of these calls are not the tenant's pending work.
    for (const { leaseHandle } of runs)
      runInScope(undefined, () => this.#session.releases.add(createUnstartedRelease(leaseHandle.token)));
  }

  async #runExecutions(work: Work): Promise<void> {
    const { clock } = this.#session.runtime;
    const { attribution } = this.#first.leaseHandle.scope!;
    const startedAt = clock.monotonicMs();
    const cancelTimer = runInScope(undefined, () => clock.setTimer(this.#maxBatchMs, () => this.returnUnstarted()));
    for (let run: ExecutionRun | undefined = this.#first; run !== undefined; run = this.#startNext(startedAt)) {
      const current = run;
      const { leaseHandle, lease } = run;
      const scope: Scope = (leaseHandle.scope = {
        lease,
        attribution,
        owner: attribution.owner,
        trace: leaseHandle.trace,
      });
      try {
        this.#results.push({ step: "done", value: await runInScope(scope, () => current.runWork(work)) });
      } catch (thrown) {
        this.#results.push(await classifyError(attribution, "work", thrown));
      }
      // Node.js reports an unhandled rejection only after the microtask queue is empty, and it must fail this execution.
      if (processState.guard !== undefined && this.#unstarted.length > 0) await yieldToEventLoop(clock);
    }
    cancelTimer();
    this.returnUnstarted();
  }

  #startNext(batchStartedAt: number): ExecutionRun | undefined {
    const { runtime, drain, fence } = this.#session;
    const { abortReason, scope } = this.#first.leaseHandle;
    // Work that blocks the event loop also delays the timer.
    const elapsedMs = runtime.clock.monotonicMs() - batchStartedAt;
    // What the participants have opened may have been closed by the first lease's signal.
    if (elapsedMs >= this.#maxBatchMs || abortReason !== undefined || drain.reason !== null || fence.isFenced)
      return undefined;
    const run = this.#unstarted[0];
    if (run === undefined || run.leaseHandle.abortReason !== undefined) return undefined;
    this.#started.push(this.#unstarted.shift()!);
    const { leaseHandle, lease } = run;
    // The time that it has waited for earlier executions does not count against its TTL.
    leaseHandle.deadline += elapsedMs;
    scope!.attribution.beginNextExecution(leaseHandle, lease, (reason) => leaseHandle.abort(reason));
    run.startTrace();
    this.#onStart(run);
    return run;
  }
}
