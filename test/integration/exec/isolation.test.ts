import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { isRunning, startSupervisedRig, submitAndWait, writeModuleFile } from "../../support/supervised.ts";
import { createCommand, listLeaseEnds, startProgramRig, startWork } from "./rig.ts";

test("what a lease leaves running has ended before its outcome, and another tenant gets a new program", async () => {
  const { pool } = await startProgramRig();
  const { output: firstPid } = await submitAndWait(pool, "run_helpers");
  expect((await submitAndWait(pool, "describe", { tenantId: "zeta" })).output.pid).toBe(firstPid);

  const { error } = await submitAndWait(pool, "leave_subprocess");
  expect([firstPid, ...JSON.parse(error!.message)].filter(isRunning)).toEqual([]);
  const { output: secondPid } = await submitAndWait(pool, "leave_thread", { input: 600 });
  expect(isRunning(secondPid)).toBe(false);
});

test("a leftover thread's crash is recorded against its own execution", async () => {
  const { pool } = await startProgramRig();
  const [culprit, next] = await Promise.all([
    submitAndWait(pool, "leave_thread", { input: 0.1 }),
    submitAndWait(pool, "describe", { tenantId: "zeta" }),
  ]);
  expect([culprit, next]).toMatchObject(Array(2).fill({ status: "completed", attempts: 1 }));
  await expect
    .poll(() => pool.execution(culprit))
    .toMatchObject({
      lateError: { message: "the program exited with code 3" },
    });
});

test("a late message never reaches the next lease", async () => {
  const { pool } = await startProgramRig();
  const first = await submitAndWait(pool, "describe");
  const second = await submitAndWait(pool, "send_late_failure", { tenantId: "zeta" });
  expect(second).toMatchObject({ status: "completed", attempts: 1, output: null });
  await expect.poll(() => pool.execution(first)).toMatchObject({ lateError: { message: "late failure" } });

  expect((await submitAndWait(pool, "describe", { instance: "crm" })).output.pid).not.toBe(first.output.pid);
  const { output } = await submitAndWait(pool, "send_late_request", { tenantId: "zeta", instance: "crm" });
  expect(output.error.code).toBe("lease_lost");
  for (const tenantId of ["acme", "zeta"]) expect(await pool.state({ tenantId, instance: "crm" })).toEqual([]);
});

test("a crash is charged to the running lease, unless an earlier tenant may have caused it", async () => {
  const { pool } = await startProgramRig({ allowsThreads: true });
  await submitAndWait(pool, "leave_thread", { input: 600 });
  expect(await submitAndWait(pool, "crash", { tenantId: "zeta", input: 1 })).toMatchObject({ status: "completed" });
  const repeated = await submitAndWait(pool, "crash", { input: 9 });
  expect(repeated).toMatchObject({ status: "failed", attempts: 2, error: { code: "lease_lost" } });
  expect(repeated.error!.message).toContain("the program exited with code 3");
  expect(await Array.fromAsync(pool.logs(repeated))).toMatchObject(Array(2).fill({ message: "about to crash" }));
});

test("participants enter in order and leave in reverse, once for a batch, and a failed leave drains", async () => {
  const { pool } = await startProgramRig({ participants: ["db", "cache"], maxBatchSize: 4, maxBatchMs: 60_000 });
  expect(await submitAndWait(pool, "describe", { tenantId: "enter-db" })).toMatchObject({
    error: { code: "enter_failed", message: "cannot enter" },
  });
  await pool.pause({ tenantId: "acme" });
  const refs = await Promise.all([1, 2].map(() => pool.submit({ tenantId: "acme", pipeline: "describe" })));
  await pool.resume({ tenantId: "acme" });
  await Promise.all(refs.map((ref) => pool.result(ref)));
  const { output } = await submitAndWait(pool, "describe", { tenantId: "leave-db" });
  expect(output.steps).toEqual([
    "enter db enter-db",
    "leave db enter-db",
    "enter db acme",
    "enter cache acme",
    "leave cache acme",
    "leave db acme",
    "enter db leave-db",
    "enter cache leave-db",
  ]);
  await expect.poll(() => isRunning(output.pid)).toBe(false);
});

test("a fatal failure fails the attempt with its error, and the memory limit applies to the program", async () => {
  const { pool } = await startProgramRig({}, { maxMemoryMb: 40 });
  const { pid } = (await submitAndWait(pool, "describe")).output;
  const input = { type: "fail", message: "corrupt", isFatal: true };
  expect(await submitAndWait(pool, "send_outcome", { input })).toMatchObject({ error: { message: "corrupt" } });
  const { output: nextPid } = await submitAndWait(pool, "allocate", { input: 50 });
  expect(nextPid).not.toBe(pid);
  await expect.poll(() => isRunning(nextPid)).toBe(false);
});

