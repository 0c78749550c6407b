import { describe, expect, test } from "vitest";
import type { Fields } from "../../../../src/protocol/operations.ts";
import { Driver, catchRejection } from "../../../support/driver.ts";
import type { DrivenProcess } from "../../../support/driver.ts";

const REF = { tenantId: "a", executionId: "e" };
const TTL_MS = 10_000;

function startLease(config: Fields<"configure"> = {}) {
  const driver = new Driver({ leaseTtlMs: TTL_MS, ...config });
  const member = driver.registerProcess("m");
  driver.submit("a", "e", { instance: "shop" });
  return { driver, member, token: member.listLeases()[0]!.token };
}

const listEndings = (driver: Driver) => driver.listEvents("LeaseReleased", "LeaseExpired", "LeaseLost");

const ENDINGS = {
  success: (_, member) => member.release(),
  failure: (_, member) => member.release("failed"),
  "a return by the SDK": (_, member) => member.release("returned"),
  rejection: (_, member) => member.release("refused"),
  "the TTL": (driver) => driver.advanceTime(TTL_MS),
  "the TTL, as the member reports": (_, member) => member.release("expired"),
  "a member timeout": (_, member) => member.timeOut(),
  supersession: (driver, member) => [driver.registerProcess("m").sendRequest("leave", {}), member.timeOut()],
  leaving: (_, member) => member.sendRequest("leave", {}),
} satisfies Record<string, (driver: Driver, member: DrivenProcess) => unknown>;

describe.for<[keyof typeof ENDINGS, string, string, string, string]>([
  ["success", "LeaseReleased", "completed", "completed", "idle"],
  ["failure", "LeaseReleased", "scheduled", "failed", "idle"],
  ["a return by the SDK", "LeaseReleased", "queued", "queued", "idle"],
  ["rejection", "LeaseReleased", "queued", "queued", "leased"],
  ["the TTL", "LeaseExpired", "queued", "failed", "draining"],
  ["the TTL, as the member reports", "LeaseExpired", "queued", "failed", "draining"],
  ["a member timeout", "LeaseLost", "queued", "failed", "gone"],
  ["supersession", "LeaseLost", "queued", "failed", "gone"],
  ["leaving", "LeaseLost", "queued", "queued", "gone"],
])("a lease that ends by %s", ([name, type, statusWithRetries, statusWithoutRetries, memberStatus]) => {
  function endLease(config: Fields<"configure">, isInterrupted = false) {
    const { driver, member, token } = startLease(config);
    // maxConcurrent is 0, so that requeued work is not granted again.
    driver.sendRequest("configure", { tenants: { a: { maxConcurrent: 0 } } });
    if (isInterrupted) driver.sendRequest("interrupt", REF);
    ENDINGS[name](driver, member);
    expect(listEndings(driver)).toMatchObject([{ type, data: { ...REF, token, pipeline: "sync", attempt: 1 } }]);
    return [
      driver.sendRequest("execution", REF).status,
      driver.sendRequest("members", {}).entries[0]?.status ?? "gone",
    ];
  }

  test(`leaves the work ${statusWithRetries} and the member ${memberStatus}`, () => {
    expect(endLease({ retries: 1 })).toEqual([statusWithRetries, memberStatus]);
  });

  test(`leaves the work ${statusWithoutRetries} when retries and maxLostLeases are exhausted`, () => {
    expect(endLease({ retries: 0, maxLostLeases: 1 })).toEqual([statusWithoutRetries, memberStatus]);
  });

  test("is cancelled after an interrupt, unless it succeeded", () => {
    expect(endLease({ retries: 1 }, true)).toEqual([name === "success" ? "completed" : "cancelled", memberStatus]);
  });
});

test("requeued work goes to the front of its class, and keeps its original queuedAtUtc", () => {
  const { driver, member } = startLease();
  driver.submit("a", "batch");
  driver.submit("a", "urgent", { executionClass: 0 });
  driver.advanceTime(500);
  member.timeOut();
  const { entries } = driver.sendRequest("queue", {});
  expect(entries.map(({ executionId }) => executionId)).toEqual(["urgent", "e", "batch"]);
  expect(entries[1]!.queuedAtUtc).toBe("2027-01-01T00:00:00.000Z");
});

test("lost leases use no retry, and the third fails the work with the cause", () => {
  const { driver, member } = startLease({ retries: 1, retryBackoffMs: 0 });
  member.timeOut();
  driver.registerProcess("n");
  driver.advanceTime(TTL_MS);
  const last = driver.registerProcess("o");
  last.release("failed");
  driver.advanceTime(0);
  expect(last.getRunningId()).toBe("e");
  last.timeOut();
  expect(driver.sendRequest("execution", REF)).toMatchObject({
    status: "failed",
    attempts: 4,
    error: { code: "lease_lost", message: expect.stringContaining("maxLostLeases") },
  });
});

test("the reply to a release contains the next lease, and a duplicate gets the same reply and writes nothing", () => {
  const { driver, member, token } = startLease();
  driver.submit("b", "next", { input: [1] });
  driver.advanceTime(40);
  const reply = member.release("completed", { output: "first", workMs: 30 });
  expect(reply.next).toMatchObject({ tenantId: "b", executionId: "next", input: [1], attempt: 1, ttlMs: TTL_MS });
  expect(member.sendRequest("release", { token, outcome: "failed" })).toEqual(reply);
  expect(listEndings(driver)).toMatchObject([{ data: { outcome: "completed", heldMs: 40, workMs: 30 } }]);
});

