import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import {
  createContainerRef,
  getErrorCode,
  startIdleWorker,
  createContainerIds,
  getContainerOwners,
  FAST_HEARTBEATS,
  readInstanceState,
} from "../../support/containers.ts";
import type { Rig } from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

async function getContainerCounts({ pool }: Rig) {
  return Object.fromEntries((await pool.members()).map((member) => [member.memberId, member.containerCount]));
}

test("containers wait for a worker, go to the least loaded, and stay there", async () => {
  const rig = await startRig();
  const { pool } = rig;
  for (const id of ["a", "b", "c"]) {
    expect(await pool.ensureContainer(createContainerRef(id))).toMatchObject({
      status: "unassigned",
      workerId: null,
      token: null,
    });
  }
  await rig.startMember({ memberId: "m", work() {} });
  const first = await startIdleWorker(rig, "w1", { index: 1, address: "w1.internal", port: 7001 });
  await startIdleWorker(rig, "w2");
  await startIdleWorker(rig, "w3");
  expect(await getContainerCounts(rig)).toEqual({ m: null, w1: 3, w2: 0, w3: 0 });

  await Promise.all(createContainerIds(6).map((id) => pool.ensureContainer(createContainerRef(id))));
  expect(await getContainerCounts(rig)).toEqual({ m: null, w1: 3, w2: 3, w3: 3 });
  await expect.poll(() => first.starts.map(({ containerId }) => containerId)).toEqual(["a", "b", "c"]);
  expect((await pool.members())[1]).toMatchObject({ role: "worker", index: 1, address: "w1.internal", port: 7001 });
});

test("a worker takes no more than its capacity, and only containers of its pool key", async () => {
  const rig = await startRig();
  const { pool } = rig;
  await startIdleWorker(rig, "none", { capacity: 0 });
  await startIdleWorker(rig, "two", { capacity: 2 });
  const keyedWorker = await startIdleWorker(rig, "keyed", { poolKey: "k" });
  for (const id of ["a", "b", "c", "d"]) await pool.ensureContainer(createContainerRef(id));
  await pool.withPoolKey("k").ensureContainer(createContainerRef("k1"));
  await keyedWorker.worker.ensureContainer(createContainerRef("k2"));
  expect(await getContainerOwners(rig)).toEqual({ a: "two", b: "two", c: null, d: null, k1: "keyed", k2: "keyed" });

  await pool.removeContainer(createContainerRef("a"));
  await expect.poll(() => getContainerOwners(rig)).toEqual({ b: "two", c: "two", d: null, k1: "keyed", k2: "keyed" });
});

test("container ids are scoped by tenant, and only borrowers can create containers", async () => {
  const rig = await startRig({ borrowers: ["acme", "zeta"] });
  const owner = await startIdleWorker(rig, "w");
  for (const tenantId of ["acme", "zeta"]) await rig.pool.ensureContainer({ tenantId, containerId: "c" });
  await (await owner.waitForLease("c", "zeta")).state.set("cursor", "1");

  expect(await (await owner.waitForLease("c", "acme")).state.get("cursor")).toBeNull();
  expect(await rig.pool.containers({ tenantId: "zeta" })).toMatchObject([{ tenantId: "zeta" }]);
  expect(await getErrorCode(rig.pool.ensureContainer({ tenantId: "other", containerId: "c" }))).toBe("forbidden");
});

test("an identical spec changes nothing, and new metadata restarts the container after it has stopped", async () => {
  const rig = await startRig();
  const { pool } = rig;
  const stopGate = Promise.withResolvers<void>();
  const owner = await startIdleWorker(rig, "w", { run: () => stopGate.promise });
  const { token } = await pool.ensureContainer({ ...createContainerRef("c"), metadata: { x: 0, y: 9 } });
  await pool.ensureContainer(createContainerRef("plain"));
  const before = await owner.waitForLease("c");
  await pool.ensureContainer({ ...createContainerRef("c"), metadata: { y: 9, x: 0 } });
  for (const { tenantId, containerId, metadata } of await pool.containers())
    expect(await pool.ensureContainer({ tenantId, containerId, metadata })).toMatchObject({ status: "assigned" });
  expect(await readAllEvents(pool, { types: ["ContainerEnsured"] })).toHaveLength(2);

  expect(await pool.ensureContainer({ ...createContainerRef("c"), metadata: { x: 5 } })).toMatchObject({
    status: "stopping",
    token,
  });
  await waitForAbort(before.signal);
  await before.state.set("saved", "yes");
  expect(owner.starts).toHaveLength(2);
  stopGate.resolve();
  const after = await owner.waitForLease("c");
  expect([before.metadata, after.metadata]).toEqual([{ x: 0, y: 9 }, { x: 5 }]);
  expect(after.token).toBeGreaterThan(token!);
  expect(await after.state.get("saved")).toBe("yes");
});

