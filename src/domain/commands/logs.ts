// Appends a batch of lines to the log of a running attempt.
import { getExecutionOrThrow } from "../../../projections/fold-leases.ts";
import { MAX_LOG_BYTES, MAX_LOG_LINES } from "../../events/log-limits.ts";
import { Rejection } from "../../protocol/errors.ts";
import {
  MAX_LOG_BATCH_BYTES,
  MAX_LOG_LINE_BYTES,
  serializeLogContent,
  serializeLogLine,
} from "../../protocol/log-lines.ts";
import type { LogContent } from "../../protocol/log-lines.ts";
import type { Request, Result } from "../../protocol/operations.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNotErasing } from "./erasure-checks.ts";
import { getLeaseFields, requireHeldLease } from "./leases.ts";

const TRUNCATION_MESSAGE = `log truncated: this attempt reached the limit of ${MAX_LOG_LINES} lines or ${MAX_LOG_BYTES} bytes, and its later lines were dropped`;
const TRUNCATION_MARKER = { json: `"message":"${TRUNCATION_MESSAGE}","isTruncated":true` };

function checkLines(lines: Request<"log">["lines"]): LogContent[] | Rejection {
  const contents: LogContent[] = [];
  let batchBytes = 0;
  for (const [index, { message, fields }] of lines.entries()) {
    const content = serializeLogContent(message, fields);
    if (content instanceof Rejection) return new Rejection(content.code, `lines[${index}].${content.message}`);
    if (content.bytes > MAX_LOG_LINE_BYTES) {
      const problem = `is ${content.bytes} bytes as JSON, over the limit of ${MAX_LOG_LINE_BYTES}`;
      return new Rejection("too_large", `lines[${index}]: ${problem}`);
    }
    if ((batchBytes += content.bytes) > MAX_LOG_BATCH_BYTES)
      return new Rejection("too_large", `lines: are over ${MAX_LOG_BATCH_BYTES} bytes as JSON; send fewer at a time`);
    contents.push(content);
  }
  return contents;
}

/**
 * Lines are numbered within their lease, and only those after the last recorded one are appended, so a retry has no
 * effect. A gap is accepted: a restore from a backup may have removed lines that were acknowledged.
 */
export function writeLog(
  context: CommandContext,
  processId: string,
  request: Request<"log">,
): Result<"log"> | Rejection {
  const { state, now } = context;
  const lease = requireHeldLease(state, processId, request);
  if (lease instanceof Rejection) return lease;
  const { executionId } = lease;
  if (executionId === null) return new Rejection("invalid_request", "token: a container has no log");
  const contents = checkNotErasing(state, lease.tenantId) ?? checkLines(request.lines);
  if (contents instanceof Rejection) return contents;
  const execution = getExecutionOrThrow(state, lease);
  const totals = state.logs.getTotals(execution, lease.token);
  const skippedCount = Math.max(0, totals.lineCount - request.firstLine);
  if (totals.isTruncated || skippedCount >= contents.length) return { isTruncated: totals.isTruncated ?? false };

  const firstLine = request.firstLine + skippedCount;
  const lines: string[] = [];
  let [at, bytes] = [lease.grantedAt, 0];
  let isTruncated: true | undefined;
  for (const [index, content] of contents.entries().drop(skippedCount)) {
    at = Math.max(at, Math.min(now, request.lines[index]!.at ?? now));
    if (firstLine + lines.length >= MAX_LOG_LINES || totals.bytes + bytes + content.bytes > MAX_LOG_BYTES) {
      isTruncated = true;
      break;
    }
    lines.push(serializeLogLine(at, content));
    bytes += content.bytes;
  }
  const counts = { firstLine, lineCount: lines.length, bytes, isTruncated };
  if (isTruncated) lines.push(serializeLogLine(at, TRUNCATION_MARKER));
  const payload = `{"lines":[${lines.join(",")}]}`;
  const rejection = context.reserve(1, payload);
  if (rejection !== undefined) return rejection;
  const data = { ...getLeaseFields(lease), executionId, attempt: execution.attempts, ...counts };
  context.emit({ type: "LogWritten", data, payload });
  return { isTruncated: isTruncated ?? false };
}
