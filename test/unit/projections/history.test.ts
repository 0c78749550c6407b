// History rows and their content: under a trim, after a removal of payloads, and in a store that lacks them.
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { describe, expect, onTestFinished, test } from "vitest";
import { PoolState } from "../../../projections/pool-state.ts";
import { CheckpointStore } from "../../../src/storage/checkpoints/store.ts";
import { catchRejection, Driver, replayEvents } from "../../support/driver.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const ERROR = { code: "broken", message: "secret" };
const WRITE = { tenantId: "acme", instance: "i", name: "n", writeId: "e-write" };
const getRef = (executionId: string) => ({ tenantId: "acme", executionId });

/** Has a completed execution, a failed one, a cancelled one that a submit joined, and an operator's write. */
function createFinishedWork() {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "e-done", { input: "secret" });
  member.release("completed", { output: "secret" });
  driver.submit("acme", "e-failed", { input: "secret", instance: "x", executionClass: 0 });
  member.release("failed", { error: ERROR });
  for (const id of ["e-first", "e-joined"]) driver.submit("acme", id, { dedupeKey: "k", delayMs: 1_000 });
  driver.sendRequest("cancel", getRef("e-first"));
  driver.sendRequest("setState", { ...WRITE, value: "1" });
  return { driver, member };
}

function trimHistory(driver: Driver, { position, hash } = driver.head) {
  driver.emitEvent({ type: "HistoryTrimmed", data: { snapshotId: "s", start: { position, hash } } });
}

const listIds = (driver: Driver, filter = {}) =>
  driver.sendRequest("executions", filter).entries.map(({ executionId }) => executionId);

describe.for([
  ["in memory", () => {}],
  ["in the store", (driver: Driver) => [driver.saveCheckpoint(), driver.restart()]],
] as const)("with the rows %s", ([, prepare]) => {
  test("a repeated commit does not submit again what a trim has removed", () => {
    const driver = new Driver();
    const member = driver.registerProcess("m");
    driver.submit("acme", "e-parent", { instance: "x" });
    const { token } = member.listLeases()[0]!;
    const commit = { token, sequence: 1, state: { cursor: "1" }, submit: [{ executionId: "e-child", pipeline: "p" }] };
    member.sendRequest("commit", commit);
    driver.sendRequest("cancel", getRef("e-child"));
    prepare(driver);
    trimHistory(driver);
    const { position } = driver.head;
    member.sendRequest("commit", commit);
    expect(driver.head.position).toBe(position);
    expect(catchRejection(() => driver.getExecution("acme", "e-child"))?.code).toBe("not_found");
  });

  test("a trim hides finished work at once, and its ids can be used again", () => {
    const { driver, member } = createFinishedWork();
    driver.submit("acme", "e-running");
    prepare(driver);
    trimHistory(driver);
    expect(catchRejection(() => driver.getExecution("acme", "e-done"))?.code).toBe("not_found");
    expect(driver.sendRequest("retry", getRef("e-failed"))).toBe("not_found");
    expect(driver.submit("acme", "e-joined", { dedupeKey: "k", delayMs: 1_000 }).duplicate).toBe(false);
    expect(driver.submit("acme", "e-done", { input: "new" }).duplicate).toBe(false);
    member.release();
    member.release("completed", { output: "new" });
    for (let round = 0; round < 2; round += 1) {
      expect(listIds(driver)).toEqual(["e-running", "e-joined", "e-done"]);
      expect(driver.getExecution("acme", "e-done").output).toBe("new");
      expect(driver.submit("acme", "e-done", { input: "new" }).duplicate).toBe(true);
      Array.from(driver.store.deleteHistoryRows());
    }
  });

  test("a retry does not depend on the trimmed run, and a late error does not delay the trim", () => {
    const { driver, member } = createFinishedWork();
    const start = driver.head;
    const { token } = driver.listEvents("LeaseGranted")[0]!.data;
    member.sendRequest("reportLateError", { ...getRef("e-done"), token, attempt: 1, error: ERROR });
    prepare(driver);
    driver.sendRequest("retry", getRef("e-failed"));
    trimHistory(driver, start);
    expect(listIds(driver)).toEqual(["e-failed"]);
    expect(driver.getExecution("acme", "e-failed")).toMatchObject({ run: 2, attempts: 2, instance: "x", error: null });
    expect(driver.sendRequest("input", getRef("e-failed"))).toEqual({ input: "secret" });
  });

  test.for(["TenantErased", "ContentExpired"] as const)("after %s, results have no content and say so", (type) => {
    const { driver } = createFinishedWork();
    prepare(driver);
    const throughPosition = driver.head.position;
    driver.emitEvent(
      type === "TenantErased"
        ? { type, data: { tenantId: "acme" } }
        : { type, data: { snapshotId: "s", throughPosition } },
    );
    expect(driver.sendRequest("executions", {}).entries).toMatchObject([
      { status: "completed", output: null, isErased: true },
      { status: "failed", error: null, isErased: true },
      expect.not.objectContaining({ isErased: true }),
    ]);
    expect(driver.sendRequest("input", getRef("e-done"))).toEqual({ input: null, isErased: true });
    expect(catchRejection(() => driver.sendRequest("retry", getRef("e-failed")))?.message).toMatch(
      /erased or has expired/,
    );
    expect(driver.submit("acme", "e-done", { input: "other" }).duplicate).toBe(true);
    expect(catchRejection(() => driver.submit("acme", "e-done", { pipeline: "x" }))?.code).toBe("execution_conflict");
  });
});

