import { expect, test } from "vitest";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { listLeasedIds, releaseAll, returnUnstarted, submitMany } from "../../../support/batches.ts";
import { Driver } from "../../../support/driver.ts";

interface Tenant {
  readonly weight: number;
  /** Its queue is refilled to this length after each lease. */
  readonly queueLength: number;
  /** How many executions of each batch start in time. */
  readonly startedCount?: number;
}

/** Runs one lease on each member in turn, and returns each tenant's completed executions for its weight. */
function measureShares(batchSizes: number[], tenants: Record<string, Tenant>, totalCount: number) {
  const weights = Object.entries(tenants).map(([tenantId, { weight }]) => [tenantId, { weight }]);
  const driver = new Driver({ tenants: Object.fromEntries(weights) });
  const counts = new Map<string, number>();
  let submitCount = 0;
  const refill = () => {
    for (const [tenantId, { queueLength }] of Object.entries(tenants)) {
      const count = Math.max(0, queueLength - driver.state.queue.getQueuedCount(tenantId));
      submitMany(driver, tenantId, count, {}, submitCount);
      submitCount += count;
    }
  };
  refill();
  const members = batchSizes.map((maxBatchSize, index) => driver.registerProcess(`m${index}`, { maxBatchSize }));
  for (let turn = 0, completedCount = 0; completedCount < totalCount; turn += 1) {
    refill();
    const member = members[turn % members.length]!;
    const { tenantId } = member.listLeases()[0]!;
    returnUnstarted(member, tenants[tenantId]!.startedCount ?? Infinity);
    const { length } = releaseAll(member);
    counts.set(tenantId, (counts.get(tenantId) ?? 0) + length);
    completedCount += length;
    if (turn % 50 === 25 && driver.saveCheckpoint()) driver.restart();
  }
  return { driver, shares: Object.entries(tenants).map(([tenantId, { weight }]) => counts.get(tenantId)! / weight) };
}

const busy = (weight: number, queueLength = 20) => ({ weight, queueLength });

test.each<[string, number[], Record<string, Tenant>]>([
  ["one tenant always meets the batching member", [8, 1], { a: busy(1), b: busy(1) }],
  ["the weights differ", [8, 1, 3], { a: busy(1), b: busy(3), c: busy(2) }],
  ["a weight exceeds the batch size", [2, 1], { a: busy(10), b: busy(5) }],
  ["each batch empties a tenant's queue", [8], { a: busy(1), b: busy(1, 4), c: busy(1, 8) }],
  ["one tenant's batches are mostly returned", [8, 8], { a: { ...busy(1), startedCount: 1 }, b: busy(1) }],
])("tenants are served in proportion to their weights where %s", async (_, batchSizes, tenants) => {
  const { driver, shares } = measureShares(batchSizes, tenants, 900);
  expect(Math.min(...shares) / Math.max(...shares)).toBeGreaterThan(0.88);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("a tenant waits a round for each further execution of its batch, and the queue shows that", () => {
  const driver = new Driver();
  for (const tenantId of ["a", "b", "c"]) submitMany(driver, tenantId, 6);
  const batching = driver.registerProcess("m", { maxBatchSize: 3 });
  releaseAll(batching);
  expect(listLeasedIds(batching)).toEqual(["b0", "b1", "b2"]);
  returnUnstarted(batching, 1);
  const single = driver.registerProcess("n");
  for (let count = 0; count < 7; count += 1) {
    const { entries } = driver.sendRequest("queue", {});
    const next = entries.find((entry) => entry.positionInTenant === 1 && entry.tenantsAheadInRotation === 0);
    single.release();
    expect(single.getRunningId()).toBe(next!.executionId);
  }
  expect(driver.listGrantedIds().slice(6)).toEqual(["c0", "b1", "c1", "b2", "c2", "a3", "b3", "c3"]);
});

test("batches that no other tenant waits for cost nothing later", () => {
  const driver = new Driver();
  submitMany(driver, "a", 4);
  const member = driver.registerProcess("m", { maxBatchSize: 4 });
  driver.sendRequest("pause", {});
  releaseAll(member);
  for (const tenantId of ["a", "b"]) submitMany(driver, tenantId, 1, {}, 10);
  driver.sendRequest("unpause", {});
  expect(listLeasedIds(member)).toEqual(["a10"]);
});

test("under fair share a batch is one running lease", async () => {
  const driver = new Driver({ scheduling: "fair-share" });
  for (const tenantId of ["a", "b"]) submitMany(driver, tenantId, 10);
  driver.registerProcess("m", { maxBatchSize: 4 });
  driver.restartFromSnapshot();
  const tenantIds = ["n", "o", "p"].map((id) => driver.registerProcess(id).listLeases()[0]!.tenantId);
  expect(tenantIds).toEqual(["b", "a", "b"]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});
