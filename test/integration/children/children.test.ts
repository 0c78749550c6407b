import { definePipelines } from "leasehold";
import { NonRetryable, RetryAfter } from "leasehold/member";
import type { ExecutionLease } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import type { TestPoolOptions } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";
import { z } from "zod";
import { startRig, waitForAbort } from "../../support/rig.ts";
import { runForJson, runForLines, runForTable, startCliRig } from "../cli/run-in-process.ts";
import { startHttpServer } from "../http/http-server.ts";

const parent = { tenantId: "acme", executionId: "parent" };

async function startPool(options?: TestPoolOptions) {
  const testPool = await startTestPool(options);
  onTestFinished(() => testPool.close());
  return testPool;
}

/** A parent's input lists its children's fields, and its output is their outputs. A child returns its input. */
async function fanIn(lease: ExecutionLease<any>) {
  if (lease.pipeline === "child") return lease.input;
  if (lease.waitCount > 0) return Array.fromAsync(lease.listChildren(), ({ output }) => output);
  for (const [index, fields] of lease.input.entries())
    await lease.submit({ executionId: `child-${index}`, pipeline: "child", input: index, ...fields });
  return lease.waitForChildren();
}

const UNROUTED = { poolKey: "none" };

test("a parent waits through a controller restart, and reads every child's output", async () => {
  const { pool, startMember, stopController, startController } = await startRig({ retries: 0 });
  await startMember({ work: fanIn, maxBatchSize: 8 });
  const children = Array.from({ length: 520 }, (_, index) => (index % 2 ? { poolKey: "late" } : {}));
  await pool.submit({ ...parent, pipeline: "parent", input: children });
  const counts = { total: 520, completed: 260, failed: 0, cancelled: 0 };
  await expect
    .poll(() => pool.execution(parent))
    .toMatchObject({ status: "waiting", children: counts, progress: counts, leasedOnMemberId: null });

  await stopController();
  await startController();
  await startMember({ work: fanIn, poolKey: "late", slots: 16 });
  expect(await pool.result(parent)).toMatchObject({ attempts: 2, output: [...children.keys()] });
});

test("typed pipelines wait without an output, and list children with parsed outputs", async () => {
  const pipelines = definePipelines({
    sync: { output: z.object({ years: z.array(z.int()), failed: z.int() }) },
    page: { input: z.int(), output: z.iso.date().transform((isoDate) => new Date(isoDate)) },
  });
  const testPool = await startPool();
  const totals: number[] = [];
  await testPool.member(
    pipelines.implement({
      async sync(lease) {
        totals.push(lease.children.total);
        if (lease.children.total === 0) {
          await lease.commit({ submit: [2026, 0, 2027].map((input) => ({ pipeline: "page" as const, input })) });
          totals.push(lease.children.total);
          return lease.waitForChildren();
        }
        const years = [];
        for await (const child of lease.listChildren())
          if (child.pipeline === "page" && child.status === "completed") years.push(child.output.getUTCFullYear());
        return { years, failed: lease.children.failed };
      },
      page: ({ input }) => (input === 0 ? Promise.reject(new NonRetryable("no such page")) : `${input}-06-01`),
    }),
  );
  await testPool.pool.submit({ ...parent, pipeline: "sync" });
  await testPool.idle();
  expect(await testPool.pool.execution(parent)).toMatchObject({ output: { years: [2026, 2027], failed: 1 } });
  expect(totals).toEqual([0, 3, 3]);
});

test("work that throws after waitForChildren() fails, and does not wait", async () => {
  const testPool = await startPool({ config: { retries: 0 } });
  await testPool.member({
    work({ waitForChildren }) {
      waitForChildren();
      throw new Error("the cleanup failed");
    },
  });
  expect(await testPool.pool.result(await testPool.pool.submit({ ...parent, pipeline: "p" }))).toMatchObject({
    status: "failed",
    attempts: 1,
  });
});

test("a parent whose member crashes between two submits waits for each child once", async () => {
  const testPool = await startPool();
  const hasSubmitted = Promise.withResolvers<void>();
  const member = await testPool.member({
    async work({ submit, signal }) {
      await submit({ executionId: "child-0", pipeline: "child", input: 0 });
      hasSubmitted.resolve();
      await waitForAbort(signal);
    },
  });
  await testPool.pool.submit({ ...parent, pipeline: "parent", input: [{}, {}] });
  await hasSubmitted.promise;
  testPool.crash(member);
  await testPool.member({ work: fanIn });
  await testPool.advance(120_000);
  expect(await testPool.pool.execution(parent)).toMatchObject({ output: [0, 1], children: { total: 2 } });
});

test("idle waits until every descendant of a cancelled parent is cancelled", async () => {
  const testPool = await startPool();
  await testPool.member({
    async work({ commit, waitForChildren }) {
      for (let count = 0; count < 8; count += 1)
        await commit({ submit: Array(250).fill({ pipeline: "p", ...UNROUTED }) });
      return waitForChildren();
    },
  });
  await testPool.pool.submit({ ...parent, pipeline: "p" });
  await testPool.idle();
  await testPool.pool.cancel(parent);
  await testPool.idle();
  expect((await testPool.pool.info()).counts).toMatchObject({ queued: 0, waiting: 0 });
});

