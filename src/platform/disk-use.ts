import { statSync } from "node:fs";
import { statfs } from "node:fs/promises";
import { dirname } from "node:path";
import type { DiskUse } from "../protocol/monitoring.ts";

/** It is 0 for a missing file. */
export function getFileBytes(path: string): number {
  return statSync(path, { throwIfNoEntry: false })?.size ?? 0;
}

/** A SQLite database together with its write-ahead log. */
export async function measureDatabaseFiles(path: string): Promise<DiskUse> {
  const { bavail, bsize } = await statfs(dirname(path));
  return { bytes: getFileBytes(path) + getFileBytes(`${path}-wal`), freeBytes: bavail * bsize };
}
