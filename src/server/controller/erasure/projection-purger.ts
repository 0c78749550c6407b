// One controller's part in an erasure, whether it leads the pool or not: it removes the tenant's content from its own
// projection files, and deletes those that no running controller owns. It also purges its files after retention.
import { sleep } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import type { CheckpointDirectory } from "../../../storage/checkpoints/directory.ts";
import { purgeStore, readPurgedPosition } from "../../../storage/checkpoints/purge.ts";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { deleteAbandonedStores, deleteReplacementFiles } from "../../../storage/checkpoints/stale-files.ts";
import { deleteUnpurgedStore, tryDeleteRebuildFiles } from "../../../storage/checkpoints/stale-files.ts";
import type { ErasedRange } from "../../../storage/checkpoints/stale-files.ts";
import { isNamedFile } from "../../../storage/checkpoints/store.ts";
import type { FaultRegistry } from "../resources/faults.ts";

const SAVE_POLL_MS = 20;
const RETRY_MS = 5_000;
/** The delay between two purges for retention: a multiple of the duration of the first, and its minimum. */
const [RETENTION_COOLDOWN_RATIO, MIN_RETENTION_COOLDOWN_MS] = [20, 10_000];

export interface PurgerOptions {
  readonly clock: Clock;
  readonly checkpoints: CheckpointDirectory;
  readonly faults: FaultRegistry;
}

interface LoadedPool {
  readonly replica: Replica;
  /** Undefined until the pool has an erasure. */
  purgedPosition?: number;
  job?: Promise<void> | undefined;
  /** Set after a failed job. */
  retryAt?: number | undefined;
  /** The position through which the files have been purged of what retention removed. */
  expiredPosition?: number;
  retentionPurgeAt?: number;
}

export type PurgeStatus = "purging" | "purged" | "failed";

export class ProjectionPurger {
  readonly #options: PurgerOptions;
  /** Undefined while a pool that was loaded before is not. */
  readonly #pools = new Map<string, LoadedPool | undefined>();

  constructor(options: PurgerOptions) {
    this.#options = options;
  }

