// Reclaims the space of removed rows. Its state is in the file, so any process continues it, also after a crash.
import type { DatabaseSync } from "node:sqlite";
import { prepareSelect, selectValue } from "../../../platform/sqlite.ts";
import type { StoreTask } from "../ledger.ts";
import { beginCompaction, endCompaction, isCompacting } from "./sqlite-schema.ts";
import { STEP_BYTES } from "../row-scans.ts";
import { takeStepRows } from "./sqlite-steps.ts";
import type { StepRunner } from "./sqlite-steps.ts";

/** The removed fraction at which a compaction starts. It then copies at most two live bytes for each removed one. */
const MAX_DEAD_FRACTION = 1 / 3;
const MIN_DEAD_BYTES = 64 * 1024;
const INCREMENTAL_VACUUM = 2;
/** `VACUUM` blocks while it copies the used pages and truncates the free ones. Each limit takes up to about 50 ms. */
const MAX_VACUUM_USED_BYTES = 4 * 1024 * 1024;
const MAX_VACUUM_FREE_BYTES = 48 * 1024 * 1024;

function readSpace(database: DatabaseSync) {
  const [usedBytes, freeBytes, pageBytes, deadBytes, hasUnzeroedPages] = prepareSelect<
    [number, number, number, number, number]
  >(
    database,
    `SELECT (page_count - freelist_count) * page_size, freelist_count * page_size, page_size, dead_bytes, has_unzeroed_pages
     FROM compaction, pragma_page_count, pragma_freelist_count, pragma_page_size`,
  ).get()!;
  // Some free space stays, so that the file does not shrink and grow with each retention pass.
  const shouldShrink = freeBytes > Math.max(STEP_BYTES, usedBytes);
  const canShrink = selectValue(database, "PRAGMA auto_vacuum") === INCREMENTAL_VACUUM;
  return { usedBytes, freeBytes, pageBytes, deadBytes, hasUnzeroedPages, shouldShrink, canShrink };
}

/** Returns the fraction of `old_commits` that is moved. */
function moveOldRows(database: DatabaseSync): number {
  const sizes = prepareSelect<[id: number, bytes: number]>(
    database,
    "SELECT id, octet_length(events) + coalesce(octet_length(facts), 0) FROM old_rows ORDER BY id",
  );
  const [lastId] = takeStepRows(sizes.iterate(), ([, bytes]) => bytes).at(-1) ?? [0];
  const maxId = selectValue<number>(database, "SELECT coalesce(max(rowid), 0) FROM old_commits");
  database.exec(`
    INSERT INTO commits (stream, first, last, hash, events, facts)
      SELECT stream, first, last, hash, rtrim(events, ' '), facts FROM old_rows WHERE id <= ${lastId} AND +is_live;
    DELETE FROM old_commits WHERE rowid <= ${lastId};
  `);
  if (lastId < maxId) return lastId / maxId;
  endCompaction(database);
  return 1;
}

/** Returns the progress of the move, or undefined if nothing is left to do. */
function runCompactionStep(database: DatabaseSync): number | undefined {
  if (isCompacting(database)) return moveOldRows(database);
  const { usedBytes, freeBytes, pageBytes, deadBytes, hasUnzeroedPages, shouldShrink, canShrink } = readSpace(database);
  // Format 1 did not zero the pages that it freed. Filler rows allocate them, and the compaction frees them again.
  if (hasUnzeroedPages && freeBytes > 0) {
    database.exec(`INSERT INTO commits VALUES ('', 0, 0, '', 0, '', zeroblob(${Math.min(freeBytes, STEP_BYTES)}))`);
    return 0;
  }
  if (hasUnzeroedPages || deadBytes > Math.max(MIN_DEAD_BYTES, usedBytes * MAX_DEAD_FRACTION)) {
    beginCompaction(database);
    return 0;
  }
  if (!shouldShrink || !canShrink) return undefined;
  database.exec(`PRAGMA incremental_vacuum(${STEP_BYTES / pageBytes})`);
  return 1;
}

/** A file that was created in format 1 lacks the pointer map of incremental vacuum, which only `VACUUM` can add. */
function vacuumIfDue(database: DatabaseSync): void {
  const { usedBytes, freeBytes, shouldShrink, canShrink } = readSpace(database);
  if (shouldShrink && !canShrink && usedBytes <= MAX_VACUUM_USED_BYTES && freeBytes <= MAX_VACUUM_FREE_BYTES)
    database.exec("PRAGMA auto_vacuum = INCREMENTAL; VACUUM");
}

/** Afterwards no page in the file's current state has bytes that were removed before the call. */
export async function compactFile(steps: StepRunner, { signal, onProgress }: StoreTask): Promise<void> {
  for (let progress = 0; ;) {
    const fraction = await steps.runStep(signal, () => runCompactionStep(steps.database));
    if (fraction === undefined) break;
    if (fraction > progress && fraction < 1) onProgress?.((progress = fraction));
  }
  await steps.runStepWithoutTransaction(signal, () => vacuumIfDue(steps.database));
  onProgress?.(1);
}
