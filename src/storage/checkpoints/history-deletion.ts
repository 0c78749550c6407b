// Deletes trimmed history rows from a store. They are invisible already, so this only frees their pages for reuse.
import type { DatabaseSync } from "node:sqlite";
import { setTimeout } from "node:timers/promises";
import { prepareSelect } from "../../platform/sqlite.ts";
import { parseExecution, STORED_EXECUTION } from "./execution-row.ts";
import type { StoredRow } from "./rows.ts";
import { UNFINISHED_STATUSES } from "./stored-executions.ts";

const ROWS_PER_STEP = 512;
/** The pause after a step, as a multiple of its duration. At this rate deletion still outpaces a busy pool. */
const PAUSE_RATIO = 2;
/** These steps write about 3 MB to the log. At 16 MB, SQLite would copy all of it during a step. */
const STEPS_PER_WAL_COPY = 8;

/** Each step must run in a write transaction. No query stays open between two steps. */
export function* deleteHistoryRows(database: DatabaseSync, startPosition: number): Generator<void> {
  const deleteRows = database.prepare(
    `DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows WHERE position <= ? LIMIT ${ROWS_PER_STEP})`,
  );
  while (deleteRows.run(startPosition).changes === ROWS_PER_STEP) yield;

  const select = prepareSelect<[number, StoredRow | null]>(
    database,
    `SELECT position, iif(status IN (${UNFINISHED_STATUSES}), NULL, ${STORED_EXECUTION}) FROM executions
     WHERE position > ? AND position <= ? LIMIT ${ROWS_PER_STEP}`,
  );
  const deleteExecutions = database.prepare(
    "DELETE FROM executions WHERE position IN (SELECT value FROM json_each(?))",
  );
  for (let batch = select.all(0, startPosition); batch.length > 0;) {
    const trimmed = batch.filter(([, stored]) => stored && parseExecution(stored).finishPosition! <= startPosition);
    deleteExecutions.run(JSON.stringify(trimmed.map(([position]) => position)));
    yield;
    batch = select.all(batch.at(-1)![0], startPosition);
  }
}

/** Calls `runStep` until it returns false, with pauses that leave most of the time to requests. */
export async function runInBackground(runStep: () => boolean, copyWal: () => Promise<void>): Promise<void> {
  for (let durationMs = 0, stepCount = 0, hasMore = true; hasMore; stepCount += 1) {
    if (stepCount % STEPS_PER_WAL_COPY === 0) await copyWal();
    await setTimeout(PAUSE_RATIO * durationMs, undefined, { ref: false });
    const startedAt = performance.now();
    hasMore = runStep();
    durationMs = performance.now() - startedAt;
  }
}
