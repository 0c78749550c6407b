import { readdirSync, readFileSync } from "node:fs";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { PoolState } from "../../../../projections/pool-state.ts";
import { Heap } from "../../../../src/audit/checker/heap.ts";
import { PriorityQueue } from "../../../../src/audit/checker/priority-queue.ts";
import { eventTypes } from "../../../../src/events/catalog.ts";
import { Driver, replayEvents } from "../../../support/driver.ts";
import { arbitraryMixedHistory } from "../../../support/mixed-histories.ts";
import { appendForgedEvents, createSmallPool, auditEvents, truncateHistory } from "../../../support/audit-fixtures.ts";

const RUNS = Number(process.env.LEASEHOLD_TEST_RUNS ?? 80);

test("the checker imports only the events, the hash chain and the copying of a map", () => {
  const directory = new URL("../../../../src/audit/checker/", import.meta.url);
  const imports = readdirSync(directory).flatMap((file) =>
    [...readFileSync(new URL(file, directory), "utf8").matchAll(/from "(.+)"/g)].map(([, path]) => path!),
  );
  expect(imports).toContain("../../events/catalog.ts");
  expect(
    imports.filter(
      (path) =>
        !/^(zod$|\.\/|\.\.\/\.\.\/(events\/|platform\/collections\/reallocate|storage\/ledger\/chain))/.test(path),
    ),
  ).toEqual([]);
});

test("a heap returns its minimum after any sequence of adds and deletes", async () => {
  const property = fc.property(fc.array(fc.nat(30), { maxLength: 200, size: "max" }), (toggles) => {
    const [heap, model] = [new Heap<number>((a, b) => a < b), new Set<number>()];
    for (const item of toggles) {
      for (const each of [heap, model]) each[model.has(item) ? "delete" : "add"](item);
      expect(heap.first ?? Infinity).toBe(Math.min(...model));
    }
  });
  await fc.assert(property, { seed: 1 });
});

test("a priority queue returns its minimum, whether or not its items arrive in order", async () => {
  const property = fc.property(fc.array(fc.nat(12), { maxLength: 200, size: "max" }), (toggles) => {
    const items = Array.from({ length: 13 }, (_, index): any => ({ rank: index >> 1 }));
    const [queue, model] = [new PriorityQueue<any>((a, b) => a.rank < b.rank), new Set<any>()];
    for (const item of toggles.map((index) => items[index])) {
      for (const each of [queue, model]) each[model.has(item) ? "delete" : "add"](item);
      expect(queue.first?.rank ?? Infinity).toBe(Math.min(...model.values().map(({ rank }) => rank)));
    }
  });
  await fc.assert(property, { seed: 1 });
});

describe("a valid history", () => {
  test("passes, and reports its counts", async () => {
    const { history, head } = createSmallPool();
    expect(await auditEvents(history)).toEqual({
      ok: true,
      head: { position: head.position, hash: head.hash },
      executions: 2,
      leases: 5,
      openLeases: 2,
      payloadsLeftOut: 0,
      restores: [],
    });
  });

  test("passes for any sequence of requests", async () => {
    const unseenTypes = new Set(eventTypes);
    const property = fc.property(arbitraryMixedHistory(150), async (runHistory) => {
      const driver = runHistory();
      for (const { type } of driver.listEvents()) unseenTypes.delete(type);
      expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
    });
    await fc.assert(property, { seed: 4, numRuns: RUNS });
    expect([...unseenTypes]).toEqual([
      "LedgerImported",
      "LedgerRestored",
      "FormatUpgraded",
      "SnapshotTaken",
      "HistoryTrimmed",
      "ContentExpired",
      "TenantErasureRequested",
      "TenantErased",
      "RemovalCompleted",
      "ChildResultsRetained",
      "ChildResultsReleased",
    ]);
  });

  test("fails if any grant is changed to other queued work", async () => {
    let forgeryCount = 0;
    const property = fc.property(arbitraryMixedHistory(80), fc.nat(), async (runHistory, choice) => {
      const driver = runHistory();
      const grants = driver.listEvents("LeaseGranted");
      const grant = grants[choice % grants.length];
      if (grant === undefined) return;
      const before = truncateHistory(driver.history, grant.position - 1);
      const { executions, queue, members } = replayEvents(new PoolState(), before);
      const { ring } = members.getSlot(grant.data.memberId)!.process;
      const expected = executions.get(grant.data.tenantId, grant.data.executionId)!;
      for (const { data } of driver.listEvents("ExecutionQueued")) {
        const other = executions.get(data.tenantId, data.executionId);
        if (other?.status !== "queued" || other === expected) continue;
        // One event can move several tenants to the back of the ring, and their relative order is unspecified.
        const [otherEntry, expectedEntry] = [other, expected].map((each) =>
          queue.getPipelineQueue(each)!.ringEntries.find((entry) => entry.ring === ring),
        );
        if (otherEntry !== expectedEntry && otherEntry?.turn === expectedEntry!.turn) continue;
        const { tenantId, executionId, pipeline, attempts } = other;
        const forgedData = { ...grant.data, tenantId, executionId, pipeline, attempt: attempts + 1 };
        const forgedGrant = { ...grant, data: forgedData };
        expect(await auditEvents(appendForgedEvents(before, forgedGrant))).toMatchObject({
          ok: false,
          position: grant.position,
        });
        forgeryCount += 1;
      }
    });
    await fc.assert(property, { seed: 5, numRuns: RUNS });
    expect(forgeryCount).toBeGreaterThan(100);
  });
});

