import { expect, test } from "vitest";
import { createArrivals, getArrivalRate, recordArrival } from "../../../projections/arrivals.ts";
import { PoolState } from "../../../projections/pool-state.ts";
import {
  MAX_DURATION_WINDOWS,
  MAX_PIPELINES_PER_WORKLOAD,
  MAX_TRANSIENT_WORKLOADS,
} from "../../../projections/workloads.ts";
import { RULES_VERSION } from "../../../src/events/rules-version.ts";
import { Driver } from "../../support/driver.ts";

function createState(rulesVersion = RULES_VERSION) {
  const state = new PoolState();
  state.settings.applyElection({ controllerId: "c", epoch: "e", rulesVersion }, { at: 0 } as any, 0);
  const endLease = (tenantId, pipeline, heldMs, isWaived?) => {
    state.progress.position += 1;
    state.workloads.applyLeaseEnd({ tenantId, pipeline } as any, { heldMs, isWaived } as any, true);
  };
  return { workloads: state.workloads, endLease };
}

test("a window forgets earlier durations within 64 leases, and ignores waived ones", () => {
  const { workloads, endLease } = createState();
  for (let index = 0; index < 50; index += 1) endLease("a", "sync", 5_000);
  for (let index = 0; index < 64; index += 1) endLease("a", "sync", 10);
  endLease("a", "sync", 0, true);
  const { sampleCount, sumMs, squareSum } = workloads.get({ tenantId: "a" })!.durations;
  expect([sumMs / sampleCount, squareSum / sampleCount]).toEqual([10, 100]);
});

test("terms of rules version 2 record nothing, so their snapshots still verify", () => {
  const { workloads, endLease } = createState(2);
  endLease("a", "sync", 10);
  expect(workloads.table.size).toBe(0);
});

test("pipeline names displace only their own tenant's, and the oldest tenants are evicted at the pool's limit", () => {
  const { workloads, endLease } = createState();
  endLease("neighbour", "sync", 10);
  for (let index = 0; index < 2 * MAX_DURATION_WINDOWS; index += 1) endLease("hostile", `p${index}`, 10);
  expect([...workloads.table.values()].map(({ pipelines }) => pipelines.length)).toEqual([
    1,
    MAX_PIPELINES_PER_WORKLOAD,
  ]);

  for (let index = 0; index < MAX_DURATION_WINDOWS; index += 1) endLease(`t${index}`, "sync", 100);
  expect(2 * workloads.table.size).toBeLessThanOrEqual(MAX_DURATION_WINDOWS);
  expect(workloads.get({ tenantId: "neighbour" })).toBeUndefined();
  expect(workloads.get({ tenantId: `t${MAX_DURATION_WINDOWS - 10_000}` })).toBeDefined();
});

test("among many tenants, short work is sampled unless its tenant is busy", () => {
  const { workloads, endLease } = createState();
  for (let index = 0; index < 2_000; index += 1) endLease(`long-${index}`, "sync", 100);
  for (let index = 0; index < 16_000; index += 1) endLease(`short-${index}`, "sync", 99);
  expect((workloads.table.size - 2_000) / 1_000).toBeCloseTo(1, 1);
  while (workloads.get({ tenantId: "busy" }) === undefined) endLease("busy", "sync", 1);
  for (let index = 0; index < 9; index += 1) endLease("busy", "sync", 1);
  expect(workloads.get({ tenantId: "busy" })!.durations.sampleCount).toBe(10);
});

test("tenants with a single lease displace only each other", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  const run = (tenantId, executionId) => (driver.submit(tenantId, executionId), member.release());
  const listTenantIds = () => [...driver.state.workloads.table.values()].map(({ tenantId }) => tenantId);
  run("returning", "first");
  run("returning", "second");
  driver.submit("waiting", "delayed", { delayMs: 3_600_000 });
  run("waiting", "first");
  for (let index = 0; index < 3 * MAX_TRANSIENT_WORKLOADS; index += 1) run(`once-${index}`, "first");

  expect(listTenantIds().slice(0, 2)).toEqual(["returning", "waiting"]);
  expect(listTenantIds().length).toBeLessThanOrEqual(2 + MAX_TRANSIENT_WORKLOADS);
  expect(listTenantIds()).not.toContain("once-0");

  // Its row was evicted, but its usage shows that it has returned.
  for (let index = 0; !listTenantIds().includes("once-0"); index += 1) run("once-0", `again-${index}`);
  expect(driver.state.workloads.get({ tenantId: "once-0" })!.isTransient).toBeUndefined();
});

test("a trim and an erasure remove the durations of the history that they remove", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  const run = (tenantId, pipeline) => (driver.submit(tenantId, pipeline, { pipeline }), member.release());
  const listNames = () =>
    [...driver.state.workloads.table.values()].flatMap(({ tenantId, pipelines }) =>
      pipelines.map(({ pipeline }) => `${tenantId} ${pipeline}`),
    );
  run("a", "old");
  run("b", "old");
  const { position, hash } = driver.head;
  run("a", "new");
  run("c", "new");
  driver.emitEvent({ type: "HistoryTrimmed", data: { snapshotId: "s", start: { position, hash } } });
  expect(listNames()).toEqual(["a new", "c new"]);
  driver.emitEvent({ type: "TenantErasureRequested", data: { tenantId: "c" } });
  driver.emitEvent({ type: "TenantErased", data: { tenantId: "c" } });
  expect(listNames()).toEqual(["a new"]);
});

test("only a continuing pattern of arrivals has a rate", () => {
  const arrivals = createArrivals();
  const addBurst = (size, at) => {
    recordArrival(arrivals, at, size);
    arrivals.isBurstOpen = false;
  };
  addBurst(1_000, 0);
  expect(getArrivalRate(arrivals, 0)).toBe(0);
  for (let at = 100; at <= 20_000; at += 100) addBurst(2, at);
  expect(getArrivalRate(arrivals, 20_500)).toBe(0.02);
  expect(getArrivalRate(arrivals, 21_000)).toBe(0);
  addBurst(1_000, 20_100);
  expect(getArrivalRate(arrivals, 20_100)).toBe(0);
  for (let at = 20_200; at <= 20_600; at += 100) addBurst(1, at);
  expect(getArrivalRate(arrivals, 20_600)).toBe(0.01);
});
