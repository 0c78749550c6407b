import { describe, expect, test } from "vitest";
import { Driver, catchRejection } from "../../../support/driver.ts";

const createRef = (executionId: string) => ({ tenantId: "a", executionId });
const getStatuses = (driver: Driver, ...ids: string[]) =>
  ids.map((id) => driver.getExecution("a", id).status).join(" ");

describe("submit", () => {
  test("an id is unique within its tenant: a second submit is a duplicate, even after the work was evicted from memory", () => {
    const driver = new Driver();
    expect(driver.submit("a", "e", { input: { x: 1, y: 2 } }).duplicate).toBe(false);
    driver.registerProcess("m").release();
    driver.saveCheckpoint();
    expect(driver.submit("a", "e", { input: { y: 2, x: 1 }, executionClass: 1 }).duplicate).toBe(true);
    expect(driver.submit("b", "e").duplicate).toBe(false);
    expect(driver.listEvents("ExecutionQueued")).toHaveLength(2);
  });

  test.for([
    { pipeline: "other" },
    { pipelineName: "Other" },
    { input: null },
    { executionClass: 0 },
    { instance: "shop" },
    { poolKey: "k" },
    { leaseTtlMs: 5 },
    { retries: 1 },
  ])("a known id with other content is rejected: %o", (change) => {
    const driver = new Driver();
    driver.submit("a", "e");
    expect(catchRejection(() => driver.submit("a", "e", change))).toEqual({
      code: "execution_conflict",
      message: expect.stringContaining(`another ${Object.keys(change)[0]};`),
    });
  });

  test("maxQueued counts queued, held and scheduled work, but not running work, duplicates or another tenant's work", () => {
    const driver = new Driver({ tenants: { a: { maxQueued: 3 } } });
    driver.registerProcess("m");
    driver.submit("a", "running", { instance: "shop" });
    driver.submit("a", "held", { instance: "shop" });
    driver.submit("a", "scheduled", { delayMs: 1_000 });
    driver.submit("a", "queued");
    expect(catchRejection(() => driver.submit("a", "more"))?.code).toBe("queue_full");
    expect(driver.submit("a", "queued").duplicate).toBe(true);
    driver.submit("b", "other");
    driver.sendRequest("cancel", createRef("held"));
    driver.submit("a", "more");
    expect(catchRejection(() => driver.sendRequest("retry", createRef("held")))?.code).toBe("queue_full");
  });

  test("with a list of borrowers, only they and the lender may submit", () => {
    const driver = new Driver({ lender: "owner", borrowers: ["a"] });
    const getRejectionCodes = () =>
      ["owner", "a", "b"].map((tenantId) => catchRejection(() => driver.submit(tenantId, "e"))?.code);
    expect(getRejectionCodes()).toEqual([undefined, undefined, "forbidden"]);
    driver.sendRequest("configure", { borrowers: null });
    expect(getRejectionCodes()).toEqual([undefined, undefined, undefined]);
  });

  test("settings are merged, null clears one, and a no-op change writes no event", () => {
    const driver = new Driver({ retries: 2, maxLostLeases: 5, tenants: { a: { weight: 3, maxConcurrent: 2 } } });
    const change = { retries: null, tenants: { a: { weight: null } } };
    expect(driver.sendRequest("configure", change).settings).toMatchObject({ retries: 0, maxLostLeases: 5 });
    driver.sendRequest("configure", change);
    expect(driver.listEvents("PoolConfigured")).toHaveLength(2);
    expect(driver.sendRequest("tenants", {}).entries).toMatchObject([
      { weight: 1, maxConcurrent: 2, maxQueued: 1_000_000 },
    ]);
  });
});

