// Restores a backup into any `Ledger`. The whole backup is verified before the first write. A store with transactions
// then changes atomically; an append-only one accepts only pools that need no truncation, and marks them until it is done.
import type { Actor } from "../events/envelope.ts";
import { DeletionLog } from "../storage/deletions/deletion-log.ts";
import { CommitBuilder } from "../storage/ledger/commit-builder.ts";
import { hasHistory, readEventAt, readHeadAt } from "../storage/ledger/lookups.ts";
import { checkNotImporting } from "../storage/ledger/importing.ts";
import {
  ACCESS_STREAM,
  DELETIONS_STREAM,
  EMPTY_HEAD,
  toHead,
  isSameHead,
  LedgerConflictError,
  LedgerError,
} from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger, LedgerWriter } from "../storage/ledger/ledger.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { systemRandom } from "../platform/random.ts";
import type { Random } from "../platform/random.ts";
import type { EventData } from "../events/catalog.ts";
import { copySnapshots, deleteSnapshots, verifySnapshots } from "./backup-snapshots.ts";
import { appendBatched } from "./batches.ts";
import { readVerifiedCommits } from "./history.ts";
import { CANNOT_DISCARD_MESSAGE, compareStreams, ignoreCorruption } from "./compare.ts";
import type { Comparison } from "./compare.ts";
import { hasRemovalAfter, listErasuresAfter } from "./removal-records.ts";
import type { RequestedErasure } from "./removal-records.ts";
import { restoreRecords } from "./restore-records.ts";
import type { RecordsOutcome } from "./restore-records.ts";
import { findSharedPosition } from "./restore-shared.ts";
import { selectPools } from "./source.ts";

export interface RestoreOptions {
  readonly actorName?: string | undefined;
  /** The ledger that `target` replaces, if that is another one. It is only read. */
  readonly replaced?: Ledger | undefined;
}

export interface RestoredPool {
  readonly pool: string;
  readonly backupHead: Head;
  /** Events of the replaced history that the backup lacks. Null if that history was missing or unreadable. */
  readonly discardedEventCount: number | null;
  /** `LedgerRestored`, which follows `backupHead`. */
  readonly head: Head;
  /** The erasures that the backup precedes, so that their tenants' content is back. */
  readonly erasuresToRepeat: readonly RequestedErasure[];
  /** False if the replaced history was missing or corrupt, so that there may be further erasures. */
  readonly areErasuresKnown: boolean;
}

export interface RequestedDeletion {
  readonly pool: string;
  readonly requestedAtUtc: string;
}

export interface RestoreResult {
  readonly pools: readonly RestoredPool[];
  /** Pools of the target that the backup lacks. They are unchanged. */
  readonly otherPools: readonly string[];
  /** The restored pools that were deleted after the backup. */
  readonly deletionsToRepeat: readonly RequestedDeletion[];
  readonly access: RecordsOutcome;
}

interface PoolPlan extends Comparison {
  readonly pool: string;
}

type RestoredFields = Omit<EventData<"LedgerRestored">, "restoreId">;

/** The `LedgerRestored` commit that follows `backupHead`. `at` must not precede that event's time. */
export function createRestoredCommit(fields: RestoredFields, at: number, random: Random, actorName?: string): Commit {
  const builder = new CommitBuilder(fields.backupHead, at, random);
  const restoreId = random.id();
  const actor: Actor = actorName === undefined ? { subject: "restore" } : { subject: "restore", name: actorName };
  builder.add({ type: "LedgerRestored", data: { restoreId, ...fields } }, restoreId, actor);
  return builder.seal();
}

type PoolOutcome = Omit<RestoredPool, "head">;

