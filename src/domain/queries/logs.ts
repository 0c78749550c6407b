// Reads an execution's log, across its attempts and runs.
import { isFinished } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { CHUNKS_PER_PAGE } from "../../../projections/logs.ts";
import { ERASED } from "../../../projections/payloads.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { EventPayload } from "../../events/catalog.ts";
import type { Rejection } from "../../protocol/errors.ts";
import { ContentNeeded, HISTORY_MISSING } from "../history.ts";
import { formatIsoTime, INVALID_PAGE_CURSOR } from "./page.ts";
import type { ScanResult } from "./page.ts";

/** The cursor of the next line to read. Each page has `CHUNKS_PER_PAGE` chunk numbers, although it may use fewer. */
function formatLogCursor(chunkNumber: number, lineIndex = 0): string {
  return `${chunkNumber}.${lineIndex}`;
}

export const LOG_START = formatLogCursor(0);

/** The cursor of the next line that will be written. Null if the execution has an outcome. */
export function getFollowCursor({ logs }: PoolState, execution: Execution): string | null {
  if (isFinished(execution.status)) return null;
  const unusedCount = CHUNKS_PER_PAGE - (logs.getLastLivePage(execution)?.chunks.length ?? CHUNKS_PER_PAGE);
  return formatLogCursor((execution.logPageCount ?? 0) * CHUNKS_PER_PAGE - unusedCount);
}

function* scanChunk(text: string, attempt: number, chunkNumber: number, firstIndex: number): Generator<ScanResult> {
  const lines = text === ERASED ? [] : (JSON.parse(text) as EventPayload<"LogWritten">).lines;
  const end = formatLogCursor(chunkNumber + 1);
  if (firstIndex >= lines.length) yield [end];
  for (let index = firstIndex; index < lines.length; index += 1) {
    const { at, message, fields = null, isTruncated } = lines[index]!;
    const entry = JSON.stringify({ attempt, at: formatIsoTime(at), message, fields, isTruncated });
    yield [index + 1 < lines.length ? formatLogCursor(chunkNumber, index + 1) : end, entry];
  }
}

function* scanLog(
  state: PoolState,
  execution: Execution,
  firstChunk: number,
  firstLine: number,
): Generator<ScanResult> {
  const { logs, payloads, retention } = state;
  const { tenantId, logPageCount = 0 } = execution;
  for (let pageIndex = Math.floor(firstChunk / CHUNKS_PER_PAGE); pageIndex < logPageCount; pageIndex += 1) {
    const { chunks, sealedPosition } = logs.getPage(execution, pageIndex) ?? {};
    if (chunks === undefined || (sealedPosition && retention.isRemovalRecorded(sealedPosition, tenantId))) {
      yield [formatLogCursor((pageIndex + 1) * CHUNKS_PER_PAGE)];
      continue;
    }
    for (const [index, [position, attempt]] of chunks.entries()) {
      const chunkNumber = pageIndex * CHUNKS_PER_PAGE + index;
      if (chunkNumber < firstChunk) continue;
      const text = sealedPosition === undefined ? payloads.getText(position) : payloads.findReleased(position);
      if (text === undefined) yield [formatLogCursor(chunkNumber), new ContentNeeded([[{ tenantId, position }]])];
      else yield* scanChunk(text, attempt, chunkNumber, chunkNumber === firstChunk ? firstLine : 0);
    }
  }
}

/** In the order in which they were written. Lines that an erasure or retention has removed are omitted. */
export function listLogEntries(
  state: PoolState,
  execution: Execution,
  after: string,
): Iterable<ScanResult> | Rejection {
  if (!/^\d{1,15}\.\d{1,4}$/.test(after)) return INVALID_PAGE_CURSOR;
  const [firstChunk, firstLine] = after.split(".").map(Number) as [number, number];
  const pageIndex = Math.floor(firstChunk / CHUNKS_PER_PAGE);
  // Pages are sealed in order, so a partial store that has this page has the later ones too.
  const mayLackPage = pageIndex < (execution.logPageCount ?? 0) && state.history.mayLackSubmits(execution.position - 1);
  if (mayLackPage && state.logs.getPage(execution, pageIndex) === undefined) return HISTORY_MISSING;
  return scanLog(state, execution, firstChunk, firstLine);
}
