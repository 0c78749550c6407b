import { describe, expect, test } from "vitest";
import { Deliveries } from "../../../../src/server/controller/commit/deliveries.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { createBatchPool, listLeasedIds, releaseAll, returnUnstarted, submitMany } from "../../../support/batches.ts";
import { catchRejection, Driver } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

const BATCHING = { maxBatchSize: 4 };

async function expectValidHistory(driver: Driver) {
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
}

describe("a grant", () => {
  test("has the tenant's next executions, and only the last release is answered with the next batch", async () => {
    const driver = new Driver();
    submitMany(driver, "a", 5, { input: 7 });
    submitMany(driver, "b", 2);
    driver.submit("a", "urgent", { executionClass: 0 });
    const member = driver.registerProcess("m", BATCHING);
    const { grants } = member.sendRequest("heartbeat", { leases: [] });
    expect(grants).toMatchObject([
      {
        executionId: "urgent",
        ttlMs: 900_000,
        batch: ["a0", "a1", "a2"].map((executionId) => ({ executionId, input: 7 })),
      },
    ]);
    const tokens = member.listLeases().map(({ token }) => token);
    expect(new Set(tokens).size).toBe(4);
    expect(member.sendRequest("heartbeat", { leases: tokens })).toMatchObject({ grants: [], lost: [] });

    const next = { executionId: "b0", batch: [{ executionId: "b1" }] };
    expect(releaseAll(member).map((reply) => reply.next)).toMatchObject([null, null, null, next]);
    expect(member.sendRequest("release", { token: tokens[3]!, outcome: "completed" })).toMatchObject({ next });
    await expectValidHistory(driver);
  });

  test.each([
    ["another TTL", { leaseTtlMs: 5_000 }],
    ["an input that does not fit the message", { input: "x".repeat(300_000) }],
  ])("ends before an execution with %s", (_, fields) => {
    const driver = new Driver();
    submitMany(driver, "a", 2);
    driver.submit("a", "other", fields);
    driver.submit("a", "last");
    expect(listLeasedIds(driver.registerProcess("m", BATCHING))).toEqual(["a0", "a1"]);
  });

  test("has only declared pipelines, and one execution of each instance", () => {
    const driver = new Driver();
    submitMany(driver, "a", 2, { instance: "shop" });
    driver.submit("a", "report", { pipeline: "report" });
    driver.submit("a", "last");
    const member = driver.registerProcess("m", { ...BATCHING, pipelines: [{ name: "sync" }] });
    expect(listLeasedIds(member)).toEqual(["a0", "last"]);
  });

  test("reads executions that were evicted from the heap", () => {
    const driver = new Driver();
    driver.cacheLimitBytes = 0;
    for (const tenantId of ["a", "b"]) submitMany(driver, tenantId, 50);
    driver.saveCheckpoint();
    const member = driver.registerProcess("m", { maxBatchSize: 40 });
    expect(listLeasedIds(member)).toEqual(Array.from({ length: 40 }, (_, index) => `a${index}`));
  });

  test.each([
    [{}, 3, [1, 1, 1, 0]],
    [{}, 10, [3, 3, 2, 2]],
    [{}, 40, [4, 4, 4, 4]],
    [{ rateLimit: { max: 6, perMs: 1_000 } }, 40, [2, 2, 1, 1]],
    [{ maxConcurrent: 2 }, 6, [3, 3, 0, 0]],
  ])("with the limits %j, divides %i executions among idle members as %j", async (tenantDefaults, count, sizes) => {
    const driver = new Driver({ tenantDefaults });
    driver.sendRequest("pause", {});
    submitMany(driver, "a", count);
    const members = ["m", "n", "o", "p"].map((id) => driver.registerProcess(id, BATCHING));
    driver.sendRequest("unpause", {});
    expect(members.map((member) => member.listLeases().length).reverse()).toEqual(sizes);
    await expectValidHistory(driver);
  });

  test("leaves out what no longer fits a message, which a heartbeat response then offers", () => {
    const driver = new Driver();
    submitMany(driver, "a", 4, { input: "x".repeat(1_000) });
    const member = driver.registerProcess("m", BATCHING);
    const tokens = member.listLeases().map(({ token }) => token);
    const limits = { maxPageBytes: 2_500, checkGrant: () => true };
    const listOffered = (reportedTokens: number[]) => {
      const deliveries = new Deliveries(driver.state, driver.now, "", limits);
      const response = deliveries.serializeHeartbeatResponse(driver.state.members.getProcess("m")!, reportedTokens);
      return JSON.parse(response.text).grants;
    };
    expect(listOffered([])).toMatchObject([{ executionId: "a0", batch: [{ executionId: "a1" }] }]);
    expect(listOffered(tokens.slice(0, 2))).toMatchObject([{ executionId: "a2", batch: [{ executionId: "a3" }] }]);
  });

  test("is rejected for a process whose heartbeat could not list every token", () => {
    expect(catchRejection(() => new Driver().registerProcess("m", { slots: 64, maxBatchSize: 512 }))).toEqual({
      code: "invalid_request",
      message: "maxBatchSize: 512 times slots (64) must be at most 16384",
    });
  });
});

