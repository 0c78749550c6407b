import { expect, test } from "vitest";
import { Driver } from "../../../support/driver.ts";
import { appendForgedEvents, auditEvents, truncateHistory } from "../../../support/audit-fixtures.ts";

const declare = (...names: string[]) => ({ pipelines: names.map((name) => ({ name })) });

function explainQueue(driver: Driver) {
  return driver
    .sendRequest("queue", { explain: true })
    .entries.filter(({ leasedOnMemberId }) => leasedOnMemberId === null)
    .map((entry) => [entry.executionId, entry.tenantsAheadInRotation, entry.positionInTenant, entry.blockedBy]);
}

test("a member that declares pipelines gets only those, and one that declares none gets any", async () => {
  const driver = new Driver();
  const old = driver.registerProcess("old", { slots: 2, ...declare("sync") });
  driver.submit("a", "new-1", { pipeline: "report" });
  driver.submit("a", "other", { pipeline: "export" });
  driver.submit("a", "sync-1");
  expect(driver.listGrantedIds()).toEqual(["sync-1"]);
  expect(driver.getExecution("a", "new-1")).toMatchObject({ status: "queued", blockedBy: "no_member" });

  expect(driver.registerProcess("new", { slots: 2, ...declare("report", "sync") }).listLeases()).toMatchObject([
    { executionId: "new-1" },
  ]);
  expect(driver.registerProcess("any", { pipelines: [] }).getRunningId()).toBe("other");
  expect(old.listLeases()).toHaveLength(1);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("work that no member takes is listed last, and does not count in the positions of other work", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m", declare("sync"));
  driver.submit("a", "running");
  driver.submit("c", "c-report", { pipeline: "report" });
  driver.submit("a", "a-report", { pipeline: "report", executionClass: 0 });
  driver.submit("b", "b1");
  driver.submit("a", "a1");
  expect(explainQueue(driver)).toEqual([
    ["b1", 0, 1, null],
    ["a1", 1, 1, null],
    ["c-report", 2, 1, "no_member"],
    ["a-report", 3, 1, "no_member"],
  ]);
  member.sendRequest("heartbeat", { drainReason: "deploy" });
  expect(explainQueue(driver).map((entry) => entry.at(-1))).toEqual(Array(4).fill("no_member"));
});

test("a tenant gains no turns by using several pipelines, and its work keeps its order across them", () => {
  const driver = new Driver();
  driver.cacheLimitBytes = 0;
  for (const [index, pipeline] of ["p", "q", "r", "q"].entries()) driver.submit("a", `a${index}`, { pipeline });
  driver.submit("a", "urgent", { pipeline: "r", executionClass: 0 });
  for (const index of [0, 1, 2]) driver.submit("b", `b${index}`, { pipeline: "p" });
  driver.saveCheckpoint();
  const member = driver.registerProcess("m", declare("p", "q", "r"));
  while (member.getRunningId()) member.release();
  expect(driver.listGrantedIds()).toEqual(["urgent", "b0", "a0", "b1", "a1", "b2", "a2", "a3"]);
});

test("a tenant's grants on one kind of member do not cost it its turn on another, across a restart", () => {
  const driver = new Driver();
  for (let index = 0; index < 12; index += 1) {
    for (const tenantId of ["a", "b"]) driver.submit(tenantId, `${tenantId}-gpu-${index}`, { pipeline: "gpu" });
    driver.submit("a", `a-cpu-${index}`, { pipeline: "cpu" });
  }
  const [gpu, cpu] = ["gpu", "cpu"].map((name) => driver.registerProcess(name, declare(name)));
  const tenantIds = Array.from({ length: 6 }, (_, round) => {
    cpu!.release();
    if (round % 3 === 1) driver.restartFromSnapshot();
    gpu!.release();
    return gpu!.listLeases()[0]!.tenantId;
  });
  expect(tenantIds.join("")).toBe("bababa");
});

test("a capped tenant's oldest work goes first, whichever kind or pool key takes it", () => {
  const driver = new Driver({ tenants: { a: { maxConcurrent: 1 } } });
  const members = [declare("p"), declare("q"), { poolKey: "k" }].map((each, index) =>
    driver.registerProcess(`m${index}`, each),
  );
  const kinds = [
    { pipeline: "p" },
    { pipeline: "p" },
    { poolKey: "k" },
    { pipeline: "q" },
    { pipeline: "p" },
    { pipeline: "q" },
  ];
  for (const [index, work] of kinds.entries()) driver.submit("a", `e${index}`, work);
  for (let busy; (busy = members.find((each) => each.getRunningId()));) busy.release();
  expect(driver.listGrantedIds()).toEqual(["e0", "e1", "e2", "e3", "e4", "e5"]);
});

test("of several idle members, the one that declares the fewest pipelines gets the work", () => {
  const driver = new Driver();
  const members = [{}, declare("sync"), declare("sync", "report")].map((each, index) =>
    driver.registerProcess(`m${index}`, each),
  );
  for (const index of [0, 1, 2]) driver.submit("a", `e${index}`);
  expect(members.map((each) => each.getRunningId())).toEqual(["e2", "e0", "e1"]);
});

test("tenants keep their order while each lease has a process of its own", () => {
  const driver = new Driver();
  for (const tenantId of ["a", "b", "c"]) for (const index of [1, 2]) driver.submit(tenantId, `${tenantId}${index}`);
  for (let index = 0; index < 6; index += 1)
    driver.registerProcess(`m${index}`, declare("sync")).release("completed", { drainReason: "maxLeases" });
  expect(driver.listGrantedIds()).toEqual(["a1", "b1", "c1", "a2", "b2", "c2"]);
});

test("demand counts only the work that further members could take", () => {
  const driver = new Driver({ tenants: { capped: { maxConcurrent: 1 } } });
  const countDemand = (pipelines?: string[]) => driver.sendRequest("demand", { pipelines }).queued;
  for (const index of [1, 2, 3]) driver.submit("a", `sync-${index}`);
  for (const index of [1, 2]) driver.submit("capped", `report-${index}`, { pipeline: "report" });
  driver.submit("a", "keyed", { poolKey: "k" });
  expect([countDemand(), countDemand(["sync"]), countDemand(["report"]), countDemand([])]).toEqual([4, 3, 1, 4]);
  driver.registerProcess("m", declare("sync"));
  expect([countDemand(), countDemand(["sync"]), countDemand(["report"]), countDemand([])]).toEqual([2, 2, 1, 3]);
});

test("a term with earlier rules ignores declared pipelines, and routing starts with the next election", async () => {
  const driver = new Driver();
  driver.emit({ type: "ControllerElected", data: { controllerId: "earlier", epoch: "e", rulesVersion: 2 } });
  const member = driver.registerProcess("m", declare("sync"));
  for (const index of [1, 2]) driver.submit("a", `report-${index}`, { pipeline: "report" });
  driver.submit("a", "sync-1");
  driver.restart();
  member.release();
  expect(driver.listGrantedIds()).toEqual(["report-1", "sync-1"]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("the checker rejects a grant of an undeclared pipeline, under either name", async () => {
  const driver = new Driver();
  driver.submit("a", "report", { pipeline: "report" });
  driver.submit("a", "sync");
  driver.registerProcess("m", declare("sync"));
  const [grant] = driver.listEvents("LeaseGranted");
  for (const pipeline of ["report", "sync"]) {
    const forged = { ...grant!, data: { ...grant!.data, executionId: "report", pipeline } };
    const history = appendForgedEvents(truncateHistory(driver.history, grant!.position - 1), forged);
    expect(await auditEvents(history)).toMatchObject({ ok: false, rule: "routing", position: grant!.position });
  }
});
