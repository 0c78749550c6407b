// Request/reply over a lossy transport. Calls of one event loop iteration are batched into one message, and each is
// retried under its correlation id until it gets a reply or times out. Every operation is idempotent. The submits of
// one iteration form a sequence, whose messages each name the previous one, so that a retry cannot reorder them.
import { reallocateCollection } from "../../platform/collections/reallocate.ts";
import { LeaseholdError, toError, Rejection } from "../../protocol/errors.ts";
import type { ErrorCode } from "../../protocol/errors.ts";
import { stringifyExactly } from "../../protocol/json.ts";
import { MAX_CONTENT_DEPTH, MAX_PAGE_BYTES } from "../../protocol/limits.ts";
import type { Fields, OperationName, Result } from "../../protocol/operations.ts";
import { checkRequestSize } from "../../protocol/payload-limits.ts";
import { DeadlineTimer } from "../../platform/deadline-timer.ts";
import { getBackoffMs } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import { Fifo } from "../../platform/collections/fifo.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { parseMessage } from "../../platform/transport.ts";
import type { Message, TransportStatus } from "../../platform/transport.ts";
import {
  formatMessageOrder,
  getElectionNoticeSubject,
  getInboxPrefix,
  getRequestSubject,
  parseMessageOrder,
} from "../../protocol/subjects.ts";
import { addSequenceNeighbors, isInSequence, removeFromSequence } from "./call.ts";
import type { Call, CallOptions, PendingBatch } from "./call.ts";
import { coalesceFlushes } from "./flush-scheduler.ts";

export const DEFAULT_REQUEST_TIMEOUT_MS = 30_000;

/** Smaller messages let the client and the controller work in parallel. */
const REQUESTS_PER_MESSAGE = 32;
/** Limits on the calls in flight. Further calls are queued in the client, where they cost the controller nothing. */
const WINDOW_REQUESTS = 1_024;
const WINDOW_BYTES = 4 * 1024 * 1024;
/** How long an attempt waits for a reply. */
const INITIAL_ATTEMPT_TIMEOUT_MS = 500;
const MAX_ATTEMPT_TIMEOUT_MS = 2_000;
/** Extends the timeout of a large message: many of them take seconds to arrive, and retries would multiply that. */
const MIN_BYTES_PER_MS = 100;
/** The backoff after a transient rejection. */
const INITIAL_RETRY_DELAY_MS = 20;
const MAX_RETRY_DELAY_MS = 400;
/** 72 bits make a client's correlation ids unique. Every event stores one, so they are kept short. */
const ID_PREFIX_CHARS = 12;
const FLUSHES_PER_RENEWAL = 256;
/** The maximum nesting depth of content within a request. The controller checks the exact depth. */
const ENVELOPE_DEPTH = 3;

export interface RpcClientOptions {
  readonly subject: string;
  readonly inboxPrefix: string;
  /** The default timeout, unlike an explicit one, restarts whenever the controller replies that it is indexing. */
  readonly timeoutMs?: number | undefined;
  readonly actor?: string | undefined;
}

interface Reply {
  readonly correlationId?: string | null;
  readonly ok?: boolean;
  readonly result?: unknown;
  readonly error?: { readonly code: ErrorCode; readonly message: string; readonly isIndexing?: boolean };
}

/** Other subscribers of the subject may reply too, and an echoed request must not be treated as a success. */
function isValidReply({ ok, result, error }: Reply): boolean {
  if (ok === true) return result !== undefined;
  return ok === false && typeof error?.code === "string" && typeof error.message === "string";
}

export class RpcClient {
  readonly subject: string;
  readonly timeoutMs: number;
  readonly #isTimeoutExplicit: boolean;
  readonly #runtime: Runtime;
  readonly #actor: string | undefined;
  readonly #inbox: string;
  readonly #idPrefix: string;
  readonly #subscriptions: Cancel[];
  #calls = new Map<string, Call>();
  #batches = new Map<string, PendingBatch>();
  readonly #unsent = new Fifo<Call>();
  readonly #retryTimer: DeadlineTimer;
  readonly #scheduleFlush: () => void;
  /** The last unsettled submit since the previous flush. */
  #lastSubmit: Call | undefined;
  #callCount = 0;
  #batchCount = 0;
  #flushCount = 0;
  #windowRequests = 0;
  #windowBytes = 0;
  #lastReplyAt = -Infinity;
  #closeError: LeaseholdError | undefined;
  /** Set while the broker denies the subscription to the inbox, so that no reply can arrive. */
  #inboxError: LeaseholdError | undefined;

