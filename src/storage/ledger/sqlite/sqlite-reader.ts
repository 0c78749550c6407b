// The synchronous queries of a ledger file.
import type { DatabaseSync } from "node:sqlite";
import { prepareSelect } from "../../../platform/sqlite.ts";
import { EMPTY_HEAD } from "../ledger.ts";
import type { Head } from "../ledger.ts";
import { decodeRows, measureRow } from "../commit-row.ts";
import type { StoredRow } from "../commit-row.ts";
import type { CommitBatch } from "../row-scans.ts";

/** A batch ends once it has this many characters of facts and payloads. */
const MAX_BATCH_CHARS = 256 * 1024;

/** The last commit of the stream `?1`. SQLite merges the indexes of the view's tables only if `last` is selected. */
export const SELECT_HEAD = "SELECT last, hash FROM live_commits WHERE stream = ?1 ORDER BY last DESC LIMIT 1";

function parseHead(row: [position: number, hash: string] | undefined): Head {
  return row ? { position: row[0], hash: row[1] } : EMPTY_HEAD;
}

function prepareStatements(database: DatabaseSync) {
  return {
    head: prepareSelect<[number, string]>(database, SELECT_HEAD),
    start: prepareSelect<[number, string]>(database, "SELECT position, hash FROM starts WHERE stream = ?"),
    hash: prepareSelect<[string]>(database, "SELECT hash FROM live_commits WHERE stream = ? AND last = ?"),
    // Seeks to the next stream through the index. DISTINCT would scan every commit.
    nextStream: prepareSelect<[string]>(
      database,
      "SELECT stream FROM live_commits WHERE stream > ? ORDER BY stream LIMIT 1",
    ),
    // In a corrupt record, `facts` can have any type.
    rows: prepareSelect<StoredRow>(
      database,
      `SELECT first, last, hash, CAST(events AS BLOB), CAST(facts AS BLOB) FROM live_commits
       WHERE stream = ? AND last > ? ORDER BY last`,
    ),
  };
}

export class SqliteReader {
  readonly #statements: ReturnType<typeof prepareStatements>;

  constructor(database: DatabaseSync) {
    this.#statements = prepareStatements(database);
  }

  readHead(stream: string): Head {
    return parseHead(this.#statements.head.get(stream) ?? this.#statements.start.get(stream));
  }

  readStart(stream: string): Head {
    return parseHead(this.#statements.start.get(stream));
  }

  /** Undefined unless a commit ends at `position`. */
  readHashAt(stream: string, position: number): string | undefined {
    return this.#statements.hash.get(stream, position)?.[0];
  }

  findNextStream(after: string): string | undefined {
    return this.#statements.nextStream.get(after)?.[0];
  }

  readBatch(stream: string, after: number, maxRows: number): CommitBatch {
    const rows: StoredRow[] = [];
    const previousHashes: string[] = [];
    let [start, chars] = [undefined as Head | undefined, 0];
    try {
      // The open query holds a read transaction, so the other queries in this loop see the same state.
      for (const row of this.#statements.rows.iterate(stream, after)) {
        start ??= this.readStart(stream);
        if (after < start.position) break;
        previousHashes.push(rows.at(-1)?.[2] ?? this.readHashAt(stream, row[0] - 1) ?? start.hash);
        chars += measureRow(row);
        if (rows.push(row) >= maxRows || chars >= MAX_BATCH_CHARS) break;
      }
    } catch (error) {
      // A reader gets all that precedes a corrupt page.
      if (rows.length === 0) throw error;
    }
    return { start: start ?? this.readStart(stream), commits: decodeRows(rows, after, previousHashes), chars };
  }
}
