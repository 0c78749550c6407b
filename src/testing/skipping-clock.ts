// A clock that runs in real time, plus the time that a test has skipped.
import type { Cancel, Clock } from "../platform/clock.ts";

// Captured at import, so that a test runner's fake timers do not stop the pool.
const { clearTimeout, setImmediate, setTimeout } = globalThis;
const getRealMs = performance.now.bind(performance);

/** A longer timer is rearmed after this delay, because `setTimeout` cannot wait for months. */
const MAX_REAL_WAIT_MS = 3_600_000;
/** Enough for any chain of requests. It bounds the wait when a container writes continuously. */
const MAX_IDLE_WAIT_ITERATIONS = 200;

interface Timer {
  readonly at: number;
  readonly callback: () => void;
  real?: NodeJS.Timeout;
}

export class SkippingClock implements Clock {
  readonly #wallOffsetMs = Date.now() - getRealMs();
  readonly #timers = new Set<Timer>();
  #skippedMs = 0;
  #deferredCount = 0;

  wallMs(): number {
    return Math.floor(this.#wallOffsetMs + this.monotonicMs());
  }

  monotonicMs(): number {
    return getRealMs() + this.#skippedMs;
  }

  setTimer(delayMs: number, callback: () => void): Cancel {
    const timer: Timer = { at: this.monotonicMs() + delayMs, callback };
    this.#timers.add(timer);
    this.#armTimer(timer);
    return () => this.#removeTimer(timer);
  }

  defer(callback: () => void): void {
    this.#deferredCount += 1;
    setImmediate(() => {
      this.#deferredCount -= 1;
      callback();
    });
  }

  /** Advances the clock by `ms`, and fires the due timers in order. */
  skip(ms: number): void {
    this.#skippedMs += ms;
    for (const timer of [...this.#timers].sort((a, b) => a.at - b.at)) this.#fireIfDue(timer);
  }

  /** Resolves when no deferred callback, such as a message delivery, is pending. */
  async waitUntilIdle(): Promise<void> {
    for (let iteration = 0; iteration < MAX_IDLE_WAIT_ITERATIONS; iteration += 1) {
      await new Promise((resolve) => setImmediate(resolve));
      if (this.#deferredCount === 0) return;
    }
  }

  #fireIfDue(timer: Timer): void {
    if (!this.#timers.has(timer)) return;
    if (timer.at > this.monotonicMs()) return this.#armTimer(timer);
    this.#removeTimer(timer);
    timer.callback();
  }

  #armTimer(timer: Timer): void {
    const waitMs = Math.min(MAX_REAL_WAIT_MS, Math.max(0, Math.ceil(timer.at - this.monotonicMs())));
    clearTimeout(timer.real);
    timer.real = setTimeout(() => this.#fireIfDue(timer), waitMs);
  }

  #removeTimer(timer: Timer): void {
    clearTimeout(timer.real);
    this.#timers.delete(timer);
  }
}