  /** Call after each load. The first resolves once the files that this controller found at its start are purged. */
  async attachReplica(pool: string, replica: Replica): Promise<void> {
    if (replica.store.inode === undefined) return;
    const isFirstLoad = !this.#pools.has(pool);
    const loaded: LoadedPool = { replica };
    this.#pools.set(pool, loaded);
    replica.closed.addEventListener("abort", () => this.#pools.set(pool, undefined));
    this.startPurgeIfDue(pool);
    if (isFirstLoad) await loaded.job;
  }

  /** Call when the pool's host has ended. */
  removePool(pool: string): void {
    this.#pools.delete(pool);
  }

  /** Call periodically. */
  startPurgeIfDue(pool: string): void {
    const { clock, checkpoints } = this.#options;
    const loaded = this.#pools.get(pool);
    const position = loaded?.replica.state.tenantErasures.lastErasedPosition ?? 0;
    if (loaded === undefined || loaded.job !== undefined || position <= (loaded.purgedPosition ?? 0)) return;
    if (clock.monotonicMs() < (loaded.retryAt ?? 0)) return;

    const purge = async (): Promise<void> => {
      const path = checkpoints.getStorePath(pool);
      loaded.purgedPosition ??= readPurgedPosition(path);
      if (loaded.purgedPosition < position) await this.#purgeReplica(loaded.replica, path, position);
      [loaded.purgedPosition, loaded.retryAt] = [position, undefined];
    };
    loaded.job = purge()
      .catch((error: unknown) => {
        if (loaded.replica.closed.aborted) return;
        loaded.retryAt = clock.monotonicMs() + RETRY_MS;
        this.#reportFailure(pool, error);
      })
      .finally(() => (loaded.job = undefined));
  }

  /** Call periodically. */
  startRetentionPurgeIfDue(pool: string): void {
    const loaded = this.#pools.get(pool);
    if (loaded === undefined || loaded.job !== undefined) return;
    if (this.#options.clock.monotonicMs() < (loaded.retentionPurgeAt ?? 0)) return;
    this.purgeExpiredContent(pool).catch((error: unknown) => {
      if (!loaded.replica.closed.aborted) this.#reportFailure(pool, error);
    });
  }

  /** Purges the store of content that retention has removed, as far as its checkpoint has reached. */
  async purgeExpiredContent(pool: string): Promise<void> {
    const { clock, checkpoints } = this.#options;
    const loaded = this.#pools.get(pool);
    if (loaded === undefined) return;
    while (loaded.job !== undefined) await loaded.job;
    const { store, state, closed: signal } = loaded.replica;
    const { startPosition, expiredPosition } = state.retention;
    const position = Math.max(startPosition, expiredPosition);
    if (position <= (loaded.expiredPosition ?? 0) || store.head.position < position) return;
    const startedAt = clock.monotonicMs();
    const purge = async (): Promise<void> => {
      const path = checkpoints.getStorePath(pool);
      await purgeStore({ store, path, clock, position: readPurgedPosition(path), signal });
      loaded.expiredPosition = position;
    };
    const purged = purge().finally(() => {
      const now = clock.monotonicMs();
      loaded.retentionPurgeAt = now + Math.max(MIN_RETENTION_COOLDOWN_MS, RETENTION_COOLDOWN_RATIO * (now - startedAt));
      loaded.job = undefined;
    });
    loaded.job = purged.catch(() => {});
    await purged;
  }

  /**
   * Advances the purge for an erasure whose payloads the ledger no longer has. `isLoading` is false if this controller
   * is unable to load the pool.
   */
  pollPurge(pool: string, range: ErasedRange, isLoading: boolean): PurgeStatus {
    try {
      return this.#advancePurge(pool, range, isLoading);
    } catch (error) {
      this.#reportFailure(pool, error);
      return "failed";
    }
  }

  #reportFailure(pool: string, error: unknown): void {
    const message = "erased or expired content cannot be removed from the projections; this is retried";
    this.#options.faults.reportFault("projections_unpurged", message, { pool, error });
  }

  #advancePurge(pool: string, range: ErasedRange, isLoading: boolean): PurgeStatus {
    const path = this.#options.checkpoints.getStorePath(pool);
    if (!isNamedFile(path)) return "purged";
    this.startPurgeIfDue(pool);
    const loaded = this.#pools.get(pool);
    if (loaded?.retryAt !== undefined && loaded.job === undefined) return "failed";
    if (loaded === undefined ? isLoading : (loaded.purgedPosition ?? 0) < range.position) return "purging";
    // A running `projections rebuild` may have read the content before its removal.
    if (!tryDeleteRebuildFiles(path)) return "purging";
    if (loaded === undefined) deleteUnpurgedStore(path, range);
    else deleteReplacementFiles(path);
    deleteAbandonedStores(path, range);
    return "purged";
  }

  async #purgeReplica(replica: Replica, path: string, position: number): Promise<void> {
    const { store, state, closed: signal } = replica;
    // The checkpoint deletes the payloads. A leader's state can be saved only while all of its events are durable.
    for (; store.head.position < position; signal.throwIfAborted()) {
      const isDurable = state.progress.position === replica.head.position;
      if (isDurable && store.savedPosition < position && !replica.beginSave())
        throw new Error("the projections cannot be saved");
      await sleep(this.#options.clock, SAVE_POLL_MS, signal);
    }
    await replica.discardRebuild();
    signal.throwIfAborted();
    deleteReplacementFiles(path);
    tryDeleteRebuildFiles(path);
    deleteAbandonedStores(path, { position, lastPosition: state.tenantErasures.lastErasedPosition });
    await purgeStore({ store, path, clock: this.#options.clock, position, signal });
  }
}
