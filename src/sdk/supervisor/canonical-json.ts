// Canonical JSON of startup values: two values have the same string exactly if they are equal. It is stricter than the
// serialization of inputs, because a dropped value would let two configurations share a process.
import { LeaseholdError } from "../../protocol/errors.ts";
import { formatFieldPath } from "../../protocol/json.ts";
import { MAX_CONTENT_BYTES, MAX_CONTENT_DEPTH } from "../../protocol/limits.ts";

const FIELD = "startupValues";

/** The message has the path but never the value, which may be a password. */
function rejectValue(path: readonly PropertyKey[], problem: string): never {
  throw new LeaseholdError("invalid_request", `${formatFieldPath([FIELD, ...path])}: ${problem}`);
}

function serializeScalar(value: unknown, path: readonly PropertyKey[]): string {
  if (value === null || typeof value === "string" || typeof value === "boolean") return JSON.stringify(value);
  if (value === undefined) rejectValue(path, "is undefined, which JSON would drop; leave it out, or use null");
  if (typeof value !== "number") rejectValue(path, `is a ${typeof value}, which JSON cannot hold; use a string`);
  if (!Number.isFinite(value))
    rejectValue(path, "is NaN, infinite, or an integer too large to keep exactly; use a string");
  return Object.is(value, -0) ? "-0" : JSON.stringify(value);
}

function listKeys(value: object, path: readonly PropertyKey[]): (string | number)[] {
  const isArray = Array.isArray(value);
  const prototype: unknown = Object.getPrototypeOf(value);
  if (prototype !== null && prototype !== (isArray ? Array : Object).prototype) {
    rejectValue(path, "is an instance of a class, such as a Date, a Map or a Buffer; use a string or a plain object");
  }
  const size = isArray ? value.length + ["length"].length : Object.keys(value).length;
  if (Reflect.ownKeys(value).length !== size) {
    rejectValue(path, `has ${isArray ? "holes or named" : "symbol or hidden"} properties, which JSON would drop`);
  }
  return isArray ? [...value.keys()] : Object.keys(value).sort();
}

/** JSON with sorted keys, which round-trips through `JSON.parse`. */
export function serializeCanonical(values: unknown): string {
  let json = "";
  let bytes = 0;
  const write = (part: string): void => {
    json += part;
    bytes += Buffer.byteLength(part);
    if (bytes <= MAX_CONTENT_BYTES) return;
    throw new LeaseholdError("too_large", `${FIELD}: must be at most ${MAX_CONTENT_BYTES} bytes as JSON`);
  };
  const visit = (value: unknown, path: readonly PropertyKey[]): void => {
    if (typeof value !== "object" || value === null) return write(serializeScalar(value, path));
    if (path.length === MAX_CONTENT_DEPTH)
      rejectValue(path, `is more than ${MAX_CONTENT_DEPTH} levels deep, or circular`);
    const [open, close] = Array.isArray(value) ? "[]" : "{}";
    write(open!);
    for (const [index, key] of listKeys(value, path).entries()) {
      write((index === 0 ? "" : ",") + (typeof key === "string" ? `${JSON.stringify(key)}:` : ""));
      visit((value as Record<string, unknown>)[key], [...path, key]);
    }
    write(close!);
  };
  visit(values, []);
  return json;
}
