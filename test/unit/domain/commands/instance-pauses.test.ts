import { expect, test } from "vitest";
import { MAX_PAUSED_INSTANCES } from "../../../../src/protocol/limits.ts";
import { appendForgedEvents, auditEvents } from "../../../support/audit-fixtures.ts";
import { catchRejection, Driver } from "../../../support/driver.ts";

const ref = { tenantId: "a", instance: "shop" };
const shop = { instance: "shop" };
const PAUSED = { status: "held", blockedBy: "instance_paused" };

test("a paused instance's work waits in order, and blocks no other work", async () => {
  const driver = new Driver();
  driver.submit("a", "first", shop);
  driver.submit("a", "delayed", { ...shop, delayMs: 10 });
  driver.sendRequest("pause", ref);
  driver.submit("a", "urgent", { ...shop, executionClass: 0 });
  driver.submit("a", "other", { instance: "blog" });
  driver.submit("b", "namesake", shop);
  driver.restartFromSnapshot();
  driver.advanceTime(10);
  const member = driver.registerProcess("m", { slots: 3 });
  expect(driver.listGrantedIds()).toEqual(["other", "namesake"]);
  for (const id of ["first", "delayed", "urgent"])
    expect(driver.getExecution("a", id)).toMatchObject({ ...PAUSED, heldBehind: null });

  driver.sendRequest("unpause", ref);
  while (member.listLeases().length > 0) member.release();
  expect(driver.listGrantedIds().slice(2)).toEqual(["urgent", "first", "delayed"]);
  expect(driver.state.footprints.heapBytes).toBe(0);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test.each(["completed", "returned", "failed"] as const)(
  "running work may end as %s, and nothing follows it",
  async (outcome) => {
    const driver = new Driver({ retries: 1 });
    const member = driver.registerProcess("m");
    driver.submit("a", "running", shop);
    driver.sendRequest("pause", ref);
    driver.submit("a", "urgent", { ...shop, executionClass: 0 });
    expect(driver.getExecution("a", "running")).toMatchObject({ status: "leased", blockedBy: null });
    member.release(outcome);
    driver.advanceTime(60_000);
    const isFinished = outcome === "completed";
    expect(driver.getExecution("a", "running")).toMatchObject(
      isFinished ? { status: outcome } : { ...PAUSED, heldBehind: null },
    );
    expect(driver.getExecution("a", "urgent")).toMatchObject({ ...PAUSED, heldBehind: isFinished ? null : "running" });

    driver.sendRequest("unpause", ref);
    expect(driver.listGrantedIds()).toEqual(["running", isFinished ? "urgent" : "running"]);
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  },
);

test("a pause holds a waiting parent and the children that use its instance, but not its other children", async () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("a", "parent", shop);
  const submit = [
    { executionId: "borrower", pipeline: "load", ...shop },
    { executionId: "free", pipeline: "load" },
  ];
  member.sendRequest("commit", { token: member.listLeases()[0]!.token, submit });
  driver.sendRequest("pause", ref);
  member.release("returned", { reason: "children" });
  member.release();
  expect(driver.listGrantedIds()).toEqual(["parent", "free"]);
  driver.sendRequest("unpause", ref);
  driver.sendRequest("pause", ref);
  member.release();
  expect(driver.getExecution("a", "parent")).toMatchObject(PAUSED);
  driver.sendRequest("unpause", ref);
  expect(driver.listGrantedIds()).toEqual(["parent", "free", "borrower", "parent"]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("pauses are limited for each tenant, and count toward its memory", () => {
  const driver = new Driver();
  for (const tenantId of ["a!", "0"]) driver.sendRequest("pause", { ...ref, tenantId });
  for (let index = 0; index < MAX_PAUSED_INSTANCES; index += 1)
    driver.emit({ type: "InstancePaused", data: { tenantId: "a", instance: `é${index}` } });
  expect(catchRejection(() => driver.sendRequest("pause", ref))?.code).toBe("queue_full");
  expect(driver.state.footprints.get("a").heapBytes).toBeGreaterThan(300 * MAX_PAUSED_INSTANCES);
  driver.sendRequest("pause", { tenantId: "a", instance: "é0" });
  driver.sendRequest("pause", { tenantId: "a!", instance: "blog" });
  driver.sendRequest("unpause", { tenantId: "a", instance: "é0" });
  expect(driver.sendRequest("pause", ref)).toEqual({});
});

test("an invalid target is rejected, and pauses nothing", () => {
  const driver = new Driver({ borrowers: ["a"] });
  driver.sendRequest("ensureContainer", { tenantId: "a", containerId: "poller" });
  const { position } = driver.head;
  const targets = [
    shop,
    { ...ref, scheduleId: "s" },
    { ...ref, instance: "" },
    { ...ref, instance: "poller" },
    { ...ref, tenantId: "b" },
  ];
  expect(targets.map((target) => catchRejection(() => driver.sendRequest("pause", target))?.code)).toEqual([
    "invalid_request",
    "invalid_request",
    "invalid_request",
    "instance_conflict",
    "forbidden",
  ]);
  expect(driver.head.position).toBe(position);
});

test("the checker rejects a history that ignores a pause or its end", async () => {
  const driver = new Driver();
  driver.registerProcess("m", { busy: ["m"] });
  driver.submit("a", "e", shop);
  driver.submit("b", "other");
  const execution = { tenantId: "a", executionId: "e" };
  const [pause, resume] = ["InstancePaused", "InstanceResumed"].map((type) => ({ type, data: ref }));
  const [hold, admit, cancel] = ["Held", "Admitted", "Cancelled"].map((name) => ({
    type: `Execution${name}`,
    data: execution,
  }));
  const free = { type: "MemberFreed", data: { memberId: "m" } };
  const createGrant = (granted: object) => ({
    type: "LeaseGranted",
    data: { ...granted, memberId: "m", token: 1, pipeline: "sync", attempt: 1, ttlMs: 1_000 },
  });
  const erase = ["TenantErasureRequested", "TenantErased"].map((type) => ({ type, data: { tenantId: "a" } }));
  for (const [problem, ...events] of [
    [/although it is paused/, pause, free, createGrant(execution)],
    [/although it is paused/, pause, hold, admit],
    [/held without cause/, pause, hold, resume, free, createGrant({ tenantId: "b", executionId: "other" })],
    [/is not paused/, resume],
    [/still has pause "shop"/, pause, cancel, ...erase],
  ] as const) {
    const history = appendForgedEvents(driver.history, ...events);
    const expected = { ok: false, position: history.length, problem: expect.stringMatching(problem) };
    expect(await auditEvents(history)).toMatchObject(expected);
  }
});
