import * as fc from "fast-check";
import { expect, test } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { Checker } from "../../../../src/audit/checker/checker.ts";
import { SnapshotRows } from "../../../../src/audit/checker/snapshot-rows.ts";
import { listSnapshotContent } from "../../../../src/storage/checkpoints/snapshot-writer.ts";
import { CheckpointStore } from "../../../../src/storage/checkpoints/store.ts";
import { appendForgedEvents, auditEvents, truncateHistory } from "../../../support/audit-fixtures.ts";
import { createBatchPool, releaseAll, returnUnstarted, submitMany } from "../../../support/batches.ts";
import { Driver, replayEvents } from "../../../support/driver.ts";
import { arbitraryRoutedSteps, runSteps } from "../../../support/histories.ts";
import type { Step } from "../../../support/histories.ts";
import { decodeRecords } from "../../../support/records.ts";

const RUNS = Number(process.env.LEASEHOLD_TEST_RUNS ?? 30);

/** Most members take batches, and most submits and releases come several at a time. */
function addBatches(step: Step, index: number): Step[] {
  if (step.kind === "register")
    return [{ ...step, registration: { ...step.registration, maxBatchSize: [3, 5, 1][index % 3] } } as Step];
  if (step.kind === "limit" && index % 2 === 0)
    return [{ ...step, limits: { ...step.limits, rateLimit: { max: 4, perMs: 2_000 } } } as Step];
  return step.kind === "submit" || step.kind === "release" ? Array(1 + (index % 4)).fill(step) : [step];
}

function returnLastOfBatch(driver: Driver) {
  const lease = [...driver.state.leases.listLeases()].findLast(({ batchToken }) => batchToken !== undefined);
  const holder = lease && driver.state.members.table.get(lease.processKey);
  if (holder === undefined || holder.isSuperseded) return;
  const fields = { incarnation: holder.incarnation, token: lease!.token, reason: "not_started" };
  driver.sendRequest("release", { ...fields, outcome: "returned" }, { kind: "member", id: holder.id });
}

function listRows(store: CheckpointStore) {
  return [...listSnapshotContent(store).rows].flatMap((row) => (row ? JSON.parse(JSON.stringify(row)) : []));
}

test("any history with batches verifies, also from a snapshot, and a replay gives its state", async () => {
  const seenTables = new Set<string>();
  const property = fc.property(arbitraryRoutedSteps(70), (steps) => {
    const snapshots: { position: number; rows: SnapshotRows }[] = [];
    let stepCount = 0;
    const { driver } = runSteps(steps.flatMap(addBatches), (each) => {
      if (++stepCount % 7 === 0) returnLastOfBatch(each);
      if (stepCount % 31 !== 0) return;
      each.saveCheckpoint();
      const rows = new SnapshotRows();
      for (const row of listRows(each.store)) {
        rows.add(row);
        seenTables.add(row.table);
      }
      snapshots.push({ position: each.history.length, rows });
    });
    const events = decodeRecords(driver.history);
    for (const { position, rows } of [{ position: 0, rows: undefined }, ...snapshots]) {
      const checker = new Checker(new Map());
      if (rows !== undefined) checker.restore(rows);
      for (const event of events.slice(position)) checker.check(event);
    }
    const store = new CheckpointStore(":memory:");
    store.save(replayEvents(new PoolState(store), driver.history), driver.head);
    driver.saveCheckpoint();
    expect(listRows(store)).toEqual(listRows(driver.store));
    store.close();
  });
  await fc.assert(property, { seed: 21, numRuns: RUNS });
  expect([...seenTables]).toEqual(expect.arrayContaining(["deficits", "rounds", "shares", "grant-times"]));
});

/** Replaces the last event of `type` by a copy with `change`, and drops what follows it. */
function forgeLastEvent(driver: Driver, type: "LeaseGranted" | "LeaseReleased" | "LeaseLost", change: object) {
  const { position, data, at } = driver.listEvents(type).at(-1)!;
  return appendForgedEvents(truncateHistory(driver.history, position - 1), { type, data: { ...data, ...change }, at });
}

