// The ledger in a PostgreSQL schema, a row for each commit. `postgres-schema.ts` describes its tables.
//
// It has no `transact`, which would hold locks across round trips. So a restore only appends, as on KurrentDB.
import { GroupCommit } from "../group-commit.ts";
import type { PoolCall } from "../group-commit.ts";
import {
  EMPTY_HEAD,
  filterPoolNames,
  getSnapshotStream,
  LedgerConflictError,
  LedgerError,
  MAX_NAME_CHAR,
  SNAPSHOT_PREFIX,
  toHead,
} from "../ledger.ts";
import type { Commit, Head, Ledger, Redaction, StoreTask, StreamDeletion } from "../ledger.ts";
import { readInBatches, redactInSteps } from "../row-scans.ts";
import type { ReadBatch, RedactionTarget } from "../row-scans.ts";
import { appendCalls, createAppendCall, SET_IMPORTING } from "./postgres-append.ts";
import type { AppendCall } from "./postgres-append.ts";
import { PostgresConnection } from "./postgres-connection.ts";
import type { PostgresTiming } from "./postgres-connection.ts";
import { Followers } from "./postgres-followers.ts";
import { IS_IMPORTING, LIST_STREAMS, READ_HEADS, READ_START, readBatch } from "./postgres-reader.ts";
import { applyRewrites, DELETE_STREAM, TRIM } from "./postgres-removal.ts";
import { ProcedureCaller } from "./postgres-routines.ts";
import { prepareSchema } from "./postgres-schema.ts";
import { MEASURE_SEGMENTS, Segments } from "./postgres-segments.ts";
import type { SegmentOptions } from "./postgres-segments.ts";
import { parsePostgresUrl } from "./postgres-url.ts";
import { purgeWal } from "./postgres-wal.ts";

/** One row is all that a lookup needs. */
const READ_LIMITS = { firstRows: 1, maxRows: 1_024, maxAgeMs: 250 };
const FOLLOW_LIMITS = { ...READ_LIMITS, firstRows: 256 };

export interface PostgresLedgerOptions extends PostgresTiming, SegmentOptions {
  readonly isReadOnly?: boolean | undefined;
}

/** A corrupt page fails only the streams that have rows in it. */
function isPerCallError(error: unknown): boolean {
  return error instanceof LedgerError && error.code === "ledger_damaged";
}

export class PostgresLedger implements Ledger {
  readonly backgroundPurgeIntervalMs = 60_000;
  readonly #connection: PostgresConnection;
  readonly #caller: ProcedureCaller;
  readonly #segments: Segments;
  readonly #followers: Followers;
  readonly #appends: GroupCommit<AppendCall, boolean>;
  readonly #heads: GroupCommit<PoolCall, Head>;

