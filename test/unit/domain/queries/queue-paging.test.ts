import * as fc from "fast-check";
import { expect, test, vi } from "vitest";
import { LISTING_IDLE_TIMEOUT_MS, ListingCache } from "../../../../src/domain/queries/listing-cache.ts";
import { QUEUE_SNAPSHOT } from "../../../../src/domain/queries/queue.ts";
import { Driver } from "../../../support/driver.ts";

const getIds = (entries) => entries.map(({ executionId }) => executionId);
const compareEntries = (a, b) =>
  a.tenantsAheadInRotation - b.tenantsAheadInRotation || a.positionInTenant - b.positionInTenant;

function readPages(driver, query, betweenPages = () => {}) {
  const pages = [];
  let after = query.after ?? null;
  do {
    const page = driver.sendRequest("queue", { ...query, after });
    pages.push(page.entries);
    after = page.next;
    betweenPages();
  } while (after !== null);
  return pages;
}

function createBacklog(tenantCount, entriesPerTenant) {
  const driver = new Driver();
  for (let tenant = 0; tenant < tenantCount; tenant += 1) {
    for (let index = 0; index < entriesPerTenant; index += 1) driver.submit(`t${tenant}`, `t${tenant}-${index}`);
  }
  return driver;
}

test("each entry that waits throughout is listed once, under grants, pauses, caps, cancels and class changes", async () => {
  const tenantId = fc.constantFrom("a", "b", "c", "d");
  const submission = fc.record({
    tenantId,
    poolKey: fc.constantFrom(undefined, undefined, "k"),
    executionClass: fc.integer({ min: 0, max: 2 }),
    hasDedupeKey: fc.boolean(),
  });
  const action = fc.record({
    kind: fc.constantFrom("release", "release", "pause", "unpause", "cancel", "promote", "submit"),
    index: fc.nat(),
  });
  const filter = fc.record({
    tenantId: fc.constantFrom(undefined, undefined, "a"),
    poolKey: fc.constantFrom(undefined, undefined, "k"),
    after: fc.constantFrom(null, QUEUE_SNAPSHOT),
    limit: fc.integer({ min: 1, max: 9 }),
  });
  let checkedCount = 0;
  const property = fc.property(
    fc.array(submission, { minLength: 30, maxLength: 60 }),
    fc.array(action, { minLength: 40, maxLength: 80 }),
    filter,
    (submissions, actions, query) => {
      const driver = new Driver();
      driver.sendRequest("configure", { tenants: { b: { maxConcurrent: 1 }, c: { weight: 2 } } });
      submissions.forEach(({ tenantId, hasDedupeKey, ...work }, index) =>
        driver.submit(tenantId, `e${index}`, { ...work, dedupeKey: hasDedupeKey ? `d${index}` : undefined }),
      );
      const members = [driver.registerProcess("m1"), driver.registerProcess("m2", { poolKey: "k" })];
      const listWaiting = () =>
        getIds(
          driver
            .sendRequest("queue", { ...query, after: null, limit: 10_000 })
            .entries.filter((entry) => entry.leasedOnMemberId === null),
        );
      const waitingBefore = new Set(listWaiting());
      const pending = actions.entries();
      const pages = readPages(driver, query, () => {
        for (const [step, { kind, index }] of pending.take(3).toArray()) {
          const target = index % submissions.length;
          const { tenantId, poolKey } = submissions[target];
          if (kind === "release" && members[index % 2].getRunningId()) members[index % 2].release();
          if (kind === "pause" || kind === "unpause") driver.sendRequest(kind, { tenantId });
          if (kind === "cancel") driver.sendRequest("cancel", { tenantId, executionId: `e${target}` });
          if (kind === "submit") driver.submit(tenantId, `new${step}`, { executionClass: 0 });
          if (kind === "promote")
            driver.submit(tenantId, `new${step}`, { poolKey, dedupeKey: `d${target}`, executionClass: -1 });
        }
      });

      const listedIds = getIds(pages.flat());
      const expected = listWaiting().filter((id) => waitingBefore.has(id));
      expect(listedIds).toEqual(expect.arrayContaining(expected));
      expect(new Set(listedIds).size).toBe(listedIds.length);
      for (const sorted of query.after === null ? pages : [pages.flat()]) {
        expect(sorted).toEqual(sorted.toSorted(compareEntries));
      }
      checkedCount += expected.length;
    },
  );
  await fc.assert(property, { seed: 20270108, numRuns: 150 });
  expect(checkedCount).toBeGreaterThan(1_000);
});

test("a retried request for a page returns the same page, and an entry that has left is omitted", () => {
  const driver = createBacklog(3, 4);
  const { next } = driver.sendRequest("queue", { limit: 4 });
  const second = driver.sendRequest("queue", { limit: 4, after: next });
  driver.sendRequest("pause", { tenantId: "t1" });
  expect(driver.sendRequest("queue", { limit: 4, after: next })).toEqual(second);
  driver.sendRequest("cancel", { tenantId: "t2", executionId: "t2-1" });
  expect(getIds(driver.sendRequest("queue", { after: second.next }).entries)).toEqual(["t2-0", "t2-2", "t2-3"]);
});

