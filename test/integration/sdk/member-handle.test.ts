import { startMember } from "leasehold/member";
import { expect, test } from "vitest";
import { getErrorCode, FAST_HEARTBEATS, collectStatuses } from "../../support/containers.ts";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

test("a member creates its pool, is registered when it resolves, and shows its pipelines", async () => {
  const { client, connection } = await startRig();
  const pipelines = [{ name: "sync", inputSchema: { type: "object" } }];
  const countSignalListeners = () => ["SIGTERM", "SIGINT"].map((name) => process.listenerCount(name));
  const before = countSignalListeners();
  const member = await startMember({ ...connection, pool: "fresh", pipelines, work() {} });
  expect(member).toMatchObject({
    isRegistered: true,
    registrationCount: 1,
    isFenced: false,
    isDeclaredDead: false,
    isDraining: false,
    drainReason: null,
    isDrainedAndIdle: false,
    pendingReleaseCount: 0,
    recentlyLeasedTenantIds: [],
    isResumptionUnsupported: false,
  });
  expect(await client.pool("fresh").members()).toMatchObject([
    { memberId: member.memberId, role: "member", status: "idle", pipelines },
  ]);
  expect(countSignalListeners()).toEqual(before);
  await member.close();
  expect([member.isRegistered, await client.pool("fresh").members()]).toEqual([false, []]);
});

test("recentlyLeasedTenantIds has the running and the last tenant, without duplicates", async () => {
  const { pool, startMember } = await startRig();
  const handle = await startMember({ work: (): string[] => handle.recentlyLeasedTenantIds.sort() });
  const observed = [];
  for (const tenantId of ["a", "a", "b", "c"]) {
    observed.push((await pool.result(await pool.submit({ tenantId, pipeline: "sync" }))).output);
  }
  expect([...observed, handle.recentlyLeasedTenantIds]).toEqual([["a"], ["a"], ["a", "b"], ["b", "c"], ["c"]]);
});

test("a drained member finishes its lease, takes no other, and is idle only once its release is answered", async () => {
  const { pool, broker, startMember } = await startRig();
  const proxy = await startNatsProxy(broker);
  const gate = createGatedWork();
  const handle = await startMember({ ...proxy.connection, memberId: "m", work: gate.work });
  await Promise.all([pool.submit(createSubmission("first")), pool.submit(createSubmission("second"))]);
  const run = await gate.waitForStart();
  await pool.drain("m", "new release");
  await expect.poll(() => handle.drainReason).toBe("new release");
  expect(await pool.members()).toMatchObject([{ status: "draining", executionId: "first" }]);
  expect(run.lease.signal.aborted).toBe(false);

  const replies = proxy.interceptReceived((reply) => reply.result?.next !== undefined);
  run.finish("done");
  expect((await pool.result(createSubmission("first"))).output).toBe("done");
  expect(handle).toMatchObject({ isDraining: true, isDrainedAndIdle: false, pendingReleaseCount: 1 });
  replies.stop();
  expect(await handle.closed()).toBeUndefined();
  expect(handle).toMatchObject({ isDrainedAndIdle: true, pendingReleaseCount: 0 });
  expect(await pool.execution(createSubmission("second"))).toMatchObject({ status: "queued", attempts: 0 });
});

test("a missing participant is rejected at the start, before any lease can enter it", async () => {
  const { startMember, startWorker } = await startRig();
  const expected = { code: "invalid_request", message: "participants: must be an array of { name, enter, leave }" };
  for (const participants of [[undefined], [{ name: "db" }, null], {}] as any[]) {
    await expect(startMember({ participants, work: () => {} })).rejects.toMatchObject(expected);
    await expect(startWorker({ participants, run: () => {} })).rejects.toMatchObject(expected);
  }
});

test("slots run that many leases at once, and one failed leave drains them all", async () => {
  const { pool, startMember } = await startRig();
  const gate = createGatedWork();
  const leave = ({ tenantId }: { tenantId: string }) => tenantId === "a" && Promise.reject(new Error("stuck"));
  const handle = await startMember({ memberId: "m", slots: 3, participants: [{ name: "db", leave }], work: gate.work });
  for (const tenantId of ["a", "b", "c", "d"]) await pool.submit(createSubmission("e", tenantId));
  await gate.waitForStart(3);
  expect(gate.runs.map(({ lease }) => lease.memberId).sort()).toEqual(["m#1", "m#2", "m#3"]);
  gate.runs[0]!.finish();
  await pool.result(createSubmission("e", "a"));
  expect((await pool.members()).map(({ status }) => status)).toEqual(["draining", "draining", "draining"]);
  for (const run of gate.runs) run.finish();
  await handle.closed();
  const { entries } = await pool.executions();
  expect(entries.map(({ status }) => status)).toEqual(["completed", "completed", "completed", "queued"]);
});

test("close() aborts the work, lets the participants leave, and requeues the work with no penalty", async () => {
  const { pool, startMember } = await startRig({ maxLostLeases: 1 });
  const started = Promise.withResolvers<void>();
  const observed: string[] = [];
  const handle = await startMember({
    participants: [{ name: "db", leave: () => observed.push("left") }],
    async work({ signal }) {
      started.resolve();
      await waitForAbort(signal);
      observed.push(signal.reason.code);
      return "half of it";
    },
  });
  await pool.submit(createSubmission("e"));
  await started.promise;
  await Promise.all([handle.close(), handle.close()]);
  expect(observed).toEqual(["closed", "left"]);
  expect(await pool.execution(createSubmission("e"))).toMatchObject({ status: "queued", attempts: 1, output: null });
  expect(await pool.members()).toEqual([]);
});

