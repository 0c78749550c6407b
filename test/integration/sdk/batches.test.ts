import type { Pool, Submission } from "leasehold";
import { currentLease, NonRetryable } from "leasehold/member";
import type { ExecutionLease } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import { expect, test } from "vitest";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { readAllEvents, startRig, waitForAbort } from "../../support/rig.ts";

/** Longer than any test, so that no batch ends because the machine is slow. */
const BATCHING = { maxBatchSize: 8, maxBatchMs: 600_000 };

async function submitAll(pool: Pool, ids: string[], fields: Partial<Submission> = {}) {
  return Promise.all(ids.map((id) => pool.submit({ ...createSubmission(id, id[0]), ...fields })));
}

async function getStatuses(pool: Pool, ids: string[]) {
  const executions = await Promise.all(ids.map((executionId) => pool.execution({ tenantId: "a", executionId })));
  return executions.map(({ status, attempts }) => `${status} ${attempts}`);
}

function createTracer(steps: string[]) {
  const trace = (step: string) => (lease: ExecutionLease) => void steps.push(`${step} ${lease.executionId}`);
  return { name: "tracer", enter: trace("enter"), leave: trace("leave") };
}

test("participants enter once for each tenant's batch, whose executions have their own leases and outcomes", async () => {
  const { pool, startMember } = await startRig({ retryBackoffMs: 0 });
  const refs = [
    ...(await submitAll(pool, ["a1"], { instance: "shop" })),
    ...(await submitAll(pool, ["a2", "a3", "b1", "b2"], { retries: 1 })),
    ...(await submitAll(pool, ["a4"], { instance: "crm" })),
  ];
  const steps: string[] = [];
  const tokens: number[] = [];
  const leaving = Promise.withResolvers<void>();
  await startMember({
    ...BATCHING,
    participants: [{ name: "gate", leave: () => leaving.promise }, createTracer(steps)],
    async work(lease) {
      const { executionId, attempt, instance, state, token } = lease;
      expect(currentLease()).toBe(lease);
      steps.push(executionId);
      tokens.push(token);
      lease.log(`from ${executionId}`);
      if (instance !== null) void state.set("writer", executionId);
      if (executionId === "a2") throw new NonRetryable("permanent");
      if (executionId === "a3" && attempt === 1) throw new Error("transient");
      return executionId;
    },
  });
  await expect.poll(() => steps).toEqual(["enter a1", "a1", "a2", "a3", "a4", "leave a1"]);
  expect(await getStatuses(pool, ["a1", "a2", "a3", "a4"])).toEqual(Array(4).fill("leased 1"));
  leaving.resolve();

  expect(await Promise.all(refs.map((ref) => pool.result(ref)))).toMatchObject([
    { output: "a1" },
    { status: "failed", attempts: 1 },
    { output: "a3", attempts: 2 },
    { output: "b1" },
    { output: "b2" },
    { output: "a4" },
  ]);
  expect(steps.slice(6)).toEqual(["enter b1", "b1", "b2", "leave b1", "enter a3", "a3", "leave a3"]);
  expect(tokens).toEqual([...new Set(tokens)].sort((a, b) => a - b));
  expect(await Array.fromAsync(pool.logs(refs[5]!))).toMatchObject([{ message: "from a4" }]);
  const writes = await readAllEvents(pool, { types: ["StateWritten"] });
  expect(writes.map(({ data }) => `${data.executionId} ${data.instance}`)).toEqual(["a1 shop", "a4 crm"]);
});

test("what has not started within maxBatchMs goes to another member while the running execution continues", async () => {
  const { pool, startMember } = await startRig({ maxLostLeases: 1 });
  const refs = await submitAll(pool, ["a1", "a2", "a3"]);
  const { work, waitForStart } = createGatedWork();
  await startMember({ maxBatchSize: 8, maxBatchMs: 20, work });
  const first = await waitForStart();
  await startMember({ work: ({ attempt }) => attempt });
  expect(await Promise.all(refs.slice(1).map((ref) => pool.result(ref)))).toMatchObject([{ output: 1 }, { output: 1 }]);
  first.finish();
  expect(await pool.result(refs[0]!)).toMatchObject({ status: "completed" });
  expect(await pool.usage()).toMatchObject([{ leases: 3 }]);
});

test("an interrupt affects only its execution, whether that has finished, is running or has not started", async () => {
  const { pool, startMember } = await startRig();
  const refs = await submitAll(pool, ["a1", "a2", "a3", "a4"]);
  const { work, waitForStart, runs } = createGatedWork();
  await startMember({ ...BATCHING, work });
  (await waitForStart()).finish();
  const second = await waitForStart(2);
  for (const index of [0, 2, 1]) await pool.interrupt(refs[index]!);
  expect(await pool.result(refs[2]!)).toMatchObject({ status: "cancelled", attempts: 0 });
  await waitForAbort(second.lease.signal);
  second.fail(second.lease.signal.reason);
  (await waitForStart(3)).finish();
  const results = await Promise.all(refs.map((ref) => pool.result(ref)));
  expect(results.map(({ status }) => status)).toEqual(["completed", "cancelled", "cancelled", "completed"]);
  expect(runs.map(({ lease }) => lease.signal.aborted)).toEqual([false, true, false]);
});

