// Finds the last position that a backup shares with the history that it replaces.
import { parseCursor } from "../protocol/cursor.ts";
import type { Head, LedgerReader } from "../storage/ledger/ledger.ts";
import { hasHistory, readHeadAt } from "../storage/ledger/lookups.ts";
import type { SnapshotFinder } from "../storage/snapshots/find.ts";
import { loadTimeline, readLedgerId } from "../storage/snapshots/lineage.ts";
import { ignoreCorruption } from "./compare.ts";

export interface PoolHistory {
  readonly ledger: LedgerReader & SnapshotFinder;
  readonly head: Head;
}

/** For histories whose shared part is trimmed. Their ledger ids and recorded restores show where they diverged. */
async function compareLineages(pool: string, backup: PoolHistory, replaced: PoolHistory): Promise<number> {
  const ledgerId = await readLedgerId(backup.ledger, pool);
  if (ledgerId === undefined || ledgerId !== (await readLedgerId(replaced.ledger, pool))) return 0;
  const [backupTimeline, replacedTimeline] = [
    await loadTimeline(backup.ledger, pool, ledgerId, backup.head),
    await loadTimeline(replaced.ledger, pool, ledgerId, replaced.head),
  ];
  return Math.min(
    replacedTimeline.findSharedPosition(parseCursor(backupTimeline.formatCursor(backup.head))) ?? backup.head.position,
    backupTimeline.findSharedPosition(parseCursor(replacedTimeline.formatCursor(replaced.head))) ??
      replaced.head.position,
  );
}

/** By binary search, because equal hashes at a position imply equal histories up to it. */
export async function findSharedPosition(pool: string, backup: PoolHistory, replaced: PoolHistory): Promise<number> {
  const isShared = async (position: number): Promise<boolean> => {
    const head = (await readHeadAt(backup.ledger, pool, position))!;
    return (await ignoreCorruption(hasHistory(replaced.ledger, pool, head))) ?? false;
  };
  let high = Math.min(backup.head.position, replaced.head.position);
  if (high === 0) return 0;
  const replacedStart = await ignoreCorruption(replaced.ledger.readStart(pool));
  let low = Math.max((await backup.ledger.readStart(pool)).position, replacedStart?.position ?? 0);
  if (low > high || (low > 0 && !(await isShared(low))))
    return Math.min(low - 1, (await ignoreCorruption(compareLineages(pool, backup, replaced))) ?? 0);
  for (let probe = high; low < high; probe = Math.ceil((low + high) / 2)) {
    if (await isShared(probe)) low = probe;
    else high = probe - 1;
  }
  return low;
}
