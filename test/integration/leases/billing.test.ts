import { join } from "node:path";
import type { Pool } from "leasehold";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { startProcesses } from "./real-processes.ts";

const CONFIG = { memberTimeoutMs: 2_000, heartbeatMs: 100 };

async function waitForRunningMs(pool: Pool, minRunningMs: number) {
  await expect.poll(async () => (await pool.usage())[0]?.runningMs ?? 0).toBeGreaterThan(minRunningMs);
}

async function waitForLeaseEnd(pool: Pool) {
  const types = ["LeaseLost", "LeaseReleased", "LeaseExpired"] as const;
  for await (const event of pool.events({ types, follow: true })) return event;
  throw new Error("the events ended");
}

async function getGrantTime(pool: Pool) {
  return Date.parse((await readAllEvents(pool, { types: ["LeaseGranted"] }))[0]!.at);
}

test("usage shows an open lease's time separately, and bills a killed holder up to its last heartbeat", async () => {
  const { pool, env, startMember } = await startProcesses(CONFIG);
  const member = await startMember();
  await pool.submit({ tenantId: "acme", pipeline: "hold" });
  await waitForRunningMs(pool, 500);

  const expectedUsage = [
    { tenantId: "acme", leases: 0, heldMs: 0, runningMs: expect.toSatisfy((ms: number) => ms > 500) },
  ];
  expect(await pool.usage({ since: new Date(Date.now() - 1) })).toMatchObject(expectedUsage);
  expect(await pool.usage({ until: new Date(Date.now() - 1) })).toEqual([]);
  expect(await pool.usage({ tenantId: "zeta" })).toEqual([]);
  const csv = await runCli(["usage", "--pool", "etl", "--csv"], { env });
  expect(csv.stdout).toMatch(/,runningMs\nacme,,0,0,0,0,\d{3,}$/);

  await member.kill();
  const { data } = await waitForLeaseEnd(pool);
  expect(data.heldMs).toBeGreaterThan(400);
  expect(data.unbilledMs).toBeGreaterThanOrEqual(CONFIG.memberTimeoutMs);
  expect(await pool.usage()).toMatchObject([{ leases: 1, heldMs: data.heldMs, runningMs: 0 }]);
});

test("a lease that runs through a controller's restart is billed for all of its time", async () => {
  const { pool, controller, startController, startMember } = await startProcesses(CONFIG);
  const member = await startMember();
  await pool.submit({ tenantId: "acme", pipeline: "hold" });
  await controller.kill();
  await startController();
  const elapsedMs = Date.now() - (await getGrantTime(pool));
  await waitForRunningMs(pool, elapsedMs);
  await member.kill();
  const { data } = await waitForLeaseEnd(pool);
  expect(data.heldMs).toBeGreaterThan(elapsedMs - CONFIG.heartbeatMs);
});

test.for(["is gone", "has finished it"])(
  "a restored lease whose holder %s is not billed for the backup's age",
  async (holderState) => {
    const { pool, dataDir, controller, startController, startMember } = await startProcesses(CONFIG);
    const member = await startMember();
    const ref = await pool.submit({ tenantId: "acme", pipeline: "hold" });
    const backup = join(createTempDir(), "backup.db");
    expect(await runCli(["ledger", "backup", backup, "--data", dataDir])).toMatchObject({ code: 0 });
    await waitForRunningMs(pool, 500);
    await pool.interrupt(ref);
    await pool.result(ref);
    if (holderState === "is gone") await member.kill();
    await controller.kill();
    expect(await runCli(["ledger", "restore", backup, "--data", dataDir])).toMatchObject({ code: 0 });
    await startController();

    const { data, at } = await waitForLeaseEnd(pool);
    const [electedAt] = (await readAllEvents(pool, { types: ["ControllerElected"] }))
      .map((event) => Date.parse(event.at))
      .slice(-1);
    expect(data.unbilledMs).toBeGreaterThan(500);
    expect(data.heldMs).toBeLessThanOrEqual(holderState === "is gone" ? 0 : Date.parse(at) - electedAt!);
    expect(await runCli(["audit", "verify", "--data", dataDir])).toMatchObject({ code: 0 });
  },
);