test("another controller continues a listing only if the listed entries are still the front of the queue", () => {
  const original = createBacklog(3, 4);
  const first = original.sendRequest("queue", { limit: 3 });
  const second = original.sendRequest("queue", { limit: 3, after: first.next });
  const remaining = original.sendRequest("queue", { after: second.next }).entries;
  expect(remaining).toHaveLength(6);
  expect(createBacklog(3, 4).sendRequest("queue", { limit: 3, after: first.next }).entries).toEqual(second.entries);
  expect(createBacklog(3, 4).sendRequest("queue", { after: second.next }).entries).toEqual(remaining);

  const changed = createBacklog(3, 4);
  changed.sendRequest("pause", { tenantId: "t0" });
  expect(() => changed.sendRequest("queue", { after: second.next })).toThrow(/start again without `after`/);
});

test("a tenant's request with an operator's cursor lists none of the other tenants' entries", () => {
  const driver = createBacklog(3, 4);
  const { next } = driver.sendRequest("queue", { limit: 2, after: QUEUE_SNAPSHOT });
  expect(getIds(driver.sendRequest("queue", { tenantId: "t0", after: next }).entries)).toEqual(["t0-2", "t0-3"]);
  expect(() => driver.sendRequest("queue", { tenantId: "t1", after: next })).toThrow(/start again/);
});

test("a first page, and each page after the second, visit only the tenant queues that they return", () => {
  const driver = new Driver();
  for (let index = 0; index < 500; index += 1) driver.submit(`t${index}`, "e", { poolKey: `k${index}` });
  const getRing = vi.spyOn(driver.state.queue.rings.routingTables, "get");
  const first = driver.sendRequest("queue", { limit: 10 });
  expect(getRing.mock.calls.length).toBeLessThan(20);
  const second = driver.sendRequest("queue", { limit: 10, after: first.next });
  getRing.mockClear();
  expect(driver.sendRequest("queue", { limit: 10, after: second.next }).entries).toHaveLength(10);
  expect(getRing.mock.calls.length).toBeLessThan(20);
});

test("the cache evicts from the tenant that uses the most, and expires idle listings", () => {
  const cache = new ListingCache(100);
  cache.set("light", "1", { byteCount: 10 }, 0);
  cache.set("light", "2", { byteCount: 10 }, 0);
  for (let index = 0; index < 10; index += 1) cache.set("heavy", `${index}`, { byteCount: 30 }, 0);
  const isCached = (tenantId, key, now = 0) => cache.get(tenantId, key, now) !== undefined;
  expect(["7", "8", "9"].map((key) => isCached("heavy", key))).toEqual([false, true, true]);
  expect(isCached("light", "1", LISTING_IDLE_TIMEOUT_MS)).toBe(true);
  expect(isCached("light", "2", LISTING_IDLE_TIMEOUT_MS + 1)).toBe(false);
  expect(isCached("light", "1", LISTING_IDLE_TIMEOUT_MS + 1)).toBe(true);
});

test("pages of tenants and of members continue in order while entries are added and removed", () => {
  const driver = new Driver();
  driver.sendRequest("configure", {
    tenants: { d: { weight: 2 }, a: { weight: 2 }, c: { weight: 2 }, e: { weight: 2 } },
  });
  for (const tenantId of ["c", "b", "f", "g"]) driver.sendRequest("pause", { tenantId });
  const tenants = driver.sendRequest("tenants", { limit: 2 });
  driver.sendRequest("configure", { tenants: { a: null, e: null } });
  driver.sendRequest("unpause", { tenantId: "f" });
  const laterTenants = driver.sendRequest("tenants", { after: tenants.next }).entries;
  expect([...tenants.entries, ...laterTenants].map(({ tenantId }) => tenantId).join("")).toBe("abcdg");

  for (const processId of ["q", "p", "r"]) driver.registerProcess(processId, { slots: 2 });
  const members = driver.sendRequest("members", { limit: 3 });
  driver.registerProcess("o");
  driver.registerProcess("r", { incarnation: "second", slots: 1 });
  const laterMembers = driver.sendRequest("members", { after: members.next }).entries;
  expect([...members.entries, ...laterMembers].map(({ processId }) => processId).join("")).toBe("ppqqr");
});

test("a listing continues when a pool that was idle for hours becomes busy", () => {
  const driver = createBacklog(3, 2);
  const { next } = driver.sendRequest("queue", { limit: 2 });
  driver.advanceTime(10 * LISTING_IDLE_TIMEOUT_MS);
  driver.sendRequest("pause", { tenantId: "t0" });
  expect(getIds(driver.sendRequest("queue", { after: next }).entries)).toEqual(["t1-0", "t1-1", "t2-0", "t2-1"]);
});
