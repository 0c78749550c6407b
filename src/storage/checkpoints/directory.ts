// Checkpoints are stored at `<data>/projections/<n>/<pool>-<digest>.db`. Controllers that share a data directory each
// lock their own number `n`. A restarted controller locks the lowest free number, and reuses its files.
import { hash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, statSync, truncateSync } from "node:fs";
import { join, resolve } from "node:path";
import { IN_MEMORY } from "../ledger/sqlite/sqlite-file.ts";
import { closeDatabase, hasResultCode, openDatabase } from "../../platform/sqlite.ts";

export interface CheckpointDirectory {
  getStorePath(pool: string): string;
  release(): void;
}

export const NO_DIRECTORY: CheckpointDirectory = { getStorePath: () => IN_MEMORY, release: () => {} };

/** The digest distinguishes `ETL` from `etl` on a case-insensitive file system. */
export function getCheckpointFileName(pool: string): string {
  return `${pool}-${hash("sha256", pool).slice(0, 8)}.db`;
}

/** The inode of an open file is not reused, so a different inode at `path` means that the open file was deleted. */
export function getInode(path: string): bigint | undefined {
  return statSync(path, { bigint: true, throwIfNoEntry: false })?.ino;
}

export interface DirectoryLock extends Disposable {
  readonly directory: string;
  /** False after the directory was deleted, when another process can recreate and lock it. */
  isValid(): boolean;
  release(): void;
}

/** Undefined if another process holds the lock. It is a SQLite file lock, which is released when its process exits. */
export function tryLockDirectory(directory: string): DirectoryLock | undefined {
  mkdirSync(directory, { recursive: true, mode: 0o700 });
  const path = join(directory, "lock");
  const lock = openDatabase(resolve(path), { timeout: 0 });
  try {
    lock.exec("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE");
  } catch (error) {
    closeDatabase(lock);
    if (hasResultCode(error, "BUSY")) return undefined;
    // The file is never written, so any content is corruption. Truncation keeps the inode, which others may be locking.
    if (statSync(path).size === 0) throw error;
    truncateSync(path);
    return tryLockDirectory(directory);
  }
  const inode = getInode(path);
  const release = (): void => closeDatabase(lock);
  return { directory, isValid: () => getInode(path) === inode, release, [Symbol.dispose]: release };
}

function lockFreeDirectory(projectionsDir: string): DirectoryLock {
  for (let number = 1; ; number += 1) {
    const lock = tryLockDirectory(join(projectionsDir, String(number)));
    if (lock !== undefined) return lock;
  }
}

export function claimDirectory(projectionsDir: string): CheckpointDirectory {
  let lock = lockFreeDirectory(projectionsDir);
  return {
    getStorePath(pool) {
      // Operators may delete the directory at any time.
      if (!lock.isValid()) {
        lock.release();
        lock = lockFreeDirectory(projectionsDir);
      }
      return join(lock.directory, getCheckpointFileName(pool));
    },
    release: () => lock.release(),
  };
}

/** One path for each controller that has loaded `pool`. */
export function listStorePaths(projectionsDir: string, pool: string): string[] {
  const numbers = existsSync(projectionsDir) ? readdirSync(projectionsDir).filter((name) => /^\d+$/.test(name)) : [];
  return numbers
    .sort((a, b) => Number(a) - Number(b))
    .map((number) => join(projectionsDir, number, getCheckpointFileName(pool)))
    .filter((path) => existsSync(path));
}
