// The changes of one checkpoint, and the transaction that writes them, on the main thread or the writer thread.
import type { DatabaseSync } from "node:sqlite";
import type { MissingHistory } from "../../../projections/tables.ts";
import type { Head } from "../ledger/ledger.ts";
import { runInTransaction, selectValue } from "../../platform/sqlite.ts";
import type { RowBlock } from "./execution-row.ts";
import { withCrc } from "./rows.ts";
import { preparePut } from "./stored-executions.ts";
import { preparePayloadWrite } from "./stored-payloads.ts";
import type { SerializedPayloadChanges } from "./stored-payloads.ts";
import { prepareTableWrite } from "./stored-rows.ts";
import type { TableChanges } from "./stored-rows.ts";

export interface CheckpointSummary {
  /** The time of the last event. */
  readonly at: number;
  /** History rows up to this position are trimmed, and may have been deleted. */
  readonly startPosition: number;
  /** Row counts of the tables that are loaded in full, and of the unfinished executions. */
  readonly rowCounts: Record<string, number | undefined>;
  readonly missingHistory?: MissingHistory | undefined;
}

export interface CheckpointChanges {
  /** The position of the previous checkpoint. */
  readonly after: number;
  readonly head: Head;
  readonly summary: CheckpointSummary;
  readonly tables: readonly TableChanges[];
  /** See `StagedExecutions`. */
  readonly executionBlocks: readonly RowBlock[];
  readonly payloads: SerializedPayloadChanges;
}

/** Returns false, without a change, unless the store is at position `after`. */
export function writeHead(
  database: DatabaseSync,
  { after, head, summary }: Pick<CheckpointChanges, "after" | "head" | "summary">,
): boolean {
  const update = database.prepare("UPDATE checkpoint SET position = ?, hash = ?, row = ?, crc = ? WHERE position = ?");
  return update.run(head.position, head.hash, ...withCrc(JSON.stringify(summary)), after).changes > 0;
}

/** The returned function is atomic: if it throws, nothing is written. */
export function prepareWrite(database: DatabaseSync): (changes: CheckpointChanges) => void {
  const writeTable = prepareTableWrite(database);
  const writePayloads = preparePayloadWrite(database);
  const putExecutions = preparePut(database);

  const write = (changes: CheckpointChanges): void => {
    // Idempotent: a caller that does not know the outcome of a write may retry it.
    if (!writeHead(database, changes)) return;
    for (const table of changes.tables) writeTable(table);
    writePayloads(changes.payloads);
    putExecutions(changes.executionBlocks);
  };
  return (changes) => runInTransaction(database, "DEFERRED", () => write(changes));
}

export function configureForWriting(database: DatabaseSync): void {
  // Without vacuuming, a file would keep the size that it had with its deepest queue.
  if (selectValue<number>(database, "PRAGMA page_count") === 0)
    database.exec("PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL");
  // A power failure may lose the last checkpoints, which a replay recovers, but cannot leave a partial one.
  database.exec("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON");
  // Keeps statement journals in memory. Not for a temporary store, which would then be in memory entirely.
  if (database.location()) database.exec("PRAGMA temp_store = MEMORY");
}
