// `audit verify`: checks the chain, the noted head and the guarantees in one pass, and stops at the first violation.
import type { DeletionLog } from "../storage/deletions/deletion-log.ts";
import { EMPTY_HEAD, toHead } from "../storage/ledger/ledger.ts";
import type { Head, Ledger } from "../storage/ledger/ledger.ts";
import { CorruptSnapshotError } from "../storage/snapshots/format.ts";
import type { Snapshot } from "../storage/snapshots/format.ts";
import { readSnapshot } from "../storage/snapshots/read.ts";
import { readAccessEvents } from "../storage/tokens/events.ts";
import { Checker } from "./checker/checker.ts";
import type { Chunk } from "./checker/finished-executions.ts";
import { SnapshotRows } from "./checker/snapshot-rows.ts";
import { fail, ViolationError } from "./checker/violation.ts";
import { ExportFile } from "./export-file.ts";
import { toFailure } from "./failure.ts";
import type { VerifyFailure } from "./failure.ts";
import type { History } from "./history.ts";
import { requireNotedHead, toAuditedRestore } from "./noted-head.ts";
import type { NotedHead, AuditedRestore } from "./noted-head.ts";
import type { Origin } from "./origin.ts";
import { SnapshotRecords } from "./snapshot-records.ts";
import { TemporaryMap } from "./temporary-map.ts";

export interface VerifySuccess {
  readonly ok: true;
  /** The head of the snapshot that the check began at. The counts include what was unfinished there. */
  readonly after?: Head | undefined;
  readonly head: Head;
  readonly executions: number;
  readonly leases: number;
  /** Number of leases that have not ended. */
  readonly openLeases: number;
  readonly payloadsLeftOut: number;
  readonly restores: readonly AuditedRestore[];
  /** For a ledger: the number of snapshots that were recomputed. */
  readonly snapshots?: number;
}

export type VerifyResult = VerifySuccess | VerifyFailure;

async function restoreChecker(checker: Checker, { store, pool }: Origin, base: Snapshot): Promise<void> {
  const rows = new SnapshotRows();
  try {
    for await (const chunk of readSnapshot(store, pool, base)) for (const row of chunk.rows) rows.add(row);
    if (rows.get("progress").position !== base.head.position) fail("snapshot", "its rows are of another position");
    checker.restore(rows);
  } catch (error) {
    if (!(error instanceof ViolationError)) throw error;
    throw new CorruptSnapshotError(base.snapshotId, error.problem);
  }
}

/** `history` follows the base of `origin`. Without `origin`, it begins at the first event, and no snapshot is read. */
export async function auditHistory(history: History, noted?: NotedHead, origin?: Origin): Promise<VerifyResult> {
  using chunks = new TemporaryMap<number, Chunk>();
  const checker = new Checker(chunks);
  const records = origin && new SnapshotRecords(origin);
  const after = origin?.base?.head;
  let head = after ?? EMPTY_HEAD;
  let payloadsLeftOut = 0;
  const restores: AuditedRestore[] = [];
  try {
    if (origin?.base !== undefined) await restoreChecker(checker, origin, origin.base);
    try {
      for await (const { commit, events } of requireNotedHead(noted, history, after)) {
        for (const event of events) {
          checker.check(event);
          records?.observe(event);
          if (event.isErased) payloadsLeftOut += 1;
          if (event.type === "LedgerRestored") restores.push(toAuditedRestore(event));
        }
        head = commit;
      }
    } catch (error) {
      // Retention explains a head before the start only if that start is recorded.
      if (error instanceof ViolationError && error.rule === "trimmed") await records?.check();
      throw error;
    }
    await records?.check();
    return { ok: true, after, head: toHead(head), ...checker.counts, payloadsLeftOut, restores };
  } catch (error) {
    return toFailure(error);
  }
}

/** `line` locates a failure. */
export async function verifyExport(path: string, noted?: NotedHead): Promise<VerifyResult & { line?: number }> {
  using file = new ExportFile(path);
  const result = await file.readOrigin().then((origin) => auditHistory(file.readHistory(), noted, origin), toFailure);
  return result.ok ? result : { ...result, line: file.lineNumber };
}

export type StreamReport = Pick<VerifySuccess, "ok" | "head"> | VerifyFailure;

/** Resolves with undefined if the stream has no event. */
export async function verifyAccessStream(ledger: Ledger): Promise<StreamReport | undefined> {
  let head = EMPTY_HEAD;
  try {
    for await (const [, { position, hash }] of readAccessEvents(ledger, EMPTY_HEAD)) head = { position, hash };
    return head === EMPTY_HEAD ? undefined : { ok: true, head };
  } catch (error) {
    return toFailure(error);
  }
}

/** Reads the log's stream. Resolves with undefined if it has no event. */
export function verifyDeletionLog(log: DeletionLog): Promise<StreamReport | undefined> {
  return log
    .sync()
    .then(() => (log.table.head.position === 0 ? undefined : { ok: true, head: log.table.head }), toFailure);
}
