import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { startMember } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { computeScaleUpCount } from "../../../src/sdk/supervisor/scaling.ts";
import { ADAPTER, writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const NEVER = 1_000_000;
const RUN_SOURCE = "run: ({ signal }) => new Promise((resolve) => signal.addEventListener('abort', resolve))";

test.each([
  // queued, longestWaitMs, serving, slots, expectedCount
  [0, 0, 0, 1, 0],
  [1, 0, 0, 1, 1],
  [9, 999, 4, 1, 0],
  [25, 0, 4, 1, 2],
  [3, 1_000, 4, 1, 3],
  [9, 1_000, 4, 8, 2],
  [500, 0, 4, 1, 4],
])(
  "%i queued for %i ms behind %i processes of %i slots add %i",
  (queued, longestWaitMs, serving, slots, expectedCount) => {
    const demand = { queued, longestWaitMs, unassignedContainers: 7 };
    const settings = { scaleUpQueued: 10, scaleUpWaitMs: 1_000 };
    expect(computeScaleUpCount(settings, { role: "member", hasRun: false, concurrency: slots }, demand, serving)).toBe(
      expectedCount,
    );
  },
);

test.each([
  ["depth", { scaleUpQueued: 2, scaleUpWaitMs: NEVER }],
  ["waiting time", { scaleUpQueued: NEVER, scaleUpWaitMs: 100 }],
])("%s scales from 0 to max, and idleness scales back to 0", async (_name, thresholds) => {
  const {
    supervisor,
    pool: plain,
    listPids,
  } = await startSupervisedRig({ min: 0, max: 3, idleMs: 200, ...thresholds });
  const pool = await supervisor.rent({ adapterId: "etl", module: ADAPTER, startupValues: { a: 1 } });
  await expect.poll(listPids).toEqual([]);
  // Work without a pool key does not count toward this spec's demand.
  await plain.submit({ tenantId: "acme", pipeline: "pid" });
  const gate = join(createTempDir(), "gate");
  const results = Promise.all(Array.from({ length: 8 }, () => submitAndWait(pool, "wait", { input: { gate } })));
  await expect.poll(async () => (await pool.info()).counts.leased).toBe(3);
  writeFileSync(gate, "");
  expect(new Set((await results).map(({ output }) => output)).size).toBe(3);
  await expect.poll(listPids).toEqual([]);
  expect(await submitAndWait(pool, "pid")).toMatchObject({ status: "completed" });
});

test("only the module's pipelines start processes and keep them running", async () => {
  const { pool, run, listPids, logs } = await startSupervisedRig({ min: 0, max: 3, idleMs: 100, scaleUpWaitMs: 0 });
  const countStarts = () => logs.filter(({ msg }) => msg === "process is ready").length;
  const report = await pool.submit({ tenantId: "acme", pipeline: "report" });
  await run(writeModuleFile(`export default { pipelines: [{ name: "sync" }], work() {} }`));
  await expect.poll(listPids).toEqual([]);
  expect(await pool.demand({ pipelines: ["sync"] })).toMatchObject({ queued: 0, longestWaitMs: 0 });
  expect(await pool.demand({ pipelines: ["report"] })).toMatchObject({ queued: 1 });
  await expect(pool.demand({ pipelines: "sync" as never })).rejects.toMatchObject({ code: "invalid_request" });

  // Each iteration scales from zero and back, while the other pipeline's work stays queued.
  for (const expectedCount of [2, 3]) {
    expect(await submitAndWait(pool, "sync")).toMatchObject({ status: "completed" });
    await expect.poll(listPids).toEqual([]);
    expect(countStarts()).toBe(expectedCount);
  }
  expect(await pool.execution(report)).toMatchObject({ status: "queued", blockedBy: "no_member" });
});

test("a module without pipelines scales from zero for work that the registered members do not take", async () => {
  const { connection, pool, run, listPids } = await startSupervisedRig({ min: 0, max: 1 });
  const member = await startMember({ ...connection, pool: pool.name, pipelines: [{ name: "sync" }], work() {} });
  onTestFinished(() => member.close());
  await run();
  await expect.poll(listPids).toEqual([]);
  expect((await submitAndWait(pool, "pid")).output).toBe(listPids()[0]);
});

test("idle processes scale down to min, and a busy one is not among them", async () => {
  const { pool, run, listPids } = await startSupervisedRig({ min: 1, max: 2, idleMs: 100, scaleUpWaitMs: 0 });
  await run();
  const [busyPid] = listPids();
  const gate = join(createTempDir(), "gate");
  const longResult = submitAndWait(pool, "wait", { input: { gate } });
  expect((await submitAndWait(pool, "pid")).output).not.toBe(busyPid);
  await expect.poll(listPids).toEqual([busyPid]);
  writeFileSync(gate, "");
  expect(await longResult).toMatchObject({ output: busyPid, attempts: 1 });
  expect((await submitAndWait(pool, "pid")).output).toBe(busyPid);
});

test("workers start for unassigned containers, are replaced when they crash, and stop when they have none", async () => {
  const options = { min: 0, max: 4, idleMs: 200, restartBackoffMs: 20 };
  const { pool, run, listPids } = await startSupervisedRig(options, { memberTimeoutMs: 600_000 });
  await run(writeModuleFile(`export default { capacity: 2, ${RUN_SOURCE} }`));
  const refs = ["a", "b", "c"].map((containerId) => ({ tenantId: "acme", containerId }));
  await Promise.all(refs.map((ref) => pool.ensureContainer(ref)));
  const listOwners = async () => (await pool.containers()).flatMap(({ workerId }) => workerId ?? []);
  await expect.poll(listOwners).toHaveLength(3);
  const before = await listOwners();
  expect(new Set(before).size).toBe(2);

  for (const pid of listPids()) process.kill(pid, "SIGKILL");
  await expect.poll(async () => (await listOwners()).filter((owner) => !before.includes(owner))).toHaveLength(3);
  await Promise.all(refs.map((ref) => pool.removeContainer(ref)));
  await expect.poll(listPids).toEqual([]);
});

test("a module with work and run gets a process for each", async () => {
  const { supervisor, pool, run, listPids } = await startSupervisedRig();
  await run(writeModuleFile(`export default { work: () => process.pid, ${RUN_SOURCE} }`));
  expect((await pool.members()).map(({ role }) => role).sort()).toEqual(["member", "worker"]);
  expect(new Set(listPids()).size).toBe(2);
  await supervisor.close();
  expect(await pool.members()).toEqual([]);
});
