/** A rejected request, or a failed check. */
export const EXIT_FAILED = 1;
export const EXIT_USAGE = 2;

/** A usage error that is detected after argument parsing. */
export class UsageError extends Error {}

/** npm forwards a signal that was sent to its whole process group, so one Ctrl-C or `kill %1` can arrive twice. */
const DUPLICATE_SIGNAL_MS = 500;

/** Resolves at the first SIGINT or SIGTERM. A second signal has its default effect, and ends the process. */
export function waitForStopSignal(): Promise<void> {
  return new Promise((resolve) => {
    const stop = (): void => {
      setTimeout(() => process.off("SIGINT", stop).off("SIGTERM", stop), DUPLICATE_SIGNAL_MS).unref();
      resolve();
    };
    process.on("SIGINT", stop).on("SIGTERM", stop);
  });
}

/** Aborts when `waitForStopSignal` resolves. */
export function createStopSignal(): AbortSignal {
  const stop = new AbortController();
  void waitForStopSignal().then(() => stop.abort());
  return stop.signal;
}
