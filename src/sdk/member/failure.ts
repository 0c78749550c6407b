// From a thrown value to the `Failure` that the ledger records.
import { inspect } from "node:util";
import type { Failure } from "../../events/catalog.ts";
import { isId } from "../../protocol/ids.ts";
import { MAX_ERROR_CHARS } from "../../protocol/limits.ts";
import { processState } from "./scope.ts";

const MAX_CAUSES = 8;

function isError(value: unknown): value is NodeJS.ErrnoException {
  // An error from a `vm` context fails the first test, and an object that only inherits from `Error` fails the second.
  return value instanceof Error || Error.isError(value);
}

function getDirectCauses(error: unknown): unknown[] {
  try {
    if (!isError(error)) return [];
    if (error instanceof SuppressedError) return [error.error, error.suppressed];
    const { cause, errors } = error as Partial<AggregateError>;
    return [cause, ...(error.name === "AggregateError" && Array.isArray(errors) ? errors.slice(0, MAX_CAUSES) : [])];
  } catch {
    // A getter that throws must not hide the error's own message.
    return [];
  }
}

/** Breadth first, without duplicates, and at most `MAX_CAUSES`. */
function listCauses(error: Error): unknown[] {
  const visited = new Set<unknown>([error]);
  for (const each of visited) {
    for (const cause of getDirectCauses(each)) {
      if (cause !== undefined && cause !== null && visited.size <= MAX_CAUSES) visited.add(cause);
    }
  }
  return [...visited].slice(1);
}

/** Of an object, only `code` and `message` are read where it has them: its other properties may hold credentials. */
function formatCause(cause: unknown): string {
  try {
    if (typeof cause !== "object") return String(cause as string);
    const { code, message } = cause as Partial<NodeJS.ErrnoException>;
    const text = isError(cause) ? message || cause.name : message;
    if (typeof text !== "string") return inspect(cause, { depth: 0, breakLength: Infinity });
    return isId(code) && !text.includes(code) ? `${code}: ${text}` : text;
  } catch {
    return "a value that throws when it is read";
  }
}

function truncate(text: string, maxChars: number): string {
  return text.length > maxChars ? `${text.slice(0, maxChars - 1)}…` : text;
}

/** Joins `parts` within `MAX_ERROR_CHARS`. The longest are truncated, so that a long message cannot displace a cause. */
function joinWithinLimit(parts: readonly string[]): string {
  let remainingChars = MAX_ERROR_CHARS;
  let maxChars = Infinity;
  const lengths = parts.map((part) => part.length).sort((a, b) => a - b);
  for (const [index, length] of lengths.entries()) {
    maxChars = Math.floor(remainingChars / (parts.length - index));
    if (length > maxChars) break;
    remainingChars -= length;
  }
  return parts.map((part) => truncate(part, maxChars)).join("");
}

/**
 * Whatever was thrown, as the ledger records it. An error's own `code` and its causes are kept; its other fields may hold
 * secrets. `redact` runs before truncation, which could otherwise leave the first part of a secret.
 */
export function toFailure(
  thrown: unknown,
  fallbackCode = "work_failed",
  redact: (text: string) => string = processState.guard?.redact ?? String,
): Failure {
  try {
    if (!isError(thrown)) {
      const text = typeof thrown === "string" ? thrown : inspect(thrown, { depth: 1, breakLength: Infinity });
      return {
        code: fallbackCode,
        message: joinWithinLimit(["a non-Error value was thrown: ", redact(text)]),
      };
    }
    const { code, message, name, stack } = thrown;
    const causes = listCauses(thrown);
    const causeMessages = causes.map((cause) => ` (caused by ${redact(formatCause(cause))})`);
    const causeStacks = causes.flatMap((cause) =>
      isInstance(cause, Error) && typeof cause.stack === "string" ? `\nCaused by: ${redact(cause.stack)}` : [],
    );
    return {
      code: isId(code) ? code : fallbackCode,
      message: joinWithinLimit([redact(String(message || name)), ...causeMessages]),
      stack: typeof stack === "string" ? joinWithinLimit([redact(stack), ...causeStacks]) : undefined,
    };
  } catch {
    return { code: fallbackCode, message: "the thrown value cannot be read" };
  }
}

/** Even `instanceof` can throw, as it does for a revoked proxy. */
export function isInstance<Kind>(thrown: unknown, kind: new (...args: never[]) => Kind): thrown is Kind {
  try {
    return thrown instanceof kind;
  } catch {
    return false;
  }
}
