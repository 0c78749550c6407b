// The worker thread of `BackgroundWrite`.
import { pathToFileURL } from "node:url";
import { parentPort } from "node:worker_threads";
import { openDatabase } from "../../platform/sqlite.ts";
import { prepareWrite, configureForWriting } from "./changes.ts";
import { getInode } from "./directory.ts";
import { WriteStage } from "./writer.ts";
import type { WriteJob } from "./writer.ts";

const IDLE_MS = 5_000;

function writeCheckpoint({ path, inode, changes }: WriteJob): void {
  // Opened per job, because the pool may be unloaded and its file replaced between jobs.
  const database = openDatabase(new URL("?mode=rw", pathToFileURL(path)));
  try {
    if (getInode(path) !== inode) throw new Error("the store has been replaced");
    configureForWriting(database);
    if (changes !== undefined) prepareWrite(database)(changes);
    database.exec("PRAGMA wal_checkpoint(PASSIVE)");
  } finally {
    database.close();
  }
}

// Exiting frees the thread's heap. A job that is sent meanwhile is written by its sender.
const idle = setTimeout(() => parentPort!.close(), IDLE_MS);

parentPort!.on("message", (job: WriteJob) => {
  if (Atomics.compareExchange(job.stage, 0, WriteStage.waiting, WriteStage.writing) !== WriteStage.waiting) return;
  try {
    writeCheckpoint(job);
    Atomics.store(job.stage, 0, WriteStage.written);
  } catch {
    Atomics.store(job.stage, 0, WriteStage.dropped);
  }
  Atomics.notify(job.stage, 0);
  idle.refresh();
});
