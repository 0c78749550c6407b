import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { Checker } from "../../../../src/audit/checker/checker.ts";
import { SnapshotRows } from "../../../../src/audit/checker/snapshot-rows.ts";
import { listSnapshotContent } from "../../../../src/storage/checkpoints/snapshot-writer.ts";
import { appendForgedEvents, auditEvents, truncateHistory } from "../../../support/audit-fixtures.ts";
import { catchRejection, copyLiveState, replayEvents } from "../../../support/driver.ts";
import { FamilyDriver } from "../../../support/families.ts";
import { decodeRecords } from "../../../support/records.ts";

const RUNS = Number(process.env.LEASEHOLD_TEST_RUNS ?? 20);
const ID_COUNT = 40;

/** An id always has the same fields, so that submitting it again is a duplicate and not a conflict. */
function createWork(choice: number) {
  const index = choice % ID_COUNT;
  return {
    executionId: `e${index}`,
    instance: [undefined, "x", "x", "y", undefined][index % 5],
    dedupeKey: index % 7 === 0 ? "key" : undefined,
    delayMs: index % 11 === 0 ? 500 : undefined,
    executionClass: index % 3 === 0 ? 0 : 1,
  };
}

type Action = (driver: FamilyDriver, runningId: string | undefined, choices: number[]) => unknown;

const getId = (choice: number) => createWork(choice).executionId;
const wait: Action = (driver, id, [count, ...choices]) =>
  id && driver.waitForChildren(id, ...choices.slice(0, count! % 4).map(createWork));
const complete: Action = (driver, id) => id && driver.release(id);
const ACTIONS: Action[] = [
  wait,
  wait,
  wait,
  complete,
  complete,
  (driver, _, [choice]) => driver.submit("a", getId(choice!), createWork(choice!)),
  (driver, id, choices) => id && driver.submitChildren(id, ...choices.slice(0, 2).map(createWork)),
  (driver, id, [choice]) => id && driver.release(id, choice! % 2 ? "failed" : "returned"),
  (driver, _, [choice]) => driver.cancel(getId(choice!)),
  (driver, _, choices) => choices.map((choice) => driver.retry(getId(choice))),
  (driver, id, [choice]) =>
    id && driver.sendRequest("interrupt", { tenantId: "a", executionId: id, requeue: choice! % 2 === 0 }),
  (driver) => driver.advanceTime(600),
  (driver, _, [choice]) => (choice! % 2 ? driver.saveCheckpoint() : driver.restart()),
];

const arbitraryChoices = fc.array(fc.noBias(fc.nat(9_999)), { minLength: 6, maxLength: 6 });
const arbitrarySteps = fc.array(arbitraryChoices, { minLength: 120, maxLength: 120 });

function runSteps(steps: number[][], afterStep: (driver: FamilyDriver, index: number) => void = () => {}) {
  const driver = new FamilyDriver(3);
  driver.cacheLimitBytes = 0;
  for (const choice of [1, 4]) driver.submit("a", getId(choice), createWork(choice));
  for (const [index, [action, running, ...choices]] of steps.entries()) {
    const runningIds = driver.listRunningIds();
    catchRejection(() => ACTIONS[action! % ACTIONS.length]!(driver, runningIds[running! % runningIds.length], choices));
    afterStep(driver, index);
  }
  return driver;
}

function describeState(state: PoolState) {
  const { children, footprints, executions } = state;
  const tables = [children.groupTable, children.linkTable];
  const rows = tables.map((table) => [...table.values()].map((row) => JSON.parse(JSON.stringify(row))));
  return { rows: rows.map((each) => new Set(each)), heapBytes: footprints.heapBytes, counts: executions.counts };
}

test("every history is valid, loads from a snapshot at any step, and leaves nothing when its work has ended", async () => {
  const property = fc.property(arbitrarySteps, (steps) => {
    const loaded: { state: PoolState; checker: Checker }[] = [];
    const driver = runSteps(steps, ({ store, state, head }, index) => {
      if (index % 30 !== 20) return;
      store.save(state, head);
      const [rows, checker] = [new SnapshotRows(), new Checker(new Map())];
      for (const row of listSnapshotContent(store).rows) if (row) rows.add(JSON.parse(JSON.stringify(row)));
      checker.restore(rows);
      loaded.push({ state: new PoolState(copyLiveState(store)), checker });
    });
    const events = decodeRecords(driver.history);
    for (const { state, checker } of [...loaded, { state: new PoolState(), checker: new Checker(new Map()) }]) {
      for (const event of events.slice(state.progress.position)) checker.check(event);
      expect(describeState(replayEvents(state, driver.history))).toEqual(describeState(driver.state));
    }

    // Parents that need each other's instances wait until one is cancelled.
    for (; driver.state.executions.unfinishedCount > 0; driver.advanceTime(600)) {
      const [runningId] = driver.listRunningIds();
      if (runningId !== undefined) driver.release(runningId);
      else if (driver.state.executions.counts.scheduled === 0) {
        const { executionId } = driver.state.children.waiting.peekTenant("a")!.parent!;
        expect(driver.getExecution("a", executionId).blockedBy).toBe("deadlock");
        driver.cancel(executionId);
      }
    }
    expect(describeState(driver.state)).toMatchObject({ rows: [new Set(), new Set()], heapBytes: 0 });
  });
  await fc.assert(property, { seed: 20, numRuns: RUNS, endOnFailure: true });
}, 600_000);

