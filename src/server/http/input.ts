// Parses a query string into request fields. A value that is not an exact literal stays a string, for the schema to
// reject.
import { LeaseholdError } from "../../protocol/errors.ts";
import { formatFieldPath, parseExactly } from "../../protocol/json.ts";
import type { JsonSchema } from "../../protocol/json-schema.ts";

export type RequestFields = Record<string, unknown>;

function parseQueryString(url: string): URLSearchParams {
  const query = url.replace(/^[^?]*/, "");
  try {
    // `URLSearchParams` would decode an invalid escape to U+FFFD, and so into another tenant's id.
    decodeURIComponent(query);
  } catch {
    throw new LeaseholdError("invalid_request", "the query string is not percent-encoded UTF-8");
  }
  return new URLSearchParams(query);
}

function parseValue(name: string, pairs: [name: string, value: string][], { type }: JsonSchema): unknown {
  if (type === "array") return pairs.flatMap(([, value]) => value.split(","));
  if (pairs.length > 1)
    throw new LeaseholdError("invalid_request", `${formatFieldPath([name])}: is given more than once`);
  const [, value] = pairs[0]!;
  const isLiteral =
    type === "boolean" ? /^(true|false)$/.test(value) : type === "integer" && /^-?(0|[1-9]\d*)$/.test(value);
  return isLiteral ? parseExactly(value) : value;
}

/** The schema determines which values are integers, booleans and lists. A tenant id `7` stays a string. */
export function parseQueryFields(url: string, { properties = {} }: JsonSchema): RequestFields {
  const fields = Map.groupBy(parseQueryString(url), ([name]) => name)
    .entries()
    .map(([name, pairs]) => [name, parseValue(name, pairs, Object(properties[name]) as JsonSchema)]);
  return Object.fromEntries(fields) as RequestFields;
}
