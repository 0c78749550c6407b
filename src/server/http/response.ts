// Serializes and writes results within the caller's memory budget and CPU share.
import { once } from "node:events";
import type { FastifyReply } from "fastify";
import type { Reservation } from "./admission.ts";

export const JSON_TYPE = "application/json; charset=utf-8";

/** Reserved by each call before it starts: for its bookkeeping, its gateway client and a small result. */
export const CALL_BYTES = 4 * 1024;
/**
 * The time that `RpcClient` takes to parse a reply cannot be measured here. It is about twice the serialization time.
 */
const SERIALIZATION_WEIGHT = 3;

export interface Serialized {
  readonly text: string;
  /** The part of the reservation that `text` holds. */
  readonly reservedBytes: number;
}

/**
 * Call it as soon as a result arrives, and keep no reference to the result: parsed JSON can take 30 times the memory of
 * its text. Throws `overloaded`, and so drops the result, if the caller's unread responses have used up its budget.
 */
export function serializeResult(reservation: Reservation, serialize: () => string): Serialized {
  const text = reservation.scheduler.measureTask(serialize, SERIALIZATION_WEIGHT);
  if (text.length <= CALL_BYTES / 4) return { text, reservedBytes: 0 };
  const reservedBytes = Buffer.byteLength(text);
  reservation.reserveBytes(reservedBytes);
  return { text, reservedBytes };
}

/** Takes the response over from Fastify, and sends its headers. */
export function startStream(reply: FastifyReply, headers: Record<string, string>): void {
  void reply.headers(headers).hijack();
  reply.raw.writeHead(200, reply.getHeaders() as Record<string, string>);
}

/** Applies back-pressure: resolves once the client can accept more data. */
export async function writeChunk(reply: FastifyReply, chunk: Serialized, signal: AbortSignal): Promise<void> {
  if (!reply.raw.write(chunk.text)) await once(reply.raw, "drain", { signal });
  reply.request.reservation.releaseBytes(chunk.reservedBytes);
}
