import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { poolKey } from "leasehold/supervisor";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { ADAPTER, isRunning, writeModuleFile, submitAndWait, startRun } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";

/** Any lost lease or failure is final, and the member timeout never elapses. */
const NO_RETRY_CONFIG = { memberTimeoutMs: 600_000, maxLostLeases: 1, retries: 0 };

test.each(["SIGINT", "SIGTERM"] as const)("%s lets running work finish, and exits with 0", async (signal) => {
  const { broker, pool } = await startRig();
  const run = await startRun(broker.env, ["--min", "2"]);
  expect((await pool.members()).map((member) => member.poolKey)).toEqual([null, null]);
  const gate = join(createTempDir(), "gate");
  const result = submitAndWait(pool, "wait", { input: { gate, announce: true } });
  await run.waitForLine(/began wait/);
  run.sendSignal(signal);
  // As a service manager does, which signals every process of the service.
  if (signal === "SIGTERM") for (const pid of run.listChildPids()) process.kill(pid, signal);
  await expect.poll(() => pool.members()).toMatchObject([{ status: "draining" }]);
  writeFileSync(gate, "");
  expect(await result).toMatchObject({ status: "completed", attempts: 1 });
  expect(await run.exited).toBe(0);
  expect([await pool.members(), run.listChildPids().filter(isRunning)]).toEqual([[], []]);
});

test("children exit after kill -9 of the supervisor, even a blocked one, and a responsive one requeues its work", async () => {
  const { broker, pool } = await startRig(NO_RETRY_CONFIG);
  const run = await startRun(broker.env, ["--min", "3"]);
  const { output: subprocess } = await submitAndWait(pool, "subprocess");
  const input = { gate: join(createTempDir(), "gate"), announce: true };
  const [waiting] = await Promise.all(
    ["wait", "block"].map((pipeline) => pool.submit({ tenantId: "acme", pipeline, input })),
  );
  await Promise.all([run.waitForLine(/began wait/), run.waitForLine(/began block/)]);
  const pids = [...run.listChildPids(), subprocess];
  expect(pids.filter(isRunning)).toHaveLength(4);
  run.sendSignal("SIGKILL");
  await expect.poll(() => pids.filter(isRunning)).toEqual([]);
  expect((await pool.execution(waiting!)).status).toBe("queued");
});

test("a rolling replacement of every member under long work fails nothing and consumes no retry", async () => {
  const { broker, pool } = await startRig(NO_RETRY_CONFIG);
  const startSupervisor = () => startRun(broker.env, ["--min", "2", "--shutdown-deadline", "200ms"]);
  const oldRuns = await Promise.all([startSupervisor(), startSupervisor()]);
  const input = { gate: join(createTempDir(), "gate"), announce: true };
  // Work that observes its signal, work that ignores it, and work that blocks the event loop.
  const pipelines = ["wait", "wait", "ignore", "block"];
  const results = Promise.all(
    pipelines.map((pipeline, index) => submitAndWait(pool, pipeline, { tenantId: `t${index}`, input })),
  );
  await expect.poll(() => oldRuns.flatMap(({ stdout }) => stdout)).toHaveLength(4);

  const newRuns = [];
  for (const run of oldRuns) {
    newRuns.push(await startSupervisor());
    expect(await run.kill("SIGTERM")).toBe(0);
  }
  writeFileSync(input.gate, "");
  const newPids = newRuns.flatMap((run) => run.listChildPids());
  for (const { status, error, output } of await results) {
    expect([status, error]).toEqual(["completed", null]);
    expect(newPids).toContain(output);
  }
  const endEvents = await readAllEvents(pool, { types: ["LeaseReleased", "LeaseLost", "LeaseExpired"] });
  const outcomes = endEvents.map(({ data }) => (data.outcome === "lost" ? `${data.reason}` : data.outcome));
  expect(outcomes.toSorted()).toEqual([
    "completed",
    "completed",
    "completed",
    "completed",
    "left",
    "left",
    "returned",
    "returned",
  ]);
  expect(oldRuns.flatMap((run) => run.listChildPids()).filter(isRunning)).toEqual([]);
});

test("--values keys the processes, and neither they nor the broker's token leak", async () => {
  const { broker, pool } = await startRig();
  const file = join(createTempDir(), "values.json");
  writeFileSync(file, '\ufeff{\r\n  "password": "hunter2"\r\n}\r\n');
  const env = { ...broker.env, DB_PASSWORD: "hunter2", REGION: "north" };
  const [keyed, plain] = await Promise.all([
    startRun(env, ["--values", file, "--env", "REGION"]),
    startRun(broker.env),
  ]);
  expect(keyed.poolKey).toBe(await poolKey({ adapterId: "etl", startupValues: { password: "hunter2" } }));
  const rented = pool.withPoolKey(keyed.poolKey);
  expect((await submitAndWait(rented, "variable", { input: "REGION" })).output).toBe("north");
  const procFileContents = [...keyed.listChildPids(), ...plain.listChildPids()].flatMap((pid) =>
    ["cmdline", "environ"].map((name) => readFileSync(`/proc/${pid}/${name}`, "latin1")),
  );
  expect(procFileContents).toHaveLength(4);
  await rented.submit({ tenantId: "acme", pipeline: "uncaught" });
  await keyed.waitForLine(/process crashed/);
  const allOutput = [...procFileContents, ...keyed.stdout, ...keyed.stderr].join();
  expect(allOutput.includes("hunter2") || allOutput.includes(broker.token)).toBe(false);
});

test("invalid usage exits with 2, and an invalid file with 1 and its cause", async () => {
  const { broker } = await startRig();
  const runCommand = (args: string[], input = "") => runCli(["run", ...args], { env: broker.env, input });
  const results = await Promise.all([
    runCommand([ADAPTER]),
    runCommand([ADAPTER, "--pool", "etl", "--min", "3", "--max", "2"]),
    runCommand([writeModuleFile("export default {"), "--pool", "etl"]),
    runCommand([ADAPTER, "--pool", "etl", "--values", "-"], '{"password": hunter2}'),
    runCommand([ADAPTER, "--pool", "etl", "--values", "-"], '{"account": 9007199254740993}'),
  ]);
  expect(results.map(({ code, stderr }) => [code, stderr])).toEqual([
    [2, expect.stringContaining("--pool")],
    [2, expect.stringContaining("--max")],
    [1, expect.stringMatching(/cannot load .*SyntaxError/)],
    [1, expect.stringMatching(/--values: - is not valid JSON in UTF-8$/)],
    [1, expect.stringContaining("startupValues.account")],
  ]);
});
