// Copies one pool, with its snapshots, while retention and erasures may remove parts of it.
import type { PendingRemoval } from "../../projections/retention.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { HistoryTrimmedError } from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger } from "../storage/ledger/ledger.ts";
import type { SqliteLedger } from "../storage/ledger/sqlite/sqlite-ledger.ts";
import { executeRemovals } from "../storage/removals.ts";
import { copySnapshots, deleteSnapshots, verifySnapshots } from "./backup-snapshots.ts";
import { appendBatched } from "./batches.ts";
import { readLedgerHistory } from "./history.ts";
import { hasRemovalAfter, isRemoval } from "./removal-records.ts";

/** The removals that were incomplete when the copy began, or are recorded later. The copy may have missed their effect. */
class ConcurrentRemovals {
  readonly #initialPosition: number;
  #removals: PendingRemoval[] = [];

  constructor(initialHead: Head) {
    this.#initialPosition = initialHead.position;
  }

  observe(event: LedgerEvent): void {
    const { type, data, position } = event;
    if (isRemoval(event)) this.#removals.push({ type, data, position } as PendingRemoval);
    else if (type === "RemovalCompleted" && position <= this.#initialPosition)
      this.#removals = this.#removals.filter((removal) => removal.position > data.throughPosition);
  }

  /** Omits each trim and expiry that a later one includes, because its snapshot may be gone. */
  listEffective(): PendingRemoval[] {
    const trim = this.#removals.findLast((removal) => removal.type === "HistoryTrimmed");
    const expiry = this.#removals.findLast((removal) => removal.type === "ContentExpired");
    const isExpiryRetained = (expiry?.data.throughPosition ?? 0) > (trim?.data.start.position ?? 0);
    return this.#removals.filter(
      (removal) => removal.type === "TenantErased" || removal === trim || (removal === expiry && isExpiryRetained),
    );
  }
}

async function copyRetainedHistory(source: Ledger, copy: SqliteLedger, pool: string): Promise<Head> {
  const start = await source.readStart(pool);
  let [copiedHead, head] = [start, await source.readHead(pool)];
  const removals = new ConcurrentRemovals(head);
  async function* readCommits(): AsyncGenerator<Commit> {
    for await (const { commit, events } of readLedgerHistory(source, pool, head, copiedHead)) {
      for (const event of events) removals.observe(event);
      yield commit;
    }
  }
  if (start.position > 0) await copy.trim(pool, start);
  for (;;) {
    await copy.transact(async (transaction) => {
      copiedHead = await appendBatched(transaction, pool, copiedHead, readCommits());
      await copySnapshots(source, transaction, pool, copiedHead);
    });
    // A removal after the copied head may have taken something that the pool needs at that head.
    if (!(await hasRemovalAfter(source, pool, copiedHead.position))) break;
    head = await source.readHead(pool);
  }
  await executeRemovals({ ledger: copy, pool }, removals.listEffective());
  await verifySnapshots(copy, pool);
  return copiedHead;
}

export function discardPool(copy: SqliteLedger, pool: string): Promise<void> {
  return copy.transact(async (transaction) => {
    await deleteSnapshots(transaction, pool);
    await transaction.deleteStream(pool);
  });
}

/** Returns the head of the copy. Each removal that is recorded in the copy is also complete in it. */
export async function copyPool(source: Ledger, copy: SqliteLedger, pool: string): Promise<Head> {
  for (;;) {
    try {
      return await copyRetainedHistory(source, copy, pool);
    } catch (error) {
      // Retention has overtaken the copy, which starts again from the new start.
      if (!(error instanceof HistoryTrimmedError)) throw error;
      await discardPool(copy, pool);
    }
  }
}
