// Validation with users' schemas, through the Standard Schema interface, so that zod is not imported.
import { isDeepStrictEqual } from "node:util";
import { toError, Rejection } from "../../protocol/errors.ts";
import { formatFieldPath, serializePayload } from "../../protocol/json.ts";
import { createInputError } from "../rpc/arguments.ts";

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type ValidationResult<Value> =
  { readonly value: Value; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

/** A zod schema, or that of any library which implements Standard Schema. */
export interface Schema<Input = unknown, Parsed = Input> {
  readonly "~standard": {
    readonly validate: (value: unknown) => ValidationResult<Parsed> | Promise<ValidationResult<Parsed>>;
    readonly types?: { readonly input: Input; readonly output: Parsed } | undefined;
    readonly jsonSchema?: {
      readonly input: (options: { target: "draft-2020-12"; libraryOptions: Record<string, unknown> }) => unknown;
    };
  };
}

export class SchemaViolation {
  readonly message: string;

  constructor(field: string, { message, path = [] }: Issue) {
    const steps = path.map((step) => (typeof step === "object" ? step.key : step));
    this.message = `${formatFieldPath([field, ...steps])}: ${message}`;
  }
}

export function isSchema(value: unknown): value is Schema {
  return typeof (value as Partial<Schema> | null | undefined)?.["~standard"]?.validate === "function";
}

/**
 * Describes the serialized value, before defaults and transforms. Undefined if the library has no JSON Schema support.
 */
export function toJsonSchema(schema: Schema | undefined): unknown {
  return schema?.["~standard"].jsonSchema?.input({
    target: "draft-2020-12",
    libraryOptions: { unrepresentable: "any" },
  });
}

function validateSync(schema: Schema, field: string, value: unknown): ValidationResult<unknown> {
  const result = schema["~standard"].validate(value);
  if (!(result instanceof Promise)) return result;
  // Awaiting it would reorder submits. Zod also returns a promise when a check throws.
  result.catch(() => {});
  throw createInputError(`${field}: a check in its schema throws, or is asynchronous`);
}

/** Returns the parsed value or a `SchemaViolation`. `value` comes from JSON, where undefined has become null. */
export function parseValue(schema: Schema, field: string, value: unknown): unknown {
  let result = validateSync(schema, field, value);
  if (result.issues !== undefined && value === null) result = validateSync(schema, field, undefined);
  return result.issues === undefined ? result.value : new SchemaViolation(field, result.issues[0]!);
}

function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null;
}

function omitStrippedKeys(value: unknown, parsed: unknown): unknown {
  if (!isObject(value) || !isObject(parsed)) return value;
  if (Array.isArray(value)) return value.map((item, index) => omitStrippedKeys(item, parsed[index]));
  const kept = Object.keys(value).filter((key) => Object.hasOwn(parsed, key));
  return Object.fromEntries(kept.map((key) => [key, omitStrippedKeys(value[key], parsed[key])]));
}

/**
 * Returns the value to send, or a `SchemaViolation`. It is validated after a JSON round trip, as the receiver will see
 * it, and is sent untransformed, because the receiver applies the transforms. The ledger is permanent, so keys that the
 * schema strips are omitted, unless that would change the parsed result.
 */
export function prepareValue(schema: Schema, field: string, original: unknown): unknown {
  const payload = serializePayload(field, original);
  if (payload instanceof Rejection) throw toError(payload);
  const copyValue = (): unknown => (JSON.parse(payload ?? "{}") as Record<string, unknown>)[field];
  // A transform may mutate its argument.
  const parsed = parseValue(schema, field, copyValue() ?? null);
  if (parsed instanceof SchemaViolation) return parsed;
  const value = copyValue();
  const stripped = omitStrippedKeys(value, parsed);
  if (isDeepStrictEqual(stripped, value)) return value;
  return hasSameParseResult(schema, field, stripped, parsed) ? stripped : value;
}

function hasSameParseResult(schema: Schema, field: string, value: unknown, expected: unknown): boolean {
  try {
    return isDeepStrictEqual(parseValue(schema, field, structuredClone(value)), expected);
  } catch {
    // A transform that reads one of the missing keys may throw.
    return false;
  }
}
