// Leasehold against itself: a deep queue beside a shallow one.
import { startConsumer, startProducer, WARM_UP_MS } from "../harness/cycles.js";
import { measureInterleaved, measureMedianMs } from "../harness/figures.js";
import { nowMs } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";

const INPUT_BYTES = 200;
/** A deep queue makes a checkpoint every 6 s, so a shorter time would have one or none by chance. */
const DEPTH_MEASURE_MS = 12_000;
const QUEUES = { deep: { count: 1_000_000, tenants: 10_000 }, shallow: { count: 200, tenants: 50 } };

async function fillQueue(environment, { count, tenants, fields }) {
  const { address, controller, pool } = await startLeasehold(environment);
  const producer = await startProducer(environment, "leasehold", address, { fields });
  const empty = await controller.call("measureMemory");
  await producer.call("submit", { count, tenants, window: 512 });
  return {
    address,
    pool,
    producer,
    bytesEach: ((await controller.call("measureMemory")).heapBytes - empty.heapBytes) / count,
  };
}

async function withQueue(environment, { count, tenants }) {
  const { address, pool, producer, bytesEach } = await fillQueue(environment, { count, tenants });
  const pageMs = await measureMedianMs(500, () => pool.queue({ limit: 100 }));

  // The queue stays as deep as it is, so a cycle is counted as half a submit and half a start.
  const consumer = await startConsumer(environment, "leasehold", address);
  await producer.call("submit", { tenants, forMs: WARM_UP_MS });
  const [startedAt, startedBefore] = [nowMs(), await consumer.call("getStartedCount")];
  const submitted = await producer.call("submit", { tenants, forMs: DEPTH_MEASURE_MS });
  const started = (await consumer.call("getStartedCount")) - startedBefore;
  return { bytesEach, pageMs, rate: (500 * (submitted + started)) / (nowMs() - startedAt) };
}

export async function depth(rounds) {
  const { deep, shallow } = await measureInterleaved(rounds, Object.keys(QUEUES), (name) =>
    withEnvironment((environment) => withQueue(environment, QUEUES[name])),
  );
  // Work of such a class is not left to the store.
  const kept = await withEnvironment((environment) =>
    fillQueue(environment, { ...QUEUES.deep, fields: { executionClass: 2 } }),
  );
  const memory = { unit: "B", atMost: 600, aim: 300 };
  const createComparisonRow = (figure, row) => ({
    ...row,
    ours: deep[figure],
    other: shallow[figure],
    otherName: "a shallow queue",
  });
  return [
    createComparisonRow("rate", {
      name: "1,000,000 queued, 10,000 tenants",
      unit: "cycles/s",
      atLeast: 0.8,
      aim: 0.95,
    }),
    createComparisonRow("pageMs", { name: "The same, a page of 100", unit: "ms", atMost: 3 }),
    { ...memory, name: "Memory per queued execution", ours: deep.bytesEach },
    { ...memory, name: "The same, where kept in memory", ours: kept.bytesEach - INPUT_BYTES },
  ];
}
