import type { Pool } from "leasehold";
import { expect, test } from "vitest";
import { runCli } from "../../support/processes.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { STRICT_CONFIG } from "../../support/supervised-isolation.ts";
import { startRun, startSupervisedRig, writeModuleFile } from "../../support/supervised.ts";

const MODULE = `
  import { once } from "node:events";
  let entryCount = 0;
  const hasNextStarted = Promise.withResolvers();
  const pipelines = {
    ok() {},
    kill: () => process.kill(process.pid, "SIGKILL"),
    exit: () => process.exit(3),
    reject: () => void Promise.reject(new Error("unhandled")),
    throwLater: () => void hasNextStarted.promise.then(() => { throw new Error("late"); }),
    async waitForAbort({ attempt, signal }) {
      hasNextStarted.resolve();
      if (attempt === 1) await once(signal, "abort");
    },
  };
  export default {
    maxBatchSize: 8,
    maxBatchMs: 600_000,
    participants: [{ name: "counter", enter: () => (entryCount += 1) }],
    async work(lease) {
      await pipelines[lease.pipeline](lease);
      return process.pid + " " + entryCount;
    },
  };`;

/** Queues the work before `start` is called, so that the first process gets a full batch. */
async function runPipelines(pool: Pool, pipelines: string[], start: () => Promise<unknown>) {
  const refs = await Promise.all(pipelines.map((pipeline) => pool.submit({ tenantId: "acme", pipeline })));
  await start();
  return Promise.all(refs.map((ref) => pool.result(ref)));
}

test("after a batch has killed its process, each execution runs alone, and only the cause fails", async () => {
  const { pool, run, dataDir } = await startSupervisedRig({}, STRICT_CONFIG);
  const results = await runPipelines(pool, ["ok", "kill", "ok", "ok"], () => run(writeModuleFile(MODULE)));
  expect(results.map(({ status }) => status)).toEqual(["completed", "failed", "completed", "completed"]);
  const grants = await readAllEvents(pool, { types: ["LeaseGranted"] });
  expect(grants.map(({ data }) => data.batchToken !== undefined)).toEqual([
    false,
    true,
    true,
    true,
    ...Array(4).fill(false),
  ]);
  expect(await runCli(["audit", "verify", "--pool", "etl", "--data", dataDir])).toMatchObject({ code: 0 });
});

test.each([
  ["exit", "process_exit"],
  ["reject", "uncaught_error"],
])("%s fails its own execution, and the rest of the batch runs in a new process", async (pipeline, code) => {
  const { pool, run } = await startSupervisedRig({}, STRICT_CONFIG);
  const results = await runPipelines(pool, ["ok", pipeline, "ok"], () => run(writeModuleFile(MODULE)));
  const completed = { status: "completed", attempts: 1 };
  expect(results).toMatchObject([completed, { status: "failed", error: { code } }, completed]);
  expect(results[0]!.output).not.toBe(results[2]!.output);
});

test("an error of an execution that has finished is its late error, and the running one is requeued", async () => {
  const { pool, run } = await startSupervisedRig({}, STRICT_CONFIG);
  const results = await runPipelines(pool, ["throwLater", "waitForAbort"], () => run(writeModuleFile(MODULE)));
  expect(results).toMatchObject([{ status: "completed" }, { status: "completed", attempts: 2 }]);
  const lateErrors = await readAllEvents(pool, { types: ["LateErrorReported"] });
  expect(lateErrors).toMatchObject([{ data: { executionId: results[0]!.executionId } }]);
});

test("run --max-batch-size overrides the module, and a batch is one lease for --max-leases", async () => {
  const { broker, pool } = await startRig(STRICT_CONFIG);
  const start = () => startRun(broker.env, ["--max-batch-size", "3", "--max-leases", "1"], writeModuleFile(MODULE));
  const results = await runPipelines(pool, Array(5).fill("ok"), start);
  const byProcess = Map.groupBy(results, ({ output }) => output as string);
  expect([...byProcess].map(([output, { length }]) => [output.split(" ")[1], length])).toEqual([
    ["1", 3],
    ["1", 2],
  ]);
});
