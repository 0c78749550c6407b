// Runs long operations as short write transactions, with pauses in which every process can append.
import type { DatabaseSync } from "node:sqlite";
import { sleep, yieldToEventLoop } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import { retryWhileLocked, runInTransaction } from "../../../platform/sqlite.ts";
import { STEP_BYTES, STEP_ROWS } from "../row-scans.ts";

/**
 * SQLite does not queue the waiters for a lock: they poll, at intervals of up to twice the time that they have waited.
 * So a pause of twice the time for which a step held the lock lets each of them in.
 */
const PAUSE_PER_STEP = 2;

/** The first rows, up to a step's limits. It ends the query, so that the caller may then change the table. */
export function takeStepRows<Row>(rows: Iterable<Row>, countBytes: (row: Row) => number): Row[] {
  const taken: Row[] = [];
  let bytes = 0;
  for (const row of rows) {
    bytes += countBytes(row);
    if (taken.push(row) >= STEP_ROWS || bytes >= STEP_BYTES) break;
  }
  return taken;
}

export class StepRunner {
  readonly database: DatabaseSync;
  readonly clock: Clock;
  readonly #checkFile: () => void;
  /** Resolves after the last queued step and its pause, so that concurrent operations alternate. */
  #idle: Promise<unknown> = Promise.resolve();

  /** `checkFile` throws if the file must not be written. */
  constructor(database: DatabaseSync, clock: Clock, checkFile: () => void) {
    this.database = database;
    this.clock = clock;
    this.#checkFile = checkFile;
  }

  runStep<Result>(signal: AbortSignal | undefined, step: () => Result): Promise<Result> {
    return this.runStepWithoutTransaction(signal, () => runInTransaction(this.database, "IMMEDIATE", step));
  }

  /** For a statement that SQLite rejects inside a transaction. */
  runStepWithoutTransaction<Result>(signal: AbortSignal | undefined, step: () => Result): Promise<Result> {
    const { database, clock } = this;
    let durationMs = 0;
    const attemptStep = (): Result => {
      this.#checkFile();
      const startedAt = clock.monotonicMs();
      const result = step();
      durationMs = clock.monotonicMs() - startedAt;
      // Otherwise the automatic checkpoint would copy the pages of many steps during one append.
      database.exec("PRAGMA wal_checkpoint(PASSIVE)");
      return result;
    };
    const pause = (): Promise<void> =>
      durationMs > 0 ? sleep(clock, PAUSE_PER_STEP * durationMs) : yieldToEventLoop(clock);
    const result = this.#idle.then(() => retryWhileLocked(database, clock, signal, attemptStep));
    this.#idle = result.then(pause, pause);
    return result;
  }
}
