// A duplicate can be decided after its sender has received a reply and sent later requests. It could still take effect
// if its operation is `deduplicated`, or if the original was rejected. A request that changed state is recognized by the
// digest in its events, and any other by this cache.
import { hash } from "node:crypto";
import type { PoolState } from "../../../../projections/pool-state.ts";
import { TransientRejection } from "../../../domain/history.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { validateJson } from "../../../protocol/json.ts";
import { MAX_CONTENT_DEPTH } from "../../../protocol/limits.ts";
import { operations } from "../../../protocol/operations.ts";
import type { PendingCommit } from "../commit/pending-commit.ts";
import type { Command } from "./request-batch.ts";
import type { Quota } from "../resources/quota.ts";
import { SenderCache } from "./sender-cache.ts";

/** 132 bits. */
const DIGEST_CHARS = 22;

interface Entry {
  readonly digest: string;
  /** Undefined if the operation's `onDuplicate` handler provides the result. */
  readonly result: Rejection | string | undefined;
}

function computeDigest(data: string): string {
  return hash("sha256", data, "base64url").slice(0, DIGEST_CHARS);
}

/**
 * Returns `<call digest>.<content digest>`. Clients that number their correlation ids from 1 differ by their inbox,
 * which is never stored and so also salts the content digest.
 */
function digestRequest({ request, requestBatch }: Command): string {
  // A request that is nested too deeply to serialize is rejected regardless of its content.
  const isSerializable = validateJson(request, [], 2 * MAX_CONTENT_DEPTH) === undefined;
  const call = `${requestBatch.subject} ${requestBatch.inbox} ${request.correlationId}`;
  return `${computeDigest(call)}.${computeDigest(`${call} ${isSerializable ? JSON.stringify(request) : request.op}`)}`;
}

export class IdempotencyCache {
  readonly #state: PoolState;
  /** By inbox and correlation id. */
  readonly #entries: SenderCache<Entry>;

  constructor(state: PoolState, quota: Quota) {
    this.#state = state;
    this.#entries = new SenderCache(quota);
  }

  /** Returns the cached result of a duplicate, or else the result of `decide`. */
  decideOnce(pendingCommit: PendingCommit, command: Command, decide: (isDuplicate: boolean) => unknown): unknown {
    const { request, requestBatch } = command;
    // Senders without a reply subject do not retry.
    if (requestBatch.inbox === "") return decide(false);
    const cached = this.#entries.get(requestBatch, requestBatch.inbox + request.correlationId);
    const isDeduplicated = operations[request.op].idempotency === "deduplicated";
    const requestDigest = isDeduplicated || cached !== undefined ? digestRequest(command) : undefined;
    if (
      cached === undefined
        ? isDeduplicated && this.#state.appliedRequests.isApplied(requestDigest!, pendingCommit.now)
        : cached.digest === requestDigest
    ) {
      return cached?.result ?? decide(true);
    }
    if (isDeduplicated) pendingCommit.requestDigest = requestDigest;
    const result = decide(false);
    if (result instanceof TransientRejection) return result;
    if (isDeduplicated || result instanceof Rejection)
      this.#add(command, requestDigest ?? digestRequest(command), result, pendingCommit.now);
    return result;
  }

  evictExpired(now: number): void {
    this.#entries.evictExpired(now);
  }

  #add({ request, requestBatch }: Command, digest: string, handlerResult: unknown, now: number): void {
    const result = handlerResult instanceof Rejection || typeof handlerResult === "string" ? handlerResult : undefined;
    const resultChars = result instanceof Rejection ? result.message.length : 0;
    this.#entries.set(requestBatch, requestBatch.inbox + request.correlationId, { digest, result }, resultChars, now);
  }
}
