// Keeps a sequence of submits in order across messages, of which any may be lost, delayed or rejected as `overloaded`.
// A sender's messages are decided in their order of arrival, so each needs only the outcome of the one before it.
import { TransientRejection } from "../../../domain/history.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { parseMessageOrder } from "../../../protocol/subjects.ts";
import type { Quota } from "../resources/quota.ts";
import type { Command, RequestBatch } from "./request-batch.ts";
import { SenderCache } from "./sender-cache.ts";

const OUT_OF_ORDER = new TransientRejection("an earlier submit of the sequence has not been accepted; try again");

export interface OrderedMessage {
  readonly id: string;
  /** Once a submit must be retried, the later ones get its rejection too. */
  rejection: Rejection | undefined;
}

export class SubmitOrder {
  /** By inbox. */
  readonly #lastMessages: SenderCache<OrderedMessage>;

  constructor(quota: Quota) {
    this.#lastMessages = new SenderCache(quota);
  }

  /** Returns the rejection of a submit that would overtake an earlier one. */
  checkOrder({ request, requestBatch }: Command, now: number): Rejection | undefined {
    if (request.op !== "submit") return undefined;
    return (requestBatch.orderedMessage ??= this.#addMessage(requestBatch, now))?.rejection;
  }

  recordResult({ request, requestBatch: { orderedMessage } }: Command, result: unknown): void {
    if (orderedMessage === undefined || request.op !== "submit" || !(result instanceof Rejection)) return;
    if (result.code === "unavailable" || result.code === "overloaded") orderedMessage.rejection = result;
  }

  evictExpired(now: number): void {
    this.#lastMessages.evictExpired(now);
  }

  #addMessage(requestBatch: RequestBatch, now: number): OrderedMessage | undefined {
    const { inbox, replyTo } = requestBatch;
    const order = parseMessageOrder(replyTo.slice(inbox.length));
    if (order === undefined) return undefined;
    const { id, previousId } = order;
    const last = this.#lastMessages.get(requestBatch, inbox);
    const message: OrderedMessage = { id, rejection: undefined };
    if (previousId !== "") message.rejection = last?.id === previousId ? last.rejection : OUT_OF_ORDER;
    this.#lastMessages.set(requestBatch, inbox, message, replyTo.length - inbox.length, now);
    return message;
  }
}
