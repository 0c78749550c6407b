// Decides when the leader takes a snapshot.
import type { PoolState } from "../../../projections/pool-state.ts";

/** The minimum number of events between two snapshots, which bounds the replay after a small one. */
export const DEFAULT_SNAPSHOT_INTERVAL_EVENTS = 50_000;

/** The history between two snapshots is at least this many times the size of either. */
const HISTORY_RATIO = 4;
/** Typical uncompressed sizes. An event's excludes its payload, so the history is underestimated. */
const BYTES_PER_EVENT = 200;
const BYTES_PER_ROW = 500;

/** Whether a snapshot at `position`, which is that of the last checkpoint, is due. It takes constant time. */
export function isSnapshotDue(
  state: PoolState,
  position: number,
  intervalEvents = DEFAULT_SNAPSHOT_INTERVAL_EVENTS,
): boolean {
  const { lastSnapshot, format2Position = Infinity } = state.retention.current;
  const eventCount = position - (lastSnapshot?.head.position ?? 0);
  if (eventCount < intervalEvents || position < format2Position) return false;
  const rowCount = state.tables.reduce((sum, { size = 0 }) => sum + size, state.executions.unfinishedCount);
  const bytes = Math.max(lastSnapshot?.bytes ?? 0, rowCount * BYTES_PER_ROW + state.footprints.contentBytes);
  return eventCount * BYTES_PER_EVENT >= bytes * HISTORY_RATIO;
}

/** Whether a snapshot of `bytes` is as far from its predecessor as a periodic one would be. */
export function isSnapshotWorthKeeping(eventCount: number, bytes: number): boolean {
  return eventCount >= DEFAULT_SNAPSHOT_INTERVAL_EVENTS && eventCount * BYTES_PER_EVENT >= bytes * HISTORY_RATIO;
}
