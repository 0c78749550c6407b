// Converts between stored events and KurrentDB records. A record's data is the body with the payload appended as the
// last field, so other tools see one JSON object, and decoding recovers the same bytes without parsing.
import { randomUUID } from "node:crypto";
import { toEventRecords } from "../event-records.ts";
import type { EventRecord } from "../event-records.ts";
import { BrokenChainError } from "../ledger.ts";
import type { Commit } from "../ledger.ts";
import type { NewRecord, StreamRecord } from "./kurrentdb-wire.ts";

const PAYLOAD_KEY = ',"payload":';
/** The first fields of a body, in the order that both formats use. */
const BODY_PREFIX = /^\{"position":(\d+),"type":"(\w+)","version":\d+,"at":"[^"]*","correlationId":("(?:[^"\\]|\\.)*")/;
const POSITION_PREFIX = /^\{"position":(\d+),/;

/** Lets a read that starts inside a commit request exactly that commit. */
type CommitIndex = readonly [index: number, eventCount: number];

interface RecordMetadata {
  readonly $correlationId: string;
  readonly hash: string;
  /** Absent in format 1. */
  readonly commit?: CommitIndex | undefined;
  /** `salt` and `bodyBytes` are present only with a payload. */
  readonly salt?: string | undefined;
  readonly bodyBytes?: number | undefined;
}

export interface StoredEvent extends EventRecord {
  readonly commit: CommitIndex | undefined;
}

/** A version 8 (custom) UUID. It is the same for every retry of an append, so the server can deduplicate by it. */
function deriveRecordId({ hash, position }: EventRecord): string {
  const suffix = position.toString(16).padStart(12, "0");
  return `${hash.slice(0, 8)}-${hash.slice(8, 12)}-8${hash.slice(13, 16)}-8${hash.slice(17, 20)}-${suffix}`;
}

export function encodeEvent(event: EventRecord, commit: CommitIndex | undefined): NewRecord {
  const { position, body, hash, salt, payload } = event;
  const [, bodyPosition, type, correlationId] = BODY_PREFIX.exec(body) ?? [];
  if (Number(bodyPosition) !== position) throw new BrokenChainError(position, "it is not a valid event");
  const bodyBytes = payload === undefined ? undefined : Buffer.byteLength(body);
  const fields = JSON.stringify({ hash, commit, salt, bodyBytes } satisfies Omit<RecordMetadata, "$correlationId">);
  return {
    id: deriveRecordId(event),
    type: type!,
    data: Buffer.from(payload === undefined ? body : `${body.slice(0, -1)}${PAYLOAD_KEY}${payload}}`),
    metadata: Buffer.from(`{"$correlationId":${correlationId},${fields.slice(1)}`),
  };
}

export function encodeCommit(commit: Commit): NewRecord[] {
  return toEventRecords(commit).map((event, index, { length }) =>
    encodeEvent(event, commit.format === 1 ? undefined : [index, length]),
  );
}

/** Undefined for a marker, and for a record that another program wrote. */
export function decodeEvent({ data, metadata }: StreamRecord): StoredEvent | undefined {
  const { hash, commit, salt, bodyBytes } = parseJsonObject(metadata) as Partial<RecordMetadata>;
  const hasPayload = typeof bodyBytes === "number";
  const body = hasPayload ? `${data.toString("utf8", 0, bodyBytes - 1)}}` : data.toString();
  const payload = hasPayload ? data.toString("utf8", bodyBytes - 1 + PAYLOAD_KEY.length, data.length - 1) : undefined;
  const position = POSITION_PREFIX.exec(body)?.[1];
  if (typeof hash !== "string" || position === undefined) return undefined;
  return { position: Number(position), body, hash, salt, payload, commit };
}

export function createForeignRecordError(position: number): BrokenChainError {
  return new BrokenChainError(position, "it was not written by Leasehold");
}

/** A record that is not a Leasehold event. */
export function createJsonRecord(type: string, data: object): NewRecord {
  return { id: randomUUID(), type, data: Buffer.from(JSON.stringify(data)), metadata: Buffer.alloc(0) };
}

/** Other clients can write arbitrary data to a stream. Returns `{}` if `bytes` is not a JSON object. */
export function parseJsonObject(bytes: Buffer | undefined): Record<string, unknown> {
  try {
    return Object(JSON.parse(String(bytes))) as Record<string, unknown>;
  } catch {
    return {};
  }
}
