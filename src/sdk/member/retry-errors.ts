// Errors that work throws to control how its execution is retried.
import { MAX_DURATION_MS } from "../../protocol/limits.ts";
import { shareClassIdentity } from "../../protocol/package-copies.ts";

/** Throw it to requeue the execution after `delayMs`. It uses no retry, and frees the member meanwhile. */
export class RetryAfter extends Error {
  override readonly name = "RetryAfter";
  readonly code = "retry_after";
  readonly delayMs: number;

  constructor(delayMs: number, message = `the work requested a retry after ${delayMs} ms`, options?: ErrorOptions) {
    super(message, options);
    if (typeof delayMs !== "number" || !(delayMs <= MAX_DURATION_MS)) {
      throw new RangeError(`RetryAfter takes a number of milliseconds, not ${String(delayMs)}`);
    }
    // A delay that was computed from a past time is negative.
    this.delayMs = Math.max(0, Math.ceil(delayMs));
  }
}

/** Throw it to fail the execution immediately, regardless of its remaining retries. */
export class NonRetryable extends Error {
  override readonly name = "NonRetryable";
  readonly code: string = "non_retryable";
}

shareClassIdentity(RetryAfter, "RetryAfter");
shareClassIdentity(NonRetryable, "NonRetryable");