test("content retention keeps the input of work that was unfinished at its snapshot", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "e", { input: "kept" });
  const throughPosition = driver.head.position;
  member.release("completed", { output: "kept" });
  driver.emitEvent({ type: "ContentExpired", data: { snapshotId: "s", throughPosition } });
  expect(driver.getExecution("acme", "e")).not.toHaveProperty("isErased");
  expect(driver.sendRequest("input", getRef("e"))).toEqual({ input: "kept" });
});

test("a partial store rejects what depends on a missing row, and serves the rest", () => {
  const { driver, member } = createFinishedWork();
  driver.submit("acme", "e-running");
  const snapshotHead = driver.head;
  driver.restartFromSnapshot();
  const eventCount = driver.history.length;
  const calls = [
    () => driver.submit("acme", "e-done", { input: "secret" }),
    () => driver.submit("acme", "e-joined", { dedupeKey: "k" }),
    () => driver.sendRequest("setState", { ...WRITE, value: "2" }),
    () =>
      member.sendRequest("commit", {
        token: member.listLeases()[0]!.token,
        submit: [{ executionId: "e-done", pipeline: "sync" }],
      }),
    () => listIds(driver),
    () => listIds(driver, { status: "failed" }),
    ...(["execution", "input", "cancel", "interrupt", "retry"] as const).map(
      (op) => () => driver.sendRequest(op, getRef("e-failed")),
    ),
  ];
  expect(calls.map((call) => catchRejection(call)?.code)).toEqual(calls.map(() => "unavailable"));
  expect(driver.history.length).toBe(eventCount);

  driver.advanceTime(1);
  expect(driver.submit("acme", "e-running").duplicate).toBe(true);
  for (const id of ["f-2", "f-1"]) expect(driver.submit("acme", id).duplicate).toBe(false);
  expect(driver.submit("other", "a").duplicate).toBe(false);
  expect(listIds(driver, { status: "leased" })).toEqual(["e-running"]);
  expect(listIds(driver, { since: new Date(driver.now).toISOString() })).toEqual(["f-2", "f-1", "a"]);

  driver.restart();
  expect(driver.state.history.isPartial).toBe(true);
  trimHistory(driver, snapshotHead);
  expect(listIds(driver)).toEqual(["e-running", "f-2", "f-1", "a"]);
  expect(driver.store.missingHistory).toBeUndefined();
});

test("a store in a file deletes trimmed rows by itself, and stays as large under steady load", async () => {
  const path = join(createTempDir(), "store.db");
  const store = new CheckpointStore(path);
  onTestFinished(() => store.close());
  using reader = new DatabaseSync(path);
  const selectCount = (sql: string) => Object.values(reader.prepare(sql).get()!)[0] as number;
  const driver = new Driver();
  const state = new PoolState(store);
  const pageCounts = [];
  for (let round = 0; round < 4; round += 1) {
    for (let index = 0; index < 600; index += 1) {
      const ids = ["first", "joined"].map((name) => `${round}-${index}-${name}`.padEnd(100));
      for (const id of ids) driver.submit("acme", id, { dedupeKey: "k" });
      driver.sendRequest("cancel", getRef(ids[0]!));
    }
    store.save(replayEvents(state, driver.history), driver.head);
    pageCounts.push(selectCount("PRAGMA page_count"));
    trimHistory(driver);
    store.save(replayEvents(state, driver.history), driver.head);
    await expect
      .poll(() => selectCount("SELECT (SELECT count(*) FROM executions) + (SELECT count(position) FROM rows)"))
      .toBe(0);
  }
  expect(pageCounts.at(-1)).toBeLessThanOrEqual(pageCounts[0]! + 2);
});

test("a release whose payload is only a reason keeps the last error, and results omit the reason", () => {
  const driver = new Driver();
  const member = driver.registerProcess("m");
  driver.submit("acme", "e", { retries: 1 });
  member.release("failed", { error: ERROR, reason: "a secret reason" });
  driver.advanceTime(60_000);
  member.release("returned", { reason: "a secret reason" });
  expect(driver.getExecution("acme", "e")).toMatchObject({ attempts: 3, error: ERROR });
  expect(driver.getExecution("acme", "e")).not.toHaveProperty("reason");
});

test.for([undefined, "text", { tracestate: "own" }, '","tracestate":"'])(
  "the tracestate in a submit's payload is not part of the input %j, and survives a retry",
  (input) => {
    const driver = new Driver();
    const traceparent = `00-${"1".repeat(32)}-${"2".repeat(16)}-01`;
    driver.submit("acme", "e", { input, traceparent, tracestate: 'a="1' });
    driver.sendRequest("cancel", getRef("e"));
    expect(driver.sendRequest("input", getRef("e"))).toEqual({ input: input ?? null });
    expect(driver.submit("acme", "e", { input }).duplicate).toBe(true);
    driver.sendRequest("retry", getRef("e"));
    const { grants } = driver.registerProcess("m").sendRequest("heartbeat", { leases: [] });
    expect(grants).toEqual([expect.objectContaining({ traceparent, tracestate: 'a="1', ...(input && { input }) })]);
  },
);
