// The ledger as an async iterable. For backpressure, the next page is requested only when the current one is consumed.
import type { EventType } from "../../events/catalog.ts";
import type { PoolEvent } from "../../events/envelope.ts";
import { decodeEventRuns } from "../../protocol/compact-events.ts";
import type { EventRun } from "../../protocol/compact-events.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { POLL_WAIT_MS } from "./result-waiters.ts";
import { createInputError } from "../rpc/arguments.ts";

export interface EventOptions<Type extends EventType = EventType> {
  /** An event's `cursor`, or `"now"`. The default is the beginning of the retained history. */
  readonly after?: string | null | undefined;
  /** Inclusive. A `Date`, or an ISO 8601 string with a time zone. */
  readonly since?: Date | string | undefined;
  /** Exclusive. */
  readonly until?: Date | string | undefined;
  readonly types?: readonly Type[] | undefined;
  readonly tenantId?: string | undefined;
  /** Adds tenants' content: inputs, outputs, errors, state values and metadata. */
  readonly payloads?: boolean | undefined;
  /** Waits for new events, through any outage, instead of ending at the head. */
  readonly follow?: boolean | undefined;
  /** Ends the iteration, without an error. */
  readonly signal?: AbortSignal | undefined;
}

type TimeRange = Pick<EventOptions, "since" | "until">;

export function serializeTime(field: string, time: Date | string | undefined): string | undefined {
  if (!(time instanceof Date)) return time;
  if (Number.isNaN(time.getTime())) throw createInputError(`${field}: is an invalid Date`);
  return time.toISOString();
}

export function serializeTimeRange({ since, until }: TimeRange): Record<keyof TimeRange, string | undefined> {
  return { since: serializeTime("since", since), until: serializeTime("until", until) };
}

export interface EventPage<Type extends EventType> {
  /** Decoded as they are read. */
  readonly events: IterableIterator<PoolEvent<Type>>;
  readonly isEmpty: boolean;
  /** The start of the next page, past any events that the filter excluded. */
  readonly cursor: string;
  /** True if the page reaches the ledger's head, or is the last of the iteration. */
  readonly isCaughtUp: boolean;
  /** Set if the page continues after this position, the head at which the iteration ends. */
  readonly endPosition: number | undefined;
}

export function readEventPages<Type extends EventType>(
  rpcClient: RpcClient,
  options: EventOptions<Type>,
): AsyncIterable<EventPage<Type>> {
  const { follow = false, signal, after: start, types, ...rest } = options;
  const timeoutMs = follow ? Infinity : undefined;
  // `"now"` is resolved at this call and not at the first read, so that no event in between is missed.
  const now =
    start === "now" ? rpcClient.call("events", { after: "now" }, { signal, timeoutMs, isUrgent: true }) : undefined;
  now?.catch(() => {});

  return (async function* (): AsyncGenerator<EventPage<Type>> {
    const filter = { ...rest, ...serializeTimeRange(options), types: types?.slice(), encoding: "compact" as const };
    try {
      let after = now === undefined ? start : (await now).cursor;
      let lastPosition: number | undefined;
      for (let waitMs = 0; ; waitMs = follow ? POLL_WAIT_MS : 0) {
        const page = await rpcClient.call("events", { ...filter, after, waitMs }, { waitMs, timeoutMs, signal });
        // Stop at the initial head, or the iteration might never end on a busy pool.
        lastPosition ??= follow ? Infinity : page.head;
        after = page.cursor;
        const { position } = parseCursor(after);
        const isLast = page.isPastUntil || position >= lastPosition;
        const events = decodeEventRuns(page.runs as EventRun[]) as IterableIterator<PoolEvent<Type>>;
        const isCaughtUp = isLast || position >= page.head;
        const endPosition = position > lastPosition ? lastPosition : undefined;
        yield { events, isEmpty: page.runs!.length === 0, cursor: after, isCaughtUp, endPosition };
        if (isLast) return;
      }
    } catch (error) {
      if (!signal?.aborted) throw error;
    }
  })();
}

export function readEvents<Type extends EventType>(
  rpcClient: RpcClient,
  options: EventOptions<Type>,
): AsyncIterable<PoolEvent<Type>> {
  const pages = readEventPages(rpcClient, options);
  const { signal } = options;
  let pageEvents: Iterator<PoolEvent<Type>> | undefined;
  const generator = (async function* (): AsyncGenerator<PoolEvent<Type>> {
    for await (const { events, endPosition } of pages) {
      // A page may end inside a commit, which a head never does.
      const included =
        endPosition === undefined ? events : Iterator.from(events).filter(({ position }) => position <= endPosition);
      pageEvents = included;
      for (const event of included) {
        if (signal?.aborted) return;
        yield event;
      }
    }
  })();
  // Resuming an async generator costs several promises, so `next` takes the rest of a page directly.
  const resumeGenerator = generator.next.bind(generator);
  let pendingCount = 0;
  generator.next = () => {
    const result = pendingCount > 0 || signal?.aborted ? undefined : pageEvents?.next();
    if (result?.done === false) return Promise.resolve(result);
    pendingCount += 1;
    return resumeGenerator().finally(() => (pendingCount -= 1));
  };
  return generator;
}
