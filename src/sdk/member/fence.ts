import type { Cancel } from "../../platform/clock.ts";
import type { Session } from "./session.ts";

/**
 * Tracks whether the controller may have reassigned this process's leases. The local timeout starts when the last
 * acknowledged heartbeat was sent, and the controller's when a heartbeat arrived, so the local one expires first.
 */
export class Fence {
  isDeclaredDead = false;
  readonly #session: Session;
  #deadline = Infinity;
  #wasFenced = false;
  #cancelTimer: Cancel | undefined;

  constructor(session: Session) {
    this.#session = session;
  }

  get isFenced(): boolean {
    return this.isDeclaredDead || this.#getRemainingMs() <= 0;
  }

  recordAcknowledgement(sentAt: number, timeoutMs: number): void {
    this.#updateStatus();
    this.#deadline = sentAt + timeoutMs;
    this.isDeclaredDead = false;
    this.#updateStatus();
  }

  /** Only shortens the deadline. */
  limitDeadline(time: number): void {
    this.#deadline = Math.min(this.#deadline, time);
    this.#updateStatus();
  }

  markDeclaredDead(): void {
    if (!this.isDeclaredDead) this.#session.status.emit({ type: "declared_dead" });
    this.isDeclaredDead = true;
    this.#updateStatus();
  }

  close(): void {
    this.#cancelTimer?.();
  }

  #getRemainingMs(): number {
    const { heartbeatThread, runtime } = this.#session;
    return Math.max(this.#deadline, heartbeatThread?.fenceDeadline ?? -Infinity) - runtime.clock.monotonicMs();
  }

  /** The timer serves only the status events. `isFenced` reads the clock, so a late timer does not affect it. */
  #updateStatus(): void {
    this.#cancelTimer?.();
    const { isFenced } = this;
    if (isFenced !== this.#wasFenced) this.#session.status.emit({ type: isFenced ? "fenced" : "unfenced" });
    this.#wasFenced = isFenced;
    if (!isFenced && this.#deadline !== Infinity)
      this.#cancelTimer = this.#session.runtime.clock.setTimer(this.#getRemainingMs(), () => this.#updateStatus());
  }
}
