import { expect, test } from "vitest";
import { createSeededRandom } from "../../../support/seeded-random.ts";
import { Driver } from "../../../support/driver.ts";

const MINUTE_MS = 60_000;
const DAY_MS = 24 * 60 * MINUTE_MS;
const NO_COUNTS = { submitted: 0, started: 0, completed: 0, failed: 0, cancelled: 0, retried: 0 };

const listBuckets = (driver: Driver, range?: "hour" | "day") => driver.sendRequest("activity", { range }).buckets;
const listCoverage = (driver: Driver) =>
  listBuckets(driver).map(({ startUtc, coveredMs }) => `${startUtc.slice(11, 16)} ${coveredMs / 1_000}`);
const listRows = (driver: Driver) => (driver.saveCheckpoint(), [...driver.store.listRows("activity")]);

test("each event is counted in the minute in which it happened", () => {
  const driver = new Driver({ retries: 1, retryBackoffMs: 1_000 });
  for (const id of ["a", "b", "c"]) driver.submit("acme", id);
  driver.sendRequest("cancel", { tenantId: "acme", executionId: "c" });
  driver.advanceTime(MINUTE_MS + 1_000);
  const member = driver.registerProcess("m");
  driver.advanceTime(2_000);
  member.release();
  const failure = { error: { code: "Error", message: "no" } };
  member.release("failed", failure);
  driver.advanceTime(MINUTE_MS);
  member.release("failed", failure);
  driver.sendRequest("retry", { tenantId: "acme", executionId: "b" });
  member.timeOut();

  expect(listBuckets(driver)).toMatchObject([
    { ...NO_COUNTS, startUtc: "2027-01-01T00:00:00.000Z", coveredMs: MINUTE_MS, submitted: 3, cancelled: 1 },
    { ...NO_COUNTS, started: 2, completed: 1, retried: 1, waitedMs: 61_000 + 63_000, maxWaitedMs: 63_000 },
    { ...NO_COUNTS, coveredMs: 3_000, submitted: 1, started: 2, failed: 1, retried: 1 },
  ]);
  expect(listBuckets(driver, "day")).toMatchObject([
    { coveredMs: 123_000, submitted: 4, started: 4, completed: 1, failed: 1, cancelled: 1, retried: 2 },
  ]);
});

test("over days with restarts, the counts equal those of the events, and the rows are bounded", () => {
  const [driver, random] = [new Driver({ leaseTtlMs: DAY_MS }), createSeededRandom(1)];
  const member = driver.registerProcess("m");
  for (let index = 0; index < 900; index += 1) {
    driver.submit("acme", `e${1_000 + index}`);
    driver.advanceTime(random.nextInteger(random.pick([1_000, 15 * MINUTE_MS])));
    member.release();
    if (index % 7 === 0) driver.saveCheckpoint();
    if (index % 50 === 0) driver.restart(random.nextInteger(MINUTE_MS));
    if (index % 170 === 0) driver.restartFromSnapshot();
  }
  const times = driver.listEvents("LeaseReleased").map(({ at }) => +new Date(at));
  expect(times.at(-1)! - times[0]!).toBeGreaterThan(2 * DAY_MS);
  for (const [range, bucketCount] of [["hour", 60] as const, ["day", 96] as const]) {
    const { buckets, bucketMs } = driver.sendRequest("activity", { range });
    expect(buckets).toHaveLength(bucketCount);
    const countEvents = (startAt: number) => times.filter((at) => at >= startAt && at < startAt + bucketMs).length;
    expect(buckets.map(({ completed }) => completed)).toEqual(
      buckets.map(({ startUtc }) => countEvents(Date.parse(startUtc))),
    );
  }
  expect(listRows(driver).length).toBeLessThanOrEqual(60 + 96 + 1);
});

test("an outage is zero, and the period that a restore has lost is a gap", () => {
  const driver = new Driver();
  driver.restart(90_000);
  expect(listCoverage(driver)).toEqual(["00:00 60", "00:01 30"]);
  driver.now += 135_000;
  const backupHead = { position: driver.head.position, hash: driver.head.hash };
  driver.emit({ type: "LedgerRestored", data: { restoreId: "r", backupHead, replacedHead: null, sharedPosition: 0 } });
  driver.restartFromSnapshot();
  driver.advanceTime(25_000);
  expect(listCoverage(driver)).toEqual(["00:00 60", "00:01 30", "00:03 15", "00:04 10"]);
});

test("many imports keep a bounded list of gaps, which errs towards unknown", () => {
  const driver = new Driver();
  for (let index = 0; index < 25; index += 1) {
    driver.restart(MINUTE_MS);
    driver.now += MINUTE_MS;
    driver.emit({ type: "LedgerImported", data: { eventCount: 1 } });
  }
  const knownMinutes = Array.from({ length: 15 }, (_, index) => `00:${20 + 2 * index} 60`);
  expect(listCoverage(driver)).toEqual(knownMinutes);
});

test("a term of rules version 2 counts nothing, and is a gap for the next one", () => {
  const driver = new Driver();
  const rowsBefore = listRows(driver);
  driver.emit({ type: "ControllerElected", data: { controllerId: "old", epoch: "e", rulesVersion: 2 } });
  driver.submit("acme", "a");
  driver.advanceTime(150_000);
  expect([listBuckets(driver), listRows(driver)]).toEqual([[], rowsBefore]);
  driver.restart();
  driver.submit("acme", "b");
  driver.advanceTime(10_000);
  expect(listBuckets(driver)).toMatchObject([
    { startUtc: "2027-01-01T00:02:00.000Z", coveredMs: 10_000, submitted: 1 },
  ]);
});
