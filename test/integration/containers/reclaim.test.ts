// Edge cases of a reclaim. Proxies withhold a worker's traffic, or single requests, from the new ledger.
import { cpSync, rmSync } from "node:fs";
import type { PoolConfig } from "leasehold";
import { expect, test } from "vitest";
import { MAX_CONTENT_BYTES } from "../../../src/protocol/limits.ts";
import {
  createContainerRef,
  getErrorCode,
  startIdleWorker,
  createContainerIds,
  getContainerOwners,
  FAST_HEARTBEATS,
  SHORT_TIMEOUT,
  readInstanceState,
} from "../../support/containers.ts";
import type { Rig } from "../../support/containers.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { keepLedgerInFile } from "../../support/test-ledger.ts";

async function restartController(rig: Rig, whileDown = () => {}) {
  await rig.stopController();
  whileDown();
  await rig.startController();
}

async function createBackup(rig: Rig) {
  const backup = createTempDir();
  await restartController(rig, () => cpSync(rig.dataDir, backup, { recursive: true }));
  return backup;
}

/** Replaces the ledger with `backup`, or with an empty ledger if that is undefined. */
async function replaceLedger(rig: Rig, backup?: string, config: PoolConfig = FAST_HEARTBEATS) {
  await restartController(rig, () => {
    rmSync(rig.dataDir, { recursive: true });
    if (backup !== undefined) cpSync(backup, rig.dataDir, { recursive: true });
  });
  if (backup === undefined) await rig.pool.configure(config);
}

/** Starts a worker behind a proxy, with one container "c" whose cursor is 1. */
async function startWithContainer(options = {}, config: PoolConfig = {}) {
  const rig = await startRig({ ...FAST_HEARTBEATS, ...config });
  const proxy = await startNatsProxy(rig.broker);
  const owner = await startIdleWorker(rig, "w", { ...proxy.connection, ...options });
  await rig.pool.ensureContainer({ ...createContainerRef("c"), metadata: "first" });
  const lease = await owner.waitForLease("c");
  await lease.state.set("cursor", "1");
  return { rig, pool: rig.pool, proxy, owner, lease, oldToken: lease.token };
}

test("the worker's state, metadata and ownership override those in a backup", async () => {
  keepLedgerInFile();
  const { rig, pool, owner, lease } = await startWithContainer();
  await lease.state.set("deleted", "later");
  await lease.state.set("never-read", "kept");
  const backup = await createBackup(rig);
  const successor = await startIdleWorker(rig, "successor");
  await owner.worker.drain();
  await pool.ensureContainer({ ...createContainerRef("c"), metadata: "second" });
  await expect.poll(() => successor.listRunning()).toMatchObject([{ metadata: "second" }]);
  const moved = await successor.waitForLease("c");
  await moved.commit({ state: { cursor: "2", deleted: null } });
  await replaceLedger(rig, backup);

  expect(await moved.state.get("cursor")).toBe("2");
  expect(await readInstanceState(rig, "c")).toEqual({ cursor: "2", "never-read": "kept" });
  expect(await pool.containers()).toMatchObject([{ workerId: "successor", metadata: "second", token: moved.token }]);
  expect(moved.signal.aborted).toBe(false);
});

test("state larger than one message is fully restored, also after a second replacement", async () => {
  const { rig, lease, owner } = await startWithContainer();
  const state = Object.fromEntries(createContainerIds(200).map((name) => [name, name]));
  await lease.commit({ state });
  for (const name of ["x", "y", "z"]) await lease.state.set(name, (state[name] = name.repeat(MAX_CONTENT_BYTES)));
  for (const cursor of ["2", "3"]) {
    await replaceLedger(rig);
    await lease.state.set("cursor", cursor);
    expect(await readInstanceState(rig, "c")).toEqual({ ...state, cursor });
  }
  expect(owner.statuses.filter(({ type }) => type === "reclaimed")).toHaveLength(2);
  await owner.worker.drain();
  expect(await getContainerOwners(rig)).toEqual({ c: null });
});

test("a dynamic container is not reclaimed, even from a backup that contains it", async () => {
  keepLedgerInFile();
  const { rig, owner, lease } = await startWithContainer();
  await owner.worker.ensureContainer({ ...createContainerRef("match"), dynamic: true });
  const match = await owner.waitForLease("match");
  const backup = await createBackup(rig);
  await lease.state.set("cursor", "2");
  await replaceLedger(rig, backup);

  await waitForAbort(match.signal);
  await expect.poll(() => getContainerOwners(rig)).toEqual({ c: "w" });
  expect(lease.signal.aborted).toBe(false);
});

