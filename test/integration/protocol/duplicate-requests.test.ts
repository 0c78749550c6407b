// Duplicate detection for clients that reuse their correlation ids.
import { expect, test } from "vitest";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

test("only the same request from the same client gets the cached reply", async () => {
  const { pool, connection } = await startRig();
  const [client, other] = [await connectPlainClient(connection), await connectPlainClient(connection)];
  const expectSuccess = async (sender: typeof client, op: string) =>
    expect(await sender.requestJson({ correlationId: "c1", op })).toMatchObject({ ok: true });
  const countPauseEvents = async () =>
    (await readAllEvents(pool, { types: ["LeasingPaused", "LeasingResumed"] })).length;

  for (const op of ["pause", "unpause", "pause"]) await expectSuccess(client, op);
  await pool.resume();
  await expectSuccess(client, "pause");
  expect(await countPauseEvents()).toBe(4);
  await expectSuccess(other, "pause");
  expect(await countPauseEvents()).toBe(5);
});

test("a request that is nested too deeply to serialize is rejected each time", async () => {
  const { requestJson } = await connectPlainClient((await startRig()).connection);
  const input = `${'{"0":'.repeat(100_000)}1${"}".repeat(100_000)}`;
  const request = `{"correlationId":"c1","op":"submit","tenantId":"acme","pipeline":"p","input":${input}}`;
  expect([await requestJson(request), await requestJson(request)]).toMatchObject(
    Array(2).fill({ error: { code: "too_large" } }),
  );
});

test("two callers that use the same correlation id each keep their own cached reply", async () => {
  const { pool, connection } = await startRig({ tenantDefaults: { maxQueued: 0 } });
  const callers = [await connectPlainClient(connection), await connectPlainClient(connection)];
  const submit = { correlationId: "1", op: "submit", tenantId: "acme", pipeline: "p" };
  const submitFromEach = async () => [await callers[0]!.requestJson(submit), await callers[1]!.requestJson(submit)];
  const rejected = Array(2).fill({ error: { code: "queue_full" } });
  expect(await submitFromEach()).toMatchObject(rejected);
  await pool.configure({ tenantDefaults: null });
  expect(await submitFromEach()).toMatchObject(rejected);
});

test("a late duplicate that reaches a new leader undoes no later call", async () => {
  const { pool, connection, stopController, startController } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  const [schedule, container] = [
    { tenantId: "a", scheduleId: "s" },
    { tenantId: "a", containerId: "c" },
  ];
  const work = await pool.submit({ tenantId: "a", pipeline: "p" });
  await pool.pause({ tenantId: "b" });
  await pool.ensureSchedule({ ...schedule, scheduleId: "kept", everyMs: 1e9, submit: { pipeline: "p" } });
  const requests = [
    { op: "pause" },
    { op: "unpause", tenantId: "b" },
    { op: "configure", retries: 1 },
    { op: "cancel", tenantId: "a", executionId: work.executionId },
    { op: "ensureSchedule", ...schedule, everyMs: 1e9, submit: { pipeline: "p" } },
    { op: "removeSchedule", ...schedule, scheduleId: "kept" },
    { op: "ensureContainer", ...container },
  ].map((request, index) => ({ correlationId: `c${index}`, ...request }));
  expect(await requestJson(requests)).toMatchObject(requests.map(() => ({ ok: true })));

  await pool.resume();
  await pool.pause({ tenantId: "b" });
  await pool.configure({ retries: 2 });
  await pool.retry(work);
  await pool.removeSchedule(schedule);
  await pool.ensureSchedule({ ...schedule, scheduleId: "kept", everyMs: 1e9, submit: { pipeline: "p" } });
  await pool.removeContainer(container);
  await stopController();
  await startController();
  const { position } = await pool.info();
  await requestJson(requests);
  expect(await pool.info()).toMatchObject({ position, isPaused: false, settings: { retries: 2 } });
});
