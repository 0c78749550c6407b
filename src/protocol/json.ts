// Lossless JSON: numbers are never rounded, and values that JSON would drop or change are rejected.
import { isAnyArrayBuffer } from "node:util/types";
import { quoteValue, Rejection } from "./errors.ts";
import { MAX_CONTENT_BYTES, MAX_CONTENT_DEPTH, MAX_PROGRESS_BYTES } from "./limits.ts";

/** Serialized JSON. Tenant content is copied from the ledger to a reply without being parsed again. */
export class RawJson {
  readonly text: string;

  constructor(text: string) {
    this.text = text;
  }
}

/** The value of a request's field that is within the limits of `serializePayload`, as the payload that it would return. */
export class SerializedContent {
  readonly payload: string;

  constructor(payload: string) {
    this.payload = payload;
  }

  /** For the rare paths that serialize a whole request, such as the digest of a rejected one. */
  toJSON(): unknown {
    return Object.values(JSON.parse(this.payload) as object)[0];
  }
}

/** Merges `fields` and the serialized object `payload` into one serialized object. Neither may be empty. */
export function serializeWithPayload(fields: object, payload: string | undefined): string {
  const text = JSON.stringify(fields);
  return payload === undefined ? text : `${text.slice(0, -1)},${payload.slice(1)}`;
}

