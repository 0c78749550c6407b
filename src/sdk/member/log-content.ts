// From the arguments of `lease.log`, whatever they are, to a line that the controller accepts.
import { inspect } from "node:util";
import { isDataInstance, isJsonObject, isPlainObject } from "../../protocol/json.ts";
import { MAX_LOG_FIELDS_DEPTH, serializeLogContent } from "../../protocol/log-lines.ts";
import type { LogContent } from "../../protocol/log-lines.ts";
import { isInstance, toFailure } from "./failure.ts";
import { processState } from "./scope.ts";

const TRUNCATED = "… [truncated]";
const TOO_LARGE = "[too large]";
const UNSERIALIZABLE = "[unserializable]";
const OVER_BUDGET = Symbol("over budget");

function redactText(text: string): string {
  return processState.guard?.redact?.(text) ?? text;
}

function formatMessage(message: unknown): string {
  if (isInstance(message, Error)) return toFailure(message).message;
  try {
    return redactText(typeof message === "string" ? message : inspect(message, { depth: 1, breakLength: Infinity }));
  } catch {
    return UNSERIALIZABLE;
  }
}

/** The JSON equivalent of `root`. The traversal ends after about `maxBytes`, however large the value is. */
function toJsonValue(root: unknown, maxBytes: number): unknown {
  let remainingChars = maxBytes;
  const consumeChars = (count: number): void => {
    if ((remainingChars -= count) < 0) throw OVER_BUDGET;
  };
  const convertValue = (input: unknown, depth: number): unknown => {
    // Before `toJSON`, which copies all of a `Buffer`.
    consumeChars(ArrayBuffer.isView(input) ? input.byteLength : 1);
    const { toJSON } = Object(input) as { toJSON?: unknown };
    // Tenants read their logs. An error's stack shows the lender's code, and its `toJSON` may include credentials.
    const value: unknown = isInstance(input, Error)
      ? { ...toFailure(input, "error"), stack: undefined }
      : typeof toJSON === "function"
        ? toJSON.call(input)
        : input;
    if (typeof value === "string") consumeChars(value.length);
    if (typeof value !== "object" || value === null) return convertPrimitive(value);
    if (depth >= MAX_LOG_FIELDS_DEPTH) throw new RangeError("the value is circular, or nested too deeply");
    if (isList(value)) return Array.from(value, (item) => convertValue(item, depth + 1) ?? null);
    const convertEntry = ([name, item]: [string, unknown]): [string, unknown] => {
      consumeChars(name.length);
      return [name, convertValue(item, depth + 1)];
    };
    return Object.fromEntries(Object.entries(value).map(convertEntry));
  };
  return convertValue(root, 1);
}

function convertPrimitive(value: unknown): unknown {
  if (typeof value === "string") return redactText(value);
  if (typeof value === "number" && Number.isFinite(value)) return value + 0;
  if (typeof value === "number" || typeof value === "bigint") return String(value);
  return typeof value === "boolean" || value === null ? value : undefined;
}

function isList(value: unknown): value is Iterable<unknown> {
  return Array.isArray(value) || value instanceof Set || value instanceof Map;
}

/** Each field is converted alone, so that one that is circular or too large does not remove the others. */
function convertFields(fields: unknown, maxBytes: number): [name: string, value: unknown][] {
  try {
    const isRecord =
      isJsonObject(fields) && !(fields instanceof Error) && (isPlainObject(fields) || isDataInstance(fields));
    const record = isRecord ? fields : { [fields instanceof Error ? "error" : "value"]: fields };
    const names = Object.keys(record);
    if (names.length > maxBytes) return [["value", TOO_LARGE]];
    return names.map((name) => {
      try {
        return [name, toJsonValue(record[name], maxBytes)];
      } catch (error) {
        return [name, error === OVER_BUDGET ? TOO_LARGE : UNSERIALIZABLE];
      }
    });
  } catch {
    return [["value", UNSERIALIZABLE]];
  }
}

/** Shortens `message` until the line fits. `fields` must leave space for the marker. */
function fitMessage(message: string, fields: object | undefined, maxBytes: number): LogContent {
  for (let length = Math.min(message.length, maxBytes); ;) {
    const text =
      length === message.length ? message : message.slice(0, length).replace(/[\ud800-\udbff]$/, "") + TRUNCATED;
    const content = serializeLogContent(text, fields) as LogContent;
    if (content.bytes <= maxBytes) return content;
    length = Math.floor((length * maxBytes) / content.bytes) - 1;
  }
}

/** Never throws. What does not fit `maxBytes`, or has no JSON form, is replaced by a marker. */
export function createLogContent(message: unknown, fields: unknown, maxBytes: number): LogContent {
  const text = formatMessage(message);
  if (fields === undefined || fields === null) return fitMessage(text, undefined, maxBytes);
  const entries = convertFields(fields, maxBytes);
  // A long message leaves half of the line to the fields.
  const maxFieldsBytes = maxBytes - Math.min(maxBytes / 2, Buffer.byteLength(JSON.stringify(text.slice(0, maxBytes))));
  const sizes = new Map(entries.map((entry) => [entry, Buffer.byteLength(JSON.stringify(entry))]));
  let fieldsBytes = sizes.values().reduce((sum, size) => sum + size, 2);
  for (const entry of fieldsBytes > maxFieldsBytes ? entries.toSorted((a, b) => sizes.get(b)! - sizes.get(a)!) : []) {
    entry[1] = TOO_LARGE;
    fieldsBytes += Buffer.byteLength(JSON.stringify(entry)) - sizes.get(entry)!;
    if (fieldsBytes <= maxFieldsBytes) break;
  }
  return fitMessage(text, fieldsBytes > maxFieldsBytes ? { value: TOO_LARGE } : Object.fromEntries(entries), maxBytes);
}
