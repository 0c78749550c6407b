// Serializes the events of one page within its size limit, in either encoding.
import { BoundedList } from "../../../domain/queries/page.ts";
import { serializeEventRun } from "../../../protocol/compact-events.ts";
import type { Request } from "../../../protocol/operations.ts";
import { formatEventTime } from "../../../storage/ledger/event-records.ts";
import type { PublishedEvent } from "../../../storage/ledger/published-events.ts";

const DEFAULT_PAGE_EVENTS = 1_000;
/** Node.js maps new memory for each string of 128 KiB or more, at several times the cost per byte. */
const DEFAULT_PAGE_BYTES = 96 * 1024;

type Events = readonly PublishedEvent[];

function serializeRun(events: Events, hasPayloads: boolean): string {
  return serializeEventRun(
    events[0]!.cursor,
    events.map(({ event: { position, type, at, correlationId, actor, data, payload, isErased } }) => ({
      position,
      type,
      at: formatEventTime(at),
      correlationId,
      actor,
      data,
      payload: hasPayloads ? payload : undefined,
      isErased,
    })),
  );
}

export class EventPageBuilder {
  eventCount = 0;
  readonly maxEvents: number;
  readonly #isCompact: boolean;
  readonly #hasPayloads: boolean;
  readonly #maxBytes: number;
  readonly #list: BoundedList;

  constructor({ encoding, payloads = false, limit, waitMs = 0 }: Request<"events">, maxPageBytes: number) {
    this.#isCompact = encoding === "compact";
    this.#hasPayloads = payloads;
    // A round of a busy pool should fit one page.
    this.maxEvents = limit ?? (this.#isCompact && waitMs > 0 ? Infinity : DEFAULT_PAGE_EVENTS);
    this.#maxBytes = Math.min(limit === undefined ? DEFAULT_PAGE_BYTES : Infinity, maxPageBytes);
    this.#list = new BoundedList(this.#maxBytes);
  }

  /** Adds `events`, which are from one commit, until the page is full. Returns how many it has added. */
  addEvents(events: Events): number {
    let addedCount = 0;
    while (addedCount < events.length) {
      const count = this.#isCompact
        ? this.#addRun(events, addedCount)
        : Number(this.#list.tryAdd(...events[addedCount]!.serialize(this.#hasPayloads)));
      if (count === 0) break;
      addedCount += count;
    }
    this.eventCount += addedCount;
    return addedCount;
  }

  /** A serialized object with the result's fields that hold events. */
  serialize(): string {
    return `{"events":${this.#isCompact ? '[],"runs":' : ""}${this.#list.toString()}}`;
  }

  /** Adds one run that begins at `events[startIndex]`. Returns its length, or 0 if the page is full. */
  #addRun(events: Events, startIndex: number): number {
    let count = this.#getRunLength(events, startIndex);
    for (; ; count = Math.ceil(count / 2)) {
      const json = serializeRun(events.slice(startIndex, startIndex + count), this.#hasPayloads);
      const bytes = Buffer.byteLength(json);
      // The list accepts a first item of any size, which only a single event may use.
      if (bytes < this.#maxBytes || count === 1 || this.#list.size > 0)
        return this.#list.tryAdd(json, bytes) ? count : 0;
    }
  }

  /** A run ends where the hash changes, as it does after each event of format 1, and before its payloads alone would exceed a page. */
  #getRunLength(events: Events, startIndex: number): number {
    const first = events[startIndex]!.event;
    let payloadChars = 0;
    for (let index = startIndex; index < events.length; index += 1) {
      const { hash, payload = "" } = events[index]!.event;
      if (this.#hasPayloads) payloadChars += payload.length;
      const isEnd = payloadChars > this.#maxBytes || hash !== first.hash;
      if (isEnd && index > startIndex) return index - startIndex;
    }
    return events.length - startIndex;
  }
}
