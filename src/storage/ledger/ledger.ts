// The interface that every store implements. The ledger conformance suite tests each implementation.
import { POOL_NAME } from "../../protocol/limits.ts";
import type { DiskUse } from "../../protocol/monitoring.ts";

/** The stream of token issue and revocation records. It has its own event catalogue, and is no valid pool name. */
export const ACCESS_STREAM = "@access";

/** The records of deleted pools. Like `ACCESS_STREAM`, it has its own event catalogue and no leader. */
export const DELETIONS_STREAM = "@deletions";

/** The prefix of every snapshot's stream. See `getSnapshotStream`. */
export const SNAPSHOT_PREFIX = "@snapshot/";

/** Sorts after every character of a stream's name. */
export const MAX_NAME_CHAR = "\x7f";

/** A position in a history. Its hash identifies the history up to the end of that position's commit. */
export interface Head {
  readonly position: number;
  readonly hash: string;
}

export const EMPTY_HEAD: Head = { position: 0, hash: "" };

/**
 * A payload as it is stored: its salt followed by its JSON, which is an object. A removed payload is its digest in
 * format 2, and empty in format 1, whose facts contain the digest. An event without a payload has an empty string.
 */
export type StoredPayload = string;

/** Events that were appended together, in their stored form. `position` and `hash` are those of the last. */
export interface Commit extends Head {
  readonly format: 1 | 2;
  /** The head that it follows. */
  readonly previous: Head;
  /** Everything but the payloads. `facts.ts` defines it for format 2, and `format-1.ts` for format 1. */
  readonly facts: string;
  /** One for each event. */
  readonly payloads: readonly StoredPayload[];
}

/**
 * A long operation. It yields to the event loop and releases the store's locks every few milliseconds, so appends
 * continue meanwhile. It is idempotent: after an abort or a crash, the same call completes it.
 */
export interface StoreTask {
  readonly signal?: AbortSignal | undefined;
  /** Receives the completed fraction, from 0 to 1. */
  readonly onProgress?: ((fraction: number) => void) | undefined;
  /**
   * The end of a commit at or after the record of this removal. On a store with `transact`, each write fails with
   * `LedgerConflictError` once a restore has discarded it, so that the restored history loses nothing.
   */
  readonly recordedAt?: { readonly pool: string; readonly head: Head } | undefined;
}

export interface StreamDeletion extends StoreTask {
  readonly head?: Head | undefined;
}

export interface CopyDeletion extends StoreTask {
  /** A time in milliseconds since 1970. Newer copies are kept. */
  readonly createdBefore?: number | undefined;
}

/** Inclusive. */
export type PositionRange = readonly [first: number, last: number];

export interface Redaction {
  /** Ascending and disjoint. Positions that were trimmed are ignored. */
  readonly ranges: readonly PositionRange[];
  /** Receives each commit that overlaps a range. Returns its new payloads, or undefined to keep them. */
  readonly rewritePayloads: (commit: Commit) => readonly StoredPayload[] | undefined;
}

/**
 * Named streams of commits: one for each pool, one for each snapshot, and `ACCESS_STREAM`. Apart from a conflict and a
 * read of trimmed history, every failure is a `LedgerError`.
 */
export interface Ledger {
  /** The streams that have at least one event, except for snapshots, sorted by name. */
  listStreams(): Promise<string[]>;

  /** The streams that are pools. */
  listPools(): Promise<string[]>;

  /** The ids of the pool's snapshot streams, complete or not, in any order. */
  listSnapshotIds(pool: string): Promise<string[]>;

  /** Linearizable: reflects every append that finished before the call. For a stream without events, its start. */
  readHead(stream: string): Promise<Head>;

  /** The last trimmed event, or `EMPTY_HEAD`. */
  readStart(stream: string): Promise<Head>;

  /**
   * Appends consecutive commits atomically, and resolves once they are durable. Throws `LedgerConflictError` unless the
   * stream's head is the first one's `previous`, or is the last one itself from an earlier attempt. A store retries an
   * append whose outcome is unknown and then checks the head: success always means that the last commit was the head at
   * some time during the call.
   */
  append(stream: string, ...commits: Commit[]): Promise<void>;

  /**
   * The commits that have an event after position `after`, up to at least the head at the time of the call. Only a
   * first commit of format 1 may omit its events up to `after`. Throws `HistoryTrimmedError` when it reaches a trimmed
   * position. Memory use is bounded however slow the reader is.
   */
  read(stream: string, after: number): AsyncIterable<Commit>;

  /** Like `read`, but then waits for further commits, also of a stream that does not exist yet, until the signal aborts. */
  follow(stream: string, after: number, signal: AbortSignal): AsyncIterable<Commit>;

  /**
   * Only on a store that does not tell its followers of another process's appends, so that they would wait for its next
   * periodic check. Reports that the stream may have reached `position`.
   */
  notifyAppend?(stream: string, position: number): void;

  /**
   * Makes `start` the stream's start in one atomic step, and then deletes the commits up to it. `start` is the end of a
   * commit before the head, or any head if the stream is empty, which an import of trimmed history needs. A start never
   * moves backwards.
   */
  trim(stream: string, start: Head, task?: StoreTask): Promise<void>;

