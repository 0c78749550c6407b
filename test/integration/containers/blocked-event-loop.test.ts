import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { createContainerRef, startIdleWorker, readInstanceState } from "../../support/containers.ts";
import type { Rig } from "../../support/containers.ts";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";

const SCRIPT = fileURLToPath(new URL("../../support/busy-process.js", import.meta.url));
const TIMEOUT_MS = 1_500;

const startBusyProcess = ({ broker }: Rig, role: string) => startNode([SCRIPT, role, "busy"], { env: broker.env });
const submitWork = ({ pool }: Rig, input: object, overrides = {}) =>
  pool.submit({ tenantId: "acme", pipeline: "crunch", instance: "shop", input, ...overrides });
const listLeaseEndTypes = async ({ pool }: Rig) =>
  (await readAllEvents(pool, { types: ["LeaseReleased", "LeaseExpired", "LeaseLost"] })).map(({ type }) => type);
const COMPLETED_FIRST_ATTEMPT = { status: "completed", attempts: 1, output: { write: "ok" } };

test("work that blocks for twice the timeout keeps its lease and can write immediately, even on the first lease", async () => {
  const rig = await startRig({ memberTimeoutMs: TIMEOUT_MS });
  // Already queued, so the grant is in the registration response, before any heartbeat.
  const first = await submitWork(rig, { blockMs: 2 * TIMEOUT_MS });
  startBusyProcess(rig, "member");
  expect(await rig.pool.result(first)).toMatchObject(COMPLETED_FIRST_ATTEMPT);

  const second = await submitWork(rig, { blockMs: 2 * TIMEOUT_MS, extendMs: 60_000 }, { leaseTtlMs: 1_000 });
  expect(await rig.pool.result(second)).toMatchObject({
    ...COMPLETED_FIRST_ATTEMPT,
    output: { write: "ok", isFenced: false },
  });
  expect(await listLeaseEndTypes(rig)).toEqual(["LeaseReleased", "LeaseReleased"]);
  expect(await readAllEvents(rig.pool, { types: ["MemberRegistered", "MemberDeclaredDead"] })).toHaveLength(1);
});

test("blocking work keeps its lease at the maximum heartbeatMs, when granted just before a heartbeat is due", async () => {
  const rig = await startRig({ memberTimeoutMs: 3_000, heartbeatMs: 1_500 });
  const busyProcess = startBusyProcess(rig, "member");
  await busyProcess.waitForLine(/ready/);
  expect(busyProcess.stdout, "an idle member needs no thread").toEqual(["ready"]);
  const ref = await submitWork(rig, { blockMs: 4_000 }, { delayMs: 1_300 });
  expect(await rig.pool.result(ref)).toMatchObject(COMPLETED_FIRST_ATTEMPT);
  await busyProcess.waitForLine(/thread/);
});

test("blocking work keeps its lease across a controller restart", async () => {
  const rig = await startRig({ memberTimeoutMs: TIMEOUT_MS });
  const ref = await submitWork(rig, { blockMs: 2.5 * TIMEOUT_MS });
  await startBusyProcess(rig, "member").waitForLine(/blocking/);
  await rig.stopController();
  await rig.startController();
  expect(await rig.pool.result(ref)).toMatchObject(COMPLETED_FIRST_ATTEMPT);
});

test("work that blocks past its TTL runs on another member, and its late write and outcome are rejected", async () => {
  const rig = await startRig({ memberTimeoutMs: TIMEOUT_MS });
  const ref = await submitWork(rig, { blockMs: 2 * TIMEOUT_MS }, { leaseTtlMs: 1_000 });
  const busyProcess = startBusyProcess(rig, "member");
  await busyProcess.waitForLine(/blocking/);
  await rig.startMember({ work: ({ state }) => state.set("writer", "other").then(() => "other") });

  expect(await busyProcess.waitForLine(/^write/)).toMatch(/fenced|lease_lost/);
  expect(await busyProcess.exited).toBe(0);
  expect(await rig.pool.result(ref)).toMatchObject({ attempts: 2, output: "other" });
  expect([await listLeaseEndTypes(rig), await readInstanceState(rig, "shop")]).toEqual([
    ["LeaseExpired", "LeaseReleased"],
    { writer: "other" },
  ]);
});

test("the heartbeat thread of a permanently blocked member stops at the lease's TTL", async () => {
  const rig = await startRig({ memberTimeoutMs: TIMEOUT_MS });
  await submitWork(rig, {}, { leaseTtlMs: 1.5 * TIMEOUT_MS });
  await startBusyProcess(rig, "member").waitForLine(/blocking/);
  await expect.poll(() => rig.pool.members()).toEqual([]);
  expect(await listLeaseEndTypes(rig)).toEqual(["LeaseExpired"]);
});

test("a worker that hangs loses its containers", async () => {
  const rig = await startRig({ memberTimeoutMs: TIMEOUT_MS });
  await rig.pool.ensureContainer(createContainerRef("c"));
  await startBusyProcess(rig, "worker").waitForLine(/blocking/);
  await (await startIdleWorker(rig, "successor")).waitForLease("c");
  expect(await readAllEvents(rig.pool, { types: ["LeaseLost"] })).toMatchObject([
    { data: { memberId: "busy", containerId: "c", reason: "declared_dead" } },
  ]);
});
