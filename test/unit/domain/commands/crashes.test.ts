import { describe, expect, test } from "vitest";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { createSeededRandom } from "../../../support/seeded-random.ts";
import { Driver, catchRejection } from "../../../support/driver.ts";

const ERROR = { code: "uncaught", message: "secret of a", stack: "at work" };

const getUsage = (driver: Driver, tenantId: string) => driver.sendRequest("usage", { tenantId }).entries[0];
const getBackoffs = (driver: Driver) => driver.listEvents("TenantThrottled").map(({ data }) => data);

/** One process that runs a1 and b1, which have been active for 1 s. */
function startSharedProcess(config = {}) {
  const driver = new Driver(config);
  const member = driver.registerProcess("m", { slots: 2 });
  driver.submit("a", "a1");
  driver.submit("b", "b1");
  driver.advanceTime(1_000);
  const tokens = member.listLeases().map(({ token }) => token);
  for (const token of tokens) member.sendRequest("progress", { token, sequence: 1, progress: 1 });
  return { driver, member, tokens };
}

describe("a leave with a crash", () => {
  test("counts the named lease as lost, and requeues the other at no cost", async () => {
    const { driver, member, tokens } = startSharedProcess({ maxLostLeases: 1 });
    member.sendRequest("leave", { crash: { tokens: [tokens[0]!], error: ERROR } });
    expect(driver.getExecution("a", "a1")).toMatchObject({
      status: "failed",
      error: { code: "lease_lost", message: expect.stringContaining(ERROR.message), stack: ERROR.stack },
    });
    expect(driver.getExecution("b", "b1")).toMatchObject({ status: "queued", error: null });
    expect(getUsage(driver, "a")).toMatchObject({ leases: 1, heldMs: 1_000 });
    expect(getUsage(driver, "b")).toMatchObject({ leases: 0, heldMs: 0, waitedMs: 0 });
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });

  test("of unknown cause fails no tenant's work and shows its error to none", () => {
    const { driver, member } = startSharedProcess({ maxLostLeases: 1 });
    member.sendRequest("leave", { crash: { error: ERROR } });
    expect(driver.sendRequest("executions", {}).entries).toMatchObject([
      { status: "queued", error: null },
      { status: "queued", error: null },
    ]);
  });

  test("of unknown cause counts all leases as lost if they belong to one tenant", () => {
    const driver = new Driver({ maxLostLeases: 1 });
    const member = driver.registerProcess("m", { slots: 2 });
    for (const executionId of ["a1", "a2"]) driver.submit("a", executionId);
    member.sendRequest("leave", { crash: {} });
    expect(driver.sendRequest("executions", {}).entries.map(({ status }) => status)).toEqual(["failed", "failed"]);
  });

  test("ends the leases of a process whose replacement has already registered, once", async () => {
    const { driver, member, tokens } = startSharedProcess();
    const replacement = driver.registerProcess("m", { slots: 2 });
    for (const _ of [1, 2]) member.sendRequest("leave", { crash: { tokens: [tokens[0]!] } });
    expect(driver.listEvents("LeaseLost").map(({ data }) => data.reason)).toEqual(["crashed", "bystander"]);
    expect(replacement.listLeases()).toHaveLength(2);
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });

  test("ends 1,024 leases with the largest error", () => {
    const driver = new Driver();
    const member = driver.registerProcess("m", { slots: 1_024 });
    for (let index = 0; index < 1_024; index += 1) driver.submit("a", `a${index}`);
    member.sendRequest("leave", {
      crash: { error: { code: "x", message: "\0".repeat(8_192), stack: "\0".repeat(8_192) } },
    });
    expect(driver.sendRequest("pool", {}).counts).toMatchObject({ leased: 0, queued: 1_024 });
  });
});

