import { currentLease } from "leasehold/member";
import { expect, test } from "vitest";
import { createGatedWork, createSubmission } from "../../support/gated-work.ts";
import { startNatsProxy } from "../../support/nats-proxy.ts";
import { waitForAbort, readAllEvents, startRig } from "../../support/rig.ts";

function getTenantInScope() {
  try {
    return currentLease().tenantId;
  } catch (error: any) {
    return error.code as string;
  }
}

const ALL_STEPS = "enter a, enter b, enter c, work, leave c, leave b, leave a";

test.for([
  { throwsAt: [], steps: ALL_STEPS, error: null },
  { throwsAt: ["enter a"], steps: "enter a, leave a", error: "enter_failed" },
  { throwsAt: ["enter b"], steps: "enter a, enter b, leave b, leave a", error: "enter_failed" },
  { throwsAt: ["enter c"], steps: "enter a, enter b, enter c, leave c, leave b, leave a", error: "enter_failed" },
  { throwsAt: ["work"], steps: ALL_STEPS, error: "work_failed" },
  { throwsAt: ["leave c"], steps: ALL_STEPS, error: null },
  { throwsAt: ["leave b"], steps: ALL_STEPS, error: null },
  { throwsAt: ["leave a"], steps: ALL_STEPS, error: null },
  { throwsAt: ["enter a", "leave a"], steps: "enter a, leave a", error: "enter_failed" },
  {
    throwsAt: ["enter c", "leave b"],
    steps: "enter a, enter b, enter c, leave c, leave b, leave a",
    error: "enter_failed",
  },
  { throwsAt: ["work", "leave c", "leave b", "leave a"], steps: ALL_STEPS, error: "work_failed" },
])("with a throw at $throwsAt, the lease scope ends before the release", async ({ throwsAt, steps, error }) => {
  const { pool, broker, startMember } = await startRig();
  const proxy = await startNatsProxy(broker);
  const executedSteps: string[] = [];
  const scopes = new Set<string>();
  const released = Promise.withResolvers<void>();
  let scopeAtRelease: Promise<string> | undefined;
  // The interceptor withholds nothing. It only records when the release is sent.
  proxy.interceptSent(({ op }) => {
    if (op !== "release") return;
    executedSteps.push("release");
    released.resolve();
  });
  const createStep = (name: string) => async () => {
    if (currentLease().executionId !== "first") return;
    scopeAtRelease ??= released.promise.then(getTenantInScope);
    // A round trip to the controller, which a release that was sent too early would overtake.
    await pool.info();
    executedSteps.push(name);
    scopes.add(getTenantInScope());
    if (throwsAt.includes(name)) throw new Error(`${name} threw`);
  };
  await Promise.all([pool.submit(createSubmission("first")), pool.submit(createSubmission("second", "other"))]);
  const handle = await startMember({
    ...proxy.connection,
    participants: ["a", "b", "c"].map((name) => ({
      name,
      enter: createStep(`enter ${name}`),
      leave: createStep(`leave ${name}`),
    })),
    work: createStep("work"),
  });

  expect(await pool.result(createSubmission("first"))).toMatchObject({
    status: error === null ? "completed" : "failed",
    error: error && { code: error, message: `${throwsAt[0]} threw` },
  });
  expect(executedSteps.join(", ").split(", release")[0]).toBe(steps);
  expect([...scopes, await scopeAtRelease]).toEqual(["acme", "no_lease"]);

  const failedLeave = throwsAt.find((name) => name.startsWith("leave"));
  if (failedLeave === undefined) {
    expect((await pool.result(createSubmission("second", "other"))).status).toBe("completed");
  } else {
    expect(await handle.closed()).toBeUndefined();
    expect(handle.drainReason).toContain(`"${failedLeave.at(-1)}" failed to leave`);
    expect(await pool.execution(createSubmission("second", "other"))).toMatchObject({ status: "queued", attempts: 0 });
    expect(await pool.members()).toEqual([]);
  }
});

const createThrowingWork = (thrown: unknown) => () => Promise.reject(thrown);
const cycle: Record<string, unknown> = {};
cycle.self = cycle;
const revoked = Proxy.revocable({}, {});
revoked.revoke();
const createUnreadableError = (field: string) =>
  Object.defineProperty(new Error("half readable"), field, {
    get() {
      throw new Error("unreadable");
    },
  });

async function getFailure(work: () => unknown) {
  const { pool, startMember } = await startRig();
  await startMember({ work: (lease) => (lease.executionId === "bad" ? work() : "fine") });
  await Promise.all([pool.submit(createSubmission("bad")), pool.submit(createSubmission("next"))]);
  const signal = AbortSignal.timeout(20_000);
  const { status, error } = await pool.result(createSubmission("bad"), { signal });
  expect([status, (await pool.result(createSubmission("next"), { signal })).output]).toEqual(["failed", "fine"]);
  return `${error!.code} ${error!.message}`;
}

