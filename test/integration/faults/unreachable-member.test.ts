import { expect, test } from "vitest";
import { listLossEvents } from "../../support/cluster.ts";
import { getErrorCode, FAST_HEARTBEATS, SHORT_TIMEOUT, collectStatuses } from "../../support/containers.ts";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

const isHeartbeat = ({ op }: any) => op === "heartbeat";

/** Starts a member behind a proxy, and waits until it runs a lease. */
async function startLeaseHolder(config: object) {
  const rig = await startRig(config);
  const proxy = await startNatsProxy(rig.broker);
  const gate = createGatedWork();
  const handle = await rig.startMember({ ...proxy.connection, memberId: "m", work: gate.work });
  const statuses = collectStatuses(handle);
  const ops: string[] = [];
  proxy.interceptSent(({ op }) => {
    if (op !== "heartbeat" && op !== ops.at(-1)) ops.push(op);
  });
  await rig.pool.submit({ ...createSubmission("e"), instance: "shop" });
  const run = await gate.waitForStart();
  const reconnect = () => (proxy.disconnect(), proxy.reconnect());
  return {
    ...rig,
    proxy,
    gate,
    handle,
    run,
    ops,
    reconnect,
    listStatuses: () => statuses.map((status: any) => status.type ?? status),
  };
}

test("a member that receives no heartbeat response fences itself, aborts nothing, and continues after the next one", async () => {
  const { pool, proxy, handle, run, listStatuses } = await startLeaseHolder(SHORT_TIMEOUT);
  const acknowledgements = proxy.interceptReceived((reply) => reply.result?.epoch);
  await expect.poll(listStatuses).toEqual(["fenced"]);
  const { state, submit, signal } = run.lease;
  const calls = [state.get("cursor"), state.set("cursor", "1"), submit({ pipeline: "load" })];
  expect(await Promise.all(calls.map(getErrorCode))).toEqual(["fenced", "fenced", "fenced"]);
  expect([handle.isFenced, handle.isDeclaredDead, signal.aborted]).toEqual([true, false, false]);

  acknowledgements.stop();
  await expect.poll(() => handle.isFenced).toBe(false);
  await state.set("cursor", "2");
  run.finish();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ status: "completed", attempts: 1 });
});

test("work that fails with the SDK's fenced error is requeued without consuming a retry", async () => {
  const { pool, proxy, gate, handle, run } = await startLeaseHolder({ ...SHORT_TIMEOUT, retries: 0, maxLostLeases: 1 });
  const acknowledgements = proxy.interceptReceived((reply) => reply.result?.epoch);
  await expect.poll(() => handle.isFenced).toBe(true);
  run.fail(new Error("wrapped by the work", { cause: await run.lease.state.get("cursor").catch((error) => error) }));
  await expect.poll(async () => (await pool.execution(createSubmission("e"))).attempts).toBe(2);
  acknowledgements.stop();
  (await gate.waitForStart(2)).finish();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ status: "completed", attempts: 2 });
});

test("a member is fenced before its lease moves; after reconnecting, it loses the lease and is busy until its work ends", async () => {
  const { pool, proxy, gate, handle, run, startMember, listStatuses } = await startLeaseHolder(SHORT_TIMEOUT);
  const other = await startMember({ work: () => ({ wasFenced: handle.isFenced }) });
  const registrations = proxy.interceptSent(({ op }) => op === "resume" || op === "register");
  const heartbeats = proxy.interceptSent(isHeartbeat);
  expect((await pool.result(createSubmission("e"))).output).toEqual({ wasFenced: true });
  await other.close();
  expect(run.lease.signal.aborted).toBe(false);

  heartbeats.stop();
  await expect.poll(() => handle).toMatchObject({ isDeclaredDead: true, isRegistered: false, isFenced: true });
  registrations.stop();
  await waitForAbort(run.lease.signal);
  expect(run.lease.signal.reason.code).toBe("lease_lost");
  await expect.poll(() => handle).toMatchObject({ isDeclaredDead: false, isRegistered: true, isFenced: false });
  expect(listStatuses().indexOf("lease_lost")).toBeLessThan(listStatuses().indexOf("unfenced"));
  await pool.submit(createSubmission("next", "other"));
  expect((await pool.execution(createSubmission("next", "other"))).status).toBe("queued");

  run.finish("discarded");
  (await gate.waitForStart(2)).finish();
  await pool.result(createSubmission("next", "other"));
  expect([(await pool.result(createSubmission("e"))).output, handle.pendingReleaseCount]).toEqual([
    { wasFenced: true },
    0,
  ]);
});

