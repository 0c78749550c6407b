// One pool's projections on disk: the checkpoint from which a restart resumes, and the finished executions. It is a
// cache of the ledger, so an unusable file is deleted, never repaired.
import { closeSync, openSync } from "node:fs";
import { resolve } from "node:path";
import type { DatabaseSync } from "node:sqlite";
import type { Execution } from "../../../projections/executions.ts";
import { CorruptRowError } from "../../../projections/invariant.ts";
import type { LivePayload } from "../../../projections/payloads.ts";
import { PROJECTION_VERSION } from "../../../projections/pool-state.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Checkpoint, ExecutionFilter, MissingHistory } from "../../../projections/tables.ts";
import { EMPTY_HEAD } from "../ledger/ledger.ts";
import type { Head } from "../ledger/ledger.ts";
import { IN_MEMORY } from "../ledger/sqlite/sqlite-file.ts";
import { deleteFile } from "../../platform/files.ts";
import {
  closeDatabase,
  hasResultCode,
  openDatabase,
  prepareSelect,
  runInTransaction,
  selectValue,
} from "../../platform/sqlite.ts";
import { prepareWrite, configureForWriting, writeHead } from "./changes.ts";
import type { CheckpointChanges, CheckpointSummary } from "./changes.ts";
import { getInode } from "./directory.ts";
import { deleteHistoryRows, runInBackground } from "./history-deletion.ts";
import { listEntries, listLiveRows, LiveStateImport } from "./live-state.ts";
import { StagedExecutions } from "./staged-executions.ts";
import { checkRows } from "./row-checks.ts";
import { checkRowCount, verifyRowChecksum, STORED_ROW, withCrc } from "./rows.ts";
import type { StoredRow, StoreEntry } from "./rows.ts";
import { EXECUTIONS_SCHEMA, StoredExecutions } from "./stored-executions.ts";
import { PAYLOADS_SCHEMA, serializePayloadChanges, StoredPayloads } from "./stored-payloads.ts";
import { ROWS_SCHEMA, serializeTableChanges, StoredRows } from "./stored-rows.ts";
import { BackgroundWrite, hasLargeWal, waitWhile } from "./writer.ts";

/** A smaller checkpoint is written synchronously, in less time than a thread needs to open the file. */
const BACKGROUND_BYTES = 256 * 1024;
/** Writing an execution's index entries, or deleting a payload, takes as long as writing this many bytes. */
const INDEXED_ROW_BYTES = 128;

/** SQLite's path for an unnamed temporary file, which is deleted however the process exits. */
export const TEMPORARY_STORE = "";

export function isNamedFile(path: string): boolean {
  return path !== IN_MEMORY && path !== TEMPORARY_STORE;
}

/** Ledger failures are wrapped in `LedgerError`, so an unwrapped SQLite error comes from the checkpoint store. */
export function isCorruptStoreError(error: unknown): boolean {
  return error instanceof CorruptRowError || hasResultCode(error, "CORRUPT", "NOTADB", "ERROR", "CONSTRAINT");
}

/** An error of SQLite or of the operating system, or a corrupt row. A reload can succeed after it, unlike after a defect. */
export function isStoreError(error: unknown): error is Error & { code?: string; errstr?: string } {
  // Node.js also sets `code` on the errors that it throws for an invalid argument.
  if (error instanceof TypeError || error instanceof RangeError) return false;
  return error instanceof CorruptRowError || (error instanceof Error && "code" in error);
}

/** The store is intact, but belongs to another release or another ledger. */
export class OutdatedStoreError extends Error {
  override readonly name = "OutdatedStoreError";
}

const EMPTY_SUMMARY = JSON.stringify({ at: 0, startPosition: 0, rowCounts: {} } satisfies CheckpointSummary);

const SCHEMA = `
  CREATE TABLE checkpoint (position INTEGER NOT NULL, hash TEXT NOT NULL, row TEXT, crc INTEGER) STRICT;
  INSERT INTO checkpoint VALUES (0, '', '${EMPTY_SUMMARY}', ${withCrc(EMPTY_SUMMARY)[1]});
  ${ROWS_SCHEMA}
  ${PAYLOADS_SCHEMA}
  ${EXECUTIONS_SCHEMA}
  PRAGMA user_version = ${PROJECTION_VERSION};
`;

const SELECT_CHECKPOINT = `SELECT position, hash, ${STORED_ROW} FROM checkpoint`;

