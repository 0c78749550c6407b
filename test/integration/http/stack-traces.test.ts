import { connect } from "leasehold";
import { startWorker } from "leasehold/member";
import { expect, onTestFinished, test } from "vitest";
import { toFailure } from "../../../src/sdk/member/failure.ts";
import { removeStackTraces } from "../../../src/domain/queries/stack-traces.ts";
import { readAllEvents } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { startHttpServer } from "./http-server.ts";

test("every error field loses its stack, and content that looks like an error is unchanged", () => {
  const error = { code: "c", message: '"stack":' };
  const withStack = { ...error, stack: "at file.js" };
  const content = { input: withStack, output: { error: withStack }, progress: [withStack], metadata: withStack };
  const reply = { result: { entries: [{ error: withStack, lateError: withStack, ...content }] } };
  expect(JSON.parse(removeStackTraces(JSON.stringify(reply)))).toEqual({
    result: { entries: [{ error, lateError: error, ...content }] },
  });
});

test("stack frames are removed from a message that quotes another error", () => {
  const { message } = toFailure({ error: new Error("sync failed") });
  expect(message).toContain("stack-traces.test.ts");
  const { error } = JSON.parse(removeStackTraces(JSON.stringify({ error: { message } })));
  expect(error.message).toMatch(/Error: sync failed(\n})?$/);
});

test("operators read stack traces, and tenant-scoped callers do not, over NATS or HTTP", async () => {
  const { http, pool, broker, addMember, createTenantClient } = await startHttpServer();
  const throwError = () => {
    throw new Error("sync failed");
  };
  const tenantClient = await connect({ ...broker.connection, tenantId: "a" });
  onTestFinished(() => tenantClient.close());
  const tenantPool = tenantClient.pool("etl");
  const ref = { tenantId: "a", executionId: "e" };
  await pool.submit({ ...ref, pipeline: "p", retries: 0 });
  const pendingResult = tenantPool.result(ref);
  await addMember({ memberId: "m", work: throwError });
  const worker = await startWorker({ ...broker.connection, pool: "etl", run: throwError });
  onTestFinished(() => worker.close());
  await pool.ensureContainer({ tenantId: "a", containerId: "c" });
  await expect.poll(async () => (await pool.containers())[0]!.failures).toBeGreaterThan(0);
  expect((await pendingResult).error).toEqual({ code: "work_failed", message: "sync failed" });

  const [{ data: lease }] = (await readAllEvents(pool, { types: ["LeaseGranted"] })) as any;
  const [{ data: process }] = (await readAllEvents(pool, { types: ["MemberRegistered"] })) as any;
  const { requestJson } = await connectPlainClient(broker.connection, "leasehold.inbox.member.etl.m");
  const error = { code: "late", message: "sync failed", stack: "at stack-traces.test.ts" };
  const report = { ...ref, incarnation: process.incarnation, token: lease.token, attempt: 1, error };
  await requestJson({ op: "reportLateError", correlationId: "c", ...report }, "leasehold.v1.etl.member.m");
  expect((await pool.execution(ref)).lateError).toEqual(error);
  expect((await tenantPool.execution(ref)).lateError).toEqual({ code: "late", message: "sync failed" });

  const readAll = async (client: typeof pool, api: Awaited<ReturnType<typeof createTenantClient>>) => {
    const until = new Date().toISOString();
    const results = await Promise.all([
      client.execution(ref),
      client.executions(),
      client.result(ref),
      client.containers(),
      client.ensureContainer({ tenantId: "a", containerId: "c" }),
      readAllEvents(client, { payloads: true, types: ["LeaseReleased"] }),
      readAllEvents(client, { payloads: true, types: ["ContainerFailed"] }),
      api.post("execution", [ref]),
      api.post("results", { refs: [ref] }),
      ...["executions", "containers", "events?payloads=true"].map(api.get),
      api
        .send(`events?payloads=true&until=${until}`, {}, { accept: "text/event-stream" })
        .then((response) => response.text()),
    ]);
    return results.map((result) => JSON.stringify(result));
  };
  for (const json of await readAll(pool, http)) expect(json).toContain("stack-traces.test.ts");
  for (const json of await readAll(tenantPool, await createTenantClient("a"))) {
    expect(json).toContain("sync failed");
    expect(json).not.toContain("stack");
  }
});
