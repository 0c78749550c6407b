import { LeaseholdError, quoteValue } from "./errors.ts";
import { MAX_ID_BYTES, POOL_NAME } from "./limits.ts";

export const ID_RULE = `must be 1 to ${MAX_ID_BYTES} bytes of well-formed Unicode without control characters`;
export const POOL_NAME_RULE = "must be 1 to 128 of A-Z a-z 0-9 _ -";

const PRINTABLE_ASCII = /^[ -~]+$/;
const CONTROL_OR_LONE_SURROGATE = /[\p{Cc}\p{Cs}]/u;

export function isId(value: unknown): value is string {
  if (typeof value !== "string" || value.length > MAX_ID_BYTES) return false;
  if (PRINTABLE_ASCII.test(value)) return true;
  return value !== "" && !CONTROL_OR_LONE_SURROGATE.test(value) && Buffer.byteLength(value) <= MAX_ID_BYTES;
}

/** For ids that are part of a subject: with an invalid one, the request would never reach the controller. */
export function validateId(field: string, value: unknown): string {
  if (isId(value)) return value;
  throw new LeaseholdError("invalid_request", `${field}: ${ID_RULE}`);
}

export function validatePoolName(name: unknown): string {
  if (typeof name === "string" && POOL_NAME.test(name)) return name;
  throw new LeaseholdError("invalid_request", `pool: ${POOL_NAME_RULE}; got ${quoteValue(String(name))}`);
}