describe("an execution that has not started", () => {
  test("keeps its position, its attempt and its waiting time, and is not billed", async () => {
    const driver = new Driver({ maxLostLeases: 1 });
    submitMany(driver, "a", 5);
    driver.advanceTime(300);
    const member = driver.registerProcess("m", BATCHING);
    driver.advanceTime(1_000);
    returnUnstarted(member, 2);
    expect(driver.getExecution("a", "a2")).toMatchObject({ status: "queued", attempts: 0 });
    driver.restartFromSnapshot();

    // Only two executions of the last batch have started in time.
    const other = driver.registerProcess("n", BATCHING);
    expect(other.sendRequest("heartbeat", { leases: [] }).grants).toMatchObject([
      { executionId: "a2", attempt: 1, batch: [{ executionId: "a3", attempt: 1 }] },
    ]);
    releaseAll(other);
    expect(driver.sendRequest("usage", {}).entries).toMatchObject([{ leases: 2, waitedMs: 2_600, heldMs: 0 }]);
    await expectValidHistory(driver);
  });

  test("gives its grant back to the rate limit", async () => {
    const { driver, member } = createBatchPool({ tenantDefaults: { rateLimit: { max: 4, perMs: 60_000 } } }, 9);
    const other = driver.registerProcess("n");
    returnUnstarted(member, 1);
    while (other.listLeases().length > 0) other.release();
    expect(driver.listGrantedIds()).toEqual(["a0", "a1", "a2", "a3", "a1", "a2", "a3"]);
    await expectValidHistory(driver);
  });

  test("is cancelled by an interrupt", async () => {
    const { driver, member } = createBatchPool();
    const ref = { tenantId: "a", executionId: "a3" };
    expect(driver.sendRequest("cancel", ref)).toBe("already_leased");
    expect(driver.sendRequest("interrupt", ref)).toBe("interrupted");
    returnUnstarted(member, 3);
    expect(driver.getExecution("a", "a3")).toMatchObject({ status: "cancelled", attempts: 0 });
    await expectValidHistory(driver);
  });

  test("is not one that has made a call, or the first of its batch", () => {
    const { driver, member } = createBatchPool({}, 2);
    member.sendRequest("progress", { token: member.listLeases()[1]!.token, sequence: 1, progress: 1 });
    driver.sendRequest("pause", {});
    returnUnstarted(member, 0);
    expect(["a0", "a1"].map((id) => driver.getExecution("a", id).attempts)).toEqual([1, 1]);
  });
});