test("a member that rejected a lease gets no other until it reports that it is not busy", () => {
  const { member } = startLease();
  member.release("refused");
  member.sendRequest("heartbeat", { busy: ["m"] });
  expect(member.getRunningId()).toBeUndefined();
  expect(member.sendRequest("heartbeat", { busy: [], leases: [] }).grants).toMatchObject([
    { executionId: "e", attempt: 2 },
  ]);
});

test("an interrupted lease keeps its member until the release", () => {
  const { driver, member, token } = startLease();
  driver.submit("b", "next");
  driver.sendRequest("interrupt", REF);
  expect(member.sendRequest("heartbeat", { leases: [token] })).toMatchObject({ stop: [token], lost: [], grants: [] });
  expect(member.release("failed").next?.executionId).toBe("next");
});

test("only its holder can end, extend or write under a lease, and only while it lasts", () => {
  const { driver, member, token } = startLease();
  const getRejectionCodes = (process: DrivenProcess) =>
    [
      () => process.sendRequest("release", { token, outcome: "completed" }),
      () => process.sendRequest("extend", { token, ttlMs: 1 }),
      () => process.sendRequest("getState", { token, name: "cursor" }),
      () => process.sendRequest("commit", { token, sequence: 1, state: { cursor: "1" } }),
    ].map((call) => catchRejection(call)?.code);
  expect(getRejectionCodes(driver.registerProcess("other"))).toEqual(Array(4).fill("lease_lost"));
  driver.advanceTime(TTL_MS);
  expect(getRejectionCodes(member)).toEqual(Array(4).fill("lease_lost"));
  expect(member.sendRequest("heartbeat", { leases: [token] }).lost).toEqual([token]);
});

test("heartbeats do not extend a lease; extend does, up to maxLeaseMs, and never shortens it", () => {
  const { driver, member, token } = startLease({ maxLeaseMs: 2 * TTL_MS });
  driver.advanceTime(TTL_MS - 1);
  expect(catchRejection(() => member.sendRequest("extend", { token, ttlMs: 2 * TTL_MS + 1 }))?.message).toMatch(
    /^ttlMs: /,
  );
  expect(member.sendRequest("extend", { token, ttlMs: 2 * TTL_MS })).toEqual({ ttlMs: 2 * TTL_MS });
  expect(member.sendRequest("extend", { token, ttlMs: 1 })).toEqual({ ttlMs: 2 * TTL_MS });
  driver.advanceTime(2 * TTL_MS - 1);
  member.sendRequest("heartbeat", { leases: [token] });
  expect(member.getRunningId()).toBe("e");
  driver.advanceTime(1);
  expect(member.getRunningId()).toBeUndefined();
});

test("a lease that expired without a leader gets one grace period, not one for each restart", () => {
  const { driver, member } = startLease({ memberTimeoutMs: 3_000 });
  driver.restart(TTL_MS);
  driver.saveCheckpoint();
  driver.restart(2_999);
  expect(member.getRunningId()).toBe("e");
  driver.restart(1);
  expect(driver.listEvents("LeaseExtended", "LeaseExpired")).toMatchObject([
    { data: { isGrace: true, ttlMs: 3_000 } },
    { type: "LeaseExpired" },
  ]);
});

test("a superseded process is rejected permanently, and its lease is reassigned only after its timeout", () => {
  const { driver, member, token } = startLease();
  const successor = driver.registerProcess("m");
  expect(catchRejection(() => member.release())?.code).toBe("lease_lost");
  expect(successor.getRunningId()).toBeUndefined();
  member.timeOut();
  expect(successor.listLeases()[0]!.token).toBeGreaterThan(token);
  successor.sendRequest("leave", {});
  driver.saveCheckpoint();
  driver.restart();
  expect(catchRejection(() => member.sendRequest("register", {}))?.code).toBe("superseded");
});

test("tokens exceed the highestToken that a process reports, and an implausibly large one is rejected", () => {
  const driver = new Driver();
  const highestToken = (driver.now + 3_600_000) * 1_000;
  const member = driver.registerProcess("m", { highestToken });
  driver.submit("a", "e");
  expect(member.listLeases()[0]!.token).toBe(highestToken + 1);
  expect(catchRejection(() => driver.registerProcess("n", { highestToken: Number.MAX_SAFE_INTEGER }))?.message).toMatch(
    /^highestToken: /,
  );
});

test("an election skips the tokens that a discarded history may have granted ahead of the clock", () => {
  const driver = new Driver();
  const highestToken = (driver.now + 5_000) * 1_000;
  const member = driver.registerProcess("m", { highestToken });
  driver.restart(600);
  driver.submit("a", "e");
  expect(member.listLeases()[0]!.token).toBe(highestToken + 600_000 + 1);
});

test("a write with an old sequence number is never applied again", () => {
  const { driver, member, token } = startLease();
  const writeCursor = (sequence: number, cursor: string) =>
    member.sendRequest("commit", { token, sequence, state: { cursor } });
  writeCursor(1, "one");
  writeCursor(2, "two");
  writeCursor(2, "two again");
  catchRejection(() => writeCursor(1, "one"));
  expect(member.sendRequest("getState", { token, name: "cursor" })).toEqual({ value: "two" });
  expect(driver.listEvents("StateWritten")).toHaveLength(2);
});
