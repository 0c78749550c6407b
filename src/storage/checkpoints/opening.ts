// The two ways to get a store from which to fold: resume its checkpoint, or create it from a snapshot or from nothing.
import { existsSync } from "node:fs";
import { LedgerError } from "../ledger/ledger.ts";
import { hasHistory } from "../ledger/lookups.ts";
import type { Snapshot } from "../snapshots/format.ts";
import { importSeed, LostPayloadError, replayWithFallback } from "./seeds.ts";
import type { ReplayOrigin, SeedOptions } from "./seeds.ts";
import { CheckpointStore, isCorruptStoreError, isStoreError, OutdatedStoreError } from "./store.ts";

export interface OpenOptions extends SeedOptions {
  readonly path: string;
}

/** Loads the state of `store`, which was created from `snapshot` if that is set, and folds the later events. */
export type LoadState<Result> = (store: CheckpointStore, snapshot?: Snapshot) => Promise<Result>;

export function describeRebuild(cause: string): string {
  return `the stored projections ${cause}, and are rebuilt from the ledger`;
}

/** A `LedgerError`, ENOSPC, EMFILE or SQLITE_BUSY says nothing about the store's content. */
function isCausedByContent(error: unknown): boolean {
  if (error instanceof LedgerError) return error instanceof LostPayloadError;
  return !isStoreError(error) || isCorruptStoreError(error);
}

/** Undefined if there is no usable checkpoint at `path`. */
export async function resumeStore<Result>(options: OpenOptions, load: LoadState<Result>): Promise<Result | undefined> {
  const { ledger, pool, path, report, signal } = options;
  if (!existsSync(path)) return undefined;
  let store: CheckpointStore | undefined;
  try {
    store = new CheckpointStore(path);
    const { position } = store.head;
    if (!(await hasHistory(ledger, pool, store.head)))
      throw new OutdatedStoreError(`the ledger was replaced, or trimmed beyond position ${position}`);
    if (position > 0) return await load(store);
    store.close();
  } catch (error) {
    store?.close();
    if (signal?.aborted || !isCausedByContent(error)) throw error;
    report?.("projections_rebuilt", describeRebuild("cannot be used"), error);
  }
  return undefined;
}

/** Replaces any store at `path`. After an abort it keeps the file, so that `resumeStore` can continue. */
export function createStore<Result>(
  options: OpenOptions,
  origin: ReplayOrigin,
  load: LoadState<Result>,
): Promise<Result> {
  const { path, signal } = options;
  return replayWithFallback(options, origin, async (seed) => {
    CheckpointStore.delete(path);
    const store = new CheckpointStore(path);
    try {
      if (seed !== undefined) await importSeed(options, seed, store);
      return await load(store, seed?.snapshot);
    } catch (error) {
      store.close();
      if (!signal?.aborted) CheckpointStore.delete(path);
      throw error;
    }
  });
}
