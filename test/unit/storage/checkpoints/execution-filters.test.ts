import { expect, test } from "vitest";
import { createExecution } from "../../../../projections/executions.ts";
import { PoolState } from "../../../../projections/pool-state.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { IN_MEMORY } from "../../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { createSeededRandom } from "../../../support/seeded-random.ts";

const NO_FILTER = { tenantId: undefined, status: undefined, since: undefined, until: undefined, afterPosition: 0 };

/** Stores finished executions. Each one's submit time is its position. */
function createStore(rows) {
  const store = new CheckpointStore(IN_MEMORY);
  const state = new PoolState(store);
  for (const { position, status = "completed", ...fields } of rows) {
    const data = { tenantId: "acme", executionId: `e${position}`, pipeline: "p", executionClass: 1, ...fields };
    state.indexExecution({ ...createExecution(data, undefined, { position, at: position }), status });
  }
  store.save(state, { position: rows.at(-1).position, hash: "h" });
  return store;
}

test("every combination of filters, in both orders, lists what a full scan does", () => {
  const random = createSeededRandom("filters");
  const pick = (...values) => random.pick(values);
  // The values repeat across fields and tenants, and one needs JSON escapes.
  const pickFields = (...absent) => ({
    tenantId: pick("acme", "acme", "zeta", ...absent),
    status: pick("completed", "completed", "failed", ...absent),
    pipeline: pick("a", "a", "ab", 'é"\\', ...absent),
    instance: pick("a", "b", undefined, ...absent),
    parentExecutionId: pick("a", "ab", undefined, ...absent),
  });
  let position = 0;
  const rows = Array.from({ length: 1_200 }, (_, index) => ({
    position: (position += index % 300 === 299 ? 100_000 : pick(1, 2, 90)),
    ...pickFields(),
  }));
  rows.push({ ...rows[0], position: ++position, tenantId: "solo", instance: "only", parentExecutionId: "only" });
  const store = createStore(rows);
  let matchCount = 0;
  for (let round = 0; round < 600; round += 1) {
    const fields = pickFields(undefined, undefined, undefined, undefined, undefined, undefined, undefined, "only");
    if (fields.status === "only") fields.status = "cancelled";
    const [since, until, after] = [0, 1, 2].map(() => pick(undefined, undefined, undefined, pick(...rows).position));
    const isNewestFirst = pick(true, false);
    const expected = rows
      .filter((row) => Object.entries(fields).every(([name, value]) => (value ?? row[name]) === row[name]))
      .map((row) => row.position)
      .filter((each) => each >= (since ?? 0) && each < (until ?? Infinity))
      .filter((each) => after === undefined || (isNewestFirst ? each < after : each > after));
    const filter = { ...fields, since, until, isNewestFirst, afterPosition: after ?? 0 };
    const listed = [...store.listExecutions(filter)].flatMap((each) => (typeof each === "number" ? [] : each.position));
    expect(listed, JSON.stringify(filter)).toEqual(isNewestFirst ? expected.toReversed() : expected);
    matchCount += listed.length;
  }
  expect(matchCount).toBeGreaterThan(10_000);
  expect([...store.checkRows()].length).toBeGreaterThan(0);
});

test("an instance or a parent is found without a scan, and any other scan reports its progress", () => {
  const store = createStore([
    { position: 1, instance: "crm", parentExecutionId: "sync" },
    ...Array.from({ length: 3_200 }, (_, index) => ({ position: 2 + index, instance: `other-${index}` })),
    ...Array.from({ length: 320 }, (_, index) => ({ position: 4_000 + index, tenantId: "zeta", instance: "crm" })),
    { position: 900_000 },
  ]);
  const listSteps = (filter) => [...store.listExecutions({ ...NO_FILTER, ...filter })];
  for (const filter of [
    { tenantId: "acme", instance: "crm" },
    { tenantId: "acme", parentExecutionId: "sync" },
    { parentExecutionId: "sync" },
  ])
    expect(listSteps({ ...filter, isNewestFirst: true })).toMatchObject([{ position: 1 }]);
  expect(listSteps({ instance: "none" })).toEqual([]);
  expect(listSteps({ pipeline: "none" }).length).toBeGreaterThan(100);
  expect(listSteps({ tenantId: "zeta", instance: "crm", status: "failed" }).length).toBeGreaterThanOrEqual(10);
});