/** Reads no more than the first `BACKGROUND_BYTES` of the changes. */
function isLarge({ changes: { tables, payloads }, executions }: PendingCheckpoint): boolean {
  let bytes = INDEXED_ROW_BYTES * (executions.rowCount + payloads.deletedPositions.length);
  for (const values of [executions.blocks, payloads.values, ...tables.map(({ entries }) => entries)]) {
    for (const value of values) {
      if (typeof value === "string") bytes += Buffer.byteLength(value);
      if (bytes >= BACKGROUND_BYTES) return true;
    }
  }
  return bytes >= BACKGROUND_BYTES;
}

/** A checkpoint that has been serialized, and may not be in the file yet. */
interface PendingCheckpoint {
  readonly changes: CheckpointChanges;
  readonly executions: StagedExecutions;
  background?: BackgroundWrite;
}

export interface StoreOptions {
  readonly isReadOnly?: boolean | undefined;
}

export class CheckpointStore implements Checkpoint {
  /** Undefined for an in-memory or temporary store. */
  readonly inode: bigint | undefined;
  readonly path: string;
  readonly #database: DatabaseSync;
  readonly #rows: StoredRows;
  readonly #payloads: StoredPayloads;
  readonly #executions: StoredExecutions;
  readonly #write: (changes: CheckpointChanges) => void;
  #head: Head = EMPTY_HEAD;
  /** That of the checkpoint in the file. */
  #summary: CheckpointSummary;
  /** The start position for which the deletion of history rows has begun. */
  #deletingThrough = 0;
  #staged = new StagedExecutions();
  #pending: PendingCheckpoint | undefined;
  #walCopy: BackgroundWrite | undefined;

