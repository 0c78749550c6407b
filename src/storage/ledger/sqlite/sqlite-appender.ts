// Selects the thread that writes a commit. On a fast disk the caller writes, because a round trip to a thread costs
// more than the sync. On a slow disk the writer thread does, so that the controller can process requests meanwhile.
import type { DatabaseSync } from "node:sqlite";
import { countRowBytes, prepareAppend } from "./sqlite-append.ts";
import type { AppendRows, AppendResult, CommitRow } from "./sqlite-append.ts";
import { IN_MEMORY } from "./sqlite-file.ts";
import { SqliteWriter } from "./sqlite-writer.ts";

/** Average append duration above which the thread writes. Higher for small appends, which delay few requests. */
const SLOW_APPEND_MS = { large: 1, small: 3 };
const LARGE_BYTES = 32 * 1024;
/** Weight and upper bound of one sample in `#averageMs`, so that a single stall does not classify the disk as slow. */
const SAMPLE_WEIGHT = 1 / 16;
const MAX_SAMPLE_MS = 6;
/**
 * SQLite checkpoints a full write-ahead log during an append, which then takes 50 times as long. The thread checkpoints
 * after this many bytes, so that little remains for the automatic checkpoint.
 */
const WAL_CHECKPOINT_BYTES = 512 * 1024;
const CONCURRENT_CHECKPOINT_BYTES = 2 * 1024 * 1024;

export class SqliteAppender {
  readonly #path: string;
  readonly #database: DatabaseSync;
  /** Prepared at the first append, because a read-only view of a format 1 file cannot prepare it. */
  #appendInline: AppendRows | undefined;
  #writer: SqliteWriter | undefined;
  /** A second thread, which only checkpoints. It starts when the first one writes large commits. */
  #checkpointer: SqliteWriter | undefined;
  #averageMs = 0;
  #walBytes = 0;

  constructor(path: string, database: DatabaseSync) {
    this.#path = path;
    this.#database = database;
  }

  /** Whether each row was written. */
  append(rows: readonly CommitRow[]): readonly boolean[] | Promise<readonly boolean[]> {
    const bytes = countRowBytes(rows);
    const isSlow = this.#averageMs > SLOW_APPEND_MS[bytes >= LARGE_BYTES ? "large" : "small"];
    // While the thread holds the write lock, a write from this thread would block the event loop.
    const writer = isSlow || this.#writer?.isBusy ? this.#getReadyWriter() : undefined;
    if (writer !== undefined) {
      const appended = writer.append(rows);
      if (bytes >= WAL_CHECKPOINT_BYTES) this.#checkpointBesideWriter(bytes);
      return appended.then((result) => this.#recordDuration(result));
    }
    this.#appendInline ??= prepareAppend(this.#database);
    const areWritten = this.#recordDuration(this.#appendInline(rows));
    this.#walBytes += bytes;
    if (this.#walBytes >= WAL_CHECKPOINT_BYTES) {
      this.#walBytes = 0;
      this.#getReadyWriter()?.checkpointWal();
    }
    return areWritten;
  }

  async close(): Promise<void> {
    await this.#checkpointer?.close();
    await this.#writer?.close();
  }

  /**
   * The log restarts only after a checkpoint that no append overlaps, which is the automatic one. That is skipped while
   * another runs, so bytes are not counted meanwhile: some appends then always fall between two of these.
   */
  #checkpointBesideWriter(bytes: number): void {
    const checkpointer = (this.#checkpointer ??= new SqliteWriter(this.#path));
    if (!checkpointer.isReady || checkpointer.isCheckpointing) return;
    this.#walBytes += bytes;
    if (this.#walBytes < CONCURRENT_CHECKPOINT_BYTES) return;
    this.#walBytes = 0;
    checkpointer.checkpointWal();
  }

  #recordDuration({ areWritten, durationMs }: AppendResult): readonly boolean[] {
    this.#averageMs += (Math.min(durationMs, MAX_SAMPLE_MS) - this.#averageMs) * SAMPLE_WEIGHT;
    return areWritten;
  }

  #getReadyWriter(): SqliteWriter | undefined {
    if (this.#path === IN_MEMORY) return undefined;
    this.#writer ??= new SqliteWriter(this.#path);
    return this.#writer.isReady ? this.#writer : undefined;
  }
}
