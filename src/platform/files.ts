// Deletes and replaces files without blocking the event loop. The kernel frees a file's blocks, at about 0.5 ms per MB,
// when its last name and its last descriptor are gone. So a descriptor stays open, and the thread pool closes it.
import { close, openSync, renameSync, rmSync } from "node:fs";

/**
 * Until it is disposed, an unlink of `path` frees no blocks. Undefined if it cannot be opened. Closing a descriptor
 * releases all of the process's POSIX locks on its file, so `path` must not be a SQLite database that stays in use.
 */
export function deferDeallocation(path: string): Disposable | undefined {
  try {
    const descriptor = openSync(path, "r");
    return { [Symbol.dispose]: () => close(descriptor, () => {}) };
  } catch {
    // An unreadable file can still be deleted, and so can any file when the process has no free descriptor.
    return undefined;
  }
}

/** The name is gone on return. */
export function deleteFile(path: string): void {
  using _descriptor = deferDeallocation(path);
  rmSync(path, { force: true });
}

/** Atomically renames `sourcePath` to `targetPath`, which may exist. */
export function replaceFile(sourcePath: string, targetPath: string): void {
  using _descriptor = deferDeallocation(targetPath);
  renameSync(sourcePath, targetPath);
}
