// Each tenant's recent faults: crashes, late errors and expired leases. Each one terminates a process.
import type { Fault } from "../src/events/catalog.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Each fault-free interval of this length after a backoff lowers the tenant's fault count by 1. */
const DECAY_INTERVAL_MS = 60_000;
/** How long a row outlives its backoff. A lease that was granted soon after the backoff may fault much later. */
const RETENTION_MS = 24 * 3_600_000;

interface FaultRow {
  readonly tenantId: string;
  readonly count: number;
  readonly backoffUntil: number;
  /** The pool's highest token at the last fault. Leases up to it ran concurrently with that fault. */
  readonly lastToken: number;
}

export class Faults {
  readonly table = new Table<FaultRow>("faults");
  readonly #byBackoffEnd = new RankedList<FaultRow>(
    (a, b) => a.backoffUntil - b.backoffUntil || compareStrings(a.tenantId, b.tenantId),
  );

  constructor(checkpoint: Checkpoint) {
    for (const row of checkpoint.listRows(this.table.name)) this.#addRow(row as FaultRow);
  }

  /** The tenant's fault count, decayed up to the time `at`. */
  getCount(tenantId: string, at: number): number {
    const row = this.table.get(tenantId);
    if (row === undefined) return 0;
    return Math.max(0, row.count - Math.floor(Math.max(0, at - row.backoffUntil) / DECAY_INTERVAL_MS));
  }

  getRemainingBackoffMs(tenantId: string, now: number): number {
    return Math.max(0, (this.table.get(tenantId)?.backoffUntil ?? 0) - now);
  }

  record(tenantId: string, { count, backoffMs }: Fault, at: number, lastToken: number): void {
    this.clear(tenantId);
    this.#addRow({ tenantId, count, backoffUntil: at + backoffMs, lastToken });
    for (let oldest; (oldest = this.#byBackoffEnd.first()) && oldest.backoffUntil + RETENTION_MS < at;)
      this.clear(oldest.tenantId);
  }

  clear(tenantId: string): void {
    const row = this.table.get(tenantId);
    if (row === undefined) return;
    this.table.delete(tenantId);
    this.#byBackoffEnd.delete(row);
  }

  #addRow(row: FaultRow): void {
    this.table.put(row.tenantId, row);
    this.#byBackoffEnd.add(row);
  }
}
