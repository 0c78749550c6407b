import type { Clock } from "../../../platform/clock.ts";
import type { PendingCommit } from "../commit/pending-commit.ts";

/** Costs that follow the decision: hashing, writing and syncing a commit, and encoding and sending a reply. */
const COMMIT_MS_PER_BYTE = 6e-6;
const REPLY_MS_PER_CHAR = 2e-6;
/** A simulated clock does not advance during a decision. */
const MIN_COST_MS = 0.005;

/** Measures consecutive steps of building one commit, in milliseconds of the controller's thread. */
export class CostMeter {
  /** The monotonic time of the last measurement. */
  now: number;
  totalMs = 0;
  readonly #clock: Clock;
  readonly #pendingCommit: PendingCommit;
  #commitBytes: number;

  constructor(clock: Clock, pendingCommit: PendingCommit) {
    this.#clock = clock;
    this.#pendingCommit = pendingCommit;
    this.now = clock.monotonicMs();
    this.#commitBytes = pendingCommit.builder.bytes;
  }

  /** Returns the cost since the last measurement. */
  measureCost(replyChars = 0): number {
    const [now, commitBytes] = [this.#clock.monotonicMs(), this.#pendingCommit.builder.bytes];
    const deferredMs = (commitBytes - this.#commitBytes) * COMMIT_MS_PER_BYTE + replyChars * REPLY_MS_PER_CHAR;
    const costMs = Math.max(MIN_COST_MS, now - this.now) + deferredMs;
    [this.now, this.#commitBytes] = [now, commitBytes];
    this.totalMs += costMs;
    return costMs;
  }
}
