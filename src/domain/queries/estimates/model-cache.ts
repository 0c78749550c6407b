// Shares a model between reads, so that polling takes a bounded part of the thread however large the pool is.
import type { PoolState } from "../../../../projections/pool-state.ts";

/** A model of at most this many inputs is built again for each read, which makes it a function of the state and time. */
const MAX_UNCACHED_INPUTS = 256;
/** About 100 times what an input costs. */
const REUSE_MS_PER_INPUT = 0.1;
const MAX_REUSE_MS = 1_000;

export interface CachedModel {
  /** The number of tenants, queues and slots that were read to build it. */
  readonly inputCount: number;
  /** Whether the state has changed too much for it, even though it is recent. */
  isOutdated?(): boolean;
}

export class ModelCache<Key extends object, Model extends CachedModel> {
  readonly #entries = new WeakMap<Key, { model: Model; position: number; builtAt: number }>();
  readonly #build: (state: PoolState, now: number, key: Key) => Model;

  constructor(build: (state: PoolState, now: number, key: Key) => Model) {
    this.#build = build;
  }

  /** `key` belongs to `state`, and determines how long the entry is retained. */
  get(state: PoolState, now: number, key: Key): Model {
    const { position } = state.progress;
    const entry = this.#entries.get(key);
    if (entry !== undefined) {
      const { model, builtAt } = entry;
      if (builtAt === now && entry.position === position) return model;
      const reuseMs = Math.min(MAX_REUSE_MS, model.inputCount * REUSE_MS_PER_INPUT);
      const isRecent = model.inputCount > MAX_UNCACHED_INPUTS && now >= builtAt && now < builtAt + reuseMs;
      if (isRecent && !model.isOutdated?.()) return model;
    }
    const model = this.#build(state, now, key);
    this.#entries.set(key, { model, position, builtAt: now });
    return model;
  }
}
