// Serves the followers of a busy pool in rounds. A page has a fixed cost in the controller, the broker and the
// subscriber, so one page for each follower and each commit would take most of the time that the pool needs.
import type { Clock } from "../../../platform/clock.ts";

/** A pool that appends fewer events per second delays none. */
const BUSY_EVENTS_PER_SECOND = 500;
/** The shortest period over which that rate is measured. */
const RATE_PERIOD_MS = 100;
/** A round lasts this long for each request of the previous one, so few followers have little delay. */
const ROUND_MS_PER_REQUEST = 5;
export const MAX_ROUND_MS = 100;

export interface CommitSource {
  getHead(): { readonly position: number };
  /** Also resolves after `waitMs`, and when the leader stops. */
  waitForCommit(waitMs: number): Promise<void>;
}

/** Times are monotonic. */
export class FollowerPacer {
  readonly #clock: Clock;
  readonly #source: CommitSource;
  #isBusy = false;
  #rateSample: { readonly at: number; readonly position: number };
  /** The head at the start of the round. */
  #roundPosition = 0;
  #roundEndsAt = -Infinity;
  #requestCount = 0;
  /** Set while followers wait. */
  #roundEnd: Promise<void> | undefined;

  constructor(clock: Clock, source: CommitSource) {
    this.#clock = clock;
    this.#source = source;
    this.#rateSample = { at: clock.monotonicMs(), position: source.getHead().position };
  }

  /** Counts a request for the events after `position`. Returns whether it has to wait for the next round. */
  recordRequest(position: number): boolean {
    if (this.#roundEnd === undefined && this.#clock.monotonicMs() >= this.#roundEndsAt) this.#startRound();
    this.#requestCount += 1;
    // A follower that lacks events of an earlier round never waits, so that it can catch up.
    return this.#isBusy && position >= this.#roundPosition;
  }

  /** Where a follower's page after `position` ends. A round's pages end together, so that later ones can be shared. */
  getPageEnd(position: number): number {
    return this.#isBusy && position < this.#roundPosition ? this.#roundPosition : this.#source.getHead().position;
  }

  waitForNextRound(): Promise<void> {
    return (this.#roundEnd ??= this.#finishRound());
  }

  /** Waits for commits and not for a timer, so that no follower is left waiting when the leader stops. */
  async #finishRound(): Promise<void> {
    let position: number;
    do {
      position = this.#source.getHead().position;
      await this.#source.waitForCommit(this.#roundEndsAt - this.#clock.monotonicMs());
    } while (this.#source.getHead().position > position && this.#clock.monotonicMs() < this.#roundEndsAt);
    this.#roundEnd = undefined;
    this.#startRound();
  }

  #startRound(): void {
    const [now, { position }] = [this.#clock.monotonicMs(), this.#source.getHead()];
    const elapsedMs = now - this.#rateSample.at;
    if (elapsedMs >= RATE_PERIOD_MS) {
      this.#isBusy = (1_000 * (position - this.#rateSample.position)) / elapsedMs >= BUSY_EVENTS_PER_SECOND;
      this.#rateSample = { at: now, position };
    }
    this.#roundPosition = position;
    this.#roundEndsAt = now + Math.min(MAX_ROUND_MS, ROUND_MS_PER_REQUEST * this.#requestCount);
    this.#requestCount = 0;
  }
}
