// The finished executions, whose number grows with the history. They are written in chunks, which the caller may keep
// on disk, and found through hash tables that take 8 bytes per slot. So a new id costs no read. Generated ids
// increase, so a new one is usually above every finished one, and the tables are filled only when a lookup needs them.
import type { ExecutionStatus } from "../../events/catalog.ts";
import { hashString } from "./hash-string.ts";

export interface FinishedExecution {
  readonly tenantId: string;
  readonly executionId: string;
  readonly pipeline: string;
  readonly instance: string | undefined;
  readonly poolKey: string | undefined;
  readonly submittedAt: number;
  executionClass: number;
  status: ExecutionStatus;
  attempts: number;
  run: number;
  /** The position of its last status change. */
  changedAt: number;
}

/** The fields of consecutive executions, without names. */
export type Chunk = (string | number | null)[];

export interface ChunkStore {
  get(index: number): Chunk | undefined;
  set(index: number, chunk: Chunk): void;
}

const FIELD_COUNT = 11;
const EXECUTIONS_PER_CHUNK = 128;
/** One hash selects the table, and another is the fingerprint. Together they make a false match rare. */
const TABLE_BITS = 10;

/** Open addressing. A slot is a fingerprint and a chunk number, which is 0 in an empty slot. */
interface Table {
  slots: Int32Array;
  count: number;
}

function growTable(table: Table): void {
  const { slots } = table;
  const grown = (table.slots = new Int32Array(2 * slots.length));
  const mask = grown.length - 2;
  for (let index = 0; index < slots.length; index += 2) {
    if (slots[index + 1] === 0) continue;
    let target = slots[index]! & mask;
    while (grown[target + 1] !== 0) target = (target + 2) & mask;
    grown[target] = slots[index]!;
    grown[target + 1] = slots[index + 1]!;
  }
}

function findInChunk(chunk: Chunk, tenantId: string, executionId: string): FinishedExecution | undefined {
  for (let index = chunk.length - FIELD_COUNT; index >= 0; index -= FIELD_COUNT) {
    if (chunk[index] !== executionId || chunk[index + 1] !== tenantId) continue;
    const [pipeline, instance, poolKey, submittedAt, executionClass, status, attempts, run, changedAt] = chunk.slice(
      index + 2,
    );
    const optional = { instance: instance ?? undefined, poolKey: poolKey ?? undefined };
    const fields = { pipeline, submittedAt, executionClass, status, attempts, run, changedAt };
    return { tenantId, executionId, ...optional, ...fields } as FinishedExecution;
  }
  return undefined;
}

export class FinishedExecutions {
  readonly #store: ChunkStore;
  readonly #tables = Array.from<Table | undefined>({ length: 1 << TABLE_BITS });
  /** Random, so that a tenant cannot choose colliding ids. */
  readonly #seeds = crypto.getRandomValues(new Int32Array(2));
  #chunk: Chunk = [];
  #chunkNumber = 1;
  #greatestId = "";
  /** The first execution that is not in the tables: its chunk, and the index of its first field. */
  #unindexed = { chunkNumber: 1, index: 0 };

  constructor(store: ChunkStore) {
    this.#store = store;
  }

  get(tenantId: string, executionId: string): FinishedExecution | undefined {
    if (executionId > this.#greatestId) return undefined;
    this.#updateTables();
    const { slots } = this.#getTable(tenantId, executionId);
    const chunkNumber =
      slots[this.#findSlot(slots, this.#hashKey(1, tenantId, executionId), tenantId, executionId) + 1]!;
    return chunkNumber === 0 ? undefined : findInChunk(this.#getChunk(chunkNumber), tenantId, executionId);
  }

  set(execution: FinishedExecution): void {
    const { tenantId, executionId, instance = null, poolKey = null, submittedAt, executionClass } = execution;
    if (executionId > this.#greatestId) this.#greatestId = executionId;
    const { status, attempts, run, changedAt } = execution;
    this.#chunk.push(executionId, tenantId, execution.pipeline, instance, poolKey, submittedAt, executionClass);
    if (this.#chunk.push(status, attempts, run, changedAt) < EXECUTIONS_PER_CHUNK * FIELD_COUNT) return;
    this.#store.set(this.#chunkNumber++, this.#chunk);
    this.#chunk = [];
  }

  #updateTables(): void {
    for (let { chunkNumber, index } = this.#unindexed; chunkNumber <= this.#chunkNumber; chunkNumber += 1, index = 0) {
      for (const chunk = this.#getChunk(chunkNumber); index < chunk.length; index += FIELD_COUNT)
        this.#addToTable(chunk[index + 1] as string, chunk[index] as string, chunkNumber);
    }
    this.#unindexed = { chunkNumber: this.#chunkNumber, index: this.#chunk.length };
  }

  #addToTable(tenantId: string, executionId: string, chunkNumber: number): void {
    const table = this.#getTable(tenantId, executionId);
    const fingerprint = this.#hashKey(1, tenantId, executionId);
    const index = this.#findSlot(table.slots, fingerprint, tenantId, executionId);
    if (table.slots[index + 1] === 0) table.count += 1;
    table.slots[index] = fingerprint;
    table.slots[index + 1] = chunkNumber;
    if (table.count > 0.75 * (table.slots.length / 2)) growTable(table);
  }

  #hashKey(seedIndex: number, tenantId: string, executionId: string): number {
    return hashString(executionId, hashString(tenantId, this.#seeds[seedIndex]!));
  }

  #getTable(tenantId: string, executionId: string): Table {
    const index = this.#hashKey(0, tenantId, executionId) >>> (32 - TABLE_BITS);
    return (this.#tables[index] ??= { slots: new Int32Array(8), count: 0 });
  }

  #getChunk(chunkNumber: number): Chunk {
    return chunkNumber === this.#chunkNumber ? this.#chunk : this.#store.get(chunkNumber)!;
  }

  /** The index of the execution's slot, or of the empty one that it would take. */
  #findSlot(slots: Int32Array, fingerprint: number, tenantId: string, executionId: string): number {
    const mask = slots.length - 2;
    for (let index = fingerprint & mask; ; index = (index + 2) & mask) {
      const chunkNumber = slots[index + 1]!;
      if (chunkNumber === 0) return index;
      if (slots[index] === fingerprint && findInChunk(this.#getChunk(chunkNumber), tenantId, executionId)) return index;
    }
  }
}
