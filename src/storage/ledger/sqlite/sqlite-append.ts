// The transaction that writes commits, on the main thread or the writer thread.
import type { DatabaseSync } from "node:sqlite";
import { hasResultCode } from "../../../platform/sqlite.ts";
import { runCalls } from "./run-calls.ts";
import { SELECT_HEAD } from "./sqlite-reader.ts";
import { compressFacts } from "../facts-compression.ts";

export interface CommitRow {
  readonly pool: string;
  readonly first: number;
  readonly last: number;
  readonly hash: string;
  readonly events: Uint8Array;
  /** Null in format 1. It is compressed on the thread that writes it. */
  readonly facts: string | null;
  /** The expected hash of the pool's head. */
  readonly expected: string;
  /** It is written only if the row before it is. */
  readonly isContinuation?: boolean;
}

export interface AppendResult {
  /** One entry per row. False if the pool's head hash is not `expected`, which does not affect the other rows. */
  readonly areWritten: readonly boolean[];
  readonly durationMs: number;
}

/** If it throws, no row is written. */
export type AppendRows = (rows: readonly CommitRow[]) => AppendResult;

/** The size of the rows' `events`. */
export function countRowBytes(rows: readonly CommitRow[]): number {
  return rows.reduce((sum, { events }) => sum + events.length, 0);
}

export function prepareAppend(database: DatabaseSync): AppendRows {
  // One statement is atomic, so no append can occur between the check and the write. A failed check makes `hash` null,
  // which violates NOT NULL. `INSERT … SELECT … WHERE` would first copy the row to a temporary table.
  const insert = database.prepare(
    `INSERT INTO commits (stream, first, last, events, facts, hash) VALUES (?1, ?2, ?3, CAST(?4 AS TEXT), ?5, (
       SELECT ?6 WHERE ?7 = coalesce(
         (SELECT hash FROM (${SELECT_HEAD})),
         (SELECT hash FROM starts WHERE stream = ?1),
         ''
       )
     ))`,
  );
  function insertRow({ pool, first, last, hash, events, facts, expected }: CommitRow): boolean {
    try {
      insert.run(pool, first, last, events, facts && compressFacts(facts), hash, expected);
      return true;
    } catch (error) {
      if (hasResultCode(error, "CONSTRAINT_NOTNULL")) return false;
      throw error;
    }
  }
  return (rows) => {
    const startedAt = performance.now();
    let isLastWritten = true;
    const areWritten = runCalls(database, "IMMEDIATE", rows, (row) => {
      isLastWritten = (isLastWritten || !row.isContinuation) && insertRow(row);
      return isLastWritten;
    });
    return { areWritten, durationMs: performance.now() - startedAt };
  };
}
