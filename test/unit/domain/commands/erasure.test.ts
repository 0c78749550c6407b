import { expect, test } from "vitest";
import { TOKENS_PER_MS } from "../../../../projections/leases.ts";
import { PendingCommit } from "../../../../src/server/controller/commit/pending-commit.ts";
import { admitDueWork } from "../../../../src/domain/commands/due-work.ts";
import { systemRandom } from "../../../../src/platform/random.ts";
import { auditEvents } from "../../../support/audit-fixtures.ts";
import { Driver } from "../../../support/driver.ts";

const HEARTBEAT_MS = 5_000;
const ERROR = { code: "work_failed", message: "secret" };
const acme = { tenantId: "acme" };

const getErasure = (driver: Driver) => driver.sendRequest("erasure", acme);
const expectRejection = (action: () => unknown, code: string) =>
  expect(action).toThrow(expect.objectContaining({ code }));

/** As the maintenance runner does, once the stores have removed the payloads. */
function completeRemoval(driver: Driver, manualStep?: string) {
  driver.emit({ type: "RemovalCompleted", data: { throughPosition: driver.head.position, manualStep } });
}

function eraseTenant(driver: Driver) {
  driver.sendRequest("eraseTenant", acme);
  driver.advanceTime(HEARTBEAT_MS);
  completeRemoval(driver);
}

/** Gives the tenant a running execution and container, and one of each kind that waits. */
function populateTenant(driver: Driver, tenantId: string) {
  const member = driver.registerProcess(`${tenantId}-member`);
  const worker = driver.registerProcess(`${tenantId}-worker`, { role: "worker", capacity: 1 });
  driver.sendRequest("ensureContainer", { tenantId, containerId: "assigned", metadata: 1 });
  driver.submit(tenantId, "running", { instance: "shop" });
  driver.submit(tenantId, "held", { instance: "shop" });
  driver.submit(tenantId, "queued", { poolKey: "unserved" });
  driver.submit(tenantId, "keyed", { poolKey: "other" });
  driver.submit(tenantId, "scheduled", { instance: "later", delayMs: 86_400_000 });
  driver.sendRequest("ensureContainer", { tenantId, containerId: "unassigned", poolKey: "unserved" });
  driver.sendRequest("ensureSchedule", { tenantId, scheduleId: "daily", cron: "@daily", submit: { pipeline: "p" } });
  driver.sendRequest("setState", { tenantId, instance: "idle", name: "saved", value: "1" });
  driver.saveCheckpoint();
  driver.sendRequest("setState", { tenantId, instance: "idle", name: "unsaved", value: "2" });
  return { member, worker };
}

function listTenantData(driver: Driver, tenantId: string) {
  const listEntries = (op: "executions" | "schedules" | "containers") => driver.sendRequest(op, { tenantId }).entries;
  return {
    statuses: listEntries("executions").map((execution: any) => execution.status),
    schedules: listEntries("schedules"),
    containers: listEntries("containers"),
    state: driver.sendRequest("state", { tenantId, instance: "idle" }).entries,
  };
}

