import { expect, test } from "vitest";
import { Driver, catchRejection } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

/** `a1` is an execution of tenant `a`. */
function submitAll(driver: Driver, ids: string, fields = {}) {
  for (const id of ids.split(" ")) driver.submit(id[0]!, id, fields);
}

function runAll(driver: Driver, member = driver.registerProcess("m")) {
  while (member.getRunningId()) member.release();
  return driver.listGrantedIds().join(" ");
}

function formatPositions(driver: Driver) {
  const { entries } = driver.sendRequest("queue", {});
  return entries.map((each) => `${each.executionId}:${each.tenantsAheadInRotation}:${each.positionInTenant}`).join(" ");
}

test("tenants are served round-robin in arrival order, regardless of their backlogs", () => {
  const driver = new Driver();
  submitAll(driver, "z1 z2 z3 z4 a1 k1 k2");
  expect(formatPositions(driver)).toBe("z1:0:1 z2:0:2 z3:0:3 z4:0:4 a1:1:1 k1:2:1 k2:2:2");
  expect(runAll(driver)).toBe("z1 a1 k1 z2 k2 z3 z4");
});

test("a tenant that submits one item at a time cannot make the rotation skip another", () => {
  const driver = new Driver();
  for (let index = 0; index < 30; index += 1) submitAll(driver, `a${index} z${index}`);
  driver.submit("m", "m0");
  const member = driver.registerProcess("only");
  for (let index = 1; index < 60; index += 1) {
    if (member.getRunningId()!.startsWith("m")) driver.submit("m", `m${index}`);
    member.release();
  }
  expect(
    driver
      .listGrantedIds()
      .map((id) => id[0])
      .join(""),
  ).toBe("azm".repeat(20));
});

test("a queue entry has exactly the documented fields, and leased work comes first with both positions at 0", () => {
  const driver = new Driver({ leaseTtlMs: 60_000 });
  driver.submit("a", "a1", { pipelineName: "Orders" });
  driver.advanceTime(1_000);
  driver.submit("b", "b1", { executionClass: 0 });
  driver.registerProcess("m");
  expect(driver.sendRequest("queue", {})).toEqual({
    next: null,
    entries: [
      {
        executionId: "a1",
        borrowerTenantId: "a",
        pipelineRtId: "sync",
        pipelineName: "Orders",
        executionClass: 1,
        queuedAtUtc: "2027-01-01T00:00:00.000Z",
        positionInTenant: 0,
        tenantsAheadInRotation: 0,
        leasedOnMemberId: "m",
        leaseExpiresAtUtc: "2027-01-01T00:01:01.000Z",
      },
      {
        executionId: "b1",
        borrowerTenantId: "b",
        pipelineRtId: "sync",
        pipelineName: null,
        executionClass: 0,
        queuedAtUtc: "2027-01-01T00:00:01.000Z",
        positionInTenant: 1,
        tenantsAheadInRotation: 0,
        leasedOnMemberId: null,
        leaseExpiresAtUtc: null,
      },
    ],
  });
});

test("within a tenant, work is ordered by executionClass, for any value, and then by age", () => {
  const driver = new Driver();
  for (const [index, executionClass] of [10, 1, 0, 2, -3, undefined, 0].entries()) {
    driver.submit("a", `a${index}`, { executionClass });
  }
  expect(driver.sendRequest("queue", {}).entries.map((each) => each.executionClass)).toEqual([-3, 0, 0, 1, 1, 2, 10]);
  expect(runAll(driver)).toBe("a4 a2 a6 a1 a5 a3 a0");
});

test("class has no effect across tenants", () => {
  const driver = new Driver();
  submitAll(driver, "a1 a2");
  submitAll(driver, "b1 b2", { executionClass: 0 });
  expect(runAll(driver)).toBe("a1 b1 a2 b2");
});

test("a weight allows that many consecutive grants, and a restart between them changes nothing", () => {
  const driver = new Driver({ tenants: { a: { weight: 3 } } });
  submitAll(driver, "a1 a2 a3 a4 a5 b1 b2 b3");
  const member = driver.registerProcess("m");
  member.release();
  driver.saveCheckpoint();
  driver.restart();
  expect(runAll(driver, member)).toBe("a1 a2 a3 b1 a4 a5 b2 b3");
});

