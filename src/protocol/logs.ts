// The schemas of an execution's log. They are separate from `log-lines.ts`, because the SDK does not load zod.
import { z } from "zod";
import { logFields } from "../events/catalog.ts";
import { count, list } from "./fields.ts";
import { isJsonObject } from "./json.ts";
import { MAX_LOG_BATCH_LINES, MAX_LOG_LINE_BYTES } from "./log-lines.ts";
import { page } from "./results.ts";

export const logLines = list(
  z.strictObject({
    /** In epoch milliseconds. The controller limits it to the time between the grant and the arrival. */
    at: count.optional(),
    message: z.string().max(MAX_LOG_LINE_BYTES),
    fields: z.custom<object>(isJsonObject, "must be an object").meta({ writtenAs: logFields }).optional(),
  }),
  MAX_LOG_BATCH_LINES,
);

const logEntry = z.object({
  attempt: z.int(),
  at: z.iso.datetime(),
  message: z.string(),
  fields: logFields.nullable(),
  /** The work did not write this entry. It marks where the attempt reached a limit, and later lines were dropped. */
  isTruncated: z.literal(true).optional(),
});

export const logPage = page(logEntry).extend({
  /** Where `next` is null: the `after` for the lines that are written later. Null once the execution has an outcome. */
  followAfter: z.string().nullable(),
});

export type LogEntry = z.infer<typeof logEntry>;
