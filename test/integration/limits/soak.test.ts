// Memory is proportional to unfinished work, not history. `npm run soak` runs these at full size and prints samples.
import { expect, test } from "vitest";
import { runInParallel, startMeasuredPool } from "./measured-pool.ts";

const executionCount = Number(process.env.SOAK_EXECUTIONS ?? 0);
const isFullSize = executionCount > 0;
const TENANT_COUNT = isFullSize ? 100_000 : 15_000;
const ROUND_COUNT = 10;
/** Compiled code and caches that a first round has not filled. */
const TOLERANCE_MIB = 2;

test(
  `memory and metric series return to their baseline after ${TENANT_COUNT} tenants`,
  { timeout: TENANT_COUNT * 10 },
  async () => {
    const { pool, startMember, measureMemory, listMetricSeries, waitUntilIdle } = await startMeasuredPool({}, 512);
    // Long ids, so that keeping anything at all for each tenant shows.
    const submitForTenants = (count: number, prefix: string) =>
      runInParallel(count, 512, (index) =>
        pool.submit({ tenantId: `${prefix}-${index}`.padEnd(200, "."), pipeline: "p" }),
      );
    // A rejection series appears on the first use of its code, and the set of codes is bounded.
    const countSeries = async () => (await listMetricSeries()).filter((line) => !line.includes('code="')).length;
    const takeSample = async () => ({ series: await countSeries(), ...(await measureMemory()) });
    await startMember({ slots: 128, work: () => {} });
    await submitForTenants(2_000, "early");
    await waitUntilIdle();
    const before = await takeSample();

    await pool.pause();
    await submitForTenants(TENANT_COUNT, "tenant");
    const waiting = await takeSample();
    await pool.resume();
    await waitUntilIdle(TENANT_COUNT * 10);
    // That many events make a snapshot due, which uses memory until it is written.
    const getSnapshotSeries = async () =>
      (await listMetricSeries()).filter((line) => /_(snapshot_bytes|maintenance_progress)/.test(line));
    await expect.poll(getSnapshotSeries).toEqual([expect.stringMatching(/_snapshot_bytes\S* [1-9]/)]);
    await expect
      .poll(async () => (await measureMemory()).liveMib, { interval: 500 })
      .toBeLessThan(before.liveMib + TOLERANCE_MIB);
    const after = await takeSample();

    if (isFullSize) console.table({ before, waiting, after });
    expect(waiting.liveMib).toBeGreaterThan(before.liveMib + 2 * TOLERANCE_MIB);
    expect(before.series).toBeGreaterThan(0);
    expect([waiting.series, after.series]).toEqual([before.series, before.series]);
  },
);

test.runIf(isFullSize)(
  `memory is flat over ${executionCount} executions`,
  { timeout: 200_000 + executionCount * 2 },
  async () => {
    const { pool, startMember, measureMemory, waitUntilIdle } = await startMeasuredPool();
    await startMember({ slots: 256, work: ({ input }) => input });
    const samples = [];
    for (let round = 1; round <= ROUND_COUNT; round += 1) {
      await runInParallel(executionCount / ROUND_COUNT, 2_048, async (index) => {
        const ref = await pool.submit({ tenantId: `tenant-${index % 100}`, pipeline: "echo", input: index });
        // Waiting for one in eight keeps the queue short.
        if (index % 8 === 0) expect((await pool.result(ref)).output).toBe(index);
      });
      await waitUntilIdle();
      samples.push(await measureMemory());
      console.log(`${(executionCount / ROUND_COUNT) * round} executions: ${JSON.stringify(samples.at(-1))}`);
    }
    const leases = (await pool.usage()).reduce((sum, entry) => sum + entry.leases, 0);
    expect(leases).toBeGreaterThanOrEqual(executionCount);
    expect(samples.at(-1)!.liveMib).toBeLessThan(samples[0]!.liveMib + TOLERANCE_MIB);
  },
);