test("a controller that takes over gives every member a full timeout, and a fenced member resumes its lease", async () => {
  const { pool, handle, run, stopController, startController } = await startLeaseHolder(SHORT_TIMEOUT);
  await stopController();
  await expect.poll(() => handle.isFenced).toBe(true);
  await startController();
  await expect.poll(() => handle.isFenced).toBe(false);
  await run.lease.state.set("cursor", "1");
  run.finish();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ status: "completed", attempts: 1 });
  expect(await readAllEvents(pool, { types: ["MemberResumed"] })).not.toEqual([]);
  expect(await listLossEvents(pool)).toEqual([]);
});

test("after a reconnect a member resumes its lease, and a release waits behind the resume", async () => {
  const { pool, proxy, handle, run, ops, reconnect, listStatuses } = await startLeaseHolder(FAST_HEARTBEATS);
  const resumes = proxy.interceptSent(({ op }) => op === "resume");
  reconnect();
  await expect.poll(() => resumes.kept.length).toBe(1);
  run.finish();
  // A retry of the resume shows that the release has had time to be sent.
  await expect.poll(() => resumes.kept.length).toBeGreaterThan(1);
  expect([ops, handle.pendingReleaseCount]).toEqual([["resume"], 1]);
  resumes.stop();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ status: "completed", attempts: 1 });
  expect(listStatuses()).toEqual(["disconnected", "reconnected", "resumed"]);
  expect(handle.registrationCount).toBe(2);
});

test("a release that was kept through an outage is answered before the member registers", async () => {
  const { pool, proxy, handle, run, ops } = await startLeaseHolder(FAST_HEARTBEATS);
  const releases = proxy.interceptSent(({ op }) => op === "release");
  proxy.disconnect();
  run.finish("kept");
  await expect.poll(() => handle.pendingReleaseCount).toBe(1);
  proxy.reconnect();
  await expect.poll(() => releases.kept.length).toBeGreaterThan(1);
  expect(ops).toEqual(["release"]);
  releases.stop();
  await expect.poll(() => ops).toEqual(["release", "register"]);
  expect((await pool.result(createSubmission("e"))).output).toBe("kept");
});

test("where resume is rejected, a member registers only after its lease, and retries resume on each connection", async () => {
  const { pool, connection, proxy, gate, handle, run, ops, reconnect } = await startLeaseHolder(FAST_HEARTBEATS);
  // The controller never sees a resume. This client replies like a controller without that operation.
  const { nats, publish } = await connectPlainClient(connection);
  let inbox = "";
  nats.subscribe("leasehold.v1.etl.member.m", { callback: (_, message) => void (inbox = message.reply!) });
  await expect.poll(() => inbox).not.toBe("");
  const error = { code: "unknown_operation", message: "op: there is no operation resume" };
  proxy.interceptSent(
    ({ op, correlationId }) => op === "resume" && [publish(inbox, { correlationId, ok: false, error })],
  );

  for (const registrationCount of [2, 3]) {
    reconnect();
    await expect.poll(() => handle).toMatchObject({ registrationCount, isResumptionUnsupported: true });
  }
  expect([ops, handle.isRegistered, run.lease.signal.aborted]).toEqual([["resume"], false, false]);
  run.finish("kept");
  expect(await pool.result(createSubmission("e"))).toMatchObject({ output: "kept", attempts: 1 });
  await pool.submit(createSubmission("next"));
  await gate.waitForStart(2);
  expect([ops, handle.isRegistered]).toEqual([["resume", "release", "register"], true]);
});
