// Executions that are written ahead of a checkpoint are evicted from memory. No query result may change.
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { createExecution } from "../../../../projections/executions.ts";
import { PoolState } from "../../../../projections/pool-state.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { IN_MEMORY } from "../../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { Driver, catchRejection, replayEvents } from "../../../support/driver.ts";
import { runSteps, arbitrarySteps } from "../../../support/histories.ts";
import { createTempDir } from "../../../support/temp-dir.ts";

const NO_FILTER = { tenantId: undefined, status: undefined, since: undefined, until: undefined, afterPosition: 0 };

function openStore(path: string, options = {}) {
  const store = new CheckpointStore(path, options);
  onTestFinished(() => store.close());
  return store;
}

test("any mix of staging and checkpoints produces the same store as a plain replay", async () => {
  const arbitraryActions = fc.array(fc.constantFrom("nothing", "stage one", "stage all", "save"), {
    minLength: 1,
    maxLength: 9,
  });
  const property = fc.property(arbitrarySteps(100), arbitraryActions, (history, actions) => {
    const { driver } = runSteps(history);
    const store = new CheckpointStore(IN_MEMORY);
    const state = new PoolState(store);
    for (const event of driver.history) {
      replayEvents(state, driver.history, event.position);
      const action = actions[event.position % actions.length];
      if (action === "save") store.save(state, event);
      else if (action !== "nothing") store.stage(state, action === "stage one" ? 1 : Infinity);
    }
    store.save(state, driver.head);
    driver.saveCheckpoint();
    expect([...store.listEntries()]).toEqual([...driver.store.listEntries()]);
    store.close();
  });
  await fc.assert(property, { seed: 20270104, numRuns: 60 });
});

test("staged work can be read, deduplicated and retried, and large inputs are read back intact", () => {
  const driver = new Driver();
  const input = "é".repeat(5_000);
  const member = driver.registerProcess("m");
  driver.submit("acme", "done", { input });
  member.release("completed", { output: 1 });
  driver.submit("acme", "broken", { input });
  member.release("failed");
  driver.store.stage(driver.state, Infinity);
  expect(driver.state.executions.changed.size).toBe(0);

  expect(driver.getExecution("acme", "done")).toMatchObject({ status: "completed", output: 1 });
  expect(driver.submit("acme", "done", { input })).toMatchObject({ duplicate: true });
  expect(catchRejection(() => driver.submit("acme", "done", { input: "other" }))?.code).toBe("execution_conflict");
  expect(driver.sendRequest("retry", { tenantId: "acme", executionId: "broken" })).toBe("retried");
  driver.saveCheckpoint();
  expect(member.sendRequest("heartbeat", { leases: [] }).grants).toMatchObject([{ executionId: "broken", input }]);
});

test("staged rows are invisible to other connections, and a crash leaves the previous checkpoint", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "e");
  const savedHead = driver.head;
  member.release();
  const path = join(createTempDir(), "store.db");
  const store = openStore(path);
  const state = replayEvents(new PoolState(store), driver.history, savedHead.position);
  store.save(state, savedHead);
  store.stage(replayEvents(state, driver.history), Infinity);
  expect(store.getExecution("acme", "e")?.status).toBe("completed");
  expect(openStore(path, { isReadOnly: true }).getExecution("acme", "e")?.status).toBe("leased");
  store.close();
  expect(openStore(path).getExecution("acme", "e")?.status).toBe("leased");
});

test("tenants that use the same id keep their own executions, in memory and through a checkpoint", () => {
  const driver = new Driver();
  const tenants = ["a", "b", "c", "d"];
  const getStatuses = () => tenants.map((tenantId) => driver.getExecution(tenantId, "job").status);
  for (const tenantId of tenants) driver.submit(tenantId, "job", { delayMs: tenantId === "d" ? 1_000 : 0 });
  const member = driver.registerProcess("m");
  driver.saveCheckpoint();
  expect(getStatuses()).toEqual(["leased", "queued", "queued", "scheduled"]);
  expect(driver.getExecution("c", "job").tenantsAheadInRotation).toBe(1);
  driver.sendRequest("cancel", { tenantId: "b", executionId: "job" });
  member.release();
  expect(getStatuses()).toEqual(["completed", "cancelled", "leased", "scheduled"]);
  driver.saveCheckpoint();
  expect(getStatuses()).toEqual(["completed", "cancelled", "leased", "scheduled"]);
});

test("a tenant's executions are listed in order across the spans of the index", () => {
  const store = openStore(IN_MEMORY);
  const state = new PoolState(store);
  const positions = [1, 65_535, 65_536, 65_537, 200_000, 200_001, 400_000];
  for (const [index, position] of positions.entries()) {
    for (const [offset, tenantId] of ["acme", "zeta"].entries()) {
      const data = {
        tenantId,
        executionId: `e${position}`,
        pipeline: "p",
        executionClass: 1,
        status: "queued" as const,
      };
      const metadata = { position: position + offset * 1_000, at: position, correlationId: "c" };
      state.indexExecution({
        ...createExecution(data, undefined, metadata),
        status: index % 2 === 0 ? "completed" : "failed",
      });
    }
  }
  store.save(state, { position: 500_000, hash: "h" });
  const listPositions = (filter: object) =>
    [...store.listExecutions({ ...NO_FILTER, tenantId: "acme", ...filter })].flatMap((each) =>
      typeof each === "number" ? [] : each.position,
    );
  expect(listPositions({})).toEqual(positions);
  expect(listPositions({ afterPosition: 65_536 })).toEqual([65_537, 200_000, 200_001, 400_000]);
  expect(listPositions({ status: "completed" })).toEqual([1, 65_536, 200_000, 400_000]);
  expect(listPositions({ status: "failed" })).toEqual([65_535, 65_537, 200_001]);
});
