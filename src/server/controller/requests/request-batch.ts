// One incoming message and its reply. Its requests are decided one by one, possibly in different commits. It is queued
// as bytes: parsed JSON can take 30 times the memory, and the parse time has to be charged to its sender.
import type { Actor } from "../../../events/envelope.ts";
import type { PoolCounters } from "../resources/pool-counters.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { ID_RULE } from "../../../protocol/ids.ts";
import { RawJson } from "../../../protocol/json.ts";
import { checkReceivedSize } from "../../../protocol/payload-limits.ts";
import { checkRequest, getCorrelationId, decodeMessage } from "../../../protocol/requests.ts";
import type { CheckedRequest } from "../../../protocol/requests.ts";
import { ADMIN, getInboxPrefix, isInboxSubject, parseCaller, parsePoolName } from "../../../protocol/subjects.ts";
import type { Caller } from "../../../protocol/subjects.ts";
import type { Message, Transport } from "../../../platform/transport.ts";
import { removeStackTraces } from "../../../domain/queries/stack-traces.ts";
import type { Outbox } from "../commit/outbox.ts";
import type { Query } from "../reads/query.ts";
import type { Quota } from "../resources/quota.ts";
import { getTenantAccount } from "../resources/time-share.ts";
import type { OrderedMessage } from "./submit-order.ts";

export interface Command {
  readonly request: CheckedRequest;
  readonly requestBatch: RequestBatch;
  readonly index: number;
  /** For a registration or a reclaim: whether the request's `cursor` is not in this ledger. */
  isLedgerReplaced?: boolean;
  /** For a read that has waited: the query to run again. */
  query?: Query;
  /** What `ContentReader` has read for it by position, and the memory that it has reserved for that. */
  payloads?: Map<number, string> | undefined;
  reservedBytes?: number | undefined;
}

export const OVERLOADED = new Rejection(
  "overloaded",
  "the controller has too many requests waiting; try again shortly",
);

export const REPLY_TOO_LARGE = new Rejection(
  "reply_too_large",
  "the request was executed, but its result does not fit one reply with the others; send it again alone",
);

/** The maximum number of results of this length fits one reply. */
const SMALL_RESULT_CHARS = 2_000;
/** The size of a `RequestBatch`, excluding its message and its results. */
const BATCH_OVERHEAD_BYTES = 1_024;
/** A larger message is rejected as `overloaded` without being parsed, and so without its correlation ids. */
const MAX_PARSED_REJECTION_BYTES = 16 * 1024;
/** The process-wide limit on parsed, undecided messages. Above it, the oldest are evicted and parsed again later. */
const MAX_PARSED_BYTES = 1280 * 1024;

export function serializeReply(correlationId: string | null, result: unknown): string {
  const prefix = `{"correlationId":${JSON.stringify(correlationId)},"ok":`;
  if (result instanceof Rejection) return `${prefix}false,"error":${JSON.stringify(result)}}`;
  return `${prefix}true,"result":${result instanceof RawJson ? result.text : JSON.stringify(result ?? {})}}`;
}

export class RequestBatch {
  static readonly #evictable = new Set<RequestBatch>();
  static #evictableBytes = 0;

  readonly subject: string;
  readonly caller: Caller;
  readonly replyTo: string;
  /** The reply subject without its last token, which is the same for all of one client's messages. */
  readonly inbox: string;
  /** The account for its time and memory: a tenant, a process or, since all backends share one subject, an inbox. */
  readonly sender: string;
  readonly bytes: number;
  /** The pool time at which it was queued. */
  arrivedAt = 0;
  /** Set by `Loop.receive`. */
  outbox: Outbox | undefined;
  /** Set by `SubmitOrder`. */
  orderedMessage: OrderedMessage | undefined;
  readonly #transport: Transport;
  readonly #counters: PoolCounters | undefined;
  readonly #actor: Actor;
  /** Retained until the last command has been taken. */
  #data: Uint8Array | undefined;
  /** The remaining commands, in reverse order. */
  #parsed: Command[] | undefined;
  #nextIndex = 0;
  #isArray = false;
  #correlationIds: (string | null)[] | undefined;
  #replies: string[] = [];
  #pendingCount = 0;
  #replyChars = 0;
  #quota: Quota | undefined;
  #quotaOwner: string;
  #chargedBytes: number;

