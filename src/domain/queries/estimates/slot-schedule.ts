// When a group of slots can start an execution, given the work that is granted to them before it.
import { findFirstIndex } from "../../../platform/collections/ranked-list.ts";

export class SlotSchedule {
  readonly #freeInMs: readonly number[];
  /** `#prefixSums[k]` is the sum of the first `k` of `#freeInMs`. */
  readonly #prefixSums = [0];
  readonly #durationMs: number;
  readonly #residualMs: number;

  /**
   * `freeInMs` is sorted and not empty. `durationMs` is the mean duration of the execution that a slot runs at a random
   * time, and `residualMs` the mean of what then remains of it.
   */
  constructor(freeInMs: readonly number[], durationMs: number, residualMs: number) {
    this.#freeInMs = freeInMs;
    this.#durationMs = durationMs;
    this.#residualMs = residualMs;
    for (const each of freeInMs) this.#prefixSums.push(this.#prefixSums.at(-1)! + each);
  }

  get slotCount(): number {
    return this.#freeInMs.length;
  }

  getWaitMs(workAheadMs: number): number {
    const freeInMs = this.#freeInMs;
    // The other slots are still running part of `workAheadMs` when the execution starts.
    const getWaitOnSlotsMs = (slotCount: number): number =>
      (this.#prefixSums[slotCount]! + workAheadMs - (slotCount - 1) * this.#residualMs) / slotCount;
    const lastIndex = findFirstIndex(
      freeInMs.length - 1,
      (index) => workAheadMs < (index + 0.5) * this.#durationMs || getWaitOnSlotsMs(index + 1) <= freeInMs[index + 1]!,
    );
    const waitMs = Math.max(freeInMs[lastIndex]!, getWaitOnSlotsMs(lastIndex + 1));
    return Math.min(waitMs, freeInMs[lastIndex + 1] ?? Infinity);
  }
}