test("a removal before the worker reconnects is preserved, although the new ledger never had the container", async () => {
  const { rig, pool, proxy, lease, owner } = await startWithContainer();
  proxy.disconnect();
  await replaceLedger(rig);
  expect(await pool.removeContainer(createContainerRef("c"))).toBe("not_found");
  await restartController(rig);
  proxy.reconnect();

  await waitForAbort(lease.signal);
  await pool.ensureContainer(createContainerRef("next"));
  await owner.waitForLease("next");
  expect(await getContainerOwners(rig)).toEqual({ next: "w" });
});

test("an existing lease takes precedence, and its missing state entries are restored", async () => {
  const { rig, pool, proxy, lease } = await startWithContainer();
  await lease.state.set("absent", "old");
  proxy.disconnect();
  await replaceLedger(rig);
  const other = await startIdleWorker(rig, "other");
  await pool.ensureContainer({ ...createContainerRef("c"), metadata: "first" });
  const winner = await other.waitForLease("c");
  await winner.state.set("cursor", "new");
  proxy.reconnect();

  await waitForAbort(lease.signal);
  await expect.poll(() => readInstanceState(rig, "c")).toEqual({ cursor: "new", absent: "old" });
  expect(await getErrorCode(lease.state.set("cursor", "late"))).toBe("lease_lost");
  expect(await pool.containers()).toMatchObject([{ workerId: "other", token: winner.token }]);
});

test("a container that is redefined and assigned to its current worker before that resumes is not stopped", async () => {
  const { rig, pool, proxy, owner } = await startWithContainer();
  const backup = await createBackup(rig);
  await pool.ensureContainer(createContainerRef("new"));
  const newLease = await owner.waitForLease("new");
  await newLease.state.set("cursor", "5");
  proxy.interceptReceived(({ op }) => op === "check");
  const { stop } = proxy.interceptSent(() => true);
  await replaceLedger(rig, backup);
  // The new ledger grows past the old one's head, and pushes its grants to a worker that has not noticed the change.
  await Promise.all([...createContainerIds(10), "new"].map((id) => pool.ensureContainer(createContainerRef(id))));
  stop();

  expect(await newLease.state.get("cursor")).toBe("5");
  await expect.poll(() => owner.listRunning()).toHaveLength(12);
  expect(owner.starts).toHaveLength(12);
});

test("metadata that was defined after the replacement is preserved, also across another restart", async () => {
  const { rig, pool, proxy, owner, lease } = await startWithContainer();
  proxy.disconnect();
  await replaceLedger(rig);
  await pool.ensureContainer({ ...createContainerRef("c"), metadata: "second" });
  await restartController(rig);
  proxy.reconnect();

  await waitForAbort(lease.signal);
  const restarted = await owner.waitForLease("c");
  expect([restarted.metadata, await restarted.state.get("cursor")]).toEqual(["second", "1"]);
  // Less than the 30 s for which containers are reserved for owners that have not reconnected.
  const [reclaimed, assigned] = await readAllEvents(pool, { types: ["ContainerReclaimed", "ContainerAssigned"] });
  expect(Date.parse(assigned!.at) - Date.parse(reclaimed!.at)).toBeLessThan(29_000);
});

test("a container that a backup assigns to one worker is reserved for its disconnected current owner", async () => {
  keepLedgerInFile();
  const { rig, pool, owner } = await startWithContainer();
  const backup = await createBackup(rig);
  await pool.removeContainer(createContainerRef("c"));
  await expect.poll(() => readAllEvents(pool, { types: ["LeaseReleased"] })).toHaveLength(1);
  await pool.ensureContainer(createContainerRef("other"));
  const other = await owner.waitForLease("other");
  const proxy = await startNatsProxy(rig.broker);
  const slow = await startIdleWorker(rig, "slow", proxy.connection);
  await pool.ensureContainer(createContainerRef("c"));
  const moved = await slow.waitForLease("c");
  proxy.disconnect();
  await replaceLedger(rig, backup);
  await other.state.set("adopted", "yes");
  expect(await getContainerOwners(rig)).toEqual({ c: null, other: "w" });

  proxy.reconnect();
  await moved.state.set("cursor", "2");
  expect(await getContainerOwners(rig)).toEqual({ c: "slow", other: "w" });
});

test("a container that exists only in the backup is assigned after one member timeout", async () => {
  keepLedgerInFile();
  const { rig, pool, owner } = await startWithContainer({}, { memberTimeoutMs: 2_000 });
  const backup = await createBackup(rig);
  await pool.removeContainer(createContainerRef("c"));
  await pool.ensureContainer(createContainerRef("other"));
  await (await owner.waitForLease("other")).state.set("cursor", "1");
  await expect.poll(() => readAllEvents(pool, { types: ["LeaseReleased"] })).toHaveLength(1);
  await replaceLedger(rig, backup);

  expect(await (await owner.waitForLease("c")).state.get("cursor")).toBe("1");
  expect(await getContainerOwners(rig)).toEqual({ c: "w", other: "w" });
});

