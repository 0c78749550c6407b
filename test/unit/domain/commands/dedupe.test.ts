import { expect, test } from "vitest";
import { Driver } from "../../../support/driver.ts";

const DEDUPE = { dedupeKey: "shop" };
const listQueuedIds = (driver: Driver) => driver.sendRequest("queue", {}).entries.map(({ executionId }) => executionId);

test("five submits with one dedupeKey create one execution, and raise its priority class", () => {
  const driver = new Driver();
  driver.submit("acme", "older");
  driver.submit("acme", "nightly", DEDUPE);
  const results = [1, 2, 3, 4, 5].map((n) => driver.submit("acme", `click-${n}`, { ...DEDUPE, executionClass: 0 }));
  expect(results).toEqual(Array(5).fill({ tenantId: "acme", executionId: "nightly", duplicate: true }));
  expect(listQueuedIds(driver)).toEqual(["nightly", "older"]);
  driver.submit("acme", "batch-again", DEDUPE);
  expect(driver.getExecution("acme", "nightly").executionClass).toBe(0);
  expect(driver.submit("acme", "nightly", DEDUPE).duplicate).toBe(true);
});

test("a deduplicated submit keeps the tenant's ring position, and is accepted by a full queue", () => {
  const driver = new Driver({ tenants: { acme: { maxQueued: 1 } } });
  driver.submit("acme", "a", DEDUPE);
  driver.submit("zeta", "z", DEDUPE);
  driver.submit("acme", "click", { ...DEDUPE, executionClass: 0 });
  expect(listQueuedIds(driver)).toEqual(["a", "z"]);
});

test("a submit is not merged into running work, which may have read its source already", () => {
  const driver = new Driver();
  driver.registerProcess("m");
  driver.submit("acme", "running", DEDUPE);
  expect(driver.submit("acme", "next", DEDUPE)).toMatchObject({ executionId: "next", duplicate: false });
});

test("a retry of a deduplicated submit creates no execution, even after the work has run and a restart", () => {
  const driver = new Driver();
  driver.submit("acme", "first", DEDUPE);
  driver.submit("acme", "click", DEDUPE);
  driver.registerProcess("m").release();
  driver.saveCheckpoint();
  driver.restart();
  expect(driver.submit("acme", "click", DEDUPE).executionId).toBe("first");
  expect(driver.listEvents("ExecutionQueued")).toHaveLength(1);
});

test("a deduplicated submit makes delayed work due, but does not shorten a backoff", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "later", { ...DEDUPE, delayMs: 60_000 });
  driver.submit("acme", "click", DEDUPE);
  driver.advanceTime(0);
  member.release("returned", { delayMs: 60_000 });
  driver.submit("acme", "click-2", DEDUPE);
  driver.advanceTime(0);
  expect(driver.getExecution("acme", "later")).toMatchObject({ status: "scheduled", attempts: 1 });
});

test("held work that becomes interactive displaces batch work of its instance", () => {
  const driver = new Driver();
  driver.submit("acme", "backfill", { instance: "shop" });
  driver.submit("acme", "held", { ...DEDUPE, instance: "shop" });
  driver.submit("acme", "click", { ...DEDUPE, instance: "shop", executionClass: 0 });
  expect(listQueuedIds(driver)).toEqual(["held"]);
});
