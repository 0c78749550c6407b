// Decodes and validates requests. Invalid input becomes a rejection that names the field.
import type { z } from "zod";
import { compileSchema } from "./compiled.ts";
import { LeaseholdError, quoteValue, Rejection } from "./errors.ts";
import { isId } from "./ids.ts";
import { formatFieldPath, isJsonObject, parseExactly } from "./json.ts";
import { MAX_REQUESTS_PER_MESSAGE } from "./limits.ts";
import { operations } from "./operations.ts";
import type { OperationName, Request } from "./operations.ts";
import { parseWithoutContent } from "./serialized-requests.ts";
import type { Caller } from "./subjects.ts";

export type CheckedRequest = { [Name in OperationName]: Request<Name> & { op: Name } }[OperationName];

const utf8 = new TextDecoder("utf-8", { fatal: true });

/** One request, or an array of them. If `keepsContentSerialized`, an input or output may be a `SerializedContent`. */
export function decodeMessage(
  bytes: Uint8Array,
  keepsContentSerialized = false,
): { readonly body: unknown } | Rejection {
  let body = keepsContentSerialized ? parseWithoutContent(bytes) : undefined;
  try {
    body ??= parseExactly(utf8.decode(bytes));
  } catch (error) {
    return new Rejection(
      "invalid_request",
      `the message is not JSON in UTF-8: ${quoteValue((error as Error).message)}`,
    );
  }
  if (!Array.isArray(body) || body.length <= MAX_REQUESTS_PER_MESSAGE) return { body };
  return new Rejection("too_large", `a message may contain at most ${MAX_REQUESTS_PER_MESSAGE} requests; split it`);
}

/** The correlation id for the reply, even if the rest of the request is invalid. */
export function getCorrelationId(input: unknown): string | null {
  return isJsonObject(input) && isId(input.correlationId) ? input.correlationId : null;
}

export function checkRequest(input: unknown, caller: Caller): CheckedRequest | Rejection {
  if (!isJsonObject(input)) return new Rejection("invalid_request", "a request must be a JSON object");
  const { op } = input;
  if (typeof op !== "string") return new Rejection("invalid_request", "op: must be the name of an operation");
  if (!Object.hasOwn(operations, op))
    return new Rejection("unknown_operation", `op: there is no operation ${quoteValue(op)}`);

  const { callers, request } = operations[op as OperationName];
  if (!callers.includes(caller.kind)) {
    return new Rejection("forbidden", `op: ${op} is served on the ${callers.join(" and ")} subject, not on this one`);
  }
  if (caller.kind === "tenant" && (input.tenantId ??= caller.id) !== caller.id) return rejectOtherTenant(caller.id);

  const parsed = compileSchema(request).safeParse(input);
  if (parsed.success) return parsed.data as CheckedRequest;
  return new Rejection("invalid_request", describeIssues(parsed.error.issues, input));
}

export function rejectOtherTenant(tenantId: string): Rejection {
  return new Rejection("forbidden", `tenantId: this subject can access only tenant ${quoteValue(tenantId)}`);
}

function describeIssues(issues: z.core.$ZodIssue[], input: Record<string, unknown>): string {
  // A misspelled field also causes a missing one, and the misspelling is the more useful error.
  const issue = issues.find(({ code }) => code === "unrecognized_keys") ?? issues[0]!;
  const { path, message } = issue;
  if (issue.code === "unrecognized_keys") return `${formatFieldPath([...path, issue.keys[0]!])}: is not a known field`;
  const isMissing = path.length === 1 && input[path[0] as string] === undefined;
  return `${formatFieldPath(path)}: ${isMissing ? "is required" : message}`;
}

/** For the few requests that no pool's controller checks. */
export function parseWithSchema<Schema extends z.ZodType>(schema: Schema, input: unknown): z.output<Schema> {
  const parsed = schema.safeParse(input);
  if (parsed.success) return parsed.data;
  const { path, message } = parsed.error.issues[0]!;
  throw new LeaseholdError("invalid_request", path.length > 0 ? `${formatFieldPath(path)}: ${message}` : message);
}
