// The rows of all tables except the executions and the payloads, by table name and key.
import type { DatabaseSync, SQLInputValue } from "node:sqlite";
import type { ChangeSource } from "../../../projections/tables.ts";
import { prepareSelect } from "../../platform/sqlite.ts";
import type { Select } from "../../platform/sqlite.ts";
import { prepareBulkStatement } from "./bulk-statement.ts";
import { getRowLabel, prepareRowSelect, scanRows, STORED_ROW, verifyRowChecksum, withCrc } from "./rows.ts";
import type { StoredRow, StoreEntry } from "./rows.ts";

/** `position` is null, except in a history row. */
export const ROWS_SCHEMA = `
  CREATE TABLE rows (name TEXT, key TEXT, position INTEGER, row TEXT, crc INTEGER) STRICT;
  CREATE UNIQUE INDEX by_key ON rows (name, key);
  CREATE INDEX by_position ON rows (position) WHERE position IS NOT NULL;
`;

export interface TableChanges {
  readonly name: string;
  readonly isHistory: boolean;
  /** Alternating keys and serialized rows, because pairs are slow to clone. A deleted row is null. */
  readonly entries: (string | null)[];
}

export function serializeTableChanges(
  { name, isHistory = false }: ChangeSource,
  changes: Iterable<[key: string, row: unknown]>,
): TableChanges {
  const entries: (string | null)[] = [];
  for (const [key, row] of changes) entries.push(key, row === undefined ? null : JSON.stringify(row));
  return { name, isHistory, entries };
}

export function prepareTableWrite(database: DatabaseSync): (changes: TableChanges) => void {
  const update = "ON CONFLICT DO UPDATE SET position = excluded.position, row = excluded.row, crc = excluded.crc";
  const put = prepareBulkStatement(database, 5, (rows) => `INSERT INTO rows VALUES ${rows} ${update}`);
  const remove = database.prepare("DELETE FROM rows WHERE name = ? AND key = ?");
  return ({ name, isHistory, entries }) => {
    const values: SQLInputValue[] = [];
    for (let index = 0; index < entries.length; index += 2) {
      const [key, row] = [entries[index]!, entries[index + 1]!];
      if (row === null) remove.run(name, key);
      // A serialized `HistoryRow` begins with `[` and its position.
      else values.push(name, key, isHistory ? parseInt(row.slice(1)) : null, ...withCrc(row, getRowLabel(name, key)));
    }
    put(values);
  };
}

type KeyedRows = Select<[key: string, stored: StoredRow]>;

function parseRow(table: string, key: string, stored: StoredRow): unknown {
  return JSON.parse(verifyRowChecksum(stored, getRowLabel(table, key)));
}

/** The first key after all that begin with `prefix`. SQLite sorts a blob after every string. */
function getPrefixEnd(prefix: string): SQLInputValue {
  if (prefix === "") return Uint8Array.of(0);
  return prefix.slice(0, -1) + String.fromCharCode(prefix.charCodeAt(prefix.length - 1) + 1);
}

export class StoredRows {
  readonly #selectOne: Select<[StoredRow]>;
  readonly #selectFrom: KeyedRows;
  readonly #selectBetween: KeyedRows;
  readonly #selectKeys: Select<[string]>;

  constructor(database: DatabaseSync) {
    const selectKeyed = (condition: string): KeyedRows =>
      prepareSelect(database, `SELECT key, ${STORED_ROW} FROM rows WHERE name = ? AND ${condition} ORDER BY key`);
    this.#selectOne = prepareRowSelect(database, "rows WHERE name = ? AND key = ?");
    this.#selectFrom = selectKeyed("key >= ?");
    this.#selectBetween = selectKeyed("key > ? AND key < ?");
    this.#selectKeys = prepareSelect(
      database,
      "SELECT key FROM rows WHERE name = ? AND key > ? AND key < ? ORDER BY key LIMIT 256",
    );
  }

  get(table: string, key: string): unknown {
    const stored = this.#selectOne.get(table, key)?.[0];
    return stored === undefined ? undefined : parseRow(table, key, stored);
  }

  /** By key. No query stays open between two batches. */
  *listBatches(table: string): Generator<StoreEntry[]> {
    for (const batch of scanRows(this.#selectFrom, "", table))
      yield batch.map(([key, stored]) => ({ table, key, row: parseRow(table, key, stored) }));
  }

  listKeys(table: string, prefix: string, after: string): string[] {
    return this.#selectKeys.all(table, after, getPrefixEnd(prefix)).flat();
  }

  *list(table: string): Generator<unknown> {
    for (const batch of this.listBatches(table)) for (const { row } of batch) yield row;
  }

  /** The query starts at the first `next()`, and ends with the iteration. */
  *listByPrefix(table: string, prefix: string, after: string): Generator<unknown> {
    for (const [key, stored] of this.#selectBetween.iterate(table, prefix + after, getPrefixEnd(prefix)))
      yield parseRow(table, key, stored);
  }
}
