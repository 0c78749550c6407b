import { toError, Rejection } from "../../protocol/errors.ts";
import { serializeProgress } from "../../protocol/json.ts";
import type { Cancel } from "../../platform/clock.ts";
import type { Session } from "./session.ts";

/** Each report is a ledger event, so reports are throttled to one per interval. */
const PROGRESS_INTERVAL_MS = 1_000;

/** Sends one lease's progress: the first value immediately, the latest in each interval, and the last at the end. */
export class ProgressReporter {
  readonly #session: Session;
  readonly #token: number;
  #sequence = 0;
  #unsent: string | undefined;
  #cancelTimer: Cancel | undefined;
  #isEnded = false;

  constructor(session: Session, token: number) {
    this.#session = session;
    this.#token = token;
  }

  report(value: unknown): void {
    const payload = serializeProgress(value);
    if (payload instanceof Rejection) throw toError(payload);
    if (this.#isEnded) return;
    this.#unsent = payload;
    if (this.#cancelTimer === undefined) this.#sendAndSchedule();
  }

  /** Call it just before the release, so that the last report is batched with it. */
  end(): void {
    this.#isEnded = true;
    this.#cancelTimer?.();
    this.#sendLatest();
  }

  #sendAndSchedule(): void {
    this.#cancelTimer = this.#sendLatest()
      ? this.#session.runtime.clock.setTimer(PROGRESS_INTERVAL_MS, () => this.#sendAndSchedule())
      : undefined;
  }

  #sendLatest(): boolean {
    const payload = this.#unsent;
    if (payload === undefined) return false;
    this.#unsent = undefined;
    const { rpcClient, incarnation } = this.#session;
    // A lost report must not fail the work.
    rpcClient
      .call("progress", { incarnation, token: this.#token, sequence: ++this.#sequence }, { payload })
      .catch(() => {});
    return true;
  }
}
