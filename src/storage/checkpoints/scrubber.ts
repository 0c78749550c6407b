// Scans every open store incrementally, to find corruption in rows and index entries that no request has read. A
// missing index entry causes no error by itself: the query just returns fewer rows.
import { setTimeout } from "node:timers/promises";

/** The pause after a step, as a multiple of the step's duration. */
const PAUSE_RATIO = 15;
const PASS_INTERVAL_MS = 3_600_000;

/** The passes of all stores take turns, so `PAUSE_RATIO` bounds the load of the whole process. */
let lastPause: Promise<unknown> = Promise.resolve();

function runStep<Value>(step: () => Value): Promise<Value> {
  const startedAt = lastPause.then(() => performance.now());
  const result = startedAt.then(step);
  const pause = async (): Promise<void> =>
    setTimeout(PAUSE_RATIO * (performance.now() - (await startedAt)), undefined, { ref: false });
  lastPause = result.then(pause, pause);
  return result;
}

/** Runs a pass now, and another an hour after each has ended. A step checks some rows, and throws if one is corrupt. */
export async function scrubPeriodically(
  createSteps: () => Iterator<void>,
  onError: (error: unknown) => void,
  signal: AbortSignal,
): Promise<void> {
  while (!signal.aborted) {
    try {
      const steps = createSteps();
      while (await runStep(() => !signal.aborted && !steps.next().done));
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
    await setTimeout(PASS_INTERVAL_MS, undefined, { signal, ref: false }).catch(() => {});
  }
}