  constructor(runtime: Runtime, options: RpcClientOptions) {
    this.#runtime = runtime;
    this.subject = options.subject;
    this.timeoutMs = options.timeoutMs ?? DEFAULT_REQUEST_TIMEOUT_MS;
    this.#isTimeoutExplicit = options.timeoutMs !== undefined;
    this.#actor = options.actor;
    this.#idPrefix = `c${runtime.random.salt().slice(0, ID_PREFIX_CHARS)}.`;
    this.#inbox = `${options.inboxPrefix}.${runtime.random.salt()}`;
    this.#scheduleFlush = coalesceFlushes(runtime, () => this.flush());
    // Deferred, because after a stall of this process the reply may already be in the socket buffer.
    this.#retryTimer = new DeadlineTimer(runtime.clock, () => {
      const firedAt = runtime.clock.monotonicMs();
      runtime.clock.defer(() => this.#retryDueBatches(firedAt));
    });
    this.#subscriptions = [
      () => this.#retryTimer.stop(),
      runtime.transport.subscribe(getElectionNoticeSubject(this.#inbox), () => this.retryPending()),
      runtime.transport.subscribe(`${this.#inbox}.*`, (message) => this.#handleReply(message)),
      runtime.transport.onStatus((status) => this.#handleTransportStatus(status)),
    ];
  }

  /** Sends requests as the member or worker `processId`. */
  static createForProcess(runtime: Runtime, pool: string, processId: string, timeoutMs?: number): RpcClient {
    const caller = { kind: "member", id: processId } as const;
    const subject = getRequestSubject(pool, caller);
    return new RpcClient(runtime, { subject, inboxPrefix: getInboxPrefix(pool, caller), timeoutMs });
  }

  call<Name extends OperationName>(op: Name, fields: Fields<Name>, options: CallOptions = {}): Promise<Result<Name>> {
    return this.callUntyped(op, fields, options);
  }

  /** For requests that address no single pool, and are therefore not in the operation table. */
  callUntyped<Value>(op: string, fields: object, options: CallOptions = {}): Promise<Value> {
    const { signal } = options;
    let id = "";
    const result = new Promise<Value>((resolve, reject) => {
      if (this.#closeError !== undefined) throw this.#closeError;
      if (this.#inboxError !== undefined) throw this.#inboxError;
      signal?.throwIfAborted();
      const index = this.#callCount++;
      id = this.#idPrefix + index.toString(36);
      const json = this.#serializeRequest(id, op, fields, options.payload);
      const bytes = Buffer.byteLength(json);
      const sizeRejection = checkRequestSize(bytes, this.#runtime.transport.maxPayloadBytes);
      if (sizeRejection !== undefined) throw toError(sizeRejection);
      const isUnbatched = options.isUrgent ?? options.waitMs !== undefined;
      const calledAt = this.#runtime.clock.monotonicMs();
      const call: Call = {
        id,
        index,
        op,
        json,
        bytes,
        options,
        calledAt,
        resolve,
        reject,
        deadline: 0,
        attemptCount: 0,
        isUnbatched,
        isInWindow: false,
        batch: undefined,
        lastErrorMessage: undefined,
        previous: undefined,
        next: undefined,
      };
      this.#calls.set(id, call);
      if (isUnbatched) return this.#sendCalls([call]);
      if (op === "submit") this.#addToSequence(call);
      this.#unsent.push(call);
      this.#scheduleFlush();
    });
    if (signal === undefined) return result;
    const abort = (): void => this.#removeCall(this.#calls.get(id))?.reject(signal.reason);
    signal.addEventListener("abort", abort);
    return result.finally(() => signal.removeEventListener("abort", abort));
  }

  /** Sends the queued calls without waiting for the end of the event loop iteration. */
  flush(): void {
    this.#lastSubmit = undefined;
    if (++this.#flushCount % FLUSHES_PER_RENEWAL === 0)
      [this.#calls, this.#batches] = [reallocateCollection(this.#calls), reallocateCollection(this.#batches)];
    const calls: Call[] = [];
    while (this.#unsent.size > 0 && this.#windowRequests < WINDOW_REQUESTS && this.#windowBytes < WINDOW_BYTES) {
      const call = this.#unsent.shift()!;
      if (!this.#calls.has(call.id)) continue;
      call.isInWindow = true;
      this.#windowRequests += 1;
      this.#windowBytes += call.bytes;
      calls.push(call);
    }
    this.#sendCalls(calls);
  }

  /** Retries every call in flight immediately, for when messages were probably lost. */
  retryPending(): void {
    this.#sendCalls([...this.#calls.values()].filter(({ batch, options }) => batch && !options.isSingleAttempt));
  }

  close(error = new LeaseholdError("closed", "the connection was closed before the reply arrived")): void {
    this.#closeError ??= error;
    for (const cancel of this.#subscriptions.splice(0)) cancel();
    for (const call of this.#calls.values()) this.#removeCall(call)?.reject(error);
  }

  #addToSequence(call: Call): void {
    call.previous = this.#lastSubmit;
    if (call.previous !== undefined) call.previous.next = call;
    this.#lastSubmit = call;
  }

  #serializeRequest(correlationId: string, op: string, fields: object, payload: string | undefined): string {
    const json = stringifyExactly({ ...fields }, [], MAX_CONTENT_DEPTH + ENVELOPE_DEPTH);
    if (json instanceof Rejection) throw toError(json);
    const actor = this.#actor;
    const fieldsJson = json.slice(1, -1);
    // The envelope fields come last, so that the caller's fields cannot override them.
    return (
      `{${fieldsJson}${fieldsJson && ","}${payload === undefined ? "" : `${payload.slice(1, -1)},`}` +
      `${actor === undefined ? "" : `"actor":${JSON.stringify(actor)},`}"op":"${op}","correlationId":"${correlationId}"}`
    );
  }

  #retryDueBatches(time: number): void {
    let nextAt = Infinity;
    for (const batch of this.#batches.values()) {
      if (batch.dueAt <= time) this.#sendCalls(addSequenceNeighbors(this.#listPendingCalls(batch)));
      else nextAt = Math.min(nextAt, batch.dueAt);
    }
    this.#retryTimer.scheduleBy(nextAt, this.#runtime.clock.monotonicMs());
  }

  #sendCalls(calls: readonly Call[]): void {
    const now = this.#runtime.clock.monotonicMs();
    const maxBytes = Math.min(MAX_PAGE_BYTES, this.#runtime.transport.maxPayloadBytes - 1);
    let group: Call[] = [];
    let bytes = 0;
    for (const call of calls) {
      const { timeoutMs = this.timeoutMs, waitMs = 0, isSingleAttempt } = call.options;
      // Time spent in the queue does not count toward `timeoutMs` while earlier calls keep getting replies.
      if (call.attemptCount === 0) call.deadline = Math.max(call.calledAt, this.#lastReplyAt) + timeoutMs + waitMs;
      if (now >= call.deadline || (isSingleAttempt && call.attemptCount > 0)) {
        this.#rejectTimedOut(call);
      } else if (call.isUnbatched) {
        this.#publishBatch([call], now);
      } else {
        if (group.length === REQUESTS_PER_MESSAGE || (group.length > 0 && bytes + call.bytes + 1 > maxBytes)) {
          this.#publishBatch(group, now);
          [group, bytes] = [[], 0];
        }
        group.push(call);
        bytes += call.bytes + 1;
      }
    }
    if (group.length > 0) this.#publishBatch(group, now);
  }

  #publishBatch(calls: Call[], now: number): void {
    for (const call of calls) call.attemptCount += 1;
    const { attemptCount, options, json } = calls[0]!;
    // Replies take longer behind this client's other calls, and an early retry would only add load.
    const attemptTimeoutMs = getBackoffMs(
      attemptCount + (this.#windowRequests > calls.length ? 1 : 0),
      INITIAL_ATTEMPT_TIMEOUT_MS,
      MAX_ATTEMPT_TIMEOUT_MS,
    );
    const transferMs = calls.reduce((sum, { bytes }) => sum + bytes, 0) / MIN_BYTES_PER_MS;
    const { id } = this.#createBatch(
      calls,
      options.isSingleAttempt ? Infinity : attemptTimeoutMs + transferMs + (options.waitMs ?? 0),
      now,
      false,
    );
    const firstInSequence = calls.find(isInSequence);
    const token = firstInSequence
      ? formatMessageOrder({ id, previousId: firstInSequence.previous?.batch!.id ?? "" })
      : id;
    const body = calls.length === 1 ? json : `[${calls.map((call) => call.json).join(",")}]`;
    this.#runtime.transport.publish(this.subject, body, `${this.#inbox}.${token}`);
  }

  #createBatch(calls: Call[], delayMs: number, now: number, isBackoff: boolean): PendingBatch {
    const dueAt = calls.reduce((at, { deadline }) => Math.min(at, deadline), now + delayMs);
    const batch: PendingBatch = {
      id: (this.#batchCount++).toString(36),
      calls,
      dueAt,
      isBackoff,
      pendingCount: calls.length,
    };
    for (const call of calls) {
      this.#removeFromBatch(call);
      call.batch = batch;
    }
    this.#retryTimer.scheduleBy(dueAt, now);
    this.#batches.set(batch.id, batch);
    return batch;
  }

  #listPendingCalls(batch: PendingBatch): Call[] {
    return batch.calls.filter((call) => call.batch === batch);
  }

  #removeFromBatch(call: Call): void {
    const { batch } = call;
    call.batch = undefined;
    if (batch !== undefined && --batch.pendingCount === 0) this.#batches.delete(batch.id);
  }

  #scheduleRetry(calls: Call[], errorMessage?: string): void {
    const { clock, random } = this.#runtime;
    if (calls.length === 0) return;
    for (const call of calls) call.lastErrorMessage = errorMessage ?? call.lastErrorMessage;
    const delayMs =
      getBackoffMs(calls[0]!.attemptCount, INITIAL_RETRY_DELAY_MS, MAX_RETRY_DELAY_MS) * (0.5 + random.fraction() / 2);
    this.#createBatch(calls, delayMs, clock.monotonicMs(), true);
  }

  /** Returns undefined if each call of the message has since been settled or retried. */
  #findBatch(reply: Message): PendingBatch | undefined {
    const token = reply.subject.slice(this.#inbox.length + 1);
    return this.#batches.get(parseMessageOrder(token)?.id ?? token);
  }

  #retryMessage(reply: Message, errorMessage: string): void {
    const batch = this.#findBatch(reply);
    if (batch !== undefined) this.#scheduleRetry(this.#listPendingCalls(batch), errorMessage);
  }

  #handleReply(message: Message): void {
    if (message.isNoResponders) return this.#retryMessage(message, "no controller is running; start `leasehold serve`");
    const body = parseMessage(message);
    const replies = (Array.isArray(body) ? body : [body]) as (Reply | null | undefined)[];
    const [first] = replies;
    // A large message is rejected without being parsed.
    if (first?.correlationId === null && first.error?.code === "overloaded")
      return this.#retryMessage(message, first.error.message);
    const retryCalls: Call[] = [];
    for (const reply of replies) {
      const call = this.#calls.get(reply?.correlationId ?? "");
      if (call === undefined || !isValidReply(reply!)) continue;
      const { ok, result } = reply!;
      const error = ok ? undefined : reply!.error;
      if (error?.code === "unavailable" || error?.code === "overloaded" || error?.code === "reply_too_large") {
        if (error.code === "reply_too_large") {
          call.isUnbatched = true;
          // It was executed, so it can no longer be overtaken.
          removeFromSequence(call);
        }
        call.lastErrorMessage = error.message;
        if (error.isIndexing && !this.#isTimeoutExplicit && call.options.timeoutMs === undefined)
          call.deadline = Math.max(call.deadline, this.#runtime.clock.monotonicMs() + this.timeoutMs);
        // The rejection of an earlier attempt is no reason to repeat one that is in flight.
        if (call.batch === this.#findBatch(message)) retryCalls.push(call);
        continue;
      }
      this.#removeCall(call);
      if (error === undefined) call.resolve(result as never);
      else call.reject(toError(error));
      if (this.#unsent.size > 0) this.#lastReplyAt = this.#runtime.clock.monotonicMs();
    }
    this.#scheduleRetry(retryCalls);
  }

  #handleTransportStatus(status: TransportStatus): void {
    const { subject } = this;
    if (status.type === "reconnected") return this.retryPending();
    if (status.type === "closed") {
      const { cause } = status;
      return this.close(new LeaseholdError("unavailable", `the connection to NATS ended: ${cause.message}`, { cause }));
    }
    if (status.type === "denial_ended" && status.subject.startsWith(this.#inbox)) this.#inboxError = undefined;
    if (status.type === "forbidden" && (status.subject === subject || status.subject.startsWith(this.#inbox))) {
      const error = new LeaseholdError("forbidden", `the broker does not let this user use ${status.subject}`);
      if (status.subject !== subject) this.#inboxError = error;
      for (const call of this.#calls.values()) this.#removeCall(call)?.reject(error);
    }
  }

  #rejectTimedOut(call: Call): void {
    const { op, options } = call;
    const cause = this.#runtime.transport.connectionProblem ?? call.lastErrorMessage ?? "no controller responded";
    const message = `${op} timed out after ${options.timeoutMs ?? this.timeoutMs} ms: ${cause}`;
    this.#removeCall(call)?.reject(new LeaseholdError("unavailable", message));
  }

  #removeCall(call: Call | undefined): Call | undefined {
    if (call === undefined || !this.#calls.delete(call.id)) return undefined;
    this.#removeFromBatch(call);
    if (call === this.#lastSubmit) this.#lastSubmit = call.previous;
    removeFromSequence(call);
    if (call.isInWindow) {
      this.#windowRequests -= 1;
      this.#windowBytes -= call.bytes;
      if (this.#unsent.size > 0) this.#scheduleFlush();
    }
    return call;
  }
}
