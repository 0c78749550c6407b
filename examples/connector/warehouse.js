// The destination: a SQLite table that all member processes share.
import { DatabaseSync } from "node:sqlite";

const db = new DatabaseSync(process.env.WAREHOUSE_FILE ?? ".leasehold/warehouse.db", { timeout: 5_000 });
db.exec("CREATE TABLE IF NOT EXISTS orders (tenant_id TEXT, id INTEGER, cents INTEGER, PRIMARY KEY (tenant_id, id))");

const upsert = db.prepare("REPLACE INTO orders SELECT ?, value ->> 'id', value ->> 'cents' FROM json_each(?)");
const selectTotals = db.prepare("SELECT count(*) AS orderCount, total(cents) AS cents FROM orders WHERE tenant_id = ?");

/** Idempotent, because work runs at least once. */
export function saveOrders(tenantId, orders) {
  upsert.run(tenantId, JSON.stringify(orders));
}

export function getTotals(tenantId) {
  return { ...selectTotals.get(tenantId) };
}
