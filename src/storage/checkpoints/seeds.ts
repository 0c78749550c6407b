// Chooses the snapshot from which a replay starts, falls back to another if it is unusable, and imports it into a store.
import { ERASED } from "../../../projections/payloads.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { BrokenChainError, HistoryTrimmedError, LedgerError } from "../ledger/ledger.ts";
import type { Ledger } from "../ledger/ledger.ts";
import { hasHistory } from "../ledger/lookups.ts";
import { findSnapshot } from "../snapshots/find.ts";
import { CorruptSnapshotError } from "../snapshots/format.ts";
import type { Snapshot, SnapshotPayload } from "../snapshots/format.ts";
import { readSnapshot } from "../snapshots/read.ts";
import type { SchedulerOptions } from "./scheduler.ts";
import type { CheckpointStore } from "./store.ts";

interface Seed {
  readonly snapshot: Snapshot;
  /** The newest snapshot. It has the payloads that have expired from `snapshot` and are still live. */
  readonly payloadSource: Snapshot;
}

export interface SeedOptions extends Pick<SchedulerOptions, "report"> {
  readonly ledger: Ledger;
  readonly pool: string;
  readonly signal?: AbortSignal | undefined;
  /** The last position to fold. By default the replay continues to the current head. */
  readonly until?: number | undefined;
  /** The ids of snapshots that the replay must not read. */
  readonly excludedIds?: readonly string[] | undefined;
}

/** A replay from `start` yields all history rows. One from the `nearest` snapshot yields a partial store. */
export type ReplayOrigin = "start" | "nearest";

/** The state at the head refers to a payload that the replay did not find. */
export class LostPayloadError extends BrokenChainError {
  constructor(position: number) {
    super(position, "its payload is missing");
  }
}

/** What the failed attempts have shown. */
interface Exclusions {
  readonly excludedIds: Set<string>;
  /** Earlier snapshots have lost their payloads. */
  minPayloadPosition: number;
  lastError?: Error;
}

/** Undefined means that the replay starts at the first event. */
async function findSeed(options: SeedOptions, origin: ReplayOrigin, exclusions: Exclusions): Promise<Seed | undefined> {
  const { ledger, pool, until = Infinity } = options;
  const { excludedIds, minPayloadPosition, lastError } = exclusions;
  const start = await ledger.readStart(pool);
  if (until < start.position) throw new HistoryTrimmedError(pool, start);
  const maxPosition = origin === "start" ? start.position : until;
  const payloadSource = maxPosition === 0 ? undefined : await findSnapshot(ledger, pool, { excludedIds });
  if (payloadSource !== undefined && payloadSource.head.position >= minPayloadPosition) {
    if (payloadSource.head.position <= maxPosition) return { snapshot: payloadSource, payloadSource };
    const snapshot = await findSnapshot(ledger, pool, { maxPosition, excludedIds });
    if (snapshot !== undefined) return { snapshot, payloadSource };
  }
  if (start.position === 0) return undefined;
  // A concurrent trim may have deleted the snapshot at the start.
  if ((await ledger.readStart(pool)).position > start.position) return findSeed(options, origin, exclusions);
  const message = `the history of pool "${pool}" is retained only after position ${start.position}, and no intact snapshot has the state before it; restore the ledger from a backup`;
  throw new LedgerError("ledger_damaged", message, { cause: lastError });
}

/** Calls `replay` with the best seed, and again with the next one for as long as the seed is the cause of its failure. */
export async function replayWithFallback<Result>(
  options: SeedOptions,
  origin: ReplayOrigin,
  replay: (seed: Seed | undefined) => Promise<Result>,
): Promise<Result> {
  const exclusions: Exclusions = { excludedIds: new Set(options.excludedIds), minPayloadPosition: 0 };
  for (;;) {
    const seed = await findSeed(options, origin, exclusions);
    try {
      return await replay(seed);
    } catch (error) {
      if (error instanceof CorruptSnapshotError && seed !== undefined) {
        exclusions.excludedIds.add(error.snapshotId);
        // Otherwise a concurrent trim has deleted it.
        if (await hasHistory(options.ledger, options.pool, seed.snapshot.head))
          options.report?.("projections_rebuilt", `${error.message}; the projections are built without it`, error);
      } else if (error instanceof LostPayloadError && seed !== undefined) {
        exclusions.minPayloadPosition = seed.payloadSource.head.position + 1;
      } else if (!(error instanceof HistoryTrimmedError)) throw error;
      exclusions.lastError = error;
    }
  }
}

async function* listPayloads({ ledger, pool }: SeedOptions, snapshot: Snapshot): AsyncGenerator<SnapshotPayload> {
  for await (const { payloads, rows } of readSnapshot(ledger, pool, snapshot)) {
    if (rows.length > 0) return;
    yield* payloads;
  }
}

/** Writes the seed's state into `store`, which is empty. */
export async function importSeed(options: SeedOptions, seed: Seed, store: CheckpointStore): Promise<void> {
  const { snapshot, payloadSource } = seed;
  // Both snapshots list their payloads by position, so this is a merge join. It reads nothing until a text is missing.
  await using sourcePayloads = listPayloads(options, payloadSource);
  let source: Pick<SnapshotPayload, "position" | "text"> = { position: 0, text: undefined };
  const findText = async (position: number): Promise<string | undefined> => {
    while (source.position < position) source = (await sourcePayloads.next()).value ?? { position: Infinity };
    return source.position === position ? source.text : undefined;
  };
  const builder = store.beginImport();
  for await (const { payloads, rows } of readSnapshot(options.ledger, options.pool, snapshot)) {
    options.signal?.throwIfAborted();
    const filled = [];
    for (const { position, tenantId, text } of payloads) {
      const found = text ?? (payloadSource === snapshot ? undefined : await findText(position));
      filled.push({ position, tenantId, text: found ?? ERASED });
    }
    builder.addPayloads(filled);
    builder.addRows(rows);
  }
  builder.finish(snapshot.head);
}

/** Call it once `state` has reached the snapshot's `SnapshotTaken`. */
export function checkRecordedDigest({ retention }: PoolState, { snapshotId, digest }: Snapshot): void {
  const recorded = retention.current.lastSnapshot;
  if (recorded?.snapshotId === snapshotId && recorded.digest !== digest)
    throw new CorruptSnapshotError(snapshotId, "its digest is not the one in its SnapshotTaken");
}

/** The position of a payload that is live at the store's checkpoint, and was removed although its tenant was not erased. */
export function findLostPayload({ retention }: PoolState, store: CheckpointStore): number | undefined {
  return store
    .listErasedPayloads()
    .find(({ position, tenantId }) => position > (retention.erasures.get(tenantId)?.position ?? 0))?.position;
}
