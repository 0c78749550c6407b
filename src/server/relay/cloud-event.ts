// Formats an event as CloudEvents 1.0 in structured JSON. Its `data` is the value that `pool.events()` yields.
import { PublishedEvent } from "../../storage/ledger/published-events.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import { formatEventTime } from "../../storage/ledger/event-records.ts";
import type { Timeline } from "../../storage/ledger/timeline.ts";
import { CURSOR_PATTERN, parseCursor } from "../../protocol/cursor.ts";
import type { Cursor } from "../../protocol/cursor.ts";
import { serializeWithPayload } from "../../protocol/json.ts";
import { formatEventStreamName, formatEventSubject, formatEventSubjectFilter } from "../../protocol/relay-subjects.ts";
import type { StreamDefinition } from "../../platform/nats/jetstream.ts";

const CONTENT_TYPE = "application/cloudevents+json";
/** JetStream reserves this much of its store for each pool, whether it is used or not. */
const DEFAULT_MAX_BYTES = 256 * 1024 * 1024;

export function createStreamDefinition(pool: string, maxBytes = DEFAULT_MAX_BYTES): StreamDefinition {
  const [name, subjects] = [formatEventStreamName(pool), formatEventSubjectFilter(pool)];
  return { name, subjects, maxBytes, contentType: CONTENT_TYPE };
}

export interface CloudEventSource {
  readonly pool: string;
  readonly timeline: Timeline;
  readonly hasPayloads: boolean;
}

export interface CloudEvent {
  readonly subject: string;
  readonly text: string;
  readonly textBytes: number;
  readonly isPayloadOmitted: boolean;
}

function findTracestate(payload: string | undefined): string | undefined {
  return payload?.includes('"tracestate":') ? (JSON.parse(payload) as { tracestate?: string }).tracestate : undefined;
}

/** Omits a payload that would exceed `maxTextBytes`. Otherwise one tenant's content could stop the relay. */
export function createCloudEvent(source: CloudEventSource, ledgerEvent: LedgerEvent, maxTextBytes: number): CloudEvent {
  const { pool, timeline, hasPayloads } = source;
  const event = new PublishedEvent(timeline, ledgerEvent);
  const { tenantId } = event;
  const submit = ledgerEvent.type === "ExecutionQueued" ? ledgerEvent : undefined;
  const attributes = {
    specversion: "1.0",
    id: event.cursor,
    source: `/leasehold/${pool}`,
    type: `leasehold.${ledgerEvent.type}`,
    subject: tenantId,
    time: formatEventTime(ledgerEvent.at),
    datacontenttype: "application/json",
    // The distributed tracing extension of CloudEvents.
    traceparent: submit?.data.traceparent,
    tracestate: submit?.data.tracestate,
  };
  const subject = formatEventSubject(pool, ledgerEvent.type, tenantId);
  const formatMessage = (isPayloadOmitted: boolean): CloudEvent => {
    const [data] = event.serialize(hasPayloads && !isPayloadOmitted);
    const fields = isPayloadOmitted
      ? { ...attributes, payloadomitted: true }
      : { ...attributes, tracestate: (hasPayloads && findTracestate(submit?.payload)) || attributes.tracestate };
    const text = serializeWithPayload(fields, `{"data":${data}}`);
    return { subject, text, textBytes: Buffer.byteLength(text), isPayloadOmitted };
  };
  const message = formatMessage(false);
  return hasPayloads && message.textBytes > maxTextBytes ? formatMessage(true) : message;
}

/** Returns undefined for a message that the relay did not write. */
export function parseCloudEventCursor(text: string): Cursor | undefined {
  try {
    const { id } = JSON.parse(text) as { id: string };
    return CURSOR_PATTERN.test(id) ? parseCursor(id) : undefined;
  } catch {
    return undefined;
  }
}
