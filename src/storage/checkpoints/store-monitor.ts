// Decides when a served store has to be replaced: it is partial, was deleted or is corrupt, or a rebuilt one is ready.
import type { PoolState } from "../../../projections/pool-state.ts";
import { BackgroundRebuild } from "./background-rebuild.ts";
import type { RebuildCallbacks } from "./background-rebuild.ts";
import { getInode } from "./directory.ts";
import { describeRebuild } from "./opening.ts";
import type { SchedulerOptions } from "./scheduler.ts";
import { scrubPeriodically } from "./scrubber.ts";
import { isCorruptStoreError } from "./store.ts";
import type { CheckpointStore } from "./store.ts";
import { hasRebuiltStore } from "./swap.ts";

export interface MonitorOptions extends Pick<SchedulerOptions, "report">, Pick<RebuildCallbacks, "replayInto"> {
  /** Rebuilds with the same key run one at a time. */
  readonly queueKey: object;
  readonly state: PoolState;
  readonly store: CheckpointStore;
  /** Returns the store's current path. */
  readonly getPath: () => string;
  readonly onCorrupt: () => void;
  /** Aborts just before the store is closed. */
  readonly closed: AbortSignal;
}

export class StoreMonitor {
  readonly #options: MonitorOptions;
  readonly #rebuild: BackgroundRebuild;
  #isSuperseded = false;

  constructor(options: MonitorOptions) {
    const { store, replayInto, report, closed } = (this.#options = options);
    this.#rebuild = new BackgroundRebuild(options.queueKey, {
      replayInto,
      onPublished: () => (this.#isSuperseded = true),
      onError: (error) => report?.("projections_unsaved", "the projections cannot be rebuilt", error),
    });
    closed.addEventListener("abort", () => void this.#rebuild.stop());
    void scrubPeriodically(
      () => store.checkRows(),
      (error) => this.#handleScrubError(error),
      closed,
    );
  }

  /** Whether the pool has to be loaded again. */
  get isSuperseded(): boolean {
    return this.#isSuperseded;
  }

  /** Updates and returns `isSuperseded`. Starts a rebuild if the store is partial or was deleted. */
  checkSuperseded(): boolean {
    const { getPath, report, closed } = this.#options;
    if (closed.aborted || this.#isSuperseded) return this.#isSuperseded;
    try {
      const path = getPath();
      this.#isSuperseded = hasRebuiltStore(path);
      if (!this.#isSuperseded) this.#updateRebuild(path);
    } catch (error) {
      report?.("projections_unsaved", "the projections directory cannot be used", error);
    }
    return this.#isSuperseded;
  }

  async discardRebuild(): Promise<void> {
    if (!this.#options.closed.aborted) await this.#rebuild.discard(this.#options.getPath());
  }

  #updateRebuild(path: string): void {
    const [rebuild, { state, store, report }] = [this.#rebuild, this.#options];
    // A deleted file stays readable while it is open, so the pool is served meanwhile.
    const isDeleted = getInode(path) !== store.inode;
    if (!isDeleted && !state.history.isPartial) {
      // A trim has passed the missing rows. If this fails, the next load deletes the file.
      if (rebuild.isStarted) rebuild.discard(path).catch(() => {});
      return;
    }
    // During an erasure, a replay could still read the tenant's content from the ledger.
    if (!rebuild.canStart || state.retention.listPendingRemovals().some(({ type }) => type === "TenantErased")) return;
    if (isDeleted) report?.("projections_rebuilt", describeRebuild("were deleted"));
    rebuild.start(path);
  }

  #handleScrubError(error: unknown): void {
    // Any other error says nothing about the store, and the next pass may succeed.
    if (!isCorruptStoreError(error)) return;
    this.#options.report?.("projections_rebuilt", describeRebuild("are corrupt"), error);
    this.#isSuperseded = true;
    this.#options.onCorrupt();
  }
}
