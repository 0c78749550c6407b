// The internal state of one lease: its abort signal, and the calls that are made with its token.
import type { ChildCounts } from "../../events/catalog.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import { hasCode, LeaseholdError } from "../../protocol/errors.ts";
import { CHILD_SUBMISSION_WINDOW } from "../../protocol/limits.ts";
import type { Fields, Result } from "../../protocol/operations.ts";
import type { Submitted } from "../../protocol/results.ts";
import { waitWithTimeout } from "../../platform/clock.ts";
import { Fifo } from "../../platform/collections/fifo.ts";
import type { LeaseTrace } from "./lease-trace.ts";
import { traceSubmits } from "../tracing/spans.ts";
import type { TraceSubmit } from "../tracing/spans.ts";
import { validateStateName, serializeChanges } from "./changes.ts";
import type { SerializedChanges, StateChange } from "./changes.ts";
import type { Changes, HandIn, LeaseState } from "./lease.ts";
import type { LogWriter } from "./log-writer.ts";
import { runInScope } from "./scope.ts";
import type { Scope } from "./scope.ts";
import type { Session } from "./session.ts";

type LeaseOperation = "extend" | "getState" | "listState" | "listChildren" | "commit" | "containerFailed";
type OperationFields<Name extends LeaseOperation> = Omit<Fields<Name>, "incarnation" | "token" | "epoch">;

interface Write extends SerializedChanges {
  readonly sequence: number;
}

/** What a container has submitted, so that a replaced ledger can tell whether it lacks any of it. */
interface SubmitLog {
  readonly submitCount: number;
  readonly lastExecutionId: string;
  /** Of the commit that holds the last submission. */
  readonly cursor: string;
}

/** Replies can arrive out of order, so the cursor with the highest position is kept. */
function addSubmits(log: SubmitLog | undefined, submitted: readonly Submitted[], cursor: string): SubmitLog {
  const submitCount = (log?.submitCount ?? 0) + submitted.length;
  const [previous, next] = [log && parseCursor(log.cursor), parseCursor(cursor)];
  if (log !== undefined && previous?.ledgerId === next.ledgerId && previous.position > next.position)
    return { ...log, submitCount };
  return { submitCount, lastExecutionId: submitted.at(-1)!.executionId, cursor };
}

export class LeaseHandle {
  readonly session: Session;
  /** Changed by a reclaim. */
  token: number;
  abortReason: LeaseholdError | undefined;
  isLost = false;
  isEnded = false;
  /** Resolves when the lease's code has ended and its release is queued. */
  finished: Promise<void> | undefined;
  /** A container's acknowledged state, which a reclaim writes to a replaced ledger. */
  stateMirror: Map<string, string> | undefined;
  /** A container's acknowledged submissions, with the cursor of the latest, which a reclaim reports. */
  submits: SubmitLog | undefined;
  /** Undefined while the run has no child. */
  childCounts: ChildCounts | undefined;
  /** Unlike `childCounts`, it includes the children that a restored ledger has lost. */
  minChildCount = 0;
  /** Set if the tenant has left resources in the process, which then drains when this lease ends. */
  drainReason: string | undefined;
  /** Set once an execution's lease has logged. */
  log: LogWriter | undefined;
  /** The async context of the work. */
  scope: Scope | undefined;
  /** Set when the lease starts, if an OpenTelemetry SDK is running. */
  trace: LeaseTrace | undefined;
  /** The end of the TTL, on the monotonic clock. Infinity for a container. */
  deadline = Infinity;
  #abortController: AbortController | undefined;
  #sequence = 0;
  #lastWrite: Promise<unknown> | undefined;
  /** The last write, if it ended without a reply and its outcome is unknown. */
  #writeInDoubt: Write | undefined;
  #activeSubmitCount = 0;
  #waitingSubmits: Fifo<() => void> | undefined;
  #pendingWrites: Set<Promise<unknown>> | undefined;
  /** The `fenced` and `unavailable` errors of this lease, as opposed to those of other clients that the work uses. */
  #unreachableErrors: WeakSet<object> | undefined;

  constructor(session: Session, token: number) {
    this.session = session;
    this.token = token;
  }

  /** Created lazily: most work never reads it, and an `AbortController` costs more than the rest of a short lease. */
  get signal(): AbortSignal {
    this.#abortController ??= new AbortController();
    if (this.abortReason !== undefined) this.#abortController.abort(this.abortReason);
    return this.#abortController.signal;
  }

