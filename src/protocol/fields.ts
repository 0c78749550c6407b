// Field schemas for requests.
import { z } from "zod";
import { CURSOR_PATTERN } from "./cursor.ts";
import { ID_RULE, isId } from "./ids.ts";
import { isJsonObject } from "./json.ts";
import { MAX_DURATION_MS, MAX_ID_BYTES, MAX_PAGE_ENTRIES, MAX_REASON_CHARS, MAX_WAIT_MS } from "./limits.ts";
import { MAX_LABEL_CHARS, MAX_LABELS } from "./limits.ts";
import { MAX_TRACESTATE_MEMBERS, normalizeTracestate } from "./tracestate.ts";

/** `writtenAs`, here and below, is the JSON Schema equivalent of a custom check. */
export const id = z
  .string()
  .refine(isId, ID_RULE)
  .meta({ writtenAs: z.string().min(1).max(MAX_ID_BYTES) });
export const count = z.int().min(0);
export const positive = z.int().min(1);
export const durationMs = z.int().min(1).max(MAX_DURATION_MS);
export const delayMs = z.int().min(0).max(MAX_DURATION_MS);
export const waitMs = z.int().min(0).max(MAX_WAIT_MS);
export const reason = z.string().min(1).max(MAX_REASON_CHARS);
export const cursor = z.string().regex(CURSOR_PATTERN, "must be the cursor of an event");
/** Versions after 00 may add fields, and an id of zeros alone is invalid. */
export const traceparent = z
  .string()
  .regex(
    /^(?!ff|00-.{53})[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}(?:-[!-~]{1,128})?$/,
    "must be a W3C traceparent: 00, 32 hex digits, 16 hex digits and 2 hex digits, joined by hyphens",
  );
export const tracestate = z
  .string()
  .transform(normalizeTracestate)
  .pipe(z.string(`must be a W3C tracestate: at most ${MAX_TRACESTATE_MEMBERS} key=value pairs, joined by commas`));
/** Any JSON value. The command that stores it checks its size and depth. */
export const content = z.unknown().optional();

/** A time requires a UTC offset, or its meaning would depend on the machine's time zone. */
export const instant = z.union([z.iso.datetime({ offset: true }), z.iso.date()], {
  error: "must be an ISO 8601 date, or a time with its zone, such as 2027-01-31T09:00:00Z",
});

export const paging = {
  limit: positive.max(MAX_PAGE_ENTRIES).optional(),
  /** The `next` of the previous page. */
  after: z.string().max(2048).nullish(),
};

function reportIssuesAt(step: string | number, issues: z.core.$ZodIssue[], context: z.RefinementCtx): never {
  for (const issue of issues) context.issues.push({ ...issue, path: [step, ...issue.path] } as z.core.$ZodRawIssue);
  return z.NEVER;
}

/** An object keyed by ids, as a list of entries. `z.record` would drop the key `__proto__`. */
export function dictionary<Value extends z.ZodType>(value: Value) {
  const object = z.custom<Record<string, z.input<Value>>>(isJsonObject, "must be an object");
  return object.meta({ writtenAs: z.record(id, value) }).transform((input, context) => {
    const entries: [string, z.output<Value>][] = [];
    for (const [key, each] of Object.entries(input)) {
      const parsed = value.safeParse(each);
      if (!parsed.success) return reportIssuesAt(key, parsed.error.issues, context);
      if (!isId(key))
        return reportIssuesAt(key, [{ code: "custom", message: `the name ${ID_RULE}`, path: [] }], context);
      entries.push([key, parsed.data]);
    }
    return entries;
  });
}

export const labels = dictionary(z.string().max(MAX_LABEL_CHARS))
  .refine((entries) => entries.length <= MAX_LABELS, `must have at most ${MAX_LABELS} entries`)
  .transform((entries) => Object.fromEntries(entries));

/** Checks the length first, and stops at the first invalid item. `z.array` reports them all, at 50 times the cost. */
export function list<Item extends z.ZodType>(item: Item, maxItems: number) {
  const isShortList = (input: unknown): boolean => Array.isArray(input) && input.length <= maxItems;
  return z
    .custom<z.input<Item>[]>(isShortList, `must be a list of at most ${maxItems} items`)
    .meta({ writtenAs: z.array(item).max(maxItems) })
    .transform((input, context) => {
      const items: z.output<Item>[] = [];
      for (const each of input) {
        const parsed = item.safeParse(each);
        if (!parsed.success) return reportIssuesAt(items.length, parsed.error.issues, context);
        items.push(parsed.data);
      }
      return items;
    });
}
