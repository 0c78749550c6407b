import { describe, expect, test } from "vitest";
import { Driver } from "../../../support/driver.ts";
import { getMedian, runTrial } from "../../../support/estimate-trial.ts";
import { createSeededRandom } from "../../../support/seeded-random.ts";

const MODES = ["round-robin", "fair-share"] as const;

/** Runs one execution of each `[tenantId, pipeline, durationMs]`, and leaves no member. */
function createDriver(samples, config = {}) {
  const driver = new Driver(config);
  const member = driver.registerProcess("warm-up");
  for (const [index, [tenantId, pipeline, durationMs]] of samples.entries()) {
    driver.submit(tenantId, `sample-${index}`, { pipeline });
    driver.advanceTime(durationMs);
    member.release();
  }
  member.timeOut();
  return driver;
}

function submitAll(driver: Driver, tenantId: string, count: number, pipeline = "sync") {
  for (let index = 0; index < count; index += 1) driver.submit(tenantId, `${pipeline}-${index}`, { pipeline });
}

function getWaitMs(driver: Driver, tenantId: string, executionId: string) {
  const { estimatedStartAtUtc } = driver.getExecution(tenantId, executionId);
  return estimatedStartAtUtc && Date.parse(estimatedStartAtUtc) - driver.now;
}

/** The level of the fluid model is solved to about 1%. */
function expectWait(driver: Driver, tenantId: string, executionId: string, expectedMs: number, tolerance = 0.03) {
  expect(getWaitMs(driver, tenantId, executionId)).toSatisfy(
    (waitMs) => waitMs !== null && Math.abs(waitMs - expectedMs) <= tolerance * expectedMs,
    `a wait of about ${expectedMs} ms`,
  );
}

test("there is no estimate without durations, without a member, during a pause, or for work that is not queued", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m", { pipelines: [{ name: "sync" }] });
  submitAll(driver, "a", 4);
  expect(getWaitMs(driver, "a", "sync-2")).toBeNull();
  driver.advanceTime(1_000);
  member.release();
  expectWait(driver, "a", "sync-2", 1_000);

  driver.submit("a", "unrouted", { pipeline: "report" });
  driver.submit("a", "delayed", { delayMs: 1_000 });
  for (const id of ["sync-0", "sync-1", "unrouted", "delayed"]) expect(getWaitMs(driver, "a", id), id).toBeNull();
  for (const scope of [{}, { tenantId: "a" }]) {
    driver.sendRequest("pause", scope);
    expect(getWaitMs(driver, "a", "sync-2")).toBeNull();
    driver.sendRequest("unpause", scope);
  }
  expectWait(driver, "a", "sync-3", 2_000);
  driver.sendRequest("configure", { tenants: { a: { maxConcurrent: 0 } } });
  expect(getWaitMs(driver, "a", "sync-2")).toBeNull();
});

test("only explain adds the estimate to a queue entry, and it equals that of the execution", () => {
  const driver = createDriver([["a", "sync", 1_000]]);
  driver.registerProcess("m");
  submitAll(driver, "a", 3);
  for (const entry of driver.sendRequest("queue", {}).entries) expect(Object.keys(entry)).toHaveLength(10);
  const expected = [null, ...[1_000, 2_000].map((waitMs) => new Date(driver.now + waitMs).toISOString())];
  const { entries } = driver.sendRequest("queue", { explain: true });
  const listTimes = (results) => results.map(({ estimatedStartAtUtc }) => estimatedStartAtUtc);
  expect(listTimes(entries)).toEqual(
    listTimes(entries.map(({ executionId }) => driver.getExecution("a", executionId))),
  );
  expect(listTimes(entries).slice(0, 2)).toEqual(expected.slice(0, 2));
});

test("the estimate counts down while a lease runs, and stays in the future once that lease is overdue", () => {
  const driver = createDriver([["a", "sync", 1_000]]);
  driver.registerProcess("m");
  submitAll(driver, "a", 2);
  driver.advanceTime(700);
  expectWait(driver, "a", "sync-1", 300);
  driver.advanceTime(60_000);
  expect(getWaitMs(driver, "a", "sync-1")).toBeGreaterThan(10_000);
});

test("durations fall back from the pipeline to the tenant and to the pool, never to another tenant's pipeline", () => {
  const driver = createDriver([
    ["a", "short", 100],
    ["a", "long", 5_000],
    ["b", "secret", 900],
  ]);
  driver.registerProcess("m");
  submitAll(driver, "a", 2, "short");
  for (const pipeline of ["long", "secret", "last"]) submitAll(driver, "a", 1, pipeline);
  expectWait(driver, "a", "long-0", 200);
  expectWait(driver, "a", "secret-0", 5_200);
  expectWait(driver, "a", "last-0", 5_200 + 2_550);

  const other = createDriver([["a", "sync", 1_000]]);
  other.registerProcess("m");
  submitAll(other, "new", 6);
  expectWait(other, "new", "sync-5", 5_000);
});

test.each([
  ["round-robin", 1, 30 * 5_100],
  ["round-robin", 3, 10 * 5_300],
  ["fair-share", 1, 2 * 100 * 300],
] as const)("under %s, short jobs of weight %i wait for their share of long ones", (scheduling, weight, expectedMs) => {
  const samples = [
    ["long", "sync", 5_000],
    ["short", "sync", 100],
  ];
  const driver = createDriver(samples, { tenants: { short: { weight } } });
  driver.sendRequest("configure", { scheduling });
  submitAll(driver, "long", 50);
  submitAll(driver, "short", 301);
  driver.registerProcess("m");
  expectWait(driver, "short", scheduling === "fair-share" ? "sync-300" : "sync-30", expectedMs + 5_000);
});

