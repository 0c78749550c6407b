/** Limits how many asynchronous actions run at once. They start in the order of their calls. */
export class Semaphore {
  readonly #waiters = new Set<() => void>();
  #freeCount: number;

  constructor(permitCount: number) {
    this.#freeCount = permitCount;
  }

  /** Rejects with the signal's reason if it aborts before `action` starts. */
  async run<Result>(signal: AbortSignal, action: () => Promise<Result>): Promise<Result> {
    await this.#acquire(signal);
    try {
      signal.throwIfAborted();
      return await action();
    } finally {
      const [waiter] = this.#waiters;
      if (waiter === undefined) this.#freeCount += 1;
      else waiter();
    }
  }

  async #acquire(signal: AbortSignal): Promise<void> {
    signal.throwIfAborted();
    if (this.#freeCount > 0) return void (this.#freeCount -= 1);
    return new Promise((resolve, reject) => {
      const abort = (): void => {
        this.#waiters.delete(waiter);
        reject(signal.reason);
      };
      const waiter = (): void => {
        this.#waiters.delete(waiter);
        signal.removeEventListener("abort", abort);
        resolve();
      };
      this.#waiters.add(waiter);
      signal.addEventListener("abort", abort);
    });
  }
}
