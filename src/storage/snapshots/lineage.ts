// A pool's ledger id and restores, for a reader without projections. Retention deletes the events that record them, but
// every snapshot's header repeats them.
import { decodeCommit } from "../ledger/chain.ts";
import type { Head, LedgerReader } from "../ledger/ledger.ts";
import { readEventAt } from "../ledger/lookups.ts";
import { Timeline } from "../ledger/timeline.ts";
import { findSnapshot } from "./find.ts";
import type { SnapshotFinder } from "./find.ts";

/** Undefined if the ledger does not hold the pool. */
export async function readLedgerId(ledger: LedgerReader & SnapshotFinder, pool: string): Promise<string | undefined> {
  if ((await ledger.readStart(pool)).position > 0) return (await findSnapshot(ledger, pool))?.ledgerId;
  const created = await readEventAt(ledger, pool, 1);
  return created?.type === "PoolCreated" ? created.data.ledgerId : undefined;
}

/** The timeline up to at least `last`. It scans only the commits between the newest snapshot and `last`. */
export async function loadTimeline(
  ledger: LedgerReader & SnapshotFinder,
  pool: string,
  ledgerId: string,
  last: Head,
): Promise<Timeline> {
  const snapshot = await findSnapshot(ledger, pool);
  const timeline = new Timeline(ledgerId, snapshot?.restores);
  for await (const commit of ledger.read(pool, snapshot?.head.position ?? 0)) {
    if (commit.previous.position >= last.position) break;
    if (commit.facts.includes('"LedgerRestored"'))
      for (const event of decodeCommit(commit)) timeline.observeEvent(event);
  }
  return timeline;
}
