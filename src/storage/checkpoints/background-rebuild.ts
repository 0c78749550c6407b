// Builds a complete store next to one that is being served and is partial or was deleted, and publishes it for a swap.
// The new file is an ordinary store, so a rebuild continues from its checkpoint after a restart.
import { getBackoffMs, systemClock } from "../../platform/clock.ts";
import { CheckpointStore } from "./store.ts";
import { publishRebuiltStore } from "./swap.ts";

const FIRST_RETRY_MS = 1_000;
const MAX_RETRY_MS = 600_000;

/** The rebuilds of a controller run one at a time, because each has a second copy of its pool's state in memory. */
const lastRebuilds = new WeakMap<object, Promise<void>>();

export function getRefillPath(path: string): string {
  return `${path}.refill`;
}

export interface RebuildCallbacks {
  /** Brings the store at `path` up to the ledger's head, and closes it. */
  readonly replayInto: (path: string, signal: AbortSignal) => Promise<unknown>;
  readonly onPublished: () => void;
  readonly onError: (error: unknown) => void;
}

export class BackgroundRebuild {
  readonly #queueKey: object;
  readonly #callbacks: RebuildCallbacks;
  /** Set from `start` until the rebuild has ended. */
  #abortController: AbortController | undefined;
  /** The replay, once it is no longer queued. */
  #running = Promise.resolve();
  #failureCount = 0;
  #retryAt = 0;

  /** `queueKey` is an object that all pools of the controller share. */
  constructor(queueKey: object, callbacks: RebuildCallbacks) {
    this.#queueKey = queueKey;
    this.#callbacks = callbacks;
  }

  get isStarted(): boolean {
    return this.#abortController !== undefined;
  }

  /** False during a rebuild, and during the backoff after a failed one. */
  get canStart(): boolean {
    return !this.isStarted && systemClock.monotonicMs() >= this.#retryAt;
  }

  /** `path` is that of the store to replace. */
  start(path: string): void {
    const { signal } = (this.#abortController = new AbortController());
    const run = (): Promise<void> | undefined =>
      signal.aborted ? undefined : (this.#running = this.#run(path, signal));
    lastRebuilds.set(this.#queueKey, Promise.resolve(lastRebuilds.get(this.#queueKey)).then(run));
  }

  /** Resolves once the file is closed. */
  stop(): Promise<void> {
    this.#abortController?.abort();
    this.#abortController = undefined;
    return this.#running;
  }

  /** Stops the rebuild and deletes its progress. */
  async discard(path: string): Promise<void> {
    this.#retryAt = Infinity;
    try {
      await this.stop();
      CheckpointStore.delete(getRefillPath(path));
    } finally {
      this.#retryAt = 0;
    }
  }

  async #run(path: string, signal: AbortSignal): Promise<void> {
    try {
      await this.#callbacks.replayInto(getRefillPath(path), signal);
      signal.throwIfAborted();
      publishRebuiltStore(getRefillPath(path), path);
      this.#callbacks.onPublished();
    } catch (error) {
      if (signal.aborted) return;
      this.#retryAt = systemClock.monotonicMs() + getBackoffMs(++this.#failureCount, FIRST_RETRY_MS, MAX_RETRY_MS);
      this.#callbacks.onError(error);
    }
    this.#abortController = undefined;
  }
}