test.for<[string, () => unknown, RegExp]>([
  ["returns 2 MB", () => "x".repeat(2_000_000), /^too_large output: is 2000000 bytes/],
  ["returns a cycle", () => cycle, /output\.self.*circular/],
  ["returns a BigInt", () => ({ id: 1n }), /output\.id: is a BigInt/],
  ["returns NaN", () => [NaN], /output\[0\]: is NaN/],
  ["returns a Map", () => new Map([[1, 2]]), /output: is a Map/],
  ["throws a string", createThrowingWork("out of paper"), /non-Error value.*out of paper/],
  ["throws undefined", createThrowingWork(undefined), /non-Error value.*undefined/],
  ["throws a cycle", createThrowingWork(cycle), /non-Error value.*Circular/],
  ["throws 2 MB of message", createThrowingWork(new Error("\u0000".repeat(2_000_000))), /^work_failed .{8191}…$/],
  [
    "throws another client's unavailable",
    createThrowingWork(Object.assign(new Error("x"), { code: "unavailable" })),
    /^unavailable/,
  ],
  [
    "throws an error that has a cause",
    createThrowingWork(
      new TypeError("fetch failed", { cause: Object.assign(new Error("hang up"), { code: "ECONNRESET" }) }),
    ),
    /^work_failed fetch failed \(caused by ECONNRESET: hang up\)$/,
  ],
  [
    "throws an error whose message cannot be read",
    createThrowingWork(createUnreadableError("message")),
    /the thrown value cannot be read/,
  ],
  ["throws an error whose cause cannot be read", createThrowingWork(createUnreadableError("cause")), /^work_failed/],
  ["throws a revoked proxy", createThrowingWork(revoked.proxy), /the thrown value cannot be read/],
])("work that %s fails with a descriptive error, and frees the member", async ([, work, expected]) => {
  expect(await getFailure(work)).toMatch(expected);
});

test("an output that exceeds the size limit is not retried, and one at the limit is stored", async () => {
  const { pool, startMember } = await startRig({ retries: 3 });
  await startMember({ work: (lease) => "x".repeat(lease.input) });
  const runWithOutputSize = async (input: number) =>
    pool.result(await pool.submit({ ...createSubmission(`e${input}`), input }));
  expect((await runWithOutputSize(512 * 1024)).output).toHaveLength(512 * 1024);
  expect(await runWithOutputSize(512 * 1024 + 1)).toMatchObject({ attempts: 1, error: { code: "too_large" } });
});

test("currentLease() throws outside a lease, and in a timer that outlived its own while another tenant's runs", async () => {
  const { pool, startMember } = await startRig();
  const observed: Record<string, string[]> = { acme: [], other: [] };
  const timers: NodeJS.Timeout[] = [];
  const gate = createGatedWork();
  await startMember({
    work(lease) {
      timers.push(setInterval(() => observed[lease.tenantId]!.push(getTenantInScope()), 5));
      return gate.work(lease);
    },
  });
  await Promise.all([pool.submit(createSubmission("first")), pool.submit(createSubmission("second", "other"))]);
  await expect.poll(() => observed.acme).toContain("acme");
  (await gate.waitForStart()).finish();
  await expect.poll(() => observed.other!.length).toBeGreaterThan(1);
  timers.forEach(clearInterval);
  expect([...new Set(observed.acme)]).toEqual(["acme", "no_lease"]);
  expect([...new Set(observed.other), getTenantInScope()]).toEqual(["other", "no_lease"]);
  await expect(gate.runs[0]!.lease.submit({ pipeline: "late" })).rejects.toMatchObject({ code: "lease_lost" });
});

test("a listener on a lease's signals is inside that lease's scope, whoever aborts it", async () => {
  const { pool, startMember } = await startRig();
  const observed: string[] = [];
  const allRunning = Promise.withResolvers<void>();
  let runningCount = 0;
  const handle = await startMember({
    slots: 3,
    async work(lease) {
      for (const name of ["signal", "draining"] as const) {
        lease[name].addEventListener("abort", () => observed.push(`${lease.tenantId} ${name}: ${getTenantInScope()}`));
      }
      if (++runningCount === 3) allRunning.resolve();
      if (lease.tenantId === "closer")
        await pool.result(createSubmission("e", "interrupted")).then(() => handle.close());
      await waitForAbort(lease.signal);
    },
  });
  for (const tenantId of ["interrupted", "bystander", "closer"]) await pool.submit(createSubmission("e", tenantId));
  await allRunning.promise;
  await pool.interrupt(createSubmission("e", "interrupted"));
  await handle.closed();
  expect(observed.sort()).toEqual([
    "bystander draining: bystander",
    "bystander signal: bystander",
    "closer draining: closer",
    "closer signal: closer",
    "interrupted signal: interrupted",
  ]);
});

test("work that throws is retried after its backoff, as the next attempt with a higher token", async () => {
  const { pool, startMember } = await startRig({ retryBackoffMs: 50 });
  await startMember({
    work({ attempt }) {
      if (attempt < 3) throw new Error("not yet");
      return attempt;
    },
  });
  expect(await pool.result(await pool.submit({ ...createSubmission("e"), retries: 2 }))).toMatchObject({
    attempts: 3,
    output: 3,
  });
  const events = await readAllEvents(pool, { types: ["LeaseGranted", "LeaseReleased"] });
  const [, firstEnd, second, secondEnd, third] = events.map(({ at }) => Date.parse(at));
  expect(second! - firstEnd!).toBeGreaterThanOrEqual(50);
  expect(third! - secondEnd!).toBeGreaterThanOrEqual(100);
  expect(events[2]!.data.token).toBeGreaterThan(events[0]!.data.token);
});
