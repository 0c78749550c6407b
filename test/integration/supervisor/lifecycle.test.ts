import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readAllEvents } from "../../support/rig.ts";
import { isRunning, writeModuleFile, submitAndWait, startSupervisedRig } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

/** Long enough that the member timeout cannot cause any result in these tests. */
const LONG_MEMBER_TIMEOUT = { memberTimeoutMs: 600_000 };
const VALID_MODULE = "export default { work: () => process.pid }";

test("drained processes are replaced, however often, and their subprocesses end", async () => {
  const { supervisor, pool, run, listPids } = await startSupervisedRig({ quarantineAfter: 1 });
  await run();
  const { output: subprocess } = await submitAndWait(pool, "subprocess");
  expect(isRunning(subprocess)).toBe(true);
  const seenPids = new Set<number>();
  for (let round = 0; round < 3; round += 1) {
    seenPids.add((await submitAndWait(pool, "pid")).output);
    await pool.drain((await pool.members())[0]!.memberId);
    await expect.poll(() => listPids().filter((pid) => !seenPids.has(pid))).toHaveLength(1);
  }
  expect(seenPids.size).toBe(3);
  await expect.poll(() => [...seenPids, subprocess].filter(isRunning)).toEqual([]);
  expect(supervisor.status()).toMatchObject([{ state: "running", crashes: 0 }]);
});

