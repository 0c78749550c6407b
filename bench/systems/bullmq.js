import { Queue, Worker } from "bullmq";
import { createBatcher } from "../harness/load.js";

export async function createProducer(connection) {
  const queue = new Queue("bench", { connection, defaultJobOptions: { removeOnComplete: true } });
  await queue.waitUntilReady();
  const add = createBatcher(64, (jobs) =>
    jobs.length === 1 ? queue.add(jobs[0].name, jobs[0].data) : queue.addBulk(jobs),
  );
  return { submit: (name, data) => add({ name, data }) };
}

export async function createConsumer(connection, { slots }, work) {
  let completed = 0;
  const worker = new Worker("bench", async (job) => work(job.data), {
    connection: { ...connection, enableAutoPipelining: slots > 1 },
    concurrency: slots,
  });
  await worker.on("completed", () => (completed += 1)).waitUntilReady();
  return { isAcknowledged: (count) => completed >= count };
}
