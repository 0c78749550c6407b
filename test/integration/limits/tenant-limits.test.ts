import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { Driver, catchRejection } from "../../support/driver.ts";
import { runCli } from "../../support/processes.ts";
import { startRig } from "../../support/rig.ts";

test("a tenant's own callers may name only the pool keys that it was granted", async () => {
  const { broker, connection, pool, startMember } = await startRig();
  await startMember({ poolKey: "zeta-db", work: () => "ran with zeta's credentials" });
  const client = await connect({ ...connection, tenantId: "acme" });
  onTestFinished(() => client.close());
  const keyedPool = client.pool("etl").withPoolKey("zeta-db");
  const calls = [
    () => keyedPool.submit({ tenantId: "acme", pipeline: "p" }),
    () => keyedPool.ensureSchedule({ tenantId: "acme", scheduleId: "s", everyMs: 1e9, submit: { pipeline: "p" } }),
    () => keyedPool.ensureContainer({ tenantId: "acme", containerId: "c" }),
  ];
  const { position } = await pool.info();
  for (const call of calls) await expect(call()).rejects.toMatchObject({ code: "forbidden" });
  expect((await pool.info()).position).toBe(position);

  const flags = ["--tenant", "acme", "--pool-keys", "other,zeta-db", "--max-queued-bytes", "2GiB"];
  expect(await runCli(["pool", "set", "etl", ...flags], { env: broker.env })).toMatchObject({ code: 0 });
  expect(await pool.tenants()).toMatchObject([{ poolKeys: ["other", "zeta-db"], maxQueuedBytes: 2 ** 31 }]);
  for (const call of calls) await call();

  await pool.configure({ tenants: { acme: { poolKeys: null } } });
  await expect(calls[0]!()).rejects.toMatchObject({ code: "forbidden" });
  await pool.submit({ tenantId: "acme", pipeline: "p", poolKey: "zeta-db" });
});

test("maxQueuedBytes bounds the inputs of waiting work and schedules together, through a restart", () => {
  const driver = new Driver({ tenantDefaults: { maxQueuedBytes: 1_000 } });
  /** Returns a string whose JSON encoding is `bytes` long. */
  const createInput = (bytes: number) => "é".repeat((bytes - 2) / 2);
  const trySubmit = (tenantId: string, id: string, bytes: number) =>
    catchRejection(() => driver.submit(tenantId, id, { input: createInput(bytes) }))?.code;
  const definition = { tenantId: "acme", scheduleId: "s", everyMs: 1_000 };
  const trySchedule = (bytes: number) =>
    catchRejection(() =>
      driver.sendRequest("ensureSchedule", { ...definition, submit: { pipeline: "p", input: createInput(bytes) } }),
    )?.code;

  expect([trySubmit("acme", "a", 600), trySchedule(402), trySchedule(400)]).toEqual([
    undefined,
    "queue_full",
    undefined,
  ]);
  driver.saveCheckpoint();
  driver.restart();
  expect([trySubmit("acme", "b", 4), trySubmit("acme", "a", 600)]).toEqual(["queue_full", undefined]);
  driver.advanceTime(1_000);
  expect(driver.sendRequest("schedules", {}).entries).toMatchObject([{ lastSkipped: "queue_full" }]);

  driver.sendRequest("cancel", { tenantId: "acme", executionId: "a" });
  expect([trySubmit("acme", "b", 4), trySubmit("zeta", "b", 1_000)]).toEqual([undefined, undefined]);
  expect(catchRejection(() => driver.sendRequest("retry", { tenantId: "acme", executionId: "a" }))?.code).toBe(
    "queue_full",
  );
  driver.registerProcess("m");
  expect(trySubmit("acme", "c", 600)).toBeUndefined();
});

test("tenants whose delayed work is overdue are admitted round-robin", () => {
  const driver = new Driver();
  for (const index of [1, 2, 3]) driver.submit("many", `m${index}`, { delayMs: index });
  driver.submit("few", "f", { delayMs: 10 });
  driver.advanceTime(20);
  expect(driver.listEvents("ExecutionAdmitted").map(({ data }) => data.executionId)).toEqual(["m1", "f", "m2", "m3"]);
});
