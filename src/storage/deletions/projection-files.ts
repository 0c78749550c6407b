// Deletes the projection files of deleted pools. Asynchronously, because unlinking a large file blocks.
import { glob, rm, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { getCheckpointFileName } from "../checkpoints/directory.ts";
import type { CheckpointDirectory } from "../checkpoints/directory.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { IN_MEMORY } from "../ledger/sqlite/sqlite-file.ts";
import { DeletionLog } from "./deletion-log.ts";

/** Includes the write-ahead logs and the files of unfinished rebuilds. */
async function listFiles(directory: string, pattern: string): Promise<string[]> {
  return (await Array.fromAsync(glob(`${pattern}*`, { cwd: directory }))).map((path) => join(directory, path));
}

/** With `includesOthers`, also those of the other controllers that use, or have used, the same data directory. */
export async function deleteProjectionFiles(
  checkpoints: CheckpointDirectory,
  pool: string,
  includesOthers: boolean,
): Promise<void> {
  const path = checkpoints.getStorePath(pool);
  if (path === IN_MEMORY) return;
  const pattern = `${includesOthers ? "*" : basename(dirname(path))}/${basename(path)}`;
  for (const file of await listFiles(dirname(dirname(path)), pattern)) await rm(file, { force: true, recursive: true });
}

/** For a controller that was down while some of `pools` were deleted. Keeps the files of a later pool of that name. */
export async function deleteStaleProjectionFiles(
  projectionsDirectory: string,
  ledger: Ledger,
  pools: readonly string[],
): Promise<void> {
  const deletions = new DeletionLog(ledger);
  await deletions.syncUnlessCorrupt();
  for (const pool of pools) {
    const deletion = deletions.listDeletions(pool).at(-1);
    if (deletion === undefined) continue;
    const isReused = deletion.isComplete && (await ledger.readHead(pool)).position > 0;
    const files = await listFiles(projectionsDirectory, `*/${getCheckpointFileName(pool)}`);
    for (const storeFiles of Map.groupBy(files, dirname).values()) {
      // A running controller may delete its write-ahead log meanwhile.
      const times = await Promise.all(storeFiles.map((file) => stat(file).then(({ mtimeMs }) => mtimeMs, Date.now)));
      if (isReused && Math.max(...times) > Date.parse(deletion.requestedAtUtc)) continue;
      for (const file of storeFiles) await rm(file, { force: true, recursive: true });
    }
  }
}
