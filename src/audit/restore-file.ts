// `ledger restore`: opens the backup and the target. A replaced SQLite ledger is kept in the same directory.
import { existsSync, realpathSync, renameSync, rmSync } from "node:fs";
import { getLedgerLocation } from "../storage/data-location.ts";
import { BrokenChainError, LedgerError } from "../storage/ledger/ledger.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { openLedger, parseLedgerFilePath } from "../storage/open-ledger.ts";
import { getCopyPath } from "../storage/ledger/sqlite/sqlite-copies.ts";
import { SqliteLedger } from "../storage/ledger/sqlite/sqlite-ledger.ts";
import { CorruptSnapshotError } from "../storage/snapshots/format.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { ignoreCorruption } from "./compare.ts";
import { restoreLedger } from "./restore.ts";
import type { RestoreResult } from "./restore.ts";
import type { LedgerFlags } from "./source.ts";

const SQLITE_FILE_SUFFIXES = ["", "-wal", "-shm"];

export interface RestoreFlags extends Omit<LedgerFlags, "pool"> {
  /** The location of the ledger that the target replaces, if that is another one. */
  readonly replaces?: string | undefined;
  readonly actor?: string | undefined;
}

export interface FileRestoreResult extends RestoreResult {
  /** Where the replaced SQLite ledger is kept, until an erasure, a pool's deletion or retention that concerns it. */
  readonly replacedFile: string | null;
  /** The file was corrupt and has been replaced by a new one, so running controllers must be restarted. */
  readonly needsRestart: boolean;
}

type Restore = (target: string, replaced: string | undefined) => Promise<RestoreResult>;

/** False if the ledger has no events. Reads every page, and so throws `ledger_damaged` for a corrupt file. */
async function copyLedgerFile(path: string, copyPath: string): Promise<boolean> {
  const ledger = new SqliteLedger(path);
  try {
    if ((await ledger.listStreams()).length === 0) return false;
    ledger.copyTo(copyPath);
    return true;
  } finally {
    await ledger.close();
  }
}

async function replaceCorruptFile(path: string, replacedFile: string, restore: Restore): Promise<RestoreResult> {
  const temporaryPath = getCopyPath(path, "restoring", new Date());
  try {
    const result = await restore(temporaryPath, path);
    for (const suffix of SQLITE_FILE_SUFFIXES) {
      if (existsSync(path + suffix)) renameSync(path + suffix, replacedFile + suffix);
    }
    renameSync(temporaryPath, path);
    return result;
  } finally {
    rmSync(temporaryPath, { force: true });
  }
}

export async function restoreFile(file: string, flags: RestoreFlags): Promise<FileRestoreResult> {
  const location = getLedgerLocation({ dataDir: flags.data, ledger: flags.ledger });
  const path = parseLedgerFilePath(location);
  await using stack = new AsyncDisposableStack();
  const backup = stack.adopt(new SqliteLedger(file, { isReadOnly: true }), closeLedger);

  const restore: Restore = async (targetLocation, replacedLocation) => {
    await using opened = new AsyncDisposableStack();
    const replaced =
      replacedLocation === undefined
        ? undefined
        : await ignoreCorruption(openLedger(replacedLocation, { isReadOnly: true }));
    if (replaced !== undefined) opened.adopt(replaced, closeLedger);
    const target = opened.adopt(await openLedger(targetLocation), closeLedger);
    try {
      return await restoreLedger(backup, target, { actorName: flags.actor, replaced });
    } catch (error) {
      if (!(error instanceof BrokenChainError || error instanceof CorruptSnapshotError)) throw error;
      const where =
        error instanceof BrokenChainError ? `at position ${error.position}` : `in snapshot ${error.snapshotId}`;
      const message = `the backup ${file} is corrupt ${where}: ${error.problem}; nothing was restored`;
      throw new LedgerError("ledger_damaged", message, { cause: error });
    }
  };

  const restoreInPlace = async (replacedFile: string | null): Promise<FileRestoreResult> => {
    return { ...(await restore(location, flags.replaces)), replacedFile, needsRestart: false };
  };

  if (path === undefined || !existsSync(path)) return await restoreInPlace(null);
  if (realpathSync(path) === realpathSync(file)) {
    throw new LeaseholdError("invalid_request", `${file} is the ledger itself; name a backup of it`);
  }
  const replacedFile = getCopyPath(path, "replaced", new Date());
  const isCopied = await ignoreCorruption(copyLedgerFile(path, replacedFile));
  if (isCopied === undefined) {
    const corruptFile = getCopyPath(path, "corrupt", new Date());
    const result = await replaceCorruptFile(path, corruptFile, (target, corrupt) =>
      restore(target, flags.replaces ?? corrupt),
    );
    return { ...result, replacedFile: corruptFile, needsRestart: true };
  }
  try {
    return await restoreInPlace(isCopied ? replacedFile : null);
  } catch (error) {
    rmSync(replacedFile, { force: true });
    throw error;
  }
}

function closeLedger(ledger: Ledger): Promise<void> {
  return ledger.close();
}
