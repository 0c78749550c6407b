import { shareClassIdentity } from "./package-copies.ts";

/** Stable codes. `docs/reference/protocol.md` says what each one means and what to do about it. */
export const errorCodes = [
  "invalid_request",
  "unknown_operation",
  "too_large",
  "invalid_output",
  "forbidden",
  "pool_not_found",
  "pool_deleted",
  "not_found",
  "queue_full",
  "tenant_erasing",
  "execution_conflict",
  "instance_conflict",
  "instance_leased",
  "container_conflict",
  "member_conflict",
  "pool_key_conflict",
  "no_instance",
  "no_lease",
  "lease_lost",
  "lease_expired",
  "interrupted",
  "yielded",
  "fenced",
  "not_registered",
  "declared_dead",
  "superseded",
  "controller_changed",
  "cursor_expired",
  "ledger_replaced",
  "ledger_damaged",
  "overloaded",
  "reply_too_large",
  "unavailable",
  "closed",
] as const;

export type ErrorCode = (typeof errorCodes)[number];

/** A rejected request. It is a value and not an exception, because nothing failed and nothing is written. */
export class Rejection {
  readonly code: ErrorCode;
  readonly message: string;
  declare readonly resumeCursor?: string;

  constructor(code: ErrorCode, message: string, resumeCursor?: string) {
    this.code = code;
    this.message = message;
    if (resumeCursor !== undefined) this.resumeCursor = resumeCursor;
  }
}

/** The error that the SDK throws. Branch on `code`; `message` is for display and may change. */
export class LeaseholdError extends Error {
  override readonly name = "LeaseholdError";
  readonly code: ErrorCode;
  /**
   * Pass it as `after`. On `ledger_replaced` after a recorded restore, it is the last event that both histories share.
   * On `cursor_expired`, the first retained event follows it.
   */
  declare readonly resumeCursor?: string;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions & { resumeCursor?: string | undefined }) {
    super(message, options);
    this.code = code;
    if (options?.resumeCursor !== undefined) this.resumeCursor = options.resumeCursor;
  }
}

shareClassIdentity(LeaseholdError, "LeaseholdError");

export function toError({ code, message, resumeCursor }: Rejection): LeaseholdError {
  return new LeaseholdError(code, message, { resumeCursor });
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is LeaseholdError {
  return error instanceof LeaseholdError && codes.includes(error.code);
}

const MAX_QUOTED_CHARS = 80;

/** Escapes a user's string for an error message, and truncates it so that the message size is bounded. */
export function quoteValue(text: string): string {
  return JSON.stringify(text.length > MAX_QUOTED_CHARS ? `${text.slice(0, MAX_QUOTED_CHARS)}…` : text);
}
