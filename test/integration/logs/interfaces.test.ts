import { connect } from "leasehold";
import { startMember } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { startObservedController } from "../../support/observed-controller.ts";
import { startSupervisedRig, submitAndWait, writeModuleFile } from "../../support/supervised.ts";
import { createErrorResponse, startHttpServer } from "../http/http-server.ts";

const JOB = { tenantId: "acme", executionId: "job", pipeline: "sync" };

test("over HTTP, a tenant follows its own log and cannot read another's", async () => {
  const { http, pool, addMember, createTenantClient } = await startHttpServer();
  const [acme, zeta] = [await createTenantClient("acme", { scope: "read" }), await createTenantClient("zeta")];
  await pool.submit(JOB);
  const mayEnd = Promise.withResolvers<void>();
  const first = acme.get("logs?executionId=job&waitMs=20000");
  await addMember({
    async work({ log }) {
      log("failed\n    at load (/srv/lender.js:1:1)", { stack: "production" });
      await mayEnd.promise;
    },
  });
  const { body } = await first;
  const entry = { attempt: 1, at: expect.any(String), message: "failed", fields: { stack: "production" } };
  expect(body).toEqual({ entries: [entry], next: null, followAfter: expect.any(String) });
  const rest = `logs?executionId=job&after=${body.followAfter}`;
  expect((await acme.get(`${rest}&waitMs=1`)).body).toEqual({ ...body, entries: [] });
  const last = acme.get(`${rest}&waitMs=20000`);
  mayEnd.resolve();
  expect((await last).body).toEqual({ entries: [], next: null, followAfter: null });

  expect((await http.get("logs?tenantId=acme&executionId=job")).body.entries[0].message).toContain("/srv/lender.js");
  expect(await zeta.get("logs?executionId=job")).toMatchObject(createErrorResponse(404, "not_found"));
  expect(await zeta.get("logs?tenantId=acme&executionId=job")).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(await acme.get("logs?executionId=job&after=x")).toMatchObject(createErrorResponse(400, "invalid_request"));
});

test("in a test pool, a log is complete once the pool is idle", async () => {
  await using t = await startTestPool({ config: { retries: 1, retryBackoffMs: 60_000 } });
  await t.member({
    work({ log, attempt }) {
      log("started");
      if (attempt === 1) throw new Error("the shop is down");
    },
  });
  await t.pool.submit(JOB);
  await t.idle();
  await t.restartController();
  await t.advance(120_000);
  const [first, second, ...rest] = await Array.fromAsync(t.pool.logs(JOB));
  expect([first.attempt, second.attempt, rest]).toEqual([1, 2, []]);
  expect(Date.parse(second.at) - Date.parse(first.at)).toBeGreaterThanOrEqual(60_000);
});

test("on a broker with a small max_payload, batches and lines are made to fit", async () => {
  const token = crypto.randomUUID();
  const broker = await startTestBroker(`authorization { token: "${token}" }\nmax_payload: 8192`);
  const connection = { servers: broker.url, token };
  await startObservedController({ connection });
  const client = await connect(connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  await pool.configure();
  const member = await startMember({
    ...connection,
    pool: "etl",
    work({ log }) {
      for (let index = 0; index < 500; index += 1) log(String(index));
      log("x".repeat(8_000));
    },
  });
  onTestFinished(() => member.close());
  await pool.submit(JOB);
  expect(await Array.fromAsync(pool.logs(JOB, { follow: true }), (entry) => entry.message)).toEqual([
    ...Array.from({ length: 500 }, (_, index) => String(index)),
    expect.stringMatching(/^x{3000,}… \[truncated\]$/),
  ]);
});

test("under a supervisor, logging leaves no pending work, and lines precede an uncaught error or an exit", async () => {
  const { pool, run } = await startSupervisedRig({}, { retries: 0 });
  await run(
    writeModuleFile(`export default { work };
    async function work({ pipeline, log }) {
      log("first");
      await new Promise((resolve) => setTimeout(resolve, 20));
      log("last");
      if (pipeline === "getPid") return process.pid;
      setImmediate(() => (pipeline === "exit" ? process.exit(3) : JSON.parse("{")));
      await new Promise(() => {});
    }`),
  );
  const results = [];
  for (const pipeline of ["getPid", "getPid", "throw", "exit"])
    results.push(await submitAndWait(pool, pipeline, { tenantId: `tenant-${results.length}` }));
  expect(results.map(({ status }) => status)).toEqual(["completed", "completed", "failed", "failed"]);
  expect(results[1].output).toBe(results[0].output);
  for (const result of results)
    expect(await Array.fromAsync(pool.logs(result), (entry) => entry.message)).toEqual(["first", "last"]);
});
