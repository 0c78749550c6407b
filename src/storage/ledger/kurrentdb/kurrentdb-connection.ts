// Maintains a session with the cluster's leader. After a failure it opens a new session and retries the operation.
import { AccessDeniedError, convertToCommandError, NotLeaderError } from "@kurrent/kurrentdb-client";
import type { EndPoint } from "@kurrent/kurrentdb-client";
import { getBackoffMs, sleep, systemClock } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import type { KurrentDbLocation } from "./kurrentdb-location.ts";
import { KurrentDbSession } from "./kurrentdb-session.ts";
import { HistoryTrimmedError, LedgerConflictError, LedgerError } from "../ledger.ts";

/** Longer than the server's own write timeout of 2 s. */
const CALL_TIMEOUT_MS = 5_000;
/** Long enough for a cluster to detect the loss of its leader and elect another. */
const RETRY_TIMEOUT_MS = 20_000;
/** Applies until the first response: a failure before that is more likely a wrong URL than an election. */
const INITIAL_RETRY_TIMEOUT_MS = 3_000;
const FIRST_BACKOFF_MS = 10;
const MAX_BACKOFF_MS = 250;

export interface KurrentDbTiming {
  readonly clock?: Clock | undefined;
  readonly callTimeoutMs?: number | undefined;
  readonly retryTimeoutMs?: number | undefined;
}

/** Removes gRPC's empty "Resolution note", and explains OpenSSL's "wrong version number" for a server without TLS. */
function summarizeError({ message }: Error): string {
  if (message.includes("wrong version number")) return "it does not use TLS; for an insecure server, add ?tls=false";
  return message.replace(/\s*Resolution note:\s*$/, "");
}

export class KurrentDbConnection {
  readonly clock: Clock;
  readonly #location: KurrentDbLocation;
  readonly #callTimeoutMs: number;
  readonly #retryTimeoutMs: number;
  #session: KurrentDbSession | undefined;
  #opening: Promise<KurrentDbSession> | undefined;
  #leaderHint: EndPoint | undefined;
  #hasResponded = false;
  #isClosed = false;

  constructor(location: KurrentDbLocation, timing: KurrentDbTiming) {
    this.#location = location;
    this.clock = timing.clock ?? systemClock;
    this.#callTimeoutMs = timing.callTimeoutMs ?? CALL_TIMEOUT_MS;
    this.#retryTimeoutMs = timing.retryTimeoutMs ?? RETRY_TIMEOUT_MS;
  }

  /** `work` must be safe to retry from any point. `signal` rejects the call immediately, and stops further attempts. */
  run<Result>(work: (session: KurrentDbSession) => Promise<Result>, signal?: AbortSignal): Promise<Result> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const onAbort = (): void => reject(signal!.reason);
      signal?.addEventListener("abort", onAbort);
      void this.#runWithRetries(work, signal)
        .then(resolve, reject)
        .finally(() => signal?.removeEventListener("abort", onAbort));
    });
  }

  async #runWithRetries<Result>(
    work: (session: KurrentDbSession) => Promise<Result>,
    signal?: AbortSignal,
  ): Promise<Result> {
    let failingSinceMs: number | undefined;
    for (let attempt = 1; ; attempt += 1) {
      let session: KurrentDbSession | undefined;
      try {
        session = await this.getSession();
        const result = await work(session);
        this.#hasResponded = true;
        return result;
      } catch (cause) {
        if ([LedgerError, LedgerConflictError, HistoryTrimmedError].some((type) => cause instanceof type)) throw cause;
        const error = convertToCommandError(cause as Error);
        if (error instanceof AccessDeniedError) {
          throw this.#createUnavailableError(
            "it denied access; check the user and password in the URL, and the streams' ACLs",
          );
        }
        if (error instanceof NotLeaderError && session === this.#session) this.#leaderHint = error.leader;
        session?.end(cause as Error);
        // Measured from the first failure, so that a process that was suspended still retries at least once.
        failingSinceMs ??= this.clock.monotonicMs();
        const timeoutMs = Math.min(this.#retryTimeoutMs, this.#hasResponded ? Infinity : INITIAL_RETRY_TIMEOUT_MS);
        const isTimedOut = this.clock.monotonicMs() - failingSinceMs >= timeoutMs;
        if (isTimedOut || signal?.aborted) throw this.#createUnavailableError(summarizeError(error), cause);
        await sleep(this.clock, getBackoffMs(attempt, FIRST_BACKOFF_MS, MAX_BACKOFF_MS), signal);
      }
    }
  }

  async getSession(): Promise<KurrentDbSession> {
    this.#checkOpen();
    if (this.#session && !this.#session.hasEnded) return this.#session;
    return (this.#opening ??= this.#open().finally(() => (this.#opening = undefined)));
  }

  close(): void {
    this.#isClosed = true;
    this.#session?.end(this.#createUnavailableError("the ledger was closed"));
  }

  async #open(): Promise<KurrentDbSession> {
    const leaderHint = this.#leaderHint;
    // Used once: the leader that a follower reports may be the node that has just failed.
    this.#leaderHint = undefined;
    const node = leaderHint ?? (await this.#location.findNode());
    this.#checkOpen();
    return (this.#session = new KurrentDbSession(this.#location, node, this.clock, this.#callTimeoutMs));
  }

  #checkOpen(): void {
    if (this.#isClosed) throw this.#createUnavailableError("the ledger was closed");
  }

  #createUnavailableError(problem: string, cause?: unknown): LedgerError {
    const message = `EventStoreDB at ${this.#location.name} cannot be used: ${problem}`;
    return new LedgerError("ledger_unavailable", message, { cause });
  }
}
