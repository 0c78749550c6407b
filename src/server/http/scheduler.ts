// Limits one caller's use of the event loop, which the HTTP server shares with the controller, and of the broker
// connection, which it shares with other callers. Work past a limit is delayed in FIFO order.
import { LeaseholdError } from "../../protocol/errors.ts";
import { systemClock } from "../../platform/clock.ts";
import { Fifo } from "../../platform/collections/fifo.ts";

/** A caller that was idle for this long may use its share of that time at once. */
const BURST_WINDOW_MS = 25;
/** Without it, calls that each time out during an outage would keep a long queue waiting for many minutes. */
const QUEUE_TIMEOUT_MS = 20_000;
const QUEUE_TIMEOUT = new LeaseholdError(
  "overloaded",
  `the request waited over ${QUEUE_TIMEOUT_MS} ms behind this caller's other requests; try again shortly`,
);

interface CallQueue {
  runningCount: number;
  readonly waiting: Fifo<() => void>;
}

export class CallerScheduler {
  readonly #cpuShare: number;
  readonly #maxConcurrentCalls: number;
  readonly #tasks = new Fifo<() => void>();
  readonly #callQueues = new Map<string, CallQueue>();
  /** The monotonic time at which the caller is within its share again. */
  #resumeAt = 0;
  #isDrainScheduled = false;

  constructor(cpuShare: number, maxConcurrentCalls: number) {
    this.#cpuShare = cpuShare;
    this.#maxConcurrentCalls = maxConcurrentCalls;
  }

  get isThrottled(): boolean {
    return this.#resumeAt > systemClock.monotonicMs();
  }

  /** Runs `task` now, and charges its synchronous time, multiplied by `weight`, to the caller. */
  measureTask<Value>(task: () => Value, weight = 1): Value {
    if (this.#cpuShare === 1) return task();
    const startedAt = systemClock.monotonicMs();
    try {
      return task();
    } finally {
      const costMs = (weight * (systemClock.monotonicMs() - startedAt)) / this.#cpuShare;
      this.#resumeAt = Math.max(this.#resumeAt, startedAt - BURST_WINDOW_MS) + costMs;
    }
  }

  /** Runs and measures `task` once the caller is within its share. */
  scheduleTask<Value>(task: () => Promise<Value>): Promise<Value> {
    return new Promise((resolve) => {
      this.#tasks.push(() => resolve(Promise.try(() => this.measureTask(task))));
      if (this.#isDrainScheduled) return;
      if (this.isThrottled) this.#scheduleDrain();
      else this.#tasks.shift()!();
    });
  }

  /** Like `scheduleTask`, within the limit on concurrent calls. That is per pool, so a halted pool blocks no other. */
  async scheduleCall<Value>(pool: string, call: () => Promise<Value>): Promise<Value> {
    const queue = this.#callQueues.getOrInsertComputed(pool, () => ({ runningCount: 0, waiting: new Fifo() }));
    const queuedAt = systemClock.monotonicMs();
    if (queue.runningCount < this.#maxConcurrentCalls) queue.runningCount += 1;
    else await new Promise<void>((resolve) => queue.waiting.push(resolve));
    try {
      if (systemClock.monotonicMs() - queuedAt > QUEUE_TIMEOUT_MS) throw QUEUE_TIMEOUT;
      return await this.scheduleTask(call);
    } finally {
      const startNext = queue.waiting.shift();
      if (startNext !== undefined) startNext();
      else if (--queue.runningCount === 0) this.#callQueues.delete(pool);
    }
  }

  #scheduleDrain(): void {
    this.#isDrainScheduled = true;
    systemClock.setTimer(this.#resumeAt - systemClock.monotonicMs(), () => {
      while (this.#tasks.size > 0 && !this.isThrottled) this.#tasks.shift()!();
      if (this.#tasks.size > 0) this.#scheduleDrain();
      else this.#isDrainScheduled = false;
    });
  }
}
