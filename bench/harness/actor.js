// A producer or a consumer of any system, in a process of its own.
import { setTimeout as sleep } from "node:timers/promises";
import { serveCalls } from "./serve-calls.js";
import { CONTENT_SHAPES, runConcurrently, createInput, nowMs } from "./load.js";

const system = await import(process.argv[2]);
const delays = [];
let producer;
let consumer;
let startedCount = 0;
let submitted = 0;

serveCalls({
  async produce(address, options) {
    producer = await system.createProducer(address, options);
  },
  submit({ tenants = 50, inputBytes = 200, shape = "string", input = CONTENT_SHAPES[shape](inputBytes), ...extent }) {
    return runConcurrently(extent, () => producer.submit(`tenant-${submitted++ % tenants}`, input));
  },
  /** One at a time, with a pause in which every process falls idle. */
  async submitWithPauses(count, pauseMs) {
    const input = createInput(200);
    for (let index = 0; index < count; index += 1) {
      await producer.submit(`tenant-${index % 50}`, { ...input, sentAt: nowMs() });
      await sleep(pauseMs);
    }
  },
  async consume(address, options) {
    consumer = await system.createConsumer(address, options, ({ sentAt }) => {
      startedCount += 1;
      if (sentAt !== undefined) delays.push(nowMs() - sentAt);
      return options.output;
    });
  },
  /** Whether the system has acknowledged all the jobs that have run. */
  isAcknowledged: () => consumer.isAcknowledged(startedCount),
  callSystem: (name, ...args) => system[name](...args),
  getStartedCount: () => startedCount,
  takeDelays: () => delays.splice(0),
  getResidentBytes: () => process.memoryUsage.rss(),
});
// By way of `exit`, a CPU profile is written.
process.on("SIGTERM", () => process.exit()).on("disconnect", () => process.exit());
