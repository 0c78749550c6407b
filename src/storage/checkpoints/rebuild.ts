// `projections rebuild`: one replay into a temporary store, which then replaces each controller's store of the pool.
import { constants, copyFileSync, mkdirSync } from "node:fs";
import { dirname, join } from "node:path";
import type { Head } from "../ledger/ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { sleep, systemClock } from "../../platform/clock.ts";
import { getCheckpointFileName, listStorePaths, tryLockDirectory } from "./directory.ts";
import { Replica } from "./replica.ts";
import type { ReplayOptions } from "./replica.ts";
import { CheckpointStore } from "./store.ts";
import { hasRebuiltStore, publishRebuiltStore, swapInRebuiltStore } from "./swap.ts";

/** A controller checks for a rebuilt store every two seconds, unless it is suspended or has unloaded the pool. */
const SWAP_TIMEOUT_MS = 15_000;
const SWAP_POLL_MS = 50;

export interface RebuildOptions extends Pick<ReplayOptions, "ledger" | "pool" | "onProgress"> {
  readonly projectionsDir: string;
}

export interface RebuildResult {
  readonly store: string;
  readonly position: number;
  /** False if a controller has locked the store and not swapped it. It does so when it next loads the pool. */
  readonly isSwapped: boolean;
}

async function waitForSwap(path: string): Promise<boolean> {
  const deadline = systemClock.monotonicMs() + SWAP_TIMEOUT_MS;
  while (hasRebuiltStore(path) && systemClock.monotonicMs() < deadline) {
    using lock = tryLockDirectory(dirname(path));
    if (lock === undefined) await sleep(systemClock, SWAP_POLL_MS);
    else swapInRebuiltStore(path);
  }
  return !hasRebuiltStore(path);
}

async function replayInto(path: string, options: Omit<RebuildOptions, "projectionsDir">): Promise<Head> {
  const replica = await Replica.replay({ ...options, path });
  replica.close();
  return replica.head;
}

export async function rebuildStores({ projectionsDir, ...options }: RebuildOptions): Promise<RebuildResult[]> {
  const fileName = getCheckpointFileName(options.pool);
  // The temporary store has a fixed name, so that the next rebuild deletes what an interrupted one left.
  using lock = tryLockDirectory(join(projectionsDir, "rebuild"));
  if (lock === undefined) {
    throw new LeaseholdError("unavailable", `another rebuild is running in ${projectionsDir}; wait for it to end`);
  }
  const [replayPath, copyPath] = [join(lock.directory, "side.db"), join(lock.directory, "copy.db")];
  try {
    const { position } = await replayInto(replayPath, options);
    const stores = listStorePaths(projectionsDir, options.pool);
    if (stores.length === 0) stores.push(join(projectionsDir, "1", fileName));
    for (const store of stores) {
      const isLast = store === stores.at(-1);
      if (!isLast) copyFileSync(replayPath, copyPath, constants.COPYFILE_FICLONE);
      mkdirSync(dirname(store), { recursive: true, mode: 0o700 });
      publishRebuiltStore(isLast ? replayPath : copyPath, store);
    }
    return await Promise.all(stores.map(async (store) => ({ store, position, isSwapped: await waitForSwap(store) })));
  } finally {
    for (const path of [replayPath, copyPath]) CheckpointStore.delete(path);
  }
}
