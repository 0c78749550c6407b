// The canonical form of a store's live state, which is what a snapshot contains. It is a function of the events alone:
// checkpoint timing, the heap and the removal of payloads do not change it.
import type { DatabaseSync } from "node:sqlite";
import { measureExecution } from "../../../projections/execution-size.ts";
import { getRequeuedBytes, isWaiting } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { measureInput } from "../../../projections/footprints.ts";
import { GREATEST_IDS_TABLE } from "../../../projections/greatest-ids.ts";
import type { GreatestIdRow } from "../../../projections/greatest-ids.ts";
import { HistoryTable } from "../../../projections/history.ts";
import type { HistoryRow } from "../../../projections/history.ts";
import { CorruptRowError } from "../../../projections/invariant.ts";
import type { LivePayload } from "../../../projections/payloads.ts";
import { PoolState } from "../../../projections/pool-state.ts";
import { joinKey } from "../../../projections/tables.ts";
import type { ChangeSource } from "../../../projections/tables.ts";
import { compareStrings } from "../../platform/collections/ranked-list.ts";
import type { Head } from "../ledger/ledger.ts";
import type { CheckpointSummary } from "./changes.ts";
import { normalizeExecution, serializeRowBlock } from "./execution-row.ts";
import type { StoreEntry } from "./rows.ts";
import { preparePut } from "./stored-executions.ts";
import type { StoredExecutions } from "./stored-executions.ts";
import { preparePayloadWrite, serializePayloadChanges, StoredPayloads } from "./stored-payloads.ts";
import { prepareTableWrite, serializeTableChanges } from "./stored-rows.ts";
import type { StoredRows } from "./stored-rows.ts";

const EXECUTIONS_TABLE = "executions";

/** These follow from the input's size or from the heap layout. */
const DERIVED_FIELDS: ReadonlySet<string> = new Set(["inputBytes", "heapBytes", "requeuedBytes"]);

/** Empty tables, sorted by name. */
function listTables(): ChangeSource[] {
  return new PoolState().tables.toSorted((a, b) => compareStrings(a.name, b.name));
}

function hasInput(table: string): boolean {
  return table === EXECUTIONS_TABLE || table === "schedules";
}

/** The field order of a row depends on whether it was loaded from a checkpoint, which omits undefined fields. */
function toCanonicalEntry({ table, key, row }: StoreEntry): StoreEntry {
  if (Array.isArray(row)) return { table, key, row };
  const [fields, canonical] = [row, {}] as [Record<string, unknown>, Record<string, unknown>];
  const names: string[] = [];
  // Most fields of an execution are undefined, and `Object.entries` would allocate a pair for each.
  for (const name in fields) if (fields[name] !== undefined && !DERIVED_FIELDS.has(name)) names.push(name);
  for (const name of names.sort(compareStrings)) canonical[name] = fields[name];
  return { table, key, row: canonical };
}

/** Tables by name and key, and then the unfinished executions by status and position. A batch may be empty. */
export function* listLiveRows(
  rows: StoredRows,
  executionBatches: Iterable<Execution[]>,
  { at, startPosition }: CheckpointSummary,
): Generator<StoreEntry[]> {
  for (const table of listTables()) {
    if (!(table instanceof HistoryTable)) {
      for (const batch of rows.listBatches(table.name)) yield batch.map(toCanonicalEntry);
    } else if (table.isInSnapshot !== undefined) {
      const isIncluded = ([position, value]: HistoryRow): boolean =>
        position > startPosition && table.isInSnapshot!(value, at);
      for (const batch of rows.listBatches(table.name)) yield batch.filter(({ row }) => isIncluded(row as HistoryRow));
    }
  }
  for (const batch of executionBatches)
    yield batch.map((row) => toCanonicalEntry({ table: EXECUTIONS_TABLE, key: String(row.position), row }));
}

