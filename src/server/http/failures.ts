// Maps errors to HTTP statuses. Every error body is `{"error":{"code","message"}}`, with the protocol's codes.
import type { FastifyError, FastifyReply } from "fastify";
import type { Logger } from "pino";
import { LedgerError } from "../../storage/ledger/ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { ErrorCode } from "../../protocol/errors.ts";

export class UnauthorizedError extends Error {}

/** The status of any rejection that is not in `STATUSES`: a conflict with the pool's state. */
const CONFLICT = 409;
const STATUSES: Partial<Record<ErrorCode, number>> = {
  invalid_request: 400,
  forbidden: 403,
  unknown_operation: 404,
  pool_not_found: 404,
  not_found: 404,
  cursor_expired: 410,
  ledger_replaced: 410,
  too_large: 413,
  queue_full: 429,
  ledger_damaged: 500,
  overloaded: 503,
  unavailable: 503,
};

export interface HttpFailure {
  readonly status: number;
  readonly error: {
    readonly code: ErrorCode | "unauthorized" | "internal";
    readonly message: string;
    readonly resumeCursor?: string | undefined;
  };
}

export function toHttpFailure(thrown: unknown, log: Logger): HttpFailure {
  const { message, statusCode = 500 } = thrown as FastifyError;
  const createFailure = (code: ErrorCode, resumeCursor?: string): HttpFailure => ({
    status: STATUSES[code] ?? CONFLICT,
    error: { code, message, resumeCursor },
  });
  if (thrown instanceof UnauthorizedError) return { status: 401, error: { code: "unauthorized", message } };
  if (thrown instanceof LeaseholdError) return createFailure(thrown.code, thrown.resumeCursor);
  if (thrown instanceof LedgerError)
    return createFailure(thrown.code === "ledger_damaged" ? thrown.code : "unavailable");
  if (statusCode < 500) return createFailure(statusCode === STATUSES.too_large ? "too_large" : "invalid_request");
  log.error({ err: thrown }, "an HTTP request failed");
  return { status: 500, error: { code: "internal", message: "internal error; see the controller's log" } };
}

export function sendFailure(reply: FastifyReply, { status, error }: HttpFailure): FastifyReply {
  if (status === 401) void reply.header("www-authenticate", "Bearer");
  if (status === 429 || status === 503) void reply.header("retry-after", "1");
  return reply.code(status).type("application/json").send({ error });
}