  /** Removes payloads. No hash changes, and no concurrent append or redaction is lost. */
  redact(stream: string, redaction: Redaction, task?: StoreTask): Promise<void>;

  /**
   * Afterwards the stream is as if it had never existed. Until then, reads of it may fail. With `head`, it does nothing
   * to a stream that ends elsewhere.
   */
  deleteStream(stream: string, task?: StreamDeletion): Promise<void>;

  /**
   * Removes the bytes of everything that was trimmed, redacted or deleted before the call from the store's files.
   * Resolves with undefined when they are gone, or else with what an operator still has to do.
   */
  purge(task?: StoreTask): Promise<string | undefined>;

  /**
   * Replaces `purge` after background retention, on a store whose server overwrites its write-ahead log in due course.
   * It leaves that log alone.
   */
  purgeInBackground?(task: StoreTask): Promise<string | undefined>;

  /**
   * Only on a store where a restore keeps a copy of the replaced ledger. Deletes each copy that may hold a payload of the
   * tenant in `pool`, or without `tenantId`, that holds the pool.
   */
  deleteCopies?(pool: string, tenantId: string | undefined, task?: CopyDeletion): Promise<void>;

  /** Only on a store that knows its size: that of all streams. The time that it takes does not depend on the size. */
  measureDiskUse?(): Promise<DiskUse | undefined>;

  /** For a store whose `purge` is expensive: the minimum interval between those that follow background retention. */
  readonly backgroundPurgeIntervalMs?: number;

  /** Sets a durable flag, stored outside the stream, that keeps a partially imported history from being served. */
  setImporting(pool: string, isImporting: boolean): Promise<void>;
  isImporting(pool: string): Promise<boolean>;

  /**
   * Only on a store that can discard events. Runs `action` in one transaction over all streams, which excludes every
   * other writer and is rolled back if `action` rejects or the process dies. Make no other call on this handle meanwhile.
   */
  transact?<Result>(action: (transaction: LedgerTransaction) => Promise<Result>): Promise<Result>;

  close(): Promise<void>;
}

export type LedgerReader = Pick<Ledger, "readHead" | "readStart" | "read">;

export interface LedgerTransaction
  extends LedgerReader, Pick<Ledger, "listSnapshotIds" | "append" | "trim" | "deleteStream" | "setImporting"> {
  /**
   * Discards each commit that has an event after `position`, so the new head may be earlier than `position`. If
   * `position` is before the start, it deletes the stream.
   */
  truncate(pool: string, position: number): Promise<void>;
}

/** A transaction, or an append-only ledger. */
export type LedgerWriter = Omit<LedgerTransaction, "truncate"> & Partial<LedgerTransaction>;

/** Retention has deleted the position that a reader needs. */
export class HistoryTrimmedError extends Error {
  override readonly name = "HistoryTrimmedError";
  readonly start: Head;

  constructor(stream: string, start: Head) {
    super(`the history of pool "${stream}" is retained only after position ${start.position}`);
    this.start = start;
  }
}

/** Another writer has appended, or the ledger was replaced since it was read. */
export class LedgerConflictError extends Error {
  override readonly name = "LedgerConflictError";

  constructor(stream: string, expected: Head) {
    super(`the ledger of pool "${stream}" no longer ends at position ${expected.position}`);
  }
}

/** `ledger_unavailable` may be transient. The others need an operator, and nothing is written to such a ledger. */
export type LedgerErrorCode = "ledger_unavailable" | "ledger_not_found" | "ledger_damaged" | "ledger_unsupported";

export class LedgerError extends Error {
  override readonly name = "LedgerError";
  readonly code: LedgerErrorCode;

  constructor(code: LedgerErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** `position` is the first at which a history can differ from the one that was written. */
export class BrokenChainError extends LedgerError {
  readonly position: number;
  readonly problem: string;

  constructor(position: number, problem: string) {
    super("ledger_damaged", `the ledger is corrupt at position ${position}: ${problem}; restore it from a backup`);
    this.position = position;
    this.problem = problem;
  }
}

/** Maximum length of an unknown event type in an error message. An export may contain any value there. */
const MAX_TYPE_CHARS = 80;

export function createNewerReleaseError(position: number, type: unknown): LedgerError {
  return new LedgerError(
    "ledger_unsupported",
    `event ${position} (${String(type).slice(0, MAX_TYPE_CHARS)}) was written by a newer release of Leasehold; upgrade to read this ledger`,
  );
}

export function filterPoolNames(streams: readonly string[]): string[] {
  return streams.filter((stream) => POOL_NAME.test(stream));
}

export function getSnapshotStream(pool: string, snapshotId: string): string {
  return `${SNAPSHOT_PREFIX}${pool}/${snapshotId}`;
}

/** Drops the other fields of a commit or an event. */
export function toHead({ position, hash }: Head): Head {
  return { position, hash };
}

export function isSameHead(a: Head, b: Head): boolean {
  return a.position === b.position && a.hash === b.hash;
}
