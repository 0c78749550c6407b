// The limits that follow from the broker's `max_payload`. At its default of 1 MiB, those of `limits.ts` apply first.
import { Rejection } from "./errors.ts";
import { validateJson } from "./json.ts";
import { MAX_CONTENT_DEPTH, MAX_PAGE_BYTES } from "./limits.ts";

export const DEFAULT_MAX_PAYLOAD_BYTES = 1024 * 1024;

/** What a grant, a list entry or an event adds to the content of a request: ids, times, and up to 8 KiB of progress. */
function getEnvelopeBytes(maxPayloadBytes: number): number {
  return Math.min(16 * 1024, Math.floor(maxPayloadBytes / 4));
}

export function getMaxPageBytes(maxPayloadBytes: number): number {
  return Math.min(MAX_PAGE_BYTES, Math.floor(maxPayloadBytes * 0.75));
}

/** Above the request limit, so that an accepted input can be granted, and below `max_payload` by the rest of a reply. */
export function getMaxGrantBytes(maxPayloadBytes: number): number {
  return maxPayloadBytes - Math.ceil(getEnvelopeBytes(maxPayloadBytes) / 2);
}

export function getMaxRequestBytes(maxPayloadBytes: number): number {
  return maxPayloadBytes - getEnvelopeBytes(maxPayloadBytes);
}

/** Rejects a request whose content could be sent to the controller, but not back from it. */
export function checkRequestSize(requestBytes: number, maxPayloadBytes: number): Rejection | undefined {
  const limitBytes = getMaxRequestBytes(maxPayloadBytes);
  if (requestBytes <= limitBytes) return undefined;
  return new Rejection(
    "too_large",
    `the request is ${requestBytes} bytes, and the broker's max_payload (${maxPayloadBytes}) allows ${limitBytes}`,
  );
}

/** The same check in the controller, for one request of a message, since other clients may not have made it. */
export function checkReceivedSize(
  request: unknown,
  messageBytes: number,
  maxPayloadBytes: number,
): Rejection | undefined {
  if (maxPayloadBytes >= DEFAULT_MAX_PAYLOAD_BYTES || messageBytes <= getMaxRequestBytes(maxPayloadBytes))
    return undefined;
  // Serializing would overflow the stack. The operation's own checks reject such a request.
  if (validateJson(request, [], 2 * MAX_CONTENT_DEPTH) !== undefined) return undefined;
  return checkRequestSize(Buffer.byteLength(JSON.stringify(request)), maxPayloadBytes);
}
