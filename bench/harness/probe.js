// Loaded into the controller. It does nothing until it is called.
import { monitorEventLoopDelay } from "node:perf_hooks";
import { setTimeout as sleep } from "node:timers/promises";
import { serveCalls } from "./serve-calls.js";

const appendDelayMs = Number(process.env.BENCH_APPEND_DELAY_MS ?? 0);
if (appendDelayMs > 0) {
  const { prototype } = (await import("../../dist/src/storage/ledger/sqlite/sqlite-ledger.js")).SqliteLedger;
  const append = Reflect.get(prototype, "append");
  prototype.append = function (...args) {
    return sleep(appendDelayMs).then(() => append.apply(this, args));
  };
}

let delay;

serveCalls({
  measureMemory() {
    globalThis.gc();
    // `external` would leave out the memory that is shared with threads.
    const { heapUsed, arrayBuffers, rss } = process.memoryUsage();
    return { heapBytes: heapUsed + arrayBuffers, residentBytes: rss };
  },
  /** The longest that the event loop was blocked since the last call. */
  takeLongestStallMs() {
    const longest = (delay?.max ?? 0) / 1e6;
    delay?.disable();
    (delay = monitorEventLoopDelay()).enable();
    return longest;
  },
});
process.channel?.unref();
