import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { currentLease } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import type { TestPoolOptions } from "leasehold/testing";
import { expect, onTestFinished, test, vi } from "vitest";
import { startNode } from "../../support/processes.ts";
import { waitForAbort } from "../../support/rig.ts";

const HOUR_MS = 3_600_000;
const submission = { tenantId: "acme", pipeline: "sync" };

async function startPool(options?: TestPoolOptions) {
  const testPool = await startTestPool(options);
  onTestFinished(() => testPool.close());
  return testPool;
}

test("work runs with participants, state and child submissions, and idle waits for all of it", async () => {
  const testPool = await startPool();
  const entered: string[] = [];
  await testPool.member<number>({
    participants: [{ name: "db", enter: () => entered.push(currentLease().tenantId) }],
    async work({ input, state, commit }) {
      await sleep(5);
      const sum = String(Number(await state.get("sum")) + input);
      await commit({
        state: { sum },
        submit: input > 1 ? [{ pipeline: "sync", instance: "i", input: input - 1 }] : [],
      });
    },
  });
  void testPool.pool.submit({ ...submission, instance: "i", input: 4 });
  await testPool.idle();
  expect(await testPool.pool.state({ tenantId: "acme", instance: "i" })).toEqual([{ name: "sum", value: "10" }]);
  expect(entered).toEqual(["acme", "acme", "acme", "acme"]);
  const queued = await testPool.events({ types: ["ExecutionQueued"] });
  expect(queued.map(({ payload }) => payload!.input)).toEqual([4, 3, 2, 1]);
  expect(() => currentLease()).toThrow(/outside any lease/);
});

test("the rules are the real ones, and two test pools share nothing", async () => {
  const [testPool, other] = await Promise.all([startPool({ config: { borrowers: ["acme", "globex"] } }), startPool()]);
  for (const tenantId of ["acme", "acme", "acme", "globex"]) await testPool.pool.submit({ ...submission, tenantId });
  await expect(testPool.pool.submit({ ...submission, tenantId: "initech" })).rejects.toMatchObject({
    code: "forbidden",
  });
  await expect(testPool.pool.submit({ ...submission, input: "x".repeat(600_000) })).rejects.toMatchObject({
    code: "too_large",
  });
  expect((await testPool.client({ tenantId: "globex" }).pool("test").queue()).entries).toHaveLength(1);
  expect((await other.pool.queue()).entries).toEqual([]);

  await testPool.idle();
  const order: string[] = [];
  await testPool.member({ work: ({ tenantId }) => order.push(tenantId) });
  await testPool.idle();
  expect(order).toEqual(["acme", "globex", "acme", "acme"]);
  await expect(startTestPool({ config: { retries: -1 } })).rejects.toThrow(/^retries: /);
});

test("advance passes through backoffs, delays and ticks, and no member is declared dead", async () => {
  const testPool = await startPool({ config: { retryBackoffMs: 600_000, maxRetryBackoffMs: HOUR_MS, retryJitter: 0 } });
  const member = await testPool.member({
    async work({ pipeline, attempt }) {
      await sleep(5);
      if (pipeline === "flaky" && attempt < 3) throw new Error("not yet");
    },
  });
  await testPool.worker({ run: ({ signal }) => waitForAbort(signal) });
  await testPool.pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  const flaky = await testPool.pool.submit({ ...submission, pipeline: "flaky", retries: 2 });
  const late = await testPool.pool.submit({ ...submission, delayMs: 2 * HOUR_MS });
  const waiting = testPool.pool.result(late);
  await testPool.pool.ensureSchedule({
    tenantId: "acme",
    scheduleId: "s",
    cron: "0 * * * *",
    submit: { pipeline: "tick" },
  });

  await testPool.advance(15 * 60_000);
  expect(await testPool.pool.execution(flaky)).toMatchObject({ status: "scheduled", attempts: 2 });
  await testPool.advance(15 * 60_000);
  expect(await testPool.pool.execution(flaky)).toMatchObject({ status: "completed", attempts: 3 });
  expect(await testPool.pool.execution(late)).toMatchObject({ status: "scheduled" });
  await testPool.advance(2.5 * HOUR_MS);
  expect(await waiting).toMatchObject({ status: "completed", attempts: 1 });

  const ticks = await testPool.events({ types: ["ScheduleTicked"] });
  expect(ticks.length).toBeGreaterThanOrEqual(3);
  expect(ticks.map(({ data }) => data.tickAt - ticks[0].data.tickAt)).toEqual(ticks.map((_, n) => n * HOUR_MS));
  expect(await testPool.events({ types: ["MemberDeclaredDead", "LeaseLost", "LeaseExpired"] })).toEqual([]);
  expect(member).toMatchObject({ isFenced: false, registrationCount: 1 });
});

