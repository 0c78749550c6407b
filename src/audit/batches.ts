// Combines small commits into one append, and so one sync, when a history is copied.
import { measureCommit } from "../storage/ledger/facts.ts";
import { toHead } from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger } from "../storage/ledger/ledger.ts";

/** About half of the size limit of a commit. */
const BYTES_PER_APPEND = 512 * 1024;
/** A store that keeps whole events repeats the longest actor in each, and adds its own metadata. */
const MAX_STORE_BYTES_PER_EVENT = 2 * 1024;

function countBytes(commit: Commit): number {
  return measureCommit(commit, (text) => Buffer.byteLength(text)) + commit.payloads.length * MAX_STORE_BYTES_PER_EVENT;
}

/** Appends `commits`, which follow `after`, and returns the new head. */
export async function appendBatched(
  target: Pick<Ledger, "append">,
  stream: string,
  after: Head,
  commits: AsyncIterable<Commit> | Iterable<Commit>,
): Promise<Head> {
  let [head, batchBytes] = [after, 0];
  const batch: Commit[] = [];
  for await (const commit of commits) {
    const commitBytes = countBytes(commit);
    if (batch.length > 0 && batchBytes + commitBytes > BYTES_PER_APPEND) {
      await target.append(stream, ...batch.splice(0));
      batchBytes = 0;
    }
    batch.push((head = commit));
    batchBytes += commitBytes;
  }
  if (batch.length > 0) await target.append(stream, ...batch);
  return toHead(head);
}
