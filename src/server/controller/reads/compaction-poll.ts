// The long poll for a compaction. The request names what it waits for, so the SDK can repeat it with any leader.
import { getRemovedPositions } from "../../../domain/queries/pool.ts";
import type { Rejection } from "../../../protocol/errors.ts";
import type { Request } from "../../../protocol/operations.ts";
import type { CompactionInfo } from "../../../protocol/results.ts";
import { PendingResult, Query } from "./query.ts";

/** The memory of a waiter with its timer. */
const WAITER_BYTES = 1_024;

/** Replies once the compaction is done, or else after `waitMs` with its progress, or with the error that delays it. */
export function pollCompaction({ asOfUtc, waitMs = 0 }: Request<"compact">, arrivalTime: number): Query {
  // A time in the future would remove what is younger than the period.
  const asOf = Math.min(arrivalTime, asOfUtc === undefined ? Infinity : Date.parse(asOfUtc));
  return new Query(({ state, maintenance, now }): CompactionInfo | PendingResult | Rejection => {
    const compaction = maintenance.requestCompaction(asOf);
    const isDone = compaction !== undefined;
    const remainingMs = arrivalTime + waitMs - now;
    if (!isDone && remainingMs > 0)
      return new PendingResult(WAITER_BYTES, (resume) => maintenance.waitForJob(remainingMs, () => resume()));
    if (!isDone && maintenance.failure !== undefined) return maintenance.failure;
    return {
      isDone,
      asOfUtc: new Date(asOf).toISOString(),
      progress: isDone ? null : (maintenance.progress ?? null),
      ...getRemovedPositions(state),
      manualStep: compaction?.manualStep ?? null,
    };
  });
}