  /** Throws if the file is corrupt, is not a checkpoint store, or has another version. */
  constructor(path: string, { isReadOnly = false }: StoreOptions = {}) {
    this.path = path;
    const isFile = isNamedFile(path);
    if (isFile && !isReadOnly) closeSync(openSync(path, "a", 0o600));
    const database = (this.#database = openDatabase(isFile ? resolve(path) : path, { readOnly: isReadOnly }));
    this.inode = isFile ? getInode(path) : undefined;
    try {
      if (!isReadOnly) {
        configureForWriting(database);
        if (selectValue<number>(database, "PRAGMA schema_version") === 0) database.exec(`BEGIN; ${SCHEMA} COMMIT`);
      }
      // A read transaction is open except during writes. It saves one per lookup, and gives readers a single snapshot.
      database.exec("BEGIN");
      const version = selectValue<number>(database, "PRAGMA user_version");
      if (version !== PROJECTION_VERSION)
        throw new OutdatedStoreError(`it has version ${version}, not ${PROJECTION_VERSION}`);
      this.#rows = new StoredRows(database);
      this.#payloads = new StoredPayloads(database);
      const select = prepareSelect<[number, string, StoredRow]>(database, SELECT_CHECKPOINT);
      const [position, hash, summary] = select.get() ?? [0, "", ""];
      this.#summary = JSON.parse(verifyRowChecksum(summary)) as CheckpointSummary;
      this.#head = { position, hash };
      this.#executions = new StoredExecutions(database);
      this.#write = prepareWrite(database);
    } catch (error) {
      closeDatabase(database);
      throw error;
    }
    if (!isReadOnly) this.#startHistoryDeletion();
  }

  static delete(path: string): void {
    if (isNamedFile(path)) for (const suffix of ["-wal", "-shm", ""]) deleteFile(path + suffix);
  }

  /** The last event in the file. */
  get head(): Head {
    this.#pollBackgroundWrite();
    return this.#head;
  }

  /** The position of the latest checkpoint, including a pending one. */
  get savedPosition(): number {
    return (this.#pending?.changes.head ?? this.#head).position;
  }

  /** Whether a background write is queued or in progress. */
  get isWriting(): boolean {
    return this.#pending?.background?.isInProgress ?? false;
  }

  get missingHistory(): MissingHistory | undefined {
    return this.#summary.missingHistory;
  }

  listRows(table: string): Iterable<unknown> {
    const [rows, rowCount] = [this.#rows.list(table), this.#summary.rowCounts[table]];
    return rowCount === undefined ? rows : checkRowCount(rows, table, rowCount);
  }

  getRow(table: string, key: string): unknown {
    return this.#rows.get(table, key);
  }

  /** The rows whose keys begin with `prefix` and come after `prefix + after`, by key. */
  listRowsByPrefix<Row>(table: string, prefix: string, after: string): Iterable<Row> {
    return this.#rows.listByPrefix(table, prefix, after) as Iterable<Row>;
  }

  listKeys(table: string, prefix: string, after: string): string[] {
    return this.#rows.listKeys(table, prefix, after);
  }

  listLiveExecutions(): Iterable<Execution> {
    return checkRowCount(this.#executions.listUnfinished(), "executions", this.#summary.rowCounts.executions ?? 0);
  }

  getExecution(tenantId: string, executionId: string): Execution | undefined {
    return this.getUnwrittenExecution(tenantId, executionId) ?? this.#executions.get(tenantId, executionId);
  }

  /** Reads only what is in the file; see `StoredExecutions.listTenantIds`. */
  listTenantIds(executionId: string, limit: number): string[] {
    return this.#executions.listTenantIds(executionId, limit);
  }

  getUnwrittenExecution(tenantId: string, executionId: string): Execution | undefined {
    return this.#staged.get(tenantId, executionId) ?? this.#pending?.executions.get(tenantId, executionId);
  }

  getQueuedExecutions(positions: readonly number[]): Execution[] {
    const staged = positions.map(
      (position) => this.#staged.getQueuedAt(position) ?? this.#pending?.executions.getQueuedAt(position),
    );
    const stored = this.#executions.getByPositions(positions.filter((_, index) => staged[index] === undefined));
    return positions.map((position, index) => {
      const execution = staged[index] ?? stored.get(position);
      if (execution?.status === "queued") return execution;
      throw new CorruptRowError(`the store lacks the queued execution at position ${position}`);
    });
  }

  getPayload(position: number): string {
    return this.#payloads.get(position);
  }

  /** Lists only what is in the file; see `StoredExecutions.list`. */
  listExecutions(filter: ExecutionFilter): Iterable<Execution | number> {
    return this.#executions.list(filter, this.#head.position + 1);
  }

  /** The live entries, and the visible history rows after `afterPosition`. The order depends only on the content. */
  listEntries(afterPosition = 0): Generator<StoreEntry> {
    const startPosition = Math.max(afterPosition, this.#summary.startPosition);
    return listEntries(this.#rows, this.#executions, this.#payloads, { ...this.#summary, startPosition });
  }

  /** The rows of a snapshot at `head`, in small batches. The store must not be written meanwhile. */
  listLiveRows(deferred: readonly Execution[] = []): Generator<StoreEntry[]> {
    return listLiveRows(this.#rows, this.#executions.listUnfinishedBatches(deferred), this.#summary);
  }

  /** The payloads that `listLiveRows` refers to, by position. */
  listLivePayloads(): Generator<LivePayload> {
    return this.#payloads.list();
  }

  listErasedPayloads(): Omit<LivePayload, "text">[] {
    return this.#payloads.listErased();
  }

  /** The store must be empty. It stays empty unless the import is finished. */
  beginImport(): LiveStateImport {
    return new LiveStateImport(this.#database, (head, summary) => {
      writeHead(this.#database, { after: 0, head, summary });
      this.#database.exec("COMMIT; BEGIN");
      [this.#head, this.#summary] = [head, summary];
    });
  }

  /**
   * Deletes the history rows that the checkpoint in the file has trimmed, in small steps. A store in a named file
   * does this by itself.
   */
  *deleteHistoryRows(): Generator<void> {
    const steps = deleteHistoryRows(this.#database, this.#summary.startPosition);
    for (let isDone = false; !isDone; yield) {
      this.#pollBackgroundWrite();
      if (this.#pending !== undefined) continue;
      this.#database.exec("COMMIT");
      try {
        isDone = runInTransaction(this.#database, "IMMEDIATE", () => steps.next().done!);
      } finally {
        this.#database.exec("BEGIN");
      }
    }
  }

  /** Lets go of the file's version that lookups have been reading, which another connection may have replaced. */
  renewReadTransaction(): void {
    if (this.#database.isTransaction) this.#database.exec("COMMIT; BEGIN");
  }

  /** Copies a large write-ahead log into the file on the writer thread. On this one it would block for up to 100 ms. */
  async copyWalInBackground(): Promise<void> {
    const path = this.#database.isOpen && this.#database.location();
    if (!path || this.inode === undefined || !hasLargeWal(path)) return;
    // An earlier read transaction would limit the copy.
    this.renewReadTransaction();
    if (!this.#walCopy?.isInProgress)
      this.#walCopy = new BackgroundWrite({ path, inode: this.inode, changes: undefined });
    await waitWhile(() => this.#walCopy!.isInProgress);
  }

  /** Reads the whole file, and throws if an index does not match its table. */
  checkIntegrity(): void {
    const integrity = selectValue<string>(this.#database, "PRAGMA integrity_check(1)");
    if (integrity !== "ok") throw new CorruptRowError(integrity);
  }

  /** An incremental `checkIntegrity` that also verifies the checksums. */
  checkRows(): Generator<void> {
    return checkRows(this.#database);
  }

  /**
   * Serializes `count` executions before the next checkpoint, while they are in the CPU cache, and evicts the finished
   * ones. Nothing is written, so their events need not be in the ledger yet.
   */
  stage(state: PoolState, count: number): void {
    this.#pollBackgroundWrite();
    const executions = state.executions.takeFlushable(count);
    this.#stage(state, executions);
    state.executions.markWritten(executions);
  }

  /** Writes a checkpoint synchronously. `state` must not be ahead of the ledger. No change is lost if it throws. */
  save(state: PoolState, head: Head): void {
    this.#createCheckpoint(state, head);
    this.#finishSave();
  }

  /**
   * Like `save`, but a thread writes a large checkpoint. Until it finishes, lookups see the changes and listings do
   * not.
   */
  beginSave(state: PoolState, head: Head): void {
    const pending = this.#createCheckpoint(state, head);
    const { changes } = pending;
    if (this.inode === undefined || !isLarge(pending)) return this.#finishSave();
    pending.background = new BackgroundWrite({ path: this.#database.location()!, inode: this.inode, changes });
  }

  close(): void {
    this.#walCopy?.cancelOrWait();
    this.#pending?.background?.cancelOrWait();
    this.#pending = undefined;
    this.#staged = new StagedExecutions();
    closeDatabase(this.#database);
  }

  #stage({ history }: PoolState, executions: readonly Execution[]): void {
    for (const { tenantId, executionId } of executions) history.greatestIds.add(tenantId, executionId);
    this.#staged.add(executions);
  }

  /** At most one checkpoint is pending, because a `ColdTable` retains the rows of only one. */
  #createCheckpoint(state: PoolState, head: Head): PendingCheckpoint {
    this.#finishSave();
    const executions = this.#staged;
    this.#stage(state, [...state.executions.changed]);
    const rowCounts = Object.fromEntries(state.tables.map(({ name, size }) => [name, size]));
    rowCounts.executions = state.executions.unfinishedCount;
    const missingHistory = state.history.isPartial ? this.missingHistory : undefined;
    const changes = {
      after: this.#head.position,
      head,
      summary: { at: state.progress.at, startPosition: state.retention.startPosition, rowCounts, missingHistory },
      tables: state.tables.map((table) => serializeTableChanges(table, table.listChanges())),
      executionBlocks: executions.blocks,
      payloads: serializePayloadChanges(state.payloads.listChanges()),
    };
    this.#database.exec("COMMIT");
    this.#pending = { changes, executions };
    this.#staged = new StagedExecutions();
    state.markStored();
    return this.#pending;
  }

  /** Blocks until the pending checkpoint is in the file. */
  #finishSave(): void {
    if (this.#pending === undefined) return;
    const { background, changes } = this.#pending;
    background?.cancelOrWait();
    if (!background?.isWritten) this.#write(changes);
    this.#onWritten(this.#pending);
  }

  #pollBackgroundWrite(): void {
    if (this.#pending?.background?.isWritten) this.#onWritten(this.#pending);
  }

  #onWritten({ changes }: PendingCheckpoint): void {
    [this.#head, this.#summary] = [changes.head, changes.summary];
    this.#pending = undefined;
    this.#database.exec("BEGIN");
    this.#startHistoryDeletion();
  }

  #startHistoryDeletion(): void {
    const { startPosition } = this.#summary;
    if (this.inode === undefined || startPosition <= this.#deletingThrough) return;
    this.#deletingThrough = startPosition;
    const steps = this.deleteHistoryRows();
    const isCurrent = (): boolean => this.#database.isOpen && this.#deletingThrough === startPosition;
    // After an error the next checkpoint starts again. Saves report a full disk, and the scrubber a corrupt row.
    runInBackground(
      () => isCurrent() && !steps.next().done,
      () => this.copyWalInBackground(),
    ).catch(() => (this.#deletingThrough = 0));
  }
}
