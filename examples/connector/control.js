// What the platform's own service does: `schedule TENANT...` at every start, and `sync-now TENANT...` on a click.
import { connect } from "leasehold";

// The instance holds the cursor, and runs one sync at a time. The key makes a click join a sync that is waiting.
const sync = { pipeline: "sync", instance: "orders", dedupeKey: "orders" };
const everyMs = Number(process.env.SYNC_EVERY_MS ?? 30_000);

const [command, ...tenantIds] = process.argv.slice(2);
if (command !== "schedule" && command !== "sync-now") throw new Error("usage: control.js schedule|sync-now TENANT...");

const client = await connect();
const pool = client.pool("connector");
await pool.configure({ scheduling: "fair-share", retries: 3 });

for (const tenantId of tenantIds) {
  if (command === "schedule") {
    const schedule = await pool.ensureSchedule({ tenantId, scheduleId: "orders", everyMs, submit: sync });
    console.log(`${tenantId}: next sync at ${schedule.nextTickAtUtc}`);
  } else {
    const ref = await pool.submit({ tenantId, ...sync, executionClass: 0 });
    for await (const { message, fields } of pool.logs(ref, { follow: true })) console.log(message, fields);
    const { status, output, error } = await pool.result(ref);
    console.log(`${tenantId}: ${status}`, output ?? error);
  }
}
await client.close();
