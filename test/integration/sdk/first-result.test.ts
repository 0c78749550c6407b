import { rmSync } from "node:fs";
import { expect, test } from "vitest";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

test("a submit reaches a member, and its output is returned", async () => {
  const { pool, startMember } = await startRig();
  await startMember({ work: (lease) => ({ echoed: lease.input, tenant: lease.tenantId }) });
  const ref = await pool.submit({ tenantId: "acme", pipeline: "echo", input: { n: 1 } });
  expect(await pool.result(ref)).toMatchObject({
    status: "completed",
    attempts: 1,
    output: { echoed: { n: 1 }, tenant: "acme" },
    error: null,
  });
  expect((await readAllEvents(pool)).map(({ type }) => type)).toEqual([
    "PoolCreated",
    "ControllerElected",
    "MemberRegistered",
    "ExecutionQueued",
    "LeaseGranted",
    "LeaseReleased",
  ]);
});

test("history, state and the queue outlive the controller", async () => {
  const rig = await startRig();
  const { pool } = rig;
  const first = await rig.startMember({ work: (lease) => lease.state.set("cursor", "42") });
  const finishedRef = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });
  await pool.result(finishedRef);
  await first.drain();
  const queuedRef = await pool.submit({ tenantId: "acme", pipeline: "sync", instance: "shop" });
  await rig.stopController();
  await rig.startController();

  expect((await pool.execution(finishedRef)).status).toBe("completed");
  expect((await pool.queue()).entries).toMatchObject([{ executionId: queuedRef.executionId, positionInTenant: 1 }]);
  await rig.startMember({ work: (lease) => lease.state.get("cursor") });
  expect((await pool.result(queuedRef)).output).toBe("42");
});

test("a container stays with its worker when the ledger is replaced by an empty one", async () => {
  const rig = await startRig();
  const { pool } = rig;
  let startCount = 0;
  await rig.startWorker({
    workerId: "w",
    async run(container) {
      startCount += 1;
      await container.state.set("cursor", "7");
      await waitForAbort(container.signal);
    },
  });
  const before = await pool.ensureContainer({ tenantId: "acme", containerId: "poller", metadata: { table: "orders" } });
  await expect.poll(() => pool.state({ tenantId: "acme", instance: "poller" })).toHaveLength(1);
  await rig.stopController();
  rmSync(rig.dataDir, { recursive: true });
  await rig.startController();

  await expect
    .poll(() => pool.state({ tenantId: "acme", instance: "poller" }))
    .toEqual([{ name: "cursor", value: "7" }]);
  const [after] = await pool.containers();
  expect(after).toMatchObject({ workerId: "w", metadata: { table: "orders" } });
  expect(after!.token).toBeGreaterThan(before.token!);
  expect(startCount).toBe(1);
});
