import { afterEach, describe, expect, test } from "vitest";
import { MAX_ATTACHED_PARENTS, MAX_REPEATED_WAITS } from "../../../../src/protocol/limits.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { catchRejection } from "../../../support/driver.ts";
import { FamilyDriver } from "../../../support/families.ts";

const SHOP = { instance: "shop" };
const NO_CHILDREN = { total: 0, completed: 0, failed: 0, cancelled: 0 };

let driver: FamilyDriver;
let isAudited: boolean;

/** The parent "p" is running. */
function startParent(slots = 1, fields = {}, config = {}) {
  [driver, isAudited] = [new FamilyDriver(slots, config), true];
  driver.submit("a", "p", fields);
}

const getCounts = (executionId = "p") => driver.getExecution("a", executionId).children;
const listStatuses = (...executionIds: string[]) => executionIds.map((executionId) => driver.getStatus(executionId));
const createIds = (count: number, prefix = "c") => Array.from({ length: count }, (_, index) => prefix + index);

afterEach(async () => {
  if (isAudited) expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

describe("a parent that waits", () => {
  test("frees its member, and runs again with its children's results when the last has an outcome", () => {
    startParent();
    driver.waitForChildren("p", "c0", "c1", "c2");
    driver.release("c0", "completed", { output: 7 });
    driver.cancel("c2");
    const progress = { total: 3, completed: 1, failed: 0, cancelled: 1 };
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "waiting", children: progress, progress });
    expect(driver.sendRequest("pool", {}).counts).toMatchObject({ waiting: 1, leased: 1 });

    const children = { ...progress, failed: 1 };
    expect(driver.release("c1", "failed")).toMatchObject({ executionId: "p", attempt: 2, waitCount: 1, children });
    const firstPage = driver.listChildren("p", { limit: 2 });
    expect([...firstPage.entries, ...driver.listChildren("p", { after: firstPage.next }).entries]).toMatchObject([
      { executionId: "c0", parentExecutionId: "p", status: "completed", output: 7 },
      { executionId: "c1", status: "failed" },
      { executionId: "c2", status: "cancelled" },
    ]);
    driver.release("p");
    driver.saveCheckpoint();
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "completed", children, progress: null });
    expect(driver.state.footprints.heapBytes).toBe(0);
  });

  test("runs again immediately if its children have finished already", () => {
    startParent(2);
    expect(driver.submitChildren("p", "c").children).toEqual({ ...NO_CHILDREN, total: 1 });
    driver.release("c");
    driver.waitForChildren("p");
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "leased", attempts: 2, children: { completed: 1 } });
  });

  test("runs again immediately without children, and fails if it never stops waiting", () => {
    startParent();
    for (let waitCount = 1; waitCount <= MAX_REPEATED_WAITS; waitCount += 1)
      expect(driver.waitForChildren("p")).toMatchObject({ executionId: "p", waitCount, children: NO_CHILDREN });
    driver.waitForChildren("p");
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "failed", error: { code: "no_children" } });
  });

  test("is requeued instead if the ledger lacks children that its member has submitted", () => {
    startParent();
    driver.submitChildren("p", "c");
    const next = driver.release("p", "returned", { reason: "children", childCount: 2 });
    expect(next).toMatchObject({ executionId: "p", waitCount: 0 });
  });

  test("may wait any number of times for new children", () => {
    startParent();
    for (const executionId of createIds(2 * MAX_REPEATED_WAITS)) {
      driver.waitForChildren("p", executionId);
      driver.release(executionId);
    }
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "leased", children: { completed: 20 } });
  });

  test("counts as waiting work for maxQueued, and as unfinished for a schedule", () => {
    [driver, isAudited] = [new FamilyDriver(1, { tenantDefaults: { maxQueued: 1 } }), true];
    driver.sendRequest("ensureSchedule", { tenantId: "a", scheduleId: "s", everyMs: 1_000, submit: { pipeline: "x" } });
    driver.advanceTime(1_000);
    driver.waitForChildren(driver.listRunningIds()[0]!, "c");
    driver.advanceTime(1_000);
    expect(driver.listEvents("ScheduleTicked").at(-1)!.data.skipped).toBe("unfinished");
    expect(catchRejection(() => driver.submit("a", "other"))?.code).toBe("queue_full");
  });

  test("is not joined by a submit with its dedupeKey, even when it is queued again", () => {
    startParent(1, { dedupeKey: "sync" });
    driver.waitForChildren("p", "c");
    expect(driver.submit("a", "second", { dedupeKey: "sync" }).duplicate).toBe(false);
    driver.cancel("second");
    driver.sendRequest("pause", {});
    driver.release("c");
    expect(driver.getStatus("p")).toBe("queued");
    expect(driver.submit("a", "third", { dedupeKey: "sync" }).duplicate).toBe(false);
  });
});

