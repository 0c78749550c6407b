// Validates and serializes the argument of `commit` at the call. The request may be queued for a long time, during
// which the caller may mutate its objects.
import { quoteValue, toError, Rejection } from "../../protocol/errors.ts";
import { stringifyExactly } from "../../protocol/json.ts";
import { MAX_CONTENT_DEPTH } from "../../protocol/limits.ts";
import type { Random } from "../../platform/random.ts";
import type { Changes, HandIn } from "./lease.ts";
import type { TraceSubmit } from "../tracing/spans.ts";
import { createInputError } from "../rpc/arguments.ts";

/** An input is nested under `submit`, an index and `input`. */
const INPUT_DEPTH = 3;

export type StateChange = [name: string, value: string | null];

export interface SerializedChanges {
  /** `{"submit":…,"state":…}` */
  readonly payload: string;
  readonly state: readonly StateChange[];
  /** For each child submission: the generated `executionId`, or undefined if the caller supplied one. */
  readonly generatedIds: readonly (string | undefined)[];
}

/** Excludes a `Map`, which has no own entries and would be treated as an empty object. */
function isRecord(value: unknown): boolean {
  return Object.prototype.toString.call(value) === "[object Object]";
}

/** Any other type would be coerced to a string key, so `undefined` would become a valid name. */
export function validateStateName(name: unknown): string {
  if (typeof name !== "string") throw createInputError("name: must be a string");
  return name;
}

export function serializeChanges(
  changes: Changes,
  poolKey: string | undefined,
  random: Random,
  traceSubmit?: TraceSubmit,
): SerializedChanges {
  if (!isRecord(changes)) throw createInputError("commit: takes an object with submit and state");
  const { submit = [], state = {}, ...unknown } = changes;
  const [unknownField] = Object.keys(unknown);
  if (unknownField !== undefined)
    throw createInputError(`${unknownField}: is not a known field; a commit has submit and state`);
  if (!Array.isArray(submit)) throw createInputError("submit: must be an array");
  if (!isRecord(state)) throw createInputError("state: must be a plain object of names and values");
  const entries = Object.entries(state);
  const [invalidName] = entries.find(([, value]) => typeof value !== "string" && value !== null) ?? [];
  if (invalidName !== undefined)
    throw createInputError(`state: the value of ${quoteValue(invalidName)} must be a string, or null to delete`);

  const submissions = submit as (HandIn | undefined)[];
  const generatedIds = submissions.map((work) => (work?.executionId === undefined ? random.id() : undefined));
  const children = submissions.map((work, index) => ({
    ...work,
    executionId: generatedIds[index] ?? work!.executionId,
    poolKey: work?.poolKey ?? poolKey,
  }));
  const fields = {
    submit: traceSubmit ? children.map(traceSubmit) : children,
    state: entries.length === 0 ? undefined : Object.fromEntries(entries),
  };
  const payload = stringifyExactly(fields, [], MAX_CONTENT_DEPTH + INPUT_DEPTH);
  if (payload instanceof Rejection) throw toError(payload);
  return { payload, state: entries, generatedIds };
}
