// Reads pages of events from the ledger, outside the loop. Subscribers pull each page, so a slow one holds no resources
// between its requests.
import type { Retention } from "../../../../projections/retention.ts";
import { decodeCommit } from "../../../storage/ledger/chain.ts";
import type { LedgerEvent } from "../../../storage/ledger/chain.ts";
import { BrokenChainError, HistoryTrimmedError, isSameHead, toHead } from "../../../storage/ledger/ledger.ts";
import { findLastEventBefore, hasHistory, readHeadAt } from "../../../storage/ledger/lookups.ts";
import type { Head, Ledger } from "../../../storage/ledger/ledger.ts";
import { parseCursor } from "../../../protocol/cursor.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { RawJson, serializeWithPayload } from "../../../protocol/json.ts";
import type { Request } from "../../../protocol/operations.ts";
import { estimateEventChars, PublishedEvent } from "../../../storage/ledger/published-events.ts";
import type { PublishedEventCache, SerializedPage } from "../../../storage/ledger/published-events.ts";
import { findSnapshot } from "../../../storage/snapshots/find.ts";
import { isDeposed, LEDGER_CHANGED } from "./deposition.ts";
import { EventPageBuilder } from "./event-page.ts";
import { MAX_ROUND_MS } from "./follower-pacer.ts";
import type { FollowerPacer } from "./follower-pacer.ts";

/** A page ends here even if no event matched its filter, so that one request's work is bounded. */
const MAX_SCANNED_BYTES = 2 * 1024 * 1024;
/** No commit signals that `until` has passed, so a subscriber that is close to it polls at this interval. */
const WAIT_NEAR_UNTIL_MS = 100;

export const LEDGER_REPLACED = new Rejection(
  "ledger_replaced",
  "after: this cursor belongs to another history; the ledger was emptied or restored, so start again without it",
);

export interface FeedSource {
  readonly ledger: Ledger;
  readonly pool: string;
  readonly ledgerId: string;
  readonly published: PublishedEventCache;
  readonly retention: Retention;
  /** The last durable event. */
  getHead(): Head;
  /** The last event that was folded, durable or not. */
  readonly getDecidedPosition: () => number;
  /** Whether every event before `time` is durable. */
  isDurableUntil(time: number): boolean;
  waitForCommit(waitMs: number): Promise<void>;
  readonly pacer: Pick<FollowerPacer, "recordRequest" | "getPageEnd">;
  waitForNextRound(): Promise<void>;
  getMaxPageBytes(): number;
}

async function findStart(source: FeedSource, { after, since }: Request<"events">): Promise<Head | Rejection> {
  if (after) {
    const cursor = parseCursor(after);
    return cursor.ledgerId === source.ledgerId && cursor.position <= source.getHead().position
      ? cursor
      : LEDGER_REPLACED;
  }
  const { ledger, pool } = source;
  if (since === undefined) return ledger.readStart(pool);
  const found = await findLastEventBefore(ledger, pool, Date.parse(since), source.getHead());
  if (found.position === 0 || found.position > (await ledger.readStart(pool)).position) return found;
  // The snapshot at the start has the time of the last trimmed event.
  const snapshot = await findSnapshot(ledger, pool, { maxPosition: found.position });
  const isComplete = snapshot?.head.position === found.position && snapshot.at < Date.parse(since);
  return isComplete ? found : rejectExpired(source, "since", await ledger.readStart(pool));
}

function rejectExpired({ published }: FeedSource, field: "after" | "since", start: Head): Rejection {
  const resumeCursor = published.timeline.formatCursor(start);
  const message =
    `${field}: retention has deleted the events up to position ${start.position}, including requested ones; ` +
    `to continue without them, resume after ${resumeCursor}`;
  return new Rejection("cursor_expired", message, resumeCursor);
}

/** Withholds a payload as soon as its tenant's erasure is recorded. Throws if one is missing without a record. */
function applyRemovals(retention: Retention, event: LedgerEvent): LedgerEvent {
  if (event.payload === undefined && !event.isErased) return event;
  const { tenantId } = event.data as { tenantId: string };
  if (event.isErased && !retention.isRemovalRecorded(event.position, tenantId))
    throw new BrokenChainError(event.position, "its payload is missing");
  const isErased = event.position < (retention.erasures.get(tenantId)?.position ?? 0);
  return isErased ? { ...event, payload: undefined, isErased } : event;
}

