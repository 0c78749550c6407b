import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { startNode } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import {
  ISOLATION_ADAPTER,
  startEchoServer,
  startGatedWork,
  startIsolationRig,
  STRICT_CONFIG,
} from "../../support/supervised-isolation.ts";
import { isRunning, writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

const TWO_SLOTS = { env: { SLOTS: "2" } };
const FIRST_ATTEMPT = { status: "completed", attempts: 1 };

test("a rejection after the work has returned is recorded against it, and the next tenant gets another process", async () => {
  const { pool } = await startIsolationRig();
  const [first, second] = await Promise.all([
    submitAndWait(pool, "rejectLater", { tenantId: "a" }),
    submitAndWait(pool, "getPid", { tenantId: "b" }),
  ]);
  expect([first, second]).toMatchObject([FIRST_ATTEMPT, FIRST_ATTEMPT]);
  expect(second.output).not.toBe(first.output);
  expect((await pool.execution(first)).lateError).toMatchObject({ message: "the late rejection" });
});

test("an error of an ended lease, while another tenant's lease runs, is charged to the ended one", async () => {
  const [{ pool }, { port, sockets }] = await Promise.all([startIsolationRig(), startEchoServer()]);
  const first = await submitAndWait(pool, "throwOnNextMessage", { tenantId: "a", input: { port } });
  const second = await startGatedWork(pool, "b");
  sockets[0]!.write("message");
  await expect.poll(async () => (await pool.execution(first)).lateError?.message).toBe("the late message");
  expect(await second.finish()).toMatchObject({ ...FIRST_ATTEMPT, output: first.output });
  expect((await submitAndWait(pool, "getPid", { tenantId: "c" })).output).not.toBe(first.output);
});

test.each([
  ["rejectAtOnce", "uncaught_error", "the real error"],
  ["rejectWhileRunning", "uncaught_error", "the real error"],
  ["throwInCallback", "uncaught_error", "the real error"],
  ["exit", "process_exit", "process.exit(3) was called"],
])("%s fails its own attempt with the error, and the other slot's lease completes", async (pipeline, code, message) => {
  const { pool, supervisor } = await startIsolationRig(TWO_SLOTS);
  const bystander = await startGatedWork(pool, "b");
  const result = await submitAndWait(pool, pipeline, { tenantId: "a" });
  expect(result).toMatchObject({ status: "failed", attempts: 1, error: { code, message } });
  const finished = await bystander.finish();
  expect(finished).toMatchObject(FIRST_ATTEMPT);
  expect((await submitAndWait(pool, "getPid", { tenantId: "c" })).output).not.toBe(finished.output);
  expect(supervisor.status()).toMatchObject([{ state: "running", crashes: 0 }]);
});

test("a lease that is requeued because of another tenant's error is not billed", async () => {
  const { pool } = await startIsolationRig({ ...TWO_SLOTS, drainDeadlineMs: 500, killGraceMs: 60_000 });
  const bystander = await pool.submit({ tenantId: "b", pipeline: "waitForAbort" });
  await expect.poll(async () => (await pool.execution(bystander)).status).toBe("leased");
  await submitAndWait(pool, "rejectAtOnce", { tenantId: "a" });
  expect(await pool.result(bystander)).toMatchObject({ status: "completed", attempts: 2 });
  const [requeued] = await readAllEvents(pool, { types: ["LeaseReleased"], tenantId: "b" });
  expect(requeued!.data).toMatchObject({ outcome: "returned", reason: "bystander", heldMs: 0 });
});

test("an error in a callback of a shared connection is charged to its user, not to the lease that opened it", async () => {
  const [{ pool }, { port }] = await Promise.all([startIsolationRig(), startEchoServer()]);
  const opener = await submitAndWait(pool, "query", { tenantId: "a", input: { port } });
  const user = await submitAndWait(pool, "query", { tenantId: "b", input: { port, shouldThrow: true } });
  expect(user).toMatchObject({ status: "failed", attempts: 1, error: { message: "the real error" } });
  expect((await pool.execution(opener)).lateError ?? null).toBeNull();
});

test("an error outside any lease is charged to none, and the process is replaced once its work has finished", async () => {
  const { pool, logs } = await startIsolationRig();
  const work = await startGatedWork(pool, "a", "throwInSharedListener");
  await expect.poll(() => logs.find(({ msg }) => msg === "uncaught error")?.reason).toContain("nobody's error");
  const finished = await work.finish();
  expect(finished).toMatchObject(FIRST_ATTEMPT);
  expect((await submitAndWait(pool, "getPid")).output).not.toBe(finished.output);
});

test("eight executions of two tenants that exit their process cause no backoff, and a third tenant is served", async () => {
  const { pool, logs } = await startIsolationRig({ quarantineAfter: 1, quarantineMs: 600_000 });
  const submissions = ["a", "b"].flatMap((tenantId) =>
    Array.from({ length: 4 }, () => ({ tenantId, pipeline: "exit" })),
  );
  await Promise.all(submissions.map((submission) => pool.submit(submission)));
  await expect.poll(async () => (await readAllEvents(pool, { types: ["LeaseLost"] })).length).toBeGreaterThanOrEqual(2);
  expect(await submitAndWait(pool, "getPid", { tenantId: "c" })).toMatchObject(FIRST_ATTEMPT);
  expect(logs.filter(({ pauseMs }) => pauseMs !== undefined)).toEqual([]);
});

test("the lease of a killed process moves without waiting for the member timeout", async () => {
  const { pool, listPids } = await startIsolationRig({}, { memberTimeoutMs: 600_000 });
  const work = await startGatedWork(pool, "a");
  process.kill(listPids()[0]!, "SIGKILL");
  expect(await work.finish()).toMatchObject({ status: "completed", attempts: 2 });
  expect(await readAllEvents(pool, { types: ["LeaseLost"] })).toMatchObject([{ data: { reason: "crashed" } }]);
});

test("an uncaught error or an exit in one container restarts it, and the other containers keep running", async () => {
  const { pool, run, listPids } = await startSupervisedRig();
  const journal = join(createTempDir(), "journal");
  await run(
    writeModuleFile(`
      import { spawn } from "node:child_process";
      import { appendFileSync } from "node:fs";
      const faults = [() => Promise.reject(new Error("the real error")), () => process.exit(3)];
      export default { run({ tenantId }) {
        appendFileSync(${JSON.stringify(journal)}, tenantId + " " + spawn("sleep", ["600"]).pid + "\\n");
        if (tenantId === "a" && faults.length > 0) setTimeout(faults.shift(), 20);
      } };`),
  );
  const before = listPids();
  for (const tenantId of ["b", "a"]) await pool.ensureContainer({ tenantId, containerId: "poller" });
  await expect.poll(async () => (await readAllEvents(pool, { types: ["ContainerFailed"] })).length).toBe(2);
  const readStarts = () =>
    readFileSync(journal, "utf8")
      .trim()
      .split("\n")
      .map((line) => line.split(" "));
  await expect.poll(readStarts).toHaveLength(4);
  // The two tenants' containers start concurrently, so only the order within a tenant is defined.
  const starts = readStarts().toSorted(([left], [right]) => right.localeCompare(left));
  expect(starts.map(([tenantId, pid]) => [tenantId, isRunning(Number(pid))])).toEqual([
    ["b", true],
    ["a", false],
    ["a", false],
    ["a", true],
  ]);
  const failures = await readAllEvents(pool, { types: ["ContainerFailed"], payloads: true });
  expect(JSON.stringify(failures)).toMatch(/the real error.*process\.exit\(3\) was called/);
  expect([failures.map(({ data }) => data.tenantId), listPids()]).toEqual([["a", "a"], before]);
});

test("the supervisor logs the stack of an error that a container causes after its removal", async () => {
  const { pool, run, logs } = await startSupervisedRig();
  await run(
    writeModuleFile(`export default { async run({ signal, state }) {
      const throwLate = () => { throw new Error("after the stop"); };
      signal.addEventListener("abort", () => setTimeout(throwLate, 50).unref());
      await state.set("isStarted", "yes");
    } };`),
  );
  const container = { tenantId: "acme", containerId: "poller" };
  await pool.ensureContainer(container);
  await expect.poll(() => readAllEvents(pool, { types: ["StateWritten"] })).toHaveLength(1);
  await pool.removeContainer(container);
  await expect
    .poll(() => logs.find(({ msg }) => msg === "uncaught error"))
    .toMatchObject({ tenantId: "acme", reason: expect.stringMatching(/after the stop.*throwLate/s) });
});

test("an error keeps its causes, with the startup values redacted from them", async () => {
  const { supervisor } = await startSupervisedRig();
  const spec = { adapterId: "etl", module: ISOLATION_ADAPTER, startupValues: { password: "hunter2" } };
  const { error } = await submitAndWait(await supervisor.rent(spec), "throwWithCauses");
  expect(error!.message).toBe(
    "sync failed (caused by every host failed) (caused by login with [startupValues.password] failed) (caused by no replica)",
  );
  expect(error!.stack).toContain("Caused by: Error: login with [startupValues.password] failed");
});

test("startMember installs no handler, and a host that calls guardProcess gets the supervisor's attribution", async () => {
  const { pool, broker } = await startRig(STRICT_CONFIG);
  const program = `
    import { flushOutput, guardProcess, startMember } from "leasehold/member";
    const getHandlers = () => [process.exit, ...process.eventNames()];
    const before = getHandlers();
    await (await startMember({ pool: "other", work() {} })).close();
    console.log(getHandlers().every((handler) => before.includes(handler)));
    guardProcess();
    const member = await startMember({ pool: "etl", work: () => void Promise.reject(new Error("the real error")) });
    await member.closed();
    await flushOutput();
    process.exit();`;
  const host = startNode(["--input-type=module", "-e", program], { env: broker.env });
  expect(await submitAndWait(pool, "any")).toMatchObject({ attempts: 1, error: { message: "the real error" } });
  expect([await host.exited, host.stdout, host.stderr[0]]).toEqual([1, ["true"], "Uncaught Error: the real error"]);
});
