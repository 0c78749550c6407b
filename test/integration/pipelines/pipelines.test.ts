import { definePipelines } from "leasehold";
import { currentLease } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";
import { z } from "zod";
import { startRig } from "../../support/rig.ts";
import { shop } from "./shop.ts";

const tenantId = "acme";
const handlers = {
  sync: ({ input }) => ({ rows: input.pages, through: input.since.toISOString() }),
  load() {},
  ping: ({ input }) => (input.loud ? "PONG" : "pong"),
  anything: ({ input }) => input,
};

async function startShopPool() {
  const testPool = await startTestPool({ config: { retries: 1, retryBackoffMs: 0 } });
  onTestFinished(() => testPool.close());
  return { testPool, pool: testPool.pool.withPipelines(shop) as any };
}

test("over a broker, input is parsed for the work and output for the client, and the member shows its schemas", async () => {
  const rig = await startRig();
  await rig.startMember(shop.implement(handlers));
  const pool = rig.pool.withPipelines(shop);
  const runExecution = async (work) => (await pool.result(await pool.submit({ tenantId, ...work }))).output;
  expect(await runExecution({ pipeline: "sync", input: { since: "2027-01-01" } })).toEqual({
    rows: 1,
    through: new Date("2027-01-01"),
  });
  expect(await runExecution({ pipeline: "ping" })).toBe("pong");
  expect(await runExecution({ pipeline: "load", input: { ids: [] } })).toBe(undefined);
  expect(await runExecution({ pipeline: "anything", input: [1] })).toEqual([1]);

  const [{ pipelines }] = await pool.members();
  expect(pipelines.map(({ name }) => name)).toEqual(["sync", "load", "ping", "anything"]);
  expect(pipelines[0]).toMatchObject({
    inputSchema: { required: ["since"], properties: { since: { format: "date" }, pages: { default: 1 } } },
    outputSchema: { required: ["rows", "through"] },
  });
});

test("invalid input is rejected on submit with the name of its field, and nothing is written", async () => {
  const { testPool, pool } = await startShopPool();
  const rejections = [
    [{ pipeline: "load", input: { ids: ["a", 2] } }, /^input\.ids\[1\]: .*expected string/],
    [{ pipeline: "load" }, /^input: .*expected object/],
    [{ pipeline: "sync", input: { since: "2027-01-01", pages: 1n } }, /^input\.pages: is a BigInt/],
    [{ pipeline: "constructor" }, /^pipeline: "constructor" is not declared/],
    [{}, /^pipeline: must be/],
  ] as const;
  for (const [work, message] of rejections) {
    const rejection = { code: "invalid_request", message: expect.stringMatching(message) };
    await expect(pool.withPoolKey("k").submit({ tenantId, ...work })).rejects.toMatchObject(rejection);
    const schedule = { tenantId, scheduleId: "s", everyMs: 1_000, submit: work };
    await expect(pool.ensureSchedule(schedule)).rejects.toMatchObject(rejection);
    expect(() => shop.handIn(work as any)).toThrow(message);
  }
  expect(await testPool.events({ types: ["ExecutionQueued", "ScheduleEnsured"] })).toEqual([]);
});

test("input is checked as the member will see it, and what the schema drops stays out of the ledger", async () => {
  const { testPool } = await startShopPool();
  const pipelines = definePipelines({
    date: { input: z.date() },
    coerced: { input: z.coerce.date() },
    rows: { input: z.array(z.object({ id: z.int(), half: z.number().transform((n) => n / 2) })) },
    renamed: { input: z.object({ old: z.string() }).transform(({ old }) => ({ fresh: old })) },
    slow: { input: z.string().refine(async () => true) },
  });
  const pool = testPool.pool.withPipelines(pipelines) as any;
  const getStoredInput = async (pipeline, input) =>
    (await pool.execution(await pool.submit({ tenantId, pipeline, input }))).input;
  await expect(getStoredInput("date", new Date(0))).rejects.toThrow(/expected date, received string/);
  await expect(getStoredInput("slow", "x")).rejects.toThrow(/asynchronous/);
  expect(await getStoredInput("coerced", new Date(0))).toBe("1970-01-01T00:00:00.000Z");
  expect(await getStoredInput("rows", [{ id: 1, half: 8, password: "secret" }])).toEqual([{ id: 1, half: 8 }]);
  expect(await getStoredInput("renamed", { old: "x" })).toEqual({ old: "x" });
});

