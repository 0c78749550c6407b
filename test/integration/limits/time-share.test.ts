// One tenant asks for all of the controller's time or commit space. The assertions count what was served, not how fast.
import { connect } from "leasehold";
import type { PoolConfig } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { readAllEvents } from "../../support/rig.ts";
import { runInParallel, startMeasuredPool } from "./measured-pool.ts";

async function startPool(config: PoolConfig = {}) {
  const rig = await startMeasuredPool({ tenantDefaults: { poolKeys: ["none"] }, ...config });
  await rig.startMember({ work: () => "served" });
  async function connectTenant(tenantId: string) {
    const client = await connect({ ...rig.broker.connection, tenantId });
    onTestFinished(() => client.close());
    return client.pool("etl");
  }
  const [hostile, quiet] = [await connectTenant("hostile"), await connectTenant("quiet")];
  const runQuietWork = async (fields = {}) => {
    const { output } = await quiet.result(await quiet.submit({ tenantId: "quiet", pipeline: "p", ...fields }));
    expect(output).toBe("served");
  };
  return { ...rig, hostile, quiet, runQuietWork };
}

const unserved = { pipeline: "p", poolKey: "none" };

test.for(["queue", "executions"] as const)("senders share time, however many %s calls one keeps open", async (op) => {
  const { hostile, runQuietWork } = await startPool();
  await runInParallel(10_000, 512, () => hostile.submit({ tenantId: "hostile", ...unserved }));
  let [pageCount, isStopped] = [0, false];
  const readPages = async () => {
    while (!isStopped)
      await hostile[op]({ limit: 10_000 }).then(
        () => void (pageCount += 1),
        () => {},
      );
  };
  for (let count = 0; count < 64; count += 1) void readPages();
  await expect.poll(() => pageCount).toBeGreaterThan(0);

  const pageCountBefore = pageCount;
  for (let count = 0; count < 100; count += 1) await runQuietWork();
  // With round-robin by request, there would be several pages for each of the three requests of one execution.
  expect(pageCount - pageCountBefore).toBeLessThan(100);
  const pageCountAfter = pageCount;
  await expect.poll(() => pageCount).toBeGreaterThan(pageCountAfter);
  isStopped = true;
});

test("ticks that would fill every commit block neither a large request nor an operator, also after a restart", async () => {
  const { pool, hostile, runQuietWork, restart } = await startPool({
    tenants: { hostile: { maxQueuedBytes: 2 ** 40 } },
  });
  const submit = { ...unserved, input: "x".repeat(108_000) };
  await runInParallel(200, 16, (index) =>
    hostile.ensureSchedule({ tenantId: "hostile", scheduleId: `s${index}`, everyMs: 100, overlap: true, submit }),
  );
  for (const shouldRestart of [false, true]) {
    if (shouldRestart) await restart();
    const { queued } = (await pool.info()).counts;
    await runQuietWork({ input: "y".repeat(500_000) });
    await runQuietWork({ delayMs: 10 });
    await pool.configure({ retries: Number(shouldRestart) });
    await expect.poll(async () => (await pool.info()).counts.queued).toBeGreaterThan(queued);
  }
  await pool.configure({ tenants: { hostile: { maxQueuedBytes: 0 } } });
});

test("a paused tenant's skipped ticks are counted, not appended", async () => {
  const { pool, hostile, runQuietWork, restart } = await startPool();
  await pool.pause({ tenantId: "hostile" });
  await runInParallel(500, 64, (index) =>
    hostile.ensureSchedule({ tenantId: "hostile", scheduleId: `s${index}`, everyMs: 100, submit: { pipeline: "p" } }),
  );
  const getMinSkippedCount = async () => Math.min(...(await pool.schedules()).map(({ skippedCount }) => skippedCount));
  await expect.poll(getMinSkippedCount).toBeGreaterThan(10);
  const minSkippedCount = await getMinSkippedCount();
  await restart();
  await expect.poll(getMinSkippedCount).toBeGreaterThan(minSkippedCount);
  await runQuietWork();
  expect(await readAllEvents(pool, { types: ["ScheduleTicked"] })).toHaveLength(2 * 500);

  await pool.resume({ tenantId: "hostile" });
  const listTicks = () => readAllEvents(pool, { types: ["ScheduleTicked"] });
  await expect.poll(async () => (await listTicks()).length).toBeGreaterThan(2 * 500);
  expect((await listTicks())[2 * 500]!.data.skippedBefore).toBeGreaterThan(minSkippedCount);
});
