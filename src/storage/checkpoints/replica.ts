// A pool's projections, kept up to date with its ledger: a checkpoint, plus the events after it.
import { foldEvent } from "../../../projections/fold.ts";
import { measureString } from "../../../projections/footprints.ts";
import { PoolState } from "../../../projections/pool-state.ts";
import { decodeCommit } from "../ledger/chain.ts";
import type { LedgerEvent } from "../ledger/chain.ts";
import { measureFacts } from "../ledger/facts.ts";
import { BrokenChainError, toHead } from "../ledger/ledger.ts";
import { readEvents } from "../ledger/lookups.ts";
import type { Commit, Head, Ledger } from "../ledger/ledger.ts";
import { MissingPayloads } from "../ledger/missing-payloads.ts";
import { getRefillPath } from "./background-rebuild.ts";
import { getHeapLimitBytes, MemoryBudget } from "./memory-budget.ts";
import { createStore, resumeStore } from "./opening.ts";
import type { LoadState } from "./opening.ts";
import { runReplayThread } from "./replay-jobs.ts";
import { CheckpointScheduler } from "./scheduler.ts";
import type { SaveMode, SchedulerOptions } from "./scheduler.ts";
import { checkRecordedDigest, findLostPayload, LostPayloadError } from "./seeds.ts";
import type { SeedOptions } from "./seeds.ts";
import { ROWS_PER_BLOCK } from "./staged-executions.ts";
import { StoreMonitor } from "./store-monitor.ts";
import { CheckpointStore, isNamedFile } from "./store.ts";
import { flushStoreLog, swapInRebuiltStore } from "./swap.ts";

/** This many recently finished executions stay in memory, because their results are often requested immediately. */
const UNSTAGED_EXECUTIONS = 128;
/** The heap size of the changes of a typical event, without its payload. */
const BYTES_PER_EVENT = 400;

export interface ReplicaOptions extends SchedulerOptions {
  readonly ledger: Ledger;
  /** With it, a background rebuild runs on a thread. */
  readonly ledgerLocation?: string | undefined;
  readonly pool: string;
  readonly path: string;
  /** Returns the store's current path, which may differ from `path` after its directory was deleted. */
  readonly relocate?: (() => string) | undefined;
  readonly signal?: AbortSignal | undefined;
}

export interface ReplayOptions extends SeedOptions, Pick<ReplicaOptions, "path" | "memory"> {
  readonly onProgress?: ((position: number) => void) | undefined;
}

/** Not a failure: a rebuilt store is ready. The in-memory state may be what was wrong, so the pool must be reloaded. */
export class StoreRebuiltError extends Error {
  override readonly name = "StoreRebuiltError";

  constructor() {
    super("the projections were rebuilt, and are being loaded");
  }
}

export class Replica {
  readonly state: PoolState;
  readonly store: CheckpointStore;
  readonly #options: ReplicaOptions;
  readonly #closed = new AbortController();
  readonly #scheduler: CheckpointScheduler;
  readonly #missingPayloads = new MissingPayloads();
  /** Only for a served store in a file. */
  #monitor: StoreMonitor | undefined;
  #head: Head;
  #isCorrupt = false;

  private constructor(options: ReplicaOptions, store: CheckpointStore) {
    this.#options = options;
    this.store = store;
    const { memory = new MemoryBudget(getHeapLimitBytes()) } = options;
    this.state = new PoolState(store, () => memory.cacheLimitBytes);
    this.#head = this.store.head;
    this.#scheduler = new CheckpointScheduler(this.state, this.store, { ...options, memory });
    this.#closed.signal.addEventListener("abort", memory.track(this.state));
  }

  /**
   * Resumes from the stored checkpoint if it is valid and in the retained history. Otherwise it starts from the newest
   * usable snapshot, and rebuilds the missing history rows in the background.
   */
  static async load(options: ReplicaOptions): Promise<Replica> {
    const { path } = options;
    const loadState = Replica.#createLoader(options, (replica) => replica.catchUp());
    // An in-memory store could not be swapped for a complete one.
    if (!isNamedFile(path)) return createStore(options, "start", loadState);
    swapInRebuiltStore(path);
    let replica = await resumeStore(options, loadState);
    if (!replica?.state.history.isPartial) CheckpointStore.delete(getRefillPath(path));
    replica ??= await createStore(options, "nearest", loadState);
    replica.#startMonitor();
    return replica;
  }