test("a removed container stops and keeps its state, and one defined again meanwhile waits for that", async () => {
  const rig = await startRig();
  const { pool } = rig;
  const stopGate = Promise.withResolvers<void>();
  const first = await startIdleWorker(rig, "w1", { run: () => stopGate.promise });
  await pool.ensureContainer(createContainerRef("c"));
  const lease = await first.waitForLease("c");
  await lease.state.set("cursor", "7");
  await startIdleWorker(rig, "w2");

  expect(await pool.removeContainer(createContainerRef("c"))).toBe("removed");
  await waitForAbort(lease.signal);
  expect([await pool.containers(), await readInstanceState(rig, "c")]).toEqual([[], { cursor: "7" }]);
  expect(await pool.ensureContainer(createContainerRef("c"))).toMatchObject({ status: "stopping", workerId: "w1" });
  stopGate.resolve();
  expect(await (await first.waitForLease("c")).state.get("cursor")).toBe("7");
  expect(await pool.removeContainer(createContainerRef("unknown"))).toBe("not_found");
});

test("a dynamic container runs on the worker that created it, and ends with it", async () => {
  const rig = await startRig();
  const creator = await startIdleWorker(rig, "creator", { capacity: 2 });
  await rig.pool.ensureContainer(createContainerRef("fixed"));
  const other = await startIdleWorker(rig, "other");
  const match = { ...createContainerRef("match"), metadata: { players: 2 }, dynamic: true };
  const created = await creator.worker.ensureContainer(match);
  expect(created).toMatchObject({ workerId: "creator", dynamic: true });
  expect(await creator.worker.ensureContainer(match)).toEqual(created);
  expect((await creator.waitForLease("match")).metadata).toEqual({ players: 2 });

  const conflictingCalls = [
    other.worker.ensureContainer(match),
    other.worker.ensureContainer({ ...createContainerRef("fixed"), dynamic: true }),
    rig.pool.ensureContainer(createContainerRef("match")),
    creator.worker.ensureContainer({ ...match, metadata: {} }),
    creator.worker.ensureContainer({ ...createContainerRef("past-capacity"), dynamic: true }),
  ];
  expect(await Promise.all(conflictingCalls.map(getErrorCode))).toEqual(
    conflictingCalls.map(() => "container_conflict"),
  );
  await creator.worker.drain();
  expect(await getContainerOwners(rig)).toEqual({ fixed: "other" });
});

test("a lost grant that is redelivered after a later one starts, and a late duplicate of an ended one does not", async () => {
  const rig = await startRig(FAST_HEARTBEATS);
  const proxy = await startNatsProxy(rig.broker);
  const owner = await startIdleWorker(rig, "w", proxy.connection);
  const { kept, stop } = proxy.interceptReceived(({ lease, result }) => lease?.dynamic || result?.grants?.length);
  const { token } = await owner.worker.ensureContainer({ ...createContainerRef("match"), dynamic: true });
  await rig.pool.ensureContainer(createContainerRef("later"));
  await owner.waitForLease("later");
  stop();
  expect((await owner.waitForLease("match")).token).toBe(token);

  await rig.pool.removeContainer(createContainerRef("match"));
  await expect.poll(() => readAllEvents(rig.pool, { types: ["LeaseReleased"] })).toHaveLength(1);
  for (const frame of kept) frame.deliver();
  await rig.pool.ensureContainer(createContainerRef("last"));
  await owner.waitForLease("last");
  expect(owner.starts.map(({ containerId }) => containerId)).toEqual(["later", "match", "last"]);
});

test("a removal whose push and reply are lost still stops the container, and returns 'removed'", async () => {
  const rig = await startRig(FAST_HEARTBEATS);
  const proxy = await startNatsProxy(rig.broker);
  const owner = await startIdleWorker(rig, "w", proxy.connection);
  proxy.interceptReceived(({ op }) => op !== undefined);
  await rig.pool.ensureContainer(createContainerRef("c"));
  const { signal } = await owner.waitForLease("c");
  const client = await connect(proxy.connection);
  onTestFinished(() => client.close());
  const { stop } = proxy.interceptReceived(({ result }) => result === "removed");
  const removal = client.pool(rig.pool.name).removeContainer(createContainerRef("c"));
  await expect.poll(() => readAllEvents(rig.pool, { types: ["LeaseReleased"] })).toHaveLength(1);
  stop();

  expect(signal.reason).toMatchObject({ code: "interrupted" });
  expect(await removal).toBe("removed");
  expect(await readAllEvents(rig.pool, { types: ["ContainerRemoved"] })).toHaveLength(1);
});