test("an erasure removes everything of its tenant, and nothing of a tenant whose id it is a prefix of", async () => {
  const driver = new Driver();
  const { member, worker } = populateTenant(driver, "acme");
  populateTenant(driver, "acme2");
  const otherData = listTenantData(driver, "acme2");

  expect(driver.sendRequest("eraseTenant", acme)).toMatchObject({ status: "stopping", waitingExecutions: 4 });
  driver.advanceTime(0);
  expect([...member.listLeases(), ...worker.listLeases()]).toMatchObject([{ isStopping: true }, { isStopping: true }]);
  expect(getErasure(driver)).toMatchObject({ status: "stopping", waitingExecutions: 1 });

  member.release("failed", { error: ERROR });
  worker.release("returned");
  driver.advanceTime(50);
  expect(getErasure(driver)).toMatchObject({
    status: "removing",
    removed: { executions: 5, schedules: 1, containers: 2, stateEntries: 2 },
  });
  const statuses = Array(5).fill("cancelled");
  expect(listTenantData(driver, "acme")).toEqual({ statuses, schedules: [], containers: [], state: [] });
  expect(listTenantData(driver, "acme2")).toEqual(otherData);
  expect(driver.listGrantedIds()).toEqual(["running", "running"]);
  expect(driver.sendRequest("usage", acme).entries).toMatchObject([{ leases: 2 }]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("the tenant can add nothing until the removal has completed", () => {
  const driver = new Driver();
  const { member } = populateTenant(driver, "acme");
  driver.sendRequest("cancel", { ...acme, executionId: "keyed" });
  const { token } = member.listLeases()[0]!;
  const additions = [
    () => driver.sendRequest("retry", { ...acme, executionId: "keyed" }),
    () => driver.submit("acme", "new"),
    () => driver.sendRequest("ensureSchedule", { ...acme, scheduleId: "s", cron: "@daily", submit: { pipeline: "p" } }),
    () => driver.sendRequest("ensureContainer", { ...acme, containerId: "c" }),
    () => driver.sendRequest("setState", { ...acme, instance: "i", name: "n", value: "v" }),
  ];
  const leaseWrites = [
    () => member.sendRequest("commit", { token, sequence: 1, state: { name: "value" } }),
    () => member.sendRequest("commit", { token, submit: [{ executionId: "child", pipeline: "p" }] }),
  ];

  driver.sendRequest("eraseTenant", acme);
  for (const action of [...additions, ...leaseWrites]) expectRejection(action, "tenant_erasing");
  driver.advanceTime(HEARTBEAT_MS);
  expect(getErasure(driver).status).toBe("removing");
  for (const action of additions) expectRejection(action, "tenant_erasing");
  completeRemoval(driver);
  for (const action of additions.slice(1)) expect(action).not.toThrow();
  expect(driver.getExecution("acme", "new").status).toBe("queued");
});

test("queued work of the tenant is not granted before it is cancelled", () => {
  const driver = new Driver();
  driver.submit("acme", "a1");
  driver.submit("zeta", "z1");
  driver.sendRequest("eraseTenant", acme);
  driver.sendRequest("unpause", acme);
  driver.registerProcess("member", { slots: 2 });
  expect(driver.listGrantedIds()).toEqual(["z1"]);
  expect(driver.getExecution("acme", "a1").blockedBy).toBe("tenant_erasing");
});

test("a lease that is not released is revoked, stores nothing later, and keeps its member busy", async () => {
  const driver = new Driver();
  const { member, worker } = populateTenant(driver, "acme");
  const [{ token }, { token: containerToken }] = [member.listLeases()[0]!, worker.listLeases()[0]!];
  driver.sendRequest("eraseTenant", acme);
  driver.advanceTime(HEARTBEAT_MS - 50);
  expect(getErasure(driver).status).toBe("stopping");
  driver.advanceTime(50);
  completeRemoval(driver);
  expect(driver.listEvents("LeaseLost").map(({ data }) => [data.reason, data.status, data.fault])).toEqual([
    ["erased", null, undefined],
    ["erased", "cancelled", undefined],
  ]);

  const { position } = driver.head;
  expectRejection(() => member.sendRequest("release", { token, outcome: "completed", output: 1 }), "lease_lost");
  expectRejection(() => member.sendRequest("progress", { token, sequence: 1, progress: 1 }), "lease_lost");
  const failure = { token: containerToken, failures: 1, error: ERROR };
  expectRejection(() => worker.sendRequest("containerFailed", failure), "lease_lost");
  member.sendRequest("reportLateError", { ...acme, executionId: "running", token, attempt: 1, error: ERROR });
  expect(driver.head.position).toBe(position);

  driver.submit("acme", "new");
  expect(member.getRunningId()).toBeUndefined();
  member.sendRequest("heartbeat", { busy: [] });
  const lateError = { ...acme, executionId: "new", token: member.listLeases()[0]!.token, attempt: 1, error: ERROR };
  member.release();
  member.sendRequest("reportLateError", lateError);
  expect(driver.listEvents("LateErrorReported")).toMatchObject([{ data: { executionId: "new" } }]);
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("a worker cannot reclaim a container from before the erasure", () => {
  const driver = new Driver();
  const previousToken = (driver.now - 1) * TOKENS_PER_MS;
  eraseTenant(driver);
  const worker = driver.registerProcess("worker", { role: "worker" });
  driver.emit({
    type: "MemberResumed",
    data: { ...driver.listEvents("MemberRegistered")[0]!.data, isReclaiming: true, leaseCount: 1 },
  });
  const ref = { ...acme, containerId: "old" };
  expect(worker.sendRequest("reclaim", { ...ref, previousToken, metadata: "secret" }).token).toBeNull();
  worker.sendRequest("restoreState", { ...ref, state: { name: "secret" } });
  expect(driver.listEvents("ContainerEnsured", "StateWritten")).toEqual([]);

  const newer = { ...acme, containerId: "new", previousToken: driver.now * TOKENS_PER_MS };
  expect(worker.sendRequest("reclaim", newer).token).not.toBeNull();
});

test("an unknown or erased tenant is erased with nothing to remove, and its settings and pause stay", () => {
  const driver = new Driver({ tenants: { acme: { weight: 3 } } });
  driver.sendRequest("pause", acme);
  expectRejection(() => getErasure(driver), "not_found");
  eraseTenant(driver);
  const first = getErasure(driver);
  const removed = { executions: 0, schedules: 0, containers: 0, stateEntries: 0 };
  expect(first).toMatchObject({ status: "erased", removed, previouslyErasedAtUtc: null });

  const { position } = driver.sendRequest("eraseTenant", acme);
  expect(driver.sendRequest("eraseTenant", acme).position).toBe(position);
  driver.advanceTime(0);
  completeRemoval(driver, "run a scavenge");
  expect(getErasure(driver)).toMatchObject({
    status: "manual_step_due",
    manualStep: "run a scavenge",
    previouslyErasedAtUtc: first.completedAtUtc,
  });
  expect(driver.listEvents("TenantErased")).toHaveLength(2);
  expect(driver.sendRequest("tenants", {}).entries).toMatchObject([{ ...acme, weight: 3, isPaused: true }]);
  expectRejection(() => driver.sendRequest("eraseTenant", acme, { kind: "tenant", id: "acme" }), "forbidden");
});

test("a large erasure spans commits, and a new leader continues it", async () => {
  const driver = new Driver();
  driver.cacheLimitBytes = 0;
  const count = 1_500;
  for (let index = 0; index < count; index += 1) {
    driver.submit("acme", `e${index}`);
    driver.sendRequest("setState", { ...acme, instance: `i${index % 7}`, name: `n${index}`, value: "v" });
    if (index % 600 === 0) driver.saveCheckpoint();
  }
  driver.sendRequest("eraseTenant", acme);
  let commitCount = 0;
  for (; getErasure(driver).status === "stopping"; commitCount += 1) {
    if (commitCount % 2 === 1) driver.saveCheckpoint();
    driver.restart();
  }
  expect(commitCount).toBeGreaterThan(1);
  expect(getErasure(driver).removed).toMatchObject({ executions: count, stateEntries: count });
  expect(await auditEvents(driver.history)).toMatchObject({ ok: true });
});

test("each step is charged to the tenant, and stops when the budget is spent", () => {
  const driver = new Driver();
  for (let index = 0; index < 10; index += 1) driver.submit("acme", `e${index}`);
  driver.sendRequest("eraseTenant", acme);
  const commit = new PendingCommit(driver.state, driver.head, driver.now, driver.now, systemRandom);
  const charges: string[] = [];
  const meter = { isExhausted: () => charges.length >= 3, charge: (tenantId: string) => void charges.push(tenantId) };
  admitDueWork(commit, { ...meter, isBlocked: () => true });
  expect(commit.events).toEqual([]);
  admitDueWork(commit, { ...meter, isBlocked: () => false });
  expect(charges).toEqual(["acme", "acme", "acme"]);
  expect(commit.events).toHaveLength(3);
});