/** `replaced` must still hold the history that `fields` describes. */
async function describeRestore(replaced: LedgerWriter, pool: string, fields: RestoredFields): Promise<PoolOutcome> {
  const { backupHead, replacedHead, sharedPosition } = fields;
  const found = replacedHead && (await ignoreCorruption(listErasuresAfter(replaced, pool, sharedPosition)));
  return {
    pool,
    backupHead,
    discardedEventCount: replacedHead && replacedHead.position - sharedPosition,
    erasuresToRepeat: found?.erasures ?? [],
    areErasuresKnown: found?.isComplete ?? false,
  };
}

/** A running controller may have removed something from the identical part since the comparison. */
async function isStillIdentical(writer: LedgerWriter, plan: PoolPlan): Promise<boolean> {
  const { pool, backupStart, identicalPosition } = plan;
  if (!isSameHead(await writer.readStart(pool), backupStart)) return false;
  return !(await hasRemovalAfter(writer, pool, Math.max(identicalPosition, backupStart.position)));
}

async function restorePool(
  backup: Ledger,
  writer: LedgerWriter,
  plan: PoolPlan,
  options: RestoreOptions,
): Promise<RestoredPool> {
  const { pool, backupStart, backupHead, identicalPosition } = plan;
  const replaced = options.replaced ?? writer;
  const liveHead = (await ignoreCorruption(replaced.readHead(pool))) ?? EMPTY_HEAD;
  const replacedHead = liveHead.position === 0 ? null : liveHead;
  const histories = [
    { ledger: backup, head: backupHead },
    { ledger: replaced, head: liveHead },
  ] as const;
  const fields = { backupHead, replacedHead, sharedPosition: await findSharedPosition(pool, ...histories) };
  const outcome = await describeRestore(replaced, pool, fields);

  await writer.truncate?.(pool, (await ignoreCorruption(isStillIdentical(writer, plan))) ? identicalPosition : 0);
  if (backupStart.position > 0) await writer.trim(pool, backupStart);
  const keptHead = await writer.readHead(pool);
  if (!(await hasHistory(backup, pool, keptHead))) throw new LedgerConflictError(pool, keptHead);
  await appendBatched(writer, pool, keptHead, readVerifiedCommits(backup, pool, keptHead));
  await deleteSnapshots(writer, pool);
  await copySnapshots(backup, writer, pool, backupHead);

  const lastAt = (await readEventAt(backup, pool, backupHead.position))!.at;
  const commit = createRestoredCommit(fields, Math.max(lastAt, Date.now()), systemRandom, options.actorName);
  await writer.append(pool, commit);
  await writer.setImporting(pool, false);
  return { ...outcome, head: toHead(commit) };
}

/** Undefined unless the pool continues the backup with a `LedgerRestored`. */
async function findEarlierRestore(
  target: Ledger,
  plan: PoolPlan,
  { replaced }: RestoreOptions,
): Promise<RestoredPool | undefined> {
  const { pool, backupHead, identicalPosition } = plan;
  const event = identicalPosition === backupHead.position && (await readEventAt(target, pool, backupHead.position + 1));
  if (!event || event.type !== "LedgerRestored") return undefined;
  return { ...(await describeRestore(replaced ?? target, pool, event.data)), head: toHead(event) };
}

/** Rejects before the first write unless each pool can be restored by appends. Returns those that are restored already. */
async function planAppends(
  target: Ledger,
  plans: readonly PoolPlan[],
  options: RestoreOptions,
): Promise<Map<string, RestoredPool>> {
  const markedPools = new Set<string>();
  for (const { pool } of plans) if (await target.isImporting(pool)) markedPools.add(pool);
  const restored = new Map<string, RestoredPool>();
  for (const plan of plans) {
    const { pool, backupHead, identicalPosition } = plan;
    const earlier = markedPools.size > 0 ? await findEarlierRestore(target, plan, options) : undefined;
    if (earlier !== undefined) restored.set(pool, earlier);
    const head = await ignoreCorruption(target.readHead(pool));
    const isPrefix = head?.position === identicalPosition;
    if (earlier || (isPrefix && (head.position === 0 || markedPools.has(pool) || isSameHead(head, backupHead))))
      continue;
    throw new LeaseholdError("invalid_request", `pool "${pool}" ${CANNOT_DISCARD_MESSAGE}`);
  }
  return restored;
}