test.each([
  ["drain", "completed 1"],
  ["close", "queued 1"],
] as const)("%s() returns the rest of a batch at once, and keeps what has finished", async (method, running) => {
  const { pool, startMember } = await startRig();
  await submitAll(pool, ["a1", "a2", "a3"]);
  const { work, waitForStart } = createGatedWork();
  const member = await startMember({ ...BATCHING, work, closeGraceMs: 60_000 });
  (await waitForStart()).finish();
  const second = await waitForStart(2);
  const closed = member[method]();
  await expect.poll(() => getStatuses(pool, ["a1", "a2", "a3"])).toEqual(["leased 1", "leased 1", "queued 0"]);
  second.finish();
  await closed;
  expect(await getStatuses(pool, ["a1", "a2", "a3"])).toEqual(["completed 1", running, "queued 0"]);
});

test("a batch continues across a controller restart", async () => {
  const { pool, startMember, stopController, startController } = await startRig();
  const refs = await submitAll(pool, ["a1", "a2", "a3"]);
  const { work, waitForStart } = createGatedWork();
  const member = await startMember({ ...BATCHING, work });
  (await waitForStart()).finish();
  const second = await waitForStart(2);
  await stopController();
  await startController();
  await second.lease.extend(3_600_000);
  expect(member.registrationCount).toBe(2);
  second.finish();
  (await waitForStart(3)).finish();
  await pool.result(refs[2]!);
  expect(await getStatuses(pool, ["a1", "a2", "a3"])).toEqual(Array(3).fill("completed 1"));
});

test("a batch is limited by the size of its inputs, and reports outputs that exceed one message", async () => {
  const { pool, startMember } = await startRig();
  const refs = await submitAll(pool, ["a1", "a2", "a3", "a4", "a5"], { input: "i".repeat(60_000) });
  const steps: string[] = [];
  await startMember({ ...BATCHING, participants: [createTracer(steps)], work: () => "o".repeat(400_000) });
  for (const ref of refs) expect((await pool.result(ref)).output).toHaveLength(400_000);
  expect(steps).toEqual(["enter a1", "leave a1", "enter a5", "leave a5"]);
});

test("an erasure stops a batch, even if its running execution ignores the signal", async () => {
  const { pool, startMember } = await startRig({ heartbeatMs: 200, memberTimeoutMs: 60_000 });
  await submitAll(pool, ["a1", "a2", "a3"]);
  const { work, waitForStart, runs } = createGatedWork();
  await startMember({ ...BATCHING, work });
  (await waitForStart()).finish("secret");
  const second = await waitForStart(2);
  const [other] = await submitAll(pool, ["b1"]);
  await pool.eraseTenant({ tenantId: "a" });
  expect(await pool.execution(other!)).toMatchObject({ status: "queued" });
  second.finish();
  (await waitForStart(3)).finish();
  expect(await pool.result(other!)).toMatchObject({ status: "completed", attempts: 1 });
  expect(runs.map(({ lease }) => lease.executionId)).toEqual(["a1", "a2", "b1"]);
  expect(JSON.stringify(await readAllEvents(pool, { payloads: true }))).not.toContain("secret");
});

test("each execution has its whole TTL, and one that exceeds it does not affect those that have finished", async () => {
  await using testPool = await startTestPool({ config: { leaseTtlMs: 60_000, maxLostLeases: 1 } });
  await submitAll(testPool.pool, ["a1", "a2", "a3", "a4"]);
  const { work, waitForStart } = createGatedWork();
  await testPool.member({ ...BATCHING, work });
  for (const runNumber of [1, 2]) {
    const { lease, finish } = await waitForStart(runNumber);
    await testPool.advance(40_000, { waitForWork: false });
    expect(lease.signal.aborted).toBe(false);
    finish();
  }
  const third = await waitForStart(3);
  await testPool.advance(61_000, { waitForWork: false });
  expect(third.lease.signal.reason).toMatchObject({ code: "lease_expired" });
  third.finish();
  await testPool.idle();
  const expected = ["completed 1", "completed 1", "failed 1", "queued 0"];
  expect(await getStatuses(testPool.pool, ["a1", "a2", "a3", "a4"])).toEqual(expected);
});

test("a yield and a wait for children end only their own executions", async () => {
  await using testPool = await startTestPool();
  await submitAll(testPool.pool, ["a1", "a2", "a3", "a4"]);
  const steps: string[] = [];
  await testPool.member({
    ...BATCHING,
    participants: [createTracer(steps)],
    async work(lease) {
      steps.push(lease.executionId);
      if (lease.attempt > 1) return undefined;
      if (lease.executionId === "a2") return lease.yield();
      if (lease.executionId !== "a3") return undefined;
      await lease.submit({ executionId: "child", pipeline: "sync" });
      return lease.waitForChildren();
    },
  });
  await testPool.idle();
  expect(steps.join()).toBe("enter a1,a1,a2,a3,a4,leave a1,enter a2,a2,child,leave a2,enter a3,a3,leave a3");
});

test("an enter that throws fails one execution, and the others start at their first attempt", async () => {
  await using testPool = await startTestPool();
  await submitAll(testPool.pool, ["a1", "a2", "a3"]);
  const enter = ({ executionId }: ExecutionLease) => executionId === "a1" && Promise.reject(new Error("no database"));
  await testPool.member({ ...BATCHING, participants: [{ name: "db", enter }], work() {} });
  await testPool.idle();
  expect(await getStatuses(testPool.pool, ["a1", "a2", "a3"])).toEqual(["failed 1", "completed 1", "completed 1"]);
});

test.each([{ maxBatchSize: 0 }, { maxBatchSize: 1.5 }, { maxBatchSize: 1_025 }, { maxBatchMs: 0 }])(
  "%j is rejected",
  async (options) => {
    await using testPool = await startTestPool();
    const message = expect.stringMatching(`^${Object.keys(options)[0]}: must be an integer from 1 to`);
    await expect(testPool.member({ ...options, work() {} })).rejects.toMatchObject({
      code: "invalid_request",
      message,
    });
  },
);
