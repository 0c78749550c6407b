import { expect, test } from "vitest";
import type { Fields } from "../../../../src/protocol/operations.ts";
import { catchRejection, Driver } from "../../../support/driver.ts";
import { EDGE_CASE_IDS } from "../../../support/edge-case-ids.ts";

const HOUR_MS = 3_600_000;

function listTenantIds(driver: Driver, query: Fields<"tenantSummaries">) {
  const tenantIds: string[] = [];
  let after: string | null = null;
  do {
    const page: any = driver.sendRequest("tenantSummaries", { ...query, after });
    tenantIds.push(...page.entries.map(({ tenantId }: any) => tenantId));
    after = page.next;
  } while (after !== null);
  return tenantIds;
}

test("a tenant is listed for its work, schedule, settings, pause or recent member time", () => {
  const driver = new Driver({ leaseTtlMs: 9 * HOUR_MS, tenants: { configured: { weight: 3 } } });
  const member = driver.registerProcess("m");
  for (const tenantId of ["forgotten", "finished"]) {
    driver.submit(tenantId, "e");
    driver.advanceTime(3_000);
    member.release();
    driver.advanceTime(HOUR_MS);
    driver.saveCheckpoint();
  }
  driver.submit("running", "e");
  driver.submit("queued", "e", { input: "abc" });
  driver.submit("queued", "later", { delayMs: HOUR_MS });
  driver.sendRequest("pause", { tenantId: "paused" });
  const submit = { pipeline: "sync" };
  driver.sendRequest("ensureSchedule", { tenantId: "scheduled", scheduleId: "s", everyMs: HOUR_MS, submit });

  expect(driver.sendRequest("tenantSummaries", {})).toMatchObject({
    entries: [
      { tenantId: "configured", weight: 3, overrides: ["weight"], backlog: 0, memberMs: 0 },
      { tenantId: "finished", weight: 1, overrides: [], memberMs: 3_000 },
      { tenantId: "paused", isPaused: true, blockedBy: "tenant_paused" },
      { tenantId: "queued", backlog: 2, queued: 1, backlogBytes: 5, leased: 0, blockedBy: null },
      { tenantId: "running", backlog: 0, leased: 1 },
      { tenantId: "scheduled", backlog: 0 },
    ],
    next: null,
    matchCount: 6,
    tenantCount: 6,
    memberTime: { sinceUtc: "2027-01-01T01:00:00.000Z", totalMs: 3_000 },
  });
  driver.advanceTime(4_000);
  expect(driver.sendRequest("tenantSummaries", { order: "memberTime", search: "IN" })).toMatchObject({
    entries: [
      { tenantId: "running", memberMs: 4_000 },
      { tenantId: "finished", memberMs: 3_000 },
    ],
    matchCount: 2,
    tenantCount: 6,
    memberTime: { totalMs: 7_000 },
  });
});

test("pages of each order list thousands of tenants once, with member time from memory and from the store", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  const tenants = Array.from({ length: 1_100 }, (_, index) => ({
    tenantId: `t${index}`,
    backlog: index % 3,
    memberMs: index % 7,
  }));
  for (const [index, { tenantId, memberMs }] of tenants.entries()) {
    driver.submit(tenantId, "first");
    driver.advanceTime(memberMs);
    member.release();
    if (index % 300 === 0) driver.saveCheckpoint();
  }
  driver.sendRequest("pause", {});
  for (const { tenantId, backlog } of tenants)
    for (let index = 0; index < backlog; index += 1) driver.submit(tenantId, `e${index}`);

  const byId = tenants.toSorted((a, b) => (a.tenantId < b.tenantId ? -1 : 1));
  for (const [order, expected] of [
    ["id", byId],
    ["backlog", byId.toSorted((a, b) => b.backlog - a.backlog)],
    ["memberTime", byId.toSorted((a, b) => b.memberMs - a.memberMs)],
  ] as const)
    expect(listTenantIds(driver, { order, limit: 275 })).toEqual(expected.map(({ tenantId }) => tenantId));
  const { entries, memberTime } = driver.sendRequest("tenantSummaries", { limit: 10_000 });
  expect(entries).toMatchObject(byId);
  expect(memberTime.totalMs).toBe(tenants.reduce((sum, { memberMs }) => sum + memberMs, 0));
});

test("an exact match is first, and is not repeated", () => {
  const driver = new Driver();
  for (const tenantId of ["a-b", "a-b", "b", "c-b"]) driver.submit(tenantId, `e${driver.history.length}`);
  expect(listTenantIds(driver, { search: "b", order: "backlog", limit: 1 })).toEqual(["b", "a-b", "c-b"]);
});

test("any id can end a page, and other cursors and callers are rejected", () => {
  const driver = new Driver();
  for (const tenantId of EDGE_CASE_IDS) driver.submit(tenantId, "e");
  expect(listTenantIds(driver, { limit: 1 })).toEqual(EDGE_CASE_IDS.toSorted());
  expect(catchRejection(() => driver.sendRequest("tenantSummaries", { after: "x" }))?.code).toBe("invalid_request");
  for (const name of ["tenantSummaries", "instances", "activity", "storage"] as const)
    expect(catchRejection(() => driver.sendRequest(name, {}, { kind: "tenant", id: "a" }))?.code).toBe("forbidden");
});
