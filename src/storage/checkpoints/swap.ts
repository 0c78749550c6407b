// Replaces a store that may be in use with a rebuilt one. Any process may atomically publish the rebuilt file next to
// the old one. Only the holder of the directory lock swaps it in, after closing the old store.
import { existsSync, renameSync } from "node:fs";
import { resolve } from "node:path";
import { systemClock } from "../../platform/clock.ts";
import { replaceFile } from "../../platform/files.ts";
import { openDatabase, truncateWal } from "../../platform/sqlite.ts";
import { CheckpointStore } from "./store.ts";

const getRebuiltPath = (path: string): string => `${path}.rebuilt`;

/**
 * Moves a closed store's write-ahead log into its file. SQLite does so only when the last connection closes, and
 * `projections list` may have one.
 */
export async function flushStoreLog(path: string, signal: AbortSignal | undefined): Promise<void> {
  using database = openDatabase(resolve(path));
  await truncateWal(database, systemClock, signal);
}

/** The store at `temporaryPath` must be closed, with an empty write-ahead log, which the rename leaves behind. */
export function publishRebuiltStore(temporaryPath: string, path: string): void {
  replaceFile(temporaryPath, getRebuiltPath(path));
}

export function hasRebuiltStore(path: string): boolean {
  return existsSync(getRebuiltPath(path));
}

export function swapInRebuiltStore(path: string): void {
  if (!hasRebuiltStore(path)) return;
  // Delete the old write-ahead log first, or SQLite would apply it to the new file.
  CheckpointStore.delete(path);
  renameSync(getRebuiltPath(path), path);
}
