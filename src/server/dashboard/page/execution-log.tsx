// The end of one execution's log, which is followed until the execution has an outcome.
import type { JSX } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { LogEntry } from "../../../protocol/logs.ts";
import type { Result } from "../../../protocol/operations.ts";
import type { ExecutionInfo } from "../../../protocol/results.ts";
import { getJson } from "./api.ts";
import { DrawerSection } from "./execution-content.tsx";
import { formatDateTime, formatQuantity, formatTime } from "./format.ts";
import { useIncrementalQuery } from "./query.ts";
import { LIVE_INTERVAL_MS } from "./snapshot.ts";
import { useViewContext } from "./view-context.ts";

const MAX_SHOWN_LINES = 500;
const LINES_PER_REQUEST = 2_000;

interface LoadedLog {
  readonly lines: readonly LogEntry[];
  readonly omittedCount: number;
  /** Null once the whole log of a finished execution has been read. */
  readonly after: string | null;
  readonly hasMore: boolean;
}

function LogLines({ log: { lines, omittedCount } }: { log: LoadedLog }): JSX.Element {
  const list = useRef<HTMLDivElement>(null);
  const { scrollTop = 0, clientHeight = 0, scrollHeight = 0 } = list.current ?? {};
  const wasAtEnd = scrollTop + clientHeight >= scrollHeight - 4;
  useLayoutEffect(() => {
    if (wasAtEnd) list.current!.scrollTo(0, list.current!.scrollHeight);
  }, [lines]);
  return (
    <div ref={list} class="log code" role="log" aria-live="off" tabIndex={0}>
      {lines.map(({ attempt, at, message, fields, isTruncated }, index) => (
        <p key={omittedCount + index} class={isTruncated ? "bad" : undefined}>
          {attempt !== (lines[index - 1]?.attempt ?? 1) && <b>Attempt {attempt}</b>}
          <time title={formatDateTime(at)}>{formatTime(at)}</time>
          <bdi>
            {message}
            {fields !== null && <span> {JSON.stringify(fields)}</span>}
          </bdi>
        </p>
      ))}
    </div>
  );
}

export function Log({ execution: { tenantId, executionId, isErased } }: { execution: ExecutionInfo }): JSX.Element {
  const { pool } = useViewContext();
  const query = useIncrementalQuery<LoadedLog>(
    null,
    async (previous, signal) => {
      if (previous?.after === null) return previous;
      const fields = { tenantId, executionId, after: previous?.after, limit: LINES_PER_REQUEST };
      const { entries, next, followAfter } = await getJson<Result<"logs">>(`v1/pools/${pool}/logs`, fields, signal);
      const lines = [...(previous?.lines ?? []), ...entries];
      const omittedCount = (previous?.omittedCount ?? 0) + lines.splice(0, lines.length - MAX_SHOWN_LINES).length;
      return { lines, omittedCount, after: next ?? followAfter, hasMore: next !== null };
    },
    { intervalMs: LIVE_INTERVAL_MS },
  );
  return (
    <DrawerSection title="Log" query={query}>
      {(log) => (
        <>
          {log.omittedCount > 0 && (
            <p class="note">
              {formatQuantity(log.omittedCount, "earlier line")} omitted; <code>leasehold logs</code> has all.
            </p>
          )}
          {log.lines.length > 0 ? (
            <LogLines log={log} />
          ) : (
            <p class="note">{isErased ? "No line is retained." : "It has no lines."}</p>
          )}
          {log.hasMore && <p class="note">Reading further lines…</p>}
        </>
      )}
    </DrawerSection>
  );
}
