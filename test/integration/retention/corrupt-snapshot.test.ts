// The snapshot of the last content expiry is the only complete one until the next is taken.
import { expect, test } from "vitest";
import { buildSnapshotAt } from "../../../src/storage/checkpoints/snapshot-writer.ts";
import { getSnapshotStream } from "../../../src/storage/ledger/ledger.ts";
import { readRecords } from "../../support/records.ts";
import { RetainedPool } from "../../support/retained-pool.ts";

async function createExpiredPool() {
  const pool = await RetainedPool.create();
  pool.driver.submit("beta", "trimmed", { input: "only in snapshots", delayMs: 86_400_000 });
  await pool.trim();
  pool.driver.submit("beta", "retained", { input: "retained by the first pass", delayMs: 86_400_000 });
  return { pool, expired: await pool.expire() };
}

test.each(["deleted", "changed"])("an expiry completes although the previous one's snapshot was %s", async (damage) => {
  const { pool, expired } = await createExpiredPool();
  pool.driver.sendRequest("cancel", { tenantId: "beta", executionId: "retained" });
  const { snapshotId, head } = await pool.takeSnapshot();
  const stream = getSnapshotStream("etl", expired.snapshotId);
  if (damage === "deleted") await pool.ledger.deleteStream(stream);
  else
    await pool.ledger.redact(stream, { ranges: [[1, 99]], rewritePayloads: ({ payloads }) => payloads.map(() => "") });

  await pool.record("ContentExpired", { snapshotId, throughPosition: head.position });
  await pool.completeRemovals();
  const records = await readRecords(pool.ledger, "etl", (await pool.ledger.readStart("etl")).position);
  expect(records.filter(({ payload }) => payload?.includes("retained by"))).toEqual([]);
});

test("no snapshot is built from an earlier one that lacks live payloads", async () => {
  const { pool, expired } = await createExpiredPool();
  await pool.ledger.deleteStream(getSnapshotStream("etl", expired.snapshotId));
  const options = { ...pool.writeOptions, expiredThrough: expired.head.position };
  await expect(buildSnapshotAt(options, pool.driver.head.position)).rejects.toMatchObject({ code: "ledger_damaged" });
});
