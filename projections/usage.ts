// Usage totals by tenant and by the hour in which each lease ended.
import type { LeaseEndData } from "../src/events/catalog.ts";
import { addLeaseUsage, HOUR_MS, createUsageRow } from "../src/events/usage-totals.ts";
import type { UsageRow } from "../src/events/usage-totals.ts";
import { ColdTable, joinKey } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

export class Usage {
  /** The prefix of every key. It is followed by the hour and then the tenant id. */
  static readonly PREFIX = joinKey("hour", "");
  readonly table: ColdTable<UsageRow>;
  /** The current hour's rows that are already dirty in `table`, by tenant. */
  readonly #changed = new Map<string, UsageRow>();
  #hour = -1;
  #hourUtc = "";

  constructor(checkpoint: Checkpoint) {
    this.table = new ColdTable("usage", checkpoint);
  }

  /** Returns the tenant's totals for the hour. */
  applyLeaseEnd(data: LeaseEndData, at: number): Readonly<UsageRow> {
    const hour = at - (at % HOUR_MS);
    if (hour !== this.#hour) {
      [this.#hour, this.#hourUtc] = [hour, new Date(hour).toISOString()];
      this.#changed.clear();
    }
    const row = this.#changed.get(data.tenantId) ?? this.#getDirtyRow(data.tenantId);
    addLeaseUsage(row, data);
    return row;
  }

  markStored(): void {
    this.#changed.clear();
  }

  #getDirtyRow(tenantId: string): UsageRow {
    const hourUtc = this.#hourUtc;
    const key = Usage.PREFIX + joinKey(hourUtc, tenantId);
    const row = this.table.get(key) ?? createUsageRow(tenantId, hourUtc);
    this.table.put(key, row);
    this.#changed.set(tenantId, row);
    return row;
  }
}
