import * as fc from "fast-check";
import { expect, test } from "vitest";
import { PoolState } from "../../../projections/pool-state.ts";
import { CheckpointStore } from "../../../src/storage/checkpoints/store.ts";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import type { Head } from "../../../src/storage/ledger/ledger.ts";
import { IN_MEMORY } from "../../../src/storage/ledger/sqlite/sqlite-file.ts";
import { serializeExecution } from "../../../src/domain/queries/executions.ts";
import { listMemberEntries } from "../../../src/domain/queries/members.ts";
import type { PageEntry } from "../../../src/domain/queries/page.ts";
import { getPoolInfo } from "../../../src/domain/queries/pool.ts";
import { listQueueEntries } from "../../../src/domain/queries/queue.ts";
import { replayEvents } from "../../support/driver.ts";
import { runSteps, arbitraryRoutedSteps, arbitrarySteps } from "../../support/histories.ts";

const SEED = 20270102;
const ENDINGS = ["LeaseReleased", "LeaseExpired", "LeaseLost"] as const;

/**
 * Returns every stored row, and the query results from the indexes over them. Saves `state` first, to read the rows.
 */
function takeSnapshot(state: PoolState, store: CheckpointStore, head: Head) {
  store.save(state, head);
  const noFilter = { tenantId: undefined, status: undefined, since: undefined, until: undefined, afterPosition: 0 };
  const executions = [...store.listExecutions(noFilter)].filter((each) => typeof each !== "number");
  return {
    rows: state.tables.map(({ name }) => [name, [...store.listRows(name)].map((row) => JSON.stringify(row)).sort()]),
    executions,
    serialized: executions.map((each) =>
      serializeExecution(state, state.executions.get(each.tenantId, each.executionId)!),
    ),
    queue: [...(listQueueEntries(state, {}) as Iterable<PageEntry>)],
    members: [...listMemberEntries(state)],
    pool: getPoolInfo("etl", state),
    waiting: executions.map(({ tenantId }) => state.getWaitingCount(tenantId)),
    remainingConcurrency: executions.map(({ tenantId }) => state.queue.getRemainingConcurrency(tenantId)),
    due: state.executions.scheduled.toArray().map(({ executionId }) => executionId),
    expiring: [...state.leases.byExpiry].map(({ token }) => token),
    pendingTransitions: [
      Array.from(state.queue.rings.grantable, ({ key }) => key).sort(),
      state.instances.pendingInstances.size,
      state.leases.orphans.size,
    ],
  };
}

test("a replay of the ledger gives the live state", async () => {
  const types = new Set<string>();
  const property = fc.property(arbitrarySteps(120), (history) => {
    const { driver } = runSteps(history);
    const store = new CheckpointStore(IN_MEMORY);
    const replayed = takeSnapshot(replayEvents(new PoolState(store), driver.history), store, driver.head);
    expect(replayed).toEqual(takeSnapshot(driver.state, driver.store, driver.head));
    store.close();
    for (const { type } of driver.listEvents()) types.add(type);
  });
  await fc.assert(property, { seed: SEED, numRuns: 80 });
  // The histories must cover the rare event types, or the property is too weak.
  expect([...types]).toEqual(
    expect.arrayContaining([...ENDINGS, "ExecutionHeld", "ExecutionRetried", "MemberSuperseded", "MemberFreed"]),
  );
});

test("a checkpoint at any position, with the events after it, gives the live state and its rotation", async () => {
  const property = fc.property(fc.oneof(arbitrarySteps(70), arbitraryRoutedSteps(50)), (history) => {
    const { driver } = runSteps(history);
    const live = takeSnapshot(driver.state, driver.store, driver.head);
    for (let position = 1; position <= driver.history.length; position += 1) {
      const store = new CheckpointStore(IN_MEMORY);
      const head = driver.history[position - 1] ?? EMPTY_HEAD;
      const atPosition = takeSnapshot(replayEvents(new PoolState(store), driver.history, position), store, head);
      const restored = replayEvents(new PoolState(store), driver.history, position);
      expect(takeSnapshot(restored, store, head), `loaded at ${position}`).toEqual(atPosition);
      expect(takeSnapshot(replayEvents(restored, driver.history), store, driver.head), `from ${position}`).toEqual(
        live,
      );
      store.close();
    }
  });
  await fc.assert(property, { seed: SEED, numRuns: 15 });
});

test("after every step, an instance and a member have at most one execution, and no member is idle while work is grantable", async () => {
  const property = fc.property(arbitrarySteps(80), (history) => {
    runSteps(history, (driver) => {
      const entries = driver.sendRequest("queue", { limit: 10_000 }).entries;
      const active = entries.map((entry) => driver.state.executions.get(entry.borrowerTenantId, entry.executionId)!);
      const instances = active.flatMap(({ tenantId, instance }) => (instance ? `${tenantId} ${instance}` : []));
      expect(new Set(instances).size).toBe(instances.length);
      const slots = [...driver.state.leases.listLeases()].map(({ processKey, slot }) => `${processKey} ${slot}`);
      expect(new Set(slots).size).toBe(slots.length);

      const idleMembers = driver.sendRequest("members", {}).entries.filter(({ status }) => status === "idle");
      const grantable = active.filter(
        (each) => each.status === "queued" && driver.state.queue.getRemainingConcurrency(each.tenantId) > 0,
      );
      const isIdleFor = ({ poolKey = null, pipeline }) =>
        idleMembers.some(
          (member) =>
            member.poolKey === poolKey &&
            (member.pipelines.length === 0 || member.pipelines.some(({ name }) => name === pipeline)),
        );
      expect(grantable.filter(isIdleFor)).toEqual([]);
    });
  });
  await fc.assert(property, { seed: SEED, numRuns: 60 });
});

test("after any history all work can finish, each lease ends once, and each run has one outcome", async () => {
  const property = fc.property(arbitrarySteps(100), (history) => {
    const { driver, processes, refs } = runSteps(history);
    for (const process of processes) process.timeOut();
    driver.sendRequest("configure", { tenants: Object.fromEntries(refs.map(({ tenantId }) => [tenantId, null])) });
    driver.advanceTime(60_000);
    const members = [driver.registerProcess("plain"), driver.registerProcess("keyed", { poolKey: "k" })];
    for (let busy; (busy = members.find((each) => each.getRunningId()));) busy.release();
    expect(driver.sendRequest("pool", {}).counts).toMatchObject({ scheduled: 0, held: 0, queued: 0, leased: 0 });

    const tokens = driver.listEvents("LeaseGranted").map(({ data }) => data.token);
    const endings = driver.listEvents(...ENDINGS).map(({ data }) => data);
    expect(tokens).toEqual([...new Set(tokens)].sort((a, b) => a - b));
    expect(endings.map(({ token }) => token).sort((a, b) => a - b)).toEqual(tokens);
    const outcomes = [
      ...endings.filter(({ status }) => status !== "queued" && status !== "scheduled"),
      ...driver.listEvents("ExecutionCancelled").map(({ data }) => data),
    ];
    for (const ref of refs) {
      const ownOutcomes = outcomes.filter(({ executionId }) => executionId === ref.executionId);
      expect(ownOutcomes).toHaveLength(driver.sendRequest("execution", ref).run);
    }
  });
  await fc.assert(property, { seed: SEED, numRuns: 80 });
});
