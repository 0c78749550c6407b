// Decides how far a pool's retention settings allow it to remove, and records that. `storage/removals.ts` executes it.
import type { PoolState } from "../../../../projections/pool-state.ts";
import { isMaintenanceEvent } from "../../../../projections/retention.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import { findLastEventBefore, readEvents } from "../../../storage/ledger/lookups.ts";
import { isSnapshotWorthKeeping } from "../../../storage/snapshots/due.ts";
import { findSnapshot, listSnapshots } from "../../../storage/snapshots/find.ts";
import type { Snapshot } from "../../../storage/snapshots/format.ts";
import { retainChildResults } from "./child-results.ts";
import type { MaintenanceContext } from "./context.ts";
import { buildPastSnapshot, toSnapshotEvent } from "./snapshots.ts";

/** The trim is first, which leaves the expiry less to redact. */
export const RETENTION_SETTINGS = ["retentionMs", "contentRetentionMs"] as const;
export type RetentionSetting = (typeof RETENTION_SETTINGS)[number];

/**
 * With a shorter period, background passes end at snapshots that they took one period earlier. Replaying to each cut
 * would fold every event twice, and fall behind a busy pool.
 */
const MIN_REPLAYED_PERIOD_MS = 60_000;

/** The copy that a restore keeps is its only undo, for every pool. A shorter period does not take that away at once. */
const MIN_COPY_AGE_MS = 7 * 86_400_000;

/** The last position that `setting` has been applied to. A trim also removes the content. */
export function getAppliedPosition({ retention }: PoolState, setting: RetentionSetting): number {
  return Math.max(retention.startPosition, setting === "retentionMs" ? 0 : retention.expiredPosition);
}

/** The time of the first durable event after `position` that maintenance itself did not append. */
async function findNextActivityAt(context: MaintenanceContext, position: number): Promise<number | undefined> {
  const { ledger, pool, replica } = context;
  for await (const events of readEvents(ledger, pool, position, replica.head.position)) {
    const event = events.find(({ type }) => !isMaintenanceEvent(type));
    if (event !== undefined) return event.at;
  }
  return undefined;
}

/** When a background pass can next remove something. Undefined if a snapshot has to be taken first. */
export async function findRemovalTime(
  context: MaintenanceContext,
  setting: RetentionSetting,
  periodMs: number,
): Promise<number | undefined> {
  const { ledger, pool, replica, now } = context;
  const after = getAppliedPosition(replica.state, setting);
  if (periodMs >= MIN_REPLAYED_PERIOD_MS) return ((await findNextActivityAt(context, after)) ?? now()) + periodMs + 1;
  let dueAt: number | undefined;
  for await (const { head, at } of listSnapshots(ledger, pool)) {
    if (head.position <= after) break;
    dueAt = at + periodMs + 1;
    if (dueAt <= now()) break;
  }
  return dueAt;
}

/**
 * Without the deletion of the previous expiry's snapshot, a pool that keeps its history would gain one for each pass.
 * It stays if a trim needs it, or if it is as far from its predecessor as a periodic snapshot would be.
 */
async function findReplacedSnapshotId({ ledger, pool, replica }: MaintenanceContext): Promise<string | undefined> {
  const { startPosition, expiredPosition, current } = replica.state.retention;
  if (expiredPosition <= startPosition) return undefined;
  const previous = await findSnapshot(ledger, pool, { maxPosition: expiredPosition - 1 });
  const previousPosition = previous?.head.position ?? 0;
  if (previousPosition <= startPosition && replica.state.settings.pool.retentionMs !== null) return undefined;
  const eventCount = expiredPosition - previousPosition;
  return isSnapshotWorthKeeping(eventCount, current.lastSnapshot?.bytes ?? 0)
    ? undefined
    : current.lastExpiry?.snapshotId;
}

async function createRemovalEvent(
  context: MaintenanceContext,
  setting: RetentionSetting,
  { snapshotId, head }: Snapshot,
): Promise<DomainEvent> {
  if (setting === "retentionMs") return { type: "HistoryTrimmed", data: { snapshotId, start: head } };
  const replacedSnapshotId = await findReplacedSnapshotId(context);
  return { type: "ContentExpired", data: { snapshotId, throughPosition: head.position, replacedSnapshotId } };
}

/**
 * Records the removal of what was older than `setting` at the pool time `asOf`. With `precision` `"snapshot"`, it ends
 * at an existing snapshot if that removes anything, which saves a replay.
 */
export async function recordRemoval(
  context: MaintenanceContext,
  setting: RetentionSetting,
  asOf: number,
  precision: "commit" | "snapshot",
): Promise<void> {
  const { ledger, pool, replica } = context;
  const periodMs = replica.state.settings.pool[setting];
  if (periodMs === null) return;
  const after = getAppliedPosition(replica.state, setting);
  const { position: maxPosition } = await findLastEventBefore(ledger, pool, asOf - periodMs, replica.head);
  if (maxPosition <= after) return;

  const base = await findSnapshot(ledger, pool, { maxPosition });
  const basePosition = base?.head.position ?? 0;
  const position = precision === "snapshot" && basePosition > after ? basePosition : maxPosition;
  const snapshot = await buildPastSnapshot(context, position, base);
  if (snapshot === undefined || snapshot.head.position <= after) return;
  const event = await createRemovalEvent(context, setting, snapshot);
  // A restart from a checkpoint before the start would have to load a snapshot.
  await context.waitForCheckpoint(snapshot.head.position);
  await retainChildResults(context, snapshot.head.position);
  const snapshotEvent = toSnapshotEvent(snapshot);
  await context.execute((commit) => {
    // An operator may have lengthened the period meanwhile.
    if ((commit.state.settings.pool[setting] ?? Infinity) > periodMs) return;
    // The leader that wrote an existing snapshot may have crashed before it recorded it.
    if (commit.state.retention.current.lastSnapshot?.snapshotId !== snapshot.snapshotId) commit.emit(snapshotEvent);
    commit.emit(event);
  });
}

/** Deletes the ledger's copies in which everything of this pool is older than one of its periods. */
export async function deleteExpiredCopies({ ledger, pool, replica, now, signal }: MaintenanceContext): Promise<void> {
  const periodMs = Math.min(...RETENTION_SETTINGS.map((setting) => replica.state.settings.pool[setting] ?? Infinity));
  const createdBefore = now() - Math.max(periodMs, MIN_COPY_AGE_MS);
  if (createdBefore > 0) await ledger.deleteCopies?.(pool, undefined, { signal, createdBefore });
}