test.each([
  ["export default {", /cannot load .*adapter\.mjs: SyntaxError/],
  ["import 'no-such-package'", /Cannot find package 'no-such-package'/],
  [`import "${new URL("../../../README.md", import.meta.url).href}"`, /Unknown file extension.*; compile it/],
  ["export function work() {}", /default export must be \{ work \} or \{ run \}/],
  ["export default { work: 1 }", /work must be a function/],
  ["export default { work() {}, participants: [null] }", /participants must be an array/],
  ["export default { work() {}, slots: 0 }", /slots: must be an integer/],
  ["export default (v) => { throw new Error(`bad ${v.password}`) }", /bad \[startupValues\.password\] \(at .*mjs:1:/],
  ["process.exit(3)", /exited with code 3/],
])("`%s` is an error from the first process, and no second is tried", async (source, message) => {
  const { supervisor, logs } = await startSupervisedRig({ min: 3 });
  const spec = { adapterId: "etl", module: writeModuleFile(source), startupValues: { password: "hunter2" } };
  await expect(supervisor.rent(spec)).rejects.toThrow(message);
  expect(new Set(logs.map(({ childPid }) => childPid)).size).toBe(1);
  expect(supervisor.status()).toEqual([]);
});

test("a module in TypeScript runs as it is, and one that needs compiling gets an error that says so", async () => {
  const { pool, run } = await startSupervisedRig();
  const writeTypeScriptModule = (source: string) => writeModuleFile(source, join(createTempDir(), "adapter.mts"));
  await expect(run(writeTypeScriptModule("enum Kind { One }"))).rejects.toThrow(/enum.*; compile it/s);
  await run(writeTypeScriptModule("export default { work: (): number => 7 }"));
  expect((await submitAndWait(pool, "any")).output).toBe(7);
});

test("a module that never finishes loading is killed, and its spec can be tried again", async () => {
  const { supervisor, pool, run } = await startSupervisedRig();
  const module = writeModuleFile("for (;;);");
  await expect(supervisor.run({ pool: "etl", module }, { startTimeoutMs: 300 })).rejects.toThrow(
    "did not load its module in 300 ms",
  );
  await run(writeModuleFile(VALID_MODULE, module));
  expect((await submitAndWait(pool, "any")).status).toBe("completed");
});

test("crashes back off, a loop is quarantined, and a fixed module recovers", async () => {
  const options = { restartBackoffMs: 20, quarantineAfter: 4, quarantineMs: 1_000 };
  const { supervisor, pool, run, listPids, logs } = await startSupervisedRig(options, LONG_MEMBER_TIMEOUT);
  const module = writeModuleFile(VALID_MODULE);
  await run(module);
  writeModuleFile("throw new Error('a bad release')", module);
  process.kill(listPids()[0]!, "SIGKILL");
  await expect
    .poll(() => supervisor.status())
    .toMatchObject([{ state: "quarantined", error: expect.stringContaining("a bad release"), processes: [] }]);
  expect(logs.flatMap(({ pauseMs }) => pauseMs ?? []).slice(0, 4)).toEqual([20, 40, 80, 1_000]);
  await expect.poll(() => pool.members()).toEqual([]);

  writeModuleFile(VALID_MODULE, module);
  expect(await submitAndWait(pool, "any")).toMatchObject({ status: "completed", attempts: 1 });
  await expect.poll(() => supervisor.status()).toMatchObject([{ state: "running", crashes: 0, error: null }]);
});

test("processes that exit together count as one crash", async () => {
  const { supervisor, run, listPids } = await startSupervisedRig({ min: 3, quarantineAfter: 2, restartBackoffMs: 20 });
  await run();
  const killedPids = listPids();
  for (const pid of killedPids) process.kill(pid, "SIGKILL");
  await expect.poll(() => listPids().filter((pid) => !killedPids.includes(pid))).toHaveLength(3);
  expect(supervisor.status()).toMatchObject([{ state: "running", crashes: 1 }]);
});

test("one tenant's work that ends its process fails after maxLostLeases, and causes no quarantine", async () => {
  const config = { ...LONG_MEMBER_TIMEOUT, maxLostLeases: 3 };
  const { pool, run, logs } = await startSupervisedRig({ restartBackoffMs: 20, quarantineAfter: 2 }, config);
  await run();
  expect(await submitAndWait(pool, "exit")).toMatchObject({
    status: "failed",
    attempts: 3,
    error: { code: "lease_lost", message: expect.stringContaining("process.exit(0) was called") },
  });
  expect(await submitAndWait(pool, "pid", { tenantId: "other" })).toMatchObject({ status: "completed", attempts: 1 });
  expect(JSON.stringify(logs)).not.toContain("quarantined");
});

test.each(["ignore", "block"])("a member whose work does %s past its lease's expiry is killed", async (pipeline) => {
  const { supervisor, pool, run, listPids } = await startSupervisedRig(
    { killGraceMs: 300, quarantineAfter: 1 },
    LONG_MEMBER_TIMEOUT,
  );
  await run();
  const [stuckPid] = listPids();
  const result = await submitAndWait(pool, pipeline, { leaseTtlMs: 1_000 });
  expect(result).toMatchObject({ status: "completed", attempts: 2 });
  expect([isRunning(stuckPid!), listPids()]).toEqual([false, [result.output]]);
  expect(await readAllEvents(pool, { types: ["LeaseExpired"] })).toHaveLength(1);
  expect(supervisor.status()).toMatchObject([{ state: "running", crashes: 0 }]);
});

test("work that blocks inside its lease, for longer than the member timeout and killGraceMs, is not killed", async () => {
  const { pool, run, listPids } = await startSupervisedRig(
    { killGraceMs: 100 },
    { heartbeatMs: 200, memberTimeoutMs: 2_000 },
  );
  // Already queued at registration, so the event loop blocks almost as soon as the process starts.
  const ref = await pool.submit({ tenantId: "acme", pipeline: "any" });
  await run(
    writeModuleFile(
      "export default { work() { Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3000); return process.pid } }",
    ),
  );
  const [pid] = listPids();
  expect(await pool.result(ref)).toMatchObject({ output: pid, attempts: 1 });
});

test("a stopped process that the pool has declared dead is killed and replaced", async () => {
  const { pool, run, listPids } = await startSupervisedRig(
    { killGraceMs: 300 },
    { heartbeatMs: 200, memberTimeoutMs: 1_000 },
  );
  await run();
  const [stoppedPid] = listPids();
  process.kill(stoppedPid!, "SIGSTOP");
  await expect.poll(() => isRunning(stoppedPid!)).toBe(false);
  expect((await submitAndWait(pool, "pid")).status).toBe("completed");
});

test.each(["ignore", "block"])(
  "work that does %s through a drain's deadline is requeued with no penalty",
  async (pipeline) => {
    const { pool, run, listPids } = await startSupervisedRig(
      { drainDeadlineMs: 100, killGraceMs: 300 },
      { ...LONG_MEMBER_TIMEOUT, maxLostLeases: 1 },
    );
    await run();
    const [stuckPid] = listPids();
    const journal = join(createTempDir(), "journal");
    const ref = await pool.submit({ tenantId: "acme", pipeline, input: { journal } });
    await expect.poll(() => existsSync(journal)).toBe(true);
    await pool.drain((await pool.members())[0]!.memberId);
    expect(await pool.result(ref)).toMatchObject({ status: "completed", attempts: 2 });
    expect(isRunning(stuckPid!)).toBe(false);
  },
);

test("a drain has no deadline by default, and a controller outage kills no process", async () => {
  const rig = await startSupervisedRig({ killGraceMs: 2_000, requestTimeoutMs: 1_000 });
  const { pool, listPids, logs } = rig;
  await rig.run();
  const [pid] = listPids();
  const gate = join(createTempDir(), "gate");
  const ref = await pool.submit({ tenantId: "acme", pipeline: "wait", input: { gate } });
  await expect.poll(async () => (await pool.execution(ref)).status).toBe("leased");
  await pool.drain((await pool.members())[0]!.memberId);
  await rig.stopController();
  await expect.poll(() => JSON.stringify(logs)).toContain("cannot poll the pool");
  writeFileSync(gate, "");
  await rig.startController();
  expect(await pool.result(ref)).toMatchObject({ output: pid, attempts: 1 });
  expect((await submitAndWait(pool, "pid")).output).not.toBe(pid);
});

test("above maxMemoryMb a process keeps its result and takes no other lease", async () => {
  const { supervisor, pool, run } = await startSupervisedRig({ maxMemoryMb: 200, quarantineAfter: 1 });
  await run();
  const [allocator, next] = await Promise.all([submitAndWait(pool, "hoard"), submitAndWait(pool, "pid")]);
  expect([allocator.status, next.attempts]).toEqual(["completed", 1]);
  expect(next.output).not.toBe(allocator.output);
  const [drain] = await readAllEvents(pool, { types: ["MemberDrainRequested"] });
  expect(drain!.data.reason).toMatch(/uses \d+ MiB, above the limit of 200/);
  const tooLow = supervisor.run({ pool: "other", module: writeModuleFile(VALID_MODULE) }, { maxMemoryMb: 5 });
  await expect(tooLow).rejects.toThrow("before any work");
});
