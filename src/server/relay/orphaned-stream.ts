// A stream outlives its pool if JetStream is off during the deletion.
import type { StreamLog, StreamState } from "../../platform/nats/jetstream.ts";
import { DeletionLog } from "../../storage/deletions/deletion-log.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { readLedgerId } from "../../storage/snapshots/lineage.ts";
import { parseMarkers } from "./markers.ts";

/**
 * Deletes the stream if it was relayed from a deleted pool. Returns its state if it still exists. Call it before
 * `updateMarkers`, which would assign the old messages to a new pool of the same name.
 */
export async function deleteStreamIfOrphaned(
  ledger: Ledger,
  pool: string,
  stream: StreamLog,
): Promise<StreamState | undefined> {
  const state = await stream.getState();
  const relayedLedgerId = state && parseMarkers(state).ledgerId;
  // A restore of a backup can bring a deleted pool back.
  if (relayedLedgerId === undefined || relayedLedgerId === (await readLedgerId(ledger, pool))) return state;
  const deletions = new DeletionLog(ledger);
  await deletions.syncUnlessCorrupt();
  if (!deletions.listDeletions(pool).some(({ ledgerId }) => ledgerId === relayedLedgerId)) return state;
  await stream.delete();
  return undefined;
}
