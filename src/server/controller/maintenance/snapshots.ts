// The snapshot steps of maintenance jobs.
import type { DomainEvent } from "../../../events/envelope.ts";
import { buildSnapshotAt, takeSnapshot } from "../../../storage/checkpoints/snapshot-writer.ts";
import type { BuildOptions } from "../../../storage/checkpoints/snapshot-writer.ts";
import { deleteUnusableSnapshots } from "../../../storage/snapshots/find.ts";
import type { Snapshot } from "../../../storage/snapshots/format.ts";
import type { MaintenanceContext } from "./context.ts";

/** A replay of up to this many events, from a snapshot of up to this size, does not justify starting a thread. */
const [MAX_INLINE_EVENTS, MAX_INLINE_BYTES] = [5_000, 1024 * 1024];

export function toSnapshotEvent({ snapshotId, head, digest, bytes }: Snapshot): DomainEvent {
  return { type: "SnapshotTaken", data: { snapshotId, head, digest, bytes } };
}

function beginSnapshotPhase(context: MaintenanceContext): BuildOptions {
  const { ledger, pool, runtime, replica } = context;
  return { ledger, pool, termHead: replica.head, ...runtime, ...context.beginPhase("snapshot") };
}

/** Copies the last checkpoint, once that has reached `minPosition`. */
export async function takeCheckpointSnapshot(context: MaintenanceContext, minPosition = 0): Promise<void> {
  const { replica } = context;
  // An earlier checkpoint has payloads that a completed removal would no longer find.
  await context.waitForCheckpoint(Math.max(minPosition, replica.state.retention.lastRemovedPosition));
  const snapshot = await takeSnapshot(beginSnapshotPhase(context), replica);
  if (snapshot !== undefined) await context.execute((commit) => commit.emit(toSnapshotEvent(snapshot)));
}

/** A verified snapshot at the last possible position up to `maxPosition`. `base` is the nearest existing one. */
export function buildPastSnapshot(
  context: MaintenanceContext,
  maxPosition: number,
  base: Snapshot | undefined,
): Promise<Snapshot | undefined> {
  const isSmall =
    maxPosition - (base?.head.position ?? 0) <= MAX_INLINE_EVENTS && (base?.bytes ?? 0) <= MAX_INLINE_BYTES;
  const ledgerLocation = isSmall ? undefined : context.ledgerLocation;
  const { expiredPosition: expiredThrough, startPosition, erasures } = context.replica.state.retention;
  // The snapshot can be placed before `maxPosition`, so this includes every erasure after the start.
  const erasedTenantIds = [...erasures.values()]
    .filter(({ position }) => position > startPosition)
    .map(({ tenantId }) => tenantId);
  return buildSnapshotAt(
    { ...beginSnapshotPhase(context), ledgerLocation, expiredThrough, erasedTenantIds },
    maxPosition,
  );
}

/** Deletes what an interrupted job, of any term, left. */
export async function deleteAbandonedSnapshots(context: MaintenanceContext): Promise<void> {
  const { ledger, pool, runtime, signal } = context;
  const snapshotIds = await ledger.listSnapshotIds(pool);
  if (snapshotIds.length === 0) return;
  // If this controller still leads after the listing, none of them is being written by its successor.
  await context.execute(() => {});
  await deleteUnusableSnapshots({ ledger, pool, clock: runtime.clock, signal }, snapshotIds);
}