describe("a forged history with a valid hash chain", () => {
  /** `m1` runs a1 on instance `shop`; b1, a2 and a3 are queued and a4 is held; `w1` owns a container. */
  function createScenario() {
    const driver = new Driver();
    driver.submit("a", "done");
    driver.registerProcess("m0", { slots: 1 }).release();
    driver.sendRequest("drain", { memberId: "m0", reason: "old" });
    driver.submit("a", "a1", { instance: "shop" });
    driver.submit("b", "b1");
    driver.submit("a", "a2");
    driver.submit("a", "a3");
    driver.submit("a", "a4", { instance: "shop" });
    driver.registerProcess("m1");
    driver.sendRequest("ensureContainer", { tenantId: "a", containerId: "poller" });
    driver.registerProcess("w1", { role: "worker" });
    return driver;
  }

  const driver = createScenario();
  const [finished, running] = driver.listEvents("LeaseGranted").map(({ data }) => data);
  const containerGrant = driver.listEvents("ContainerAssigned")[0]!.data;
  const [m1, w1] = ["m1", "w1"].map(
    (id) => driver.listEvents("MemberRegistered").find((e) => e.data.memberId === id)!.data,
  );
  const createEvent = (type: string, data: object) => ({ type, data });
  const createRegistration = (memberId: string, overrides = {}) =>
    createEvent("MemberRegistered", { ...m1, memberId, ...overrides });
  const createGrant = (executionId: string, memberId: string, overrides = {}) => {
    const token = containerGrant.token + Number(memberId.slice(1));
    return createEvent("LeaseGranted", {
      ...running,
      tenantId: executionId[0],
      executionId,
      memberId,
      token,
      ...overrides,
    });
  };
  const ending = { waitedMs: 0, heldMs: 0, workMs: 0, outcome: "completed", status: "completed" };
  const createRelease = (overrides = {}) => createEvent("LeaseReleased", { ...running, ...ending, ...overrides });
  const createWrite = (overrides = {}) =>
    createEvent("StateWritten", {
      ...running,
      instance: "shop",
      name: "cursor",
      sequence: 1,
      isDeleted: true,
      ...overrides,
    });
  const createExecutionEvent = (type: string, executionId: string, overrides = {}) =>
    createEvent(type, { tenantId: "a", executionId, ...overrides });
  const createSubmit = (id: string, overrides = {}) =>
    createExecutionEvent("ExecutionQueued", id, {
      pipeline: "sync",
      executionClass: 1,
      status: "queued",
      ...overrides,
    });
  const createLimit = (tenantId: string, limits: object) =>
    createEvent("PoolConfigured", { settings: {}, tenants: [{ tenantId, ...limits }] });
  const [m2, m3, m4] = [createRegistration("m2"), createRegistration("m3"), createRegistration("m4")];
  const declaredDead = createEvent("MemberDeclaredDead", m1!);
  const yielded = createRelease({ outcome: "returned", status: "scheduled", delayMs: 1_000 });
  const version1 = createEvent("ControllerElected", { controllerId: "released", epoch: "e" });

  const createPause = (tenantId: string | null) => createEvent("LeasingPaused", { tenantId });
  const throttle = createEvent("TenantThrottled", { tenantId: "b", forMs: 1_000 });
  const createTick = (tickAt: number, overrides = {}) => ({
    ...createEvent("ScheduleTicked", {
      tenantId: "a",
      scheduleId: "s",
      tickAt,
      executionId: null,
      next: { tickAt, dueAt: tickAt },
      ...overrides,
    }),
  });
  const createSchedule = (tickAt: number) =>
    createEvent("ScheduleEnsured", { ...createTick(tickAt).data, overlap: false, submit: { pipeline: "sync" } });
  const progress = createEvent("ProgressReported", { ...running, sequence: 1 });
  const createJoin = (id: string, executionClass: number) =>
    createExecutionEvent("ExecutionJoined", id, { submittedAs: "x", executionClass });

  const createTenantEvent = (type: string, tenantId: string) => createEvent(type, { tenantId });
  const [erasing, erased] = [createTenantEvent("TenantErasureRequested", "c"), createTenantEvent("TenantErased", "c")];
  const createStateSet = (isDeleted: boolean) =>
    createEvent("StateSet", { tenantId: "c", instance: "i", name: "n", isDeleted });
  const container = createEvent("ContainerEnsured", { tenantId: "c", containerId: "k", isDynamic: false });

  // In each case, the last event is the first invalid one.
  test.each([
    ["time", /earlier than/, [{ ...m2, at: "2020-01-01T00:00:00.000Z" }]],
    ["chain", /is not a valid LeaseGranted \(token\)/, [createGrant("b1", "m1", { token: "7" })]],
    [
      "chain",
      /PoolCreated must be the first event, and only the first/,
      [createEvent("PoolCreated", { ledgerId: "again", format: 1 })],
    ],

    ["one-lease", /member "m1".* has lease \d+ already/, [createGrant("b1", "m1")]],
    ["one-lease", /"m9" is no registered member/, [createGrant("b1", "m9")]],
    ["one-lease", /while it drains/, [createGrant("b1", "m0")]],
    ["one-lease", /is still busy/, [createRegistration("m2", { busy: ["m2"] }), createGrant("b1", "m2")]],
    ["one-lease", /is still busy/, [createRelease({ outcome: "refused", status: "queued" }), createGrant("b1", "m1")]],
    ["one-lease", /another pool key/, [createRegistration("m2", { poolKey: "k" }), createGrant("b1", "m2")]],
    ["one-lease", /registered twice/, [createRegistration("m1", { incarnation: "another" })]],
    ["one-lease", /not registered/, [declaredDead, declaredDead]],
    [
      "one-lease",
      /instance "poller"/,
      [createEvent("ContainerAssigned", { ...containerGrant, token: containerGrant.token + 1 })],
    ],
    [
      "one-lease",
      /share an instance/,
      [version1, createExecutionEvent("ExecutionAdmitted", "a4"), m2, createGrant("b1", "m2")],
    ],
    ["one-lease", /"a4" takes the instance of "a1"/, [yielded, createExecutionEvent("ExecutionAdmitted", "a4")]],
    [
      "no-stale-write",
      /that execution "a1" owns/,
      [yielded, createExecutionEvent("StateSet", "a1", { instance: "shop", name: "n", isDeleted: true })],
    ],
    [
      "one-outcome",
      /no attempt 2/,
      [createExecutionEvent("LateErrorReported", "a1", { memberId: "m1", leaseToken: 1, attempt: 2 })],
    ],
    [
      "one-outcome",
      /cannot be failed/,
      [
        declaredDead,
        createEvent("LeaseLost", { ...running, ...ending, outcome: "lost", status: "failed", isWaived: true }),
      ],
    ],
    [
      "fair-turns",
      /longer than its faults allow/,
      [createEvent("TenantThrottled", { tenantId: "b", forMs: 1, isBackoff: true })],
    ],
    ["fair-turns", /fault 3 .* after 0 faults/, [createRelease({ fault: { count: 3, backoffMs: 0 } })]],
    ["fair-turns", /fault 1 with a backoff of 9 ms/, [createRelease({ fault: { count: 1, backoffMs: 9 } })]],

    ["erasure", /no erasure of tenant "c" is pending/, [erased]],
    ["erasure", /no erasure of tenant "c" is pending/, [erasing, erased, erased]],
    ["erasure", /adds to the pool/, [erasing, erased, createSubmit("c1", { tenantId: "c" })]],
    ["erasure", /adds to the pool/, [erasing, createStateSet(true), createStateSet(false)]],
    ["erasure", /still has execution "c1"/, [createSubmit("c1", { tenantId: "c" }), erasing, erased]],
    ["erasure", /still has state/, [createStateSet(false), erasing, erased]],
    ["erasure", /still has container "k"/, [container, erasing, erased]],
    [
      "erasure",
      /still has schedule "s"/,
      [createEvent("ScheduleEnsured", { ...createSchedule(5).data, tenantId: "c" }), erasing, erased],
    ],
    [
      "erasure",
      /is revoked/,
      [createEvent("LeaseLost", { ...running, ...ending, outcome: "lost", status: "cancelled", reason: "erased" })],
    ],
    [
      "erasure",
      /reports an error after/,
      [
        createTenantEvent("TenantErasureRequested", "a"),
        createExecutionEvent("LateErrorReported", "done", { memberId: "m0", leaseToken: finished!.token, attempt: 1 }),
      ],
    ],
    [
      "fair-turns",
      /it is being erased/,
      [createTenantEvent("TenantErasureRequested", "b"), m2, createGrant("b1", "m2")],
    ],
    ["retention", /not recorded yet/, [createEvent("RemovalCompleted", { throughPosition: 999 })]],
    [
      "one-outcome",
      /retried with another instance/,
      [
        createExecutionEvent("ExecutionCancelled", "a2"),
        createExecutionEvent("ExecutionRetried", "a2", {
          run: 2,
          status: "queued",
          submit: { pipeline: "sync", executionClass: 1, instance: "other", position: 1, submittedAt: 1, attempts: 0 },
        }),
      ],
    ],

    ["tokens-rise", /comes after/, [m2, createGrant("b1", "m2", { token: finished!.token })]],
    [
      "tokens-rise",
      /comes after/,
      [createRegistration("m2", { highestToken: containerGrant.token + 99 }), createGrant("b1", "m2")],
    ],

    ["no-stale-write", /has ended/, [createRelease(), createWrite()]],
    ["no-stale-write", /has been gone/, [declaredDead, createWrite()]],
    ["no-stale-write", /has been gone/, [createEvent("MemberSuperseded", m1!), createWrite()]],
    ["no-stale-write", /another tenantId/, [createWrite({ tenantId: "b" })]],
    ["no-stale-write", /not for instance "poller"/, [createWrite({ instance: "poller" })]],
    ["no-stale-write", /write 1 .* after its write 2/, [createWrite({ sequence: 2 }), createWrite()]],
    ["no-stale-write", /write 1 .* after its write 1/, [createWrite(), m2, createWrite()]],
    ["no-stale-write", /report 1/, [progress, progress]],
    ["no-stale-write", /an operator writes/, [createEvent("StateSet", createWrite().data)]],
    ["no-stale-write", /write 0/, [createWrite({ ...containerGrant, instance: "poller", sequence: 0 })]],
    [
      "no-stale-write",
      /been gone/,
      [createEvent("MemberLeft", w1!), createEvent("ContainerFailed", { ...containerGrant, failures: 1 })],
    ],

    ["one-tick", /already/, [createSchedule(5), createTick(5), createTick(5)]],
    ["one-tick", /not due/, [createSchedule(5), createTick(6)]],
    ["one-tick", /not due/, [createSchedule(driver.now + 1), createTick(driver.now + 1)]],
    [
      "one-tick",
      /there is no schedule/,
      [createSchedule(5), createEvent("ScheduleRemoved", createTick(5).data), createTick(5)],
    ],

    ["one-outcome", /never submitted/, [createSchedule(5), createTick(5, { executionId: "nothing" })]],
    ["one-outcome", /is leased/, [createJoin("a1", 0)]],
    ["one-outcome", /a second time/, [createSubmit("done")]],
    ["one-outcome", /is completed, not queued/, [m2, createGrant("done", "m2", { tenantId: "a", attempt: 2 })]],
    ["one-outcome", /is leased, not queued/, [m2, createGrant("a1", "m2", { attempt: 2 })]],
    ["one-outcome", /is completed/, [createExecutionEvent("ExecutionCancelled", "done")]],
    ["one-outcome", /is leased/, [createExecutionEvent("ExecutionCancelled", "a1")]],
    ["one-outcome", /is completed/, [createExecutionEvent("ExecutionRetried", "done", { run: 2, status: "queued" })]],
    [
      "one-outcome",
      /opens run 1/,
      [
        createExecutionEvent("ExecutionCancelled", "a2"),
        createExecutionEvent("ExecutionRetried", "a2", { run: 1, status: "queued" }),
      ],
    ],
    ["one-outcome", /never submitted/, [createExecutionEvent("ExecutionAdmitted", "nothing")]],
    ["one-outcome", /cannot be queued/, [createRelease({ status: "queued" })]],
    ["one-outcome", /attempt 5/, [m2, createGrant("b1", "m2", { attempt: 5 })]],

    [
      "one-ending",
      /has ended/,
      [createRelease(), createEvent("LeaseLost", { ...createRelease().data, outcome: "lost" })],
    ],
    ["one-ending", /has been gone/, [declaredDead, createRelease()]],
    ["one-ending", /never ended/, [declaredDead, m2, createGrant("b1", "m2")]],
    ["one-ending", /bills 9 held/, [createRelease({ heldMs: 9 })]],
    ["one-ending", /and 9 of work/, [createRelease({ workMs: 9 })]],

    ["fair-turns", /tenant "b".* skipped for "a"/, [m2, createGrant("a2", "m2")]],
    ["fair-turns", /"a2" .* skipped for "a3"/, [m2, createGrant("b1", "m2"), m3, createGrant("a3", "m3")]],
    [
      "fair-turns",
      /"a9" .* skipped for "a2"/,
      [createSubmit("a9", { executionClass: 0 }), m2, createGrant("b1", "m2"), m3, createGrant("a2", "m3")],
    ],
    [
      "fair-turns",
      /"a1" .* skipped for "a2"/,
      [
        createRelease({ outcome: "returned", status: "queued" }),
        m2,
        createGrant("b1", "m2"),
        m3,
        createGrant("a2", "m3"),
      ],
    ],
    [
      "fair-turns",
      /at its cap of 1/,
      [createLimit("a", { maxConcurrent: 1 }), m2, createGrant("b1", "m2"), m3, createGrant("a2", "m3")],
    ],
    [
      "fair-turns",
      /tenant "a".* skipped for "b"/,
      [
        createLimit("b", { weight: 2 }),
        ...["b2", "b3"].map((id) => createSubmit(id, { tenantId: "b" })),
        m2,
        createGrant("b1", "m2"),
        m3,
        createGrant("b2", "m3"),
        m4,
        createGrant("b3", "m4"),
      ],
    ],
    ["fair-turns", /it is paused/, [createPause("b"), m2, createGrant("b1", "m2")]],
    ["fair-turns", /the pool is paused/, [createPause(null), m2, createGrant("b1", "m2")]],
    [
      "fair-turns",
      /tenant "a".* skipped for "b"/,
      [createPause("b"), createEvent("LeasingResumed", { tenantId: "b" }), m2, createGrant("b1", "m2")],
    ],
    [
      "fair-turns",
      /cap of 0/,
      [
        createEvent("PoolConfigured", { settings: {}, tenants: [], tenantDefaults: { maxConcurrent: 0 } }),
        m2,
        createGrant("b1", "m2"),
      ],
    ],
    ["fair-turns", /longer than any rate limit/, [throttle]],
    ["fair-turns", /longer than any rate limit/, [createLimit("b", { rateLimit: { max: 1, perMs: 999 } }), throttle]],
    [
      "fair-turns",
      /it is throttled/,
      [createLimit("b", { rateLimit: { max: 1, perMs: 1_000 } }), throttle, m2, createGrant("b1", "m2")],
    ],
    [
      "fair-turns",
      /more than 1 times in 9 ms/,
      [
        createLimit("a", { rateLimit: { max: 1, perMs: 9 } }),
        m2,
        createGrant("b1", "m2"),
        m3,
        createGrant("a2", "m3"),
        m4,
        createGrant("a3", "m4"),
      ],
    ],
    ["fair-turns", /a lower-priority class/, [createJoin("a2", 2)]],
    [
      "fair-turns",
      /"a3" .* skipped for "a2"/,
      [createJoin("a3", 0), m2, createGrant("b1", "m2"), m3, createGrant("a2", "m3")],
    ],
    ["fair-turns", /held without cause/, [createRelease(), createGrant("b1", "m1")]],
    ["fair-turns", /held but has no instance/, [createSubmit("a9", { status: "held" })]],
    ["fair-turns", /removed from the queue without cause/, [createExecutionEvent("ExecutionHeld", "a2")]],
    ["fair-turns", /"a9" passes "a4"/, [createRelease(), createSubmit("a9", { instance: "shop" })]],
  ])("fails %s: %s", async (rule, problem, events) => {
    const history = appendForgedEvents(driver.history, ...events);
    const { position } = history.at(-1)!;
    expect(await auditEvents(history)).toEqual({ ok: false, position, rule, problem: expect.stringMatching(problem) });
  });
});