  private constructor(connection: PostgresConnection, options: PostgresLedgerOptions) {
    const { clock, url } = connection;
    this.#connection = connection;
    this.#caller = new ProcedureCaller(connection, options.isReadOnly ?? false);
    this.#segments = new Segments(this.#caller, options);
    this.#followers = new Followers(clock, `${url.name}/${url.dbname}/${url.schema}`, (streams, signal) =>
      this.#caller.call(READ_HEADS, streams, { signal }),
    );
    this.#appends = new GroupCommit(clock, (calls) => this.#appendCalls(calls), isPerCallError);
    const readHeads = (calls: readonly PoolCall[]): Promise<Head[]> =>
      this.#caller.call(
        READ_HEADS,
        calls.map(({ pool }) => pool),
      );
    this.#heads = new GroupCommit(clock, readHeads, isPerCallError);
  }

  static async open(url: string, options: PostgresLedgerOptions = {}): Promise<PostgresLedger> {
    const connection = new PostgresConnection(parsePostgresUrl(url), options);
    try {
      await prepareSchema(connection, options.isReadOnly ?? false);
      return new PostgresLedger(connection, options);
    } catch (error) {
      await connection.close();
      throw error;
    }
  }

  async listPools(): Promise<string[]> {
    return filterPoolNames(await this.listStreams());
  }

  async listStreams(): Promise<string[]> {
    return [
      ...(await this.#listStreamsBetween("", SNAPSHOT_PREFIX)),
      ...(await this.#listStreamsBetween(SNAPSHOT_PREFIX + MAX_NAME_CHAR, MAX_NAME_CHAR)),
    ];
  }

  async listSnapshotIds(pool: string): Promise<string[]> {
    const prefix = getSnapshotStream(pool, "");
    const streams = await this.#listStreamsBetween(prefix, prefix + MAX_NAME_CHAR);
    return streams.map((stream) => stream.slice(prefix.length));
  }

  readHead(stream: string): Promise<Head> {
    return this.#heads.add({ pool: stream });
  }

  async readStart(stream: string): Promise<Head> {
    return (await this.#caller.call(READ_START, { stream })) ?? EMPTY_HEAD;
  }

  async append(stream: string, ...commits: Commit[]): Promise<void> {
    if (!(await this.#appends.add(createAppendCall(stream, commits))))
      throw new LedgerConflictError(stream, commits[0]!.previous);
  }

  read(stream: string, after: number): AsyncGenerator<Commit> {
    return readInBatches(this.#connection.clock, stream, after, this.#createBatchReader(stream), READ_LIMITS);
  }

  async *follow(stream: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    using follower = this.#followers.addFollower(stream, after, signal);
    const [{ clock }, readNext] = [this.#connection, this.#createBatchReader(stream, signal)];
    try {
      for (; !signal.aborted; await follower.waitUntilWoken()) {
        for await (const commit of readInBatches(clock, stream, follower.position, readNext, FOLLOW_LIMITS)) {
          yield commit;
          if (signal.aborted) return;
          follower.position = commit.position;
        }
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  notifyAppend(stream: string, position: number): void {
    this.#followers.wakeFollowers(stream, position);
  }

  async trim(stream: string, start: Head, task: StoreTask = {}): Promise<void> {
    if (!(await this.#caller.call(TRIM, { stream, start: toHead(start) }, task)))
      throw new LedgerConflictError(stream, start);
    await this.#finishRemoval(task);
  }

  async redact(stream: string, redaction: Redaction, task: StoreTask = {}): Promise<void> {
    const { signal } = task;
    const context = { caller: this.#caller, stream, rewritePayloads: redaction.rewritePayloads, signal };
    const target: RedactionTarget = {
      clock: this.#connection.clock,
      head: await this.readHead(stream),
      readBatch: this.#createBatchReader(stream, signal),
      applyRewrites: (rewrites) => applyRewrites(context, rewrites),
    };
    await redactInSteps(target, redaction, task);
    task.onProgress?.(1);
  }

  async deleteStream(stream: string, task: StreamDeletion = {}): Promise<void> {
    await this.#caller.call(DELETE_STREAM, { stream, head: task.head && toHead(task.head) }, task);
    await this.#finishRemoval(task);
  }

  async purge(task: StoreTask = {}): Promise<string | undefined> {
    const manualStep = (await this.#segments.purge(task, true)) ?? (await purgeWal(this.#caller, task.signal));
    task.onProgress?.(1);
    return manualStep;
  }

  purgeInBackground(task: StoreTask): Promise<string | undefined> {
    return this.#segments.purge(task, false);
  }

  async measureDiskUse(): Promise<{ bytes: number; freeBytes: null }> {
    return { bytes: await this.#caller.call(MEASURE_SEGMENTS, null), freeBytes: null };
  }

  async setImporting(pool: string, isImporting: boolean): Promise<void> {
    await this.#caller.call(SET_IMPORTING, { pool, isImporting });
  }

  isImporting(pool: string): Promise<boolean> {
    return this.#caller.call(IS_IMPORTING, { pool });
  }

  async close(): Promise<void> {
    this.#followers.close();
    await this.#connection.close();
  }

  /** Resolves with whether each call's last commit is the head of its stream. */
  async #appendCalls(calls: readonly AppendCall[]): Promise<boolean[]> {
    const streams = calls.map(({ pool }) => pool);
    const repeatIndex = streams.findIndex((stream, index) => streams.indexOf(stream) < index);
    if (repeatIndex > 0) {
      const outcomes = await this.#appendCalls(calls.slice(0, repeatIndex));
      return [...outcomes, ...(await this.#appendCalls(calls.slice(repeatIndex)))];
    }
    const { conflictingStreams, rowCount, bytes } = await appendCalls(this.#caller, calls);
    this.#segments.recordAppend(rowCount, bytes);
    this.#followers.announceAppends(streams);
    return streams.map((stream) => !conflictingStreams.includes(stream));
  }

  #createBatchReader(stream: string, signal?: AbortSignal): ReadBatch {
    return (after, maxRows) => readBatch(this.#caller, { stream, after, maxRows }, signal);
  }

  async #finishRemoval({ signal, onProgress }: StoreTask): Promise<void> {
    await this.#segments.dropUnused(signal);
    onProgress?.(1);
  }

  async #listStreamsBetween(after: string, before: string): Promise<string[]> {
    return (await this.#caller.call(LIST_STREAMS, { after, before })) ?? [];
  }
}
