// Content near its limit, and more of it at once than the controller's heap or the broker's buffers hold.
import { expect, test } from "vitest";
import { listLossEvents } from "../../support/cluster.ts";
import { runInParallel, startMeasuredPool } from "./measured-pool.ts";

const MEMBER_COUNT = 200;
const createLargeContent = (prefix: unknown) => String(prefix).padEnd(500 * 1024, ".");

test("waiting work's inputs are not kept in memory, before or after a restart", async () => {
  const { pool, startMember, measureMemory, restart } = await startMeasuredPool();
  const baseline = await measureMemory();
  const createWork = (index: number) => ({
    tenantId: "acme",
    executionId: `e${index}`,
    pipeline: "p",
    input: createLargeContent(index),
  });
  await runInParallel(40, 8, (index) => pool.submit(createWork(index)));
  await pool.executions({ limit: 1 });
  await expect.poll(async () => (await measureMemory()).liveMib).toBeLessThan(baseline.liveMib + 5);
  await restart();
  expect((await measureMemory()).liveMib).toBeLessThan(baseline.liveMib + 5);

  expect(await pool.submit(createWork(7))).toMatchObject({ duplicate: true });
  await expect(pool.submit({ ...createWork(7), input: createLargeContent(8) })).rejects.toMatchObject({
    code: "execution_conflict",
  });
  await startMember({ work: ({ input }) => input.slice(0, 3) });
  const { status, output } = await pool.result(createWork(7));
  expect([status, output]).toEqual(["completed", "7.."]);
  await pool.executions({ limit: 1 });
  expect((await pool.execution(createWork(7))).input === createLargeContent(7)).toBe(true);
});

test("a queue that is larger than the heap is accepted, reloaded and served in order", async () => {
  const { pool, startMember, restart } = await startMeasuredPool({}, 112);
  const createWork = (index: number) => ({ tenantId: "acme", executionId: `e${index}`, pipeline: "p" });
  const createInput = (index: number) => String(index).padEnd(2_000, ".");
  await runInParallel(60_000, 256, (index) => pool.submit({ ...createWork(index), input: createInput(index) }));
  await pool.executions({ limit: 1 });
  await restart();
  expect(await pool.execution(createWork(59_999))).toMatchObject({
    positionInTenant: 60_000,
    input: createInput(59_999),
  });

  await pool.submit({ ...createWork(60_000), executionClass: 0, input: createInput(60_000) });
  await pool.executions({ limit: 1 });
  const first = new Promise(
    (resolve) => void startMember({ work: (lease) => new Promise(() => resolve(lease.input)) }),
  );
  expect(await first).toBe(createInput(60_000));
});

test(`${MEMBER_COUNT} members that each return 500 KiB at the same time all complete`, async () => {
  const { pool, startThreadlessMember } = await startMeasuredPool({}, 512);
  let runningCount = 0;
  let unblockWork: () => void;
  const allRunning = new Promise<void>((resolve) => (unblockWork = resolve));
  const work = async ({ executionId }: { executionId: string }) => {
    if (++runningCount === MEMBER_COUNT) unblockWork();
    await allRunning;
    return createLargeContent(executionId);
  };
  await runInParallel(MEMBER_COUNT, 20, () => startThreadlessMember(work));
  await runInParallel(MEMBER_COUNT, MEMBER_COUNT, async () => {
    const { executionId, attempts, output } = await pool.result(await pool.submit({ tenantId: "acme", pipeline: "p" }));
    expect({ attempts, isIntact: output === createLargeContent(executionId) }).toEqual({ attempts: 1, isIntact: true });
  });
  expect(runningCount).toBe(MEMBER_COUNT);
  expect(await listLossEvents(pool)).toEqual([]);
});
