import { describe, expect, test } from "vitest";
import { appendForgedEvents, auditEvents, truncateHistory } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

const ref = { tenantId: "a", executionId: "e" };
const error = { code: "work_failed", message: "aborted" };

/** The pool is paused, so that a requeued execution stays in the queue. Any charged failure or loss would fail it. */
function startExecution() {
  const driver = new Driver({ retries: 0, maxLostLeases: 1, leaseTtlMs: 1_000 });
  const member = driver.registerProcess("m");
  driver.submit("a", "e");
  driver.submit("a", "next");
  driver.sendRequest("pause", {});
  const interrupt = (requeue?: boolean) => driver.sendRequest("interrupt", { ...ref, requeue });
  return { driver, member, interrupt };
}

const ENDINGS: Record<string, (member: DrivenProcess, driver: Driver) => unknown> = {
  fails: (member) => member.release("failed", { error }),
  "fails permanently": (member) => member.release("failed", { error, isFinal: true }),
  "returns a partial result": (member) => member.release("completed", { output: 1, isPartial: true }),
  yields: (member) => member.release("returned"),
  "ignores its signal past the TTL": (_, driver) => driver.advanceTime(1_000),
  "loses its member": (member) => member.timeOut(),
};

describe.each(Object.entries(ENDINGS))("work that %s", (_, endLease) => {
  test("is requeued first in its queue at no cost, also after a restart from a snapshot", async () => {
    const { driver, member, interrupt } = startExecution();
    expect([interrupt(true), interrupt(true)]).toEqual(["interrupted", "interrupted"]);
    driver.restartFromSnapshot();
    endLease(member, driver);
    expect(driver.listEvents("InterruptRequested")).toHaveLength(1);
    expect(driver.getExecution("a", "e")).toMatchObject({ status: "queued", positionInTenant: 1, output: null });
    expect(driver.state.executions.get("a", "e")).toMatchObject({ failures: 0, lostLeases: 0 });
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });

  test.each([true, false])("does not run again after a plain interrupt (requeue first: %s)", async (isRequeueFirst) => {
    const { driver, member, interrupt } = startExecution();
    expect(interrupt(isRequeueFirst)).toBe("interrupted");
    expect(interrupt(!isRequeueFirst)).toBe(isRequeueFirst ? "interrupted" : "already_interrupted");
    endLease(member, driver);
    expect(driver.getExecution("a", "e").status).toBe(_ === "returns a partial result" ? "completed" : "cancelled");
    expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
  });
});

test("a full result stands", () => {
  const { driver, member, interrupt } = startExecution();
  interrupt(true);
  member.release("completed", { output: 1 });
  expect(driver.getExecution("a", "e")).toMatchObject({ status: "completed", output: 1 });
});

test("a delay that the work requests stands", () => {
  const { driver, member, interrupt } = startExecution();
  interrupt(true);
  member.release("returned", { delayMs: 500, isPartial: true });
  expect(driver.getExecution("a", "e").status).toBe("scheduled");
});

test("the requeue does not apply to the next attempt", () => {
  const { driver, member, interrupt } = startExecution();
  interrupt(true);
  member.release("failed", { error });
  driver.sendRequest("unpause", {});
  expect(driver.sendRequest("interrupt", { ...ref, requeue: true, attempt: 1 })).toBe("not_leased");
  member.release("failed", { error });
  expect(driver.getExecution("a", "e")).toMatchObject({ status: "failed", attempts: 2 });
});

test.each([
  [true, { outcome: "cancelled", status: "cancelled" }, /was to be requeued/],
  [true, { outcome: "failed", status: "scheduled" }, /was to be requeued/],
  [false, { outcome: "returned", status: "queued" }, /was interrupted, but/],
])("the checker rejects a forged lease end (requeue: %s, %o)", async (requeue, forged, problem) => {
  const { driver, member, interrupt } = startExecution();
  interrupt(requeue);
  member.release("failed", { error });
  const { type, data, position } = driver.listEvents("LeaseReleased")[0]!;
  const history = appendForgedEvents(truncateHistory(driver.history, position - 1), {
    type,
    data: { ...data, ...forged },
  });
  expect(await auditEvents(history)).toMatchObject({ ok: false, position, problem: expect.stringMatching(problem) });
});

test("the checker rejects a requeue that overrides a cancellation", async () => {
  const { driver, interrupt } = startExecution();
  interrupt();
  const { type, data } = driver.listEvents("InterruptRequested")[0]!;
  const history = appendForgedEvents(driver.history, { type, data: { ...data, isRequeue: true } });
  expect(await auditEvents(history)).toMatchObject({ ok: false, problem: expect.stringMatching(/earlier interrupt/) });
});
