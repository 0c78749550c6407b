// Writes a snapshot of a checkpoint store: the leader's own, or a temporary one that was replayed to a past position.
import type { Execution } from "../../../projections/executions.ts";
import type { LivePayload } from "../../../projections/payloads.ts";
import { Settings } from "../../../projections/settings.ts";
import { findSnapshot } from "../snapshots/find.ts";
import { CorruptSnapshotError } from "../snapshots/format.ts";
import type { Snapshot } from "../snapshots/format.ts";
import { findSnapshotPosition } from "../snapshots/placement.ts";
import { verifySnapshot } from "../snapshots/read.ts";
import { writeSnapshot } from "../snapshots/write.ts";
import type { SnapshotContent, WriteOptions } from "../snapshots/write.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { getInode } from "./directory.ts";
import { runReplayThread } from "./replay-jobs.ts";
import { Replica } from "./replica.ts";
import { LostPayloadError } from "./seeds.ts";
import { CheckpointStore, TEMPORARY_STORE } from "./store.ts";

export interface BuildOptions extends WriteOptions {
  readonly ledger: Ledger;
  /** With it, the replay runs on a thread. */
  readonly ledgerLocation?: string | undefined;
  /** The `throughPosition` of the last `ContentExpired`. An earlier snapshot is written without payloads. */
  readonly expiredThrough?: number | undefined;
  /** The tenants with a `TenantErased` after the snapshot's position, whose payloads it may lack. */
  readonly erasedTenantIds?: readonly string[] | undefined;
}

interface ContentOptions {
  readonly hasPayloads?: boolean;
  /** Live state that the store lacks. Each list is sorted by position, and begins after all that the store has. */
  readonly deferred?: { readonly executions: readonly Execution[]; readonly payloads: Iterable<LivePayload> };
}

/** The iterables read the store lazily. */
export function listSnapshotContent(store: CheckpointStore, options: ContentOptions = {}): SnapshotContent {
  const { hasPayloads = true, deferred = { executions: [], payloads: [] } } = options;
  const { ledgerId, restores } = new Settings(store);
  const [{ at }] = [...store.listRows("progress")] as [{ at: number }];
  return {
    header: { head: store.head, at, ledgerId, restores },
    rows: store.listLiveRows(deferred.executions).flatMap((rows) => (rows.length > 0 ? rows : [undefined])),
    payloads: Iterator.concat(store.listLivePayloads(), deferred.payloads).map((payload) => ({
      ...payload,
      text: (hasPayloads && payload.text) || undefined,
    })),
  };
}

/** Copies the replica's last checkpoint while the pool is served. Undefined if there is none in a file yet. */
export async function takeSnapshot(
  options: WriteOptions,
  { store }: Pick<Replica, "store">,
): Promise<Snapshot | undefined> {
  if (store.head.position === 0) return undefined;
  if (store.inode === undefined) {
    // An in-memory store has no second connection, and changes at the next checkpoint.
    const { header, rows, payloads } = listSnapshotContent(store);
    return writeSnapshot(options, { header, rows: [...rows], payloads: [...payloads] });
  }
  if (getInode(store.path) !== store.inode) return undefined;
  // Its read transaction isolates it from later checkpoints.
  const reader = new CheckpointStore(store.path, { isReadOnly: true });
  try {
    return await writeSnapshot(options, listSnapshotContent(reader));
  } finally {
    reader.close();
  }
}

async function findIntactSnapshot({ ledger, pool }: BuildOptions, position: number): Promise<Snapshot | undefined> {
  const excludedIds = new Set<string>();
  for (;;) {
    const snapshot = await findSnapshot(ledger, pool, { maxPosition: position, excludedIds });
    if (snapshot?.head.position !== position) return undefined;
    try {
      await verifySnapshot(ledger, pool, snapshot);
      return snapshot;
    } catch (error) {
      if (!(error instanceof CorruptSnapshotError)) throw error;
      excludedIds.add(snapshot.snapshotId);
    }
  }
}

/**
 * Returns a verified snapshot at the last possible position up to `maxPosition`, which it builds unless one exists.
 * Undefined if no such position is after the start of the history.
 */
export async function buildSnapshotAt(options: BuildOptions, maxPosition: number): Promise<Snapshot | undefined> {
  const { ledger, ledgerLocation, pool, signal, termHead, expiredThrough = 0, erasedTenantIds = [] } = options;
  if (ledgerLocation !== undefined)
    return runReplayThread(
      {
        ledgerLocation,
        pool,
        job: { type: "snapshot", position: maxPosition, expiredThrough, erasedTenantIds, termHead },
      },
      signal,
    );
  const until = await findSnapshotPosition(ledger, pool, maxPosition);
  if (until === undefined) return undefined;
  const existing = await findIntactSnapshot(options, until);
  if (existing !== undefined) return existing;
  const replica = await Replica.replayTo({ ledger, pool, signal, path: TEMPORARY_STORE, until });
  try {
    replica.save();
    // The replay may have started before a corrupt snapshot, from one whose payloads have expired. A trim would lose them.
    const lost = replica.store.listErasedPayloads().find(({ tenantId }) => !erasedTenantIds.includes(tenantId));
    if (lost !== undefined && until >= expiredThrough) throw new LostPayloadError(lost.position);
    return await writeSnapshot(options, listSnapshotContent(replica.store, { hasPayloads: until >= expiredThrough }));
  } finally {
    replica.close();
  }
}