/** The live state and the visible history rows. It always ends with the same key. */
export function* listEntries(
  rows: StoredRows,
  executions: StoredExecutions,
  payloads: StoredPayloads,
  { startPosition }: CheckpointSummary,
): Generator<StoreEntry> {
  for (const { name, isHistory } of listTables()) {
    for (const batch of rows.listBatches(name))
      yield* batch.filter(({ row }) => !isHistory || (row as HistoryRow)[0] > startPosition);
  }
  for (const row of executions.listAll()) {
    if ((row.finishPosition ?? Infinity) > startPosition)
      yield { table: EXECUTIONS_TABLE, key: joinKey(row.tenantId, row.executionId), row };
  }
  for (const row of payloads.list()) yield { table: "payloads", key: String(row.position), row };
  yield { table: "checkpoint", key: "(end)", row: null };
}

/** A queued execution that is read back from the store must have the size with which it was counted. */
function addHeapBytes(execution: Execution): Execution {
  execution.heapBytes = isWaiting(execution.status) ? measureExecution(execution) : undefined;
  execution.requeuedBytes = getRequeuedBytes(execution);
  return execution;
}

/** Fills an empty store, inside its open transaction. Add all payloads first, because input sizes follow from them. */
export class LiveStateImport {
  readonly #tables = new Map(listTables().map((table) => [table.name, table]));
  readonly #payloads: StoredPayloads;
  readonly #writePayloads: ReturnType<typeof preparePayloadWrite>;
  readonly #writeTable: ReturnType<typeof prepareTableWrite>;
  readonly #putExecutions: ReturnType<typeof preparePut>;
  readonly #commit: (head: Head, summary: CheckpointSummary) => void;
  readonly #rowCounts: Record<string, number> = {};
  readonly #greatestIds: GreatestIdRow[] = [];
  #at = 0;

  constructor(database: DatabaseSync, commit: (head: Head, summary: CheckpointSummary) => void) {
    this.#payloads = new StoredPayloads(database);
    this.#writePayloads = preparePayloadWrite(database);
    this.#writeTable = prepareTableWrite(database);
    this.#putExecutions = preparePut(database);
    this.#commit = commit;
  }

  addPayloads(added: readonly LivePayload[]): void {
    this.#writePayloads(serializePayloadChanges({ deletedPositions: [], added }));
  }

  addRows(entries: readonly StoreEntry[]): void {
    for (const [name, group] of Map.groupBy(entries, ({ table }) => table)) {
      const table = this.#tables.get(name);
      const rows = group.map(({ row }) => (hasInput(name) ? this.#addInputBytes(row as Execution) : row));
      if (name === "progress") this.#at = (rows[0] as PoolState["progress"]).at;
      if (name === GREATEST_IDS_TABLE) this.#greatestIds.push(...(rows as GreatestIdRow[]));
      if (name === EXECUTIONS_TABLE)
        this.#putExecutions([serializeRowBlock((rows as Execution[]).map(normalizeExecution).map(addHeapBytes))]);
      else if (table === undefined) throw new CorruptRowError(`the pool state has no table ${JSON.stringify(name)}`);
      else {
        const changes = group.map(({ key }, index): [string, unknown] => [key, rows[index]]);
        this.#writeTable(serializeTableChanges(table, changes));
      }
      if (table === undefined || table.size !== undefined)
        this.#rowCounts[name] = (this.#rowCounts[name] ?? 0) + rows.length;
    }
  }

  /** The store then lacks the history rows up to `head`. */
  finish(head: Head): void {
    const at = this.#at;
    const missingHistory = { position: head.position, at, greatestIds: this.#greatestIds };
    this.#commit(head, { at, startPosition: 0, rowCounts: this.#rowCounts, missingHistory });
  }

  #addInputBytes(row: Pick<Execution, "inputPosition">): object {
    const { inputPosition } = row;
    return { ...row, inputBytes: inputPosition === undefined ? 0 : measureInput(this.#payloads.get(inputPosition)) };
  }
}
