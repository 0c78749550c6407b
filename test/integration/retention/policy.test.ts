// What retention removes and when, on the test pool's clock.
import type { Pool, PoolConfig } from "leasehold";
import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";

const MINUTE_MS = 60_000;

async function startPool(config: PoolConfig = {}) {
  const testPool = await startTestPool({ config });
  onTestFinished(() => testPool.close());
  await testPool.member({
    async work({ input, instance, state }) {
      if (instance !== null) await state.set("value", String(input));
      return `output of ${String(input)}`;
    },
  });
  return testPool;
}

async function runExecution(pool: Pool, executionId: string, instance?: string) {
  const ref = await pool.submit({ tenantId: "acme", pipeline: "sync", executionId, input: executionId, instance });
  await pool.result(ref);
  return ref;
}

test("compact deletes exactly the commits that are older than retentionMs, and nothing that is current", async () => {
  const testPool = await startPool({ retries: 2, tenants: { paused: { weight: 3 } } });
  const { pool } = testPool;
  await pool.pause({ tenantId: "paused" });
  const waiting = await pool.submit({ tenantId: "paused", pipeline: "sync", input: "waiting" });
  const submit = { pipeline: "sync", input: "tick" };
  await pool.ensureSchedule({ tenantId: "acme", scheduleId: "daily", everyMs: 24 * 60 * MINUTE_MS, submit });
  await pool.ensureContainer({ tenantId: "acme", containerId: "feed", metadata: { url: "old" } });
  const old = await runExecution(pool, "old", "instance");
  const oldPosition = (await pool.info()).position;
  await testPool.advance(2 * MINUTE_MS);
  const young = await runExecution(pool, "young");
  const readCurrent = () =>
    Promise.all([
      pool.execution(waiting),
      pool.execution(young),
      pool.state({ tenantId: "acme", instance: "instance" }),
      pool.schedules(),
      pool.containers(),
      pool.tenants(),
      pool.usage(),
    ]);
  const expected = await readCurrent();

  await pool.configure({ retentionMs: MINUTE_MS });
  expect(await pool.compact()).toMatchObject({ isDone: true, trimmedThrough: oldPosition, manualStep: null });
  expect((await testPool.events())[0]).toMatchObject({ position: oldPosition + 1, data: { executionId: "young" } });
  expect(await pool.info()).toMatchObject({ trimmedThrough: oldPosition, settings: { retries: 2 } });
  await expect(pool.execution(old)).rejects.toMatchObject({ code: "not_found" });
  expect(await readCurrent()).toEqual(expected);
  await testPool.restartController();
  await expect.poll(readCurrent).toEqual(expected);

  // An executionId is an idempotency key until the trim passes its outcome.
  const resubmit = (id: string) => pool.submit({ tenantId: "acme", pipeline: "sync", executionId: id, input: id });
  expect([(await resubmit("old")).duplicate, (await resubmit("young")).duplicate]).toEqual([false, true]);
  await pool.resume({ tenantId: "paused" });
  expect(await pool.result(waiting)).toMatchObject({ output: "output of waiting" });
});

test("content expires once its work has been finished for contentRetentionMs, and the events stay", async () => {
  const testPool = await startPool({ contentRetentionMs: MINUTE_MS });
  const { pool } = testPool;
  await pool.pause({ tenantId: "paused" });
  const waiting = await pool.submit({ tenantId: "paused", pipeline: "sync", input: "waiting" });
  await runExecution(pool, "overwritten", "instance");
  const old = await runExecution(pool, "current", "instance");
  const listContent = async () =>
    (await testPool.events()).flatMap(({ payload, isErased }) => (isErased ? [] : Object.values(payload ?? {})));
  expect(await listContent()).toHaveLength(7);
  await testPool.advance(2 * MINUTE_MS);
  await runExecution(pool, "young");

  await pool.compact();
  expect(await listContent()).toEqual(["waiting", "current", "young", "output of young"]);
  expect(await pool.execution(old)).toMatchObject({ status: "completed", input: null, output: null, isErased: true });
  await pool.resume({ tenantId: "paused" });
  await pool.result(waiting);
  await pool.compact();
  expect(await listContent()).toContain("waiting");

  await testPool.advance(2 * MINUTE_MS);
  expect(await pool.compact()).toMatchObject({ trimmedThrough: 0 });
  expect(await listContent()).toEqual(["current"]);
  expect((await testPool.events())[0]).toMatchObject({ position: 1 });
});

