import * as fc from "fast-check";
import { expect, test } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { getQueuePositions } from "../../../../src/domain/queries/queue-order.ts";
import type { Fields } from "../../../../src/protocol/operations.ts";
import type { QueueEntry } from "../../../../src/protocol/results.ts";
import { replayEvents } from "../../../support/driver.ts";
import type { Driver } from "../../../support/driver.ts";
import { runSteps, POOL_KEYS, arbitraryRoutedSteps, arbitrarySteps, TENANTS } from "../../../support/histories.ts";

const PROPERTY_OPTIONS = { seed: 20270101, numRuns: 150 };

function listQueue(driver: Driver, query: Fields<"queue"> = { limit: 10_000 }) {
  const entries: QueueEntry[] = [];
  let after: string | null = null;
  do {
    const page = driver.sendRequest("queue", { ...query, after });
    entries.push(...page.entries);
    after = page.next;
  } while (after !== null);
  return entries;
}

function listWaiting(driver: Driver, poolKey: string | undefined) {
  return listQueue(driver).filter(
    (entry) =>
      entry.leasedOnMemberId === null &&
      driver.getExecution(entry.borrowerTenantId, entry.executionId).poolKey === (poolKey ?? null),
  );
}

/** A ring that is created later then starts in the reported order. */
function drainMembers(driver: Driver) {
  driver.sendRequest("configure", { scheduling: "round-robin" });
  for (const { memberId } of driver.sendRequest("members", {}).entries)
    driver.sendRequest("drain", { memberId, reason: "test" });
}

test("at weight 1 without caps, the reported positions predict the order of every grant", async () => {
  let maxLength = 0;
  const property = fc.property(arbitrarySteps(70), fc.constantFrom(...POOL_KEYS), (history, poolKey) => {
    // Held work that is admitted when its instance becomes free would change the order.
    const withoutInstances = history.map((step) =>
      step.kind === "submit" ? { ...step, work: { ...step.work, instance: undefined } } : step,
    );
    const { driver } = runSteps(withoutInstances);
    drainMembers(driver);
    driver.sendRequest("configure", { tenants: Object.fromEntries(TENANTS.map((tenantId) => [tenantId, null])) });
    const predicted = listWaiting(driver, poolKey)
      .sort((a, b) => a.positionInTenant - b.positionInTenant || a.tenantsAheadInRotation - b.tenantsAheadInRotation)
      .map(({ executionId }) => executionId);

    const grantCountBefore = driver.listGrantedIds().length;
    const member = driver.registerProcess("fresh", { poolKey, slots: 2 });
    while (member.getRunningId()) member.release();
    expect(driver.listGrantedIds().slice(grantCountBefore)).toEqual(predicted);
    maxLength = Math.max(maxLength, predicted.length);
  });
  await fc.assert(property, PROPERTY_OPTIONS);
  expect(maxLength).toBeGreaterThan(12);
});

test("with weights, caps and instances, the next grant is the entry that has nothing ahead of it", async () => {
  let grantCount = 0;
  const property = fc.property(arbitrarySteps(50), fc.constantFrom(...POOL_KEYS), (history, poolKey) => {
    const { driver } = runSteps(history);
    drainMembers(driver);
    for (let round = 0; round < 6; round += 1) {
      const leased = listQueue(driver).filter((entry) => entry.leasedOnMemberId !== null);
      const isCapped = ({ borrowerTenantId }: QueueEntry) =>
        leased.filter((entry) => entry.borrowerTenantId === borrowerTenantId).length >=
        (driver.state.settings.getTenantSettings(borrowerTenantId).maxConcurrent ?? Infinity);
      const [predicted, ...others] = listWaiting(driver, poolKey).filter(
        (entry) => entry.positionInTenant === 1 && entry.tenantsAheadInRotation === 0 && !isCapped(entry),
      );
      expect(others).toEqual([]);

      const member = driver.registerProcess(`fresh-${round}`, { poolKey });
      expect(member.getRunningId()).toBe(predicted?.executionId);
      if (predicted === undefined) {
        expect(listWaiting(driver, poolKey).filter((entry) => !isCapped(entry))).toEqual([]);
        break;
      }
      grantCount += 1;
      if (round % 2 === 0) member.release("completed", { drainReason: "test" });
    }
  });
  await fc.assert(property, PROPERTY_OPTIONS);
  expect(grantCount).toBeGreaterThan(PROPERTY_OPTIONS.numRuns);
});

test("in either scheduling mode, with any kinds of member, every grant is of an entry that had nothing ahead of it", async () => {
  let grantCount = 0;
  const property = fc.property(arbitraryRoutedSteps(80), (history) => {
    const { driver } = runSteps(history);
    for (const { position, data } of driver.listEvents("LeaseGranted")) {
      const state = replayEvents(new PoolState(), driver.history, position - 1);
      const execution = state.executions.get(data.tenantId, data.executionId)!;
      expect(getQueuePositions(state.queue, execution)).toEqual({ positionInTenant: 1, tenantsAhead: 0 });
      grantCount += 1;
    }
  });
  await fc.assert(property, { ...PROPERTY_OPTIONS, numRuns: 30 });
  expect(grantCount).toBeGreaterThan(100);
});

test("the queue listing is the same at any page size, is in the documented order, and matches each execution's position", async () => {
  const filter = fc.record({
    tenantId: fc.constantFrom(undefined, undefined, ...TENANTS),
    poolKey: fc.constantFrom(undefined, ...POOL_KEYS),
  });
  const property = fc.property(arbitrarySteps(70), filter, fc.integer({ min: 2, max: 9 }), (history, query, limit) => {
    const { driver, refs } = runSteps(history);
    const allEntries = listQueue(driver, { ...query, limit: 10_000 });
    expect(listQueue(driver, { ...query, limit })).toEqual(allEntries);
    expect(listQueue(driver, { ...query, limit: 1 })).toEqual(allEntries);
    expect(allEntries).toEqual(
      allEntries.toSorted(
        (a, b) => a.tenantsAheadInRotation - b.tenantsAheadInRotation || a.positionInTenant - b.positionInTenant,
      ),
    );

    const formatPositions = (entries: any[]) =>
      entries.map((each) => `${each.executionId} ${each.positionInTenant} ${each.tenantsAheadInRotation}`).sort();
    const expected = refs
      .map((ref) => driver.sendRequest("execution", ref))
      .filter(({ status }) => status === "queued" || status === "leased")
      .filter((each) => (query.tenantId ?? each.tenantId) === each.tenantId)
      .filter((each) => (query.poolKey ?? each.poolKey) === each.poolKey);
    expect(formatPositions(allEntries)).toEqual(formatPositions(expected));
  });
  await fc.assert(property, PROPERTY_OPTIONS);
});