test("a bystander's release is not billed, unless it asks for a delay", () => {
  const { driver, member } = startSharedProcess();
  driver.sendRequest("pause", {});
  member.release("returned", { reason: "bystander", workMs: 900 });
  member.release("returned", { reason: "bystander", workMs: 900, delayMs: 1 });
  expect(getUsage(driver, "a")).toMatchObject({ leases: 0, heldMs: 0, workMs: 0 });
  expect(getUsage(driver, "b")).toMatchObject({ leases: 1, heldMs: 1_000, workMs: 900 });
});

test("a late error is recorded once, also for a stored execution, and leaves the outcome unchanged", () => {
  const { driver, member, tokens } = startSharedProcess();
  member.release("completed", { output: 7 });
  driver.saveCheckpoint();
  const before = driver.getExecution("a", "a1");
  driver.advanceTime(100);
  const report = { token: tokens[0]!, tenantId: "a", executionId: "a1", attempt: 1, error: ERROR };
  for (const _ of [1, 2]) {
    member.sendRequest("reportLateError", report);
    expect(driver.getExecution("a", "a1")).toEqual({ ...before, lateError: ERROR });
    driver.saveCheckpoint();
    driver.restart();
  }
  expect(driver.listEvents("LateErrorReported")).toHaveLength(1);
  expect(catchRejection(() => member.sendRequest("reportLateError", { ...report, attempt: 2 }))?.code).toBe(
    "not_found",
  );
});

