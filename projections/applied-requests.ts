import type { History, HistoryTable } from "./history.ts";

/** Bounded, because a client may reuse one correlation id for all requests. */
const RECORD_TTL_MS = 3_600_000;

type AppliedRequest = readonly [contentDigest: string, at: number];

function isRecent([, appliedAt]: AppliedRequest, now: number): boolean {
  return now < appliedAt + RECORD_TTL_MS;
}

/** The last applied request for each client correlation id, so that a new leader can detect duplicates. */
export class AppliedRequests {
  readonly table: HistoryTable<AppliedRequest>;

  constructor(history: History) {
    this.table = history.createTable("applied-requests", isRecent);
  }

  isApplied(requestDigest: string, now: number): boolean {
    const [callDigest = "", contentDigest] = requestDigest.split(".");
    const row = this.table.get(callDigest);
    return row !== undefined && row[0] === contentDigest && isRecent(row, now);
  }

  recordRequest(requestDigest: string, at: number): void {
    const [callDigest = "", contentDigest = ""] = requestDigest.split(".");
    this.table.put(callDigest, [contentDigest, at]);
  }
}
