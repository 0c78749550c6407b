export type Cancel = () => void;

/** The clock is injected everywhere, so that the same code runs in the simulator. */
export interface Clock {
  /** May jump. Only a takeover and fencing tokens read it. */
  wallMs(): number;
  /** Never jumps, and has the same origin in every thread of a process. */
  monotonicMs(): number;
  setTimer(delayMs: number, callback: () => void): Cancel;
  /** Runs `callback` after pending I/O has been processed, which lets calls be batched. */
  defer(callback: () => void): void;
}

/** Node.js fires a longer timer immediately. */
const MAX_TIMER_MS = 2 ** 31 - 1;

function setTimer(delayMs: number, callback: () => void): Cancel {
  let timer: NodeJS.Timeout;
  const startTimer = (remainingMs: number): void => {
    timer =
      remainingMs > MAX_TIMER_MS
        ? setTimeout(startTimer, MAX_TIMER_MS, remainingMs - MAX_TIMER_MS)
        : setTimeout(callback, Math.max(0, Math.ceil(remainingMs)));
  };
  startTimer(delayMs);
  return () => clearTimeout(timer);
}

export const systemClock: Clock = {
  wallMs: () => Date.now(),
  monotonicMs() {
    const [seconds, nanoseconds] = process.hrtime();
    return seconds * 1e3 + nanoseconds / 1e6;
  },
  setTimer,
  defer: (callback) => void setImmediate(callback),
};

/** Resolves after the delay, or as soon as the signal aborts. */
export function sleep(clock: Clock, delayMs: number, signal?: AbortSignal): Promise<void> {
  if (signal?.aborted) return Promise.resolve();
  return new Promise((resolve) => {
    const end = (): void => {
      cancel();
      signal?.removeEventListener("abort", end);
      resolve();
    };
    const cancel = clock.setTimer(delayMs, end);
    signal?.addEventListener("abort", end);
  });
}

/** Lets pending I/O be processed during a long task. */
export function yieldToEventLoop(clock: Clock): Promise<void> {
  return new Promise((resolve) => clock.defer(resolve));
}

/** Returns a function that defers `callback`, once for all the calls that are made before it runs. */
export function coalesceCalls(clock: Pick<Clock, "defer">, callback: () => void): () => void {
  let isScheduled = false;
  const runCallback = (): void => {
    isScheduled = false;
    callback();
  };
  return () => {
    if (!isScheduled) clock.defer(runCallback);
    isScheduled = true;
  };
}

/** Waits at most `timeoutMs` for `promise`. Returns whether it settled in that time. */
export async function waitWithTimeout(clock: Clock, timeoutMs: number, promise: Promise<unknown>): Promise<boolean> {
  const settled = new AbortController();
  const end = (): void => settled.abort();
  promise.then(end, end);
  await sleep(clock, timeoutMs, settled.signal);
  return settled.signal.aborted;
}

/** Doubles from `firstMs` with each failure, up to `maxMs`. */
export function getBackoffMs(failures: number, firstMs: number, maxMs: number): number {
  return Math.min(maxMs, firstMs * 2 ** Math.min(failures - 1, 52));
}
