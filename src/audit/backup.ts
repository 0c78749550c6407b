// A backup is a SQLite ledger in one self-contained file, whichever store it was copied from.
import { existsSync } from "node:fs";
import { mkdtemp, open, rename, rm } from "node:fs/promises";
import { dirname, join } from "node:path";
import { DeletionLog } from "../storage/deletions/deletion-log.ts";
import { checkNotImporting } from "../storage/ledger/importing.ts";
import { ACCESS_STREAM, DELETIONS_STREAM, EMPTY_HEAD, filterPoolNames, LedgerError } from "../storage/ledger/ledger.ts";
import { hasHistory } from "../storage/ledger/lookups.ts";
import type { Head, Ledger } from "../storage/ledger/ledger.ts";
import { SqliteLedger } from "../storage/ledger/sqlite/sqlite-ledger.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { copyPool, discardPool } from "./backup-pool.ts";
import { appendBatched } from "./batches.ts";
import { readVerifiedCommits } from "./history.ts";
import { selectPools } from "./source.ts";

export interface BackupResult {
  readonly file: string;
  readonly pools: readonly { readonly pool: string; readonly head: Head }[];
  readonly accessHead: Head;
}

/** Omits a pool whose deletion overlaps the backup. Returns the head of each copied stream. */
async function copyStreams(source: Ledger, copy: SqliteLedger): Promise<Map<string, Head>> {
  const [initialLog, log] = [new DeletionLog(source), new DeletionLog(source)];
  await initialLog.sync();
  async function isDeleted(pool: string): Promise<boolean> {
    await log.sync();
    const completedCount = initialLog.listDeletions(pool).filter(({ isComplete }) => isComplete).length;
    return log.listDeletions(pool).length > completedCount;
  }

  const heads = new Map<string, Head>();
  const pools = await selectPools(source, undefined);
  for (const pool of pools) {
    try {
      await checkNotImporting(source, pool);
      if (!(await isDeleted(pool))) heads.set(pool, await copyPool(source, copy, pool));
    } catch (error) {
      if (!(await isDeleted(pool))) throw error;
    }
  }
  // These are last, so that they have every deletion and revocation up to the end of the backup.
  await copy.transact(async (transaction) => {
    for (const stream of [DELETIONS_STREAM, ACCESS_STREAM])
      heads.set(stream, await appendBatched(transaction, stream, EMPTY_HEAD, readVerifiedCommits(source, stream)));
  });
  for (const pool of pools) {
    const head = heads.get(pool) ?? EMPTY_HEAD;
    const isCurrent = (await hasHistory(source, pool, head)) || head.position < (await source.readStart(pool)).position;
    if (await isDeleted(pool)) {
      heads.delete(pool);
      await discardPool(copy, pool);
    } else if (!isCurrent) {
      throw new LedgerError("ledger_unavailable", "the ledger was restored during the backup; run the backup again");
    }
  }
  return heads;
}

function checkAbsent(path: string): void {
  if (existsSync(path)) throw new LeaseholdError("invalid_request", `${path} exists, and a backup overwrites no file`);
}

/** `path` exists only once the backup is complete and on disk. */
export async function backUpLedger(source: Ledger, path: string): Promise<BackupResult> {
  checkAbsent(path);
  const temporaryDirectory = await mkdtemp(`${path}.partial-`);
  try {
    const temporaryPath = join(temporaryDirectory, "ledger.db");
    const copy = new SqliteLedger(temporaryPath, { isBackup: true });
    const heads = await copyStreams(source, copy).finally(() => copy.close());
    checkAbsent(path);
    await rename(temporaryPath, path);
    // Windows cannot sync a directory.
    if (process.platform !== "win32") {
      await using directory = await open(dirname(path));
      await directory.sync();
    }
    const pools = filterPoolNames([...heads.keys()]).map((pool) => ({ pool, head: heads.get(pool)! }));
    return { file: path, pools, accessHead: heads.get(ACCESS_STREAM)! };
  } finally {
    await rm(temporaryDirectory, { recursive: true, force: true });
  }
}
