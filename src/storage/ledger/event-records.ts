// Converts between commits and whole JSON events, which exports and KurrentDB streams hold so that other tools can read
// them. In format 2 the conversion is exact in both directions, and every record has its commit's hash.
import { LEDGER_FORMAT } from "../../events/catalog.ts";
import { EVENT_VERSION } from "../../events/event-version.ts";
import { memoizeLast } from "../../platform/memoize-last.ts";
import { isJsonObject } from "../../protocol/json.ts";
import { decodeUntypedCommit } from "./chain.ts";
import { FactsEncoder } from "./facts.ts";
import { endsCommit, parseEventBody, parseEventTime, splitFormat1Facts } from "./format-1.ts";
import type { EventBody } from "./format-1.ts";
import { BrokenChainError, createNewerReleaseError, toHead } from "./ledger.ts";
import type { Commit, Head, StoredPayload } from "./ledger.ts";
import { getPayloadDigest, getPayloadJson, getPayloadSalt } from "./payloads.ts";

export interface EventRecord extends Head {
  /** The serialized `EventBody`. */
  readonly body: string;
  /** `salt` and `payload` are both present or both absent. `body` contains their digest. */
  readonly salt: string | undefined;
  readonly payload: string | undefined;
}

/** It cannot contain a brace, which marks where the payload begins. */
const SALT = /^[\w-]+$/;
const DIGEST = /^[0-9a-f]{64}$/;

export const formatEventTime = memoizeLast((at: number): string => new Date(at).toISOString());

/** Fixes the order of the fields, and drops unknown ones. */
function serializeBody(body: Omit<EventBody, "version" | "format">): string {
  const { position, type, at, correlationId, actor, data, requestDigest, payloadDigest } = body;
  const [version, format] = [EVENT_VERSION, 2];
  const envelope = { position, type, version, at, correlationId, actor };
  return JSON.stringify({
    ...envelope,
    data,
    requestDigest,
    payloadDigest,
    format,
    endsCommit: body.endsCommit,
  } satisfies EventBody);
}

function listFormat2Bodies(commit: Commit): [hash: string, body: string][] {
  return decodeUntypedCommit(commit).map((event, index) => {
    const payloadDigest = getPayloadDigest(commit.payloads[index]!) || undefined;
    const isLast = event.position === commit.position || undefined;
    return [commit.hash, serializeBody({ ...event, at: formatEventTime(event.at), payloadDigest, endsCommit: isLast })];
  });
}

export function toEventRecords(commit: Commit): EventRecord[] {
  const bodies = commit.format === 1 ? splitFormat1Facts(commit.facts) : listFormat2Bodies(commit);
  return bodies.map(([hash, body], index) => {
    const stored = commit.payloads[index] ?? "";
    const position = commit.previous.position + index + 1;
    return { position, hash, body, salt: getPayloadSalt(stored), payload: getPayloadJson(stored) };
  });
}

export function isFormat1({ body }: EventRecord): boolean {
  return !/,"format":\d+(,"endsCommit":true)?\}$/.test(body.slice(-40));
}

function joinPayload({ position, salt, payload }: EventRecord): StoredPayload {
  if (payload === undefined && salt === undefined) return "";
  if (SALT.test(salt ?? "") && payload?.startsWith("{") && payload.endsWith("}")) return salt + payload;
  throw new BrokenChainError(position, "its salt is invalid for its payload");
}

/** `RegExp.test` alone would accept an array or a number, whose string form is all that the hash covers. */
function isMatchingString(value: unknown, pattern: RegExp): boolean {
  return typeof value === "string" && pattern.test(value);
}

/** The commit's hash covers `facts` and the returned payload, so this checks that nothing else is in the record. */
function addRecord(facts: FactsEncoder, record: EventRecord, commitHash: string): StoredPayload {
  const { position } = record;
  const body = parseEventBody(record.body, position);
  const { type, correlationId, actor, requestDigest, payloadDigest, format = 1 } = body;
  if (format > LEDGER_FORMAT) throw createNewerReleaseError(position, type);
  if (record.hash !== commitHash) throw new BrokenChainError(position, "its hash is not that of its commit");
  const isExact =
    serializeBody(body) === record.body &&
    (body.endsCommit === undefined || body.endsCommit === true) &&
    // A number in place of an actor would be read as an index, and the facts have only the keys and values of `data`.
    isJsonObject(actor) &&
    isJsonObject(body.data) &&
    (requestDigest === undefined || isMatchingString(requestDigest, /^[\w.-]*$/));
  if (!isExact) throw new BrokenChainError(position, "a field was added, repeated or moved");
  const stored = joinPayload(record);
  const isValidDigest =
    stored === ""
      ? payloadDigest === undefined || isMatchingString(payloadDigest, DIGEST)
      : getPayloadDigest(stored) === payloadDigest;
  if (!isValidDigest) throw new BrokenChainError(position, "its payload does not match its digest");
  const at = parseEventTime(body.at);
  if (Number.isNaN(at)) throw new BrokenChainError(position, "its time is not in ISO 8601 form");
  try {
    facts.add(body, at, correlationId, actor, requestDigest);
  } catch {
    throw new BrokenChainError(position, "it is not a valid event");
  }
  return stored || (payloadDigest ?? "");
}

/** Buffers consecutive records until their commit is complete. The caller verifies each commit's hash. */
export class CommitAssembler {
  #previous: Head;
  #records: EventRecord[] = [];

  /** In format 2, `previous` is the end of a commit. */
  constructor(previous: Head) {
    this.#previous = toHead(previous);
  }

  /** The position of the last record. */
  get position(): number {
    return this.#previous.position + this.#records.length;
  }

  get isInsideCommit(): boolean {
    return this.#records.length > 0;
  }

  add(record: EventRecord): Commit | undefined {
    if (record.position !== this.position + 1)
      throw new BrokenChainError(this.position + 1, `found event ${record.position} instead`);
    this.#records.push(record);
    if (!endsCommit(record.body)) return undefined;
    const [previous, records] = [this.#previous, this.#records];
    [this.#previous, this.#records] = [toHead(record), []];
    if (isFormat1(records[0]!)) {
      const facts = records.map(({ hash, body }) => `${hash}\t${body}`).join("\n");
      return { format: 1, previous, ...this.#previous, facts, payloads: records.map(joinPayload) };
    }
    const facts = new FactsEncoder();
    const payloads = records.map((each) => addRecord(facts, each, record.hash));
    return { format: 2, previous, ...this.#previous, facts: facts.serialize(), payloads };
  }
}