  /** Whether the work can know of an abort. */
  get isSignalRead(): boolean {
    return this.#abortController !== undefined;
  }

  get state(): LeaseState {
    return {
      get: (name) => this.#readState(name),
      set: async (name, value) => {
        await this.commit({ state: { [validateStateName(name)]: value } });
      },
    };
  }

  abort(reason: LeaseholdError): void {
    // Interrupted work can still complete, but not once it has yielded.
    if (this.abortReason?.code === "interrupted" && reason.code === "yielded") this.abortReason = reason;
    this.abortReason ??= reason;
    this.abortInScope(this.#abortController, this.abortReason);
  }

  /** Abort listeners would otherwise run in the caller's scope, which may belong to another tenant. */
  abortInScope(controller: AbortController | undefined, reason: LeaseholdError): void {
    if (controller !== undefined) runInScope(this.scope, () => controller.abort(reason));
  }

  markLost(): void {
    if (this.isLost) return;
    this.isLost = true;
    this.session.status.emit({ type: "lease_lost", token: this.token });
    const message = `lease ${this.token} has ended, and its work may be running elsewhere`;
    this.abort(new LeaseholdError("lease_lost", message));
  }

  /** Waits for writes that the work did not await, so that the release cannot overtake them. */
  waitForPendingWrites(): Promise<unknown> | undefined {
    return this.#pendingWrites?.size ? Promise.allSettled(this.#pendingWrites) : undefined;
  }

  end(): void {
    this.isEnded = true;
    if (this.drainReason !== undefined) this.session.drain.begin(this.drainReason);
  }

  /** Whether the error is, or was caused by, this lease's own `fenced` or `unavailable`. */
  isUnreachableError(error: unknown): boolean {
    const seen = new Set<unknown>();
    try {
      for (let each = error; each instanceof Error && !seen.has(each); each = each.cause) {
        if (this.#unreachableErrors?.has(each)) return true;
        seen.add(each);
      }
    } catch {
      // A value that throws on access is not one of this lease's errors.
    }
    return false;
  }

  async submit(work: HandIn): Promise<Submitted> {
    return (await this.commit({ submit: [work] }))[0]!;
  }

  commit(changes: Changes): Promise<Submitted[]> {
    const { trace } = this;
    if (trace === undefined) return this.#commitChanges(changes);
    return traceSubmits(trace.api, trace.getSubmitOrigin(), (traceSubmit) => this.#commitChanges(changes, traceSubmit));
  }

  async #commitChanges(changes: Changes, traceSubmit?: TraceSubmit): Promise<Submitted[]> {
    const { options, runtime } = this.session;
    const serialized = serializeChanges(changes, options.poolKey, runtime.random, traceSubmit);
    this.#assertUsable();
    const write =
      serialized.state.length === 0
        ? this.#submitChildren(serialized)
        : this.#runSerially(() => this.#sendWrite({ ...serialized, sequence: ++this.#sequence }));
    (this.#pendingWrites ??= new Set()).add(write);
    try {
      // `duplicate` is true for a match by dedupe key, and false for a retry of this request.
      return (await write).map((each, index) => {
        const generatedId = serialized.generatedIds[index];
        return generatedId === undefined ? each : { ...each, duplicate: each.executionId !== generatedId };
      });
    } finally {
      this.#pendingWrites.delete(write);
    }
  }

  /** `payload` contains additional, serialized fields. */
  async call<Name extends LeaseOperation>(
    op: Name,
    operationFields: OperationFields<Name>,
    payload?: string,
    rpcClient = this.session.rpcClient,
  ): Promise<Result<Name>> {
    const { session } = this;
    const { clock } = session.runtime;
    const deadline = clock.monotonicMs() + session.rpcClient.timeoutMs;
    try {
      for (;;) {
        this.#assertUsable(op === "extend");
        const { epoch, incarnation } = session;
        const timeoutMs = deadline - clock.monotonicMs();
        if (timeoutMs <= 0)
          throw new LeaseholdError("unavailable", `${op} found no controller to resume the lease with`);
        if (epoch === undefined) {
          await waitWithTimeout(clock, Math.min(timeoutMs, session.heartbeatMs), session.registrar.nextSuccess);
          continue;
        }
        const { token } = this;
        try {
          const fields = { ...operationFields, incarnation, token, epoch } as Fields<Name>;
          const reply = await rpcClient.call(op, fields, { timeoutMs, payload });
          // If the epoch has changed, the reply may come from a replaced ledger, so the call is retried.
          if (epoch === session.epoch) return reply;
        } catch (error) {
          // An empty replacement ledger does not end the lease: the next registration decides its status.
          if (hasCode(error, "controller_changed", "pool_not_found")) session.invalidateEpoch(epoch);
          else if (!hasCode(error, "lease_lost")) throw error;
          else if (token === this.token) this.markLost();
        }
      }
    } catch (error) {
      throw hasCode(error, "fenced", "unavailable") ? this.#recordUnreachable(error) : error;
    }
  }

  #assertUsable(mayBeFenced = false): void {
    if (this.isLost || this.isEnded) {
      throw new LeaseholdError("lease_lost", `lease ${this.token} has ended, and accepts no more calls`);
    }
    if (mayBeFenced || !this.session.fence.isFenced) return;
    const message = "this process cannot reach the controller, and may have lost its leases";
    throw this.#recordUnreachable(new LeaseholdError("fenced", message));
  }

  #recordUnreachable(error: LeaseholdError): LeaseholdError {
    (this.#unreachableErrors ??= new WeakSet()).add(error);
    return error;
  }

  async #submitChildren({ payload }: SerializedChanges): Promise<Submitted[]> {
    if (this.#activeSubmitCount < CHILD_SUBMISSION_WINDOW) this.#activeSubmitCount += 1;
    else await new Promise<void>((resolve) => (this.#waitingSubmits ??= new Fifo()).push(resolve));
    try {
      return this.#recordCommit(await this.call("commit", {}, payload, this.session.submitRpcClient));
    } finally {
      const next = this.#waitingSubmits?.shift();
      if (next === undefined) this.#activeSubmitCount -= 1;
      else next();
    }
  }

  /** Writes are sequential and numbered, so that a retry or a delayed message cannot overwrite a later write. */
  #runSerially<Value>(action: () => Promise<Value>): Promise<Value> {
    const done = (this.#lastWrite ?? Promise.resolve()).then(action);
    this.#lastWrite = done.catch(() => {});
    return done;
  }

  async #sendWrite(write: Write): Promise<Submitted[]> {
    this.#assertUsable();
    try {
      const reply = await this.call("commit", { sequence: write.sequence }, write.payload);
      this.#writeInDoubt = undefined;
      for (const change of write.state) this.#updateMirror(change);
      return this.#recordCommit(reply);
    } catch (error) {
      if (this.isUnreachableError(error)) this.#writeInDoubt = write;
      else if (this.#writeInDoubt === write) this.#writeInDoubt = undefined;
      throw error;
    }
  }

  /** A read is ordered after all writes that started before it. */
  async #readState(name: string): Promise<string | null> {
    this.#assertUsable();
    const sequence = await this.#runSerially(async () => {
      await this.#resolveWriteInDoubt();
      return this.#sequence;
    });
    const { value } = await this.call("getState", { name });
    // A write that started during the read may have completed first, and then has the newer value.
    if (sequence === this.#sequence) this.#updateMirror([name, value]);
    return value;
  }

  /**
   * A write without a reply may still be in flight. If it were applied just after a read, a poller would continue from
   * the old cursor and submit a row twice. So it is retried with the same `sequence` until its outcome is known.
   */
  async #resolveWriteInDoubt(): Promise<void> {
    if (this.#writeInDoubt === undefined) return;
    await this.#sendWrite(this.#writeInDoubt).catch((error: unknown) => {
      if (this.#writeInDoubt !== undefined) throw error;
    });
  }

  #updateMirror([name, value]: StateChange): void {
    if (value === null) this.stateMirror?.delete(name);
    else this.stateMirror?.set(name, value);
  }

  #recordCommit({ submitted, cursor, children }: Result<"commit">): Submitted[] {
    this.minChildCount += submitted.filter(({ duplicate }) => !duplicate).length;
    // Replies can arrive out of order.
    if (children !== undefined && children.total >= (this.childCounts?.total ?? 0)) this.childCounts = children;
    this.session.advanceCursor(cursor);
    if (this.stateMirror !== undefined && submitted.length > 0)
      this.submits = addSubmits(this.submits, submitted, cursor);
    return submitted;
  }
}