describe("delays and retries", () => {
  test("delayed work is outside the queue until it is due, and then goes to the back", () => {
    const driver = new Driver();
    driver.submit("a", "later", { delayMs: 1_000 });
    driver.submit("a", "now");
    driver.advanceTime(999);
    expect(driver.getExecution("a", "later")).toMatchObject({
      status: "scheduled",
      dueAtUtc: "2027-01-01T00:00:01.000Z",
      queuedAtUtc: null,
      positionInTenant: null,
    });
    expect(driver.sendRequest("queue", {}).entries).toHaveLength(1);
    driver.advanceTime(1);
    expect(driver.getExecution("a", "later")).toMatchObject({
      status: "queued",
      queuedAtUtc: "2027-01-01T00:00:01.000Z",
      positionInTenant: 2,
    });
  });

  test("the backoff doubles with each failure up to five minutes, plus jitter, until the retries are exhausted", () => {
    const driver = new Driver({ retries: 11 });
    const member = driver.registerProcess("m");
    driver.submit("a", "e");
    for (const seconds of [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]) {
      member.release("failed");
      // The driver's random fraction is always 0.5, and the default retryJitter is 0.2, so the delay is 1.1 times the
      // backoff.
      driver.advanceTime(seconds * 1_100 - 1);
      expect(getStatuses(driver, "e")).toBe("scheduled");
      driver.advanceTime(1);
    }
    member.release("failed", { error: { code: "last", message: "the last one" } });
    expect(driver.getExecution("a", "e")).toMatchObject({
      status: "failed",
      attempts: 12,
      error: { code: "last" },
      queuedAtUtc: "2027-01-01T00:00:00.000Z",
    });
  });

  test("a submit's retries override the pool's, and a success clears the error", () => {
    const driver = new Driver({ retries: 1, retryBackoffMs: 0 });
    const member = driver.registerProcess("m");
    driver.submit("a", "once", { retries: 0 });
    driver.submit("a", "twice");
    member.release("failed");
    member.release("failed");
    driver.advanceTime(0);
    member.release();
    expect(getStatuses(driver, "once", "twice")).toBe("failed completed");
    expect(driver.getExecution("a", "twice")).toMatchObject({ attempts: 2, error: null, output: null });
  });
});

describe("instances", () => {
  test("one execution of an instance is queued or leased; the others are held by class and age, and block nothing", () => {
    const driver = new Driver();
    const member = driver.registerProcess("m", { slots: 3 });
    for (const [id, executionClass] of Object.entries({ first: 1, batch: 1, urgent: 0, urgent2: 0 })) {
      driver.submit("a", id, { instance: "shop", executionClass });
    }
    expect(driver.getExecution("a", "urgent")).toMatchObject({ status: "held", heldBehind: "first" });
    driver.submit("a", "free");
    driver.submit("b", "theirs", { instance: "shop" });
    while (member.getRunningId()) member.release();
    expect(driver.listGrantedIds().join(" ")).toBe("first free theirs urgent urgent2 batch");
  });

  test("interactive work displaces batch work that is not leased yet, and the tenant keeps its turn", () => {
    const driver = new Driver();
    driver.submit("a", "batch", { instance: "shop" });
    driver.submit("a", "batch2", { instance: "shop" });
    driver.submit("b", "theirs");
    driver.submit("a", "urgent", { instance: "shop", executionClass: 0 });
    expect(driver.getExecution("a", "batch")).toMatchObject({ status: "held", heldBehind: "urgent" });
    const member = driver.registerProcess("m");
    while (member.getRunningId()) member.release();
    expect(driver.listGrantedIds().join(" ")).toBe("urgent theirs batch batch2");
  });

  test("cancelling the queued execution admits the next, and work that becomes due is held behind it", () => {
    const driver = new Driver();
    driver.submit("a", "later", { instance: "shop", delayMs: 10 });
    driver.submit("a", "first", { instance: "shop" });
    driver.submit("a", "second", { instance: "shop" });
    driver.sendRequest("cancel", createRef("first"));
    driver.advanceTime(10);
    expect(getStatuses(driver, "first", "second", "later")).toBe("cancelled queued held");
  });

  test("an execution cannot use a container's instance, and vice versa", () => {
    const driver = new Driver();
    driver.sendRequest("ensureContainer", { tenantId: "a", containerId: "poller" });
    driver.submit("a", "e", { instance: "shop", delayMs: 10 });
    expect(catchRejection(() => driver.submit("a", "f", { instance: "poller" }))?.code).toBe("instance_conflict");
    expect(
      catchRejection(() => driver.sendRequest("ensureContainer", { tenantId: "a", containerId: "shop" }))?.code,
    ).toBe("instance_conflict");
  });
});

