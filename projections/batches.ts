// The open leases of each batch. Every execution of a batch has a lease of its own, and all of them occupy one member.
import type { Lease } from "./leases.ts";

export class Batches {
  /** By `batchToken`, in the order of their grants. */
  readonly #leasesByBatch = new Map<number, Lease[]>();

  /** The open leases of the batch of `lease`. Undefined if it was granted alone, or if all have ended. */
  get({ batchToken }: Lease): readonly Lease[] | undefined {
    return batchToken === undefined ? undefined : this.#leasesByBatch.get(batchToken);
  }

  /** Whether `lease` is counted for its member: a batch is counted once, by its first open lease. */
  isFirst(lease: Lease): boolean {
    return (this.get(lease)?.[0] ?? lease) === lease;
  }

  /** What the ended leases of its batch were billed. */
  getBilledMs(lease: Lease): number {
    return this.get(lease)?.at(-1)?.batchBilledMs ?? 0;
  }

  add(lease: Lease): void {
    if (lease.batchToken !== undefined) this.#leasesByBatch.getOrInsert(lease.batchToken, []).push(lease);
  }

  remove(lease: Lease): void {
    if (lease.batchToken === undefined) return;
    const leases = this.#leasesByBatch.get(lease.batchToken)!;
    if (leases.length === 1) this.#leasesByBatch.delete(lease.batchToken);
    else leases.splice(leases.indexOf(lease), 1);
  }
}