test.each(MODES)("under %s, a bulk submit and a paused tenant delay others only by what will run", (scheduling) => {
  const driver = createDriver([["a", "sync", 1_000]], { scheduling });
  driver.sendRequest("pause", { tenantId: "paused" });
  submitAll(driver, "paused", 100);
  submitAll(driver, "a", 10);
  submitAll(driver, "b", 101);
  driver.registerProcess("m", { slots: 2 });
  expectWait(driver, "b", "sync-100", 55_000);
});

test("a cap and a rate limit bound the estimate although members are idle", () => {
  const tenants = { capped: { maxConcurrent: 2 }, limited: { rateLimit: { max: 3, perMs: 60_000 } } };
  const driver = createDriver([["a", "sync", 1_000]], { tenants });
  driver.registerProcess("m", { slots: 16 });
  submitAll(driver, "capped", 11);
  submitAll(driver, "limited", 10);
  expectWait(driver, "capped", "sync-2", 1_000);
  expectWait(driver, "capped", "sync-10", 5_000, 0.06);
  expectWait(driver, "limited", "sync-5", 60_000);
  expectWait(driver, "limited", "sync-9", 180_000);
});

test("every kind of member that takes the pipeline counts", () => {
  const driver = createDriver([["a", "sync", 1_000]]);
  for (let index = 0; index < 10; index += 1)
    driver.registerProcess(`m${index}`, { pipelines: [{ name: "sync" }, { name: `other-${index}` }] });
  submitAll(driver, "a", 211);
  expectWait(driver, "a", "sync-210", 21_000);
});

test("a tenant with more pipelines than are read still gets an estimate from its whole queue", () => {
  const driver = createDriver([["a", "sync", 1_000]]);
  driver.registerProcess("m");
  for (let index = 0; index <= 100; index += 1) submitAll(driver, "a", 1, `p${index}`);
  expectWait(driver, "a", "p100-0", 100_000);
});

test.each(MODES)("under %s, a reused model serves a tenant that has joined since", (scheduling) => {
  const driver = createDriver([["a", "sync", 1_000]], { scheduling });
  driver.registerProcess("m");
  for (let index = 0; index < 300; index += 1) submitAll(driver, `t${index}`, 1);
  expectWait(driver, "t200", "sync-0", 200_000);
  submitAll(driver, "late", 11);
  expectWait(driver, "late", "sync-0", 300_000);
  driver.advanceTime(100);
  expectWait(driver, "late", "sync-10", 310_000, 0.2);
});

test.each(["restart", "restartFromSnapshot"] as const)("estimates are the same after %s", (method) => {
  const driver = createDriver([
    ["a", "sync", 1_000],
    ["b", "sync", 70],
    ["b", "sync", 10],
  ]);
  driver.registerProcess("m", { slots: 2 });
  for (const tenantId of ["a", "b"]) submitAll(driver, tenantId, 5);
  const { entries } = driver.sendRequest("queue", { explain: true });
  expect(entries.filter(({ estimatedStartAtUtc }) => estimatedStartAtUtc)).toHaveLength(8);
  driver.saveCheckpoint();
  driver[method]();
  expect(driver.sendRequest("queue", { explain: true }).entries).toEqual(entries);
});

describe.each(MODES)("under %s, the median error is at most 25%", (scheduling) => {
  const repeat = (length, create) => Array.from({ length }, (_, index) => create(index));
  const declare = (slots, ...names) => ({ slots, pipelines: names.map((name) => ({ name })) });
  const fourSlots = [{ slots: 4 }];
  test.each([
    ["mixed durations", fourSlots, [1_000, 20].map((durationMs) => ({ durationMs, depth: 12 }))],
    ["weights", fourSlots, [1, 2, 5].map((weight) => ({ durationMs: 200, depth: 15, settings: { weight } }))],
    ["shallow queues that refill", fourSlots, repeat(7, (index) => ({ durationMs: 200, depth: index ? 2 : 30 }))],
    [
      "random arrivals",
      fourSlots,
      [{ durationMs: 200, depth: 100 }, ...repeat(4, () => ({ durationMs: 200, gapMs: 400 }))],
    ],
    [
      "two kinds of member",
      [declare(4, "a"), declare(2, "a", "b")],
      ["a", "b", "a"].map((pipeline) => ({ durationMs: 300, depth: 15, pipeline })),
    ],
    ["batches", [{ slots: 3, maxBatchSize: 4, maxBatchMs: 9_000 }], repeat(4, () => ({ durationMs: 200, depth: 30 }))],
  ])("with %s", (name, members, tenants) => {
    const random = createSeededRandom(name);
    // The reads are further apart than most waits, so their errors are independent.
    const timing = { scaleDuration: (fraction) => 0.5 + fraction, warmUpMs: 8_000, readCount: 16, readGapMs: 4_000 };
    const errors = runTrial({ scheduling, members, tenants, ...timing }, () => random.nextInteger(1e6) / 1e6).flat();
    expect(errors.length).toBeGreaterThan(100);
    expect(errors).not.toContain(NaN);
    expect(getMedian(errors.map(Math.abs))).toBeLessThanOrEqual(0.25);
  });
});
