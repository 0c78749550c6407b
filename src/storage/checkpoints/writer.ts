// One thread writes the large checkpoints of all pools in the process. It is only an optimization: if it has not
// started a job or fails it, the caller writes the checkpoint itself, and so receives any error. Without it
// the longest stall of a busy controller is ten times as long.
import type { Worker } from "node:worker_threads";
import { sleep, systemClock } from "../../platform/clock.ts";
import { getFileBytes } from "../../platform/disk-use.ts";
import { startThread } from "../../platform/threads.ts";
import type { CheckpointChanges } from "./changes.ts";

export const WriteStage = { waiting: 0, writing: 1, written: 2, dropped: 3 } as const;

export interface WriteJob {
  readonly path: string;
  /** Detects that the store was deleted and another was created at `path`. */
  readonly inode: bigint;
  /** If undefined, the job only copies the write-ahead log into the file. */
  readonly changes: CheckpointChanges | undefined;
  /** One shared `WriteStage` value, so that the caller can wait for the job synchronously. */
  readonly stage: Int32Array;
}

/** Reached only if the thread dies during a write. */
const MAX_WAIT_MS = 60_000;
const POLL_INTERVAL_MS = 2;
/** A smaller write-ahead log is copied in a few milliseconds. */
const BACKGROUND_WAL_BYTES = 1024 * 1024;

let thread: Worker | undefined;

function startWriter(): Worker {
  const started = startThread("storage/checkpoints/writer-thread");
  started
    .on("error", () => {})
    .on("exit", () => (thread = undefined))
    .unref();
  return started;
}

export function hasLargeWal(path: string): boolean {
  return getFileBytes(`${path}-wal`) >= BACKGROUND_WAL_BYTES;
}

/** The thread reports its progress only in shared memory. */
export async function waitWhile(isBusy: () => boolean): Promise<void> {
  while (isBusy()) await sleep(systemClock, POLL_INTERVAL_MS);
}

export class BackgroundWrite {
  readonly #stage = new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT));
  readonly #thread = (thread ??= startWriter());

  constructor(job: Omit<WriteJob, "stage">) {
    this.#thread.postMessage({ ...job, stage: this.#stage } satisfies WriteJob);
  }

  get isInProgress(): boolean {
    return this.#thread === thread && Atomics.load(this.#stage, 0) <= WriteStage.writing;
  }

  get isWritten(): boolean {
    return Atomics.load(this.#stage, 0) === WriteStage.written;
  }

  /** Cancels the job, or blocks until it ends if it has started. */
  cancelOrWait(): void {
    Atomics.compareExchange(this.#stage, 0, WriteStage.waiting, WriteStage.dropped);
    if (this.isInProgress) Atomics.wait(this.#stage, 0, WriteStage.writing, MAX_WAIT_MS);
  }
}