  private constructor(transport: Transport, message: Message, caller: Caller, counters: PoolCounters | undefined) {
    this.subject = message.subject;
    this.caller = caller;
    this.inbox = message.reply.slice(0, message.reply.lastIndexOf(".") + 1);
    this.sender =
      caller.kind === "tenant" ? getTenantAccount(caller.id) : caller === ADMIN ? ` ${this.inbox}` : message.subject;
    this.bytes = message.data.length;
    this.#transport = transport;
    this.#counters = counters;
    this.replyTo = message.reply;
    this.#actor = { subject: message.subject };
    this.#data = message.data;
    this.#quotaOwner = this.sender;
    this.#chargedBytes = BATCH_OVERHEAD_BYTES + this.bytes + message.reply.length;
  }

  /**
   * Returns undefined if the message must be ignored. NATS lets a sender name any reply subject, so a tenant or a
   * process could otherwise use the controller's permissions to publish to a forbidden subject.
   */
  static open(transport: Transport, message: Message, counters?: PoolCounters): RequestBatch | undefined {
    const { subject, reply } = message;
    const caller = parseCaller(subject);
    if (caller === undefined) {
      const [, , pool, kind, token] = subject.split(".");
      const inbox = getInboxPrefix(pool!, { kind: kind === "tenant" ? "tenant" : "member", id: "" });
      const rejection = new Rejection("invalid_request", `the id in the subject ${ID_RULE}, and be percent-encoded`);
      if (isInboxSubject(reply, `${inbox}${token}`)) transport.publish(reply, serializeReply(null, rejection));
      return undefined;
    }
    const isOwnInbox =
      reply === "" || caller === ADMIN || isInboxSubject(reply, getInboxPrefix(parsePoolName(subject), caller));
    return isOwnInbox ? new RequestBatch(transport, message, caller, counters) : undefined;
  }

  get replyChars(): number {
    return this.#replyChars;
  }

  /** Whether no further large result fits the reply. */
  get isReplyFull(): boolean {
    return this.#replyChars > this.#transport.maxPayloadBytes;
  }

  /** False once the last command has been taken. An unparsed message counts as having commands. */
  get hasCommands(): boolean {
    return this.#data !== undefined;
  }

  /** The remaining valid requests, in order. Invalid ones have been rejected. */
  get commands(): Command[] {
    return this.#parse().toReversed();
  }

  /** Searches the raw message for an ASCII string, which is far cheaper than parsing it. */
  includes(substring: string): boolean {
    const { buffer, byteOffset, length } = this.#data!;
    return Buffer.from(buffer, byteOffset, length).includes(substring, 0, "latin1");
  }

  takeCommand(): Command | undefined {
    const parsed = this.#parse();
    const command = parsed.pop();
    if (parsed.length === 0) this.#discardMessage();
    else this.#nextIndex = command!.index + 1;
    return command;
  }