describe("cancel, interrupt and retry", () => {
  function createAllStatuses() {
    const driver = new Driver();
    const member = driver.registerProcess("m");
    for (const id of ["completed", "failed", "leased"]) driver.submit("a", id, { instance: "shop" });
    member.release();
    member.release("failed");
    driver.submit("a", "held", { instance: "shop" });
    driver.submit("a", "scheduled", { delayMs: 10 });
    for (const id of ["queued", "cancelled"]) driver.submit("a", id);
    driver.sendRequest("cancel", createRef("cancelled"));
    return { driver, member };
  }

  test.for([
    ["scheduled", "cancelled", "not_leased", "not_failed"],
    ["held", "cancelled", "not_leased", "not_failed"],
    ["queued", "cancelled", "not_leased", "not_failed"],
    ["leased", "already_leased", "interrupted", "not_failed"],
    ["completed", "already_finished", "already_finished", "not_failed"],
    ["failed", "already_finished", "already_finished", "retried"],
    ["cancelled", "already_finished", "already_finished", "retried"],
    ["unknown", "not_found", "not_found", "not_found"],
  ])("%s work returns %s, %s and %s", ([id, ...expectedResults]) => {
    const ops = ["cancel", "interrupt", "retry"] as const;
    expect(ops.map((op) => createAllStatuses().driver.sendRequest(op, createRef(id!)))).toEqual(expectedResults);
  });

  test("a duplicate cancel gets the same reply, and cancelled work never runs", () => {
    const { driver, member } = createAllStatuses();
    for (const id of ["scheduled", "held", "queued"]) {
      const request = { ...createRef(id), correlationId: `cancel-${id}` };
      expect([driver.sendRequest("cancel", request), driver.sendRequest("cancel", request)]).toEqual([
        "cancelled",
        "cancelled",
      ]);
    }
    driver.advanceTime(10);
    expect(member.release().next).toBeNull();
  });

  test("retry opens a new run at the back, with its retries restored, and a delayed duplicate opens no other", () => {
    const driver = new Driver({ retries: 1, retryBackoffMs: 0 });
    const member = driver.registerProcess("m");
    const failTwice = () => {
      member.release("failed");
      driver.advanceTime(0);
      member.release("failed");
    };
    driver.submit("a", "e");
    failTwice();
    driver.submit("a", "running");
    driver.submit("a", "waiting");
    driver.sendRequest("retry", { ...createRef("e"), run: 1 });
    expect(driver.getExecution("a", "e")).toMatchObject({ run: 2, positionInTenant: 2, error: null });
    member.release();
    member.release();
    failTwice();
    expect(driver.sendRequest("retry", { ...createRef("e"), run: 1 })).toBe("retried");
    expect(driver.getExecution("a", "e")).toMatchObject({ status: "failed", run: 2, attempts: 4 });
  });

  test("a delayed interrupt does not affect a later attempt", () => {
    const driver = new Driver();
    const member = driver.registerProcess("m");
    driver.submit("a", "e");
    member.release("returned");
    expect(driver.sendRequest("interrupt", { ...createRef("e"), attempt: 1 })).toBe("not_leased");
    expect(driver.listEvents("InterruptRequested")).toEqual([]);
  });
});

test("a long error and long progress are kept across a retry's backoff, and during the next attempt", () => {
  const driver = new Driver({ retries: 1 });
  const [member, longString] = [driver.registerProcess("m"), "x".repeat(500)];
  driver.submit("a", "e");
  member.sendRequest("progress", { token: member.listLeases()[0]!.token, sequence: 1, progress: longString });
  member.release("failed", { error: { code: "work_failed", message: longString } });
  expect(driver.getExecution("a", "e")).toMatchObject({
    status: "scheduled",
    progress: longString,
    error: { message: longString },
  });
  driver.advanceTime(60_000);
  expect(driver.getExecution("a", "e")).toMatchObject({
    status: "leased",
    progress: longString,
    error: { message: longString },
  });
});
