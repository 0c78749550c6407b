// The serialized form and the limits of log lines. `events/log-limits.ts` has the bounds of an attempt.
import { Rejection } from "./errors.ts";
import { stringifyExactly } from "./json.ts";

/** A line's message and fields, as JSON. The SDK shortens a longer line. */
export const MAX_LOG_LINE_BYTES = 8 * 1024;
/** For one request. A reader parses all of its lines in order to return any. */
export const MAX_LOG_BATCH_BYTES = 128 * 1024;
export const MAX_LOG_BATCH_LINES = 1_000;
export const MAX_LOG_FIELDS_DEPTH = 32;

/** A line without its time. */
export interface LogContent {
  /** The members of a JSON object, without the braces. */
  readonly json: string;
  /** What the line counts toward each limit. */
  readonly bytes: number;
}

export function serializeLogContent(message: string, fields: object | undefined): LogContent | Rejection {
  const fieldsJson = fields === undefined ? "" : stringifyExactly(fields, ["fields"], MAX_LOG_FIELDS_DEPTH);
  if (fieldsJson instanceof Rejection) return fieldsJson;
  const messageJson = JSON.stringify(message);
  const json = `"message":${messageJson}${fieldsJson && `,"fields":${fieldsJson}`}`;
  return { json, bytes: Buffer.byteLength(messageJson) + Buffer.byteLength(fieldsJson) };
}

export function serializeLogLine(at: number, { json }: Pick<LogContent, "json">): string {
  return `{"at":${at},${json}}`;
}
