// `audit verify` against the rate at which the same ledger was written.
import { startCpuMeter } from "../harness/cpu.js";
import { startActors, startConsumer, startProducer, waitUntil, WARM_UP_MS } from "../harness/cycles.js";
import { measureInterleaved, measureMs } from "../harness/figures.js";
import { withEnvironment } from "../harness/processes.js";
import { startLeasehold } from "../harness/servers.js";

const QUEUE_DEPTH = 200_000;

const countEvents = (producer) => producer.call("callSystem", "getHeadPosition");

async function writeSteadyLoad(environment, address, totalMs) {
  const { producer, consumers, measureRate } = await startActors(environment, "leasehold", address);
  await measureRate({ forMs: WARM_UP_MS });
  const warmUpCount = await countEvents(producer);
  const loadMs = await measureMs(() => measureRate({ forMs: totalMs - WARM_UP_MS }));
  return { producer, consumers, warmUpCount, loadMs };
}

async function writeDeepQueue(environment, address) {
  const producer = await startProducer(environment, "leasehold", address);
  const submitMs = await measureMs(() => producer.call("submit", { count: QUEUE_DEPTH }));
  const consumer = await startConsumer(environment, "leasehold", address);
  const runMs = await measureMs(() => waitUntil(async () => (await consumer.call("getStartedCount")) >= QUEUE_DEPTH));
  return { producer, consumers: [consumer], warmUpCount: 0, loadMs: submitMs + runMs };
}

/** The command's start and the compilation of its hot code take about a second, which a warm live rate excludes. */
const LOADS = {
  "a ledger of 24 s": (environment, address) => writeSteadyLoad(environment, address, 24_000),
  "a ledger of 84 s": (environment, address) => writeSteadyLoad(environment, address, 84_000),
  "200,000 queued and then run": writeDeepQueue,
};

/** Each round writes a ledger of its own, so that both rates are from the same minutes. */
function measureRound(name) {
  return withEnvironment(async (environment) => {
    const { address, controller, runCli } = await startLeasehold(environment);
    const { producer, consumers, warmUpCount, loadMs } = await LOADS[name](environment, address);
    const eventCount = await countEvents(producer);
    await Promise.all([producer, ...consumers, controller].map((each) => each.stop()));

    const readCpuUs = startCpuMeter([["command", process.pid]]);
    const verifyMs = await measureMs(() => runCli("audit", "verify"));
    const [rate, liveRate] = [(1_000 * eventCount) / verifyMs, (1_000 * (eventCount - warmUpCount)) / loadMs];
    return { rate, liveRate, cpuUs: readCpuUs().command / eventCount };
  });
}

export async function verify(rounds) {
  const figures = await measureInterleaved(rounds, Object.keys(LOADS), measureRound);
  return Object.entries(figures).flatMap(([load, { rate, liveRate, cpuUs }]) => {
    const name = `\`audit verify\`, ${load}`;
    return [
      { name, unit: "events/s", ours: rate, other: liveRate, otherName: "live", atLeast: 4, aim: 10 },
      { name: "The same, CPU time of all threads", unit: "µs/event", ours: cpuUs },
    ];
  });
}