test("close() does not wait indefinitely for work that ignores its signal", async () => {
  const { pool, startMember } = await startRig({ maxLostLeases: 1 });
  const gate = createGatedWork();
  const handle = await startMember({ closeGraceMs: 300, work: gate.work });
  await pool.submit({ ...createSubmission("e"), instance: "shop" });
  const { lease } = await gate.waitForStart();
  await handle.close();
  expect(await getErrorCode(lease.state.set("cursor", "late"))).toBe("lease_lost");
  await expect.poll(async () => (await pool.execution(createSubmission("e"))).status).toBe("queued");
});

test.for([
  { outcome: "returned", work: () => "all of it", expected: { status: "completed", output: "all of it" } },
  { outcome: "thrown", work: () => Promise.reject(new Error("no")), expected: { status: "failed" } },
])("work that had $outcome before close() keeps its outcome", async ({ work, expected }) => {
  const { pool, startMember } = await startRig();
  const leaving = Promise.withResolvers<void>();
  const leave = ({ signal }: { signal: AbortSignal }) => (leaving.resolve(), waitForAbort(signal));
  const handle = await startMember({ participants: [{ name: "db", leave }], work });
  await pool.submit(createSubmission("e"));
  await leaving.promise;
  await handle.close();
  expect(await pool.execution(createSubmission("e"))).toMatchObject(expected);
});

test("an interrupt aborts the signal, the member is reused only after the release, and retry runs the work again", async () => {
  const { pool, startMember } = await startRig({ retries: 3 });
  const gate = createGatedWork();
  await startMember({ work: gate.work });
  await Promise.all([pool.submit(createSubmission("first")), pool.submit(createSubmission("second"))]);
  const run = await gate.waitForStart();
  expect([await pool.cancel(createSubmission("first")), await pool.interrupt(createSubmission("first"))]).toEqual([
    "already_leased",
    "interrupted",
  ]);
  await waitForAbort(run.lease.signal);
  expect(run.lease.signal.reason.code).toBe("interrupted");
  expect((await pool.execution(createSubmission("second"))).status).toBe("queued");
  run.fail(run.lease.signal.reason);
  expect((await pool.result(createSubmission("first"))).status).toBe("cancelled");

  (await gate.waitForStart(2)).finish();
  expect(await pool.retry(createSubmission("first"))).toBe("retried");
  (await gate.waitForStart(3)).finish("this time");
  expect(await pool.result(createSubmission("first"))).toMatchObject({
    status: "completed",
    run: 2,
    output: "this time",
  });
});

test("past its TTL a lease is aborted in spite of heartbeats, its outcome is discarded, and its member is drained", async () => {
  const { pool, startMember } = await startRig(FAST_HEARTBEATS);
  const gate = createGatedWork();
  const handle = await startMember({ work: gate.work });
  await pool.submit({ ...createSubmission("e"), leaseTtlMs: 400 });
  const run = await gate.waitForStart();
  await waitForAbort(run.lease.signal);
  run.finish("too late");
  await handle.closed();
  expect(handle.drainReason).toContain("TTL");
  expect(await pool.execution(createSubmission("e"))).toMatchObject({ status: "queued", output: null });
  expect(await readAllEvents(pool, { types: ["LeaseExpired", "LeaseReleased"] })).toMatchObject([
    { type: "LeaseExpired" },
  ]);
});

test("a member aborts its own lease at the TTL, with no controller to tell it", async () => {
  const rig = await startRig();
  const gate = createGatedWork();
  await rig.startMember({ work: gate.work });
  await rig.pool.submit({ ...createSubmission("e"), leaseTtlMs: 1_500 });
  const { lease } = await gate.waitForStart();
  await rig.stopController();
  await waitForAbort(lease.signal);
  expect(lease.signal.reason.code).toBe("lease_expired");
  await rig.startController();
});

test("extend() keeps a lease past its TTL, on the member and on the controller", async () => {
  const { pool, startMember } = await startRig({ maxLeaseMs: 60_000 });
  await startMember({
    async work({ extend, signal }) {
      await extend(60_000);
      // Delayed work becomes due by the pool's own clock.
      await pool.submit({ ...createSubmission("timer"), delayMs: 1_600, poolKey: "nobody" });
      await expect.poll(async () => (await pool.execution(createSubmission("timer"))).status).toBe("queued");
      return [signal.aborted, await getErrorCode(extend(60_001)), await getErrorCode(extend(NaN))];
    },
  });
  expect(await pool.result(await pool.submit({ ...createSubmission("e"), leaseTtlMs: 1_500 }))).toMatchObject({
    attempts: 1,
    output: [false, "invalid_request", "invalid_request"],
  });
});

test("a second process under the same id supersedes the first, which loses its lease and closes", async () => {
  const { pool, startMember } = await startRig({ memberTimeoutMs: 1_500 });
  const gate = createGatedWork();
  const oldMember = await startMember({ memberId: "m", work: gate.work });
  const statuses = collectStatuses(oldMember);
  await pool.submit(createSubmission("e"));
  const run = await gate.waitForStart();
  await startMember({ memberId: "m", work: () => "the new one" });
  await waitForAbort(run.lease.signal);
  run.finish("the old one");
  expect((await oldMember.closed())?.code).toBe("superseded");
  expect(JSON.stringify(statuses)).toContain("lease_lost");
  expect(await pool.result(createSubmission("e"))).toMatchObject({ output: "the new one", attempts: 2 });
  const [superseded, lost] = await readAllEvents(pool, { types: ["MemberSuperseded", "LeaseLost"] });
  expect(lost!.data).toMatchObject({ reason: "superseded" });
  // Its timeout counts from its last heartbeat, which came before it was superseded.
  expect(Date.parse(lost!.at) - Date.parse(superseded!.at)).toBeGreaterThan(500);
});