describe("existing work that a lease submits", () => {
  test("is counted once when a later attempt submits it again", () => {
    startParent(2, { retries: 1 });
    driver.submitChildren("p", "c0", "c1");
    driver.release("c0");
    driver.release("p", "failed");
    driver.saveCheckpoint();
    driver.advanceTime(60_000);
    driver.waitForChildren("p", "c0", "c1", "c2", "c2");
    expect(getCounts()).toEqual({ ...NO_CHILDREN, total: 3, completed: 1 });
    expect(driver.listEvents("ChildrenAttached")).toEqual([]);
  });

  test("becomes a child if it is a duplicate or is joined, and survives the parent's cancellation", () => {
    startParent();
    driver.submit("a", "shared", { dedupeKey: "token" });
    driver.submit("a", "done");
    driver.cancel("done");
    const submissions = [{ executionId: "mine", dedupeKey: "token" }, "done"];
    driver.submitChildren("p", ...submissions);
    driver.waitForChildren("p", ...submissions);
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "waiting", children: { total: 2, cancelled: 1 } });
    driver.cancel("p");
    driver.release("shared", "returned");
    expect(driver.getExecution("a", "shared")).toMatchObject({ status: "leased", parentExecutionId: null });
  });

  test("resumes every parent that joined it", () => {
    startParent(2);
    driver.submit("a", "q");
    for (const id of ["p", "q"]) driver.submitChildren(id, { executionId: `${id}-child`, dedupeKey: "token" });
    for (const id of ["p", "q"]) driver.waitForChildren(id);
    driver.release("p-child", "completed", { output: "token" });
    for (const id of ["p", "q"]) {
      driver.submitChildren(id, { executionId: `${id}-child`, dedupeKey: "token" });
      expect(driver.listChildren(id).entries).toMatchObject([{ executionId: "p-child", output: "token" }]);
    }
  });

  test("is no child if it is the parent or an ancestor, so that a cycle ends", () => {
    startParent();
    driver.waitForChildren("p", "c", "p");
    driver.waitForChildren("c", "g");
    expect(driver.waitForChildren("g", "p", "c", "g")).toMatchObject({ executionId: "g", children: NO_CHILDREN });
    for (const executionId of ["g", "c", "p"]) driver.release(executionId);
  });

  test("has a limited number of parents, past which the submit succeeds and only a wait fails", () => {
    startParent();
    isAudited = false;
    const shared = { executionId: "shared", delayMs: 1e9 };
    driver.submit("a", "shared", shared);
    driver.release("p");
    for (const executionId of createIds(MAX_ATTACHED_PARENTS)) {
      driver.submit("a", executionId);
      driver.waitForChildren(executionId, shared);
    }
    driver.submit("a", "last");
    expect(driver.submitChildren("last", shared).submitted).toMatchObject([{ duplicate: true }]);
    driver.waitForChildren("last");
    expect(driver.getExecution("a", "last")).toMatchObject({ status: "failed", error: { code: "queue_full" } });
    driver.cancel("shared");
    expect(driver.sendRequest("pool", {}).counts).toMatchObject({
      waiting: 0,
      leased: 1,
      queued: MAX_ATTACHED_PARENTS - 1,
    });
  });
});

describe("an explicit retry", () => {
  test("of a child makes its waiting parent wait for the new run", () => {
    startParent();
    driver.waitForChildren("p", "c0", "c1");
    driver.release("c0", "failed");
    driver.retry("c0");
    driver.release("c1");
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "waiting", children: { total: 2, failed: 0 } });
    expect(driver.release("c0")).toMatchObject({ executionId: "p", children: { total: 2, completed: 2 } });
    expect(driver.listChildren("p").entries.map(({ executionId }) => executionId)).toEqual(["c0", "c1"]);
  });

  test("of a child leaves the counts of a resumed parent unchanged", () => {
    startParent(2);
    driver.waitForChildren("p", "c");
    driver.release("c", "failed");
    driver.retry("c");
    driver.release("c");
    driver.submitChildren("p", "c");
    expect(getCounts()).toEqual({ ...NO_CHILDREN, total: 1, failed: 1 });
  });

  test("of a parent starts with no children, and counts those that it submits again", () => {
    startParent();
    driver.submitChildren("p", "c0", { executionId: "c1", delayMs: 1_000 }, { executionId: "c2", delayMs: 1e9 });
    driver.release("p", "failed");
    driver.retry("p");
    expect(driver.release("c0")).not.toHaveProperty("children");
    driver.waitForChildren("p", "c0", "c1");
    expect(getCounts()).toEqual({ ...NO_CHILDREN, total: 2, completed: 1 });
    driver.cancel("p");
    expect(listStatuses("c1", "c2")).toEqual(["cancelled", "scheduled"]);
  });
});

