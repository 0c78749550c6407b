// Copies an export into an empty pool. An append cannot be undone, so the whole export is verified before the first
// one. The pool is marked as importing from then until after the last append.
import { CommitBuilder } from "../storage/ledger/commit-builder.ts";
import {
  BrokenChainError,
  getSnapshotStream,
  isSameHead,
  LedgerConflictError,
  LedgerError,
} from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger } from "../storage/ledger/ledger.ts";
import { hasHistory, readEventAt } from "../storage/ledger/lookups.ts";
import { CorruptSnapshotError } from "../storage/snapshots/format.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { validatePoolName } from "../protocol/ids.ts";
import { systemRandom } from "../platform/random.ts";
import { appendBatched } from "./batches.ts";
import { ViolationError } from "./checker/violation.ts";
import { mergeAccessRecords } from "./export-access.ts";
import { toFailure } from "./failure.ts";
import { eraseImportedTenants } from "./import-erasure.ts";
import type { NotedHead } from "./noted-head.ts";
import { withLedger } from "./source.ts";
import type { LedgerFlags } from "./source.ts";
import { VerifiedExport } from "./verified-export.ts";

const IMPORT_ACTOR = { subject: "import" };

export interface ImportResult {
  readonly pool: string;
  readonly eventCount: number;
  /** Number of events that an interrupted import had already copied. */
  readonly resumedAfter: number;
  /** The tenants that were erased, because the export omits their payloads. */
  readonly erasedTenantIds: readonly string[];
  /** The imported events are followed by `LedgerImported`, and then by the events of the erasures. */
  readonly head: Head;
}

function createOccupiedError(pool: string, problem: string): LeaseholdError {
  return new LeaseholdError("invalid_request", `pool "${pool}" ${problem}; import into another pool or ledger`);
}

/** Whether an import of this export could have been interrupted at `head`. */
async function canResumeAt(verified: VerifiedExport, ledger: Ledger, pool: string, head: Head): Promise<boolean> {
  const next = verified.getCommitAfter(head.position);
  if (next !== undefined) return isSameHead(next.previous, head);
  if (isSameHead(head, verified.head)) return true;
  if (head.position < verified.head.position || !(await hasHistory(ledger, pool, verified.head))) return false;
  return (await readEventAt(ledger, pool, verified.head.position + 1))?.type === "LedgerImported";
}

function* listCommitsAfter(verified: VerifiedExport, position: number): Generator<Commit> {
  for (let commit = verified.getCommitAfter(position); commit; commit = verified.getCommitAfter(commit.position))
    yield commit;
  const { head, lastAt, eventCount } = verified;
  if (position > head.position) return;
  const builder = new CommitBuilder(head, Math.max(lastAt, Date.now()), systemRandom);
  builder.add({ type: "LedgerImported", data: { eventCount } }, systemRandom.id(), IMPORT_ACTOR);
  yield builder.seal();
}

/** `after` is the pool's head. Returns the new one. */
async function copyExport(verified: VerifiedExport, ledger: Ledger, pool: string, after: Head): Promise<Head> {
  const { snapshots } = verified.file;
  if (after.position < snapshots.start.position) await ledger.trim(pool, (after = snapshots.start));
  const head = await appendBatched(ledger, pool, after, listCommitsAfter(verified, after.position));
  for (const snapshotId of await snapshots.listSnapshotIds()) {
    const stream = getSnapshotStream(pool, snapshotId);
    const copied = await ledger.readHead(stream);
    await appendBatched(ledger, stream, copied, verified.readSnapshotCommits(snapshotId, copied.position));
  }
  if (verified.redactedTenantIds.length === 0) return head;
  return eraseImportedTenants(ledger, pool, verified.redactedTenantIds, verified.head.position, IMPORT_ACTOR);
}

async function importInto(verified: VerifiedExport, ledger: Ledger, pool: string): Promise<ImportResult> {
  const { eventCount, redactedTenantIds: erasedTenantIds, file } = verified;
  const { start } = file.snapshots;
  const after = await ledger.readHead(pool);
  const wasMarked = await ledger.isImporting(pool);
  if (after.position === 0) await ledger.setImporting(pool, true);
  else if (!wasMarked) throw createOccupiedError(pool, `is not empty: it has ${after.position} events`);
  else if (!isSameHead(await ledger.readStart(pool), start) || !(await canResumeAt(verified, ledger, pool, after)))
    throw createOccupiedError(pool, "holds an unfinished import of another export, which only that export can finish");
  await mergeAccessRecords(ledger, file.header.accessRecords ?? []);
  let head: Head;
  try {
    head = await copyExport(verified, ledger, pool, after);
  } catch (error) {
    if (!(error instanceof LedgerConflictError)) throw error;
    // A controller created the pool concurrently, and the mark would permanently keep it from being served.
    if (!wasMarked && !(await hasHistory(ledger, pool, verified.getCommitAfter(start.position)!))) {
      await ledger.setImporting(pool, false);
    }
    throw new LedgerError("ledger_unavailable", `another process wrote to pool "${pool}" during the import`);
  }
  await ledger.setImporting(pool, false);
  const resumedAfter = Math.min(Math.max(0, after.position - start.position), eventCount);
  return { pool, eventCount, resumedAfter, erasedTenantIds, head };
}

export async function importExport(path: string, target: LedgerFlags, noted?: NotedHead): Promise<ImportResult> {
  const pool = validatePoolName(target.pool);
  using verified = new VerifiedExport(path);
  await verified.load(noted).catch((error: unknown) => {
    const isCorrupt =
      error instanceof BrokenChainError ||
      error instanceof CorruptSnapshotError ||
      (error instanceof ViolationError && (error.rule === "snapshot" || error.rule === "retention"));
    if (!isCorrupt) throw error;
    const { position, problem } = toFailure(error);
    const message = `the export is corrupt at position ${position}, line ${verified.file.lineNumber}: ${problem}`;
    throw new LedgerError("ledger_damaged", `${message}; nothing was imported`);
  });
  return await withLedger(target, (ledger) => importInto(verified, ledger, pool), { isReadOnly: false });
}
