// The periodic checkpoint that a leader requests every two seconds.
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, onTestFinished, test } from "vitest";
import { MemoryBudget } from "../../../../src/storage/checkpoints/memory-budget.ts";
import { Replica, StoreRebuiltError } from "../../../../src/storage/checkpoints/replica.ts";
import { publishRebuiltStore } from "../../../../src/storage/checkpoints/swap.ts";
import { assembleCommits } from "../../../support/records.ts";
import { IN_MEMORY } from "../../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "../../../../src/storage/ledger/sqlite/sqlite-ledger.ts";
import { Driver } from "../../../support/driver.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

/** Loads a replica with one unsaved submit from each of `tenantCount` tenants. */
async function loadUnsavedReplica(tenantCount: number, fields = {}, memory?: MemoryBudget) {
  const driver = new Driver();
  for (let index = 0; index < tenantCount; index += 1) driver.submit(`t${index}`, "e", fields);
  const options = { ledger: new SqliteLedger(IN_MEMORY), pool: "etl", path: join(createTempDir(), "store.db") };
  await options.ledger.append("etl", ...assembleCommits(driver.history));
  const replica = await Replica.load({ ...options, memory });
  onTestFinished(() => replica.close());
  return { replica, options };
}

test.for([
  [10, 1, [true]],
  [2_100, 1, [false, false, true]],
  [10, 249, [true]],
  [10, 1_000, [false, false, false, false, true]],
] as const)(
  "with %i tenants and %i pools, a checkpoint is saved at these calls: %j",
  async ([tenantCount, poolCount, expected]) => {
    const { replica } = await loadUnsavedReplica(tenantCount);
    const savedFlags = expected.map(
      () => (replica.saveSoon(poolCount), replica.store.savedPosition === replica.head.position),
    );
    expect(savedFlags).toEqual(expected);
  },
);

test("a rebuilt store is detected while the previous checkpoint is still being written", async () => {
  const { replica, options } = await loadUnsavedReplica(1, { input: "é".repeat(200_000) });
  const lock = new DatabaseSync(options.path, { timeout: 5_000 });
  lock.exec("BEGIN IMMEDIATE");
  onTestFinished(() => lock.close());
  replica.saveSoon();
  const rebuiltPath = `${options.path}.side`;
  (await Replica.replay({ ...options, path: rebuiltPath })).close();
  publishRebuiltStore(rebuiltPath, options.path);

  replica.saveSoon();
  expect(replica.store.isWriting).toBe(true);
  expect(() => replica.saveIfDue()).toThrow(StoreRebuiltError);
});

test("unsaved content counts at its heap size, which one character outside Latin-1 doubles", async () => {
  const measureRatio = async (firstCharacter: string) => {
    const memory = new MemoryBudget(256 * 2 ** 20);
    await loadUnsavedReplica(1, { input: firstCharacter.padEnd(100_000, ".") }, memory);
    return memory.getUnsavedRatio(Infinity);
  };
  expect((await measureRatio("€")) / (await measureRatio("."))).toBeCloseTo(2, 1);
});

test("the limit on unsaved changes grows with the heap that an empty controller leaves free", () => {
  const [small, large] = [64, 96].map((heapMib) => {
    const memory = new MemoryBudget(heapMib * 2 ** 20);
    memory.addUnsaved(1_000);
    return memory.getUnsavedRatio(1_000);
  });
  expect(small! / large!).toBeCloseTo(2);
});