describe("the instance of a waiting parent", () => {
  test("is used by its descendants one at a time, and by no other work", () => {
    startParent(4, SHOP);
    driver.submit("a", "other", { ...SHOP, executionClass: 0 });
    driver.waitForChildren("p", { executionId: "c0", ...SHOP }, { executionId: "c1", ...SHOP }, "c2");
    expect(driver.listRunningIds()).toEqual(["c2", "c0"]);
    driver.waitForChildren("c2", { executionId: "g2", ...SHOP });
    driver.waitForChildren("c0", { executionId: "g0", ...SHOP });
    driver.restartFromSnapshot();
    const write = { tenantId: "a", ...SHOP, name: "cursor", value: "0" };
    for (const executionId of ["g0", "c0", "c1", "g2", "c2", "p", "other"]) {
      expect(driver.listRunningIds()).toEqual([executionId]);
      expect(catchRejection(() => driver.sendRequest("setState", write))?.code).toBe("instance_leased");
      driver.release(executionId);
    }
  });

  test("is lent to held work that the parent joins", () => {
    startParent(2, SHOP);
    driver.submit("a", "first", SHOP);
    driver.submit("a", "joined", { ...SHOP, dedupeKey: "now" });
    driver.waitForChildren("p", { executionId: "c", ...SHOP, dedupeKey: "now" });
    expect(driver.listRunningIds()).toEqual(["joined"]);
  });

  test("returns to the parent only after a grandchild that it does not wait for has finished", () => {
    startParent(2, SHOP);
    driver.waitForChildren("p", "c");
    driver.submitChildren("c", { executionId: "g0", ...SHOP }, { executionId: "g1", ...SHOP });
    driver.release("c");
    expect(driver.getExecution("a", "p")).toMatchObject({ status: "held", heldBehind: "g0" });
    driver.submitChildren("g0", { executionId: "p", ...SHOP });
    expect(driver.waitForChildren("g0")).toMatchObject({ executionId: "g0", children: NO_CHILDREN });
    driver.release("g0");
    expect(listStatuses("p", "g1")).toEqual(["leased", "held"]);
  });
});

