// Decides when a pool's projections are checkpointed, and handles a store that cannot be written.
import { measureString } from "../../../projections/footprints.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Head } from "../ledger/ledger.ts";
import type { MemoryBudget } from "./memory-budget.ts";
import { isCorruptStoreError } from "./store.ts";
import type { CheckpointStore } from "./store.ts";

/**
 * These bound how long serializing a checkpoint blocks the event loop, and how much a restart replays. With lower
 * limits, a busy pool would rewrite its tenants' rotation and usage rows more often.
 */
const CHECKPOINT_ROWS = 32_000;
const CHECKPOINT_EVENTS = 100_000;
const CHECKPOINT_BYTES = 16 * 1024 * 1024;
/** With many tenants, a checkpoint is mostly rotation and usage rows, which the next one would overwrite. */
const DEFERRAL_ROW_COUNT = 4_096;
const MAX_DEFERRALS = 2;
/** Every checkpoint costs a transaction, so a controller with many pools checkpoints each less often. */
const POOLS_PER_DEFERRAL = 250;

export type SaveMode = "save" | "beginSave";

export interface SchedulerOptions {
  /** By default a replica has the whole heap of its thread. */
  readonly memory?: MemoryBudget | undefined;
  /** Called for checkpoint file errors from which the replica recovers by itself. */
  readonly report?: (kind: "projections_unsaved" | "projections_rebuilt", message: string, error?: unknown) => void;
  readonly onSaveRecovered?: () => void;
}

export class CheckpointScheduler {
  readonly #state: PoolState;
  readonly #store: CheckpointStore;
  readonly #options: SchedulerOptions;
  #payloadBytes = 0;
  /** The heap size of the events since the last checkpoint, which bounds that of the rows that they changed. */
  #unsavedBytes = 0;
  #deferralCount = 0;
  /** The position at which the last save failed. Undefined after a successful save. */
  #failedAt: number | undefined;

  constructor(state: PoolState, store: CheckpointStore, options: SchedulerOptions) {
    this.#state = state;
    this.#store = store;
    this.#options = options;
  }

  countChanges(factBytes: number, payloads: readonly (string | undefined)[]): void {
    const payloadBytes = payloads.reduce((sum, payload) => sum + measureString(payload), 0);
    const bytes = factBytes + payloadBytes;
    this.#payloadBytes += payloadBytes;
    this.#unsavedBytes += bytes;
    this.#options.memory?.addUnsaved(bytes);
  }

  /** Removes the unsaved changes from the memory budget. */
  releaseMemory(): void {
    this.#options.memory?.addUnsaved(-this.#unsavedBytes);
    this.#unsavedBytes = 0;
  }

  isDueAt({ position }: Head): boolean {
    // A failed save costs as much as a successful one, so retry only after `CHECKPOINT_EVENTS` more events.
    if (this.#failedAt !== undefined) return position - this.#failedAt >= CHECKPOINT_EVENTS;
    const fillRatio = Math.max(
      // A restart could not resume from a standby's checkpoint that a trim has passed.
      Number(this.#store.savedPosition < this.#state.retention.startPosition),
      this.#state.changeCount / CHECKPOINT_ROWS,
      (position - this.#store.savedPosition) / CHECKPOINT_EVENTS,
      this.#payloadBytes / CHECKPOINT_BYTES,
      this.#unsavedBytes && (this.#options.memory?.getUnsavedRatio(this.#unsavedBytes) ?? 0),
    );
    // A new checkpoint blocks on the pending one. At twice the limit it must, or a slow disk would exhaust the heap.
    return fillRatio >= 2 || (fillRatio >= 1 && !this.#store.isWriting);
  }

  /** Whether a periodic checkpoint is deferred to the next interval. */
  shouldDefer(poolCount: number): boolean {
    const limit = Math.max(
      this.#state.changeCount >= DEFERRAL_ROW_COUNT ? MAX_DEFERRALS : 0,
      Math.floor(poolCount / POOLS_PER_DEFERRAL),
    );
    return this.#store.isWriting || this.#deferralCount++ < limit;
  }

  save(head: Head, mode: SaveMode): void {
    this.#store[mode](this.#state, head);
    this.#payloadBytes = this.#deferralCount = 0;
    if (this.#failedAt !== undefined) this.#options.onSaveRecovered?.();
    this.#failedAt = undefined;
    this.releaseMemory();
  }

  /** Returns false on a full disk. The changes then stay in memory. */
  trySave(head: Head, mode: SaveMode): boolean {
    try {
      this.save(head, mode);
      return true;
    } catch (error) {
      if (isCorruptStoreError(error)) throw error;
      if (this.#failedAt === undefined)
        this.#options.report?.("projections_unsaved", "the projections cannot be saved", error);
      this.#failedAt = head.position;
      return false;
    }
  }
}
