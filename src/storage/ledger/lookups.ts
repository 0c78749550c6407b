// Reads of single positions and ranges, on any store.
import { decodeCommit, getHashAt } from "./chain.ts";
import type { LedgerEvent } from "./chain.ts";
import { HistoryTrimmedError, toHead } from "./ledger.ts";
import type { Commit, Head, Ledger } from "./ledger.ts";

type Reader = Pick<Ledger, "read">;

/** Undefined past the head. Throws `HistoryTrimmedError` for a trimmed position. */
export async function readCommitAt(ledger: Reader, stream: string, position: number): Promise<Commit | undefined> {
  for await (const commit of ledger.read(stream, position - 1)) return commit;
  return undefined;
}

export async function readEventAt(ledger: Reader, pool: string, position: number): Promise<LedgerEvent | undefined> {
  const commit = await readCommitAt(ledger, pool, position);
  return commit && decodeCommit(commit).find((event) => event.position === position);
}

/** Undefined past the head, and before the start. The hash is the stored one, and is not verified. */
export async function readHeadAt(ledger: Reader, stream: string, position: number): Promise<Head | undefined> {
  try {
    const commit = await readCommitAt(ledger, stream, position);
    const hash = commit && getHashAt(commit, position);
    return hash === undefined ? undefined : { position, hash };
  } catch (error) {
    if (!(error instanceof HistoryTrimmedError)) throw error;
    return error.start.position === position ? error.start : undefined;
  }
}

/**
 * Whether the retained history contains `head`, or starts at it. False means that retention has passed it, or that the
 * ledger was replaced by an empty one or by a backup.
 */
export async function hasHistory(ledger: Reader, stream: string, head: Head): Promise<boolean> {
  return head.position === 0 || (await readHeadAt(ledger, stream, head.position))?.hash === head.hash;
}

/**
 * The verified events in the range (`start`, `last`], grouped by commit. Both positions may be inside a commit. If `start`
 * is a head, the events must follow it.
 */
export async function* readEvents(
  ledger: Reader,
  pool: string,
  start: number | Head,
  last = Infinity,
): AsyncGenerator<LedgerEvent[]> {
  const after = typeof start === "number" ? start : start.position;
  if (after >= last) return;
  let previous = typeof start === "number" ? undefined : start;
  for await (const commit of ledger.read(pool, after)) {
    const events = decodeCommit(commit, previous);
    const isWhole = commit.previous.position >= after && commit.position <= last;
    yield isWhole ? events : events.filter(({ position }) => position > after && position <= last);
    if (commit.position >= last) return;
    previous = commit;
  }
}

/**
 * The last event up to `head` that is earlier than `time`, or the start of the retained history. A binary search, since
 * event times never decrease with the position.
 */
export async function findLastEventBefore(
  ledger: Pick<Ledger, "read" | "readStart">,
  pool: string,
  time: number,
  head: Head,
): Promise<Head> {
  let found = await ledger.readStart(pool);
  for (let high = head.position; found.position < high;) {
    const middle = Math.ceil((found.position + high) / 2);
    const event = await readEventAt(ledger, pool, middle);
    if (event !== undefined && event.at < time) found = toHead(event);
    else high = middle - 1;
  }
  return found;
}
