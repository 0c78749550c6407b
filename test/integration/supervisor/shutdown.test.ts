import { join } from "node:path";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { startSecuredBroker } from "../access/secured-broker.ts";
import {
  ISOLATION_ADAPTER,
  startIsolationRig,
  STRICT_CONFIG,
  waitForPidFile,
} from "../../support/supervised-isolation.ts";
import { submitAndWait, startRun } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

test.each([
  { name: "is terminated", script: "exec sleep 600", isSynchronous: false },
  { name: "is synchronous", script: "exec sleep 600", isSynchronous: true },
  { name: "traps the signal", script: "trap 'exit 1' TERM; sleep 600 >/dev/null 2>&1 & wait", isSynchronous: false },
])("SIGTERM to every process requeues work whose subprocess $name, with no penalty", async ({ name, ...input }) => {
  const { broker, pool } = await startRig(STRICT_CONFIG);
  const run = await startRun(broker.env, [], ISOLATION_ADAPTER);
  const pidFile = join(createTempDir(), "pid");
  const ref = await pool.submit({ tenantId: "a", pipeline: "waitForSubprocess", input: { ...input, pidFile } });
  const subprocessPid = await waitForPidFile(pidFile);
  const pids = [run.pid, ...run.listChildPids(), subprocessPid];
  for (const pid of name === "is terminated" ? pids.toReversed() : pids) process.kill(pid, "SIGTERM");
  expect(await run.exited).toBe(0);
  expect((await pool.execution(ref)).status).toBe("queued");
  expect(await readAllEvents(pool, { types: ["LeaseReleased"] })).toMatchObject([{ data: { outcome: "returned" } }]);
});

test("work whose subprocess is terminated without a shutdown fails", async () => {
  const { pool } = await startIsolationRig();
  const input = { script: "kill $$", pidFile: join(createTempDir(), "pid") };
  expect(await submitAndWait(pool, "waitForSubprocess", { input })).toMatchObject({ status: "failed", attempts: 1 });
});

test.each([false, true])("all output reaches a slow pipe after SIGTERM, with process.exit: %s", async (shouldExit) => {
  const { broker, pool } = await startRig(STRICT_CONFIG);
  const run = await startRun(broker.env, ["--shutdown-deadline", "0s"], ISOLATION_ADAPTER);
  run.child.stdout.pause();
  await submitAndWait(pool, "print", { input: { lineCount: 5_000, shouldExit } });
  run.sendSignal("SIGTERM");
  await expect.poll(() => pool.members()).toEqual([]);
  expect(run.stdout.length).toBeLessThan(5_000);
  run.child.stdout.resume();
  expect([await run.exited, run.stdout.length]).toEqual([0, 5_000]);
});

test("--max-leases replaces the process", async () => {
  const { broker, pool } = await startRig(STRICT_CONFIG);
  await startRun(broker.env, ["--max-leases", "1"], ISOLATION_ADAPTER);
  const [first, second] = await Promise.all([submitAndWait(pool, "getPid"), submitAndWait(pool, "getPid")]);
  expect(first.output).not.toBe(second.output);
});

test("an operator's nkey is not passed to the processes unless that is requested", async () => {
  const { broker, readKeyEnv } = await startSecuredBroker([]);
  const env = { LEASEHOLD_NATS_URL: broker.url, ...readKeyEnv("operator") };
  const { code, stderr } = await runCli(["run", ISOLATION_ADAPTER, "--pool", "etl"], { env });
  expect([code, stderr]).toEqual([1, expect.stringMatching(/--member-credentials.*--share-credentials/)]);
});
