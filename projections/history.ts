// History rows: finished executions, and the other rows whose number grows with the history. Each has the position of
// the event that produced it, and is invisible once a trim has passed that position. No fold may depend on one.
import { GREATEST_IDS_TABLE, GreatestIds } from "./greatest-ids.ts";
import type { Retention } from "./retention.ts";
import { ColdTable } from "./tables.ts";
import type { ChangeSource, Checkpoint } from "./tables.ts";

export type HistoryRow<Value = unknown> = readonly [position: number, value: Value];

/** Which history rows the store has. */
export class History {
  readonly greatestIds: GreatestIds;
  readonly #checkpoint: Checkpoint;
  readonly #retention: Retention;
  readonly #progress: { readonly position: number };
  readonly #greatestMissingIds: GreatestIds;

  constructor(checkpoint: Checkpoint, retention: Retention, progress: { readonly position: number }) {
    this.greatestIds = new GreatestIds(checkpoint.listRows(GREATEST_IDS_TABLE));
    this.#checkpoint = checkpoint;
    this.#retention = retention;
    this.#progress = progress;
    this.#greatestMissingIds = new GreatestIds(checkpoint.missingHistory?.greatestIds ?? []);
  }

  /** The position of the last folded event. */
  get position(): number {
    return this.#progress.position;
  }

  /** Whether the store was created from a snapshot, and lacks rows that would be visible. */
  get isPartial(): boolean {
    return !this.isTrimmed(this.#checkpoint.missingHistory?.position ?? 0);
  }

  isTrimmed(position: number): boolean {
    return position <= this.#retention.startPosition;
  }

  /** Whether a missing row may be that of this execution, joined submit or state write. */
  mayLackId(tenantId: string, id: string): boolean {
    return this.isPartial && this.#greatestMissingIds.mayInclude(tenantId, id);
  }

  /** Whether a missing execution may have been submitted after `afterPosition`, and at or after the time `since`. */
  mayLackSubmits(afterPosition: number, since = 0): boolean {
    const { position = 0, at = 0 } = this.#checkpoint.missingHistory ?? {};
    return this.isPartial && afterPosition < position && since <= at;
  }

  /**
   * By default a snapshot omits the table's rows. `isInSnapshot` selects those that a pool needs in order to run at
   * all; `at` is the snapshot's time.
   */
  createTable<Value>(name: string, isInSnapshot?: (value: Value, at: number) => boolean): HistoryTable<Value> {
    return new HistoryTable(new ColdTable(name, this.#checkpoint), this, isInSnapshot);
  }
}

export class HistoryTable<Value> implements ChangeSource {
  readonly name: string;
  readonly isHistory = true;
  readonly isInSnapshot: ((value: Value, at: number) => boolean) | undefined;
  readonly #rows: ColdTable<HistoryRow<Value>>;
  readonly #history: History;

  constructor(rows: ColdTable<HistoryRow<Value>>, history: History, isInSnapshot: HistoryTable<Value>["isInSnapshot"]) {
    this.name = rows.name;
    this.isInSnapshot = isInSnapshot;
    this.#rows = rows;
    this.#history = history;
  }

  get changeCount(): number {
    return this.#rows.changeCount;
  }

  get(key: string): Value | undefined {
    return this.getRow(key)?.[1];
  }

  getRow(key: string): HistoryRow<Value> | undefined {
    const row = this.#rows.get(key);
    return row === undefined || this.#history.isTrimmed(row[0]) ? undefined : row;
  }

  put(key: string, value: Value): void {
    this.#rows.put(key, [this.#history.position, value]);
  }

  delete(key: string): void {
    this.#rows.delete(key);
  }

  listChanges(): Iterable<[string, unknown]> {
    return this.#rows.listChanges();
  }

  markStored(): void {
    this.#rows.markStored();
  }
}
