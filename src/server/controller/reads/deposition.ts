// A leader learns that it was deposed only at its next append or head check. A read outside its loop may come earlier.
import { Rejection } from "../../../protocol/errors.ts";
import type { Ledger } from "../../../storage/ledger/ledger.ts";

export const LEDGER_CHANGED = new Rejection(
  "unavailable",
  "the ledger was just restored or taken over; try again shortly",
);

/**
 * If true, a missing payload is not corruption: a successor may have removed it, under a record that this leader has not
 * folded. `getDecidedPosition` is called after the read, because the leader may append meanwhile.
 */
export async function isDeposed(
  ledger: Pick<Ledger, "readHead">,
  pool: string,
  getDecidedPosition: () => number,
): Promise<boolean> {
  return (await ledger.readHead(pool)).position > getDecidedPosition();
}
