// `audit verify` on a ledger: selects the pools, including deleted ones, and checks the streams that belong to no pool.
import type { PoolDeletion } from "../protocol/results.ts";
import { DeletionLog, formatDeletion, toPoolDeletion } from "../storage/deletions/deletion-log.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import type { VerifyFailure } from "./failure.ts";
import type { NotedHead } from "./noted-head.ts";
import { selectOnePool, selectPools } from "./source.ts";
import { verifyPool } from "./verify-pool.ts";
import type { VerifyOptions } from "./verify-pool.ts";
import { verifyAccessStream, verifyDeletionLog } from "./verify.ts";
import type { StreamReport, VerifyResult } from "./verify.ts";

type DeletedResult = { readonly ok: true; readonly deletion: PoolDeletion };

/** For an export, `pool` is null and `line` locates a failure. */
export type PoolReport = (VerifyResult | DeletedResult) & { readonly pool: string | null; readonly line?: number };

export interface LedgerReport {
  readonly pools: readonly PoolReport[];
  readonly access?: StreamReport | undefined;
  readonly deletions?: StreamReport | undefined;
}

/** Only the last head of a deleted pool can be confirmed. */
function verifyDeletedPool(deletions: readonly PoolDeletion[], noted?: NotedHead): DeletedResult | VerifyFailure {
  const isNoted = ({ head }: PoolDeletion): boolean =>
    noted === undefined || (head?.hash === noted.hash && head.position === (noted.position ?? head.position));
  const deletion = deletions.findLast(isNoted);
  if (deletion !== undefined) return { ok: true, deletion };
  const last = deletions.at(-1)!;
  const problem = `${formatDeletion(last)}, which is not the noted head`;
  return { ok: false, position: last.head?.position ?? 0, rule: "head", problem };
}

/** Without `pool` or a noted head, it checks the whole ledger. */
export async function verifyLedger(
  ledger: Ledger,
  pool: string | undefined,
  options: VerifyOptions,
): Promise<LedgerReport> {
  const log = new DeletionLog(ledger);
  const deletions = await verifyDeletionLog(log);
  const stored = await ledger.listPools();
  const isDeleted = (name: string): boolean =>
    log.findUnfinished(name) !== undefined || (!stored.includes(name) && log.listDeletions(name).length > 0);
  const createReport = async (name: string): Promise<PoolReport> => ({
    pool: name,
    ...(isDeleted(name)
      ? verifyDeletedPool(log.listDeletions(name).map(toPoolDeletion), options.noted)
      : await verifyPool(ledger, name, options)),
  });
  // A head belongs to one pool.
  if (pool !== undefined || options.noted !== undefined)
    return {
      pools: [await createReport(pool !== undefined && isDeleted(pool) ? pool : await selectOnePool(ledger, pool))],
    };
  const pools: PoolReport[] = [];
  for (const name of deletions === undefined ? await selectPools(ledger, undefined) : stored)
    pools.push(await createReport(name));
  return { pools, access: await verifyAccessStream(ledger), deletions };
}
