// Finds the snapshots that belong to a pool's retained history, and deletes the others.
import { yieldToEventLoop } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { getSnapshotStream } from "../ledger/ledger.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { hasHistory } from "../ledger/lookups.ts";
import { CorruptSnapshotError, getSnapshotPosition } from "./format.ts";
import type { Snapshot } from "./format.ts";
import { readSnapshotInfo } from "./read.ts";

export type SnapshotFinder = Pick<Ledger, "read" | "readHead" | "listSnapshotIds">;

export interface SnapshotFilter {
  /** The highest position to include. */
  readonly maxPosition?: number | undefined;
  readonly isOldestFirst?: boolean | undefined;
  readonly excludedIds?: ReadonlySet<string> | undefined;
}

/** "unusable" means incomplete, before the start of the history, or of a branch that a restore discarded. */
async function inspectSnapshot(
  ledger: SnapshotFinder,
  pool: string,
  snapshotId: string,
): Promise<Snapshot | "unusable" | "corrupt"> {
  try {
    const snapshot = await readSnapshotInfo(ledger, pool, snapshotId);
    return snapshot !== undefined && (await hasHistory(ledger, pool, snapshot.head)) ? snapshot : "unusable";
  } catch (error) {
    if (error instanceof CorruptSnapshotError) return "corrupt";
    throw error;
  }
}

/** The complete snapshots of the retained history, newest first by default. Each is read only when it is reached. */
export async function* listSnapshots(
  ledger: SnapshotFinder,
  pool: string,
  { maxPosition = Infinity, isOldestFirst = false, excludedIds }: SnapshotFilter = {},
): AsyncGenerator<Snapshot> {
  const snapshotIds = (await ledger.listSnapshotIds(pool))
    .filter((id) => getSnapshotPosition(id) <= maxPosition && !excludedIds?.has(id))
    .sort();
  for (const snapshotId of isOldestFirst ? snapshotIds : snapshotIds.reverse()) {
    const snapshot = await inspectSnapshot(ledger, pool, snapshotId);
    if (typeof snapshot === "object") yield snapshot;
  }
}

/** The first result of `listSnapshots`. */
export async function findSnapshot(
  ledger: SnapshotFinder,
  pool: string,
  filter?: SnapshotFilter,
): Promise<Snapshot | undefined> {
  for await (const snapshot of listSnapshots(ledger, pool, filter)) return snapshot;
  return undefined;
}

/**
 * Deletes what an interrupted writer, a trim or a restore left. A corrupt snapshot stays, for `audit verify` to report.
 * Only the leader calls it, while it writes no snapshot. It makes a deposed leader's unfinished write fail.
 */
export async function deleteUnusableSnapshots(
  options: {
    readonly ledger: SnapshotFinder & Pick<Ledger, "deleteStream">;
    readonly pool: string;
    readonly clock: Clock;
    readonly signal?: AbortSignal | undefined;
  },
  snapshotIds?: readonly string[],
): Promise<void> {
  const { ledger, pool, clock, signal } = options;
  for (const snapshotId of snapshotIds ?? (await ledger.listSnapshotIds(pool))) {
    signal?.throwIfAborted();
    if ((await inspectSnapshot(ledger, pool, snapshotId)) === "unusable")
      await ledger.deleteStream(getSnapshotStream(pool, snapshotId), { signal });
    await yieldToEventLoop(clock);
  }
}
