// Projections without a ledger mean that the ledger was lost, or that `--ledger` is wrong. Serving would restart every
// pool empty, and delete the checkpoints that show the loss.
import { existsSync, globSync } from "node:fs";
import { basename } from "node:path";
import { deleteStaleProjectionFiles } from "../storage/deletions/projection-files.ts";
import { LedgerError } from "../storage/ledger/ledger.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { openLedger, parseLedgerFilePath } from "../storage/open-ledger.ts";

const CHECKPOINT_FILE_NAME = /^(.+)-[0-9a-f]{8}\.db$/;
const MAX_NAMED_POOLS = 10;

function listProjectedPools(projectionsDirectory: string): string[] {
  const paths = globSync("*/*.db", { cwd: projectionsDirectory });
  return [...new Set(paths.flatMap((path) => CHECKPOINT_FILE_NAME.exec(basename(path))?.[1] ?? []))].sort();
}

/**
 * Opens a controller's ledger, unless it has no pool although `projectionsDirectory` has projections of one. Deletes the
 * projections of pools that were deleted while the controller was down.
 */
export async function openServedLedger(location: string, projectionsDirectory: string): Promise<Ledger> {
  let projectedPools = listProjectedPools(projectionsDirectory);
  if (projectedPools.length === 0) return openLedger(location);
  const path = parseLedgerFilePath(location);
  const createError = (problem: string): LedgerError =>
    new LedgerError(
      "ledger_not_found",
      `the ledger ${path ?? "at --ledger"} ${problem}, but ${projectionsDirectory} holds projections of ` +
        `${projectedPools.slice(0, MAX_NAMED_POOLS).join(", ")}${projectedPools.length > MAX_NAMED_POOLS ? ", …" : ""}. ` +
        "Either restore the ledger (`leasehold ledger restore FILE`, or correct --ledger), " +
        `or delete ${projectionsDirectory} to start with an empty one`,
    );
  if (path !== undefined && !existsSync(path)) throw createError("is missing");
  const ledger = await openLedger(location);
  try {
    await deleteStaleProjectionFiles(projectionsDirectory, ledger, projectedPools);
    projectedPools = listProjectedPools(projectionsDirectory);
    if (projectedPools.length > 0 && (await ledger.listPools()).length === 0) throw createError("is empty");
    return ledger;
  } catch (error) {
    await ledger.close();
    throw error;
  }
}
