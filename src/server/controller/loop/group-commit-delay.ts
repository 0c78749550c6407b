// Some callers send again as soon as they receive a reply, such as members with short work. On a slow store they would
// split into two groups, each waiting for the other's append before its own. If they return in well under the duration
// of an append, the next commit waits for them. This raises throughput by about a third when an append takes 5 ms.

/** The maximum delay, as a fraction of an append's duration. */
const WINDOW_FRACTION = 2 / 3;
/** A shorter delay is below the timer resolution, and so short an append ends before a second group is decided. */
const MIN_WINDOW_MS = 1.5;
const MAX_WINDOW_MS = 10;
/** Callers that do not wait for their replies appear to return at a ratio of only `WINDOW_FRACTION`. */
const MIN_RETURN_RATIO = 0.8;
/** The weight of the last append in the moving average of the return ratio. */
const SAMPLE_WEIGHT = 1 / 4;

export class GroupCommitDelay {
  #replyCount = 0;
  #returnCount = 0;
  #returnRatio = 0;
  #windowEndsAt = -Infinity;
  #lastAppendMs = 0;

  /** Called when an append has finished and the replies to `commandCount` commands are sent. */
  recordAppend(commandCount: number, appendMs: number, now: number): void {
    // The minimum of two appends, so that a single stall does not count as a slow store.
    const windowMs = Math.min(WINDOW_FRACTION * Math.min(appendMs, this.#lastAppendMs), MAX_WINDOW_MS);
    if (this.#replyCount > 0) {
      this.#returnRatio += (Math.min(1, this.#returnCount / this.#replyCount) - this.#returnRatio) * SAMPLE_WEIGHT;
    }
    this.#windowEndsAt = windowMs < MIN_WINDOW_MS ? -Infinity : now + windowMs;
    [this.#replyCount, this.#returnCount, this.#lastAppendMs] = [commandCount, 0, appendMs];
  }

  recordArrivals(commandCount: number, now: number): void {
    if (now <= this.#windowEndsAt) this.#returnCount += commandCount;
  }

  /** The remaining time that the next commit should wait for returning callers. */
  getDelayMs(now: number): number {
    const expectedCount = Math.round(this.#replyCount * this.#returnRatio);
    const shouldWait = this.#returnRatio >= MIN_RETURN_RATIO && this.#returnCount < expectedCount;
    return shouldWait ? Math.max(0, this.#windowEndsAt - now) : 0;
  }
}