  /** Folds the whole retained history into a new store, and saves the final state. */
  static replay(options: ReplayOptions): Promise<Replica> {
    return createStore(options, "start", Replica.#createSavingLoader(options));
  }

  /** Starts from the nearest snapshot, and so lacks the history rows before that. Call `save` before a listing. */
  static replayTo(
    options: ReplayOptions & { readonly until: number },
    foldTail = (replica: Replica): Promise<void> => replica.#replay(options),
  ): Promise<Replica> {
    return createStore(options, "nearest", Replica.#createLoader(options, foldTail));
  }

  /** Like `replay`, but continues the store that an interrupted call left at `path`, and leaves it ready to publish. */
  static async rebuild(options: ReplayOptions): Promise<void> {
    const resumed = await resumeStore(options, Replica.#createSavingLoader(options));
    (resumed ?? (await Replica.replay(options))).close();
    await flushStoreLog(options.path, options.signal);
  }

  static #createSavingLoader(options: ReplayOptions): LoadState<Replica> {
    return Replica.#createLoader(options, async (replica) => {
      await replica.#replay(options);
      replica.save();
    });
  }

  static #createLoader(
    options: ReplicaOptions & SeedOptions,
    foldTail: (replica: Replica) => Promise<void>,
  ): LoadState<Replica> {
    return async (store, snapshot) => {
      const replica = new Replica(options, store);
      try {
        await foldTail(replica);
        if (snapshot !== undefined) checkRecordedDigest(replica.state, snapshot);
        if (options.until === undefined) await replica.#checkLivePayloads(foldTail);
        return replica;
      } catch (error) {
        replica.close();
        throw error;
      }
    };
  }

  /** The last event that is known to be in the ledger. A leader's `state` is ahead of it during an append. */
  get head(): Head {
    return this.#head;
  }

  get ledger(): Ledger {
    return this.#options.ledger;
  }

  /** Aborts just before the store is closed. */
  get closed(): AbortSignal {
    return this.#closed.signal;
  }

  async catchUp(): Promise<void> {
    const { ledger, pool, signal } = this.#options;
    for await (const commit of ledger.read(pool, this.#head.position)) {
      this.apply(commit);
      if (signal?.aborted) return;
    }
    await this.checkMissingPayloads();
  }

  /** Throws unless the ledger records the removal of each payload that a folded event lacked. */
  async checkMissingPayloads(): Promise<void> {
    try {
      await this.#missingPayloads.checkAgainstLedger(this.#options.ledger, this.#options.pool, this.#head.position);
    } catch (error) {
      // A load from a checkpoint after that event would not detect it again.
      this.#isCorrupt ||= error instanceof BrokenChainError;
      throw error;
    }
  }

  /** Folds a commit that was read from the ledger. */
  apply(commit: Commit): void {
    this.applyEvents(decodeCommit(commit, this.#head));
  }

  /** Folds verified events, which may be part of a commit. */
  applyEvents(events: readonly LedgerEvent[]): void {
    this.foldEvents(events);
    if (this.#scheduler.isDueAt(this.#head)) this.#scheduler.trySave(this.#head, "beginSave");
    else this.stage();
  }

  /** Like `applyEvents`, but the caller saves. */
  foldEvents(events: readonly LedgerEvent[]): void {
    for (const event of events) {
      this.#missingPayloads.observe(event);
      foldEvent(this.state, event, event);
    }
    this.#head = toHead(events.at(-1) ?? this.#head);
    this.#scheduler.countChanges(
      events.length * BYTES_PER_EVENT,
      events.map(({ payload }) => payload),
    );
  }

  get needsStaging(): boolean {
    return this.#stageableCount > 0;
  }

  /** Serializes part of the next checkpoint in advance. Call it between commits, when no request is pending. */
  stage(): void {
    if (!this.needsStaging) return;
    this.store.stage(this.state, this.#stageableCount);
    this.state.reallocateIfDue();
  }

  /** Records that `commit`, which is already folded into `state`, has been appended. */
  advance(commit: Commit): void {
    this.#head = toHead(commit);
    this.state.payloads.durablePosition = commit.position;
    this.#scheduler.countChanges(measureFacts(commit, measureString), commit.payloads);
  }

  get isSaveDue(): boolean {
    return this.#monitor?.isSuperseded === true || this.#scheduler.isDueAt(this.#head);
  }

  /** Call at the end of a leader's iteration, when no work is in progress: it may throw `StoreRebuiltError`. */
  saveIfDue(): void {
    if (this.#monitor?.isSuperseded) throw new StoreRebuiltError();
    if (this.isSaveDue) this.#scheduler.trySave(this.#head, "beginSave");
  }

  /** Begins a checkpoint, unless the previous one is still being written or this one can be deferred. */
  saveSoon(poolCount = 1): void {
    if (this.#scheduler.shouldDefer(poolCount)) this.checkSuperseded();
    else this.#saveChanges("beginSave");
  }

  /** Begins a checkpoint, unless the last one is still being written. Returns false on a full disk. */
  beginSave(): boolean {
    return this.store.isWriting || this.#saveChanges("beginSave");
  }

  /** Brings the store up to date with `state`, or throws. */
  save(): void {
    if (this.store.head.position !== this.#head.position) this.#scheduler.save(this.#head, "save");
  }

  /** Returns whether the store is up to date with `state`. On a full disk the changes stay in memory. */
  trySave(): boolean {
    return this.#saveChanges("save");
  }

  /** Whether a rebuilt store is ready for the next `load`. Starts a rebuild if the store is partial or was deleted. */
  checkSuperseded(): boolean {
    return this.#monitor?.checkSuperseded() ?? false;
  }

  /** Stops a background rebuild and deletes its file, which has payloads. It starts again when no erasure is pending. */
  async discardRebuild(): Promise<void> {
    await this.#monitor?.discardRebuild();
  }

  close(): void {
    this.#closed.abort();
    this.#scheduler.releaseMemory();
    this.store.close();
    if (this.#isCorrupt) CheckpointStore.delete(this.#options.path);
    this.#isCorrupt = false;
  }

  get #stageableCount(): number {
    const count = this.state.executions.flushableCount - UNSTAGED_EXECUTIONS;
    return count - (count % ROWS_PER_BLOCK);
  }

  #startMonitor(): void {
    const { ledger, ledgerLocation, pool, memory, report, relocate } = this.#options;
    const { state, store, closed } = this;
    this.#monitor = new StoreMonitor({
      queueKey: ledger,
      state,
      store,
      closed,
      report,
      getPath: () => relocate?.() ?? this.#options.path,
      replayInto: (path, signal) =>
        ledgerLocation === undefined
          ? Replica.rebuild({ ledger, pool, path, signal, memory })
          : runReplayThread({ ledgerLocation, pool, job: { type: "rebuild", path } }, signal),
      onCorrupt: () => (this.#isCorrupt = true),
    });
  }

  async #replay({ ledger, pool, until, signal, onProgress }: ReplayOptions): Promise<void> {
    for await (const events of readEvents(ledger, pool, this.#head, until)) {
      signal?.throwIfAborted();
      this.foldEvents(events);
      // Unlike a served pool, a replay fails if the store cannot be written.
      if (this.isSaveDue) this.#scheduler.save(this.#head, "beginSave");
      else this.stage();
      onProgress?.(this.#head.position);
    }
    if (until === undefined) await this.checkMissingPayloads();
  }

  /** A removal follows the release of its payload, so one that is still live after another `foldTail` is lost. */
  async #checkLivePayloads(foldTail: (replica: Replica) => Promise<void>): Promise<void> {
    let previous: number | undefined;
    for (let position; (position = findLostPayload(this.state, this.store)) !== undefined; previous = position) {
      this.#options.signal?.throwIfAborted();
      if (position === previous) throw new LostPayloadError(position);
      await foldTail(this);
      this.save();
    }
  }

  #saveChanges(mode: SaveMode): boolean {
    this.checkSuperseded();
    if (this.store.head.position !== this.#head.position) return this.#scheduler.trySave(this.#head, mode);
    // An idle pool evicts the rows that it cached in case they changed again.
    this.state.markStored();
    return true;
  }
}
