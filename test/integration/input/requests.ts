// Generates requests from the operation table: valid ones with boundary values, and ones with one invalid field.
import type { z } from "zod";
import { eventTypes } from "../../../src/events/catalog.ts";
import { RawJson } from "../../../src/protocol/json.ts";
import * as limits from "../../../src/protocol/limits.ts";
import type { SeededRandom } from "../../support/seeded-random.ts";
import { EDGE_CASE_IDS } from "../../support/edge-case-ids.ts";

export const FOREIGN_CURSOR = `another:1:${"0".repeat(64)}`;

const createNestedArray = (depth: number) => new RawJson("[".repeat(depth) + "]".repeat(depth));
const boundaryValues = Object.values(limits).flatMap((item) => (typeof item === "number" ? [item, item + 1] : []));
const TENANT_LIMITS = [{ weight: 2 }, { maxConcurrent: 0 }, { maxQueued: 1 }, { rateLimit: { max: 1, perMs: 50 } }];

/** Each field's schema partitions these into valid and invalid values. */
const VALUES: unknown[] = [
  [null, true, false, [], [null], [[]], {}],
  [0, 1, 2, 3, 100, 1_000, -1, 0.5, 2 ** 31 - 1, -(2 ** 31), 2 ** 32, 2 ** 53 - 1, 2 ** 53, 1e308, ...boundaryValues],
  ["-0", "1e999", "1e-999", "9007199254740993", "1.0"].map((json) => new RawJson(json)),
  EDGE_CASE_IDS,
  ["", "\0", "a\r\nPUB b 0\r\n", "\u001b[2J", "\ud800", "é".repeat(129), "x".repeat(257), "\0".repeat(1_024)],
  [
    "2027-01-01",
    "0000-01-01",
    "9999-12-31T23:59:59-23:59",
    "0000-01-01T00:00:00+23:59",
    "2027-02-30",
    "2027-01-01T00:00",
  ],
  ["compact"],
  ["now", FOREIGN_CURSOR, "0", "l:1", "q:0:1:0", "q:999999999999999:999999999999999:0", "hour\n", "\uffff"],
  ["* * * * *", "* * * * * *", "@daily", "0 0 31 2 *", "0 0 L * *", "*/0 * * * *", "UTC", "Pacific/Apia"],
  ["00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"],
  [limits.MAX_CONTENT_DEPTH, limits.MAX_CONTENT_DEPTH + 1, 20_000].map(createNestedArray),
  ['{"__proto__":{"op":"pause"}}', '{"__proto__":"v"}', '{"toJSON":1,"length":1e9}'].map((json) => new RawJson(json)),
  ["v", "", null, "\ud800\0", ...TENANT_LIMITS].map((value) => ({ acme: value, constructor: value })),
  [eventTypes.slice(0, 3)],
].flat();
const LARGE_VALUES = [0, 1].map((extraBytes) => "x".repeat(limits.MAX_CONTENT_BYTES + extraBytes));

export function serializeValue(value: unknown): string {
  if (value instanceof RawJson) return value.text;
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(serializeValue).join(",")}]`;
  const fields = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${fields.map(([name, item]) => `${JSON.stringify(name)}:${serializeValue(item)}`).join(",")}}`;
}

const isAccepted = (schema: z.ZodType, value: unknown) =>
  schema.safeParse(value instanceof RawJson ? JSON.parse(value.text) : value).success;

const validValues = new Map<z.ZodType, unknown[]>();

function listValidValues(schema: z.ZodType) {
  if (!validValues.has(schema)) {
    validValues.set(
      schema,
      VALUES.filter((value) => isAccepted(schema, value)),
    );
  }
  return validValues.get(schema)!;
}

/** `knownValues` maps field names to identifiers that exist in the pool, so that most requests find their target. */
export function createRequestGenerator(random: SeededRandom, knownValues: Record<string, unknown[]>) {
  function generateValid(schema: any, name: string): any {
    const { type, innerType, element, shape } = schema.def;
    if (type === "optional") return random.nextInteger(2) === 0 ? undefined : generateValid(innerType, name);
    if (type === "nullable") return random.nextInteger(4) === 0 ? null : generateValid(innerType, name);
    // The controller would delay its reply by up to `waitMs`.
    if (name === "waitMs") return random.nextInteger(2);
    const list = schema.def.in?.meta()?.writtenAs;
    if (list?.def.type === "array") return generateValid(list, name);
    if (type === "array") return Array.from({ length: random.nextInteger(4) }, () => generateValid(element, name));
    if (type === "object")
      return Object.fromEntries(Object.keys(shape).map((key) => [key, generateValid(shape[key], key)]));
    if (type === "enum") return random.pick(schema.options);
    const candidates = knownValues[name]?.filter((value) => isAccepted(schema, value)) ?? [];
    if (candidates.length > 0 && random.nextInteger(8) > 0) return random.pick(candidates);
    if (random.nextInteger(200) === 0 && isAccepted(schema, LARGE_VALUES[0])) return random.pick(LARGE_VALUES);
    if (listValidValues(schema).length === 0) throw new Error(`no value fits the field ${name}; add one to VALUES`);
    return random.pick(listValidValues(schema));
  }

  /** Drops, replaces or adds one field, at any depth. */
  function mutateField(fields: any) {
    const name = random.pick(Object.keys(fields).filter((key) => key !== "waitMs")) ?? "0";
    const inner = fields[name];
    // A copy, because the values above are shared.
    const copy = Array.isArray(fields) ? [...fields] : { ...fields };
    const isNested = typeof inner === "object" && inner !== null && !(inner instanceof RawJson);
    const choice = random.nextInteger(8);
    if (isNested && choice < 4) return Object.assign(copy, { [name]: mutateField(inner) });
    if (choice === 4 && !Array.isArray(fields)) return Object.assign(copy, { [name]: undefined });
    if (choice === 5) return { ...fields, [random.pick(EDGE_CASE_IDS)]: random.pick(VALUES) };
    return Object.assign(copy, { [name]: random.pick(VALUES) });
  }

  return { generateValid: (schema: z.ZodType) => generateValid(schema, ""), mutateField };
}
