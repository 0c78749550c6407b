import { expect, test } from "vitest";
import type { Fields } from "../../../../src/protocol/operations.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";

/** Keeps each tenant in `jobMsByTenant` busy on `slots` members, and measures member time. */
function createLoad(slots: number, jobMsByTenant: Record<string, number>, config: Fields<"configure"> = {}) {
  const driver = new Driver({ scheduling: "fair-share", leaseTtlMs: 86_400_000, ...config });
  let submitCount = 0;
  const submitBacklogs = () => {
    for (const tenantId of Object.keys(jobMsByTenant))
      while (driver.state.getWaitingCount(tenantId) <= slots) driver.submit(tenantId, `e${100_000 + ++submitCount}`);
  };
  submitBacklogs();
  const member = driver.registerProcess("m", { slots });
  const getEndTime = ({ grantedAt, tenantId }) => grantedAt + jobMsByTenant[tenantId]!;

  /** Returns each tenant's fraction of the member time in the next `durationMs`. */
  function runFor(durationMs: number) {
    const shares = Object.fromEntries(Object.keys(jobMsByTenant).map((tenantId) => [tenantId, 0]));
    for (const endAt = driver.now + durationMs; driver.now < endAt;) {
      submitBacklogs();
      const leases = member.listLeases().sort((a, b) => getEndTime(a) - getEndTime(b));
      expect(leases).toHaveLength(slots);
      const elapsedMs = Math.min(getEndTime(leases[0]!), endAt) - driver.now;
      for (const { tenantId } of leases) shares[tenantId]! += elapsedMs / slots / durationMs;
      driver.advanceTime(elapsedMs);
      if (getEndTime(leases[0]!) === driver.now) member.release("completed", { token: leases[0]!.token });
    }
    return shares;
  }
  return { driver, member, runFor };
}

test.each([
  { slots: 1, weight: 1, expected: 0.5 },
  { slots: 3, weight: 1, expected: 0.5 },
  { slots: 4, weight: 1, expected: 0.5 },
  { slots: 1, weight: 3, expected: 0.75 },
  { slots: 2, weight: 3, expected: 0.75 },
  { slots: 3, weight: 10, expected: 0.909 },
  { slots: 4, weight: 3, expected: 0.75 },
  { slots: 4, weight: 2, expected: 0.667 },
])("on $slots members, a tenant of weight $weight with jobs 50 times as long gets $expected", async (options) => {
  const { slots, weight, expected } = options;
  const { driver, runFor } = createLoad(slots, { long: 5_000, short: 100 }, { tenants: { long: { weight } } });
  expect(Math.abs(runFor(slots === 1 ? 80_000 : 40_000).long! - expected)).toBeLessThan(0.05);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("a lone tenant uses the whole pool, and owes nothing for it when another arrives", () => {
  const jobMsByTenant: Record<string, number> = { first: 60_000 };
  const { driver, runFor } = createLoad(1, jobMsByTenant);
  expect(runFor(6_000_000).first).toBeCloseTo(1);
  jobMsByTenant.second = 20_000;
  driver.restartFromSnapshot();
  expect(Math.abs(runFor(1_200_000).first! - 0.5)).toBeLessThan(0.06);
});

test("a tenant that submits one job at a time is charged as if it had a backlog", () => {
  const driver = new Driver({ scheduling: "fair-share" });
  for (let index = 0; index < 20; index += 1) driver.submit("short", `short-${index}`);
  driver.submit("long", "long-1");
  const member = driver.registerProcess("m");
  while (member.getRunningId() !== "long-1") member.release();
  driver.advanceTime(1_000);
  member.release();
  driver.submit("long", "long-2");
  let shortCount = 0;
  for (; member.getRunningId() !== "long-2"; shortCount += 1) {
    driver.advanceTime(100);
    member.release();
  }
  expect(shortCount).toBe(10);
});

test("switching to fair share counts the leases that are running, and switching back removes its rows", async () => {
  const { driver, runFor } = createLoad(4, { long: 5_000, short: 100 }, { scheduling: "round-robin" });
  expect(runFor(12_000).long).toBeGreaterThan(0.9);
  driver.sendRequest("configure", { scheduling: "fair-share" });
  expect(driver.sendRequest("rotation", {}).seats.map(({ tenantId }) => tenantId)).toEqual(["short", "long"]);
  runFor(5_000);
  expect(runFor(10_000).long).toBeCloseTo(0.5);
  driver.sendRequest("configure", { scheduling: null });
  const { table, clocks } = driver.state.queue.rings.shares;
  expect([table.size, clocks.size]).toEqual([0, 0]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("the account of a tenant that has been idle for an hour is removed", async () => {
  const driver = new Driver({ scheduling: "fair-share" });
  const member = driver.registerProcess("m");
  for (const tenantId of ["a", "b", "c", "a"]) {
    driver.submit(tenantId, `e${driver.now}`);
    driver.advanceTime(500);
    member.release();
    driver.advanceTime(2_000_000);
  }
  expect(Array.from(driver.state.queue.rings.shares.table.values(), ({ tenantId }) => tenantId)).toEqual(["c", "a"]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});