test("a tenant at its cap counts the whole ring as ahead, and rejoins at the back", () => {
  const driver = new Driver({ tenants: { a: { maxConcurrent: 1, weight: 5 } } });
  submitAll(driver, "a1 a2 b1 b2 c1");
  const member = driver.registerProcess("m");
  expect(formatPositions(driver)).toBe("a1:0:0 b1:0:1 b2:0:2 c1:1:1 a2:2:1");
  expect(runAll(driver, member)).toBe("a1 b1 c1 a2 b2");
});

test("a capped tenant with 10,000 queued executions does not block another tenant's work", () => {
  const driver = new Driver({ tenants: { a: { maxConcurrent: 1 } } });
  const [first, second] = [driver.registerProcess("m"), driver.registerProcess("n")];
  for (let index = 0; index <= 10_000; index += 1) driver.submit("a", `a${index}`);
  driver.submit("b", "b1");
  expect([second.getRunningId(), first.getRunningId()]).toEqual(["a0", "b1"]);
  expect(driver.getExecution("a", "a10000")).toMatchObject({ positionInTenant: 10_000, tenantsAheadInRotation: 0 });
});

test.for<[string, (driver: Driver, member: DrivenProcess) => unknown]>([
  ["failure", (_, member) => member.release("failed")],
  ["expiry", (driver) => driver.advanceTime(1_000)],
  [
    "an interrupt",
    (driver, member) => [
      driver.sendRequest("interrupt", { tenantId: "a", executionId: "a1" }),
      member.release("failed"),
    ],
  ],
  ["a member timeout", (_, member) => member.timeOut()],
  ["supersession", (driver, member) => [driver.registerProcess(member.id), member.timeOut()]],
])("at cap 1, the next item starts when a lease ends by %s", ([, endLease]) => {
  const driver = new Driver({ leaseTtlMs: 1_000, maxLostLeases: 1, tenants: { a: { maxConcurrent: 1 } } });
  submitAll(driver, "a1 a2 a3");
  const member = driver.registerProcess("m");
  driver.registerProcess("spare", { slots: 2 });
  expect(driver.listGrantedIds()).toEqual(["a1"]);
  endLease(driver, member);
  expect(driver.listGrantedIds()).toEqual(["a1", "a2"]);
});

test("a change of cap takes effect at once, and revokes no lease", () => {
  const driver = new Driver({ tenants: { a: { maxConcurrent: 0 } } });
  const member = driver.registerProcess("m", { slots: 4 });
  submitAll(driver, "a1 a2 a3 a4 a5");
  const setCap = (maxConcurrent: number | null) => {
    driver.sendRequest("configure", { tenants: { a: { maxConcurrent } } });
    return member.listLeases().length;
  };
  expect([setCap(0), setCap(2), setCap(1)]).toEqual([0, 2, 2]);
  member.release();
  expect([setCap(1), setCap(null)]).toEqual([1, 4]);
});

test("each pool key has a ring of its own, and work runs only on members with the same key", () => {
  const driver = new Driver();
  submitAll(driver, "a1 b1", { poolKey: "k" });
  submitAll(driver, "b2 a2");
  expect(formatPositions(driver)).toBe("b2:0:1 a1:0:1 a2:1:1 b1:1:1");
  expect(driver.registerProcess("other", { poolKey: "x" }).getRunningId()).toBeUndefined();
  expect(runAll(driver)).toBe("b2 a2");
  expect(runAll(driver, driver.registerProcess("keyed", { poolKey: "k" }))).toBe("b2 a2 a1 b1");
});

test("a cap counts a tenant's leases under all pool keys together", () => {
  const driver = new Driver({ tenants: { a: { maxConcurrent: 1 } } });
  const [plain, keyed] = [driver.registerProcess("m"), driver.registerProcess("n", { poolKey: "k" })];
  driver.submit("a", "a1");
  driver.submit("a", "a2", { poolKey: "k" });
  expect(keyed.getRunningId()).toBeUndefined();
  plain.release();
  expect(keyed.getRunningId()).toBe("a2");
});

test("a member whose configuration differs from the live ones under its pool key is rejected", () => {
  const driver = new Driver();
  const first = driver.registerProcess("m", { poolKey: "k", configDigest: "one" });
  const registerOther = () => driver.registerProcess("n", { poolKey: "k", configDigest: "two" });
  expect(catchRejection(registerOther)?.code).toBe("pool_key_conflict");
  first.sendRequest("leave", {});
  expect(catchRejection(registerOther)).toBeUndefined();
});
