// The hash chain: seals, verifies, decodes and redacts commits. In format 2 a commit has one hash, which covers its facts,
// and each payload by its salted digest.
import { hash } from "node:crypto";
import { eventData, LEDGER_FORMAT } from "../../events/catalog.ts";
import type { EventType } from "../../events/catalog.ts";
import type { Actor, DomainEvent, EventMetadata } from "../../events/envelope.ts";
import { decodeFacts } from "./facts.ts";
import { decodeFormat1Commit, splitFormat1Facts, verifyFormat1Commit } from "./format-1.ts";
import { BrokenChainError, createNewerReleaseError, toHead } from "./ledger.ts";
import type { Commit, Head, StoredPayload } from "./ledger.ts";
import { getPayloadDigest, hasContent } from "./payloads.ts";

/** An event of any catalog. */
export interface UntypedEvent {
  readonly type: string;
  readonly data: object;
  readonly payload?: string | undefined;
}

interface StoredFields extends EventMetadata, Head {
  readonly actor: Actor;
  readonly isErased: boolean;
}

/** A decoded event. Its `hash` is that of its commit, or its own in format 1. */
export type UntypedLedgerEvent = UntypedEvent & StoredFields;
export type LedgerEvent<Type extends EventType = EventType> = DomainEvent<Type> & StoredFields;

function computeCommitHash({ position, hash: previousHash }: Head, facts: string, digests: readonly string[]): string {
  return hash("sha256", `${previousHash}\n${position + 1}\n${facts}\n${digests.join()}`);
}

export function sealCommit(
  after: Head,
  facts: string,
  payloads: readonly StoredPayload[],
  digests = payloads.map(getPayloadDigest),
): Commit {
  const [position, previous] = [after.position + payloads.length, toHead(after)];
  return { format: 2, previous, position, hash: computeCommitHash(previous, facts, digests), facts, payloads };
}

/** Checks the commit's hashes and, if `head` is given, that it follows `head` or contains it. */
export function verifyCommit(commit: Commit, head: Head = commit.previous): void {
  const { previous, position, payloads } = commit;
  const first = previous.position + 1;
  if (previous.position > head.position) throw new BrokenChainError(head.position + 1, "the event is missing");
  if (previous.position === head.position && previous.hash !== head.hash)
    throw new BrokenChainError(first, "its hash does not match");
  if (commit.format === 1) verifyFormat1Commit(commit);
  if (position - previous.position !== payloads.length)
    throw new BrokenChainError(first, `its commit ends at position ${position}, but has ${payloads.length} events`);
  if (commit.format === 2 && computeCommitHash(previous, commit.facts, payloads.map(getPayloadDigest)) !== commit.hash)
    throw new BrokenChainError(first, `the hash of its commit, which ends at position ${position}, does not match`);
  // After a restore, a commit of the new history can span the position of a head in the discarded one.
  if (head.position >= first && head.position <= position && getHashAt(commit, head.position) !== head.hash)
    throw new BrokenChainError(head.position, "its hash does not match");
}

/** The stored hash of the commit's event at `position`. */
export function getHashAt(commit: Commit, position: number): string | undefined {
  if (commit.format !== 1) return commit.hash;
  return splitFormat1Facts(commit.facts)[position - commit.previous.position - 1]?.[0];
}

/** Parses a commit of any stream. It verifies no hash of format 2, and the caller validates `type` and `data`. */
export function decodeUntypedCommit(commit: Commit): UntypedLedgerEvent[] {
  if (commit.format === 1) return decodeFormat1Commit(commit);
  try {
    return decodeFacts(commit);
  } catch {
    throw new BrokenChainError(commit.previous.position + 1, "it is not a valid event");
  }
}

const EVENT_TYPES = new Set(Object.keys(eventData));

/** Verifies and parses a pool's commit. If `head` is given, it returns only the events after `head`. */
export function decodeCommit(commit: Commit, head: Head = commit.previous): LedgerEvent[] {
  verifyCommit(commit, head);
  const events = decodeUntypedCommit(commit) as LedgerEvent[];
  for (const event of events) {
    const { position, type } = event;
    const format = type === "PoolCreated" || type === "FormatUpgraded" ? event.data?.format : LEDGER_FORMAT;
    if (format > LEDGER_FORMAT || !EVENT_TYPES.has(type)) throw createNewerReleaseError(position, type);
  }
  return head.position > commit.previous.position ? events.slice(head.position - commit.previous.position) : events;
}

/** The commit's payloads without those that `shouldRemove` selects. Undefined if that changes none. */
export function removePayloads(
  commit: Commit,
  shouldRemove: (event: UntypedLedgerEvent) => boolean,
): StoredPayload[] | undefined {
  if (!commit.payloads.some(hasContent)) return undefined;
  const events = decodeUntypedCommit(commit);
  const payloads = commit.payloads.map((stored, index) => {
    if (!hasContent(stored) || !shouldRemove(events[index]!)) return stored;
    return commit.format === 1 ? "" : getPayloadDigest(stored);
  });
  return payloads.some((stored, index) => stored !== commit.payloads[index]) ? payloads : undefined;
}
