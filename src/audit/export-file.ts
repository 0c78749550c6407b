// Reads an export in a single pass: a file, or `-` for standard input.
import { createReadStream } from "node:fs";
import type { EventRecord } from "../storage/ledger/event-records.ts";
import { BrokenChainError, LedgerError } from "../storage/ledger/ledger.ts";
import type { Head } from "../storage/ledger/ledger.ts";
import { CorruptSnapshotError } from "../storage/snapshots/format.ts";
import { MAX_COMMIT_BYTES } from "../protocol/limits.ts";
import { MAX_ACCESS_CHARS, parseLine } from "./export-lines.ts";
import type { ExportHeader } from "./export-lines.ts";
import { EXPORT_POOL, ExportSnapshots } from "./export-snapshots.ts";
import { formatHead, verifyHistory } from "./history.ts";
import type { History } from "./history.ts";
import { findOrigin } from "./origin.ts";
import type { Origin } from "./origin.ts";

/** An event is at most one commit, and a JSON escape is six characters. */
const MAX_LINE_CHARS = 6 * MAX_COMMIT_BYTES;

function parseHead(text: string): Head {
  return { position: Number.parseInt(text), hash: text.slice(text.indexOf(":") + 1) };
}

export class ExportFile implements Disposable {
  /** The line that was read last, from 1. */
  lineNumber = 0;
  header: ExportHeader = {};
  readonly snapshots = new ExportSnapshots();
  readonly #path: string;
  readonly #records = this.#readRecords();
  #firstResult: IteratorResult<EventRecord> | undefined;

  constructor(path: string) {
    this.#path = path;
  }

  /** Reads up to the pool's first event. Call it before `readHistory`, unless the export is known to be untrimmed. */
  async readOrigin(): Promise<Origin> {
    this.#firstResult = await this.#records.next();
    return { ...(await findOrigin(this.snapshots, EXPORT_POOL)), isExport: true };
  }

  readHistory(): History {
    const next = (): Promise<IteratorResult<EventRecord>> => {
      const first = this.#firstResult;
      this.#firstResult = undefined;
      return first === undefined ? this.#records.next() : Promise.resolve(first);
    };
    const iterator = { next, return: () => this.#records.return(undefined) };
    return verifyHistory({ [Symbol.asyncIterator]: () => iterator }, this.snapshots.start);
  }

  [Symbol.dispose](): void {
    void this.#records.return(undefined);
    this.snapshots[Symbol.dispose]();
  }

  /** Yields the pool's events, and buffers those of the snapshots. */
  async *#readRecords(): AsyncGenerator<EventRecord, undefined> {
    let [position, isFirst] = [0, true];
    let exportHead: Head | undefined;
    for await (const text of this.#readLines()) {
      this.lineNumber += 1;
      // Also removes a byte order mark and a carriage return.
      const line = text.trim();
      if (line === "") continue;
      if (isFirst && line.includes("\0")) {
        throw new LedgerError(
          "ledger_unsupported",
          "the export is not UTF-8 text: it is binary, or UTF-16 as Windows PowerShell's > writes it; " +
            "save it as UTF-8, or export it again with --output",
        );
      }
      const [record, fields] = parseLine(line, position + 1, isFirst);
      if (isFirst) {
        [this.header, isFirst] = [fields, false];
        if (fields.exportHead !== undefined) exportHead = parseHead(fields.exportHead);
        if (fields.exportStart !== undefined) ({ position } = this.snapshots.start = parseHead(fields.exportStart));
      }
      if (fields.snapshotId !== undefined) {
        this.snapshots.add(fields.snapshotId, record);
        continue;
      }
      yield record;
      if (++position === exportHead?.position && record.hash !== exportHead.hash)
        throw new BrokenChainError(
          position,
          `the export has another head: its first line names ${formatHead(exportHead)}`,
        );
    }
    const truncatedId = this.snapshots.findTruncatedId();
    if (truncatedId !== undefined) throw new CorruptSnapshotError(truncatedId, "it ends in the middle of a commit");
    if (exportHead === undefined || position >= exportHead.position) return;
    throw new BrokenChainError(
      position + 1,
      `the export is truncated: it ends at position ${position}, and its first line names ${formatHead(exportHead)}`,
    );
  }

  /** Not `readline`, which buffers a line of any length, and splits at a U+2028 inside a string. */
  async *#readLines(): AsyncGenerator<string> {
    const input = this.#path === "-" ? process.stdin : createReadStream(this.#path);
    let rest = "";
    for await (const chunk of input.setEncoding("utf8") as AsyncIterable<string>) {
      const lines = chunk.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop()!;
      yield* lines;
      if (rest.length > (this.lineNumber === 0 ? MAX_ACCESS_CHARS : 0) + MAX_LINE_CHARS) break;
    }
    if (rest !== "") yield rest;
  }
}