test.each(["retentionMs", "contentRetentionMs"])("a waiting parent keeps its results through %s", async (setting) => {
  const testPool = await startPool({ config: { [setting]: 1_000, retries: 0 } });
  const { pool } = testPool;
  await testPool.member({ work: fanIn });
  const delays = Array.from({ length: 300 }, (_, index) => [0, 0, 20_000, 60_000][index % 4]);
  await pool.submit({ ...parent, pipeline: "parent", input: delays.map((delayMs) => ({ delayMs })) });
  const other = await pool.submit({ tenantId: "other", pipeline: "child", input: 1 });
  const isRemoved = (ref: typeof parent) =>
    pool.execution(ref).then(
      ({ isErased }) => isErased,
      ({ code }) => code === "not_found",
    );
  for (const durationMs of [10_000, 20_000]) {
    await testPool.advance(durationMs);
    await pool.compact();
    await testPool.restartController();
  }
  expect([await isRemoved({ ...parent, executionId: "child-2" }), await isRemoved(other)]).toEqual([true, true]);
  await pool.configure({ [setting]: null });
  await testPool.advance(60_000);
  expect(await pool.execution(parent)).toMatchObject({ output: [...delays.keys()] });
});

test("past maxQueuedBytes of retained results, listChildren throws instead of omitting a child", async () => {
  const config = { retentionMs: 1_000, retries: 0, tenantDefaults: { maxQueuedBytes: 1_000 } };
  const testPool = await startPool({ config });
  const { pool } = testPool;
  await testPool.member({ work: fanIn });
  const input = [0, 0, 0, 20_000, 60_000].map((delayMs) => ({ delayMs }));
  await pool.submit({ ...parent, pipeline: "parent", input });
  for (const durationMs of [10_000, 20_000]) await testPool.advance(durationMs).then(() => pool.compact());
  await pool.configure({ retentionMs: null });
  await testPool.advance(60_000);
  expect(await pool.execution(parent)).toMatchObject({
    children: { total: 5, completed: 5 },
    error: { code: "not_found", message: expect.stringContaining("maxQueuedBytes") },
  });
});

test("a run that has not waited keeps its children's results for an hour", async () => {
  const testPool = await startPool({ config: { contentRetentionMs: 60_000 } });
  const { pool } = testPool;
  await testPool.member({
    async work(lease) {
      if (lease.pipeline === "child") return "secret";
      await lease.submit({ pipeline: "child" });
      throw new RetryAfter(2_400_000);
    },
  });
  await pool.submit({ ...parent, pipeline: "poller" });
  const countCopies = async (durationMs: number) => {
    await testPool.advance(durationMs);
    await pool.compact();
    const events = await Array.fromAsync(pool.events({ follow: false, payloads: true }));
    return events.filter((event) => JSON.stringify(event).includes("secret")).length;
  };
  expect(await countCopies(600_000)).toBe(1);
  await countCopies(4_500_000);
  expect(await countCopies(600_000)).toBe(0);
});

test("the command line lists, shows and cancels a waiting parent, and verifies its history", async () => {
  const { pool, dataDir, startMember } = await startCliRig();
  await startMember({ work: fanIn });
  await pool.submit({ ...parent, pipeline: "parent", input: [{}, UNROUTED] });
  await expect.poll(() => pool.execution(parent)).toMatchObject({ status: "waiting", children: { completed: 1 } });
  expect(await runForTable("execution list --status waiting")).toMatchObject([{ EXECUTION: "parent" }]);
  expect(await runForLines("execution show parent --tenant acme")).toContainEqual(
    expect.stringMatching(/^children +\{"total":2,"completed":1,/),
  );
  expect(await runForTable("pool list")).toMatchObject([{ WAITING: "1" }]);
  await runForLines("cancel --all --tenant acme");
  expect((await pool.executions()).entries).toMatchObject([
    { status: "cancelled", attempts: 1 },
    { status: "completed" },
    { status: "cancelled" },
  ]);
  expect(await runForJson("audit verify --data", dataDir)).toMatchObject({ ok: true });
});

test("HTTP and the metrics show a waiting parent, and a tenant can cancel it", async () => {
  const { http, pool, addMember, createTenantClient } = await startHttpServer();
  await addMember({ work: fanIn });
  await pool.submit({ ...parent, pipeline: "parent", input: [UNROUTED] });
  const tenant = await createTenantClient("acme");
  await expect
    .poll(async () => (await tenant.get("executions?status=waiting")).body.entries)
    .toMatchObject([{ ...parent, children: { total: 1 } }]);
  expect(await (await http.send("/metrics")).text()).toMatch(/^leasehold_executions\{.*status="waiting".*\} 1$/m);
  await tenant.post("cancel", { executionId: "parent" });
  expect((await tenant.get("execution?executionId=child-0")).body).toMatchObject({ status: "cancelled" });
});
