import type { Cancel, Clock } from "./clock.ts";

/**
 * One timer for many deadlines, most of which are cancelled. That is far cheaper than a timer for each. It may fire for
 * a cancelled deadline, so `onTimeout` must check what is due and schedule the next one.
 */
export class DeadlineTimer {
  readonly #clock: Clock;
  readonly #onTimeout: () => void;
  #deadline = Infinity;
  #cancel: Cancel | undefined;

  constructor(clock: Clock, onTimeout: () => void) {
    this.#clock = clock;
    this.#onTimeout = onTimeout;
  }

  /** Fires at `at` or earlier. `at` and `now` are milliseconds on the same clock. */
  scheduleBy(at: number, now: number): void {
    if (at >= this.#deadline) return;
    this.#cancel?.();
    this.#deadline = at;
    this.#cancel = this.#clock.setTimer(at - now, () => {
      this.#deadline = Infinity;
      this.#onTimeout();
    });
  }

  stop(): void {
    this.#cancel?.();
    this.#deadline = Infinity;
  }
}
