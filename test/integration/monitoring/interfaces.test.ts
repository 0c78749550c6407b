// The operators' summary queries through the SDK, the command line and HTTP.
import { rmSync, statSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { keepLedgerInFile } from "../../support/test-ledger.ts";
import { runForJson, runForLines, runForTable, runInProcess, startCliRig } from "../cli/run-in-process.ts";
import { createErrorResponse, startHttpServer } from "../http/http-server.ts";

const sumField = (rows: any[], name: string) => rows.reduce((sum, row) => sum + Number(row[name]), 0);

test("activity outlasts a trim, an erasure and the loss of the projections, and storage reports them", async () => {
  keepLedgerInFile();
  const rig = await startCliRig();
  const { pool, dataDir } = rig;
  await rig.startMember({ work: ({ input }) => (input ? Promise.reject(new Error("no")) : "done") });
  for (const input of [0, 0, 1]) await pool.result(await pool.submit({ tenantId: "acme", pipeline: "sync", input }));
  const [firstEvent] = await Array.fromAsync(pool.events());
  const before = await pool.storage();
  expect(before).toMatchObject({ trimmedThrough: 0, historySinceUtc: firstEvent!.at, erasures: [], snapshot: null });
  expect(before.ledger!.bytes).toBeGreaterThan(statSync(join(dataDir, "ledger.db")).size);
  expect(Math.min(before.ledger!.freeBytes!, before.projections!.bytes)).toBeGreaterThan(0);

  await pool.eraseTenant({ tenantId: "acme" });
  await pool.configure({ retentionMs: 1 });
  await pool.compact();
  await pool.configure({ retentionMs: null });
  await pool.compact();
  await rig.stopController();
  rmSync(join(dataDir, "projections"), { recursive: true });
  await rig.startController();

  const after = await runForJson("pool storage");
  expect(after).toMatchObject({ erasures: [{ tenantId: "acme", status: "erased" }], pendingRemovalCount: 0 });
  expect(after.trimmedThrough).toBeGreaterThanOrEqual(before.position);
  expect(after.historySinceUtc > before.historySinceUtc).toBe(true);
  expect(await runForLines("pool storage")).toContainEqual(
    expect.stringMatching(/^history +retained since .*no limit/),
  );
  for (const range of ["hour", "day"]) {
    const rows = await runForTable(`pool activity --range ${range}`);
    expect(["SUBMITTED", "COMPLETED", "FAILED"].map((name) => sumField(rows, name))).toEqual([3, 2, 1]);
  }
  expect(await runInProcess("audit verify --data", dataDir)).toMatchObject({ code: 0 });
});

test("`tenant list` searches, orders and pages, and `state instances` filters", async () => {
  const { pool } = await startCliRig({ tenants: { Acme: { rateLimit: { max: 5, perMs: 60_000 } } } });
  for (const tenantId of ["acme-eu", "acme-eu", "other"]) await pool.submit({ tenantId, pipeline: "sync" });
  expect(await runForTable("tenant list --search acme --order backlog")).toMatchObject([
    { TENANT: "acme-eu", BACKLOG: "2", "MEMBER TIME": "-" },
    { TENANT: "Acme", BACKLOG: "0", "RATE LIMIT": "5/1m" },
  ]);
  const { next } = await runForJson("tenant list --limit 2");
  expect(await runForJson("tenant list --after", next)).toMatchObject({ entries: [{ tenantId: "other" }], next: null });
  for (const tenantId of ["acme", "other"]) await pool.setState({ tenantId, instance: "shop", name: "n", value: "" });
  expect(await runForTable("state instances --tenant acme")).toMatchObject([{ TENANT: "acme", INSTANCE: "shop" }]);
});

test("HTTP serves them, and the controllers, to operators only", async () => {
  const { http, pool, client, createTenantClient } = await startHttpServer();
  await pool.submit({ tenantId: "acme", pipeline: "sync" });
  for (const instance of ["a", "b"]) await pool.pause({ tenantId: "acme", instance });
  const [response, controllers] = await Promise.all([http.get("/v1/controllers"), client.controllers()]);
  expect(response.body).toEqual({ controllers });
  expect(controllers).toMatchObject([{ controllerId: (await pool.info()).controllerId, leads: 1, isReady: true }]);
  expect((await http.get("tenantSummaries?search=ac&limit=1")).body.entries).toMatchObject([{ backlog: 1 }]);
  expect(sumField((await http.get("activity?range=day")).body.buckets, "submitted")).toBe(1);
  expect((await http.get("storage")).body).toMatchObject({ retentionMs: null, erasureCount: 0 });
  expect((await http.get("pausedInstances?tenantId=acme&instance=b")).body.entries).toMatchObject([{ instance: "b" }]);
  expect(await http.get("pausedInstances?instance=b")).toMatchObject(createErrorResponse(400, "invalid_request"));

  const tenant = await createTenantClient("acme");
  for (const path of ["tenantSummaries", "instances", "activity", "storage", "/v1/controllers"])
    expect(await tenant.get(path), path).toMatchObject(createErrorResponse(403, "forbidden"));
});
