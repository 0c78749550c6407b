// Reads format 1, in which each event is a whole JSON text with its own hash. A commit's facts have one line for each
// event: its hash, a tab and its body.
import { hash } from "node:crypto";
import { EVENT_VERSION } from "../../events/event-version.ts";
import type { Actor } from "../../events/envelope.ts";
import { memoizeLast } from "../../platform/memoize-last.ts";
import type { UntypedLedgerEvent } from "./chain.ts";
import { BrokenChainError, createNewerReleaseError } from "./ledger.ts";
import type { Commit } from "./ledger.ts";
import { getPayloadDigest, getPayloadJson } from "./payloads.ts";

/** An event as a whole JSON object, with its fields in stored order. */
export interface EventBody {
  readonly position: number;
  readonly type: string;
  readonly version: number;
  readonly at: string;
  readonly correlationId: string;
  readonly actor: Actor;
  readonly data: object;
  readonly requestDigest?: string | undefined;
  readonly payloadDigest?: string | undefined;
  /** Absent in format 1. */
  readonly format?: number | undefined;
  /** Set on the last event of each commit, so that a reader can detect a truncated commit. */
  readonly endsCommit?: true | undefined;
}

export function endsCommit(body: string): boolean {
  return body.endsWith(',"endsCommit":true}');
}

export function splitFormat1Facts(facts: string): [hash: string, body: string][] {
  return facts.split("\n").map((line) => {
    const tab = line.indexOf("\t");
    return [line.slice(0, tab), line.slice(tab + 1)];
  });
}

export function verifyFormat1Commit(commit: Commit): void {
  let { position, hash: previousHash } = commit.previous;
  for (const [eventHash, body] of splitFormat1Facts(commit.facts)) {
    position += 1;
    if (hash("sha256", previousHash + body) !== eventHash)
      throw new BrokenChainError(position, "its hash does not match");
    previousHash = eventHash;
  }
  if (!endsCommit(commit.facts)) throw new BrokenChainError(position + 1, "the history ends in the middle of a commit");
  if (position !== commit.position || previousHash !== commit.hash)
    throw new BrokenChainError(position, "the store has a different hash or position for its commit");
}

export function parseEventBody(body: string, position: number): EventBody {
  let parsed: EventBody;
  try {
    parsed = Object(JSON.parse(body)) as EventBody;
  } catch {
    throw new BrokenChainError(position, "it is not a valid event");
  }
  if (parsed.position !== position) throw new BrokenChainError(position, `its body has position ${parsed.position}`);
  if (parsed.version !== EVENT_VERSION) throw createNewerReleaseError(position, parsed.type);
  return parsed;
}

/** NaN unless `at` is exactly what `toISOString` returns. */
export const parseEventTime = memoizeLast((at: string): number => {
  const date = new Date(at);
  return date.toJSON() === at ? date.getTime() : NaN;
});

/** Also checks each payload, because only the parsed body has its digest. */
export function decodeFormat1Commit({ previous, facts, payloads }: Commit): UntypedLedgerEvent[] {
  return splitFormat1Facts(facts).map(([eventHash, body], index) => {
    const position = previous.position + index + 1;
    const { type, at, correlationId, actor, data, requestDigest, payloadDigest } = parseEventBody(body, position);
    const stored = payloads[index] ?? "";
    if (stored !== "" && getPayloadDigest(stored) !== payloadDigest)
      throw new BrokenChainError(position, "its payload does not match its digest");
    const payload = getPayloadJson(stored);
    const isErased = payload === undefined && payloadDigest !== undefined;
    const time = parseEventTime(at);
    return { position, hash: eventHash, type, at: time, correlationId, actor, data, requestDigest, payload, isErased };
  });
}
