// Decodes a message without parsing its large inputs and outputs. The controller only stores those, and content that
// is already canonical has the bytes that parsing, validating and serializing it would produce.
import { isUtf8 } from "node:buffer";
import { CanonicalScanner, DECLINED } from "./canonical-scanner.ts";
import { SerializedContent } from "./json.ts";
import { MAX_CONTENT_BYTES, MAX_CONTENT_DEPTH } from "./limits.ts";

/** In any request that has one of these fields, it is `content`. */
const CONTENT_FIELDS = ["input", "output"];
/** For smaller content, the additional calls cost what they save. */
export const MIN_SERIALIZED_BYTES = 1_024;

interface ContentRange {
  readonly requestIndex: number;
  readonly field: string;
  readonly keyStart: number;
  readonly start: number;
  readonly end: number;
}

/** Empty unless the whole message is one canonical request or an array of them, and no field is nested too deeply. */
function listContentRanges(bytes: Buffer): ContentRange[] {
  const scanner = new CanonicalScanner(bytes);
  const ranges: ContentRange[] = [];
  let requestIndex = -1;
  function addRange(keyStart: number, start: number, end: number): void {
    if (end - start < MIN_SERIALIZED_BYTES || end - start > MAX_CONTENT_BYTES) return;
    const field = bytes.toString("utf8", keyStart + '"'.length, start - '":'.length);
    if (CONTENT_FIELDS.includes(field)) ranges.push({ requestIndex, field, keyStart, start, end });
  }
  function skipRequest(start: number): number {
    // A message that starts with a small request rarely has large ones, and would be scanned twice.
    if (++requestIndex > 0 && ranges.length === 0) return DECLINED;
    return scanner.skipObject(start, MAX_CONTENT_DEPTH + 1, addRange);
  }
  const end = bytes[0] === "[".charCodeAt(0) ? scanner.skipArray(0, 1, skipRequest) : skipRequest(0);
  return end === DECLINED || end < bytes.length ? [] : ranges;
}

let objectBuffer = Buffer.alloc(0);

/** Encloses `member` in braces before decoding it. Concatenating strings would allocate a second one of that size. */
function decodeAsObject(member: Buffer): string {
  if (objectBuffer.length < member.length + 2) objectBuffer = Buffer.allocUnsafeSlow(2 * member.length);
  objectBuffer.write("{");
  objectBuffer.set(member, 1);
  objectBuffer.write("}", member.length + 1);
  return objectBuffer.toString("utf8", 0, member.length + 2);
}

/** The parsed message, with a `SerializedContent` for each large input or output. Undefined if it would have none. */
export function parseWithoutContent(message: Uint8Array): unknown {
  if (message.length < MIN_SERIALIZED_BYTES || !isUtf8(message)) return undefined;
  const bytes = Buffer.from(message.buffer, message.byteOffset, message.length);
  const ranges = listContentRanges(bytes);
  if (ranges.length === 0) return undefined;
  let [envelope, offset] = ["", 0];
  for (const { start, end } of ranges)
    [envelope, offset] = [`${envelope}${bytes.toString("utf8", offset, start)}0`, end];
  const body: unknown = JSON.parse(envelope + bytes.toString("utf8", offset));
  const requests = (Array.isArray(body) ? body : [body]) as Record<string, unknown>[];
  for (const { requestIndex, field, keyStart, end } of ranges)
    requests[requestIndex]![field] = new SerializedContent(decodeAsObject(bytes.subarray(keyStart, end)));
  return body;
}