/** Yields cached events first, so that concurrent subscribers share one ledger read. */
async function* readPublishedEvents(source: FeedSource, position: number): AsyncGenerator<readonly PublishedEvent[]> {
  const { published, ledger, pool, retention } = source;
  // A cached event may have a payload that has since been removed.
  const isCacheable = (each: number): boolean => each > retention.lastRemovedPosition;
  let previous: Head | undefined;
  for (let next = position, events; isCacheable(next) && (events = published.getCommitEvents(next));) {
    yield events;
    previous = events.at(-1)!.event;
    next = previous.position + 1;
  }
  for await (const commit of ledger.read(pool, previous?.position ?? position - 1)) {
    const events = decodeCommit(commit, previous).map(
      (event) => new PublishedEvent(published.timeline, applyRemovals(retention, event)),
    );
    if (isCacheable(commit.position)) published.addCommitEvents(events);
    yield events;
    previous = commit;
  }
}

/** Starts with the cursor's own event, whose hash shows whether the cursor belongs to this history. */
async function* readFromCursor(source: FeedSource, cursor: Head): AsyncGenerator<readonly PublishedEvent[]> {
  try {
    yield* readPublishedEvents(source, Math.max(1, cursor.position));
  } catch (error) {
    if (!(error instanceof HistoryTrimmedError) || !isSameHead(error.start, cursor)) throw error;
    // It is the last trimmed event, so every later one is retained.
    yield* readPublishedEvents(source, cursor.position + 1);
  }
}

/** Rejects a cursor that is not in this history, with a `resumeCursor` if a recorded restore discarded it. */
async function rejectCursor({ ledger, pool, published: { timeline } }: FeedSource, cursor: string): Promise<Rejection> {
  const position = timeline.findSharedPosition(parseCursor(cursor));
  const shared = position === undefined ? undefined : await readHeadAt(ledger, pool, position);
  if (shared === undefined) return LEDGER_REPLACED;
  const resumeCursor = timeline.formatCursor(shared);
  const message =
    `after: a restore discarded the events after position ${position}, including this cursor's; ` +
    `resume after ${resumeCursor}`;
  return new Rejection("ledger_replaced", message, resumeCursor);
}

/** `arrivalPosition` is the last position before the request. Its sender's later calls may be in the same commit. */
export async function readEventPage(
  source: FeedSource,
  request: Request<"events">,
  arrivalPosition = source.getHead().position,
): Promise<RawJson | Rejection> {
  const { ledger, pool, published } = source;
  const { after } = request;
  // A leader detects a restore only at its next head check. Until then, the caller has to retry for the successor.
  const isStale = async (): Promise<boolean> => !(await hasHistory(ledger, pool, source.getHead()));
  try {
    const page = await readPage(source, request, arrivalPosition);
    if (page !== LEDGER_REPLACED) return page;
    if (await isStale()) return LEDGER_CHANGED;
    return after && after !== "now" ? await rejectCursor(source, after) : page;
  } catch (error) {
    if (
      error instanceof BrokenChainError &&
      ((await isStale()) || (await isDeposed(ledger, pool, source.getDecidedPosition)))
    )
      return LEDGER_CHANGED;
    if (!(error instanceof HistoryTrimmedError)) throw error;
    // A trim overtook this page, none of which has been sent.
    if (!after) return readEventPage(source, request, arrivalPosition);
    const cursor = parseCursor(after);
    // The hash of a trimmed event is gone, but its cursor names its branch.
    const isDiscarded =
      cursor.position === error.start.position || published.timeline.findSharedPosition(cursor) !== undefined;
    return isDiscarded ? rejectCursor(source, after) : rejectExpired(source, "after", error.start);
  }
}

