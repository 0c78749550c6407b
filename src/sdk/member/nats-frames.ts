// Recognizes writes in the NATS client protocol that have no response, so that a lease need not wait for one.

const MAX_CONTROL_LINE_BYTES = 4_096;
const CRLF_BYTES = 2;
/** A publish without a reply subject, whose last argument is the size of its payload, or a command without a payload. */
const ONE_WAY_COMMAND = /^(?:(?:PUB \S+|HPUB \S+ \d+) (\d+)|UNSUB \S+|PONG)$/;
const FIRST_BYTES = new Set(Buffer.from("PHU"));

/** Whether `chunk` consists only of complete NATS commands that the server does not respond to. */
export function isOneWayNatsWrite(chunk: unknown): boolean {
  if (!(chunk instanceof Uint8Array) || !FIRST_BYTES.has(chunk[0]!)) return false;
  const bytes = Buffer.from(chunk.buffer, chunk.byteOffset, chunk.length);
  let offset = 0;
  while (offset < bytes.length) {
    const lineLength = bytes.subarray(offset, offset + MAX_CONTROL_LINE_BYTES).indexOf("\r\n");
    const match = lineLength > 0 && ONE_WAY_COMMAND.exec(bytes.toString("latin1", offset, offset + lineLength));
    if (!match) return false;
    offset += lineLength + CRLF_BYTES + (match[1] === undefined ? 0 : Number(match[1]) + CRLF_BYTES);
  }
  return offset === bytes.length;
}
