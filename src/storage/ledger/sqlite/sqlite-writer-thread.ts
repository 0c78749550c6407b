// The worker thread of `SqliteWriter`, with its own connection.
import { statSync } from "node:fs";
import { parentPort, workerData } from "node:worker_threads";
import { prepareAppend } from "./sqlite-append.ts";
import type { CommitRow } from "./sqlite-append.ts";
import { openLedgerFile } from "./sqlite-file.ts";
import type { WriterCommand, AppendOutcome, WriterReply } from "./sqlite-writer.ts";

const path = workerData as string;
const port = parentPort!;
// Throws if the file was deleted. Opening it would silently create a new one.
statSync(path);
const database = openLedgerFile(path, false);
const append = prepareAppend(database);

function tryAppend(rows: readonly CommitRow[]): AppendOutcome {
  try {
    return append(rows);
  } catch (error) {
    const { errcode, message } = error as Error & { errcode?: number };
    return { errcode, message };
  }
}

function appendAndReply(rows: readonly CommitRow[]): void {
  const buffer = rows[0]!.events.buffer as ArrayBuffer;
  port.postMessage({ outcome: tryAppend(rows), buffer } satisfies WriterReply, [buffer]);
}

function checkpointWal(): void {
  try {
    database.exec("PRAGMA wal_checkpoint(PASSIVE)");
  } catch {
    // The write-ahead log still has the data, and a later append reports the disk error.
  }
  port.postMessage("checkpointed");
}

port.on("message", (command: WriterCommand) => {
  if (command === "checkpoint") return checkpointWal();
  if (command !== "close") return appendAndReply(command);
  database.close();
  port.close();
});
port.postMessage("ready");
