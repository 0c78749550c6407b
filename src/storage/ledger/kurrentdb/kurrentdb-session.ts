// One connection to one node, from its first call to its first failure.
//
// It calls the client package's gRPC stubs, because the package's own methods cannot meet the `Ledger` contract: they
// parse and reserialize JSON, which changes bytes; they have no timeouts; they reconnect silently; and an error on one
// connection rejects the appends of all connections, after which a reply to any of them is an uncaught exception.
import { randomUUID } from "node:crypto";
import type { EndPoint } from "@kurrent/kurrentdb-client";
import type { ClientDuplexStream } from "@grpc/grpc-js";
import type { Clock } from "../../../platform/clock.ts";
import { shared, StreamsClient } from "./kurrentdb-grpc.ts";
import type { BatchAppendReq, BatchAppendResp, MemberInfo, ReadResp } from "./kurrentdb-grpc.ts";
import type { KurrentDbLocation } from "./kurrentdb-location.ts";
import { Quorum } from "./kurrentdb-quorum.ts";
import {
  createAppendRequest,
  toStreamError,
  checkAppendReply,
  createReadRequest,
  decodeRecord,
} from "./kurrentdb-wire.ts";
import type { NewRecord, ReadRange, StreamRecord } from "./kurrentdb-wire.ts";
import type { Head } from "../ledger.ts";

/** A page ends with the record that exceeds this size, regardless of the requested count. */
export const PAGE_BYTES = 1024 * 1024;

export class KurrentDbSession {
  /**
   * The last record of each stream after this session's last append. All appends share one call, which ends the session
   * when the server process exits, so no restore from a backup can occur between an entry and the next append.
   */
  readonly lastWrites = new Map<string, { readonly head: Head; readonly revision: number }>();
  readonly node: EndPoint;
  readonly #location: KurrentDbLocation;
  readonly #clock: Clock;
  readonly #timeoutMs: number;
  readonly #client: StreamsClient;
  readonly #quorum: Quorum;
  readonly #calls = new Set<{ cancel(): void }>();
  readonly #replies = new Map<string, PromiseWithResolvers<BatchAppendResp>>();
  #writer: ClientDuplexStream<BatchAppendReq, BatchAppendResp> | undefined;
  #failure: Error | undefined;

  constructor(location: KurrentDbLocation, node: EndPoint, clock: Clock, timeoutMs: number) {
    this.node = node;
    this.#location = location;
    this.#clock = clock;
    this.#timeoutMs = timeoutMs;
    this.#client = location.connect(StreamsClient, node);
    this.#quorum = new Quorum(location, node, clock, timeoutMs);
  }

  get hasEnded(): boolean {
    return this.#failure !== undefined;
  }

  /** After this resolves, a read sees every append that any node acknowledged before the call. */
  async confirmLeader(stream: string): Promise<void> {
    if (this.#failure) throw this.#failure;
    await this.#quorum.confirmLeader(stream).catch((error: unknown) => Promise.reject(this.#failure ?? error));
  }

  /** The cluster's nodes according to gossip, including read-only replicas. */
  readMembers(): Promise<MemberInfo[]> {
    return this.#quorum.listMembers(0);
  }

  async readLast(stream: string): Promise<StreamRecord | undefined> {
    return (await this.read(stream, { last: true }))[0];
  }

  /** A missing stream has no records. A page that starts at a truncated revision starts at the first visible one. */
  async read(stream: string, range: Exclude<ReadRange, { after: number }>): Promise<StreamRecord[]> {
    const records: StreamRecord[] = [];
    let bytes = 0;
    for await (const response of this.#readResponses(stream, range)) {
      if (!response.hasEvent()) continue;
      const record = decodeRecord(response);
      records.push(record);
      bytes += record.data.length;
      if (bytes > PAGE_BYTES) break;
    }
    return records;
  }

  /** Whether the stream exists and has nothing after `revision`. */
  async endsAt(stream: string, revision: number): Promise<boolean> {
    let ends = true;
    for await (const response of this.#readResponses(stream, { from: revision + 1, count: 1 })) {
      if (response.hasEvent() || response.hasStreamNotFound()) ends = false;
    }
    return ends;
  }

  /** Fails after `timeoutMs` without a response, because an idle subscription is indistinguishable from a dead one. */
  async *subscribe(stream: string, after: number, signal: AbortSignal): AsyncGenerator<StreamRecord> {
    for await (const response of this.#readResponses(stream, { after }, signal)) {
      if (response.hasEvent()) yield decodeRecord(response);
    }
  }

  /** Call this before reading the head that an append depends on, so that both reach the same server process. */
  openWriter(): ClientDuplexStream<BatchAppendReq, BatchAppendResp> {
    if (this.#failure) throw this.#failure;
    if (this.#writer) return this.#writer;
    this.#writer = this.#client
      .batchAppend(this.#location.createHeaders())
      .on("data", (reply: BatchAppendResp) => {
        // The server's notice that it is closing the call has no id.
        this.#replies.get(reply.getCorrelationId()?.getString() ?? "")?.resolve(reply);
      })
      .on("error", (error) => this.end(error))
      .on("end", () => this.end(new Error("the server ended the call")));
    this.#calls.add(this.#writer);
    return this.#writer;
  }

  /** False if the stream does not end at `lastRevision`. Also true if the same record ids already follow it. */
  async append(stream: string, lastRevision: number | "any", records: readonly NewRecord[]): Promise<boolean> {
    const [writer, id, reply] = [this.openWriter(), randomUUID(), Promise.withResolvers<BatchAppendResp>()];
    writer.write(createAppendRequest(stream, lastRevision, records).setCorrelationId(new shared.UUID().setString(id)));
    this.#replies.set(id, reply);
    const cancelTimer = this.#clock.setTimer(this.#timeoutMs, () => this.#onTimeout());
    try {
      return checkAppendReply(stream, await reply.promise);
    } finally {
      cancelTimer();
      this.#replies.delete(id);
    }
  }

  /** Rejects every pending call with `reason`. */
  end(reason: Error): void {
    if (this.#failure) return;
    this.#failure = reason;
    this.lastWrites.clear();
    for (const reply of this.#replies.values()) reply.reject(reason);
    for (const call of this.#calls) call.cancel();
    this.#client.close();
    this.#quorum.close();
  }

  #onTimeout(): void {
    this.end(new Error(`no response within ${this.#timeoutMs} ms`));
  }

  /**
   * The timeout applies only while waiting for the server. While the consumer is busy, flow control pauses the server.
   */
  async *#readResponses(stream: string, range: ReadRange, signal?: AbortSignal): AsyncGenerator<ReadResp> {
    if (this.#failure) throw this.#failure;
    signal?.throwIfAborted();
    // Cancelling emits an error, possibly after the loop below has exited and no longer listens.
    const call = this.#client
      .read(createReadRequest(stream, range), this.#location.createHeaders())
      .on("error", () => {});
    const cancel = (): void => call.cancel();
    const onTimeout = "after" in range ? cancel : (): void => this.#onTimeout();
    let cancelTimer = this.#clock.setTimer(this.#timeoutMs, onTimeout);
    this.#calls.add(call);
    signal?.addEventListener("abort", cancel);
    try {
      for await (const response of call as AsyncIterable<ReadResp>) {
        cancelTimer();
        yield response;
        cancelTimer = this.#clock.setTimer(this.#timeoutMs, onTimeout);
      }
    } catch (error) {
      throw this.#failure ?? toStreamError(stream, error as Error);
    } finally {
      cancelTimer();
      signal?.removeEventListener("abort", cancel);
      this.#calls.delete(call);
      cancel();
    }
  }
}
