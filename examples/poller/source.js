// The data source: a table that grows. It also defines the container that polls it.
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { DatabaseSync } from "node:sqlite";
import { connect } from "leasehold";

const file = resolve(process.argv[2] ?? ".leasehold/orders.db");
const db = new DatabaseSync(file, { timeout: 5_000 });
db.exec("PRAGMA journal_mode = WAL");
// AUTOINCREMENT never reuses an id, and SQLite has one writer at a time, so no row appears behind the cursor.
db.exec("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY AUTOINCREMENT, item TEXT NOT NULL)");

const client = await connect();
const pool = client.pool("orders");
// A killed poller's container is reassigned after `memberTimeoutMs`.
await pool.configure({ memberTimeoutMs: 3_000 });
await pool.ensureContainer({ tenantId: "acme", containerId: "orders-poller", metadata: { file } });
await client.close();
console.log(`adding rows to ${file}`);

const insert = db.prepare("INSERT INTO orders (item) VALUES (?)");
const items = ["bolt", "nut", "washer"];
for (let count = 0; ; count += 1) {
  insert.run(items[count % items.length]);
  await sleep(100);
}
