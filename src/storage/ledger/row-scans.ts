// Reads and redactions for the stores that keep a row for each commit, on top of their query for a batch of rows.
import { yieldToEventLoop } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { HistoryTrimmedError } from "./ledger.ts";
import { measureCommit } from "./facts.ts";
import type { Commit, Head, Redaction, StoreTask } from "./ledger.ts";

/** Number of characters that a read returns before it yields to the event loop. */
const CHARS_PER_YIELD = 256 * 1024;

/** A step of a long operation ends at either limit, which takes a few milliseconds. */
export const STEP_BYTES = 256 * 1024;
export const STEP_ROWS = 256;

export interface CommitBatch {
  readonly start: Head;
  /** Empty at the head, and before the start. */
  readonly commits: readonly Commit[];
  readonly chars: number;
  /** True if the batch is known to end at the head, which saves the query for an empty one. */
  readonly isAtHead?: boolean;
}

/** Returns consecutive commits that have an event after position `after`. It may return fewer than `maxRows`. */
export type ReadBatch = (after: number, maxRows: number) => CommitBatch | Promise<CommitBatch>;

export interface BatchLimits {
  /** A read starts with this many rows, and doubles its batches up to `maxRows`. */
  readonly firstRows: number;
  readonly maxRows: number;
  /** The rest of a batch of this age is discarded, so that a slow reader gets no payload that was removed meanwhile. */
  readonly maxAgeMs: number;
}

export interface Rewrite {
  readonly original: Commit;
  readonly payloads: Commit["payloads"];
}

/** Implements `Ledger.read`. */
export async function* readInBatches(
  clock: Clock,
  stream: string,
  after: number,
  readBatch: ReadBatch,
  limits: BatchLimits,
): AsyncGenerator<Commit> {
  let [position, maxRows, unyieldedChars] = [after, limits.firstRows, 0];
  for (;;) {
    const { start, commits, chars, isAtHead } = await readBatch(position, maxRows);
    if (position < start.position) throw new HistoryTrimmedError(stream, start);
    if (commits.length === 0) return;
    const expiresAt = clock.monotonicMs() + limits.maxAgeMs;
    maxRows = Math.min(2 * maxRows, limits.maxRows);
    for (const commit of commits) {
      yield commit;
      position = commit.position;
      if (clock.monotonicMs() <= expiresAt) continue;
      maxRows = 1;
      break;
    }
    if (isAtHead && position === commits.at(-1)!.position) return;
    unyieldedChars += chars;
    if (unyieldedChars < CHARS_PER_YIELD) continue;
    unyieldedChars = 0;
    await yieldToEventLoop(clock);
  }
}

export interface RedactionTarget {
  readonly clock: Clock;
  readonly head: Head;
  readonly readBatch: ReadBatch;
  /** Writes one step. A concurrent redaction may have changed an `original` since it was read. */
  readonly applyRewrites: (rewrites: readonly Rewrite[]) => Promise<void>;
}

/** Reads and rewrites commits without a lock, and passes those that change to the store, one step at a time. */
export async function redactInSteps(
  { clock, head, readBatch, applyRewrites }: RedactionTarget,
  { ranges, rewritePayloads }: Redaction,
  task: StoreTask,
): Promise<void> {
  const end = Math.min(head.position, ranges.at(-1)?.[1] ?? 0);
  const rewrites: Rewrite[] = [];
  let [position, bytes, commitCount] = [0, 0, 0];
  const endStep = async (): Promise<void> => {
    await (rewrites.length === 0 ? yieldToEventLoop(clock) : applyRewrites(rewrites));
    task.signal?.throwIfAborted();
    [rewrites.length, bytes, commitCount] = [0, 0, 0];
    if (position < end) task.onProgress?.(position / end);
  };
  task.signal?.throwIfAborted();
  for (const [first, last] of ranges) {
    position = Math.max(position, first - 1);
    for (let maxRows = 1; position < Math.min(last, end); maxRows = Math.min(2 * maxRows, STEP_ROWS)) {
      const { start, commits } = await readBatch(position, maxRows);
      if (position < start.position) position = start.position;
      else if (commits.length === 0) position = end;
      for (const original of commits) {
        if (original.previous.position >= Math.min(last, end)) break;
        const payloads = rewritePayloads(original);
        if (payloads !== undefined) rewrites.push({ original, payloads });
        position = original.position;
        bytes += measureCommit(original);
      }
      commitCount += commits.length;
      if (bytes >= STEP_BYTES || commitCount >= STEP_ROWS) await endStep();
    }
  }
  if (rewrites.length > 0) await endStep();
}
