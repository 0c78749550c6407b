// Whatever tenants store, a controller with a small heap keeps serving other tenants and can restart.
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { RetryAfter } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { runInParallel, startMeasuredPool } from "./measured-pool.ts";

const HEAP_MIB = 64;
/** 256 bytes, and two bytes for each character in the heap. */
const createLongId = (index: number) => `€${index}`.padEnd(254, ".");
const createInput = (length: number) => "€".padEnd(length, ".");
const YEAR_MS = 365 * 86_400_000;

/** Resolves with how many calls were accepted before the first `queue_full`. */
async function addUntilFull(addEntry: (index: number) => Promise<unknown>) {
  let [acceptedCount, isFull] = [0, false];
  await runInParallel(1_000_000, 256, async (index) => {
    if (isFull) return;
    try {
      await addEntry(index);
      acceptedCount += 1;
    } catch (error: any) {
      expect(error).toMatchObject({ code: "queue_full", message: expect.stringContaining("controller's memory") });
      isFull = true;
    }
  });
  expect(isFull).toBe(true);
  return acceptedCount;
}

const LOADS: Record<string, (pool: Pool, tenantId: string, index: number) => Promise<unknown>> = {
  "delayed work": (pool, tenantId) =>
    pool.submit({ tenantId, pipeline: "p", delayMs: YEAR_MS, input: createInput(2_000) }),
  "work with every id at its longest": (pool, tenantId, index) => {
    const id = createLongId(index);
    const ids = { executionId: id, pipeline: id, pipelineName: id, instance: id, dedupeKey: id, poolKey: id };
    return pool.submit({ tenantId, ...ids, input: createInput(100) });
  },
  schedules: (pool, tenantId, index) =>
    pool.ensureSchedule({
      tenantId,
      scheduleId: createLongId(index),
      everyMs: YEAR_MS,
      submit: { pipeline: "p", input: createInput(4_000) },
    }),
  "paused instances": (pool, tenantId, index) =>
    pool.pause({ tenantId, instance: createLongId(index), reason: createInput(1_000) }),
  containers: (pool, tenantId, index) =>
    pool.ensureContainer({ tenantId, containerId: createLongId(index), metadata: createInput(4_000) }),
};

test.for(Object.keys(LOADS))(
  "tenants that add %s without bound get queue_full, from a budget that all pools share",
  async (name) => {
    const { broker, pool, startMember, measureMemory, restart } = await startMeasuredPool({}, HEAP_MIB);
    const client = await connect(broker.connection);
    onTestFinished(() => client.close());
    const otherPool = client.pool("other");
    await otherPool.configure();
    const addEntry = (tenantId: string, index: number) =>
      LOADS[name]!(index % 2 === 0 ? pool : otherPool, tenantId, index);

    const counts = [];
    for (const tenantId of ["a", "b", "c", "d"]) counts.push(await addUntilFull((index) => addEntry(tenantId, index)));
    expect(counts).toEqual(counts.toSorted((a, b) => b - a));
    expect(counts.at(-1)).toBeGreaterThan(50);
    const before = [(await pool.info()).counts, (await pool.schedules({ tenantId: "d" })).length];

    await restart();
    expect([(await pool.info()).counts, (await pool.schedules({ tenantId: "d" })).length]).toEqual(before);
    expect((await measureMemory()).liveMib).toBeLessThan(0.9 * HEAP_MIB);
    await expect(addEntry("a", 2_000_000)).rejects.toMatchObject({ code: "queue_full" });
    await startMember({ work: () => "served" });
    expect((await pool.result(await pool.submit({ tenantId: "quiet", pipeline: "p" }))).output).toBe("served");
  },
);

