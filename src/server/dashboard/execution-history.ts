// One execution's history, as `audit show` formats it. It is read from the submit to the end, in bounded steps.
import { decodeCommit } from "../../storage/ledger/chain.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import { filterHistory } from "../../audit/filter-history.ts";
import type { Failure } from "../../events/catalog.ts";
import { findLastEventBefore, readEventAt } from "../../storage/ledger/lookups.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import type { ExecutionHistory, HistoryQuery, HistoryStep } from "./types.ts";

const MAX_SCANNED_EVENTS = 100_000;
const MAX_STEPS = 300;
/** The page shows both elsewhere, and they would outnumber the other events. */
const OMITTED_TYPES = new Set(["LogWritten", "ProgressReported"]);

export async function readExecutionHistory(
  ledger: Ledger,
  pool: string,
  query: HistoryQuery,
  signal: AbortSignal,
): Promise<ExecutionHistory> {
  const { tenantId, executionId, since, until, grantPosition } = query;
  const [start, head] = [await ledger.readStart(pool), await ledger.readHead(pool)];
  const findPosition = async (time: number): Promise<number> =>
    (await findLastEventBefore(ledger, pool, time, head)).position;
  const after = Math.max(start.position, query.after ?? (await findPosition(Date.parse(since))));
  const end = Math.min(query.at, until === undefined ? head.position : await findPosition(Date.parse(until) + 1));
  const last = Math.max(after, Math.min(end, after + MAX_SCANNED_EVENTS));
  const errors = new Map<number, Failure>();

  /** The formatter would truncate the error, so it is returned separately. */
  function separateError(event: LedgerEvent): LedgerEvent {
    if (!("attempt" in event.data) || !event.payload?.includes('"error"')) return event;
    const { error } = JSON.parse(event.payload) as { error?: Failure };
    if (error === undefined) return event;
    errors.set(event.position, error);
    return { ...event, payload: undefined };
  }

  async function* readCandidates(): AsyncGenerator<{ events: LedgerEvent[] }> {
    // The filter needs the grant to select the events of the process that holds the lease.
    const grant = grantPosition! > start.position ? await readEventAt(ledger, pool, grantPosition!) : undefined;
    if (grant !== undefined) yield { events: [grant] };
    const quotedId = JSON.stringify(executionId);
    for await (const commit of ledger.read(pool, after)) {
      signal.throwIfAborted();
      if (commit.previous.position >= last) return;
      // A substring search is far faster than parsing. The formatter filters out any false positives.
      if (!commit.facts.includes(quotedId) && !commit.facts.includes('"incarnation"')) continue;
      errors.clear();
      const events = decodeCommit(commit).filter(({ position }) => position > after && position <= last);
      yield { events: events.map(separateError) };
    }
  }

  const steps: HistoryStep[] = [];
  for await (const { position, at, type, text, actor } of filterHistory(readCandidates(), { tenantId, executionId })) {
    if (position <= after || OMITTED_TYPES.has(type)) continue;
    steps.push({ position, at, type, text, actor: actor.name ?? null, error: errors.get(position) });
    if (steps.length === MAX_STEPS) return { steps, scannedThrough: position, hasMore: true };
  }
  return { steps, scannedThrough: last, hasMore: last < end };
}