describe("billing", () => {
  test("divides the member's time among the executions", async () => {
    const { driver, member } = createBatchPool();
    driver.advanceTime(1_000);
    expect(driver.sendRequest("usage", {}).entries).toMatchObject([{ runningMs: 1_000 }]);
    for (const workMs of [100, 200]) member.release("completed", { workMs });
    driver.restartFromSnapshot();
    for (const workMs of [300, 50]) member.release("completed", { workMs });
    expect(driver.listEvents("LeaseReleased").map(({ data }) => data.heldMs)).toEqual([100, 200, 300, 400]);
    await expectValidHistory(driver);
  });

  test("never exceeds the member's time, whatever the member reports", () => {
    const { driver, member } = createBatchPool();
    driver.advanceTime(1_000);
    releaseAll(member, { workMs: 900 });
    expect(driver.sendRequest("usage", {}).entries).toMatchObject([{ leases: 4, heldMs: 1_000, workMs: 1_000 }]);
  });
});

describe("a batch that is lost", () => {
  const LOSSES: Record<string, (driver: Driver, member: DrivenProcess) => unknown> = {
    "a member timeout": (_, member) => member.timeOut(),
    "a crash": (_, member) => member.sendRequest("leave", { crash: {} }),
    "an exit of its first execution": (_, member) =>
      member.sendRequest("leave", { crash: { tokens: [member.listLeases()[0]!.token] } }),
    "its TTL": (driver) => driver.advanceTime(902_000),
  };

  test.each(Object.keys(LOSSES))("by %s fails no execution, and each then runs alone", async (loss) => {
    const { driver, member } = createBatchPool({ maxLostLeases: 1 }, 6);
    LOSSES[loss]!(driver, member);
    driver.restartFromSnapshot();
    driver.registerProcess("n", BATCHING).timeOut();
    expect(driver.getExecution("a", "a0")).toMatchObject({ status: "failed", attempts: 2 });
    const next = driver.registerProcess("o", BATCHING);
    const batches = [];
    for (; next.listLeases().length > 0; releaseAll(next)) batches.push(listLeasedIds(next));
    expect(batches).toEqual([["a1"], ["a2"], ["a3"], ["a4", "a5"]]);
    const faults = driver.listEvents("LeaseLost", "LeaseExpired").flatMap(({ data }) => data.fault?.count ?? []);
    expect(faults).toEqual([1, 2]);
    await expectValidHistory(driver);
  });

  test("counts against the only execution that it had left", () => {
    const { driver, member } = createBatchPool({ maxLostLeases: 1 });
    returnUnstarted(member, 1);
    member.timeOut();
    expect(driver.getExecution("a", "a0").status).toBe("failed");
  });

  test("is billed once", () => {
    const { driver, member } = createBatchPool();
    driver.advanceTime(1_000);
    member.sendRequest("progress", { token: member.listLeases()[2]!.token, sequence: 1, progress: 1 });
    member.timeOut();
    expect(driver.sendRequest("usage", {}).entries).toMatchObject([{ heldMs: 1_000 }]);
  });
});

test("an extension keeps the finished executions of the batch from expiring until just after it", async () => {
  const { driver, member } = createBatchPool({ leaseTtlMs: 5_000 });
  member.sendRequest("extend", { token: member.listLeases()[3]!.token, ttlMs: 60_000 });
  driver.advanceTime(60_500);
  releaseAll(member);
  expect(driver.listEvents("LeaseReleased", "LeaseExpired").map(({ data }) => data.status)).toEqual(
    Array(4).fill("completed"),
  );
  await expectValidHistory(driver);
});

test("a batch is one lease for maxConcurrent until its last release, also after a restart", async () => {
  const { driver, member } = createBatchPool({ tenantDefaults: { maxConcurrent: 2 } }, 12);
  driver.restartFromSnapshot();
  const [second, third] = ["n", "o"].map((id) => driver.registerProcess(id));
  expect([second, third].map((each) => listLeasedIds(each!))).toEqual([["a4"], []]);
  for (let count = 0; count < 3; count += 1) member.release();
  expect(listLeasedIds(third!)).toEqual([]);
  member.sendRequest("release", { token: member.listLeases()[0]!.token, outcome: "completed", drainReason: "done" });
  expect(listLeasedIds(third!)).toEqual(["a5"]);
  await expectValidHistory(driver);
});
