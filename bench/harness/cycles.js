// A cycle is a submit, a lease, empty work and an acknowledged release.
import { setTimeout as sleep } from "node:timers/promises";
import { startCpuMeter } from "./cpu.js";
import { nowMs } from "./load.js";

const POLL_MS = 10;
const MAX_POLL_MS = 250;
/** Lets every process compile its hot code. */
export const WARM_UP_MS = 4_000;
export const MEASURE_MS = 4_000;

export async function waitUntil(isDone) {
  while (!(await isDone())) await sleep(POLL_MS);
}

/** Polls less often while `expected` is far off, because each poll takes time from the processes that are measured. */
async function waitForCount(expected, count) {
  const [first, startedAt] = [await count(), nowMs()];
  for (let done = first; done < expected; done = await count()) {
    const remainingMs = done === first ? 0 : ((expected - done) * (nowMs() - startedAt)) / (done - first);
    await sleep(Math.min(MAX_POLL_MS, Math.max(POLL_MS, remainingMs / 4)));
  }
}

export async function startProducer(environment, system, address, options = {}) {
  const producer = environment.startActor(`systems/${system}.js`, "producer");
  await producer.call("produce", address, options);
  return producer;
}

export async function startConsumer(
  environment,
  system,
  address,
  slots = 64,
  { poolCount, output, maxBatchSize } = {},
) {
  const consumer = environment.startActor(`systems/${system}.js`, "consumer");
  await consumer.call("consume", address, { slots, poolCount, output, maxBatchSize });
  return consumer;
}

/** One producer process, and `processes` consumers with `slots` each. */
export async function startActors(environment, system, address, settings = {}) {
  const { processes = 1, slots, subscribers = 0, isRelayed = false, ...options } = settings;
  const producer = await startProducer(environment, system, address, options);
  const consumers = await Promise.all(
    Array.from({ length: processes }, () => startConsumer(environment, system, address, slots, options)),
  );
  const subscriber = subscribers > 0 ? environment.startActor(`systems/${system}.js`, "subscriber") : undefined;
  await subscriber?.call("callSystem", "subscribe", address, subscribers);
  let expected = 0;

  async function waitUntilFinished(count) {
    expected += count;
    await waitForCount(expected, async () => {
      const counts = await Promise.all(consumers.map((consumer) => consumer.call("getStartedCount")));
      return counts.reduce((sum, each) => sum + each);
    });
    await waitUntil(async () =>
      (await Promise.all(consumers.map((each) => each.call("isAcknowledged")))).every(Boolean),
    );
    if (subscriber !== undefined) await waitForCount(expected, () => subscriber.call("callSystem", "getReceivedCount"));
    if (isRelayed)
      await waitForCount(await producer.call("callSystem", "getHeadPosition"), () =>
        producer.call("callSystem", "getRelayedPosition", address),
      );
  }

  /** `rate` is cycles a second, from the first submit to the last acknowledgement. The rest is µs of CPU per cycle. */
  async function measureCycle(load) {
    const [startedAt, readCpuUs] = [nowMs(), startCpuMeter(environment.processes)];
    const count = await producer.call("submit", load);
    await waitUntilFinished(count);
    const rate = (1_000 * count) / (nowMs() - startedAt);
    return { rate, ...Object.fromEntries(Object.entries(readCpuUs()).map(([role, us]) => [role, us / count])) };
  }

  async function measureWarmCycle(load) {
    await measureCycle({ ...load, forMs: WARM_UP_MS });
    return measureCycle({ ...load, forMs: MEASURE_MS });
  }

  const measureRate = async (load) => (await measureCycle(load)).rate;
  const measureWarmRate = async (load) => (await measureWarmCycle(load)).rate;
  return { producer, consumers, waitUntilFinished, measureRate, measureWarmRate, measureWarmCycle };
}
