// Schedules ledger reads, for pages of events and for content. They run outside the pools' loops, so they are served round-robin by
// sender and charged for their time here.
import { DeadlineTimer } from "../../../platform/deadline-timer.ts";
import type { Clock } from "../../../platform/clock.ts";
import { Fifo } from "../../../platform/collections/fifo.ts";
import type { FeedSource } from "./event-feed.ts";
import type { TimeShare } from "../resources/time-share.ts";

/** Each scan holds a commit and a page in memory. Several run concurrently only while they wait for a remote store. */
const MAX_RUNNING_SCANS = 8;
/** After scanning for this long, yield to the event loop. */
const SLICE_MS = 4;

export class ScanScheduler {
  readonly #clock: Clock;
  readonly #timeShare: TimeShare;
  /** Keyed by sender, in round-robin order. */
  readonly #waiting = new Map<string, Fifo<() => void>>();
  readonly #timer: DeadlineTimer;
  #runningCount = 0;
  #sliceMs = 0;
  #isDeferred = false;

  constructor(clock: Clock, timeShare: TimeShare) {
    this.#clock = clock;
    this.#timeShare = timeShare;
    this.#timer = new DeadlineTimer(clock, () => this.#deferStart());
  }

  /** A scan releases its slot while it waits for the next commit or round. */
  async run(
    sender: string,
    tenantId: string | undefined,
    feed: FeedSource,
    scan: (feed: FeedSource) => Promise<void>,
  ): Promise<void> {
    let startedAt = await this.#acquire(sender);
    const suspendUntil = async (resumed: Promise<void>): Promise<void> => {
      this.#release(sender, tenantId, startedAt);
      await resumed;
      startedAt = await this.#acquire(sender);
    };
    try {
      await scan({
        ...feed,
        waitForCommit: (waitMs) => suspendUntil(feed.waitForCommit(waitMs)),
        waitForNextRound: () => suspendUntil(feed.waitForNextRound()),
      });
    } finally {
      this.#release(sender, tenantId, startedAt);
    }
  }

  async runTask<Value>(sender: string, tenantId: string | undefined, task: () => Promise<Value>): Promise<Value> {
    const startedAt = await this.#acquire(sender);
    try {
      return await task();
    } finally {
      this.#release(sender, tenantId, startedAt);
    }
  }

  stop(): void {
    this.#timer.stop();
  }

  async #acquire(sender: string): Promise<number> {
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#waiting.getOrInsertComputed(sender, () => new Fifo()).push(resolve);
    this.#startSoon();
    await promise;
    return this.#clock.monotonicMs();
  }

  #release(sender: string, tenantId: string | undefined, startedAt: number): void {
    const now = this.#clock.monotonicMs();
    this.#timeShare.charge(sender, tenantId, now - startedAt, now);
    this.#sliceMs += now - startedAt;
    this.#runningCount -= 1;
    this.#startSoon();
  }

  #startSoon(): void {
    if (this.#runningCount === 0 && this.#sliceMs < SLICE_MS) this.#startNext();
    else this.#deferStart();
  }

  #deferStart(): void {
    if (this.#isDeferred || this.#waiting.size === 0) return;
    this.#isDeferred = true;
    this.#clock.defer(() => {
      [this.#isDeferred, this.#sliceMs] = [false, 0];
      if (this.#runningCount < MAX_RUNNING_SCANS) this.#startNext();
    });
  }

  #startNext(): void {
    const now = this.#clock.monotonicMs();
    for (const [sender, scans] of this.#waiting) {
      const delayMs = this.#timeShare.getDelayMs(sender, now);
      if (delayMs > 0) {
        this.#timer.scheduleBy(now + delayMs, now);
        continue;
      }
      this.#runningCount += 1;
      scans.shift()!();
      this.#waiting.delete(sender);
      if (scans.size > 0) this.#waiting.set(sender, scans);
      return this.#deferStart();
    }
  }
}