async function readPage(
  source: FeedSource,
  request: Request<"events">,
  arrivalPosition: number,
): Promise<RawJson | Rejection> {
  const { waitMs = 0 } = request;
  const until = request.until === undefined ? Infinity : Date.parse(request.until);
  if (request.after === "now") {
    const now = await readHeadAt(source.ledger, source.pool, arrivalPosition);
    const json = new EventPageBuilder(request, source.getMaxPageBytes()).serialize();
    if (now !== undefined) return toResult(source, { json, last: now, isPastUntil: false }, source.getHead().position);
    const retainedStart = await source.ledger.readStart(source.pool);
    return arrivalPosition < retainedStart.position ? rejectExpired(source, "after", retainedStart) : LEDGER_REPLACED;
  }
  const start = await findStart(source, request);
  if (start instanceof Rejection) return start;

  const isFollower = waitMs >= MAX_ROUND_MS && !source.isDurableUntil(until);
  if (isFollower && source.pacer.recordRequest(start.position)) await source.waitForNextRound();
  const isAtHead = start.position === source.getHead().position;
  if (isAtHead && start.hash !== source.getHead().hash) return LEDGER_REPLACED;
  const isRangeDurable = source.isDurableUntil(until);
  if (isAtHead && waitMs > 0 && !isRangeDurable) {
    await source.waitForCommit(source.isDurableUntil(until - waitMs) ? Math.min(waitMs, WAIT_NEAR_UNTIL_MS) : waitMs);
  }

  const head = source.getHead().position;
  const { published, retention } = source;
  // Followers at the same cursor share a page, even one that ends before `head`, and so stay at the same cursor.
  const isShared = isFollower && until === Infinity && start.position > retention.lastRemovedPosition;
  const key = isShared ? formatPageKey(request, start, source.getMaxPageBytes()) : undefined;
  const cached = key === undefined ? undefined : published.getPage(key);
  if (cached !== undefined) return toResult(source, cached, head);
  const page = await scanPage(source, request, start, isFollower ? source.pacer.getPageEnd(start.position) : head);
  if (page instanceof Rejection) return page;
  if (key !== undefined && page.last.position > start.position) published.addPage(key, page);
  const isPastUntil = page.isPastUntil || (isRangeDurable && page.last.position === head);
  return toResult(source, { ...page, isPastUntil }, head);
}

function formatPageKey(request: Request<"events">, { position, hash }: Head, maxPageBytes: number): string {
  const { since, types, tenantId, payloads, encoding, limit } = request;
  return JSON.stringify([position, hash, since, types, tenantId, payloads, encoding, limit, maxPageBytes]);
}

/** Reads the events after `start`, up to `endPosition` or a limit of the page. */
async function scanPage(
  source: FeedSource,
  request: Request<"events">,
  start: Head,
  endPosition: number,
): Promise<SerializedPage | Rejection> {
  const { tenantId } = request;
  const types = request.types && new Set(request.types);
  const since = request.since === undefined ? -Infinity : Date.parse(request.since);
  const until = request.until === undefined ? Infinity : Date.parse(request.until);
  const page = new EventPageBuilder(request, source.getMaxPageBytes());
  let last = start;
  let scannedBytes = 0;
  let isPastUntil = false;
  for await (const commit of start.position < endPosition ? readFromCursor(source, start) : []) {
    const matches: PublishedEvent[] = [];
    const lastBeforeCommit = last;
    let isPageEnd = false;
    for (const published of commit) {
      const { event } = published;
      if (event.position < start.position) continue;
      if (event.position === start.position) {
        if (event.hash !== start.hash) return LEDGER_REPLACED;
        continue;
      }
      const { at } = event;
      // The first event is always skipped over, because no cursor exists for position 0.
      if (at >= until) [isPastUntil, last] = [true, last.position === 0 ? event : last];
      if (isPastUntil) break;
      const matchesFilter =
        at >= since &&
        (types === undefined || types.has(event.type)) &&
        (tenantId === undefined || published.tenantId === tenantId);
      if (matchesFilter) matches.push(published);
      last = event;
      scannedBytes += estimateEventChars(event);
      isPageEnd =
        last.position === endPosition ||
        page.eventCount + matches.length === page.maxEvents ||
        scannedBytes >= MAX_SCANNED_BYTES;
      if (isPageEnd) break;
    }
    const firstOmitted = matches[page.addEvents(matches)];
    if (firstOmitted !== undefined) {
      last = commit[commit.indexOf(firstOmitted) - 1]?.event ?? lastBeforeCommit;
      [isPageEnd, isPastUntil] = [true, false];
    }
    if (isPageEnd || isPastUntil) break;
  }
  // No cursor exists for position 0. The loop's next head check detects the empty ledger.
  if (last.position === 0) return new Rejection("unavailable", "the ledger is unexpectedly empty; try again shortly");
  return { json: page.serialize(), last: toHead(last), isPastUntil };
}

function toResult(source: FeedSource, { json, last, isPastUntil }: SerializedPage, head: number): RawJson {
  const fields = { cursor: source.published.timeline.formatCursor(last), head, isPastUntil };
  return new RawJson(serializeWithPayload(fields, json));
}
