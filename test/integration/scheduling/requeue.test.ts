import { expect, test } from "vitest";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { readAllEvents, startRig, waitForAbort } from "../../support/rig.ts";
import { runForLines, runInProcess, startCliRig } from "../cli/run-in-process.ts";
import { startHttpServer } from "../http/http-server.ts";

test("requeued work discards its partial result, keeps its progress and uses no retry", async () => {
  const { pool, http, addMember, createTenantClient } = await startHttpServer();
  const tenant = await createTenantClient("acme");
  await addMember({
    async work({ attempt, signal, progress }) {
      if (attempt === 4) return "complete";
      if (attempt === 1) progress({ page: 7 });
      await waitForAbort(signal);
      if (attempt === 2) signal.throwIfAborted();
      return "partial";
    },
  });
  const ref = await pool.submit({ ...createSubmission("e"), retries: 0 });
  const body = { tenantId: "acme", executionId: "e", requeue: true };
  const requeueCalls = [
    () => pool.interrupt(ref, { requeue: true }),
    async () => (await http.post("interrupt", body)).body,
    async () => (await tenant.post("interrupt", { executionId: "e", requeue: true })).body,
  ];
  for (const [index, requeue] of requeueCalls.entries()) {
    const expected = { status: "leased", attempts: index + 1, progress: { page: 7 } };
    await expect.poll(() => pool.execution(ref)).toMatchObject(expected);
    expect(await requeue()).toBe("interrupted");
  }
  expect(await pool.result(ref)).toMatchObject({ status: "completed", attempts: 4, output: "complete", error: null });
});

test("work that never reads its signal completes, and a requeue cannot undo a cancellation", async () => {
  const { pool, startMember } = await startCliRig();
  const gate = createGatedWork();
  await startMember({ work: gate.work });
  const ref = await pool.submit(createSubmission("e"));
  const run = await gate.waitForStart();
  expect(await runForLines("interrupt e --tenant acme --requeue")).toEqual(["e: interrupted"]);
  run.finish("complete");
  expect(await pool.result(ref)).toMatchObject({ status: "completed", attempts: 1, output: "complete" });

  const cancelled = await pool.submit(createSubmission("f"));
  const nextRun = await gate.waitForStart(2);
  await pool.interrupt(cancelled);
  const { code, stderr } = await runInProcess("interrupt f --tenant acme --requeue");
  expect([code, stderr]).toEqual([1, expect.stringContaining("already_interrupted")]);
  nextRun.fail(new Error("aborted"));
  expect(await pool.result(cancelled)).toMatchObject({ status: "cancelled" });
});

test.each([
  [true, { status: "completed", output: "complete" }],
  [false, { status: "cancelled" }],
])("work that yields after an interrupt does not complete that attempt (requeue: %s)", async (requeue, expected) => {
  const { pool, startMember } = await startRig();
  const started = Promise.withResolvers<void>();
  await startMember({
    async work(lease) {
      if (lease.attempt > 1) return "complete";
      started.resolve();
      await waitForAbort(lease.signal);
      return lease.yield();
    },
  });
  const ref = await pool.submit(createSubmission("e"));
  await started.promise;
  await pool.interrupt(ref, { requeue });
  expect(await pool.result(ref)).toMatchObject(expected);
});

test("a duplicate that reaches a new leader gets the same result, and does not requeue the next attempt", async () => {
  const { pool, connection, startMember, stopController, startController } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  await startMember({ work: ({ signal }) => waitForAbort(signal) });
  const ref = await pool.submit(createSubmission("e"));
  const request = { correlationId: "c1", op: "interrupt", tenantId: "acme", executionId: "e", requeue: true };
  expect(await requestJson(request)).toMatchObject({ result: "interrupted" });
  await expect.poll(() => pool.execution(ref)).toMatchObject({ status: "leased", attempts: 2 });
  await stopController();
  await startController();
  expect(await requestJson(request)).toMatchObject({ result: "interrupted" });
  expect(await readAllEvents(pool, { types: ["InterruptRequested"] })).toHaveLength(1);
});
