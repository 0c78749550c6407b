import { definePipelines } from "leasehold";
import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";

test("every attempt of a scheduled execution has its tick, also after an explicit retry", async () => {
  const testPool = await startTestPool({ config: { retries: 1, retryBackoffMs: 1_000 } });
  onTestFinished(() => testPool.close());
  const { pool } = testPool;
  const seenTicks: unknown[] = [];
  const implementation = definePipelines({ sync: {} }).implement({
    sync({ schedule, attempt }) {
      seenTicks.push(schedule);
      if (schedule !== null && attempt < 3) throw new Error("the source is down");
    },
  });
  await testPool.member(implementation);
  const definition = { tenantId: "acme", scheduleId: "hourly", everyMs: 3_600_000, submit: { pipeline: "sync" } };
  const { nextTickAtUtc } = await pool.ensureSchedule(definition);
  await testPool.advance(3_660_000);

  const tick = { scheduleId: "hourly", tickAtUtc: nextTickAtUtc };
  const [execution] = (await pool.executions()).entries;
  expect(execution).toMatchObject({ status: "failed", schedule: tick });
  await pool.retry(execution!);
  expect(await pool.result(execution!)).toMatchObject({ status: "completed", schedule: tick });
  expect(await pool.result(await pool.submit({ tenantId: "acme", pipeline: "sync" }))).toMatchObject({
    schedule: null,
  });
  expect(seenTicks).toEqual([tick, tick, tick, null]);
});