test("a resumed parent lists each child that it submitted once, as its counts say", async () => {
  let checkCount = 0;
  const property = fc.property(arbitrarySteps, (steps) => {
    runSteps(steps, (driver) => {
      for (const executionId of driver.listRunningIds()) {
        const { total = 0, ...counts } = driver.getExecution("a", executionId).children ?? {};
        const outcomeCount = Object.values<number>(counts).reduce((sum, count) => sum + count, 0);
        if (total === 0 || outcomeCount < total) continue;
        const ids = driver.listChildren(executionId).entries.map((child) => child.executionId);
        expect([ids.length, new Set(ids).size, outcomeCount]).toEqual([total, total, total]);
        checkCount += 1;
      }
    });
  });
  await fc.assert(property, { seed: 21, numRuns: RUNS, endOnFailure: true });
  expect(checkCount).toBeGreaterThan(RUNS);
}, 600_000);

describe("a forged history", () => {
  const ref = (executionId: string) => ({ tenantId: "a", executionId });
  const submit = (fields: object) => ({
    ...ref("new"),
    pipeline: "sync",
    executionClass: 1,
    status: "held",
    ...fields,
  });
  const attach = (parentId: string, child: object) => ({ ...ref(parentId), children: [child] });

  /** "p" waits on its instance for "c", which runs beside the unrelated "q". "other" is held, and "done" is finished. */
  function createFamily() {
    const driver = new FamilyDriver(2);
    driver.submit("a", "done");
    driver.release("done");
    driver.submit("a", "p", { instance: "shop" });
    driver.submit("a", "q");
    driver.submit("a", "other", { instance: "shop" });
    driver.waitForChildren("p", "c");
    return driver;
  }

  test.for<[string, string, object, string]>([
    ["resumes a parent early", "ExecutionAdmitted", ref("p"), "resumes with 1 unfinished children"],
    ["gives a waiting parent's instance to other work", "ExecutionAdmitted", ref("other"), "takes the instance"],
    ["submits a child without a lease", "ExecutionQueued", submit({ parentExecutionId: "p" }), "waiting, not leased"],
    [
      "lends an instance to another parent's child",
      "ExecutionQueued",
      submit({ parentExecutionId: "q", instance: "shop", instanceAncestorId: "p" }),
      "is not a descendant",
    ],
    [
      "retains results for a finished execution",
      "ChildResultsRetained",
      { ...ref("done"), childIndexes: [0], bytes: 1 },
      "is completed",
    ],
    ["releases the results of a run without children", "ChildResultsReleased", ref("q"), "has no children"],
    ["attaches an ancestor", "ChildrenAttached", attach("c", { executionId: "p" }), "would wait for itself"],
    [
      "counts another outcome",
      "ChildrenAttached",
      attach("q", { executionId: "done", outcome: { status: "failed", position: 6 } }),
      "is completed, but is counted as failed",
    ],
  ])("fails if it %s", async ([, type, data, problem]) => {
    const result = await auditEvents(appendForgedEvents(createFamily().history, { type, data }));
    expect(result).toMatchObject({ ok: false, problem: expect.stringContaining(problem) });
  });

  test.for([
    ["its last child has an outcome", "p", {}, "still waits"],
    ["a child may use its instance", "c", { instance: "shop" }, "held without cause"],
  ] as const)("fails if it grants other work while a parent waits and %s", async ([, omittedId, fields, problem]) => {
    const driver = new FamilyDriver();
    driver.submit("a", "p", { instance: "shop" });
    driver.submitChildren("p", { executionId: "c", ...fields });
    driver.submit("b", "unrelated", { delayMs: 1_000 });
    driver.waitForChildren("p");
    driver.advanceTime(1_000);
    driver.release("c");
    const admission = driver.listEvents("ExecutionAdmitted").find(({ data }) => data.executionId === omittedId)!;
    const unrelated = { tenantId: "b", executionId: "unrelated" };
    const grant = { ...driver.listEvents("LeaseGranted").at(-1)!.data, ...unrelated, attempt: 1 };
    const history = appendForgedEvents(
      truncateHistory(driver.history, admission.position - 1),
      ...(omittedId === "c" ? [{ type: "ExecutionAdmitted", data: unrelated }] : []),
      { type: "LeaseGranted", data: grant },
    );
    expect(await auditEvents(history)).toMatchObject({ ok: false, problem: expect.stringContaining(problem) });
  });
});
