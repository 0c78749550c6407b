// A commit as a row in SQLite or PostgreSQL. In format 2, `facts` is compressed, and `events` has a line for each event:
// its `StoredPayload`. Payloads are not compressed, so that a search of the file shows whether an erasure is complete.
// In format 1, `facts` is null, and a line is the event's hash, body, salt and payload, separated by tabs. Serialized JSON
// contains neither tabs nor line breaks. A redaction pads `events` with spaces.
import { copyString } from "../../platform/copy-string.ts";
import { toEventRecords } from "./event-records.ts";
import { SHARED_CHARS_PER_EVENT } from "./facts.ts";
import { decompressFacts, readContentSize } from "./facts-compression.ts";
import { BrokenChainError } from "./ledger.ts";
import type { Commit, Head, StoredPayload } from "./ledger.ts";
import { hasContent } from "./payloads.ts";

export type StoredRow = [first: number, last: number, hash: string, events: Uint8Array, facts: Uint8Array | null];

/** Node.js allocates a string of 128 KiB or more from the operating system, at several times the cost per byte. */
const CHARS_PER_WRITE = 16 * 1024;

const LINE_FEED = 0x0a;

let buffer = Buffer.alloc(0);

function writeToBuffer(encoded: string, offset: number): number {
  const requiredBytes = offset + 3 * encoded.length;
  if (buffer.length < requiredBytes) buffer = Buffer.concat([buffer.subarray(0, offset)], offset + requiredBytes);
  return offset + buffer.write(encoded, offset);
}

function listFormat1Lines(commit: Commit): string[] {
  return toEventRecords(commit).map(
    ({ hash, body, salt = "", payload = "" }) => `${hash}\t${body}\t${salt}\t${payload}`,
  );
}

/** A digest is in base64url, so that it fits into the space of nearly any payload. */
function encodePayload(stored: StoredPayload): string {
  return stored === "" || hasContent(stored) ? stored : Buffer.from(stored, "hex").toString("base64url");
}

function decodePayload(line: string): StoredPayload {
  return line === "" || hasContent(line) ? line : Buffer.from(line, "base64url").toString("hex");
}

/** Each line is a string of its own. A slice would keep the whole row in memory for as long as one of its payloads is. */
function decodeLines(events: Uint8Array): string[] {
  const bytes = Buffer.from(events.buffer, events.byteOffset, events.length);
  const lines: string[] = [];
  let start = 0;
  for (let end; (end = bytes[start] === LINE_FEED ? start : bytes.indexOf(LINE_FEED, start)) >= 0; start = end + 1)
    lines.push(end === start ? "" : bytes.toString(undefined, start, end));
  const rest = bytes.toString(undefined, start);
  if (rest.trim() !== "") lines.push(rest);
  return lines;
}

/** The column `events` as UTF-8, in a buffer that the next call overwrites. */
export function encodeEvents(commit: Commit): Uint8Array {
  let length = 0;
  let encoded = "";
  for (const line of commit.format === 1 ? listFormat1Lines(commit) : commit.payloads.map(encodePayload)) {
    // Appending to a long line would copy it.
    if (line.length >= CHARS_PER_WRITE) [length, encoded] = [writeToBuffer(line, writeToBuffer(encoded, length)), "\n"];
    else encoded += `${line}\n`;
    if (encoded.length >= CHARS_PER_WRITE) [length, encoded] = [writeToBuffer(encoded, length), ""];
  }
  length = writeToBuffer(encoded, length);
  return buffer.subarray(0, length);
}

/** Like `measureCommit`, before the row is decoded. */
export function measureRow([first, last, , events, frame]: StoredRow): number {
  return events.length + (frame === null ? 0 : readContentSize(frame) + (last - first + 1) * SHARED_CHARS_PER_EVENT);
}

/** `facts` is undefined in format 1. */
function decodeRow(
  [first, position, hash, events]: StoredRow,
  previousHash: string,
  facts: string | undefined,
): Commit {
  const previous: Head = { position: first - 1, hash: previousHash };
  const lines = decodeLines(events);
  if (facts !== undefined) return { format: 2, previous, position, hash, facts, payloads: lines.map(decodePayload) };
  const fields = lines.map((line) => line.split("\t"));
  const bodies = fields.map(([eventHash, body]) => `${eventHash}\t${body}`).join("\n");
  const payloads = fields.map(([, , salt = "", payload = ""]) => copyString(salt + payload));
  return { format: 1, previous, position, hash, facts: bodies, payloads };
}

/**
 * Decodes the consecutive rows that follow position `after`. It ends before a gap or a frame that cannot be decompressed,
 * and throws only if that is first, so that a reader gets all that precedes it. Other corrupt fields are returned
 * unchanged, so that chain verification reports their position.
 */
export function decodeRows(rows: readonly StoredRow[], after: number, previousHashes: readonly string[]): Commit[] {
  const frames = rows.map((row) => row[4]).filter((frame) => frame !== null);
  // Undefined if any frame is corrupt, and in Node.js releases that stop after the first frame.
  const allFacts = frames.length > 1 ? decompressFacts(frames)?.reverse() : undefined;
  const commits: Commit[] = [];
  for (const [index, row] of rows.entries()) {
    const [first, , , , frame] = row;
    const isConsecutive = first - 1 <= (commits.at(-1)?.position ?? after);
    const facts = frame === null ? undefined : (allFacts ?? decompressFacts([frame]))?.pop();
    if (isConsecutive && (frame === null || facts !== undefined))
      commits.push(decodeRow(row, previousHashes[index]!, facts));
    else if (index > 0) break;
    else if (isConsecutive) throw new BrokenChainError(first, "its commit cannot be decompressed");
    else throw new BrokenChainError(after + 1, "the event is missing");
  }
  return commits;
}