describe("the crash backoff", () => {
  type Member = ReturnType<Driver["registerProcess"]>;
  const FAULTS: Record<string, (driver: Driver, member: Member) => unknown> = {
    "a reported crash": (_, member) => member.sendRequest("leave", { crash: {} }),
    "a timeout of the process": (_, member) => member.timeOut(),
    "an uncaught error": (_, member) => member.release("failed", { isCrash: true, drainReason: "uncaught" }),
    "an expired lease": (driver) => driver.advanceTime(1_000),
    "a late error"(driver, member) {
      const { token, executionId, attempt } = driver.listEvents("LeaseGranted").at(-1)!.data;
      member.release("completed", { drainReason: "leak" });
      member.sendRequest("reportLateError", { token, tenantId: "a", executionId, attempt, error: ERROR });
    },
  };

  test.for(Object.keys(FAULTS))("begins at the third fault that is %s, and blocks no other tenant", async (name) => {
    const driver = new Driver({ leaseTtlMs: 1_000, maxLostLeases: 1 });
    for (const index of [1, 2, 3, 4]) driver.submit("a", `a${index}`);
    for (const index of [1, 2, 3]) FAULTS[name]!(driver, driver.registerProcess(`m${index}`));
    driver.saveCheckpoint();
    driver.restart();
    const member = driver.registerProcess("m4");
    expect(driver.getExecution("a", "a4")).toMatchObject({ status: "queued", blockedBy: "crash_backoff" });
    driver.submit("b", "b1");
    expect(member.getRunningId()).toBe("b1");
    member.release();
    driver.advanceTime(500);
    expect(member.getRunningId()).toBe("a4");
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });

  test.for([1, 2])("bounds the processes that 1,000 jobs cost in 10 minutes, where 1 in %i crashes", (crashPeriod) => {
    const driver = new Driver({ maxLostLeases: 1 });
    for (let index = 0; index < 1_000; index += 1) driver.submit("a", String(index));
    let member = driver.registerProcess("m");
    for (let second = 0; second < 600; second += 1) {
      while (member.getRunningId() && Number(member.getRunningId()) % crashPeriod !== 0) member.release();
      if (member.getRunningId()) {
        member.sendRequest("leave", { crash: {} });
        member = driver.registerProcess("m");
      }
      driver.advanceTime(1_000);
    }
    expect(driver.listEvents("LeaseLost").length).toBeGreaterThan(10);
    expect(driver.listEvents("LeaseLost").length).toBeLessThan(22);
  });

  test("is not triggered by one machine that fails with many leases, nor by faults that are minutes apart", () => {
    const driver = new Driver({ maxLostLeases: 100 });
    for (let index = 0; index < 16; index += 1) driver.submit("a", `a${index}`);
    for (let failureCount = 0; failureCount < 5; failureCount += 1) {
      const members = Array.from({ length: 16 }, (_, index) => driver.registerProcess(`m${index}`));
      for (const member of members) member.timeOut();
      driver.advanceTime(120_000);
    }
    expect(driver.listEvents("LeaseLost")).toHaveLength(80);
    expect(getBackoffs(driver)).toEqual([]);
  });

  test("survives a change of settings, and ends when an operator resumes the tenant", () => {
    const driver = new Driver({ maxLostLeases: 100 });
    driver.submit("a", "a1");
    for (const _ of [1, 2, 3]) driver.registerProcess("m").sendRequest("leave", { crash: {} });
    const member = driver.registerProcess("m");
    driver.sendRequest("configure", { tenantDefaults: { weight: 2 } });
    expect(driver.getExecution("a", "a1").blockedBy).toBe("crash_backoff");
    driver.advanceTime(0);
    expect(driver.getExecution("a", "a1").blockedBy).toBe("crash_backoff");
    driver.sendRequest("unpause", { tenantId: "a" });
    expect(member.getRunningId()).toBe("a1");
  });

  test("sends a tenant with faults to a process that runs no other tenant", () => {
    const driver = new Driver();
    driver.submit("a", "a1");
    driver.registerProcess("m0").sendRequest("leave", { crash: {} });
    driver.sendRequest("cancel", { tenantId: "a", executionId: "a1" });
    const empty = driver.registerProcess("m1", { slots: 2 });
    const shared = driver.registerProcess("m2", { slots: 2 });
    driver.submit("b", "b1");
    driver.submit("a", "a2");
    expect([shared.getRunningId(), empty.getRunningId()]).toEqual(["b1", "a2"]);
  });

  test.for([{ hostileIds: ["h"] }, { hostileIds: ["h", "i"] }])(
    "lets long work finish despite crashes of unknown cause by $hostileIds",
    async ({ hostileIds }) => {
      const driver = new Driver();
      const random = createSeededRandom(1);
      driver.getFraction = () => random.nextInteger(1_000) / 1_000;
      driver.submit("b", "long");
      for (const tenantId of hostileIds)
        for (let index = 0; index < 50; index += 1) driver.submit(tenantId, String(index));
      let member = driver.registerProcess("m", { slots: 4 });
      for (let second = 0; second < 900 && driver.getExecution("b", "long").status !== "completed"; second += 1) {
        driver.advanceTime(1_000);
        const longLease = member.listLeases().find(({ tenantId }) => tenantId === "b");
        if (member.listLeases().some(({ tenantId }) => tenantId !== "b")) {
          member.sendRequest("leave", { crash: {} });
          member = driver.registerProcess("m", { slots: 4 });
        } else if (longLease !== undefined && driver.now - longLease.grantedAt >= 20_000) member.release();
      }
      expect(driver.getExecution("b", "long").status).toBe("completed");
      expect(getUsage(driver, "b")).toMatchObject({ leases: 1 });
      expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
    },
  );

  test("eventually fails work that crashes every process that it shares", () => {
    const driver = new Driver();
    driver.submit("h", "poison");
    driver.submit("b", "endless", { leaseTtlMs: 90 * 86_400_000 });
    let member = driver.registerProcess("m", { slots: 2 });
    for (let step = 0; step < 2_000 && driver.getExecution("h", "poison").status !== "failed"; step += 1) {
      if (member.listLeases().some(({ tenantId }) => tenantId === "h")) {
        member.sendRequest("leave", { crash: {} });
        // The other tenant is never backed off, so it is in every process that crashes.
        driver.sendRequest("unpause", { tenantId: "b" });
        member = driver.registerProcess("m", { slots: 2 });
      } else driver.advanceTime(getBackoffs(driver).findLast(({ tenantId }) => tenantId === "h")!.forMs);
    }
    expect(driver.getExecution("h", "poison").status).toBe("failed");
    expect(driver.getExecution("b", "endless").status).toBe("leased");
  });
});
