import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { createSubmission } from "../../support/gated-work.ts";
import { readAllEvents } from "../../support/rig.ts";
import { runForLines, runForTable, startCliRig } from "../cli/run-in-process.ts";
import { createErrorResponse, startHttpServer } from "../http/http-server.ts";

const schedule = { tenantId: "acme", scheduleId: "orders", everyMs: 3_600_000, submit: { pipeline: "sync" } };

test("the CLI pauses, lists and resumes an instance and a schedule, across a restart", async () => {
  const { pool, startMember, stopController, startController } = await startCliRig();
  await pool.ensureSchedule(schedule);
  expect(await runForLines("pause --tenant acme --instance shop")).toEqual([
    'instance "shop" of tenant "acme": paused',
  ]);
  await runForLines("pause --tenant acme --schedule orders");
  const ref = await pool.submit({ ...createSubmission("e"), instance: "shop" });
  await stopController();
  await startController();
  await startMember({ work() {} });
  expect(await pool.result(await pool.submit(createSubmission("other")))).toMatchObject({ status: "completed" });
  expect(await pool.execution(ref)).toMatchObject({ status: "held", blockedBy: "instance_paused" });
  expect(await runForTable("paused-instances")).toMatchObject([{ TENANT: "acme", INSTANCE: "shop" }]);
  expect(await runForTable("schedule list")).toMatchObject([{ "NEXT TICK": "paused" }]);

  await runForLines("resume --tenant acme --instance shop");
  await runForLines("resume --tenant acme --schedule orders");
  expect(await pool.result(ref)).toMatchObject({ status: "completed" });
  expect(await pool.pausedInstances()).toEqual([]);
  expect(await pool.schedules()).toMatchObject([{ isPaused: false }]);
});

test("an erasure removes both kinds of pause, their reasons and the held work", async () => {
  const { pool, dataDir } = await startCliRig();
  await pool.ensureSchedule(schedule);
  await pool.pause({ tenantId: "acme", scheduleId: "orders", reason: "personal data" });
  await pool.pause({ tenantId: "acme", instance: "shop", reason: "personal data" });
  await pool.pause({ tenantId: "zeta", instance: "shop", reason: "kept" });
  const ref = await pool.submit({ ...createSubmission("e"), instance: "shop" });
  await pool.eraseTenant({ tenantId: "acme" });

  expect(await pool.execution(ref)).toMatchObject({ status: "cancelled" });
  expect(await pool.pausedInstances()).toMatchObject([{ tenantId: "zeta" }]);
  expect(await pool.ensureSchedule(schedule)).toMatchObject({ isPaused: false });
  const events = await readAllEvents(pool, { types: ["InstancePaused", "SchedulePaused"], payloads: true });
  expect(events.map(({ payload }) => payload)).toEqual([undefined, undefined, { reason: "kept" }]);
  await runForLines("audit verify --data", dataDir);
});

test("a token with scope manage pauses its own instances and schedules, but not its tenant", async () => {
  const { pool, createTenantClient } = await startHttpServer();
  const [manager, submitter] = [
    await createTenantClient("acme"),
    await createTenantClient("acme", { scope: "submit" }),
  ];
  const forbidden = createErrorResponse(403, "forbidden");
  await pool.ensureSchedule(schedule);
  await pool.pause({ tenantId: "acme" });
  await pool.pause({ tenantId: "zeta", instance: "blog" });
  for (const target of [{ instance: "shop" }, { scheduleId: "orders" }]) {
    expect(await submitter.post("pause", target)).toMatchObject(forbidden);
    expect(await manager.post("pause", target)).toEqual({ status: 200, body: {} });
  }
  expect((await submitter.get("pausedInstances")).body.entries).toMatchObject([{ tenantId: "acme", instance: "shop" }]);
  expect((await submitter.get("schedules")).body.entries).toMatchObject([{ isPaused: true }]);

  for (const target of [{}, { tenantId: "acme" }, { tenantId: "zeta", instance: "blog" }])
    expect(await manager.post("unpause", target)).toMatchObject(forbidden);
  expect(await manager.post("unpause", { instance: "shop" })).toMatchObject({ status: 200 });
  expect(await pool.pausedInstances()).toMatchObject([{ tenantId: "zeta" }]);
  expect(await pool.tenants()).toMatchObject([{ tenantId: "acme", isPaused: true }]);
});

test("no tenant-scoped caller ends an operator's pause, or pauses more than its own instances and schedules", async () => {
  const { pool, broker, createTenantClient } = await startHttpServer();
  const client = await connect({ ...broker.connection, tenantId: "acme" });
  onTestFinished(() => client.close());
  const tenantPool = client.pool("etl");
  const httpClients = await Promise.all(
    ["read", "submit", "manage"].map((scope) => createTenantClient("acme", { scope })),
  );
  async function expectForbidden(op: "pause" | "unpause" | "removeSchedule", target: any) {
    for (const httpClient of httpClients) expect((await httpClient.post(op, target)).status).toBe(403);
    await expect(tenantPool[op === "unpause" ? "resume" : op](target)).rejects.toMatchObject({ code: "forbidden" });
  }
  await pool.ensureSchedule(schedule);
  for (const target of [{}, { tenantId: "acme" }, { tenantId: "zeta" }, { tenantId: "zeta", instance: "shop" }])
    for (const op of ["pause", "unpause"] as const) await expectForbidden(op, target);

  for (const name of [{ instance: "shop" }, { scheduleId: "orders" }]) {
    const target = { tenantId: "acme", ...name };
    for (const caller of [tenantPool, pool, tenantPool]) await caller.pause(target);
    await tenantPool.ensureSchedule({ ...schedule, everyMs: 7_200_000 });
    await expectForbidden("unpause", target);
    if ("scheduleId" in name) await expectForbidden("removeSchedule", target);
    await pool.resume(target);
    await tenantPool.pause(target);
    await tenantPool.resume(target);
  }
  expect(await pool.pausedInstances()).toEqual([]);
  expect(await pool.schedules()).toMatchObject([{ isPaused: false }]);
});