test("the errors and progress of work that waits for a later attempt stay out of the heap", async () => {
  const { pool, startMember, restart } = await startMeasuredPool({ retries: 2, retryBackoffMs: YEAR_MS }, HEAP_MIB);
  const count = 1_500;
  await runInParallel(count, 256, (index) => pool.submit({ tenantId: "a", executionId: `e${index}`, pipeline: "p" }));
  await startMember({
    slots: 32,
    work(lease) {
      if (lease.attempt === 1) throw new RetryAfter(1_000);
      lease.progress(createInput(2_000));
      throw new Error(createInput(8_000));
    },
  });
  const getLastExecution = () => pool.execution({ tenantId: "a", executionId: `e${count - 1}` });
  await expect.poll(getLastExecution, { timeout: 80_000 }).toMatchObject({ status: "scheduled", attempts: 2 });
  await restart();
  const details = { error: { message: createInput(8_000) }, progress: createInput(2_000) };
  expect(await getLastExecution()).toMatchObject(details);
  await pool.cancel(await getLastExecution());
  expect(await getLastExecution()).toMatchObject({ status: "cancelled", ...details });
});

test("queued work that fails and waits for a retry stops starting before it fills the heap", async () => {
  const { pool, startMember, restart } = await startMeasuredPool({ retries: 1, retryBackoffMs: YEAR_MS }, HEAP_MIB);
  const createWork = (index: number) => ({
    tenantId: "a",
    executionId: createLongId(index),
    pipeline: createLongId(0),
  });
  await runInParallel(6_000, 256, (index) => pool.submit({ ...createWork(index), pipelineName: createLongId(0) }));
  await startMember({
    slots: 32,
    work({ tenantId }) {
      if (tenantId === "a") throw new Error("failed");
    },
  });
  await expect.poll(async () => (await pool.execution(createWork(5_999))).blockedBy).toBe("memory_limit");
  await restart();
  expect((await pool.result(await pool.submit({ tenantId: "quiet", pipeline: "p" }))).status).toBe("completed");

  const { queued } = (await pool.info()).counts;
  await pool.cancelMany({ tenantId: "a", status: "scheduled", limit: 200 });
  await expect.poll(async () => (await pool.info()).counts.queued).toBeLessThan(queued);
});

test("requests that expand greatly when parsed, or have far larger replies, do not fill the heap", async () => {
  const { broker, pool, startMember } = await startMeasuredPool({ tenantDefaults: { poolKeys: ["none"] } }, 128);
  const gate = Promise.withResolvers<void>();
  await startMember({
    slots: 2,
    work: ({ pipeline }) => pipeline === "large" && gate.promise.then(() => createInput(200_000)),
  });
  const large = await pool.submit({ tenantId: "t0", pipeline: "large" });
  const denseInput = Array.from({ length: 170_000 }, () => ({}));
  const [waiter, ...others] = await Promise.all(
    [0, 1, 2, 3, 4, 5, 6].map(async (index) => {
      const client = await connect({ ...broker.connection, tenantId: `t${index}` });
      onTestFinished(() => client.close());
      return client;
    }),
  );
  const { requestJson } = await connectPlainClient(broker.connection, "leasehold.inbox.tenant.t0");
  const refs = [{ tenantId: "t0", executionId: large.executionId }];
  // Polls that resume after a checkpoint read the output from the ledger, and can exceed the sender's quota together.
  const countResults = async (correlationId: string): Promise<number> => {
    const request = { correlationId, op: "results", refs, waitMs: 30_000 };
    const { result, error } = await requestJson(request, "leasehold.v1.etl.tenant.t0");
    return error?.code === "overloaded" ? countResults(correlationId) : result.finished.length;
  };
  const waits = Array.from({ length: 500 }, (_, index) => countResults(`w${index}`));
  await waiter!.pool("etl").execution(large);
  await runInParallel(24, 24, (index) =>
    others[index % 6]!.pool("etl").submit({
      tenantId: `t${1 + (index % 6)}`,
      pipeline: "p",
      poolKey: "none",
      input: denseInput,
    }),
  );
  gate.resolve();
  expect(await Promise.all(waits)).toEqual(Array(500).fill(1));
  expect((await pool.info()).counts.queued).toBe(24);
});
