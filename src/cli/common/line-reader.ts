// The lines of a file for `submit --file`, in bounded memory whatever the file contains.
import { isUtf8 } from "node:buffer";
import { createReadStream } from "node:fs";
import { TextDecoder } from "node:util";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { ErrorCode } from "../../protocol/errors.ts";

const MIB = 1024 * 1024;
/** Enough for the largest input with each character written as a `\u` escape. */
const MAX_LINE_BYTES = 4 * MIB;
/** The rows stay in memory until the whole file is checked. */
const MAX_FILE_BYTES = 256 * MIB;
const MAX_LINE_COUNT = 1_000_000;

export interface Line {
  /** From 1. */
  readonly lineNumber: number;
  readonly text: string;
}

/** Detects a file's encoding from its byte order mark. Windows PowerShell's `>` writes UTF-16LE with one. */
export function detectEncoding(start: Uint8Array): "utf-8" | "utf-16le" {
  return start[0] === 0xff && start[1] === 0xfe ? "utf-16le" : "utf-8";
}

function createFileError(code: ErrorCode, cause: string, fix?: string): LeaseholdError {
  return new LeaseholdError(code, `${cause}, so nothing was submitted${fix === undefined ? "" : `; ${fix}`}`);
}

function transcodeUtf16(decoder: TextDecoder, chunk?: Buffer): Buffer {
  try {
    return Buffer.from(decoder.decode(chunk, { stream: chunk !== undefined }));
  } catch {
    throw createFileError("invalid_request", "the file is UTF-16 that is truncated or corrupt");
  }
}

/** Yields the file's UTF-8 bytes as latin1 strings, so that invalid UTF-8 can be reported with its line number. */
async function* readUtf8Bytes(chunks: AsyncIterable<Buffer>): AsyncGenerator<string> {
  const utf16 = new TextDecoder("utf-16le", { fatal: true });
  let encoding: string | undefined;
  for await (const chunk of chunks) {
    encoding ??= detectEncoding(chunk);
    yield (encoding === "utf-8" ? chunk : transcodeUtf16(utf16, chunk)).toString("latin1");
  }
  // Rejects a file that ends within a character.
  transcodeUtf16(utf16);
}

/** A file has one encoding, so one invalid line rejects it. Zero bytes indicate UTF-16 without a byte order mark. */
function decodeLine(latin1: string, lineNumber: number): string {
  const bytes = Buffer.from(latin1, "latin1");
  if (isUtf8(bytes) && !bytes.includes(0)) return bytes.toString().trim();
  throw createFileError("invalid_request", `line ${lineNumber}: is not UTF-8`, "save the file as UTF-8");
}

/** Omits blank lines. `-` is standard input. `node:readline` is not used, because it buffers a line of any length. */
export async function* readLines(file: string): AsyncGenerator<Line> {
  let [lineNumber, byteCount, pending, endedWithCr] = [1, 0, "", false];
  for await (const chunk of readUtf8Bytes(file === "-" ? process.stdin : createReadStream(file))) {
    if (chunk === "") continue;
    // A CRLF can span two chunks.
    const parts = chunk.slice(endedWithCr && chunk.startsWith("\n") ? 1 : 0).split(/\r\n?|\n/);
    endedWithCr = chunk.endsWith("\r");
    byteCount += chunk.length;
    for (const [index, part] of parts.entries()) {
      const isComplete = index < parts.length - 1;
      pending += part;
      if (pending.length > MAX_LINE_BYTES) {
        const cause = `line ${lineNumber}: is longer than the limit of ${MAX_LINE_BYTES / MIB} MiB`;
        throw createFileError("too_large", cause, "write one complete object on each line");
      }
      if (byteCount > MAX_FILE_BYTES || (lineNumber > MAX_LINE_COUNT && (isComplete || pending !== ""))) {
        const limit = byteCount > MAX_FILE_BYTES ? `${MAX_FILE_BYTES / MIB} MiB` : `${MAX_LINE_COUNT} lines`;
        throw createFileError(
          "too_large",
          `line ${lineNumber}: exceeds the limit of ${limit} for a file`,
          "split the file",
        );
      }
      if (!isComplete) break;
      const text = decodeLine(pending, lineNumber);
      if (text !== "") yield { lineNumber, text };
      [lineNumber, pending] = [lineNumber + 1, ""];
    }
  }
  const text = decodeLine(pending, lineNumber);
  if (text !== "") yield { lineNumber, text };
}
