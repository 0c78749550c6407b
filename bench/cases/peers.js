// Leasehold beside the other queues.
import { startActors, startConsumer, startProducer, waitUntil } from "../harness/cycles.js";
import { measureInterleaved, percentile } from "../harness/figures.js";
import { nowMs } from "../harness/load.js";
import { withEnvironment } from "../harness/processes.js";
import { servers } from "../harness/servers.js";

const NAMES = {
  leasehold: "Leasehold",
  bullmq: "BullMQ",
  graphile: "graphile-worker",
  jetstream: "JetStream, not synced",
};
const PAIR = ["leasehold", "bullmq"];

function measureEachSystem(rounds, systems, measure) {
  return measureInterleaved(rounds, systems, (system) =>
    withEnvironment(async (environment) => measure(environment, system, await servers[system](environment))),
  );
}

function measureRates(rounds, systems, options) {
  return measureEachSystem(rounds, systems, async (environment, system, address) =>
    (await startActors(environment, system, address, options)).measureWarmCycle(),
  );
}

function createComparisonRow(figures, figure, peer, row) {
  return { ...row, ours: figures.leasehold[figure], other: figures[peer][figure], otherName: NAMES[peer] };
}

export async function slots(rounds) {
  const figures = await measureRates(rounds, Object.keys(NAMES));
  const row = { name: "64 slots", unit: "cycles/s" };
  return [
    createComparisonRow(figures, "rate", "graphile", { ...row, atLeast: 1.25, aim: 2 }),
    createComparisonRow(figures, "rate", "bullmq", { ...row, atLeast: 2, aim: 3.5 }),
    createComparisonRow(figures, "rate", "jetstream", row),
  ];
}

export async function processes(rounds) {
  const figures = await measureRates(rounds, PAIR, { processes: 8, slots: 1 });
  const row = { name: "8 processes of one slot", unit: "cycles/s", atLeast: 1.2, aim: 1.4 };
  return [createComparisonRow(figures, "rate", "bullmq", row)];
}

export async function batches(rounds) {
  const figures = await measureRates(rounds, [...PAIR, "graphile"], { processes: 8, slots: 1, maxBatchSize: 16 });
  const row = { name: "8 processes, batches of 16", unit: "cycles/s" };
  return [
    createComparisonRow(figures, "rate", "bullmq", { ...row, atLeast: 3, aim: 6 }),
    createComparisonRow(figures, "rate", "graphile", row),
  ];
}

export async function latency(rounds) {
  const figures = await measureEachSystem(rounds, PAIR, async (environment, system, address) => {
    const { producer, consumers, waitUntilFinished } = await startActors(environment, system, address, { slots: 1 });
    const measureDelays = async (count, pauseMs) => {
      await producer.call("submitWithPauses", count, pauseMs);
      await waitUntilFinished(count);
      return consumers[0].call("takeDelays");
    };
    await measureDelays(2_000, 1);
    const delays = await measureDelays(1_500, 4);
    return { p50: percentile(delays, 0.5), p99: percentile(delays, 0.99) };
  });
  return ["p50", "p99"].map((figure) =>
    createComparisonRow(figures, figure, "bullmq", {
      name: `Submit to start, idle, ${figure}`,
      unit: "ms",
      atMost: figure === "p50" ? 0.9 : 1,
      aim: 0.5,
    }),
  );
}

export async function footprint(rounds) {
  const figures = await measureEachSystem(rounds, PAIR, async (environment, system, address) => {
    const producer = await startProducer(environment, system, address);
    const startedAt = nowMs();
    const consumer = await startConsumer(environment, system, address, 1);
    const startMs = nowMs() - startedAt;
    await producer.call("submitWithPauses", 500, 2);
    await waitUntil(async () => (await consumer.call("getStartedCount")) === 500);
    return { startMs, residentMib: (await consumer.call("getResidentBytes")) / 2 ** 20 };
  });
  return [
    createComparisonRow(figures, "residentMib", "bullmq", {
      name: "A member's resident memory",
      unit: "MiB",
      atMost: 1,
    }),
    createComparisonRow(figures, "startMs", "bullmq", { name: "A member's start", unit: "ms", atMost: 1 }),
  ];
}