test("a MemberDeclaredDead that is current only in the backup does not end the worker's lease", async () => {
  keepLedgerInFile();
  const { rig, owner } = await startWithContainer({}, SHORT_TIMEOUT);
  owner.worker.forget();
  await expect.poll(() => getContainerOwners(rig)).toEqual({ c: null });
  const backup = await createBackup(rig);
  await owner.worker.register();
  const lease = await owner.waitForLease("c");
  await lease.state.set("cursor", "2");
  await replaceLedger(rig, backup);

  await expect.poll(() => getContainerOwners(rig)).toEqual({ c: "w" });
  expect(lease.signal.aborted).toBe(false);
  expect(await lease.state.get("cursor")).toBe("2");
});

const requestMatchers = {
  "a container's reclaim": ({ op }: any) => op === "reclaim",
  "its state": ({ op }: any) => op === "restoreState",
  "the adoption": ({ op, leases }: any, oldToken: number) => op === "resume" && !leases.includes(oldToken),
};
test.each(Object.keys(requestMatchers).flatMap((step) => [[step, "retried"] as const, [step, "timed out"] as const]))(
  "a controller restart before %s, with that request %s, only delays the reclaim",
  async (step, requestOutcome) => {
    const { rig, pool, proxy, owner, lease, oldToken } = await startWithContainer({
      requestTimeoutMs: requestOutcome === "retried" ? 30_000 : 1_000,
    });
    const { kept, stop } = proxy.interceptSent((request) =>
      requestMatchers[step as keyof typeof requestMatchers](request, oldToken),
    );
    await replaceLedger(rig);
    await expect.poll(() => kept.length).toBeGreaterThan(0);
    await restartController(rig);
    if (requestOutcome === "timed out")
      await expect.poll(() => owner.statuses.map(({ type }) => type)).toContain("error");
    stop();

    await expect.poll(() => lease.state.get("cursor")).toBe("1");
    for (const frame of kept) frame.deliver();
    await lease.state.set("cursor", "2");
    expect(await pool.containers()).toMatchObject([{ workerId: "w", metadata: "first", token: lease.token }]);
    expect(await readAllEvents(pool, { types: ["ContainerReclaimed"] })).toHaveLength(1);
    expect([lease.token > oldToken, lease.signal.aborted, owner.starts.length]).toEqual([true, false, 1]);
  },
);

test("a worker that drains during its reclaim transfers the container with its state", async () => {
  const { rig, proxy, owner, lease } = await startWithContainer();
  const { kept, stop } = proxy.interceptSent(({ op }) => op === "restoreState");
  await replaceLedger(rig);
  await expect.poll(() => kept.length).toBeGreaterThan(0);
  const successor = await startIdleWorker(rig, "successor");
  const drained = owner.worker.drain();
  await waitForAbort(lease.signal);
  stop();
  await drained;

  expect(await (await successor.waitForLease("c")).state.get("cursor")).toBe("1");
});

test("a commit that is in flight when the ledger is replaced is applied once in the new ledger", async () => {
  const { rig, pool, proxy, lease } = await startWithContainer();
  const { kept, stop } = proxy.interceptReceived(({ result }) => result?.submitted);
  const committed = lease.commit({ submit: [{ pipeline: "load" }], state: { cursor: "2" } });
  await expect.poll(() => kept.length).toBeGreaterThan(0);
  await replaceLedger(rig);
  stop();

  const [{ executionId }] = (await committed) as any;
  expect([(await pool.executions()).entries, await readInstanceState(rig, "c")]).toMatchObject([
    [{ executionId }],
    { cursor: "2" },
  ]);
});

test("3,000 containers of one worker are reclaimed", async () => {
  // Each heartbeat lists every lease, so frequent ones would take all of a slow machine's time.
  const config = { heartbeatMs: 1_000, memberTimeoutMs: 120_000 };
  const { rig, pool, owner } = await startWithContainer({}, config);
  await Promise.all(createContainerIds(2_999).map((id) => pool.ensureContainer(createContainerRef(id))));
  await expect.poll(() => owner.starts.length).toBe(3_000);
  await Promise.all(owner.starts.map(({ state, containerId }) => state.set("name", containerId)));
  await replaceLedger(rig, undefined, config);

  const names = await Promise.all(owner.starts.map(({ state }) => state.get("name")));
  expect(names).toEqual(owner.listRunning().map(({ containerId }) => containerId));
  expect(await pool.members()).toMatchObject([{ containerCount: 3_000 }]);
});
