// The list of pools, and each pool's list of snapshots. A name is listed before its first event is appended, and
// unlisted after its deletion, so a listed stream may be empty but none is missing.
//
// Each entry has a revision of the event stream: that of the first event, or that of the reset marker. The entry with
// the greatest one decides, so a deletion that is recorded late cannot unlist a stream that was created again.
import { LedgerError } from "../ledger.ts";
import { createJsonRecord, parseJsonObject } from "./kurrentdb-event.ts";
import { readStreamEnd } from "./kurrentdb-layout.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import { checkNotTruncated, parseSnapshotName, readMetadata, truncateBefore } from "./kurrentdb-streams.ts";
import type { StreamNames } from "./kurrentdb-streams.ts";

const ENTRIES_PER_PAGE = 1_000;

interface Entry {
  readonly isListed: boolean;
  readonly revision: number;
  /** The entry's own revision, in the list. */
  readonly listRevision: number;
}

/** The deciding entry for each key, as of the last `readNewEntries`. */
class ListEntries extends Map<string, Entry> {
  nextRevision = 0;

  async readNewEntries(session: KurrentDbSession, list: string, keyField: "pool" | "snapshotId"): Promise<void> {
    for (let isFull = true; isFull;) {
      const page = await session.read(list, { from: this.nextRevision, count: ENTRIES_PER_PAGE });
      for (const { type, data, revision: listRevision } of page) {
        const { [keyField]: key, revision = 0 } = parseJsonObject(data);
        const entry = { isListed: !type.endsWith("Unlisted"), revision: Number(revision), listRevision };
        if (typeof key === "string" && entry.revision >= (this.get(key)?.revision ?? 0)) this.set(key, entry);
        this.nextRevision = Math.max(this.nextRevision, listRevision + 1);
      }
      isFull = page.length === ENTRIES_PER_PAGE;
    }
  }

  getListed(): [key: string, entry: Entry][] {
    return [...this].filter(([, { isListed }]) => isListed);
  }
}

export async function addListEntry(
  session: KurrentDbSession,
  names: StreamNames,
  name: string,
  change: "Listed" | "Unlisted",
  revision: number,
): Promise<void> {
  const snapshot = parseSnapshotName(name);
  if (snapshot === undefined) {
    // An append would recreate a deleted list without its earlier entries.
    checkNotTruncated(names.poolList, await readMetadata(session, names.poolList));
    await session.append(names.poolList, "any", [createJsonRecord(`Pool${change}`, { pool: name, revision })]);
    return;
  }
  const { pool, snapshotId } = snapshot;
  const list = names.getSnapshotList(pool);
  await checkSnapshotList(session, list);
  await session.append(list, "any", [createJsonRecord(`Snapshot${change}`, { snapshotId, revision })]);
  if (change === "Listed") return;
  // Snapshots are deleted oldest first, so this keeps the list about as short as the number of snapshots.
  const entries = await readSnapshotList(session, list);
  const firstRevision = entries
    .getListed()
    .reduce((least, [, { listRevision }]) => Math.min(least, listRevision), entries.nextRevision - 1);
  await truncateBefore(session, list, firstRevision);
}

/** An erasure would miss the snapshots of a list that was deleted. Any other `$tb` may be Leasehold's own. */
async function checkSnapshotList(session: KurrentDbSession, list: string): Promise<void> {
  checkNotTruncated(list, await readMetadata(session, list), Number.MAX_SAFE_INTEGER);
}

async function readSnapshotList(session: KurrentDbSession, list: string): Promise<ListEntries> {
  await session.confirmLeader(list);
  await checkSnapshotList(session, list);
  const entries = new ListEntries();
  await entries.readNewEntries(session, list, "snapshotId");
  return entries;
}

export async function listSnapshotIds(session: KurrentDbSession, list: string): Promise<string[]> {
  return (await readSnapshotList(session, list)).getListed().map(([snapshotId]) => snapshotId);
}

/** One session's cache of the pool list. Controllers poll the list, so each call reads only new records. */
export class PoolList {
  readonly #session: KurrentDbSession;
  readonly #names: StreamNames;
  readonly #entries = new ListEntries();
  readonly #nonEmptyEntries = new WeakSet<Entry>();

  constructor(session: KurrentDbSession, names: StreamNames) {
    this.#names = names;
    this.#session = session;
  }

  async listStreams(): Promise<string[]> {
    const [session, list] = [this.#session, this.#names.poolList];
    await session.confirmLeader(list);
    if (this.#entries.nextRevision === 0) checkNotTruncated(list, await readMetadata(session, list));
    await this.#entries.readNewEntries(session, list, "pool");
    const nonEmptyNames: string[] = [];
    for (const [name, entry] of this.#entries.getListed()) {
      if (!this.#nonEmptyEntries.has(entry) && !(await this.#hasEvents(name))) continue;
      this.#nonEmptyEntries.add(entry);
      nonEmptyNames.push(name);
    }
    return nonEmptyNames.sort();
  }

  /** A pool whose stream another program has deleted stays listed, so that opening it reports the loss. */
  async #hasEvents(name: string): Promise<boolean> {
    try {
      return !(await readStreamEnd(this.#session, this.#names.getEventStream(name))).isEmpty;
    } catch (error) {
      if (error instanceof LedgerError && error.code === "ledger_damaged") return true;
      throw error;
    }
  }
}
