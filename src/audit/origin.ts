// Where a check or an export of a pool begins: at its first event, or at a recorded snapshot.
import { isSameHead } from "../storage/ledger/ledger.ts";
import type { Head, Ledger, LedgerReader } from "../storage/ledger/ledger.ts";
import { listSnapshots } from "../storage/snapshots/find.ts";
import { getSnapshotPosition } from "../storage/snapshots/format.ts";
import type { Snapshot } from "../storage/snapshots/format.ts";
import { readSnapshotInfo } from "../storage/snapshots/read.ts";
import { ViolationError } from "./checker/violation.ts";
import { readEventsOfTypes } from "./removal-records.ts";

/** A ledger, or the snapshots of an export. */
export type SnapshotStore = LedgerReader & Pick<Ledger, "listSnapshotIds">;

export interface Origin {
  readonly store: SnapshotStore;
  readonly pool: string;
  /** The last trimmed event, or `EMPTY_HEAD`. */
  readonly start: Head;
  /** The snapshot at or after `start` that has the initial state. Undefined to begin at the first event. */
  readonly base: Snapshot | undefined;
  /** An export has only recorded snapshots. A ledger may also have one whose writer stopped before its record. */
  readonly isExport?: boolean;
}

/** Whether retention has deleted, or may be deleting, the snapshot at `position`. */
export async function isSnapshotRetired(store: SnapshotStore, pool: string, position: number): Promise<boolean> {
  const start = await store.readStart(pool);
  if (start.position >= position) return start.position > position;
  for await (const { data } of readEventsOfTypes(store, pool, ["ContentExpired"], position))
    if (getSnapshotPosition(data.replacedSnapshotId ?? "") === position) return true;
  return false;
}

/** Of several snapshots at `start`, the one that `HistoryTrimmed` names. */
async function findStartSnapshotId(store: SnapshotStore, pool: string, start: Head): Promise<string | undefined> {
  const ids = (await store.listSnapshotIds(pool)).filter((id) => getSnapshotPosition(id) === start.position);
  if (ids.length <= 1) return ids[0];
  for await (const { data } of readEventsOfTypes(store, pool, ["HistoryTrimmed"], start.position))
    if (isSameHead(data.start, start)) return data.snapshotId;
  return ids[0];
}

/** The origin of the whole retained history. */
export async function findOrigin(store: SnapshotStore, pool: string): Promise<Origin> {
  const start = await store.readStart(pool);
  if (start.position === 0) return { store, pool, start, base: undefined };
  const snapshotId = await findStartSnapshotId(store, pool, start);
  const base = snapshotId === undefined ? undefined : await readSnapshotInfo(store, pool, snapshotId);
  if (base !== undefined && isSameHead(base.head, start)) return { store, pool, start, base };
  const problem = "the history starts after this position, and no snapshot has the state at it";
  throw new ViolationError("snapshot", start.position, problem);
}

/**
 * The latest origin that the event at `position` vouches for: a snapshot whose `SnapshotTaken` is at or before it, so
 * that an earlier check up to that position has recomputed the snapshot and that event's hash covers its digest.
 */
export async function findOriginBefore(store: SnapshotStore, pool: string, position: number): Promise<Origin> {
  const start = await store.readStart(pool);
  const recordedIds = new Set<string>();
  let last = position;
  for await (const base of listSnapshots(store, pool, { maxPosition: position })) {
    for await (const { data } of readEventsOfTypes(store, pool, ["SnapshotTaken"], base.head.position, last))
      recordedIds.add(data.snapshotId);
    if (recordedIds.has(base.snapshotId) && base.head.position > start.position) return { store, pool, start, base };
    last = base.head.position;
  }
  return findOrigin(store, pool);
}