/** Adds `executionId` to the batch of the last grant. */
function forgeFurtherGrant(driver: Driver, executionId: string, change: object = {}) {
  const { data } = driver.listEvents("LeaseGranted").at(-1)!;
  const fields = { executionId, token: data.token + 1, ttlMs: 902_000, batchToken: data.batchToken ?? data.token };
  return appendForgedEvents(driver.history, { type: "LeaseGranted", data: { ...data, ...fields, ...change } });
}

const FORGERIES: [string, string, RegExp, () => ReturnType<typeof appendForgedEvents>][] = [
  [
    "another tenant's execution",
    "one-lease",
    /another tenant or member/,
    () => {
      const driver = new Driver();
      for (const tenantId of ["a", "b"]) submitMany(driver, tenantId, 2);
      driver.registerProcess("m", { maxBatchSize: 4 });
      return forgeFurtherGrant(driver, "b0", { tenantId: "b" });
    },
  ],
  [
    "more than maxBatchSize",
    "one-lease",
    /but may have 4/,
    () => forgeFurtherGrant(createBatchPool({}, 5).driver, "a4"),
  ],
  [
    "an execution that is added later",
    "one-lease",
    /does not directly follow/,
    () => {
      const { driver } = createBatchPool({}, 2);
      driver.submit("a", "late");
      return forgeFurtherGrant(driver, "late");
    },
  ],
  [
    "a longer TTL",
    "one-lease",
    /its batch began with/,
    () => forgeLastEvent(createBatchPool().driver, "LeaseGranted", { ttlMs: 1e9 }),
  ],
  [
    "an execution out of order",
    "fair-turns",
    /"a3" .* is skipped/,
    () => forgeLastEvent(createBatchPool({}, 5).driver, "LeaseGranted", { executionId: "a4" }),
  ],
  [
    "more grants than the rate limit",
    "fair-turns",
    /more than 2 times/,
    () => {
      const { driver } = createBatchPool({ tenantDefaults: { rateLimit: { max: 2, perMs: 1_000 } } });
      driver.history.splice(0, Infinity, ...truncateHistory(driver.history, driver.history.length - 1));
      return forgeFurtherGrant(driver, "a2");
    },
  ],
  [
    "the executions of a batch that crashed",
    "one-lease",
    /but may have 1/,
    () => {
      const { driver, member } = createBatchPool();
      member.timeOut();
      driver.registerProcess("n", { maxBatchSize: 4 });
      return forgeFurtherGrant(driver, "a1");
    },
  ],
  [
    "a turn before the previous batch is repaid",
    "fair-turns",
    /tenant "b".* is skipped for "a"/,
    () => {
      const driver = new Driver();
      for (const tenantId of ["a", "b"]) submitMany(driver, tenantId, 5);
      const member = driver.registerProcess("m", { maxBatchSize: 4 });
      const single = driver.registerProcess("n");
      releaseAll(member, { drainReason: "done" });
      single.release();
      return forgeLastEvent(driver, "LeaseGranted", { tenantId: "a", executionId: "a4" });
    },
  ],
  [
    "the member's time billed twice",
    "one-ending",
    /bills 1000 held/,
    () => {
      const { driver, member } = createBatchPool();
      driver.advanceTime(1_000);
      releaseAll(member, { workMs: 100 });
      return forgeLastEvent(driver, "LeaseReleased", { heldMs: 1_000, unbilledMs: undefined });
    },
  ],
  [
    "a free return of an execution that has run",
    "one-ending",
    /returned before it started/,
    () => {
      const { driver, member } = createBatchPool({}, 2);
      member.sendRequest("progress", { token: member.listLeases()[1]!.token, sequence: 1, progress: 1 });
      returnUnstarted(member, 1);
      return forgeLastEvent(driver, "LeaseReleased", { isWaived: true });
    },
  ],
  [
    "an execution that fails for the loss of its batch",
    "one-ending",
    /lost with its batch/,
    () => {
      const { driver, member } = createBatchPool();
      member.timeOut();
      return forgeLastEvent(driver, "LeaseLost", { status: "failed" });
    },
  ],
];

test.each(FORGERIES)("a batch with %s fails the %s check", async (_, rule, problem, forgeHistory) => {
  const history = forgeHistory();
  const expected = { ok: false, rule, position: history.length, problem: expect.stringMatching(problem) };
  expect(await auditEvents(history)).toMatchObject(expected);
});
