// Projections are tables of JSON rows with dirty tracking. A checkpoint writes only the dirty rows, so its cost is
// proportional to the changes since the last one. Rings and other indexes are rebuilt from the rows.
import type { ExecutionStatus } from "../src/events/catalog.ts";
import { reallocateCollection } from "../src/platform/collections/reallocate.ts";
import type { Execution } from "./executions.ts";
import type { GreatestIdRow } from "./greatest-ids.ts";
import { InvariantError } from "./invariant.ts";

/** The snapshot from which a store was created. The store lacks the history rows up to its position. */
export interface MissingHistory {
  readonly position: number;
  readonly at: number;
  readonly greatestIds: readonly GreatestIdRow[];
}

/** Read access to the last checkpoint. */
export interface Checkpoint {
  readonly missingHistory?: MissingHistory | undefined;
  listRows(table: string): Iterable<unknown>;
  getRow(table: string, key: string): unknown;
  /** The next few keys that begin with `prefix` and come after the key `after`, in order. */
  listKeys(table: string, prefix: string, after: string): string[];
  /** Unfinished executions, oldest first. */
  listLiveExecutions(): Iterable<Execution>;
  /** The latest execution with this id, which may have been trimmed. */
  getExecution(tenantId: string, executionId: string): Execution | undefined;
  /** Undefined unless the store has a version that is not in its file yet. */
  getUnwrittenExecution(tenantId: string, executionId: string): Execution | undefined;
  /** Takes submit positions, and throws if the checkpoint lacks one. */
  getQueuedExecutions(positions: readonly number[]): Execution[];
  /** Throws unless the payload was live at the checkpoint. */
  getPayload(position: number): string;
}

function throwMissingEvent(position: number): never {
  throw new InvariantError(`no checkpoint contains the event at position ${position}`);
}

export const EMPTY_CHECKPOINT: Checkpoint = {
  listRows: () => [],
  getRow: () => undefined,
  listKeys: () => [],
  listLiveExecutions: () => [],
  getExecution: () => undefined,
  getUnwrittenExecution: () => undefined,
  getQueuedExecutions: (positions) => positions.map(throwMissingEvent),
  getPayload: throwMissingEvent,
};

export interface ChangeSource {
  readonly name: string;
  /** Rows changed since the last checkpoint, by key; `undefined` for a deleted one. */
  listChanges(): Iterable<[key: string, row: unknown]>;
  readonly changeCount: number;
  /** The row count, for a table that is loaded completely. */
  readonly size?: number;
  /** Whether its rows are `HistoryRow`s. */
  readonly isHistory?: boolean;
  markStored(): void;
}

/** No id contains a control character, so keys cannot collide, and keys with a common prefix sort together. */
export const KEY_SEPARATOR = "\n";

export function joinKey(first: string, second: string): string {
  return first + KEY_SEPARATOR + second;
}

/** A table whose rows are all in memory. */
export class Table<Row, Key extends string | number = string> implements ChangeSource {
  readonly name: string;
  #rows = new Map<Key, Row>();
  /**
   * For each dirty key, whether the checkpoint has it. A row added and deleted between two checkpoints is not written.
   */
  #changed = new Map<Key, boolean>();

  constructor(name: string) {
    this.name = name;
  }

  get size(): number {
    return this.#rows.size;
  }

  get changeCount(): number {
    return this.#changed.size;
  }

  get(key: Key): Row | undefined {
    // Avoids hashing `key`, because most pools have no pauses, throttles or faults.
    return this.#rows.size === 0 ? undefined : this.#rows.get(key);
  }

  values(): IterableIterator<Row> {
    return this.#rows.values();
  }

  put(key: Key, row: Row): void {
    if (!this.#changed.has(key)) this.#changed.set(key, this.#rows.has(key));
    this.#rows.set(key, row);
  }

  /** Call after an existing row was mutated. */
  markDirty(key: Key): void {
    if (!this.#changed.has(key)) this.#changed.set(key, true);
  }

  delete(key: Key): void {
    if (!this.#rows.delete(key)) return;
    if (this.#changed.get(key) === false) this.#changed.delete(key);
    else this.#changed.set(key, true);
  }

  *listChanges(): Generator<[string, unknown]> {
    for (const key of this.#changed.keys()) yield [String(key), this.#rows.get(key)];
  }

  markStored(): void {
    this.#changed = new Map();
  }

  reallocate(): void {
    this.#changed = reallocateCollection(this.#changed);
    this.#rows = reallocateCollection(this.#rows);
  }
}

/**
 * A table of any size. A row is evicted after one full checkpoint interval without a change, by which
 * time the store has written the checkpoint that contains it.
 */
export class ColdTable<Row> implements ChangeSource {
  readonly name: string;
  readonly #checkpoint: Checkpoint;
  #changed = new Map<string, Row | undefined>();
  #changedBefore = new Map<string, Row | undefined>();

  constructor(name: string, checkpoint: Checkpoint) {
    this.name = name;
    this.#checkpoint = checkpoint;
  }

  get changeCount(): number {
    return this.#changed.size;
  }

  get(key: string): Row | undefined {
    const row = this.#changed.get(key);
    if (row !== undefined || this.#changed.has(key)) return row;
    if (this.#changedBefore.has(key)) return this.#changedBefore.get(key);
    return this.#checkpoint.getRow(this.name, key) as Row | undefined;
  }

  /** Includes every key with `prefix` that has a row at the first `next()`. Keys may repeat, or have no row. */
  *scanKeys(prefix: string): Generator<string> {
    yield* [...this.#changedBefore.keys(), ...this.#changed.keys()].filter((key) => key.startsWith(prefix));
    for (let keys = [prefix]; (keys = this.#checkpoint.listKeys(this.name, prefix, keys.at(-1)!)).length > 0;)
      yield* keys;
  }

  put(key: string, row: Row): void {
    this.#changed.set(key, row);
  }

  delete(key: string): void {
    this.#changed.set(key, undefined);
  }

  listChanges(): Iterable<[string, unknown]> {
    return this.#changed;
  }

  markStored(): void {
    [this.#changedBefore, this.#changed] = [this.#changed, new Map()];
  }
}

/** Times are of the submit, in epoch milliseconds; `since` is included and `until` is not. */
export interface ExecutionFilter {
  readonly tenantId: string | undefined;
  readonly status: ExecutionStatus | undefined;
  readonly since: number | undefined;
  readonly until: number | undefined;
  readonly pipeline?: string | undefined;
  readonly instance?: string | undefined;
  readonly parentExecutionId?: string | undefined;
  readonly isNewestFirst?: boolean | undefined;
  /** The list continues after this position, in its own order. 0 starts it. */
  readonly afterPosition: number;
}

/** The lists that grow with history, and so are read from a checkpoint. */
export interface CheckpointLists {
  listRowsByPrefix<Row>(table: string, prefix: string, after: string): Iterable<Row>;
  /** A number is a position that the search has passed without a match. */
  listExecutions(filter: ExecutionFilter): Iterable<Execution | number>;
}
