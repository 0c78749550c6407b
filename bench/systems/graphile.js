import { Logger, makeWorkerUtils, run } from "graphile-worker";
import pg from "pg";
import { createBatcher } from "../harness/load.js";

const logger = new Logger(() => () => {});

export async function createProducer(connectionString) {
  const utils = await makeWorkerUtils({ connectionString, logger });
  await utils.migrate();
  const add = createBatcher(32, (jobs) => utils.addJobs(jobs));
  return { submit: (_, payload) => add({ identifier: "noop", payload }) };
}

export async function createConsumer(connectionString, { slots }, work) {
  const batching = {
    localQueue: { size: 2_000, refetchDelay: { durationMs: 20, threshold: 500, abortThreshold: 1_000_000 } },
    completeJobBatchDelay: 20,
    failJobBatchDelay: 20,
  };
  await run({
    connectionString,
    logger,
    noHandleSignals: true,
    taskList: { noop: (payload) => work(payload) },
    preset: { worker: { concurrentJobs: slots, ...batching } },
  });
  const database = new pg.Pool({ connectionString });
  // A job's row goes when its completion is on disk.
  const anyJob = "SELECT 1 FROM graphile_worker._private_jobs ORDER BY id DESC LIMIT 1";
  return { isAcknowledged: async () => (await database.query(anyJob)).rowCount === 0 };
}
