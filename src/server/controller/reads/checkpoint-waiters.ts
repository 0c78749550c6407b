// Reads that wait for a newer checkpoint than the store has. They share one regular checkpoint, and the checkpoints
// that they trigger take a bounded share of the loop's time at any request rate.
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { Rejection } from "../../../protocol/errors.ts";
import type { Clock } from "../../../platform/clock.ts";
import { Fifo } from "../../../platform/collections/fifo.ts";
import { PendingResult } from "./query.ts";
import type { Resume } from "./query.ts";

const CHECKPOINT_FAILED = new Rejection(
  "unavailable",
  "the controller cannot write its projections; check its disk and its log",
);

const WAITER_BYTES = 1_024;
/** The delay after such a checkpoint, as a multiple of the time for which it blocked the loop. */
const COOLDOWN_RATIO = 8;
const MAX_COOLDOWN_MS = 1_000;
/** The thread that writes a large checkpoint sends no message when it is done. */
const POLL_MS = 2;

export class CheckpointWaiters {
  readonly #replica: Replica;
  readonly #clock: Clock;
  readonly #waiters = new Fifo<{ readonly position: number; readonly resume: Resume }>();
  #nextCheckpointAt = 0;

  constructor(replica: Replica, clock: Clock) {
    this.#replica = replica;
    this.#clock = clock;
  }

  /** The time until `advance` has work. */
  get delayMs(): number {
    const first = this.#waiters.peek();
    if (first === undefined) return Infinity;
    const { store } = this.#replica;
    if (store.isWriting) return POLL_MS;
    return store.savedPosition >= first.position ? 0 : Math.max(0, this.#nextCheckpointAt - this.#clock.monotonicMs());
  }

  waitFor(position: number): PendingResult {
    return new PendingResult(WAITER_BYTES, (resume) => this.#waiters.push({ position, resume }));
  }

  /** Call it only while every event in the state is durable. */
  advance(): void {
    this.#resumeSatisfied();
    if (this.delayMs > 0) return;
    const startedAt = this.#clock.monotonicMs();
    if (!this.#replica.beginSave()) this.rejectAll(CHECKPOINT_FAILED);
    const endedAt = this.#clock.monotonicMs();
    this.#nextCheckpointAt = endedAt + Math.min(MAX_COOLDOWN_MS, COOLDOWN_RATIO * (endedAt - startedAt));
    this.#resumeSatisfied();
  }

  rejectAll(rejection: Rejection): void {
    for (const { resume } of this.#waiters.drain()) resume(rejection);
  }

  #resumeSatisfied(): void {
    while (this.#waiters.size > 0 && this.#waiters.peek()!.position <= this.#replica.store.head.position) {
      this.#waiters.shift()!.resume();
    }
  }
}
