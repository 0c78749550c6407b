// Typed queries, transactions and result codes for `node:sqlite`.
import { DatabaseSync } from "node:sqlite";
import type { DatabaseSyncOptions, SQLInputValue } from "node:sqlite";
import { getBackoffMs, sleep, yieldToEventLoop } from "./clock.ts";
import type { Clock } from "./clock.ts";
import { getFileBytes } from "./disk-use.ts";

/** https://sqlite.org/rescode.html. An extended code has its primary code in the low byte. */
const RESULT_CODES = {
  ERROR: 1,
  BUSY: 5,
  CORRUPT: 11,
  FULL: 13,
  CONSTRAINT: 19,
  NOTADB: 26,
  IOERR_WRITE: 778,
  CONSTRAINT_NOTNULL: 1299,
  IOERR_TRUNCATE: 1546,
  IOERR_SHMOPEN: 4618,
  IOERR_SHMSIZE: 4874,
};

const DEFAULT_BUSY_TIMEOUT_MS = 5_000;
/** A busy controller holds the write lock most of the time, and SQLite does not queue its waiters. */
export const LONG_BUSY_TIMEOUT_MS = 30_000;
const MAX_LOCK_POLL_MS = 8;
/** Truncating a file blocks for about 0.5 ms per MB. */
const WAL_STEP_BYTES = 16 * 1024 * 1024;

type Parameter = SQLInputValue | Record<string, SQLInputValue>;

/** Each row is an array of its columns. */
export interface Select<Row extends unknown[]> {
  get(...parameters: Parameter[]): Row | undefined;
  all(...parameters: Parameter[]): Row[];
  iterate(...parameters: Parameter[]): Iterable<Row>;
}

export function openDatabase(path: string | URL, options: DatabaseSyncOptions = {}): DatabaseSync {
  const defaults = { timeout: DEFAULT_BUSY_TIMEOUT_MS, returnArrays: true, allowUnknownNamedParameters: true };
  return new DatabaseSync(path, { ...defaults, ...options });
}

export function closeDatabase(database: DatabaseSync | undefined): void {
  database?.[Symbol.dispose]();
}

export function prepareSelect<Row extends unknown[]>(database: DatabaseSync, sql: string): Select<Row> {
  return database.prepare(sql) as unknown as Select<Row>;
}

export function selectValue<Value>(database: DatabaseSync, sql: string): Value {
  return prepareSelect<[Value]>(database, sql).get()![0];
}

export function runInTransaction<Result>(
  database: DatabaseSync,
  mode: "DEFERRED" | "IMMEDIATE",
  action: () => Result,
): Result {
  database.exec(`BEGIN ${mode}`);
  try {
    const result = action();
    database.exec("COMMIT");
    return result;
  } catch (error) {
    // SQLite has already rolled back after some errors, such as a full disk.
    if (database.isTransaction) database.exec("ROLLBACK");
    throw error;
  }
}

export function hasResultCode(error: unknown, ...names: (keyof typeof RESULT_CODES)[]): boolean {
  const { errcode = 0 } = error as { errcode?: number };
  return names.some((name) => RESULT_CODES[name] === errcode || RESULT_CODES[name] === errcode % 256);
}

/** Runs `action` until it finds no lock held. Unlike SQLite's busy timeout, the wait does not block the event loop. */
export async function retryWhileLocked<Result>(
  database: DatabaseSync,
  clock: Clock,
  signal: AbortSignal | undefined,
  action: () => Result,
): Promise<Result> {
  const deadline = clock.monotonicMs() + LONG_BUSY_TIMEOUT_MS;
  for (let failures = 1; ; failures += 1) {
    signal?.throwIfAborted();
    const busyTimeoutMs = selectValue<number>(database, "PRAGMA busy_timeout");
    try {
      database.exec("PRAGMA busy_timeout = 0");
      return action();
    } catch (error) {
      if (!hasResultCode(error, "BUSY") || clock.monotonicMs() > deadline) throw error;
    } finally {
      database.exec(`PRAGMA busy_timeout = ${busyTimeoutMs}`);
    }
    await sleep(clock, getBackoffMs(failures, 1, MAX_LOCK_POLL_MS), signal);
  }
}

/** Removes up to `WAL_STEP_BYTES` from the write-ahead log, and returns whether it is empty. Throws `BUSY` if it has readers. */
function shrinkWal(database: DatabaseSync): boolean {
  // The passive checkpoint copies the pages without the write lock.
  database.exec("PRAGMA wal_checkpoint(PASSIVE)");
  const path = database.location();
  const walBytes = path ? getFileBytes(`${path}-wal`) : 0;
  const isLastStep = walBytes <= WAL_STEP_BYTES;
  if (selectValue(database, `PRAGMA wal_checkpoint(${isLastStep ? "TRUNCATE" : "RESTART"})`) !== 0) {
    const message = "another connection's open transaction prevents the truncation of the write-ahead log";
    throw Object.assign(new Error(message), { errcode: RESULT_CODES.BUSY });
  }
  if (isLastStep) return true;
  // The first commit after a restart truncates the log to `journal_size_limit`. This one changes no value.
  try {
    database.exec(`PRAGMA journal_size_limit = ${walBytes - WAL_STEP_BYTES}`);
    runInTransaction(database, "IMMEDIATE", () =>
      database.exec(`PRAGMA user_version = ${selectValue<number>(database, "PRAGMA user_version")}`),
    );
  } finally {
    database.exec("PRAGMA journal_size_limit = -1");
  }
  return false;
}

/**
 * Checkpoints and empties the write-ahead log, which holds earlier versions of pages. It waits for the log's readers, and
 * calls `beforeAttempt` each time that it tries to take their lock.
 */
export async function truncateWal(
  database: DatabaseSync,
  clock: Clock,
  signal?: AbortSignal,
  beforeAttempt?: () => void,
): Promise<void> {
  const attemptStep = (): boolean => {
    beforeAttempt?.();
    return shrinkWal(database);
  };
  while (!(await retryWhileLocked(database, clock, signal, attemptStep))) await yieldToEventLoop(clock);
}
