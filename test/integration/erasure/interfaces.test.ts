import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";
import { searchFiles } from "../../support/markers.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { runForJson, runInProcess, startCliRig } from "../cli/run-in-process.ts";
import { createErrorResponse, startHttpServer } from "../http/http-server.ts";

const acme = { tenantId: "acme" };
const work = { ...acme, pipeline: "p", input: "acme#input" };

test("the command changes nothing without --yes, and reports what it has removed", async () => {
  const { pool } = await startCliRig();
  await pool.submit(work);
  const { position } = await pool.info();
  expect(await runInProcess("tenant erase acme")).toMatchObject({
    code: 2,
    stdout: "",
    stderr: expect.stringMatching(/unfinished executions \(1\).*add --yes/s),
  });
  expect(await pool.info()).toMatchObject({ position });

  expect(await runInProcess("tenant erase acme --yes")).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/^tenant "acme": erased\ncancelled executions +1\n/),
    stderr: expect.stringMatching(/^stopping its work.*other controllers/s),
  });
  expect(await runForJson("tenant erasure acme")).toMatchObject({ status: "erased", removed: { executions: 1 } });
  expect(await runInProcess("tenant erase acne --yes")).toMatchObject({
    code: 0,
    stderr: expect.stringContaining('no execution of tenant "acne"'),
  });
});

test("over HTTP only an operator can erase, and the response waits for the erasure", async () => {
  const { http, pool, dataDir, createTenantClient } = await startHttpServer();
  await pool.submit(work);
  const tenant = await createTenantClient("acme");
  expect(await tenant.post("eraseTenant", acme)).toMatchObject(createErrorResponse(403, "forbidden"));
  expect(await http.post("eraseTenant", {})).toMatchObject(createErrorResponse(400, "invalid_request"));
  expect(await http.get("erasure?tenantId=acme")).toMatchObject(createErrorResponse(404, "not_found"));

  expect(await http.post("eraseTenant", acme)).toMatchObject({ status: 200, body: { status: "erased" } });
  expect(searchFiles(dataDir, /acme#[a-z]{5}/)).toEqual({});
  expect(await tenant.post("submit", { pipeline: "p" })).toMatchObject({ status: 200 });
});

test("a late duplicate of the request that reaches a new leader does not erase the new content", async () => {
  const { pool, connection, stopController, startController } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  // The second joins the erasure that the first has started.
  const sendRequests = () =>
    Promise.all(["c1", "c2"].map((correlationId) => requestJson({ correlationId, op: "eraseTenant", ...acme })));
  await sendRequests();
  await expect.poll(() => pool.erasure(acme)).toMatchObject({ status: "erased" });
  const ref = await pool.submit(work);
  await stopController();
  await startController();
  expect(await sendRequests()).toMatchObject(Array(2).fill({ result: { status: "erased" } }));
  expect(await pool.execution(ref)).toMatchObject({ status: "queued", input: work.input });
});

test("work that ignores its signal does not block the erasure, and nothing that it reports later is stored", async () => {
  const { pool, dataDir, startMember } = await startRig({ heartbeatMs: 100 });
  const [started, erased] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
  let writeError: unknown;
  await startMember({
    async work({ tenantId, progress, state }) {
      if (tenantId !== "acme") return "served";
      started.resolve();
      await erased.promise;
      progress("acme#progress");
      writeError = await state.set("name", "acme#state").catch((error) => error);
      return "acme#output";
    },
  });
  const result = pool.result(await pool.submit({ ...work, instance: "shop" }));
  await started.promise;
  const other = await pool.submit({ tenantId: "zeta", pipeline: "p" });
  await pool.eraseTenant(acme);
  expect(await result).toMatchObject({ status: "cancelled" });
  expect(await pool.execution(other)).toMatchObject({ status: "queued", attempts: 0 });

  erased.resolve();
  expect(await pool.result(other)).toMatchObject({ output: "served", attempts: 1 });
  expect(writeError).toBeInstanceOf(Error);
  expect(await readAllEvents(pool, { types: ["ProgressReported", "StateWritten"] })).toEqual([]);
  expect(searchFiles(dataDir, /acme#[a-z]{5}/)).toEqual({});
});

test("revoked work that never returns drains its process at its TTL", async () => {
  const testPool = await startTestPool({ config: { heartbeatMs: 100 } });
  onTestFinished(() => testPool.close());
  const { pool } = testPool;
  const started = Promise.withResolvers<void>();
  const member = await testPool.member({ work: () => new Promise(() => started.resolve()) });
  await pool.submit({ ...work, leaseTtlMs: 600_000 });
  await started.promise;
  expect(await pool.eraseTenant(acme)).toMatchObject({ status: "erased" });
  expect(member.isDraining).toBe(false);
  await testPool.advance(600_000);
  expect(member.isDraining).toBe(true);
});
