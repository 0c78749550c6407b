import { createRequire } from "node:module";
import { Worker } from "node:worker_threads";
import type { Transferable } from "node:worker_threads";

/** `module` is a path under `src`, without its extension. */
export function startThread(module: string, workerData?: unknown, transferList: Transferable[] = []): Worker {
  // Resolved through the package's `imports`, because a thread can run only the compiled file.
  return new Worker(createRequire(import.meta.url).resolve(`#compiled/${module}`), {
    workerData,
    transferList,
    execArgv: [],
  });
}