async function restoreByAppends(
  backup: Ledger,
  target: Ledger,
  plans: readonly PoolPlan[],
  restored: ReadonlyMap<string, RestoredPool>,
  options: RestoreOptions,
): Promise<RestoredPool[]> {
  for (const { pool, identicalPosition, backupHead } of plans) {
    if (identicalPosition < backupHead.position) await target.setImporting(pool, true);
  }
  const pools: RestoredPool[] = [];
  for (const plan of plans) {
    try {
      if (restored.has(plan.pool)) await target.setImporting(plan.pool, false);
      pools.push(restored.get(plan.pool) ?? (await restorePool(backup, target, plan, options)));
    } catch (error) {
      if (!(error instanceof LedgerConflictError)) throw error;
      // A controller created the pool just before the mark, which would keep it from being served permanently.
      const first = await readHeadAt(backup, plan.pool, plan.backupStart.position + 1);
      if (!(await hasHistory(target, plan.pool, first!))) await target.setImporting(plan.pool, false);
      throw new LedgerError("ledger_unavailable", `another process wrote to pool "${plan.pool}" during the restore`);
    }
  }
  return pools;
}

async function readDeletionLog(ledger: Ledger): Promise<DeletionLog> {
  const log = new DeletionLog(ledger);
  await log.sync();
  return log;
}

function listLaterDeletions(
  pool: string,
  backupLog: DeletionLog,
  liveLog: DeletionLog | undefined,
): RequestedDeletion[] {
  const knownIds = new Set(backupLog.listDeletions(pool).map(({ deletionId }) => deletionId));
  const deletion = liveLog?.listDeletions(pool).find(({ deletionId }) => !knownIds.has(deletionId));
  return deletion === undefined ? [] : [{ pool, requestedAtUtc: deletion.requestedAtUtc }];
}

export async function restoreLedger(backup: Ledger, target: Ledger, options: RestoreOptions): Promise<RestoreResult> {
  const backupLog = await readDeletionLog(backup);
  const plans: PoolPlan[] = [];
  for (const pool of await selectPools(backup, undefined)) {
    // A plain copy of a ledger may hold part of such a pool.
    if (backupLog.findUnfinished(pool) !== undefined) continue;
    await checkNotImporting(backup, pool);
    plans.push({ pool, ...(await compareStreams(backup, target, pool)) });
    await verifySnapshots(backup, pool);
  }
  const accessPlan = await compareStreams(backup, target, ACCESS_STREAM);
  const deletionsPlan = await compareStreams(backup, target, DELETIONS_STREAM);
  const otherPools = (await target.listPools()).filter((pool) => !plans.some((plan) => plan.pool === pool));
  const liveLog = await ignoreCorruption(readDeletionLog(options.replaced ?? target));
  const deletionsToRepeat = plans.flatMap(({ pool }) => listLaterDeletions(pool, backupLog, liveLog));
  async function restoreRecordStreams(writer: LedgerWriter): Promise<RecordsOutcome> {
    await restoreRecords(DELETIONS_STREAM, backup, writer, deletionsPlan, options.replaced);
    return restoreRecords(ACCESS_STREAM, backup, writer, accessPlan, options.replaced);
  }

  if (target.transact === undefined) {
    const restored = await planAppends(target, plans, options);
    const access = await restoreRecordStreams(target);
    const pools = await restoreByAppends(backup, target, plans, restored, options);
    return { pools, otherPools, deletionsToRepeat, access };
  }
  return target.transact(async (transaction) => {
    const access = await restoreRecordStreams(transaction);
    const pools: RestoredPool[] = [];
    for (const plan of plans) pools.push(await restorePool(backup, transaction, plan, options));
    return { pools, otherPools, deletionsToRepeat, access };
  });
}
