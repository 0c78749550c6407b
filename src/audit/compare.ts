// Verifies one stream of a backup, and finds how much of it a live ledger holds intact.
import { HistoryTrimmedError, isSameHead, LedgerError, toHead } from "../storage/ledger/ledger.ts";
import type { Head, Ledger } from "../storage/ledger/ledger.ts";
import { toEventRecords } from "../storage/ledger/event-records.ts";
import type { EventRecord } from "../storage/ledger/event-records.ts";
import { readVerifiedCommits } from "./history.ts";

const COMPARED_FIELDS = ["position", "hash", "body", "salt", "payload"] as const;

export const CANNOT_DISCARD_MESSAGE =
  "differs from the backup, and this store cannot discard events; nothing was restored. " +
  "Set --ledger to a new streamPrefix (KurrentDB) or schema (PostgreSQL) and --replaces to the current URL, " +
  "then restart the controllers on the new one";

export interface Comparison {
  readonly backupStart: Head;
  readonly backupHead: Head;
  /** The end of the last commit up to which the live stream equals the backup byte for byte. 0 if their starts differ. */
  readonly identicalPosition: number;
}

/** Undefined if `reading` fails with `ledger_damaged`: a restore must be able to replace a corrupt ledger. */
export async function ignoreCorruption<Result>(reading: Promise<Result>): Promise<Result | undefined> {
  try {
    return await reading;
  } catch (error) {
    if (error instanceof LedgerError && error.code === "ledger_damaged") return undefined;
    throw error;
  }
}

/** Ends early if retention overtakes it. */
async function* readEvents(ledger: Ledger, stream: string, after: Head): AsyncGenerator<EventRecord, undefined> {
  try {
    for await (const commit of ledger.read(stream, after.position)) yield* toEventRecords(commit);
  } catch (error) {
    if (!(error instanceof HistoryTrimmedError)) throw error;
  }
}

export async function compareStreams(backup: Ledger, live: Ledger, stream: string): Promise<Comparison> {
  const [backupStart, liveStart] = [await backup.readStart(stream), await ignoreCorruption(live.readStart(stream))];
  const liveEvents = readEvents(live, stream, backupStart);
  let isIdentical = liveStart !== undefined && isSameHead(liveStart, backupStart);
  let [backupHead, identicalPosition] = [backupStart, isIdentical ? backupStart.position : 0];
  for await (const commit of readVerifiedCommits(backup, stream)) {
    for (const event of isIdentical ? toEventRecords(commit) : []) {
      if (!isIdentical) break;
      const liveEvent = (await ignoreCorruption(liveEvents.next()))?.value;
      isIdentical = COMPARED_FIELDS.every((field) => liveEvent?.[field] === event[field]);
    }
    backupHead = toHead(commit);
    if (isIdentical) identicalPosition = backupHead.position;
  }
  await liveEvents.return(undefined);
  return { backupStart, backupHead, identicalPosition };
}
