// The three forms of an event: emitted by a command, recorded at a position, and published to a subscriber.
import { z } from "zod";
import { eventData, eventPayloads, eventTypes } from "./catalog.ts";
import type { EventData, EventPayload, EventType } from "./catalog.ts";
import { EVENT_VERSION } from "./event-version.ts";

/** `subject` is the request's NATS subject, or `controller`. `name` is the request's `actor` field. */
export const actor = z.object({ subject: z.string(), name: z.string().optional() });
export type Actor = z.infer<typeof actor>;

/** An event as a command emits it. `payload` stays a JSON string, and is parsed only on demand. */
export type DomainEvent<Type extends EventType = EventType> = {
  [T in Type]: { readonly type: T; readonly data: EventData<T>; readonly payload?: string | undefined };
}[Type];

/** The position, time (in epoch milliseconds) and originating request of a recorded event. */
export interface EventMetadata {
  readonly position: number;
  readonly at: number;
  readonly correlationId: string;
  /** Identifies the request, where a late duplicate of it could undo a later one. */
  readonly requestDigest?: string | undefined;
  /** The event had a payload, which has been removed. */
  readonly isErased?: boolean | undefined;
}

/** An event as subscribers see it. */
export type PoolEvent<Type extends EventType = EventType> = {
  [T in Type]: {
    position: number;
    /** Pass it as `after` to resume after this event. */
    cursor: string;
    type: T;
    version: number;
    at: string;
    correlationId: string;
    actor: Actor;
    data: EventData<T>;
    payload?: EventPayload<T>;
    /** The event had a payload, which an erasure or content retention has removed. */
    isErased?: true;
  };
}[Type];

function createEventSchema(type: EventType): z.ZodType {
  const payloads: Partial<Record<EventType, z.ZodType>> = eventPayloads;
  return z.object({
    position: z.number().int(),
    cursor: z.string(),
    type: z.literal(type),
    version: z.literal(EVENT_VERSION),
    at: z.iso.datetime(),
    correlationId: z.string(),
    actor,
    data: eventData[type],
    payload: (payloads[type] ?? z.never()).optional(),
    isErased: z.literal(true).optional(),
  });
}

/** Parses any published event. */
export const poolEvent = z.lazy(() => z.union(eventTypes.map(createEventSchema))) as z.ZodType<PoolEvent>;
