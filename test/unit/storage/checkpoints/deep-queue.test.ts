// In a deep queue, executions are evicted to the store and a tenant queue keeps only references. No result may change.
import * as fc from "fast-check";
import { expect, test, vi } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { isCorruptStoreError } from "../../../../src/storage/checkpoints/store.ts";
import type { PendingResult } from "../../../../src/server/controller/reads/query.ts";
import { LongPolls } from "../../../../src/server/controller/reads/long-polls.ts";
import type { RawJson } from "../../../../src/protocol/json.ts";
import { systemClock } from "../../../../src/platform/clock.ts";
import { getRunnableWaitSeconds } from "../../../../src/server/metrics/pool-key-gauges.ts";
import { getDemand } from "../../../../src/domain/queries/demand.ts";
import { getRotation } from "../../../../src/domain/queries/rotation.ts";
import { Driver } from "../../../support/driver.ts";
import { runSteps, arbitraryRoutedSteps, arbitrarySteps } from "../../../support/histories.ts";

function disableCache(driver: Driver) {
  driver.cacheLimitBytes = 0;
}

const listResidency = ({ state }: Driver) =>
  [...state.queue.table.values()]
    .flatMap(({ pipelineQueues }) => [...pipelineQueues.values()])
    .flatMap(({ items }) => [...items].map((item) => typeof item === "object"));

test.for([
  ["staged", (driver: Driver) => driver.store.stage(driver.state, Infinity)],
  ["saved", (driver: Driver) => driver.saveCheckpoint()],
] as const)(
  "with queued work %s after every step, all decisions and query results stay the same",
  async ([mode, evict]) => {
    let evictedCount = 0;
    const property = fc.property(fc.oneof(arbitrarySteps(80), arbitraryRoutedSteps(80)), (steps) => {
      // Staged rows are uncommitted, so a real restart would not see them.
      const history = steps.filter(({ kind }) => mode === "saved" || kind !== "restart");
      const run = (isDeep: boolean) => {
        const queryResults: unknown[] = [];
        const { driver, refs } = runSteps(history, (each) => {
          if (isDeep) {
            disableCache(each);
            evict(each);
            evictedCount += listResidency(each).filter((isResident) => !isResident).length;
          }
          queryResults.push(
            each.sendRequest("queue", {}),
            getRotation(each.state),
            getDemand(each.state, each.now),
            getRunnableWaitSeconds(each.state, each.now),
          );
        });
        const executions = refs.map(({ tenantId, executionId }) => driver.getExecution(tenantId, executionId));
        return { queryResults, executions, events: driver.history, listing: driver.sendRequest("executions", {}) };
      };
      expect(run(true)).toEqual(run(false));
    });
    await fc.assert(property, { seed: 20270105, numRuns: 40 });
    expect(evictedCount).toBeGreaterThan(1_000);
  },
);

function createWithCheckpointedExecution(fields = {}) {
  const driver = new Driver();
  disableCache(driver);
  driver.submit("acme", "e", fields);
  driver.saveCheckpoint();
  return driver;
}

test("a long poll for the result of an evicted execution is resumed", () => {
  const driver = createWithCheckpointedExecution();
  expect(listResidency(driver)).toEqual([false]);
  const longPolls = new LongPolls(driver.state, { ...systemClock, setTimer: () => () => {} });
  const refs = [{ tenantId: "acme", executionId: "e" }];
  const resume = vi.fn();
  (longPolls.pollResults(refs, 1_000) as PendingResult).start(resume);
  driver.registerProcess("m").release("completed", { output: 7 });
  longPolls.notifyOutcomes(driver.listEvents("LeaseReleased"), 0);
  expect(resume.mock.calls).toEqual([[undefined]]);
  expect(JSON.parse((longPolls.pollResults(refs, 0) as RawJson).text).finished).toMatchObject([{ output: 7 }]);
});

test.for([{ instance: "i" }, { dedupeKey: "k" }, { executionClass: 7 }])("work with %o stays in memory", (fields) => {
  expect(listResidency(createWithCheckpointedExecution(fields))).toEqual([true]);
});

test("a large queue is evicted as it grows and after a restart, and its inputs are read back intact", () => {
  const driver = new Driver();
  const large = "é".repeat(5_000);
  for (let index = 0; index < 26_000; index += 1) driver.submit("acme", `e${index}`);
  driver.submit("zeta", "large", { input: large });
  driver.saveCheckpoint();
  expect(listResidency(driver).filter(Boolean)).toEqual([]);
  driver.restart();
  expect(listResidency(driver).slice(25_984)).toEqual(Array(17).fill(false));
  const { grants } = driver.registerProcess("m", { slots: 2 }).sendRequest("heartbeat", { leases: [] });
  expect(grants).toMatchObject([{ executionId: "e0" }, { executionId: "large", input: large }]);
});

test.for([1, 5, 100])("with %i tenants, only the next few grants are prefetched, in batches", (tenantCount) => {
  const driver = new Driver();
  disableCache(driver);
  const ids = Array.from({ length: 300 }, (_, index) => `e${index}`);
  ids.forEach((id, index) => driver.submit(`t${index % tenantCount}`, id));
  driver.saveCheckpoint();
  const reads = vi.spyOn(driver.store, "getQueuedExecutions");
  const member = driver.registerProcess("m");
  for (const executionId of ids) {
    expect(member.listLeases()).toMatchObject([{ executionId }]);
    expect(listResidency(driver).filter(Boolean).length).toBeLessThan(64);
    member.release();
  }
  expect(reads.mock.calls.length).toBeLessThanOrEqual(10);
});

test("a stored row that is in no tenant queue is reported as corruption of the store, not of the ledger", () => {
  const driver = createWithCheckpointedExecution();
  const stored = driver.store.getExecution("acme", "e")!;
  expect(() => new PoolState().executions.resolveStoredRow(stored)).toThrow(expect.toSatisfy(isCorruptStoreError));
  expect(() => driver.store.getQueuedExecutions([stored.position, stored.position + 1])).toThrow(
    expect.toSatisfy(isCorruptStoreError),
  );
});
