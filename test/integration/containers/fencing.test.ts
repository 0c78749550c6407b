import { expect, test } from "vitest";
import { setTimeout as sleep } from "node:timers/promises";
import {
  createContainerRef,
  getErrorCode,
  startIdleWorker,
  createContainerIds,
  getContainerOwners,
  SHORT_TIMEOUT,
  readInstanceState,
} from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

const listTypes = (statuses: { type: string }[]) => statuses.map(({ type }) => type);

test("a partitioned worker is fenced before its container starts elsewhere, and re-registers with no containers", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const proxy = await startNatsProxy(rig.broker);
  let finalWriteCode: string | undefined;
  const first = await startIdleWorker(rig, "w1", {
    ...proxy.connection,
    async run({ signal, state }) {
      await waitForAbort(signal);
      finalWriteCode = await getErrorCode(state.set("cursor", "saved on the way out"));
    },
  });
  await rig.pool.ensureContainer(createContainerRef("c"));
  const before = await first.waitForLease("c");
  await before.state.set("cursor", "1");
  let wasFenced;
  const second = await startIdleWorker(rig, "w2", { run: () => void (wasFenced = first.worker.isFenced) });
  proxy.disconnect();
  const inFlightWrite = getErrorCode(before.state.set("cursor", "in flight"));

  const after = await second.waitForLease("c");
  expect(wasFenced).toBe(true);
  expect(after.token).toBeGreaterThan(before.token);
  expect([before.signal.aborted, first.worker.isDeclaredDead]).toEqual([false, false]);
  const lateCalls = [before.state.set("cursor", "late"), before.state.get("cursor"), before.submit({ pipeline: "p" })];
  expect(await Promise.all(lateCalls.map(getErrorCode))).toEqual(["fenced", "fenced", "fenced"]);

  proxy.reconnect();
  await expect.poll(() => listTypes(first.statuses)).toContain("unfenced");
  const expectedOrder = ["fenced", "reconnected", "declared_dead", "registered", "unfenced"];
  expect(listTypes(first.statuses).filter((type) => expectedOrder.includes(type))).toEqual(expectedOrder);
  expect([finalWriteCode, await inFlightWrite]).toEqual(["lease_lost", "lease_lost"]);
  expect([await getContainerOwners(rig), await readInstanceState(rig, "c")]).toEqual([{ c: "w2" }, { cursor: "1" }]);
  expect(first.worker).toMatchObject({ isRegistered: true, isFenced: false, isDeclaredDead: false });
  expect(await readAllEvents(rig.pool, { types: ["ContainerReclaimed"] })).toEqual([]);
});

test("the controller itself rejects a write that was in flight while the container moved", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const proxy = await startNatsProxy(rig.broker);
  const first = await startIdleWorker(rig, "w1", proxy.connection);
  await rig.pool.ensureContainer(createContainerRef("c"));
  const before = await first.waitForLease("c");
  const second = await startIdleWorker(rig, "w2");
  const { kept } = proxy.interceptSent(() => true);
  const lateCalls = getErrorCode(before.commit({ submit: [{ pipeline: "p" }], state: { cursor: "late" } }));
  await second.waitForLease("c");
  kept.find(({ items }) => items[0].op === "commit")!.deliver();

  expect(await lateCalls).toBe("lease_lost");
  expect([await readInstanceState(rig, "c"), (await rig.pool.executions()).entries]).toEqual([{}, []]);
});

test("a controller outage fences the workers but moves no container, and a failed run() restarts only afterwards", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const fencedAtStart: boolean[] = [];
  const owner = await startIdleWorker(rig, "w", {
    async run({ containerId, state }) {
      if (containerId === "quiet" || fencedAtStart.push(owner.worker.isFenced) > 1) return;
      while (!owner.worker.isFenced) await sleep(20);
      await state.set("cursor", "1");
    },
  });
  await Promise.all(["quiet", "writing"].map((id) => rig.pool.ensureContainer(createContainerRef(id))));
  const [quiet, writing] = [await owner.waitForLease("quiet"), await owner.waitForLease("writing")];
  const before = await rig.pool.containers();
  await rig.stopController();
  await waitForAbort(writing.signal);
  // Longer than the restart backoff.
  await sleep(3 * SHORT_TIMEOUT.heartbeatMs);
  await rig.startController();

  await expect.poll(() => fencedAtStart).toEqual([false, false]);
  expect(await getErrorCode(quiet.state.set("cursor", "1"))).toBe("ok");
  expect(quiet.signal.aborted).toBe(false);
  expect(await rig.pool.containers()).toEqual(before);
});

test("forget() drops the registration locally, and register() restores it", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const { worker, waitForLease, starts } = await startIdleWorker(rig, "w");
  await rig.pool.ensureContainer(createContainerRef("c"));
  const before = await waitForLease("c");
  worker.forget();
  expect(worker).toMatchObject({ isRegistered: false, registrationCount: 1, isFenced: false });
  await worker.register();
  expect(worker).toMatchObject({ isRegistered: true, registrationCount: 2 });
  expect(await rig.pool.containers()).toMatchObject([{ token: before.token }]);

  worker.forget();
  await expect.poll(() => getContainerOwners(rig)).toEqual({ c: null });
  expect(worker).toMatchObject({ isRegistered: false, registrationCount: 2, isFenced: true });
  expect(before.signal.aborted).toBe(false);
  await worker.register();
  expect(before.signal.reason).toMatchObject({ code: "lease_lost" });
  expect((await waitForLease("c")).token).toBeGreaterThan(before.token);
  expect(starts).toHaveLength(2);
});

test("a second process under a worker's id closes the first, and gets its containers after the timeout", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const first = await startIdleWorker(rig, "w");
  await rig.pool.ensureContainer(createContainerRef("c"));
  const before = await first.waitForLease("c");
  let wasFenced;
  const second = await startIdleWorker(rig, "w", { run: () => void (wasFenced = first.worker.isFenced) });

  expect(await first.worker.closed()).toMatchObject({ code: "superseded" });
  expect(before.signal.aborted).toBe(true);
  expect((await second.waitForLease("c")).token).toBeGreaterThan(before.token);
  expect(wasFenced).toBe(true);
});

test("a dead worker's 3,000 containers are distributed evenly, each once, and its dynamic one ends", async () => {
  const rig = await startRig();
  const proxy = await startNatsProxy(rig.broker);
  const failing = await startIdleWorker(rig, "dying", { ...proxy.connection, closeGraceMs: 50 });
  const ids = createContainerIds(3_000);
  await Promise.all(ids.map((id) => rig.pool.ensureContainer({ ...createContainerRef(id), metadata: id.repeat(100) })));
  await failing.worker.ensureContainer({ ...createContainerRef("match"), dynamic: true });
  await expect.poll(() => failing.starts.length).toBe(ids.length + 1);
  const successors = [await startIdleWorker(rig, "w1"), await startIdleWorker(rig, "w2")];
  const { kept } = proxy.interceptSent(({ op, timeoutMs }) => op === "heartbeat" && timeoutMs === 4_000);
  await rig.pool.configure({ memberTimeoutMs: 4_000 });
  await expect.poll(() => kept.length).toBeGreaterThan(0);
  kept[0]!.deliver();

  await expect.poll(() => successors.map(({ starts }) => starts.length)).toEqual([1_500, 1_500]);
  const started = successors.flatMap(({ listRunning }) => listRunning().map(({ containerId }) => containerId));
  expect(started.sort()).toEqual(ids.sort());
  expect(await rig.pool.containers()).toHaveLength(ids.length);
});
