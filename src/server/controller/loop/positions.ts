import { InvariantError } from "../../../../projections/invariant.ts";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import type { Head } from "../../../storage/ledger/ledger.ts";

/**
 * A leader tracks five ledger positions. Each is at most the next:
 *
 * 1. `written`: the last event in the checkpoint file.
 * 2. `saved`: the last event of the newest checkpoint, which a thread may still be writing.
 * 3. `durable`: the last event that the ledger has acknowledged.
 * 4. `sealed`: the last event that was passed to the ledger.
 * 5. `decided`: the last event that was folded into the state.
 *
 * `lowest` names the first position that must already equal `decided`. The error halts the pool.
 */
export function assertPositions({ store, head, state }: Replica, sealedHead: Head, lowest: "durable" | "sealed"): void {
  const [written, saved, durable] = [store.head.position, store.savedPosition, head.position];
  const [sealed, decided] = [sealedHead.position, state.progress.position];
  const positions = { written, saved, durable, sealed, decided };
  const isOrdered = written <= saved && saved <= durable && durable <= sealed && sealed <= decided;
  if (isOrdered && positions[lowest] === decided) return;
  const expected = `written <= saved <= durable <= sealed <= decided and ${lowest} = decided`;
  throw new InvariantError(`expected the positions ${expected}, but found ${JSON.stringify(positions)}`);
}