test("work that hangs can be advanced past its TTL", async () => {
  const testPool = await startPool({ config: { maxLostLeases: 1 } });
  const member = await testPool.member({ work: ({ signal }) => waitForAbort(signal) });
  const ref = await testPool.pool.submit(submission);
  await testPool.advance(14 * 60_000, { waitForWork: false });
  expect(await testPool.pool.execution(ref)).toMatchObject({ status: "leased" });
  await testPool.advance(60_000, { waitForWork: false });
  expect(await testPool.pool.result(ref)).toMatchObject({ status: "failed", error: { code: "lease_expired" } });
  expect(member.isDraining).toBe(true);
});

test("a crashed process's work and containers move after the member timeout, with their state", async () => {
  const testPool = await startPool();
  const observedCursors: (string | null)[] = [];
  const holdLease = async ({ state, signal }) => {
    observedCursors.push(await state.get("cursor"));
    await state.set("cursor", "saved");
    await waitForAbort(signal);
  };
  const crashingHandles = [await testPool.member({ work: holdLease }), await testPool.worker({ run: holdLease })];
  const ref = await testPool.pool.submit({ ...submission, instance: "shop" });
  await testPool.pool.ensureContainer({ tenantId: "acme", containerId: "poller" });
  await expect.poll(() => testPool.events({ types: ["StateWritten"] })).toHaveLength(2);
  await testPool.member({ work: ({ state }) => state.get("cursor") });
  await testPool.worker({ run: holdLease });

  for (const handle of crashingHandles) testPool.crash(handle);
  await testPool.idle();
  expect(await testPool.pool.execution(ref)).toMatchObject({ status: "leased", attempts: 1 });
  await testPool.advance(31_000);
  expect(await testPool.pool.execution(ref)).toMatchObject({ status: "completed", attempts: 2, output: "saved" });
  expect(observedCursors).toEqual([null, null, "saved"]);
});

test("running work survives a restart of the controller, also under fake timers", async () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const testPool = await startPool();
  await testPool.member({
    async work({ state }) {
      await testPool.restartController();
      await state.set("after", "yes");
    },
  });
  const ref = await testPool.pool.submit({ ...submission, instance: "shop" });
  expect(await testPool.pool.result(ref)).toMatchObject({ status: "completed", attempts: 1 });
  await testPool.restartController();
  await testPool.idle();
  expect(await testPool.events({ types: ["ControllerElected"] })).toHaveLength(3);
});

test("a program that closes its test pool ends, whatever was still running", async () => {
  const program = `
    import { startTestPool } from "leasehold/testing";
    const testPool = await startTestPool();
    await testPool.member({ work: () => new Promise(() => {}) });
    await testPool.worker({ run: () => new Promise(() => {}) });
    await testPool.pool.ensureContainer({ tenantId: "acme", containerId: "c" });
    const result = testPool.pool.result(await testPool.pool.submit({ tenantId: "acme", pipeline: "p" })).catch(({ code }) => code);
    await testPool[Symbol.asyncDispose]();
    console.log(await result, await testPool.member({ work() {} }).catch(({ code }) => code));
    await new Promise((resolve) => setImmediate(resolve));
    console.log(process.getActiveResourcesInfo().filter((name) => name === "Timeout").length);`;
  const cwd = fileURLToPath(new URL("../../..", import.meta.url));
  const { exited, stdout, stderr } = startNode(["--input-type=module", "-e", program], { cwd, input: "" });
  expect([await exited, stdout, stderr]).toEqual([0, ["closed closed", "0"], []]);
});
