import { hashId } from "./hash-id.ts";
import { Table } from "./tables.ts";

export const GREATEST_IDS_TABLE = "greatest-ids";
const BUCKET_COUNT = 1_024;
/** Longer than a generated id. The bound for a longer id is its prefix, rounded up. */
const MAX_BOUND_CHARS = 32;

export type GreatestIdRow = readonly [bucket: number, bound: string];

function getBucket(tenantId: string): number {
  return hashId(tenantId) % BUCKET_COUNT;
}

/**
 * An upper bound on a tenant's stored ids. Generated ids increase with time, so it distinguishes nearly every new submit
 * from a retry without a query, which would cost over a tenth more controller CPU time for each cycle. Tenants are
 * hashed to buckets, so a high id affects only its own bucket. An execution's id is added when the store receives it,
 * not by the fold, because ids of the same millisecond are in no order. At a checkpoint it covers every id.
 */
export class GreatestIds {
  readonly table = new Table<GreatestIdRow, number>(GREATEST_IDS_TABLE);

  constructor(rows: Iterable<unknown>) {
    for (const row of rows as Iterable<GreatestIdRow>) this.table.put(row[0], row);
  }

  mayInclude(tenantId: string, executionId: string): boolean {
    return executionId <= (this.table.get(getBucket(tenantId))?.[1] ?? "");
  }

  add(tenantId: string, executionId: string): void {
    const bucket = getBucket(tenantId);
    const isLong = executionId.length > MAX_BOUND_CHARS;
    const bound = isLong ? `${executionId.slice(0, MAX_BOUND_CHARS)}\uffff\uffff` : executionId;
    const greatest = bound < executionId ? executionId : bound;
    if (greatest > (this.table.get(bucket)?.[1] ?? "")) this.table.put(bucket, [bucket, greatest]);
  }
}
