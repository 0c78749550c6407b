import { once } from "node:events";
import { connect } from "leasehold";
import { NonRetryable, RetryAfter } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

const submission = { tenantId: "acme", pipeline: "sync" };

test("RetryAfter consumes no retry, and NonRetryable skips all retries", async () => {
  const { pool, startMember } = await startRig({ retries: 0 });
  await startMember({
    work({ attempt, input }) {
      if (input === "fatal") throw new NonRetryable("the account is closed");
      if (attempt < 4) throw new RetryAfter(10);
      return "through";
    },
  });
  expect(await pool.result(await pool.submit(submission))).toMatchObject({
    status: "completed",
    attempts: 4,
    error: null,
  });
  expect(await pool.result(await pool.submit({ ...submission, input: "fatal", retries: 5 }))).toMatchObject({
    status: "failed",
    attempts: 1,
    error: { code: "non_retryable", message: "the account is closed" },
  });
  expect(() => new RetryAfter(Number("soon"))).toThrow(/milliseconds/);
});

test("work that yields on a drain resumes on another member from its cursor, with no penalty", async () => {
  const { pool, startMember } = await startRig({ maxLostLeases: 1 });
  const started = Promise.withResolvers<void>();
  const oldMember = await startMember({
    async work(lease) {
      started.resolve();
      await waitForAbort(lease.draining);
      await lease.state.set("page", "7");
      lease.yield();
      return "half done";
    },
  });
  const ref = await pool.submit({ ...submission, instance: "shop" });
  await started.promise;
  await oldMember.drain("deploy");
  await startMember({ work: (lease) => lease.state.get("page") });
  expect(await pool.result(ref)).toMatchObject({ status: "completed", output: "7", attempts: 2 });
});

test.each([
  ["observes", (signal: AbortSignal) => once(signal, "abort")],
  ["ignores", () => new Promise(() => {})],
])("at a drain's deadline, work that %s its signal is requeued with no penalty", async (_, wait) => {
  const { pool, startMember } = await startRig({ maxLostLeases: 1 });
  const started = Promise.withResolvers<void>();
  const oldMember = await startMember({
    closeGraceMs: 500,
    work({ signal }) {
      started.resolve();
      return wait(signal);
    },
  });
  const ref = await pool.submit(submission);
  await started.promise;
  await pool.drain(oldMember.memberId, "deploy");
  await pool.drain(oldMember.memberId, "hurry up", { deadlineMs: 50 });
  await oldMember.closed();
  await startMember({ work: () => "again" });
  expect(await pool.result(ref)).toMatchObject({ status: "completed", output: "again", attempts: 2 });
});

test("progress is shown while the work runs, is throttled, and ends with the last value", async () => {
  const { pool, startMember } = await startRig();
  const progressGate = Promise.withResolvers<void>();
  await startMember({
    async work({ progress }) {
      progress({ done: 0 });
      await progressGate.promise;
      for (let done = 1; done <= 10_000; done += 1) progress({ done });
      expect(() => progress("x".repeat(9_000))).toThrow(/progress: must be at most/);
    },
  });
  const ref = await pool.submit(submission);
  await expect.poll(async () => (await pool.execution(ref)).progress).toEqual({ done: 0 });
  progressGate.resolve();
  expect(await pool.result(ref)).toMatchObject({ status: "completed", progress: { done: 10_000 } });
  expect((await readAllEvents(pool, { types: ["ProgressReported"] })).length).toBeLessThanOrEqual(3);
});

test("an operator's state write names its actor, and is rejected while the instance is leased", async () => {
  const { pool, startMember, connection } = await startRig();
  const operator = await connect({ ...connection, actor: "on-call" });
  onTestFinished(() => operator.close());
  const setPage = () => operator.pool("etl").setState({ tenantId: "acme", instance: "shop", name: "page", value: "3" });
  await setPage();
  await startMember({
    work: async (lease) => [await lease.state.get("page"), await setPage().catch(({ code }) => code)],
  });
  expect((await pool.result(await pool.submit({ ...submission, instance: "shop" }))).output).toEqual([
    "3",
    "instance_leased",
  ]);
  expect(await readAllEvents(pool, { types: ["StateSet"] })).toMatchObject([{ actor: { name: "on-call" } }]);
});

test("cancel and retry by filter reach every match, over several batches, and nothing else", async () => {
  const { pool } = await startRig();
  await Promise.all(
    Array.from({ length: 1_200 }, (_, n) => pool.submit({ ...submission, instance: `shop-${n % 600}` })),
  );
  await pool.submit({ ...submission, pipeline: "export" });
  await pool.submit({ ...submission, tenantId: "zeta" });
  await expect(pool.cancelMany({ tenantId: undefined })).rejects.toThrow(/tenantId, allTenants/);

  expect(await pool.cancelMany({ tenantId: "acme", pipeline: "sync" })).toBe(1_200);
  expect((await pool.info()).counts).toMatchObject({ queued: 2, held: 0 });
  expect(await pool.retryMany({ allTenants: true })).toBe(0);
  expect(await pool.retryMany({ allTenants: true, status: "cancelled", limit: 700 })).toBe(700);
  expect((await pool.info()).counts).toMatchObject({ queued: 602, held: 100 });
});

test("a deduplicated submit returns the id of the execution that it joined", async () => {
  const { pool } = await startRig();
  const refs = await Promise.all([1, 2, 3, 4, 5].map(() => pool.submit({ ...submission, dedupeKey: "shop" })));
  expect(refs.map(({ duplicate }) => duplicate)).toEqual([false, true, true, true, true]);
  expect(new Set(refs.map(({ executionId }) => executionId)).size).toBe(1);
});
