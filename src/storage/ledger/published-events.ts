// Events in the form that subscribers receive. All subscribers that follow a pool request the same recent events, so each
// is verified and parsed once, and each page is serialized once for all that have the same filter.
import { EVENT_VERSION } from "../../events/event-version.ts";
import type { LedgerEvent } from "./chain.ts";
import { formatEventTime } from "./event-records.ts";
import type { Head } from "./ledger.ts";
import type { Timeline } from "./timeline.ts";

const MAX_CACHED_CHARS = 2 * 1024 * 1024;
/** The typical size of an event without its payload. */
const CHARS_PER_EVENT = 400;

export class PublishedEvent {
  readonly event: LedgerEvent;
  readonly tenantId: string | undefined;
  readonly #timeline: Timeline;
  #serialized: readonly [json: string, bytes: number] | undefined;

  constructor(timeline: Timeline, event: LedgerEvent) {
    this.event = event;
    // A drain concerns a whole process. Its `tenantId` only says whose erasure removes its payload.
    this.tenantId =
      "tenantId" in event.data && event.type !== "MemberDrainRequested"
        ? (event.data.tenantId ?? undefined)
        : undefined;
    this.#timeline = timeline;
    timeline.observeEvent(event);
  }

  get cursor(): string {
    return this.#timeline.formatCursor(this.event);
  }

  serialize(hasPayload: boolean): readonly [json: string, bytes: number] {
    const { position, type, at, correlationId, actor, data, payload, isErased } = this.event;
    if (this.#serialized === undefined) {
      const envelope = { position, cursor: this.cursor, type, version: EVENT_VERSION, at: formatEventTime(at) };
      const json = JSON.stringify({ ...envelope, correlationId, actor, data, isErased: isErased || undefined });
      this.#serialized = [json, Buffer.byteLength(json)];
    }
    if (!hasPayload || payload === undefined) return this.#serialized;
    const json = `${this.#serialized[0].slice(0, -1)},"payload":${payload}}`;
    return [json, Buffer.byteLength(json)];
  }
}

export interface SerializedPage {
  /** An object with the result's fields that hold events. */
  readonly json: string;
  /** The last event that was scanned. */
  readonly last: Head;
  readonly isPastUntil: boolean;
}

export class PublishedEventCache {
  readonly timeline: Timeline;
  /** Each commit's events, by the position of each. */
  readonly #byPosition = new Map<number, readonly PublishedEvent[]>();
  #chars = 0;
  /** Oldest first. */
  readonly #pages = new Map<string, SerializedPage>();
  #pageChars = 0;

  constructor(timeline: Timeline) {
    this.timeline = timeline;
  }

  /** The events of the commit that contains `position`. */
  getCommitEvents(position: number): readonly PublishedEvent[] | undefined {
    return this.#byPosition.get(position);
  }

  /** `events` are those of one commit. */
  addCommitEvents(events: readonly PublishedEvent[]): void {
    if (this.#chars > MAX_CACHED_CHARS) this.#clearEvents();
    for (const { event } of events) {
      this.#byPosition.set(event.position, events);
      this.#chars += estimateEventChars(event);
    }
  }

  getPage(key: string): SerializedPage | undefined {
    return this.#pages.get(key);
  }

  addPage(key: string, page: SerializedPage): void {
    if (this.#pages.has(key)) return;
    this.#pages.set(key, page);
    this.#pageChars += estimatePageChars(key, page);
    for (const [oldestKey, oldestPage] of this.#pages) {
      if (this.#pageChars <= MAX_CACHED_CHARS) break;
      this.#pages.delete(oldestKey);
      this.#pageChars -= estimatePageChars(oldestKey, oldestPage);
    }
  }

  clear(): void {
    this.#clearEvents();
    this.#pages.clear();
    this.#pageChars = 0;
  }

  #clearEvents(): void {
    this.#byPosition.clear();
    this.#chars = 0;
  }
}

function estimatePageChars(key: string, { json }: SerializedPage): number {
  return CHARS_PER_EVENT + key.length + json.length;
}

export function estimateEventChars({ payload = "" }: LedgerEvent): number {
  return CHARS_PER_EVENT + payload.length;
}
