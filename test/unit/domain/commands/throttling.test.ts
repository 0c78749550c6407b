import { expect, test } from "vitest";
import { Driver, catchRejection } from "../../../support/driver.ts";

function submitAll(driver: Driver, ...ids: string[]) {
  for (const id of ids) driver.submit(id[0]!, id);
}

const explainQueue = (driver: Driver) =>
  driver
    .sendRequest("queue", { explain: true })
    .entries.map((each) => [each.executionId, each.tenantsAheadInRotation, each.blockedBy]);

test("a paused tenant leaves the ring, reports blockedBy, and rejoins at the back, across a restart", () => {
  const driver = new Driver();
  submitAll(driver, "a1", "b1", "c1");
  driver.sendRequest("pause", { tenantId: "a", reason: "their API is down" });
  driver.saveCheckpoint();
  driver.restart();
  expect(explainQueue(driver)).toEqual([
    ["b1", 0, "no_member"],
    ["c1", 1, "no_member"],
    ["a1", 2, "tenant_paused"],
  ]);
  expect(driver.sendRequest("queue", {}).entries[2]).not.toHaveProperty("blockedBy");
  expect(driver.sendRequest("tenants", {}).entries).toMatchObject([{ tenantId: "a", isPaused: true }]);
  const member = driver.registerProcess("m");
  member.release();
  member.release();
  expect(driver.listGrantedIds()).toEqual(["b1", "c1"]);
  driver.sendRequest("unpause", { tenantId: "a" });
  expect(member.getRunningId()).toBe("a1");
});

test("a paused pool grants nothing, keeps its order, and lets running work end", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  submitAll(driver, "a1", "b1", "a2");
  driver.sendRequest("pause", {});
  member.release();
  expect(explainQueue(driver)).toEqual([
    ["b1", 0, "pool_paused"],
    ["a2", 1, "pool_paused"],
  ]);
  expect(driver.sendRequest("demand", {}).queued).toBe(0);
  driver.sendRequest("unpause", {});
  expect(driver.listGrantedIds()).toEqual(["a1", "b1"]);
});

test("no window contains more grants than the rate limit, and others are served meanwhile", () => {
  const driver = new Driver({ tenants: { a: { rateLimit: { max: 3, perMs: 1_000 } } } });
  submitAll(driver, ...Array.from({ length: 12 }, (_, n) => `a${n}`), "b1");
  const member = driver.registerProcess("m");
  for (let step = 0; step < 40; step += 1) {
    if (member.getRunningId()) member.release();
    if (step === 5) expect(driver.getExecution("a", "a11").blockedBy).toBe("rate_limited");
    if (step === 6) driver.saveCheckpoint();
    if (step % 7 === 0) driver.restart();
    driver.advanceTime(100);
  }
  const times = driver
    .listEvents("LeaseGranted")
    .flatMap(({ at, data }) => (data.tenantId === "a" ? [Date.parse(at)] : []));
  expect(times).toHaveLength(12);
  expect(times.slice(3).map((time, index) => time - times[index]!)).toEqual(Array(9).fill(1_000));
  expect(driver.listGrantedIds()[1]).toBe("b1");
});

test("removing a rate limit unblocks the tenant before the window ends", () => {
  const driver = new Driver({ tenantDefaults: { rateLimit: { max: 1, perMs: 3_600_000 } } });
  submitAll(driver, "a1", "a2");
  driver.registerProcess("m").release();
  driver.sendRequest("configure", { tenantDefaults: { rateLimit: null } });
  driver.advanceTime(0);
  expect(driver.listGrantedIds()).toEqual(["a1", "a2"]);
});

test("pool-wide defaults apply at once to every tenant without a setting of its own", () => {
  const driver = new Driver({
    tenants: { b: { maxConcurrent: 2 } },
    tenantDefaults: { maxConcurrent: 1, maxQueued: 3 },
  });
  submitAll(driver, "a1", "a2", "a3", "b1", "b2", "b3");
  expect(catchRejection(() => driver.submit("b", "b4"))?.code).toBe("queue_full");
  driver.registerProcess("m", { slots: 6 });
  expect(driver.listGrantedIds()).toEqual(["a1", "b1", "b2"]);
  driver.saveCheckpoint();
  driver.restart();
  driver.sendRequest("configure", { tenantDefaults: null });
  expect(driver.listGrantedIds()).toEqual(["a1", "b1", "b2", "a2", "a3"]);
});

test("the backoff doubles up to maxRetryBackoffMs, plus jitter", () => {
  const driver = new Driver({ retries: 4, retryBackoffMs: 100, maxRetryBackoffMs: 300, retryJitter: 0.5 });
  const member = driver.registerProcess("m");
  driver.submit("a", "a1");
  for (let attempt = 0; attempt < 4; attempt += 1) {
    member.release("failed");
    driver.advanceTime(1_000);
  }
  expect(driver.listEvents("LeaseReleased").map(({ data }) => data.delayMs)).toEqual([125, 250, 375, 375]);
});