describe("cancellation", () => {
  test("of a waiting parent cancels its descendants, and interrupts the running ones", () => {
    startParent(2, SHOP);
    driver.waitForChildren("p", "c0", "c1", { executionId: "c2", delayMs: 1_000 });
    driver.waitForChildren("c0", { executionId: "g0", ...SHOP }, { executionId: "g1", ...SHOP });
    driver.submitChildren("c1", { executionId: "g2", delayMs: 1_000 });
    expect(driver.cancel("p")).toBe("cancelled");
    expect(listStatuses("p", "c0", "c2", "g1")).toEqual(Array(4).fill("cancelled"));
    driver.release("g0", "failed");
    driver.release("c1", "completed");
    driver.advanceTime(0);
    expect(listStatuses("g0", "c1", "g2")).toEqual(["cancelled", "completed", "cancelled"]);
    expect(driver.state.footprints.heapBytes).toBe(0);
  });

  test("reaches the children of a parent that is interrupted just before it waits", () => {
    startParent();
    driver.submitChildren("p", { executionId: "c", delayMs: 1_000 });
    driver.sendRequest("interrupt", { tenantId: "a", executionId: "p" });
    driver.waitForChildren("p");
    driver.advanceTime(0);
    expect(listStatuses("p", "c")).toEqual(["cancelled", "cancelled"]);
  });

  test("reaches the descendants of children that finished without waiting", () => {
    startParent();
    const delayed = (executionId: string) => ({ executionId, delayMs: 1e9 });
    driver.waitForChildren("p", "c", delayed("d"));
    driver.waitForChildren("c", "g0", "g1");
    for (const executionId of ["g0", "g1"]) {
      driver.submitChildren(executionId, delayed(`${executionId}.x`));
      driver.release(executionId);
    }
    driver.submitChildren("c", "g2");
    driver.release("c");
    driver.restartFromSnapshot();
    driver.cancel("p");
    driver.submitChildren("g2", delayed("z"));
    driver.release("g2");
    driver.advanceTime(0);
    expect(listStatuses("d", "g0.x", "g1.x", "z")).toEqual(Array(4).fill("cancelled"));
    expect(driver.state.footprints.heapBytes).toBe(0);
  });

  test("reaches the end of a chain of finished executions, which takes constant memory", () => {
    startParent();
    driver.waitForChildren("p", "c0", { executionId: "d", delayMs: 1e9 });
    for (let index = 0; index < 50; index += 1) {
      driver.submitChildren(`c${index}`, `c${index + 1}`);
      driver.release(`c${index}`);
      expect(driver.state.children.groupTable.size).toBe(2);
    }
    driver.cancel("p");
    driver.release("c50", "failed");
    expect(driver.getStatus("c50")).toBe("cancelled");
  });

  test("of a parent that never waited leaves its children", () => {
    startParent();
    driver.submitChildren("p", "c");
    driver.release("p", "returned", { delayMs: 1_000 });
    driver.cancel("p");
    driver.release("c", "returned");
    expect(driver.getStatus("c")).toBe("leased");
  });

  test("of evicted children takes several steps, and continues after a restart from a snapshot", () => {
    startParent();
    driver.cacheLimitBytes = 0;
    for (const prefix of "cde") driver.submitChildren("p", ...createIds(200, prefix));
    driver.sendRequest("pause", {});
    driver.waitForChildren("p");
    driver.saveCheckpoint();
    const group = driver.state.children.findGroup(driver.state.executions.get("a", "p")!)!;
    expect(new Set([...group.cancellable].map((item) => typeof item))).toEqual(new Set(["number"]));
    driver.cancel("p");
    expect(driver.sendRequest("pool", {}).counts.queued).toBeGreaterThan(300);
    driver.restartFromSnapshot();
    expect(driver.sendRequest("pool", {}).counts.queued).toBe(0);
    expect(driver.state.footprints.heapBytes).toBe(0);
  });

  test("of a chain on one instance needs no recursion", () => {
    startParent(1, SHOP);
    const chain = ["p", ...createIds(3_000)];
    for (const [index, executionId] of chain.slice(1).entries())
      driver.waitForChildren(chain[index]!, { executionId, ...SHOP });
    driver.cancel("p");
    for (let step = 0; step < 4; step += 1) driver.advanceTime(0);
    driver.release(chain.at(-1)!, "failed");
    expect(driver.sendRequest("pool", {}).counts).toMatchObject({ waiting: 0, held: 0, leased: 0 });
  });
});

describe("blockedBy is deadlock", () => {
  const listReasons = (...executionIds: string[]) => executionIds.map((id) => driver.getExecution("a", id).blockedBy);

  test("for parents whose children need each other's instances, until one is cancelled", () => {
    startParent(2, SHOP);
    driver.submit("a", "q", { instance: "bank" });
    driver.waitForChildren("p", { executionId: "c", instance: "bank" });
    expect(listReasons("p", "c")).toEqual([null, null]);
    driver.waitForChildren("q", { executionId: "d", ...SHOP });
    expect(listReasons("p", "c", "q", "d")).toEqual(Array(4).fill("deadlock"));
    driver.cancel("q");
    expect(listReasons("p", "c")).toEqual([null, null]);
  });

  test("for a parent that repeats the id of work whose child needs its instance", () => {
    startParent(2, SHOP);
    driver.submit("a", "q");
    driver.waitForChildren("q", { executionId: "d", ...SHOP });
    driver.waitForChildren("p", "q");
    expect(listReasons("p", "q", "d")).toEqual(Array(3).fill("deadlock"));
  });

  test("for no child that borrows its parent's instance", () => {
    startParent(2, SHOP);
    driver.waitForChildren("p", { executionId: "c0", ...SHOP }, { executionId: "c1", ...SHOP });
    expect(listReasons("p", "c0", "c1")).toEqual([null, null, null]);
  });
});

test("an erasure cancels parents that wait for each other's instances", () => {
  startParent(2, SHOP);
  driver.submit("a", "q", { instance: "bank" });
  driver.waitForChildren("p", { executionId: "c", instance: "bank" });
  driver.waitForChildren("q", { executionId: "d", ...SHOP });
  driver.sendRequest("eraseTenant", { tenantId: "a" });
  driver.advanceTime(0);
  expect(driver.listEvents("TenantErased")).toHaveLength(1);
  expect(driver.state.footprints.heapBytes).toBe(0);
});

test("a store without the finished children keeps their counts, and does not list only some of them", () => {
  startParent();
  driver.waitForChildren("p", "c0", "c1");
  driver.release("c0");
  driver.restartFromSnapshot();
  expect(driver.release("c1")).toMatchObject({ executionId: "p", children: { total: 2, completed: 2 } });
  expect(catchRejection(() => driver.listChildren("p"))?.code).toBe("unavailable");
});
