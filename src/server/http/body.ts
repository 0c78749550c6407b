// Reads and parses request bodies within the caller's memory budget.
import { Transform } from "node:stream";
import type { FastifyInstance, FastifyRequest } from "fastify";
import { LeaseholdError, toError, Rejection } from "../../protocol/errors.ts";
import { decodeMessage } from "../../protocol/requests.ts";

/** Enough for the largest content with every character escaped. */
const MAX_BODY_BYTES = 4 * 1024 * 1024;

/** Heap bytes of parsed JSON: for each object or array, for each further element or property, and for its text. */
const CONTAINER_BYTES = 64;
const ELEMENT_BYTES = 16;
const HEAP_BYTES_PER_BODY_BYTE = 3;
/** 4 MiB of `[[[…` would take over 100 MB. The densest legal content takes 16 MiB, and so does 4 MiB of usual JSON. */
const MAX_STRUCTURE_BYTES = 24 * 1024 * 1024;

const [QUOTE, BACKSLASH, OPEN_BRACE, OPEN_BRACKET, COMMA, COLON] = Buffer.from('"\\{[,:');

/** Estimates the heap bytes of the objects, arrays and elements in `json` without parsing it. */
export function estimateStructureBytes(json: Uint8Array): number {
  let bytes = 0;
  for (let index = 0; index < json.length; index += 1) {
    const byte = json[index];
    if (byte === QUOTE) {
      while (++index < json.length && json[index] !== QUOTE) if (json[index] === BACKSLASH) index += 1;
    } else if (byte === OPEN_BRACE || byte === OPEN_BRACKET) bytes += CONTAINER_BYTES;
    else if (byte === COMMA || byte === COLON) bytes += ELEMENT_BYTES;
  }
  return bytes;
}

/** Leaves each body of `scope` in `request.body` as a `Buffer`. Its hook must follow the one that admits requests. */
export function addBodyReader(scope: FastifyInstance): void {
  // Accept any content type, because `curl -d` declares a form. Cookies are ignored, so this allows no CSRF.
  scope.addContentTypeParser("*", { parseAs: "buffer", bodyLimit: MAX_BODY_BYTES }, (_, bytes, done) =>
    done(null, bytes),
  );
  scope.addHook("preParsing", async ({ method, headers, reservation }, _, payload) => {
    if (method !== "POST") return payload;
    if (headers["transfer-encoding"] === undefined) {
      reservation.reserveInputBytes(Math.min(Number(headers["content-length"] ?? 0), MAX_BODY_BYTES));
      return payload;
    }
    const meter = new Transform({
      transform(chunk: Buffer, _encoding, done) {
        try {
          reservation.reserveInputBytes(chunk.length);
        } catch (error) {
          return done(error as Error);
        }
        done(null, chunk);
      },
    });
    // Piped only once Fastify reads, as it has then attached its error listener.
    return meter.once("resume", () => payload.pipe(meter));
  });
}

/** An empty body is an empty object. */
export function parseBody({ body, reservation }: FastifyRequest): unknown {
  if (!(body instanceof Buffer) || body.length === 0) return {};
  const structureBytes = estimateStructureBytes(body);
  if (structureBytes > MAX_STRUCTURE_BYTES) {
    throw new LeaseholdError("too_large", "the body has too many JSON values; send fewer requests in one array");
  }
  reservation.reserveInputBytes(structureBytes + HEAP_BYTES_PER_BODY_BYTE * body.length);
  const decoded = decodeMessage(body);
  if (decoded instanceof Rejection) throw toError(decoded);
  return decoded.body;
}
