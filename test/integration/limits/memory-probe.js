// Loaded into a controller with `--import`. On SIGUSR2 it runs the garbage collector and prints memory usage.
import { monitorEventLoopDelay } from "node:perf_hooks";
import { getHeapStatistics, setFlagsFromString } from "node:v8";

// Once the young generation outgrows the old one's free space, every collection is a full one.
if (getHeapStatistics().heap_size_limit < 256 * 2 ** 20) setFlagsFromString("--semi-space-growth-factor=1");

const delays = monitorEventLoopDelay();
delays.enable();

process.on("SIGUSR2", () => {
  const longestStallMs = Math.round(delays.max / 1e6);
  // Buffers are freed one collection after their owners.
  for (const _ of [1, 2]) globalThis.gc();
  const { heapUsed, arrayBuffers, rss } = process.memoryUsage();
  const toMib = (bytes) => Math.round(bytes / 2 ** 20 / 0.1) / 10;
  const peakRssMib = toMib(process.resourceUsage().maxRSS * 1024);
  console.log(
    JSON.stringify({
      liveMib: toMib(heapUsed + arrayBuffers),
      rssMib: toMib(rss),
      peakRssMib,
      longestStallMs,
    }),
  );
  delays.reset();
});