test("a program that ignores an interrupt or its TTL is killed with its subprocesses", async () => {
  const { pool } = await startProgramRig({}, { killGraceMs: 500 }, { maxLostLeases: 2 });
  const interrupted = await startWork(pool, "hang");
  await pool.interrupt(interrupted.ref);
  expect(await pool.result(interrupted.ref)).toMatchObject({ status: "cancelled" });
  expect(interrupted.pids.slice(0, 2).filter(isRunning)).toEqual([]);

  const expired = await startWork(pool, "hang", { leaseTtlMs: 1_000 });
  expect(await pool.result(expired.ref)).toMatchObject({ status: "completed", attempts: 2 });
  expect(expired.pids.filter(isRunning)).toEqual([]);
  expect((await listLeaseEnds(pool))[1]).toMatchObject({ type: "LeaseExpired" });
});

test("a fenced program keeps running, and completes its first attempt after the outage", async () => {
  const rig = await startProgramRig({}, {}, { memberTimeoutMs: 1_500 });
  const input = join(rig.dataDir, "continue");
  const { ref, pids } = await startWork(rig.pool, "wait_for_file", { input });
  await rig.stopController();
  await expect.poll(() => rig.logs).toContainEqual(expect.objectContaining({ msg: "fenced" }));
  await rig.startController();
  writeFileSync(input, "");
  expect(await rig.pool.result(ref)).toMatchObject({ status: "completed", attempts: 1, output: pids[0] });
});

test("a program is killed once its member learns that the lease was lost", async () => {
  const { pool } = await startProgramRig({}, { killGraceMs: 60_000 }, { memberTimeoutMs: 1_000, maxLostLeases: 1 });
  const { ref, pids } = await startWork(pool, "hang");
  process.kill(pids.at(-1)!, "SIGSTOP");
  await pool.result(ref).finally(() => process.kill(pids.at(-1)!, "SIGCONT"));
  await expect.poll(() => pids.slice(0, 2).filter(isRunning)).toEqual([]);
});

test("a thread that the runtime starts on demand does not replace the program", async () => {
  const { supervisor, pool } = await startSupervisedRig();
  // The first asynchronous file operation starts libuv's thread pool.
  const script = writeModuleFile(`
    import { stat } from "node:fs/promises";
    import { createInterface } from "node:readline";
    console.log('{"type":"ready"}');
    for await (const line of createInterface({ input: process.stdin })) {
      const { type, token } = JSON.parse(line);
      if (type === "work" && (await stat("/"))) console.log(JSON.stringify({ type: "complete", token, output: process.pid }));
    }
  `);
  const exec = `'${process.execPath}' --input-type=module --eval "$(cat '${script}')" <&3 >&3`;
  await supervisor.run({ pool: pool.name, exec });
  const { output: pid } = await submitAndWait(pool, "stat");
  expect(await submitAndWait(pool, "stat", { tenantId: "zeta" })).toMatchObject({ output: pid });
});

test("pool keys, declared pipelines and maxLeases apply, and startup values are redacted", async () => {
  const { supervisor } = await startSupervisedRig({ maxLeases: 1 }, { maxLostLeases: 1 });
  const startupValues = { password: "correct horse" };
  const exec = createCommand({ pipelines: ["describe", { name: "crash" }], labels: { language: "python" } });
  const pool = await supervisor.rent({ adapterId: "etl", exec, startupValues });
  expect(await pool.members()).toMatchObject([{ labels: { language: "python" } }]);
  const undeclared = await pool.submit({ tenantId: "acme", pipeline: "allocate" });
  const { output } = await submitAndWait(pool, "describe");
  expect(output.values).toEqual(startupValues);
  expect(JSON.stringify(output.env)).not.toContain("correct horse");
  await expect.poll(() => isRunning(output.pid)).toBe(false);

  const { error } = await submitAndWait(pool, "crash", { input: 1 });
  expect(error!.stack).toContain("fatal: [startupValues.password]");
  expect(await pool.execution(undeclared)).toMatchObject({ status: "queued", blockedBy: "no_member" });
  await expect(supervisor.rent({ adapterId: "etl", exec: "true", startupValues })).rejects.toThrow("another command");
});
