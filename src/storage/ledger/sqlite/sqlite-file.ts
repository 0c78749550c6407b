// Opens or creates the ledger file. A file that is not a Leasehold ledger is rejected before any write.
import { closeSync, existsSync, mkdirSync, openSync } from "node:fs";
import { dirname, resolve } from "node:path";
import type { DatabaseSync } from "node:sqlite";
import { LEDGER_FORMAT } from "../../../events/catalog.ts";
import { LedgerError } from "../ledger.ts";
import {
  hasResultCode,
  LONG_BUSY_TIMEOUT_MS,
  openDatabase,
  prepareSelect,
  runInTransaction,
} from "../../../platform/sqlite.ts";
import { checkLocalDisk } from "./local-disk.ts";
import { APPLICATION_ID, FORMAT_1_VIEWS, migrateSchema } from "./sqlite-schema.ts";

export const IN_MEMORY = ":memory:";

/** Timeout for another controller's write lock. It is short because the wait blocks the event loop. */
export const BUSY_TIMEOUT_MS = 1_000;

export function toLedgerError(path: string, cause: unknown): LedgerError {
  if (cause instanceof LedgerError) return cause;
  const { message } = cause as Error;
  if (hasResultCode(cause, "NOTADB")) return createForeignFileError(path);
  if (hasResultCode(cause, "CORRUPT")) {
    return new LedgerError("ledger_damaged", `${path} is corrupt (${message}); restore it from a backup`, { cause });
  }
  return new LedgerError("ledger_unavailable", `the ledger ${path} cannot be used: ${message}`, { cause });
}

function createForeignFileError(path: string): LedgerError {
  return new LedgerError("ledger_unsupported", `${path} is not a Leasehold ledger; it was not modified`);
}

export function openLedgerFile(path: string, isReadOnly: boolean, isBackup = false): DatabaseSync {
  let database: DatabaseSync | undefined;
  try {
    if (path !== IN_MEMORY && !isReadOnly && !isBackup) checkLocalDisk(path);
    if (path !== IN_MEMORY && !existsSync(path)) {
      if (isReadOnly) throw new LedgerError("ledger_not_found", `there is no ledger at ${path}`);
      // The file contains tenant data. SQLite creates the -wal and -shm files with the same mode.
      mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
      closeSync(openSync(path, "a", 0o600));
    }
    // SQLite would read a relative path that begins with `file:` as a URI.
    database = openDatabase(path === IN_MEMORY ? path : resolve(path), {
      timeout: BUSY_TIMEOUT_MS,
      readOnly: isReadOnly,
    });
    const format = readFormat(database, path);
    const isNew = format === 0;
    if (isReadOnly && isNew) throw new LedgerError("ledger_not_found", `${path} contains no ledger yet`);
    if (isReadOnly && format === 1) database.exec(FORMAT_1_VIEWS);
    if (isReadOnly) return database;
    // An append writes at least two pages to the log. With 8 KiB, small commits are a tenth slower, and large ones faster.
    if (isNew) database.exec("PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL");
    if (!isBackup) database.exec("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 2048");
    database.exec("PRAGMA synchronous = FULL");
    // On macOS a plain fsync does not flush the drive's cache.
    database.exec("PRAGMA fullfsync = ON");
    // Freed pages are zeroed, and no temporary file holds a copy of a row.
    database.exec("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY");
    if (format < LEDGER_FORMAT) migrateFile(database, path);
    return database;
  } catch (cause) {
    database?.close();
    throw toLedgerError(path, cause);
  }
}

function migrateFile(database: DatabaseSync, path: string): void {
  database.exec(`PRAGMA busy_timeout = ${LONG_BUSY_TIMEOUT_MS}`);
  // The format is read again, because another controller may have taken the write lock first.
  runInTransaction(database, "IMMEDIATE", () => migrateSchema(database, readFormat(database, path)));
  database.exec(`PRAGMA busy_timeout = ${BUSY_TIMEOUT_MS}`);
}

/** Returns 0 for an empty file. Uses one statement, because another controller may be creating the schema concurrently. */
function readFormat(database: DatabaseSync, path: string): number {
  const [id, format, tables] = prepareSelect<[number, number, number]>(
    database,
    `SELECT application_id AS id, user_version AS format, (SELECT count(*) FROM sqlite_schema) AS tables
       FROM pragma_application_id, pragma_user_version`,
  ).get()!;
  if (id === 0 && tables === 0) return 0;
  if (id !== APPLICATION_ID) throw createForeignFileError(path);
  if (format > LEDGER_FORMAT) {
    throw new LedgerError(
      "ledger_unsupported",
      `${path} has format ${format}, and this release reads up to format ${LEDGER_FORMAT}; upgrade Leasehold`,
    );
  }
  return format;
}
