// The ledger in one SQLite file, a row for each commit. Several processes on one machine may share the file.
import { closeSync, fsyncSync, openSync, rmSync, statSync } from "node:fs";
import type { DatabaseSync } from "node:sqlite";
import { yieldToEventLoop, sleep, systemClock } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import { measureDatabaseFiles } from "../../../platform/disk-use.ts";
import type { DiskUse } from "../../../protocol/monitoring.ts";
import {
  filterPoolNames,
  getSnapshotStream,
  isSameHead,
  LedgerConflictError,
  LedgerError,
  SNAPSHOT_PREFIX,
} from "../ledger.ts";
import type {
  Commit,
  CopyDeletion,
  Head,
  Ledger,
  LedgerTransaction,
  Redaction,
  StoreTask,
  StreamDeletion,
} from "../ledger.ts";
import {
  closeDatabase,
  hasResultCode,
  LONG_BUSY_TIMEOUT_MS,
  selectValue,
  truncateWal,
} from "../../../platform/sqlite.ts";
import { GroupCommit } from "../group-commit.ts";
import type { PoolCall } from "../group-commit.ts";
import { readInBatches } from "../row-scans.ts";
import type { ReadBatch } from "../row-scans.ts";
import { prepareAppend } from "./sqlite-append.ts";
import type { CommitRow } from "./sqlite-append.ts";
import { SqliteAppender } from "./sqlite-appender.ts";
import { toLedgerError, BUSY_TIMEOUT_MS, IN_MEMORY, openLedgerFile } from "./sqlite-file.ts";
import { compactFile } from "./sqlite-compaction.ts";
import { deleteCopies } from "./sqlite-copies.ts";
import { SqliteReader } from "./sqlite-reader.ts";
import { SqliteRemoval } from "./sqlite-removal.ts";
import { encodeEvents } from "../commit-row.ts";
import { StepRunner } from "./sqlite-steps.ts";
import { runCalls } from "./run-calls.ts";

/** Polling interval of `follow`: SQLite does not notify one process of another's write. */
const FOLLOW_INTERVAL_MS = 100;
const STREAMS_PER_YIELD = 1_000;
/** One row is all that a lookup needs. */
const BATCH_LIMITS = { firstRows: 1, maxRows: 64, maxAgeMs: 20 };
/** The part of a removal's progress that precedes the compaction. */
const REMOVAL_FRACTION = 0.8;

/** Sorts after every character of a stream's name. */
const MAX_CHAR = "\x7f";

/** A corrupt page, or a commit that exceeds the free space. A lock timeout would fail every call of a group. */
function isPerCallError(error: unknown): boolean {
  return hasResultCode(error, "CORRUPT", "FULL", "CONSTRAINT");
}

/** The row's `events` are overwritten by the next call. */
function createRow(pool: string, commit: Commit): CommitRow {
  const { previous, position: last, hash } = commit;
  const facts = commit.format === 1 ? null : commit.facts;
  return {
    pool,
    first: previous.position + 1,
    last,
    hash,
    events: encodeEvents(commit),
    facts,
    expected: previous.hash,
  };
}

function createRows(pool: string, commits: readonly Commit[]): CommitRow[] {
  return commits.map((commit, index) => {
    const row = createRow(pool, commit);
    return { ...row, events: Buffer.from(row.events), isContinuation: index > 0 };
  });
}

function prepareStatements(database: DatabaseSync) {
  return {
    beginImport: database.prepare("INSERT OR IGNORE INTO unfinished_imports VALUES (?)"),
    endImport: database.prepare("DELETE FROM unfinished_imports WHERE pool = ?"),
    isImporting: database.prepare("SELECT 1 FROM unfinished_imports WHERE pool = ?"),
  };
}

export interface SqliteLedgerOptions {
  /** Never creates or changes the file. */
  readonly isReadOnly?: boolean | undefined;
  /**
   * A new backup file, which has no write-ahead log and may be on any file system. Write to it only with `transact`.
   */
  readonly isBackup?: boolean | undefined;
  readonly clock?: Clock | undefined;
}

export class SqliteLedger implements Ledger {
  readonly #path: string;
  readonly #clock: Clock;
  readonly #database: DatabaseSync;
  readonly #statements: ReturnType<typeof prepareStatements>;
  readonly #reader: SqliteReader;
  readonly #steps: StepRunner;
  /** Created at the first removal, because a read-only view of a format 1 file cannot prepare its statements. */
  #removal: SqliteRemoval | undefined;
  readonly #inode: bigint | undefined;
  readonly #appender: SqliteAppender;
  readonly #appends: GroupCommit<CommitRow, boolean>;
  readonly #heads: GroupCommit<PoolCall, Head>;