const [QUOTE, BACKSLASH, ZERO, NINE] = [0x22, 0x5c, 0x30, 0x39];
const NUMBER_LITERAL = /^(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?$/;
/** A double keeps 15 significant digits of any number, so a shorter literal is exact or overflows to `Infinity`. */
const MAX_EXACT_LITERAL_CHARS = 15;

function isDigit(code: number): boolean {
  return code >= ZERO && code <= NINE;
}

/** A digit, or one of `.+-eE`. */
function isNumberChar(code: number): boolean {
  return isDigit(code) || code === 0x2e || code === 0x2b || code === 0x2d || code === 0x65 || code === 0x45;
}

function getSignificantDigits(literal: string): string {
  const exponentIndex = Math.max(literal.indexOf("e"), literal.indexOf("E"));
  const digits = (exponentIndex === -1 ? literal : literal.slice(0, exponentIndex)).replace(".", "");
  let [start, end] = [0, digits.length];
  while (digits.charCodeAt(start) === ZERO) start += 1;
  while (digits.charCodeAt(end - 1) === ZERO) end -= 1;
  return digits.slice(start, end);
}

function isRounded(literal: string): boolean {
  const value = Number(literal);
  if (!(value > Number.MAX_SAFE_INTEGER)) return false;
  const serialized = String(value);
  return (
    serialized !== literal &&
    getSignificantDigits(literal) !== getSignificantDigits(serialized) &&
    NUMBER_LITERAL.test(literal)
  );
}

/** The index after the string literal that opens at `start`. */
export function skipString(text: string, start: number): number {
  const quoteIndex = text.indexOf('"', start + 1);
  if (quoteIndex === -1) return text.length;
  if (text.charCodeAt(quoteIndex - 1) !== BACKSLASH) return quoteIndex + 1;
  let index = start + 1;
  for (let code; index < text.length && (code = text.charCodeAt(index)) !== QUOTE;) index += code === BACKSLASH ? 2 : 1;
  return index + 1;
}

/**
 * Like `JSON.parse`, but an integer that would be rounded becomes `Infinity`. Every schema and `validateJson` reject
 * that with the field's name, and the rest of the message is unaffected. It scans the string once and parses once,
 * whatever the shape of the value.
 */
export function parseExactly(text: string): unknown {
  let [marked, copiedLength] = ["", 0];
  for (let index = 0; index < text.length;) {
    const code = text.charCodeAt(index);
    if (code === QUOTE) index = skipString(text, index);
    else if (!isDigit(code)) index += 1;
    else {
      const start = index;
      while (index < text.length && isNumberChar(text.charCodeAt(index))) index += 1;
      if (index - start <= MAX_EXACT_LITERAL_CHARS || !isRounded(text.slice(start, index))) continue;
      // Padded, so that a syntax error reports its position in `text`.
      marked += text.slice(copiedLength, start) + "1e999".padEnd(index - start);
      copiedLength = index;
    }
  }
  return JSON.parse(copiedLength === 0 ? text : marked + text.slice(copiedLength));
}

interface JsonViolation {
  readonly code: "invalid_request" | "too_large";
  readonly message: string;
  readonly path: (string | number)[];
}

/**
 * A value that is referenced many times is small in memory but large as JSON, so the traversal counts what it visits.
 */
interface TraversalState {
  valuesLeft: number;
  charsLeft: number;
  hasNegativeZero: boolean;
}

/** The highest `max_payload` that a NATS server accepts. */
const MAX_MESSAGE_CHARS = 64 * 1024 * 1024;

function createViolation(message: string, code: JsonViolation["code"] = "invalid_request"): JsonViolation {
  return { code, message, path: [] };
}

function inspectValue(value: unknown, depthLeft: number, traversal: TraversalState): JsonViolation | undefined {
  if (typeof value === "string") traversal.charsLeft -= value.length;
  if (--traversal.valuesLeft < 0 || traversal.charsLeft < 0) {
    return createViolation(`is larger than ${MAX_CONTENT_BYTES} bytes as JSON`, "too_large");
  }
  switch (typeof value) {
    case "object":
      return value === null ? undefined : inspectObject(value, depthLeft, traversal);
    case "number":
      if (Object.is(value, -0)) traversal.hasNegativeZero = true;
      if (Number.isFinite(value)) return undefined;
      return createViolation("is NaN, infinite, or an integer too large to keep exactly; send it as a string");
    case "bigint":
      return createViolation("is a BigInt, which JSON cannot hold; send it as a string");
    case "function":
    case "symbol":
      return createViolation(`is a ${typeof value}, which JSON cannot hold`);
    default:
      return undefined;
  }
}

export function isJsonObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** By the length of its prototype chain, because an object from a `vm` context has another `Object.prototype`. */
export function isPlainObject(value: object): boolean {
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === Object.prototype || prototype === null || Object.getPrototypeOf(prototype) === null;
}

function hasAccessors(prototype: object | null): boolean {
  if (prototype === null || Object.getPrototypeOf(prototype) === null) return false;
  const isOwnAccessor = Object.values(Object.getOwnPropertyDescriptors(prototype)).some((each) => "get" in each);
  return isOwnAccessor || hasAccessors(Object.getPrototypeOf(prototype) as object);
}

const accessorsByPrototype = new WeakMap<object, boolean>();

/** Whether a class instance has its data in own enumerable properties, which are all that JSON carries. */
export function isDataInstance(value: object): boolean {
  return (
    Object.prototype.toString.call(value) === "[object Object]" &&
    Object.keys(value).length > 0 &&
    !accessorsByPrototype.getOrInsertComputed(Object.getPrototypeOf(value) as object, hasAccessors)
  );
}

export function getClassName(value: object): string {
  return quoteValue(String(value.constructor?.name ?? "")).slice(1, -1) || "class instance";
}

function inspectObject(value: object, depthLeft: number, traversal: TraversalState): JsonViolation | undefined {
  const { toJSON } = value as { toJSON?: unknown };
  if (typeof toJSON !== "function" || ArrayBuffer.isView(value)) return inspectContainer(value, depthLeft, traversal);
  const converted: unknown = toJSON.call(value);
  if (converted === null || converted === undefined) {
    return createViolation(`is an invalid ${getClassName(value)}: its toJSON() returns ${converted}`);
  }
  // `JSON.stringify` does not call the `toJSON` of what a `toJSON` returns.
  return (typeof converted === "object" ? inspectContainer : inspectValue)(converted, depthLeft, traversal);
}

function inspectContainer(value: object, depthLeft: number, traversal: TraversalState): JsonViolation | undefined {
  if (depthLeft === 0) {
    return createViolation(`is nested more than ${MAX_CONTENT_DEPTH} levels deep, or is circular`, "too_large");
  }
  if (Array.isArray(value)) {
    for (let index = 0; index < value.length; index += 1) {
      const item: unknown = value[index];
      const violation =
        item === undefined
          ? createViolation("is undefined, which a JSON array cannot hold; use null")
          : inspectValue(item, depthLeft - 1, traversal);
      if (violation !== undefined) return { ...violation, path: [index, ...violation.path] };
    }
    return undefined;
  }
  const isPlain = isPlainObject(value);
  if (!isPlain && !isDataInstance(value)) {
    const isBinary = ArrayBuffer.isView(value) || isAnyArrayBuffer(value);
    const fix = isBinary ? "send it as a base64 string" : "use an array or a plain object, or define toJSON()";
    const className = getClassName(value);
    return createViolation(`is ${/^[AEIO]/.test(className) ? "an" : "a"} ${className}, which JSON cannot hold; ${fix}`);
  }
  for (const key in value) {
    if (!isPlain && !Object.hasOwn(value, key)) continue;
    traversal.charsLeft -= key.length;
    const violation = inspectValue((value as Record<string, unknown>)[key], depthLeft - 1, traversal);
    if (violation !== undefined) return { ...violation, path: [key, ...violation.path] };
  }
  return undefined;
}

const MAX_NAMED_STEPS = 6;

/** Formats a path for an error message, such as `input.rows[3].id`. */
export function formatFieldPath(steps: readonly PropertyKey[]): string {
  const named = steps.slice(0, MAX_NAMED_STEPS).map((step) => {
    if (typeof step !== "string") return `[${String(step)}]`;
    return /^[A-Za-z_]\w{0,39}$/.test(step) ? `.${step}` : `[${quoteValue(step)}]`;
  });
  return named.join("").replace(/^\./, "") + (steps.length > MAX_NAMED_STEPS ? "…" : "");
}

/** `JSON.stringify` for a checked value, except that -0 keeps its sign. A replacer would take several times as long. */
function stringifySigned(input: unknown): string {
  const toJSON = typeof input === "object" ? (input as { toJSON?: unknown } | null)?.toJSON : undefined;
  const value: unknown = typeof toJSON === "function" ? toJSON.call(input) : input;
  if (typeof value === "number") return Object.is(value, -0) ? "-0" : String(value);
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  let items = "";
  if (Array.isArray(value)) {
    for (const item of value) items += `${items && ","}${stringifySigned(item)}`;
    return `[${items}]`;
  }
  for (const key of Object.keys(value)) {
    const item = (value as Record<string, unknown>)[key];
    if (item !== undefined) items += `${items && ","}${JSON.stringify(key)}:${stringifySigned(item)}`;
  }
  return `{${items}}`;
}

function checkValue(
  value: unknown,
  path: PropertyKey[],
  maxDepth: number,
  maxValues: number,
): TraversalState | Rejection {
  const traversal = { valuesLeft: maxValues, charsLeft: MAX_MESSAGE_CHARS, hasNegativeZero: false };
  const violation = inspectValue(value, maxDepth, traversal);
  if (violation === undefined) return traversal;
  // The size is a property of the whole field, not of the item at which the traversal stopped.
  const isOversized = traversal.valuesLeft < 0 || traversal.charsLeft < 0;
  const steps = isOversized ? violation.path.slice(0, path.length === 0 ? 1 : 0) : violation.path;
  return new Rejection(violation.code, `${formatFieldPath([...path, ...steps])}: ${violation.message}`);
}

/** Returns a rejection if `value` would not survive a JSON round trip. */
export function validateJson(value: unknown, path: PropertyKey[], maxDepth = MAX_CONTENT_DEPTH): Rejection | undefined {
  const checked = checkValue(value, path, maxDepth, MAX_CONTENT_BYTES);
  return checked instanceof Rejection ? checked : undefined;
}

/** Returns the JSON of `value`, or the rejection that `validateJson` would return. */
export function stringifyExactly(
  value: unknown,
  path: PropertyKey[],
  maxDepth: number,
  maxValues = MAX_CONTENT_BYTES,
): string | Rejection {
  const checked = checkValue(value, path, maxDepth, maxValues);
  if (checked instanceof Rejection) return checked;
  return checked.hasNegativeZero ? stringifySigned(value) : JSON.stringify(value);
}

export function rejectOversizedContent(field: string, bytes: number): Rejection {
  return new Rejection(
    "too_large",
    `${field}: is ${bytes} bytes as JSON, over the limit of ${MAX_CONTENT_BYTES}; store it elsewhere and pass a reference`,
  );
}

/** Serializes tenant content as the event payload `{"<field>":<value>}`. An undefined `value` has no payload. */
export function serializePayload(
  field: string,
  value: unknown,
  parentPath: PropertyKey[] = [],
): string | undefined | Rejection {
  if (value === undefined) return undefined;
  if (value instanceof SerializedContent) return value.payload;
  const path = [...parentPath, field];
  // Each value takes at least two bytes, with its separator.
  const json = stringifyExactly(value, path, MAX_CONTENT_DEPTH, MAX_CONTENT_BYTES / 2);
  if (json instanceof Rejection) return json;
  const text = `{"${field}":${json}}`;
  // `byteLength` also flattens the string, which reduces its memory. A string value's quotation marks do not count.
  const bytes = Buffer.byteLength(text) - (text.length - json.length) - (typeof value === "string" ? 2 : 0);
  return bytes > MAX_CONTENT_BYTES ? rejectOversizedContent(formatFieldPath(path), bytes) : text;
}

export function serializeProgress(value: unknown): string | Rejection {
  const payload = serializePayload("progress", value ?? null) ?? '{"progress":null}';
  if (payload instanceof Rejection || Buffer.byteLength(payload) <= MAX_PROGRESS_BYTES) return payload;
  return new Rejection("too_large", `progress: must be at most ${MAX_PROGRESS_BYTES} bytes as JSON`);
}
