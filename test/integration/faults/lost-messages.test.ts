import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { listLossEvents } from "../../support/cluster.ts";
import { FAST_HEARTBEATS } from "../../support/containers.ts";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

const isGrant = (push: any) => push.op === "lease";
const isReleaseReply = (reply: any) => reply.result?.next !== undefined;

async function startProxiedMember(config = {}, options = {}) {
  const rig = await startRig({ ...FAST_HEARTBEATS, ...config });
  const proxy = await startNatsProxy(rig.broker);
  const gate = createGatedWork();
  const handle = await rig.startMember({ ...proxy.connection, memberId: "m", work: gate.work, ...options });
  const listStartedIds = () => gate.runs.map(({ lease }) => lease.executionId);
  return { ...rig, proxy, gate, handle, listStartedIds };
}

/** Submits and intercepts the grant's push. Also intercepts heartbeats: a grant in their response is not pushed. */
async function submitForPush({ pool, proxy }: Awaited<ReturnType<typeof startProxiedMember>>, executionId: string) {
  const heartbeats = proxy.interceptSent(({ op }) => op === "heartbeat");
  await expect.poll(() => heartbeats.kept).not.toEqual([]);
  const grants = proxy.interceptReceived(isGrant);
  await pool.submit(createSubmission(executionId));
  await expect.poll(() => grants.kept).toHaveLength(1);
  grants.stop();
  return { grant: grants.kept[0]!, heartbeats };
}

test("a lost grant is redelivered in a heartbeat response, and late duplicates run nothing twice", async () => {
  const proxied = await startProxiedMember();
  const { pool, gate, listStartedIds } = proxied;
  const { grant: lateGrant, heartbeats } = await submitForPush(proxied, "first");
  heartbeats.stop();
  const run = await gate.waitForStart();
  lateGrant.deliver();
  run.finish();
  expect(await pool.result(createSubmission("first"))).toMatchObject({ status: "completed", attempts: 1 });

  lateGrant.deliver();
  await pool.submit(createSubmission("second"));
  const second = await gate.waitForStart(2);
  lateGrant.deliver();
  await second.lease.extend(1);
  second.finish();
  expect(await pool.result(createSubmission("second"))).toMatchObject({ status: "completed", attempts: 1 });
  expect(listStartedIds()).toEqual(["first", "second"]);
});

test.for([
  ["a retry of the release", { heartbeatMs: 60_000, memberTimeoutMs: 120_000 }],
  ["a heartbeat", FAST_HEARTBEATS],
] as const)("the lease in a lost reply to a release arrives with %s", async ([, config]) => {
  const { pool, proxy, gate, handle, listStartedIds } = await startProxiedMember(config);
  await Promise.all([pool.submit(createSubmission("first")), pool.submit(createSubmission("second"))]);
  let replyCount = 0;
  const replies = proxy.interceptReceived((reply) => isReleaseReply(reply) && ++replyCount === 1);
  (await gate.waitForStart()).finish();
  (await gate.waitForStart(2)).finish();
  expect(await pool.result(createSubmission("second"))).toMatchObject({ status: "completed", attempts: 1 });
  replies.kept[0]!.deliver();
  await expect.poll(() => handle.pendingReleaseCount).toBe(0);
  expect(listStartedIds()).toEqual(["first", "second"]);
  expect(await readAllEvents(pool, { types: ["LeaseReleased"] })).toHaveLength(2);
});

test("a busy member makes one round trip for each execution, and is pushed nothing", async () => {
  const { pool, broker, startMember } = await startRig();
  const proxy = await startNatsProxy(broker);
  const refs = await Promise.all(Array.from({ length: 20 }, (_, n) => pool.submit(createSubmission(`e${n}`))));
  const releases = new Set<string>();
  proxy.interceptSent(({ op, correlationId }) => {
    if (op === "release") releases.add(correlationId);
  });
  const pushes = proxy.interceptReceived(isGrant);
  await startMember({ ...proxy.connection, work() {} });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  expect([releases.size, pushes.kept.length]).toEqual([20, 0]);
});

const SLOW_HEARTBEATS = { heartbeatMs: 60_000, memberTimeoutMs: 120_000 };

test.for([
  ["small", 400, "x"],
  ["large", 60, "x".repeat(150_000)],
] as const)("a member that is busy with %s inputs sends no heartbeat for each of them", async ([, length, input]) => {
  const { pool, broker, startMember } = await startRig(SLOW_HEARTBEATS);
  const proxy = await startNatsProxy(broker);
  const refs = await Promise.all(
    Array.from({ length }, (_, n) => pool.submit({ ...createSubmission(`e${n}`), input })),
  );
  let heartbeats = 0;
  proxy.interceptSent(({ op }) => void (heartbeats += Number(op === "heartbeat")));
  await startMember({ ...proxy.connection, slots: 4, work() {} });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  expect(heartbeats).toBeLessThan(6);
});

