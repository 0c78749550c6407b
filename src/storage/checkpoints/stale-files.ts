// Deletes the files under `projections/` that may have an erased tenant's content, and that no controller will purge.
// All of them are caches of the ledger.
import { existsSync, readdirSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { deleteFile } from "../../platform/files.ts";
import { tryLockDirectory } from "./directory.ts";
import { readPurgedPosition } from "./purge.ts";
import { CheckpointStore } from "./store.ts";

export interface ErasedRange {
  /** The `TenantErased` that a store must have been purged for. */
  readonly position: number;
  /** The last one in the ledger. A store that names a later position belongs to a replaced ledger. */
  readonly lastPosition: number;
}

function listDirectory(directory: string): string[] {
  return existsSync(directory) ? readdirSync(directory) : [];
}

/** The files beside the store at `path` that are to replace it, whether complete or not. */
export function deleteReplacementFiles(path: string): void {
  for (const name of listDirectory(dirname(path)))
    if (name.startsWith(`${basename(path)}.`)) deleteFile(join(dirname(path), name));
}

/** Deletes the replacements of the store at `path`, and the store too unless it has been purged. */
export function deleteUnpurgedStore(path: string, { position, lastPosition }: ErasedRange): void {
  deleteReplacementFiles(path);
  const purgedPosition = readPurgedPosition(path);
  if (purgedPosition >= position && purgedPosition <= lastPosition) return;
  CheckpointStore.delete(path);
}

/** The same pool's store path in each other controller's directory. */
export function listSiblingPaths(path: string): string[] {
  const projectionsDir = dirname(dirname(path));
  return listDirectory(projectionsDir)
    .filter((name) => /^\d+$/.test(name))
    .map((name) => join(projectionsDir, name, basename(path)))
    .filter((sibling) => sibling !== path);
}

/** For the controllers on this machine that are down. */
export function deleteAbandonedStores(path: string, range: ErasedRange): void {
  for (const sibling of listSiblingPaths(path)) {
    using lock = tryLockDirectory(dirname(sibling));
    if (lock !== undefined) deleteUnpurgedStore(sibling, range);
  }
}

/** Deletes what an interrupted `projections rebuild` has left. Returns false if one is running. */
export function tryDeleteRebuildFiles(path: string): boolean {
  const directory = join(dirname(dirname(path)), "rebuild");
  const names = listDirectory(directory).filter((name) => name !== "lock");
  if (names.length === 0) return true;
  using lock = tryLockDirectory(directory);
  if (lock !== undefined) for (const name of names) deleteFile(join(directory, name));
  return lock !== undefined;
}