test("a member validates input and output, whoever submitted the execution", async () => {
  const { testPool, pool } = await startShopPool();
  await testPool.member(
    shop.implement({
      ...handlers,
      ping: () => 5 as any,
      sync: (lease) => ({ ...handlers.sync(lease), rows: lease.input.pages > 1 ? NaN : 1, password: "secret" }),
      async anything(lease) {
        const invalid = { pipeline: "load", input: {} } as any;
        const calls = [lease.submit(invalid), lease.commit({ submit: [{ pipeline: "ping" }, invalid] })];
        const messages = await Promise.all(calls.map((call) => call.catch((error) => error.message)));
        await lease.submit({ pipeline: "load", executionId: "child", input: { ids: [] } });
        return [currentLease() === lease, ...messages.map((message) => message.split(":")[0])];
      },
    }),
  );
  const runExecution = async (work) => testPool.pool.result(await testPool.pool.submit({ tenantId, ...work }));
  const createFailure = (attempts, code, message) => ({ status: "failed", attempts, error: { code, message } });
  const matchPrefix = (prefix) => expect.stringMatching(`^${prefix}`);
  expect(await runExecution({ pipeline: "load", input: { ids: 1 } })).toMatchObject(
    createFailure(1, "invalid_input", matchPrefix("input.ids: ")),
  );
  expect(await runExecution({ pipeline: "ping" })).toMatchObject(
    createFailure(1, "invalid_output", matchPrefix("output: ")),
  );
  expect(await runExecution({ pipeline: "sync", input: { since: "2027-01-01", pages: 2 } })).toMatchObject(
    createFailure(1, "invalid_request", matchPrefix("output.rows: is NaN")),
  );
  expect((await runExecution({ pipeline: "sync", input: { since: "2027-01-01" } })).output).not.toHaveProperty(
    "password",
  );
  expect((await runExecution({ pipeline: "anything" })).output).toEqual([true, "input.ids", "input.ids"]);
  expect(await pool.result({ tenantId, executionId: "child" })).toMatchObject({ status: "completed" });

  const undeclared = await testPool.pool.submit({ tenantId, pipeline: "toString" });
  expect(await testPool.pool.execution(undeclared)).toMatchObject({ status: "queued", blockedBy: "no_member" });
  await testPool.member({ work: shop.implement(handlers).work });
  expect(await testPool.pool.result(undeclared)).toMatchObject(
    createFailure(2, "unknown_pipeline", matchPrefix("pipeline: ")),
  );
});

test("a result that does not match its schema throws, and a failure resolves", async () => {
  const { testPool, pool } = await startShopPool();
  const ping = await pool.submit({ tenantId, pipeline: "ping", dedupeKey: "k" });
  const joined = await pool.submit({ tenantId, pipeline: "anything", dedupeKey: "k" });
  const failed = await pool.submit({ tenantId, pipeline: "load", input: { ids: [] } });
  await testPool.member({ work: ({ pipeline }) => (pipeline === "ping" ? 5 : Promise.reject(new Error("no"))) });
  await expect(pool.result(ping)).rejects.toMatchObject({
    code: "invalid_output",
    message: expect.stringMatching(/output: .*string/),
  });
  await expect(pool.result(joined)).rejects.toThrow(/has the pipeline "ping", expected "anything"/);
  expect(await pool.result(failed)).toMatchObject({ status: "failed", output: null });
});

test("an invalid declaration is rejected immediately", () => {
  const deferDefinition = (declarations) => () => definePipelines(declarations);
  expect(deferDefinition({ a: z.string() })).toThrow('pipeline "a": must be { input, output }');
  expect(deferDefinition({ a: { inputs: z.string() } })).toThrow('"inputs" is not input or output');
  expect(deferDefinition({ a: { input: { type: "string" } } })).toThrow("input must be a zod schema");
  expect(() => shop.implement({ ...handlers, ping: undefined } as any)).toThrow('pipeline "ping": has no handler');
  expect(() => shop.implement({ ...handlers, pong() {} } as any)).toThrow('"pong" is not declared');
});
