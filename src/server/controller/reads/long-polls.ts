// Requests that wait for an execution to finish or to log, or for the next commit. Clients retry a dropped poll, so this state
// does not need to survive the leader.
import { isFinished } from "../../../../projections/executions.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { RawJson } from "../../../protocol/json.ts";
import type { Request } from "../../../protocol/operations.ts";
import type { Clock } from "../../../platform/clock.ts";
import { serializeExecution } from "../../../domain/queries/executions.ts";
import { ContentNeeded, findExecution, HISTORY_MISSING } from "../../../domain/history.ts";
import { BoundedList } from "../../../domain/queries/page.ts";
import { PendingResult } from "./query.ts";

type Refs = Request<"results">["refs"];
/** Called without `result` when the awaited event has occurred. */
type Waiter = (result?: RawJson | Rejection) => void;

/** The memory of a waiter with its timer, and of each execution that it waits for. */
const [WAITER_BYTES, REF_BYTES] = [1_024, 256];

const EMPTY_RESULTS = new RawJson('{"finished":[],"unknown":[]}');

/** An execution that a partial store may lack is neither finished nor unknown yet. */
function serializeFinished(
  state: PoolState,
  refs: Refs,
  maxBytes: number | undefined,
): RawJson | ContentNeeded | undefined {
  const finished = new BoundedList(maxBytes);
  const unknown: Refs = [];
  const neededRefs: ContentNeeded["refs"][number][] = [];
  for (const ref of refs) {
    const execution = findExecution(state, ref.tenantId, ref.executionId);
    if (execution === undefined) unknown.push(ref);
    if (execution === undefined || execution instanceof Rejection || !isFinished(execution.status)) continue;
    const json = serializeExecution(state, execution);
    if (json instanceof ContentNeeded) neededRefs.push(...json.refs);
    else if (!finished.tryAdd(json)) break;
  }
  // Results that are ready do not wait for a read of the others, for which the client polls again.
  if (finished.size + unknown.length === 0) return neededRefs.length > 0 ? new ContentNeeded(neededRefs) : undefined;
  return new RawJson(`{"finished":${finished.toString()},"unknown":${JSON.stringify(unknown)}}`);
}

export class LongPolls {
  readonly #state: PoolState;
  readonly #clock: Clock;
  /** Keyed by the position of the execution's submit. */
  readonly #byExecution = new Map<number, Set<Waiter>>();
  readonly #byLog = new Map<number, Set<Waiter>>();
  readonly #commitWaiters = new Set<Waiter>();

  constructor(state: PoolState, clock: Clock) {
    this.#state = state;
    this.#clock = clock;
  }

  pollResults(refs: Refs, waitMs: number, maxBytes?: number): RawJson | Rejection | PendingResult {
    const ready = serializeFinished(this.#state, refs, maxBytes);
    if (ready !== undefined) return ready;
    const positions = refs.flatMap((ref) => this.#state.executions.get(ref.tenantId, ref.executionId)?.position ?? []);
    // Otherwise the poll waits for the others, so that a missing execution does not delay their results.
    if (positions.length < refs.length && (positions.length === 0 || waitMs === 0)) return HISTORY_MISSING;
    if (waitMs === 0) return EMPTY_RESULTS;
    return this.#waitForExecutions(this.#byExecution, positions, waitMs, EMPTY_RESULTS, refs.length);
  }

  /** Waits until the execution that was submitted at `position` logs a line or has an outcome. */
  waitForLog(position: number, waitMs: number, timeoutResult: RawJson): PendingResult {
    return this.#waitForExecutions(this.#byLog, [position], waitMs, timeoutResult);
  }

  waitForCommit(waitMs: number): Promise<void> {
    return new Promise((resolve) => {
      const waiter = (): void => {
        cancel();
        this.#commitWaiters.delete(waiter);
        resolve();
      };
      const cancel = this.#clock.setTimer(waitMs, waiter);
      this.#commitWaiters.add(waiter);
    });
  }

  notifyAppend(): void {
    for (const waiter of this.#commitWaiters) waiter();
  }

  /** Resumes the polls for executions that `events` finish or log for, starting at `startIndex`. */
  notifyOutcomes(events: readonly DomainEvent[], startIndex: number): void {
    for (let index = startIndex; index < events.length && this.#byExecution.size + this.#byLog.size > 0; index += 1) {
      const { type, data } = events[index]!;
      const isLeaseEnd = type === "LeaseReleased" || type === "LeaseExpired" || type === "LeaseLost";
      if (!isLeaseEnd && type !== "ExecutionCancelled" && type !== "LogWritten") continue;
      const execution =
        data.executionId === null ? undefined : this.#state.executions.get(data.tenantId, data.executionId);
      if (execution === undefined) continue;
      const hasOutcome = isFinished(execution.status);
      if (hasOutcome) for (const waiter of this.#byExecution.get(execution.position) ?? []) waiter();
      if (hasOutcome || type === "LogWritten") for (const waiter of this.#byLog.get(execution.position) ?? []) waiter();
    }
  }

  /** Ends every poll, so that its sender retries with the next leader. */
  rejectAll(rejection: Rejection): void {
    for (const waiters of [this.#commitWaiters, ...this.#byExecution.values(), ...this.#byLog.values()])
      for (const waiter of waiters) waiter(rejection);
  }

  #waitForExecutions(
    waitersByPosition: Map<number, Set<Waiter>>,
    positions: readonly number[],
    waitMs: number,
    timeoutResult: RawJson,
    refCount = 1,
  ): PendingResult {
    return new PendingResult(WAITER_BYTES + REF_BYTES * refCount, (resume) => {
      const waiter: Waiter = (result) => {
        cancel();
        for (const position of positions) {
          const waiters = waitersByPosition.get(position);
          if (waiters?.delete(waiter) && waiters.size === 0) waitersByPosition.delete(position);
        }
        // The result may be large, so it is serialized when the dispatcher next serves this sender.
        resume(result);
      };
      const cancel = this.#clock.setTimer(waitMs, () => waiter(timeoutResult));
      for (const position of positions) waitersByPosition.getOrInsertComputed(position, () => new Set()).add(waiter);
    });
  }
}
