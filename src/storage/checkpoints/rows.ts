// The stored form of a projection row: a string and its checksum.
import { crc32 } from "node:zlib";
import type { DatabaseSync } from "node:sqlite";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { prepareSelect } from "../../platform/sqlite.ts";
import type { Select } from "../../platform/sqlite.ts";

/** The checksum, a space and the row. Reading one column from SQLite takes little more than half the time of two. */
export type StoredRow = string;
export const STORED_ROW = "concat(crc, ' ', row)";

/** A row in the form in which two stores are compared. */
export interface StoreEntry {
  readonly table: string;
  readonly key: string;
  readonly row: unknown;
}

/** The checksum seed for a row whose content does not include its key. */
export function getRowLabel(table: string, key: string): string {
  return `${table} ${key}`;
}

/** `label` is a key, or a position. The checksum is signed, because SQLite then stores it in four bytes. */
export function withCrc(row: string, label: string | number = 0): [row: string, crc: number] {
  return [row, crc32(row, typeof label === "number" ? label % 2 ** 32 : crc32(label)) | 0];
}

/**
 * SQLite checks page structure but not content, so a changed byte would be served as a tenant's state. The checksum
 * covers `label`, so a corrupt index cannot substitute one row for another.
 */
export function verifyRowChecksum(stored: StoredRow, label?: string | number): string {
  const space = stored.indexOf(" ");
  const [row, crc] = withCrc(stored.slice(space + 1), label);
  if (crc !== Number.parseInt(stored.slice(0, space))) throw new CorruptRowError("a stored projection row is corrupt");
  return row;
}

export function prepareRowSelect(database: DatabaseSync, from: string): Select<[StoredRow]> {
  return prepareSelect(database, `SELECT ${STORED_ROW} FROM ${from}`);
}

const ROWS_PER_BATCH = 256;
const CHARS_PER_BATCH = 512 * 1024;

/**
 * Runs `select` for one small batch at a time, so that no query stays open in between. Its last parameter is the first
 * key to include, and it is ordered by that key.
 */
export function* scanRows<Row extends [key: string | number, stored: StoredRow, ...unknown[]]>(
  select: Select<Row>,
  from: string | number,
  ...parameters: string[]
): Generator<Row[]> {
  for (;;) {
    const batch: Row[] = [];
    let chars = 0;
    for (const row of select.iterate(...parameters, from)) {
      chars += row[1].length;
      if (batch.push(row) >= ROWS_PER_BATCH || chars >= CHARS_PER_BATCH) break;
    }
    if (batch.length === 0) return;
    const [lastKey] = batch.at(-1)!;
    from = typeof lastKey === "number" ? lastKey + 1 : `${lastKey}\u0001`;
    yield batch;
  }
}

/** Yields `rows`, and throws at the end if their count is not `expectedCount`. */
export function* checkRowCount<Row>(rows: Iterable<Row>, table: string, expectedCount: number): Generator<Row> {
  let rowCount = 0;
  for (const row of rows) {
    rowCount += 1;
    yield row;
  }
  if (rowCount !== expectedCount)
    throw new CorruptRowError(`the store has ${rowCount} rows of ${table}, and its checkpoint had ${expectedCount}`);
}
