// Where the lines of each execution's log are. A chunk is the payload of one `LogWritten`, and a page lists consecutive
// chunks. Pages are read from the checkpoint, so a log uses no heap apart from its execution's `logPageCount`.
//
// The pages of an unfinished run are live: snapshots have them and their payloads. The outcome seals them, which makes
// them history rows whose payloads are only in the ledger.
import type { EventData } from "../src/events/catalog.ts";
import type { Execution } from "./executions.ts";
import type { History, HistoryTable } from "./history.ts";
import type { Payloads } from "./payloads.ts";
import { ColdTable, joinKey } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** A page takes no further chunk once it has reached either of these. */
export const CHUNKS_PER_PAGE = 64;
const BYTES_PER_PAGE = 64 * 1024;
/**
 * More than one attempt can fill. Earlier pages are sealed before the outcome, because a run can have any number of
 * attempts, and its log would otherwise enlarge every snapshot without limit.
 */
export const MAX_LIVE_PAGES = 192;

export type LogChunk = readonly [position: number, attempt: number];

/** What one lease has logged. */
export interface LogTotals {
  readonly lineCount: number;
  readonly bytes: number;
  readonly isTruncated?: true | undefined;
}

/** The totals are those of the lease with `token`, which wrote the last chunk. */
interface LivePage extends LogTotals {
  readonly token: number;
  readonly chunks: readonly LogChunk[];
  readonly pageBytes: number;
}

export interface LogPage {
  readonly chunks: readonly LogChunk[];
  /** Retention counts the age of a sealed page from this position. */
  readonly sealedPosition?: number;
}

const EMPTY_TOTALS: LogTotals = { lineCount: 0, bytes: 0 };

function getPageKey({ position }: Execution, pageIndex: number): string {
  return joinKey(String(position), String(pageIndex));
}

export class Logs {
  readonly livePages: ColdTable<LivePage>;
  readonly sealedPages: HistoryTable<LogPage>;
  readonly #history: History;
  readonly #payloads: Payloads;

  constructor(checkpoint: Checkpoint, history: History, payloads: Payloads) {
    this.livePages = new ColdTable("logs", checkpoint);
    this.sealedPages = history.createTable("sealed-logs");
    this.#history = history;
    this.#payloads = payloads;
  }

  /** Undefined for a sealed page that was trimmed, or that a partial store lacks. */
  getPage(execution: Execution, pageIndex: number): LogPage | undefined {
    const key = getPageKey(execution, pageIndex);
    return this.livePages.get(key) ?? this.sealedPages.get(key);
  }

  /** Undefined unless the current run has logged. */
  getLastLivePage(execution: Execution): LivePage | undefined {
    const { logPageCount } = execution;
    return logPageCount === undefined ? undefined : this.livePages.get(getPageKey(execution, logPageCount - 1));
  }

  getTotals(execution: Execution, token: number): LogTotals {
    const page = this.getLastLivePage(execution);
    return page?.token === token ? page : EMPTY_TOTALS;
  }

  /** The caller marks `execution` as dirty. */
  applyWrite(execution: Execution, data: EventData<"LogWritten">, payload: string | undefined): void {
    const { token, attempt, firstLine, lineCount, bytes, isTruncated } = data;
    const totalBytes = this.getTotals(execution, token).bytes + bytes;
    let page: Pick<LivePage, "chunks" | "pageBytes"> | undefined = this.getLastLivePage(execution);
    let pageCount = execution.logPageCount ?? 0;
    if (page === undefined || page.chunks.length === CHUNKS_PER_PAGE || page.pageBytes >= BYTES_PER_PAGE) {
      this.#sealPage(execution, pageCount - MAX_LIVE_PAGES);
      page = { chunks: [], pageBytes: 0 };
      execution.logPageCount = ++pageCount;
    }
    const position = this.#payloads.add(this.#history.position, data.tenantId, payload);
    this.livePages.put(getPageKey(execution, pageCount - 1), {
      token,
      chunks: position === undefined ? page.chunks : [...page.chunks, [position, attempt]],
      pageBytes: page.pageBytes + bytes,
      lineCount: firstLine + lineCount,
      bytes: totalBytes,
      isTruncated,
    });
  }

  /** Call at the outcome of a run. */
  seal(execution: Execution): void {
    let pageIndex = (execution.logPageCount ?? 0) - 1;
    while (this.#sealPage(execution, pageIndex)) pageIndex -= 1;
  }

  /** Returns whether the page was live. */
  #sealPage(execution: Execution, pageIndex: number): boolean {
    if (pageIndex < 0) return false;
    const key = getPageKey(execution, pageIndex);
    const chunks = this.livePages.get(key)?.chunks;
    if (chunks === undefined) return false;
    for (const [position] of chunks) this.#payloads.release(position);
    this.livePages.delete(key);
    this.sealedPages.put(key, { chunks, sealedPosition: this.#history.position });
    return true;
  }
}
