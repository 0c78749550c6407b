// Saves and closes a replica while the controller serves other pools. The writer thread does the work that would block:
// the last checkpoint, and the copy of the write-ahead log that SQLite makes when its last connection closes.
import { deferDeallocation } from "../../platform/files.ts";
import type { Replica } from "./replica.ts";
import { waitWhile } from "./writer.ts";

/** Like `Replica.trySave`. The state must be durable, and must not change meanwhile. */
export async function saveInBackground(replica: Replica): Promise<void> {
  const isWriting = (): boolean => replica.store.isWriting;
  await waitWhile(isWriting);
  if (!replica.beginSave()) return;
  await waitWhile(isWriting);
  // Writes only if the thread has failed.
  replica.trySave();
}

/** Like `Replica.close`. The replica is closed even if this throws. */
export async function closeInBackground(replica: Replica): Promise<void> {
  const { store } = replica;
  // SQLite locks only the database and its -shm file.
  using _wal = store.inode === undefined ? undefined : deferDeallocation(`${store.path}-wal`);
  try {
    await waitWhile(() => store.isWriting);
    await store.copyWalInBackground();
    await waitWhile(() => store.isWriting);
  } finally {
    replica.close();
  }
}
