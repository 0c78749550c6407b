import { expect, test, vi } from "vitest";
import { PageBuilder } from "../../../../src/domain/queries/page.ts";
import { listExecutionEntries } from "../../../../src/domain/queries/stored.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";

const PIPELINE_COUNT = 2_000;

/** Tenant `a` has one execution of each of `PIPELINE_COUNT` pipelines. */
function createPool(config = {}) {
  const driver = new Driver(config);
  for (let index = 0; index < PIPELINE_COUNT; index += 1) driver.submit("a", `e${index}`, { pipeline: `p${index}` });
  return driver;
}

test.each(["round-robin", "fair-share"])(
  "under %s, a kind of member comes and goes without visiting the pipelines that no kind declares",
  async (scheduling) => {
    const driver = createPool({ scheduling });
    const pipelineQueue = driver.state.queue.getPipelineQueue({ tenantId: "a", pipeline: "p1000" })!;
    const { ringEntries, pipeline } = pipelineQueue;
    const getRingEntries = vi.fn(() => ringEntries);
    const getPipeline = vi.fn(() => pipeline);
    Object.defineProperties(pipelineQueue, { ringEntries: { get: getRingEntries }, pipeline: { get: getPipeline } });

    const typed = driver.registerProcess("typed", { pipelines: [{ name: "p5" }, { name: "p6" }] });
    for (const id of ["first", "second"]) driver.registerProcess(id).release("completed", { drainReason: "maxLeases" });
    typed.release("completed", { drainReason: "maxLeases" });
    expect(getRingEntries).not.toHaveBeenCalled();
    expect(getPipeline).not.toHaveBeenCalled();

    expect(driver.listGrantedIds()).toEqual(["e5", "e0", "e1"]);
    expect(driver.getExecution("a", "e6")).toMatchObject({ blockedBy: "no_member", positionInTenant: 4 });
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  },
);

test("a page of executions is built in several steps where their tenant has many pipelines", () => {
  const driver = createPool();
  driver.saveCheckpoint();
  const page = new PageBuilder(100);
  expect(page.fill(listExecutionEntries(driver, { tenantId: "a" }) as Iterable<never>)).toBeUndefined();
  expect(page.size).toBeLessThan(10);

  const { entries, next } = driver.sendRequest("executions", { tenantId: "a", limit: 100 });
  expect(entries.map(({ positionInTenant }) => positionInTenant)).toEqual(entries.map((_, index) => index + 1));
  expect(entries).toHaveLength(100);
  expect(driver.sendRequest("executions", { tenantId: "a", after: next }).entries[0]).toMatchObject({
    executionId: "e100",
  });
});

test("a share counts in its tenant's footprint until it is deleted", () => {
  const driver = new Driver({ scheduling: "fair-share" });
  driver.submit("a", "e");
  driver.registerProcess("m").release();
  const { heapBytes } = driver.state.footprints.get("a");
  expect(heapBytes).toBeGreaterThan(0);
  driver.restartFromSnapshot();
  expect(driver.state.footprints.heapBytes).toBe(heapBytes);
  driver.sendRequest("configure", { scheduling: "round-robin" });
  expect(driver.state.footprints.heapBytes).toBe(0);
});

test("resuming a pool with many pool keys compares a bounded number of rings for each grant", () => {
  const driver = new Driver();
  driver.sendRequest("pause", {});
  for (let index = 0; index < 300; index += 1) {
    driver.registerProcess(`m${index}`, { poolKey: `k${index}` });
    driver.submit(`t${index}`, "e", { poolKey: `k${index}` });
  }
  const getFirst = vi.spyOn([...driver.state.queue.rings.grantable].at(-1)!.active, "first");
  driver.sendRequest("unpause", {});
  expect(driver.listGrantedIds()).toHaveLength(300);
  expect(getFirst.mock.calls.length).toBeLessThan(100);
});
