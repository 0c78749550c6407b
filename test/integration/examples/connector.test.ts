import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { fileURLToPath } from "node:url";
import { expect, onTestFinished, test } from "vitest";
import { CLI, runCli, startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const getScriptPath = (name: string) =>
  fileURLToPath(new URL(`../../../examples/connector/${name}.js`, import.meta.url));
const TENANT_IDS = ["acme", "zeta"];

test("the connector loads every order through 429s and a deploy that adds a pipeline", async () => {
  const { broker, client, dataDir } = await startRig();
  const pool = client.pool("connector");
  const source = startNode([getScriptPath("source-api")], { env: { SOURCE_URL: "http://127.0.0.1:0" } });
  const sourceUrl = (await source.waitForLine(/^listening/)).split(" ").at(-1)!;
  const warehouseFile = join(createTempDir(), "warehouse.db");
  const env = { ...broker.env, SOURCE_URL: sourceUrl, WAREHOUSE_FILE: warehouseFile, SYNC_EVERY_MS: "500" };

  const startRelease = async (release: number) => {
    const flags = ["--pool", "connector", "--min", "2", "--label", `release=${release}`];
    const supervisor = startNode([CLI, "run", getScriptPath(`release-${release}`), ...flags], { env });
    await supervisor.waitForLine(/"msg":"ready"/);
    return supervisor;
  };
  const runControl = async (...args: string[]) => {
    const { exited, stdout, stderr } = startNode([getScriptPath("control"), ...args], { env });
    expect(await exited, stderr.join("\n")).toBe(0);
    return stdout.join("\n");
  };
  const addOrders = (count: number) =>
    Promise.all(TENANT_IDS.map((id) => fetch(`${sourceUrl}/${id}/orders?count=${count}`, { method: "POST" })));
  const waitForCursors = (cursor: number) =>
    expect
      .poll(() => Promise.all(TENANT_IDS.map((tenantId) => pool.state({ tenantId, instance: "orders" }))))
      .toEqual(TENANT_IDS.map(() => [{ name: "cursor", value: String(cursor) }]));

  const [oldRelease] = await Promise.all([startRelease(1), runControl("schedule", ...TENANT_IDS)]);
  const report = await pool.submit({ tenantId: "acme", pipeline: "report" });
  await waitForCursors(250);
  expect(await pool.execution(report)).toMatchObject({ status: "queued", blockedBy: "no_member" });

  // Both releases serve, and then the old one stops while syncs wait for their pages.
  const newRelease = await startRelease(2);
  expect(await pool.result(report)).toMatchObject({ status: "completed", attempts: 1, output: { orderCount: 250 } });
  await addOrders(1_500);
  await expect.poll(async () => (await pool.executions({ status: "waiting" })).entries).not.toEqual([]);
  expect(await oldRelease.kill("SIGTERM")).toBe(0);
  await waitForCursors(1_750);

  for (const tenantId of TENANT_IDS) await pool.pause({ tenantId, scheduleId: "orders" });
  await expect
    .poll(() => pool.info())
    .toMatchObject({ counts: { scheduled: 0, held: 0, queued: 0, leased: 0, waiting: 0 } });
  await addOrders(50);
  expect(await runControl("sync-now", ...TENANT_IDS)).toMatch(
    /^extracting { cursor: 1750, lastId: 1800 }$[^]*^synced { cursor: 1800, pageCount: 1 }\nacme: completed[^]*^zeta: completed/m,
  );
  expect(await newRelease.kill("SIGTERM")).toBe(0);

  const db = new DatabaseSync(warehouseFile, { readOnly: true });
  onTestFinished(() => db.close());
  const query =
    "SELECT tenant_id, count(*) AS orderCount, max(id) AS lastId FROM orders WHERE cents = 100 * id GROUP BY 1";
  expect(db.prepare(query).all()).toEqual(
    TENANT_IDS.map((id) => ({ tenant_id: id, orderCount: 1_800, lastId: 1_800 })),
  );
  const leaseEnds = await readAllEvents(pool, { types: ["LeaseReleased", "LeaseExpired", "LeaseLost"] });
  expect(new Set(leaseEnds.map(({ data }) => data.outcome))).toEqual(new Set(["completed", "returned"]));
  expect(leaseEnds.map(({ data }) => data.reason)).toContain("retry_after");
  // A member that the example's code left unclean would have been replaced.
  expect(await readAllEvents(pool, { types: ["MemberRegistered"] })).toHaveLength(4);
  expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0 });
});