  constructor(path: string, { isReadOnly = false, isBackup = false, clock = systemClock }: SqliteLedgerOptions = {}) {
    this.#path = path;
    this.#clock = clock;
    this.#database = openLedgerFile(path, isReadOnly, isBackup);
    this.#statements = this.#wrapErrors(() => prepareStatements(this.#database));
    this.#reader = this.#wrapErrors(() => new SqliteReader(this.#database));
    this.#steps = new StepRunner(this.#database, clock, () => this.#checkFileNotReplaced());
    this.#appender = new SqliteAppender(path, this.#database);
    this.#appends = new GroupCommit(clock, (rows) => this.#appendRows(rows), isPerCallError);
    const readHeads = (calls: readonly PoolCall[]): Head[] => {
      this.#checkFileNotReplaced();
      return runCalls(this.#database, "DEFERRED", calls, ({ pool }) => this.#reader.readHead(pool));
    };
    this.#heads = new GroupCommit(clock, readHeads, isPerCallError);
    this.#inode = this.#readInode();
  }

  async listPools(): Promise<string[]> {
    return filterPoolNames(await this.listStreams());
  }

  async listStreams(): Promise<string[]> {
    return [
      ...(await this.#listStreamsBetween("", SNAPSHOT_PREFIX)),
      ...(await this.#listStreamsBetween(SNAPSHOT_PREFIX + MAX_CHAR, MAX_CHAR)),
    ];
  }

  async listSnapshotIds(pool: string): Promise<string[]> {
    const prefix = getSnapshotStream(pool, "");
    return (await this.#listStreamsBetween(prefix, prefix + MAX_CHAR)).map((stream) => stream.slice(prefix.length));
  }

  async readStart(stream: string): Promise<Head> {
    return this.#wrapErrors(() => this.#reader.readStart(stream));
  }

  async readHead(pool: string): Promise<Head> {
    try {
      return await this.#heads.add({ pool });
    } catch (cause) {
      throw toLedgerError(this.#path, cause);
    }
  }

  async append(stream: string, ...commits: Commit[]): Promise<void> {
    let isWritten: boolean;
    try {
      if (commits.length === 1) isWritten = await this.#appends.add(createRow(stream, commits[0]!));
      else isWritten = (await this.#appendRows(createRows(stream, commits))).every(Boolean);
    } catch (cause) {
      throw toLedgerError(this.#path, cause);
    }
    if (!isWritten && !isSameHead(await this.readHead(stream), commits.at(-1)!))
      throw new LedgerConflictError(stream, commits[0]!.previous);
  }

  read(stream: string, after: number): AsyncGenerator<Commit> {
    const readBatch: ReadBatch = (position, maxRows) =>
      this.#wrapErrors(() => this.#reader.readBatch(stream, position, maxRows));
    return readInBatches(this.#clock, stream, after, readBatch, BATCH_LIMITS);
  }

  async *follow(stream: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    for (let position = after; !signal.aborted; await sleep(this.#clock, FOLLOW_INTERVAL_MS, signal)) {
      for await (const commit of this.read(stream, position)) {
        yield commit;
        if (signal.aborted) return;
        position = commit.position;
      }
    }
  }

  async measureDiskUse(): Promise<DiskUse | undefined> {
    return this.#path === IN_MEMORY ? undefined : measureDatabaseFiles(this.#path);
  }

  trim(stream: string, start: Head, task: StoreTask = {}): Promise<void> {
    return this.#runRemoval(task, (removal, part) => removal.trim(stream, start, part));
  }

  redact(stream: string, redaction: Redaction, task: StoreTask = {}): Promise<void> {
    return this.#runRemoval(task, (removal, part) => removal.redact(stream, redaction, part));
  }

  deleteStream(stream: string, task: StreamDeletion = {}): Promise<void> {
    return this.#runRemoval(task, (removal, part) => removal.deleteStream(stream, part, task.head));
  }

  async purge(task: StoreTask = {}): Promise<undefined> {
    await this.#wrapTaskErrors(task, async () => {
      await compactFile(this.#steps, task);
      await truncateWal(this.#database, this.#clock, task.signal);
    });
  }

  async deleteCopies(pool: string, tenantId: string | undefined, task: CopyDeletion = {}): Promise<void> {
    if (this.#path === IN_MEMORY) return;
    const openCopy = (path: string): Ledger => new SqliteLedger(path, { isReadOnly: true, clock: this.#clock });
    await this.#wrapTaskErrors(task, () => deleteCopies(this.#path, openCopy, { ...task, pool, tenantId }));
  }

  async setImporting(pool: string, isImporting: boolean): Promise<void> {
    this.#wrapErrors(() => this.#statements[isImporting ? "beginImport" : "endImport"].run(pool));
  }

  async isImporting(pool: string): Promise<boolean> {
    return this.#wrapErrors(() => this.#statements.isImporting.get(pool) !== undefined);
  }

  async transact<Result>(action: (transaction: LedgerTransaction) => Promise<Result>): Promise<Result> {
    const database = this.#database;
    const appendRows = prepareAppend(database);
    this.#checkFileNotReplaced();
    try {
      this.#wrapErrors(() => database.exec(`PRAGMA busy_timeout = ${LONG_BUSY_TIMEOUT_MS}; BEGIN IMMEDIATE`));
      const result = await action({
        readHead: (pool) => this.readHead(pool),
        readStart: (pool) => this.readStart(pool),
        read: (pool, after) => this.read(pool, after),
        listSnapshotIds: (pool) => this.listSnapshotIds(pool),
        trim: async (stream, start) => this.#wrapErrors(() => this.#getRemoval().trimAtOnce(stream, start)),
        deleteStream: async (stream) => this.#wrapErrors(() => this.#getRemoval().truncate(stream, -1)),
        setImporting: (pool, isImporting) => this.setImporting(pool, isImporting),
        truncate: async (pool, position) => this.#wrapErrors(() => this.#getRemoval().truncate(pool, position)),
        append: async (pool, ...commits) => {
          for (const commit of commits) {
            const { areWritten } = this.#wrapErrors(() => appendRows([createRow(pool, commit)]));
            if (!areWritten[0]) throw new LedgerConflictError(pool, commit.previous);
          }
        },
      });
      this.#wrapErrors(() => database.exec("COMMIT"));
      return result;
    } finally {
      if (database.isTransaction) database.exec("ROLLBACK");
      database.exec(`PRAGMA busy_timeout = ${BUSY_TIMEOUT_MS}`);
    }
  }

  /** Writes a consistent copy of the file to `path`, which must not exist. Checks the file's structure, but no event. */
  copyTo(path: string): void {
    // VACUUM reports some corruption as a full disk.
    const integrity = this.#wrapErrors(() => selectValue<string>(this.#database, "PRAGMA integrity_check(1)"));
    if (integrity !== "ok") throw new LedgerError("ledger_damaged", `${this.#path} is corrupt: ${String(integrity)}`);
    const descriptor = openSync(path, "wx", 0o600);
    try {
      this.#wrapErrors(() => this.#database.prepare("VACUUM INTO ?").run(path));
      fsyncSync(descriptor);
    } catch (error) {
      rmSync(path);
      throw error;
    } finally {
      closeSync(descriptor);
    }
  }

  async close(): Promise<void> {
    await this.#appends.waitUntilDrained();
    await this.#heads.waitUntilDrained();
    await this.#appender.close();
    closeDatabase(this.#database);
  }

  #appendRows(rows: readonly CommitRow[]): ReturnType<SqliteAppender["append"]> {
    this.#checkFileNotReplaced();
    return this.#appender.append(rows);
  }

  #getRemoval(): SqliteRemoval {
    return (this.#removal ??= new SqliteRemoval(this.#steps, this.#reader));
  }

  /** Ends with a compaction if one is due, so that the file stays flat under retention. */
  #runRemoval(task: StoreTask, remove: (removal: SqliteRemoval, part: StoreTask) => Promise<void>): Promise<void> {
    const createPart = (from: number, to: number): StoreTask => ({
      ...task,
      onProgress: (fraction) => task.onProgress?.(from + fraction * (to - from)),
    });
    return this.#wrapTaskErrors(task, async () => {
      await remove(this.#getRemoval(), createPart(0, REMOVAL_FRACTION));
      await compactFile(this.#steps, createPart(REMOVAL_FRACTION, 1));
    });
  }

  async #wrapTaskErrors({ signal }: StoreTask, action: () => Promise<void>): Promise<void> {
    try {
      await action();
    } catch (cause) {
      signal?.throwIfAborted();
      throw cause instanceof LedgerConflictError ? cause : toLedgerError(this.#path, cause);
    }
  }

  /** Both bounds are exclusive. */
  async #listStreamsBetween(after: string, before: string): Promise<string[]> {
    const streams: string[] = [];
    const findNext = (name: string): string | undefined => this.#wrapErrors(() => this.#reader.findNextStream(name));
    for (let name = findNext(after); name !== undefined && name < before; name = findNext(name)) {
      if (streams.push(name) % STREAMS_PER_YIELD === 0) await yieldToEventLoop(this.#clock);
    }
    return streams;
  }

  #readInode(): bigint | undefined {
    if (this.#path === IN_MEMORY) return undefined;
    return statSync(this.#path, { bigint: true, throwIfNoEntry: false })?.ino;
  }

  /** SQLite would keep writing to a deleted file, and the acknowledged commits would be lost. */
  #checkFileNotReplaced(): void {
    if (this.#readInode() === this.#inode) return;
    throw new LedgerError("ledger_not_found", `${this.#path} was deleted or replaced while in use; restart to open it`);
  }

  #wrapErrors<Result>(action: () => Result): Result {
    try {
      return action();
    } catch (cause) {
      throw toLedgerError(this.#path, cause);
    }
  }
}
