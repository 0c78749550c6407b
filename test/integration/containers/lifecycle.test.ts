import { currentLease } from "leasehold/member";
import type { ContainerLease } from "leasehold/member";
import { expect, test } from "vitest";
import {
  createContainerRef,
  getErrorCode,
  startIdleWorker,
  createContainerIds,
  getContainerOwners,
  SHORT_TIMEOUT,
  readInstanceState,
} from "../../support/containers.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

test("a run() that throws is restarted under the same lease, with exponential backoff", async () => {
  const rig = await startRig();
  const startedAt: number[] = [];
  const owner = await startIdleWorker(rig, "w", {
    run({ metadata }: ContainerLease<any>) {
      metadata.starts += 1;
      if (startedAt.push(performance.now()) < 4) throw new Error(`start ${startedAt.length} of ${metadata.starts}`);
    },
  });
  const { token } = await rig.pool.ensureContainer({ ...createContainerRef("c"), metadata: { starts: 0 } });
  await expect.poll(() => startedAt).toHaveLength(4);

  [70, 145, 295].forEach((minDelayMs, index) =>
    expect(startedAt[index + 1]! - startedAt[index]!).toBeGreaterThan(minDelayMs),
  );
  expect(owner.starts.map((lease) => lease.token)).toEqual([token, token, token, token]);
  expect(await rig.pool.containers()).toMatchObject([{ token, failures: 3, error: { message: "start 3 of 1" } }]);
});

test("tasks left by a failed run() are aborted, and cannot write concurrently with the next run()", async () => {
  const rig = await startRig();
  const steps: string[] = [];
  const owner = await startIdleWorker(rig, "w", {
    participants: [
      {
        name: "db",
        enter: () => steps.push("enter"),
        leave: async ({ state }) => steps.push(`leave ${await getErrorCode(state.set("left", "yes"))}`),
      },
    ],
    run({ signal }) {
      signal.addEventListener("abort", () => steps.push(`abort ${signal.reason.code}`));
      if (steps.length === 1) throw new Error("one of two loops broke");
    },
  });
  await rig.pool.ensureContainer(createContainerRef("c"));
  await expect.poll(() => owner.starts).toHaveLength(2);
  const [failed, current] = owner.starts;

  expect(steps).toEqual(["enter", "abort interrupted", "leave ok", "enter"]);
  const lateCalls = [
    failed!.state.get("a"),
    failed!.state.set("a", "1"),
    failed!.submit({ pipeline: "p" }),
    failed!.commit({}),
  ];
  expect(await Promise.all(lateCalls.map(getErrorCode))).toEqual(lateCalls.map(() => "lease_lost"));
  expect(await getErrorCode(current!.state.set("a", "2"))).toBe("ok");
});

test("a run() that returns keeps its container, and each container has its own lease scope", async () => {
  const rig = await startRig();
  const scopeIds = new Map<string, string>();
  const owner = await startIdleWorker(rig, "w", {
    run: ({ containerId }) =>
      void setTimeout(() => scopeIds.set(containerId, currentLease<ContainerLease>().containerId)),
  });
  await Promise.all(["a", "b"].map((id) => rig.pool.ensureContainer(createContainerRef(id))));
  await expect.poll(() => Object.fromEntries(scopeIds)).toEqual({ a: "a", b: "b" });
  expect(await getErrorCode((await owner.waitForLease("a")).state.set("still", "here"))).toBe("ok");
  expect(owner.starts).toHaveLength(2);
});

test.each(["its own drain()", "an operator's drain", "close()"])(
  "after %s, a container stops and saves before its next owner starts it",
  async (cause) => {
    const rig = await startRig(SHORT_TIMEOUT);
    const stopGate = Promise.withResolvers<void>();
    const first = await startIdleWorker(rig, "w1", { closeGraceMs: 30_000, run: () => stopGate.promise });
    await rig.pool.ensureContainer(createContainerRef("c"));
    const before = await first.waitForLease("c");
    const second = await startIdleWorker(rig, "w2");
    if (cause === "an operator's drain") await rig.pool.drain("w1", "upgrade");
    else void (cause === "close()" ? first.worker.close() : first.worker.drain("upgrade"));
    await waitForAbort(before.signal);
    await before.state.set("saved", "yes");
    expect([first.worker.isDraining, first.worker.isDrainedAndIdle]).toEqual([true, false]);
    expect([await getContainerOwners(rig), second.starts]).toEqual([{ c: "w1" }, []]);

    stopGate.resolve();
    const after = await second.waitForLease("c");
    expect(after.token).toBeGreaterThan(before.token);
    expect(await after.state.get("saved")).toBe("yes");
    expect(await first.worker.closed()).toBeUndefined();
    expect(first.worker.isDrainedAndIdle).toBe(true);
    expect(await rig.pool.members()).toMatchObject([{ memberId: "w2" }]);
  },
);

test("a container that ignores its abort signal closes its worker, and moves only after the timeout", async () => {
  const rig = await startRig(SHORT_TIMEOUT);
  const first = await startIdleWorker(rig, "w1", {
    stopTimeoutMs: 500,
    closeGraceMs: 50,
    run: ({ containerId, signal }) => (containerId === "stuck" ? new Promise(() => {}) : waitForAbort(signal)),
  });
  await Promise.all(["stuck", "cooperative"].map((id) => rig.pool.ensureContainer(createContainerRef(id))));
  const stuck = await first.waitForLease("stuck");
  await first.waitForLease("cooperative");
  let wasFenced;
  const second = await startIdleWorker(rig, "w2", { run: () => void (wasFenced = first.worker.isFenced) });
  await rig.pool.drain("w1");

  expect((await first.worker.closed())!.message).toMatch(/"stuck" did not stop within 500 ms/);
  expect(await getErrorCode(stuck.state.set("late", "1"))).toBe("lease_lost");
  await second.waitForLease("stuck");
  expect(wasFenced).toBe(true);
  const endEvents = await readAllEvents(rig.pool, { types: ["LeaseReleased", "LeaseLost"] });
  expect(endEvents.map(({ type, data }) => `${type} ${data.containerId}`)).toEqual([
    "LeaseReleased cooperative",
    "LeaseLost stuck",
  ]);
});

test("a failed leave drains the worker, and its other containers move", async () => {
  const rig = await startRig();
  const leave = ({ containerId }: ContainerLease) => containerId === "c0" && Promise.reject(new Error("secret"));
  const first = await startIdleWorker(rig, "w1", { participants: [{ name: "db", leave }] });
  await Promise.all(createContainerIds(3).map((id) => rig.pool.ensureContainer(createContainerRef(id))));
  await (await first.waitForLease("c0")).state.set("cursor", "1");
  await startIdleWorker(rig, "w2");
  await rig.pool.removeContainer(createContainerRef("c0"));

  await first.worker.closed();
  expect(first.worker.drainReason).toMatch(/participant "db" failed to leave/);
  expect([await getContainerOwners(rig), await readInstanceState(rig, "c0")]).toEqual([
    { c1: "w2", c2: "w2" },
    { cursor: "1" },
  ]);
});