test("with the shorter period for content, waiting work keeps its input through trims and a rebuild", async () => {
  const testPool = await startPool({ retentionMs: 3 * MINUTE_MS, contentRetentionMs: MINUTE_MS });
  const { pool } = testPool;
  await pool.pause({ tenantId: "paused" });
  const waiting = await pool.submit({ tenantId: "paused", pipeline: "sync", input: "waiting" });
  for (let index = 0; index < 8; index += 1) {
    await runExecution(pool, `execution-${index}`);
    await testPool.advance(0.75 * MINUTE_MS);
    await pool.compact();
  }
  const { trimmedThrough, contentExpiredThrough } = await pool.info();
  expect(trimmedThrough).toBeGreaterThan(0);
  expect(contentExpiredThrough).toBeGreaterThan(trimmedThrough);
  await testPool.restartController();
  await pool.resume({ tenantId: "paused" });
  expect(await pool.result(waiting)).toMatchObject({ output: "output of waiting" });
  expect(await pool.execution(waiting)).toMatchObject({ input: "waiting" });
});

test("background retention waits for the period, and then leaves an idle pool alone", async () => {
  const testPool = await startPool({ retentionMs: 2 * MINUTE_MS, contentRetentionMs: MINUTE_MS });
  const { pool } = testPool;
  await runExecution(pool, "only");
  const { position } = await pool.info();
  await testPool.advance(0.9 * MINUTE_MS);
  expect(await pool.info()).toMatchObject({ position, trimmedThrough: 0, contentExpiredThrough: 0 });
  await testPool.advance(0.7 * MINUTE_MS);
  await expect.poll(() => pool.info()).toMatchObject({ trimmedThrough: 0, contentExpiredThrough: position });
  await testPool.advance(MINUTE_MS);
  await expect.poll(async () => (await testPool.events()).at(-1)?.type).toBe("RemovalCompleted");
  const idle = await pool.info();
  expect(idle.trimmedThrough).toBe(position);
  await testPool.advance(10 * MINUTE_MS);
  expect(await pool.info()).toEqual(idle);
});

test("without a period nothing is removed, and a period must be positive", async () => {
  const testPool = await startPool();
  const { pool } = testPool;
  await runExecution(pool, "only");
  const info = await pool.info();
  expect(info.settings).toMatchObject({ retentionMs: null, contentRetentionMs: null });
  await testPool.advance(MINUTE_MS);
  expect(await pool.compact()).toMatchObject({ isDone: true, trimmedThrough: 0, contentExpiredThrough: 0 });
  expect(await pool.info()).toEqual(info);
  for (const config of [{ retentionMs: 0 }, { contentRetentionMs: -1 }, { retentionMs: 1.5 }])
    await expect(pool.configure(config)).rejects.toMatchObject({ code: "invalid_request" });
});

test("a subscriber behind the trim gets cursor_expired, and can resume at the first retained event", async () => {
  const testPool = await startPool();
  const { pool } = testPool;
  await runExecution(pool, "old");
  const oldEvents = await testPool.events();
  const [first, last] = [oldEvents[0]!, oldEvents.at(-1)!];
  await testPool.advance(2 * MINUTE_MS);
  await runExecution(pool, "young");
  await pool.configure({ retentionMs: MINUTE_MS });
  await pool.compact();

  const retained = await testPool.events();
  expect(retained.map(({ position }) => position)).toEqual(retained.map((_, index) => last.position + 1 + index));
  const expectedError = { code: "cursor_expired", resumeCursor: last.cursor };
  for (const options of [{ after: first.cursor }, { after: oldEvents.at(-2)!.cursor }, { since: last.at }])
    await expect(testPool.events(options)).rejects.toMatchObject(expectedError);
  expect(await testPool.events({ after: last.cursor })).toEqual(retained);
  expect(await testPool.events({ since: new Date(Date.parse(last.at) + 1) })).toEqual(retained);
  const forgedCursor = last.cursor.replace(/[0-9a-f]{64}$/, "0".repeat(64));
  await expect(testPool.events({ after: forgedCursor })).rejects.toMatchObject({ code: "ledger_replaced" });
});

test("a projection whose checkpoint is behind the trim throws, unless afterExpiry says otherwise", async () => {
  const testPool = await startPool();
  const { pool } = testPool;
  let saved: any;
  const project = async (afterExpiry?: "rebuild" | "resume", isSaving = false) => {
    const updates = pool.project({
      types: ["ExecutionQueued"],
      initial: (): string[] => [],
      evolve: (ids, { data }) => [...ids, data.executionId],
      checkpoint: { load: () => saved, save: (snapshot) => isSaving && (saved = structuredClone(snapshot)) },
      afterExpiry,
    });
    return (await Array.fromAsync(updates)).at(-1)!.state;
  };
  await runExecution(pool, "folded");
  await project(undefined, true);
  await runExecution(pool, "missed");
  await testPool.advance(2 * MINUTE_MS);
  await runExecution(pool, "young");
  await pool.configure({ retentionMs: MINUTE_MS });
  await pool.compact();

  await expect(project()).rejects.toMatchObject({ code: "cursor_expired", resumeCursor: expect.any(String) });
  expect(await project("rebuild")).toEqual(["young"]);
  expect(await project("resume")).toEqual(["folded", "young"]);
});