  /** Exempts the parsed commands from eviction, so that they keep their identity. */
  pin(): void {
    if (RequestBatch.#evictable.delete(this)) RequestBatch.#evictableBytes -= this.bytes;
  }

  /** Moves its bytes to `quota`, until its reply is sent. */
  chargeTo(quota: Quota): void {
    this.#quota?.add(this.#quotaOwner, -this.#chargedBytes);
    this.#quota = quota;
    quota.add(this.#quotaOwner, this.#chargedBytes);
  }

  /**
   * Reserves `bytes` for a command that waits. Such batches have a separate owner in the quota, so that a sender's long
   * polls cannot starve its other requests.
   */
  tryReserveWait(bytes: number): boolean {
    const [owner, chargedBytes] = [`${this.sender}\nwaiting`, this.#chargedBytes];
    if (this.#quota?.admits(owner, this.caller.kind !== "tenant") === false) return false;
    this.#charge(-chargedBytes);
    this.#quotaOwner = owner;
    this.#charge(chargedBytes + bytes);
    return true;
  }

  /** Returns reserved bytes early. */
  releaseWait(bytes: number): void {
    this.#charge(-bytes);
  }

  /** Whether a result of any size may be added. The last result is sent immediately, so it always may. */
  get mayRetainResult(): boolean {
    return this.#pendingCount === 1 || this.#quotaOwner === this.sender || this.tryReserveWait(0);
  }

  getActor({ actor: name }: CheckedRequest): Actor {
    return name === undefined ? this.#actor : { subject: this.subject, name };
  }

  setResult(index: number, result: unknown): void {
    if (this.#replies[index] !== "") return;
    if (result instanceof Rejection) this.#counters?.recordRejection(result.code);
    let json = serializeReply(this.#correlationIds![index]!, result);
    if (this.caller.kind === "tenant") json = removeStackTraces(json);
    // Drop a result that cannot fit now, not when the last one arrives: 512 full pages would take 400 MB.
    if (this.isReplyFull && json.length > SMALL_RESULT_CHARS) {
      json = serializeReply(this.#correlationIds![index]!, REPLY_TOO_LARGE);
    }
    this.#replies[index] = json;
    this.#replyChars += json.length;
    if (json.length > SMALL_RESULT_CHARS) this.#charge(json.length);
    if (--this.#pendingCount > 0) return;
    if (this.outbox === undefined) this.#send();
    else this.outbox.send((failure) => this.#send(failure));
  }

  /** Rejects every request that has no result yet. */
  rejectRemaining(rejection: Rejection): void {
    if (this.#correlationIds === undefined && rejection === OVERLOADED && this.bytes > MAX_PARSED_REJECTION_BYTES) {
      this.#initializeReplies(String.fromCharCode(this.#data![0]!) === "[", [null]);
    }
    if (this.#correlationIds === undefined) this.#decode();
    this.#discardMessage();
    for (const index of this.#replies.keys()) this.setResult(index, rejection);
  }

  #charge(bytes: number): void {
    this.#chargedBytes += bytes;
    this.#quota?.add(this.#quotaOwner, bytes);
  }

  #discardMessage(): void {
    this.pin();
    [this.#data, this.#parsed] = [undefined, []];
  }

  #initializeReplies(isArray: boolean, correlationIds: (string | null)[]): void {
    [this.#isArray, this.#correlationIds, this.#pendingCount] = [isArray, correlationIds, correlationIds.length];
    this.#replies = correlationIds.map(() => "");
    if (correlationIds.length === 0) this.#send();
  }

  #decode(): unknown[] {
    const decoded = decodeMessage(this.#data!, true);
    const body = decoded instanceof Rejection ? undefined : decoded.body;
    const requests: unknown[] = Array.isArray(body) ? body : [body];
    if (this.#correlationIds === undefined)
      this.#initializeReplies(Array.isArray(body), requests.map(getCorrelationId));
    if (decoded instanceof Rejection) this.setResult(0, decoded);
    return requests;
  }

  #parse(): Command[] {
    if (this.#parsed !== undefined) return this.#parsed;
    const parsed: Command[] = [];
    for (const [index, rawRequest] of this.#decode().entries()) {
      if (index < this.#nextIndex || this.#replies[index] !== "") continue;
      const request =
        checkReceivedSize(rawRequest, this.bytes, this.#transport.maxPayloadBytes) ??
        checkRequest(rawRequest, this.caller);
      if (request instanceof Rejection) this.setResult(index, request);
      else parsed.push({ request, requestBatch: this, index });
    }
    RequestBatch.#evictableBytes += this.bytes;
    for (const oldest of RequestBatch.#evictable) {
      if (RequestBatch.#evictableBytes <= MAX_PARSED_BYTES) break;
      oldest.pin();
      oldest.#parsed = undefined;
    }
    RequestBatch.#evictable.add(this);
    return (this.#parsed = parsed.reverse());
  }

  #send(failure?: Rejection): void {
    this.#charge(-this.#chargedBytes);
    if (this.replyTo === "") return;
    if (failure !== undefined) {
      this.#replies = this.#correlationIds!.map((correlationId) => serializeReply(correlationId, failure));
      this.#counters?.recordRejection(failure.code, this.#replies.length);
    }
    if (this.#replyChars * 3 + this.#replies.length + 2 > this.#transport.maxPayloadBytes)
      this.#replaceOversizedReplies();
    this.#transport.publish(this.replyTo, this.#isArray ? `[${this.#replies.join(",")}]` : this.#replies[0]!);
  }

  #replaceOversizedReplies(): void {
    const { maxPayloadBytes } = this.#transport;
    const sizes = this.#replies.map((json, index) => ({ index, bytes: Buffer.byteLength(json) }));
    let totalBytes = sizes.reduce((sum, { bytes }) => sum + bytes + 1, 1);
    const rejection =
      sizes.length > 1
        ? REPLY_TOO_LARGE
        : new Rejection(
            "too_large",
            `the reply exceeds the broker's max_payload (${maxPayloadBytes}); raise it to 1 MiB`,
          );
    for (const { index, bytes } of sizes.sort((a, b) => b.bytes - a.bytes)) {
      if (totalBytes <= maxPayloadBytes) return;
      const json = serializeReply(this.#correlationIds![index]!, rejection);
      this.#replies[index] = json;
      totalBytes += Buffer.byteLength(json) - bytes;
    }
  }
}
