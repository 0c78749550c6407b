// Removes deleted payloads from a store's files. `secure_delete` zeroes a deleted row, but not the copies of it that
// SQLite leaves in a page's unused space when it moves rows between pages. So the live payloads are copied to new pages,
// and the old table's pages are freed, which zeroes them. No other table has content.
import { addAbortListener } from "node:events";
import type { DatabaseSync } from "node:sqlite";
import { pathToFileURL } from "node:url";
import { sleep } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { closeDatabase, openDatabase, prepareSelect, retryWhileLocked } from "../../platform/sqlite.ts";
import { runInTransaction, selectValue, truncateWal } from "../../platform/sqlite.ts";
import { configureForWriting } from "./changes.ts";
import { getInode } from "./directory.ts";
import type { CheckpointStore } from "./store.ts";

const STEP_ROWS = 2_048;
const STEP_BYTES = 512 * 1024;
/** The pause after a step, as a multiple of its duration. */
const PAUSE_RATIO = 1;

/** They apply the checkpoints that are written during the copy, by any connection, to the new table too. */
const CREATE_TRIGGERS = `
  CREATE TRIGGER mirror_insert AFTER INSERT ON payloads BEGIN
    REPLACE INTO new_payloads SELECT * FROM payloads WHERE position = NEW.position;
  END;
  CREATE TRIGGER mirror_delete AFTER DELETE ON payloads BEGIN
    DELETE FROM new_payloads WHERE position = OLD.position;
  END;`;
const DROP_TRIGGERS = "DROP TRIGGER mirror_insert; DROP TRIGGER mirror_delete;";

function findTableSql(database: DatabaseSync, table: string): string | undefined {
  return prepareSelect<[string]>(database, "SELECT sql FROM sqlite_schema WHERE name = ?").get(table)?.[0];
}

/** The position of the last `TenantErased` that the store has been purged for. It is 0 for a file that is unreadable. */
export function readPurgedPosition(path: string): number {
  try {
    using database = openDatabase(path, { readOnly: true, timeout: 0 });
    return selectValue<number>(database, "SELECT position FROM purged");
  } catch {
    return 0;
  }
}

/** Divides the table's rows into ranges `(after, last]` of bounded size. No query stays open between two ranges. */
function* scanRanges(database: DatabaseSync, table: string): Generator<[after: number, last: number]> {
  const sql = (condition: string): string => `SELECT position, octet_length(row) FROM ${table} WHERE ${condition}`;
  // The triggers copy any rows that are added meanwhile.
  const end = selectValue<number | null>(database, `SELECT max(position) FROM ${table}`) ?? 0;
  const select = prepareSelect<[number, number]>(database, sql(`position > ? AND position <= ${end}`));
  for (let after = 0; ;) {
    let [last, rowCount, byteCount] = [after, 0, 0];
    for (const [position, rowBytes] of select.iterate(after)) {
      [last, rowCount, byteCount] = [position, rowCount + 1, byteCount + rowBytes];
      if (rowCount === STEP_ROWS || byteCount >= STEP_BYTES) break;
    }
    if (rowCount === 0) return;
    yield [after, last];
    after = last;
  }
}

/** One `DROP TABLE` would free every page in a single step. */
function* dropOldTable(database: DatabaseSync): Generator<void> {
  if (findTableSql(database, "old_payloads") === undefined) return;
  for (const range of scanRanges(database, "old_payloads")) {
    database.prepare("DELETE FROM old_payloads WHERE position > ? AND position <= ?").run(...range);
    yield;
  }
  database.exec("DROP TABLE old_payloads");
}

/** Each step runs in a transaction of its own, and leaves the store usable. */
function* rewritePayloads(database: DatabaseSync): Generator<void> {
  // An interrupted copy may contain payloads that have been deleted since.
  if (findTableSql(database, "new_payloads") !== undefined)
    database.exec(`${DROP_TRIGGERS} ALTER TABLE new_payloads RENAME TO old_payloads`);
  yield* dropOldTable(database);

  const createTable = findTableSql(database, "payloads")!.replace("payloads", "new_payloads");
  database.exec(`${createTable}; ${CREATE_TRIGGERS}`);
  for (const range of scanRanges(database, "payloads")) {
    database
      .prepare("INSERT OR IGNORE INTO new_payloads SELECT * FROM payloads WHERE position > ? AND position <= ?")
      .run(...range);
    yield;
  }
  database.exec(
    `${DROP_TRIGGERS} ALTER TABLE payloads RENAME TO old_payloads; ALTER TABLE new_payloads RENAME TO payloads`,
  );
  yield* dropOldTable(database);
}

export interface PurgeOptions {
  readonly store: CheckpointStore;
  readonly path: string;
  readonly clock: Clock;
  /** Recorded for `readPurgedPosition`. */
  readonly position: number;
  /** Must abort before `store` is closed. */
  readonly signal: AbortSignal;
}

/** Afterwards no file of the store has a payload that was deleted from it before the call. It stays usable meanwhile. */
export async function purgeStore({ store, path, clock, position, signal }: PurgeOptions): Promise<void> {
  await store.copyWalInBackground();
  signal.throwIfAborted();
  // A deleted store has no files, and is being rebuilt.
  if (getInode(path) !== store.inode) return;
  using database = openDatabase(new URL("?mode=rw", pathToFileURL(path)));
  using _listener = addAbortListener(signal, () => closeDatabase(database));
  configureForWriting(database);
  const runUnlocked = <Result>(action: () => Result): Promise<Result> =>
    retryWhileLocked(database, clock, signal, () => {
      // The store's read transaction would keep the write-ahead log from being checkpointed.
      store.renewReadTransaction();
      return action();
    });

  const steps = rewritePayloads(database);
  for (let isDone = false; !isDone;) {
    const startedAt = clock.monotonicMs();
    isDone = await runUnlocked(() => {
      // An automatic checkpoint would copy the pages of many steps at once.
      database.exec("PRAGMA wal_checkpoint(PASSIVE)");
      return runInTransaction(database, "IMMEDIATE", () => steps.next().done === true);
    });
    await sleep(clock, PAUSE_RATIO * (clock.monotonicMs() - startedAt), signal);
  }
  await truncateWal(database, clock, signal, () => store.renewReadTransaction());
  const recordPosition = `DROP TABLE IF EXISTS purged; CREATE TABLE purged AS SELECT ${position} AS position`;
  await runUnlocked(() => runInTransaction(database, "IMMEDIATE", () => database.exec(recordPosition)));
}
