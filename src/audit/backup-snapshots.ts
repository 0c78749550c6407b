// Copies and verifies a pool's snapshots, for a backup and a restore.
import { decodeUntypedCommit } from "../storage/ledger/chain.ts";
import { BrokenChainError, EMPTY_HEAD, getSnapshotStream, isSameHead } from "../storage/ledger/ledger.ts";
import type { Head, Ledger, LedgerWriter } from "../storage/ledger/ledger.ts";
import { hasHistory } from "../storage/ledger/lookups.ts";
import { MissingPayloads } from "../storage/ledger/missing-payloads.ts";
import { CorruptSnapshotError, getSnapshotPosition } from "../storage/snapshots/format.ts";
import type { Snapshot } from "../storage/snapshots/format.ts";
import { readSnapshotInfo } from "../storage/snapshots/read.ts";
import { appendBatched } from "./batches.ts";
import { readVerifiedCommits } from "./history.ts";
import { readEventsOfTypes, REMOVAL_TYPES } from "./removal-records.ts";

/** The position of a `BrokenChainError` would be taken for one in the pool's history. */
function toSnapshotError({ snapshotId }: Snapshot, error: unknown): unknown {
  if (!(error instanceof BrokenChainError)) return error;
  return new CorruptSnapshotError(snapshotId, `at its event ${error.position}, ${error.problem}`, { cause: error });
}

/** Also true while it is being deleted. */
async function isDeleted(ledger: Ledger, stream: string): Promise<boolean> {
  return isSameHead(await ledger.readStart(stream), await ledger.readHead(stream));
}

/** The complete snapshots of the retained history up to `head`, oldest first. Unlike a loader, it skips no corrupt one. */
async function listCompleteSnapshots(ledger: Ledger, pool: string, head: Head): Promise<Snapshot[]> {
  const snapshots: Snapshot[] = [];
  for (const id of (await ledger.listSnapshotIds(pool)).sort()) {
    if (getSnapshotPosition(id) > head.position) break;
    try {
      const snapshot = await readSnapshotInfo(ledger, pool, id);
      if (snapshot !== undefined && (await hasHistory(ledger, pool, snapshot.head))) snapshots.push(snapshot);
    } catch (error) {
      if (!(await isDeleted(ledger, getSnapshotStream(pool, id)))) throw error;
    }
  }
  return snapshots;
}

/** Copies the snapshots up to `head` that `target` lacks. Skips one that retention deletes meanwhile. */
export async function copySnapshots(source: Ledger, target: LedgerWriter, pool: string, head: Head): Promise<void> {
  const copiedIds = new Set(await target.listSnapshotIds(pool));
  for (const snapshot of await listCompleteSnapshots(source, pool, head)) {
    if (copiedIds.has(snapshot.snapshotId)) continue;
    const stream = getSnapshotStream(pool, snapshot.snapshotId);
    try {
      await appendBatched(target, stream, EMPTY_HEAD, readVerifiedCommits(source, stream, EMPTY_HEAD));
    } catch (error) {
      if (!(await isDeleted(source, stream))) throw toSnapshotError(snapshot, error);
      await target.deleteStream(stream);
    }
  }
}

export async function deleteSnapshots(ledger: LedgerWriter, pool: string): Promise<void> {
  for (const id of await ledger.listSnapshotIds(pool)) await ledger.deleteStream(getSnapshotStream(pool, id));
}

/**
 * Checks each snapshot's chain, that a later record explains each payload that it lacks, and that a trimmed history has
 * the snapshot that it continues.
 */
export async function verifySnapshots(backup: Ledger, pool: string): Promise<void> {
  const start = await backup.readStart(pool);
  const snapshots = await listCompleteSnapshots(backup, pool, await backup.readHead(pool));
  if (start.position > 0 && snapshots[0]?.head.position !== start.position)
    throw new BrokenChainError(start.position, "the history starts there, but its snapshot is missing");
  if (snapshots.length === 0) return;
  const missingPayloads = new MissingPayloads();
  const unread = snapshots.toReversed();
  async function readSnapshotsBefore(position: number): Promise<void> {
    while ((unread.at(-1)?.head.position ?? Infinity) < position) {
      const snapshot = unread.pop()!;
      try {
        for await (const commit of readVerifiedCommits(backup, getSnapshotStream(pool, snapshot.snapshotId))) {
          if (commit.payloads.every((stored) => stored === "")) continue;
          for (const { isErased, data } of decodeUntypedCommit(commit))
            if (isErased) missingPayloads.add(snapshot.head.position + 1, (data as { tenantId: string }).tenantId);
        }
      } catch (error) {
        throw toSnapshotError(snapshot, error);
      }
    }
  }
  for await (const record of readEventsOfTypes(backup, pool, REMOVAL_TYPES, snapshots[0]!.head.position)) {
    await readSnapshotsBefore(record.position);
    missingPayloads.observe(record);
  }
  await readSnapshotsBefore(Infinity);
  const position = missingPayloads.findUnrecorded();
  if (position === undefined) return;
  const { snapshotId } = snapshots.find(({ head }) => head.position + 1 === position)!;
  throw new CorruptSnapshotError(snapshotId, "a payload is missing");
}
