// Flushes all clients of one connection in one callback. The NATS client writes to its socket between two callbacks, so a
// service that uses 16 pools would otherwise make 16 system calls where one is enough.
import { coalesceCalls } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";

const pendingFlushes = new WeakMap<Runtime, (() => void)[]>();

/** Like `coalesceCalls`, but all the functions of one `runtime` share their deferred callback. */
export function coalesceFlushes(runtime: Runtime, flush: () => void): () => void {
  const pending = pendingFlushes.getOrInsert(runtime, []);
  const runPending = (): void => {
    for (const each of pending.splice(0)) each();
  };
  const defer = (callback: () => void): void => {
    if (pending.push(callback) === 1) runtime.clock.defer(runPending);
  };
  return coalesceCalls({ defer }, flush);
}
