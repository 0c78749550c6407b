// The tables of a ledger file, and the migration from format 1.
//
// When SQLite rebalances a b-tree it leaves copies of rows in the unused part of live pages, where `secure_delete` does
// not reach. So `commits` is never rebalanced: a row is inserted only after the last one, and is changed only by an
// overwrite of the same size. A removed row stays, zeroed, until a compaction renames the table to `old_commits`, moves
// its live rows to a new `commits` and drops it. The view `live_commits` covers both tables.
import type { DatabaseSync } from "node:sqlite";
import { LEDGER_FORMAT } from "../../../events/catalog.ts";
import { selectValue } from "../../../platform/sqlite.ts";

/** "LHLD" in ASCII, stored in SQLite's `application_id` header field. */
export const APPLICATION_ID = 0x4c484c44;

const COLUMNS = "stream, first, last, hash, events, facts";
/** SQLite uses the indexes of a UNION ALL view only if its columns have the same affinity in each part. */
const FORMAT_1_COLUMNS = "pool AS stream, first, last, hash, events, CAST(NULL AS BLOB) AS facts";
const STARTS = "starts (stream TEXT PRIMARY KEY, position INTEGER NOT NULL, hash TEXT NOT NULL) STRICT";
const SELECT_LIVE = `SELECT rowid AS id, 0 AS is_old, ${COLUMNS} FROM commits WHERE is_live`;

/** Presents a format 1 file as format 2 without changing it. */
export const FORMAT_1_VIEWS = `
  CREATE TEMP VIEW live_commits AS SELECT ${FORMAT_1_COLUMNS} FROM commits;
  CREATE TEMP TABLE ${STARTS};
`;

/**
 * Each statement of a format 1 release names the column `pool`, so such a process can neither read nor append after the
 * migration. An index keeps its name when its table is renamed, so `generation` makes the name unique.
 */
function createCommitsTable(database: DatabaseSync, generation: number): void {
  database.exec(`
    CREATE TABLE commits (
      stream TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL, hash TEXT NOT NULL,
      is_live INTEGER NOT NULL DEFAULT 1, events TEXT NOT NULL, facts BLOB
    ) STRICT;
    CREATE UNIQUE INDEX commits_${generation} ON commits (stream, last) WHERE is_live;
  `);
}

/** `oldColumns` selects `is_live` and `COLUMNS` from the table that is replaced. */
function replaceCommitsTable(database: DatabaseSync, generation: number, oldColumns: string): void {
  database.exec("DROP VIEW IF EXISTS live_commits; ALTER TABLE commits RENAME TO old_commits");
  createCommitsTable(database, generation);
  database.exec(`
    CREATE VIEW old_rows AS SELECT rowid AS id, ${oldColumns} FROM old_commits;
    CREATE VIEW live_commits AS ${SELECT_LIVE} UNION ALL SELECT id, 1, ${COLUMNS} FROM old_rows WHERE is_live;
  `);
}

/** `format` is 0 for an empty file. No row is read or changed, so it takes the same time for any file. */
export function migrateSchema(database: DatabaseSync, format: number): void {
  if (format === LEDGER_FORMAT) return;
  const hasFreePages = selectValue<number>(database, "PRAGMA freelist_count") > 0;
  if (format === 1) {
    replaceCommitsTable(database, 0, `1 AS is_live, ${FORMAT_1_COLUMNS}`);
  } else {
    createCommitsTable(database, 0);
    database.exec(`
      CREATE VIEW live_commits AS ${SELECT_LIVE};
      CREATE TABLE unfinished_imports (pool TEXT PRIMARY KEY) STRICT;
    `);
  }
  database.exec(`
    CREATE TABLE ${STARTS};
    CREATE TABLE compaction (
      generation INTEGER NOT NULL, dead_bytes INTEGER NOT NULL, has_unzeroed_pages INTEGER NOT NULL
    ) STRICT;
    INSERT INTO compaction VALUES (0, 0, ${Number(hasFreePages)});
    PRAGMA application_id = ${APPLICATION_ID};
    PRAGMA user_version = ${LEDGER_FORMAT};
  `);
}

export function isCompacting(database: DatabaseSync): boolean {
  return selectValue<number>(database, "SELECT count(*) FROM sqlite_schema WHERE name = 'old_commits'") > 0;
}

export function beginCompaction(database: DatabaseSync): void {
  database.exec("UPDATE compaction SET generation = generation + 1, dead_bytes = 0, has_unzeroed_pages = 0");
  replaceCommitsTable(database, selectValue(database, "SELECT generation FROM compaction"), `is_live, ${COLUMNS}`);
}

/** Frees, and so zeroes, the last pages of `old_commits`, which must be empty. */
export function endCompaction(database: DatabaseSync): void {
  database.exec(`
    DROP VIEW live_commits;
    DROP VIEW old_rows;
    DROP TABLE old_commits;
    CREATE VIEW live_commits AS ${SELECT_LIVE};
  `);
}