test("grants that do not fit a heartbeat response are taken from the pushes of the same commit", async () => {
  const { pool, broker, startMember } = await startRig(SLOW_HEARTBEATS);
  const proxy = await startNatsProxy(broker);
  for (let n = 0; n < 3; n += 1) await pool.submit({ ...createSubmission(`e${n}`), input: "x".repeat(200_000) });
  proxy.interceptSent(({ op }) => op === "heartbeat");
  const pushes = proxy.interceptReceived(isGrant);
  const gate = createGatedWork();
  await startMember({ ...proxy.connection, slots: 3, work: gate.work });
  // A large grant has a message of its own.
  await expect.poll(() => pushes.kept).toHaveLength(2);
  for (const push of pushes.kept) push.deliver();
  await gate.waitForStart(3);
  expect(gate.runs.map(({ lease }) => lease.executionId)).toEqual(["e0", "e1", "e2"]);
});

test("lost grants that do not fit one heartbeat's reply arrive in immediate further heartbeats", async () => {
  const { pool, broker, startMember } = await startRig(SLOW_HEARTBEATS);
  const proxy = await startNatsProxy(broker);
  for (let n = 0; n < 5; n += 1) await pool.submit({ ...createSubmission(`e${n}`), input: "x".repeat(200_000) });
  proxy.interceptReceived(isGrant);
  const gate = createGatedWork();
  await startMember({ ...proxy.connection, slots: 5, work: gate.work });
  await gate.waitForStart(5);
  expect(new Set(gate.runs.map(({ lease }) => lease.executionId)).size).toBe(5);
});

test("a lost interrupt and a lost drain are redelivered in a heartbeat response", async () => {
  const { pool, proxy, gate, handle } = await startProxiedMember();
  const pushes = proxy.interceptReceived(({ op }) => op === "interrupt" || op === "drain");
  await pool.submit(createSubmission("e"));
  const { lease } = await gate.waitForStart();
  await pool.interrupt(createSubmission("e"));
  await pool.drain("m", "asked");
  await waitForAbort(lease.signal);
  await expect.poll(() => handle.drainReason).toBe("asked");
  expect(pushes.kept).toHaveLength(2);
});

test("a release that cannot be delivered is kept past its deadline, and sent again", async () => {
  const { pool, proxy, gate, handle } = await startProxiedMember({}, { requestTimeoutMs: 1_000 });
  const releases = proxy.interceptSent(({ op }) => op === "release");
  await pool.submit(createSubmission("e"));
  (await gate.waitForStart()).finish("kept");
  await expect.poll(() => new Set(releases.kept.map(({ items }) => items[0].correlationId)).size).toBeGreaterThan(1);
  expect(handle.pendingReleaseCount).toBe(1);
  releases.stop();
  expect(await pool.result(createSubmission("e"))).toMatchObject({ output: "kept", attempts: 1 });
  await expect.poll(() => handle.pendingReleaseCount).toBe(0);
  expect(await listLossEvents(pool)).toEqual([]);
});

test("a second lease that arrives while one is held is rejected, and never started", async () => {
  const proxied = await startProxiedMember();
  const { pool, connection, proxy, gate, listStartedIds } = proxied;
  // Without heartbeats, since a member ignores a push that is older than its last heartbeat response.
  const { grant, heartbeats } = await submitForPush(proxied, "held");
  const [push] = grant.items;
  grant.deliver();
  const run = await gate.waitForStart();
  const releases = proxy.interceptSent(({ op }) => op === "release");
  const lease = { ...push.lease, token: run.lease.token + 1, tenantId: "other", executionId: "intruder" };
  const { publish } = await connectPlainClient(connection);
  publish("leasehold.v1.etl.push.m", { ...push, lease });
  await expect.poll(() => releases.kept[0]?.items).toMatchObject([{ token: lease.token, outcome: "refused" }]);
  releases.stop();
  heartbeats.stop();

  run.finish();
  expect((await pool.result(createSubmission("held"))).status).toBe("completed");
  publish("leasehold.v1.etl.push.m", { ...push, lease });
  await pool.submit(createSubmission("next"));
  await gate.waitForStart(2);
  expect(listStartedIds()).toEqual(["held", "next"]);
});

test("a client retries a request whose reply was lost, and it takes effect once", async () => {
  const { broker, pool: directPool } = await startRig();
  const proxy = await startNatsProxy(broker);
  const client = await connect(proxy.connection);
  onTestFinished(() => client.close());
  const pool = client.pool("etl");
  const seenCorrelationIds = new Set<string>();
  proxy.interceptReceived(
    ({ correlationId }) => !seenCorrelationIds.has(correlationId) && seenCorrelationIds.add(correlationId),
  );

  const ref = await pool.submit({ tenantId: "acme", pipeline: "sync" });
  expect([ref.duplicate, await pool.cancel(ref), await pool.retry(ref)]).toEqual([false, "cancelled", "retried"]);
  expect((await readAllEvents(directPool, { tenantId: "acme" })).map(({ type }) => type)).toEqual([
    "ExecutionQueued",
    "ExecutionCancelled",
    "ExecutionRetried",
  ]);
});
