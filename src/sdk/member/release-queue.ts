// Pending releases. They are mutually exclusive with a registration: a resume that overtook a release would list an
// ended lease, and a release that overtook a reclaim would carry a token that is about to change.
import { reallocateCollection } from "../../platform/collections/reallocate.ts";
import { hasCode } from "../../protocol/errors.ts";
import type { LeaseholdError } from "../../protocol/errors.ts";
import type { Fields, Result } from "../../protocol/operations.ts";
import type { LogWriter } from "./log-writer.ts";
import type { Session } from "./session.ts";

const REPLIES_PER_REALLOCATION = 4_096;
const SHORT_MESSAGE_CHARS = 256;

export interface Release extends Pick<
  Fields<"release">,
  "outcome" | "error" | "isFinal" | "isCrash" | "isPartial" | "reason" | "workMs" | "delayMs" | "childCount"
> {
  /** Read when the release is sent. */
  readonly lease: { readonly token: number };
  /** `{"output":…}`, serialized as soon as the work returned. */
  readonly payload?: string | undefined;
  /** Its lines are sent first, because the controller accepts none after the release. */
  readonly log?: LogWriter | undefined;
}

/**
 * What to send instead of a release that was rejected as `too_large`. Without a release the controller would offer the
 * lease again, and the work would run without end. Undefined where nothing is left to remove.
 */
function shrinkRelease(release: Release, rejection: LeaseholdError): Release | undefined {
  const { lease, workMs, payload, error } = release;
  if (payload !== undefined) {
    const message = `output: ${rejection.message}; store it elsewhere and pass a reference`;
    return { lease, workMs, outcome: "failed", isFinal: true, error: { code: "too_large", message } };
  }
  if (error === undefined) return undefined;
  const shortError = { code: error.code, message: error.message.slice(0, SHORT_MESSAGE_CHARS).toWellFormed() };
  return JSON.stringify(shortError).length < JSON.stringify(error).length
    ? { ...release, error: shortError }
    : undefined;
}

export class ReleaseQueue {
  readonly #session: Session;
  /** Each value is the call in flight, if any. */
  #pending = new Map<Release, Promise<void> | undefined>();
  #isPaused = false;
  #replyCount = 0;

  constructor(session: Session) {
    this.#session = session;
  }

  get size(): number {
    return this.#pending.size;
  }

  listTokens(): number[] {
    return [...this.#pending.keys()].map(({ lease }) => lease.token);
  }

  add(release: Release): void {
    this.#pending.set(release, this.#isPaused ? undefined : this.#sendRelease(release));
  }

  /** Sends the releases that have no call in flight. */
  resend(): void {
    for (const [release, attempt] of this.#pending) if (attempt === undefined) this.add(release);
  }

  /** Waits for the pending releases, and delays new ones while `action` runs. */
  async withReleasesPaused<Result>(action: () => Promise<Result>): Promise<Result> {
    this.resend();
    this.#isPaused = true;
    try {
      await Promise.all([...this.#pending.values()].filter((attempt) => attempt !== undefined));
      return await action();
    } finally {
      this.#isPaused = false;
      this.resend();
    }
  }

  #sendRelease(release: Release): Promise<void> {
    const { lease, outcome, error, isFinal, isCrash, isPartial, reason, workMs, delayMs, childCount, payload } =
      release;
    const { token } = lease;
    const session = this.#session;
    const { incarnation } = session;
    const drainReason = session.drain.reportedReason ?? undefined;
    const fields = {
      incarnation,
      token,
      outcome,
      error,
      isFinal,
      isCrash,
      isPartial,
      childCount,
      reason,
      workMs,
      delayMs,
      drainReason,
    };
    const send = (): Promise<Result<"release">> => session.rpcClient.call("release", fields, { payload });
    return (release.log?.hasUnsentLines ? release.log.flush().then(send) : send()).then(
      ({ next }) => {
        this.#pending.delete(release);
        if (++this.#replyCount % REPLIES_PER_REALLOCATION === 0) this.#pending = reallocateCollection(this.#pending);
        if (next !== null) session.tryStartLease(next);
        session.role.onChange();
      },
      (rejection: unknown) => {
        if (hasCode(rejection, "unavailable", "closed", "ledger_damaged"))
          return void this.#pending.set(release, undefined);
        this.#pending.delete(release);
        const smaller = hasCode(rejection, "too_large") ? shrinkRelease(release, rejection) : undefined;
        if (smaller === undefined) {
          // The controller may still count the member as busy, or may not list it at all.
          session.scheduleHeartbeat();
          return session.role.onChange();
        }
        // Bypasses `add` and the pause: `withReleasesPaused` may be waiting for the release that this one replaces.
        this.#pending.set(smaller, this.#sendRelease(smaller));
        return this.#pending.get(smaller);
      },
    );
  }
}
