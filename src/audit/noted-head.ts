// Checks a history against a head that was recorded earlier. A chain alone cannot show that its tail was truncated or
// rewritten.
import { InvalidArgumentError } from "commander";
import type { EventData } from "../events/catalog.ts";
import type { Actor } from "../events/envelope.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { EMPTY_HEAD } from "../storage/ledger/ledger.ts";
import type { Head } from "../storage/ledger/ledger.ts";
import { quoteValue } from "../protocol/errors.ts";
import { formatHead } from "./history.ts";
import type { History } from "./history.ts";
import { ViolationError } from "./checker/violation.ts";

export interface NotedHead {
  readonly hash: string;
  readonly position: number | undefined;
}

/** Parses `--head`: a hash, `<position>:<hash>`, or a subscriber's cursor, which ends in position and hash. */
export function parseNotedHead(text: string): NotedHead {
  const [, position, hash] = /^(?:(?:[\w-]+:)?([1-9]\d{0,14}):)?([0-9a-f]{64})$/i.exec(text.trim()) ?? [];
  if (hash === undefined) throw new InvalidArgumentError("Specify <position>:<hash>, or the 64-digit hash alone.");
  return { hash: hash.toLowerCase(), position: position === undefined ? undefined : Number(position) };
}

export interface AuditedRestore extends EventData<"LedgerRestored"> {
  readonly position: number;
  readonly at: string;
  readonly actor: Actor;
}

export function toAuditedRestore({ position, at, actor, data }: LedgerEvent<"LedgerRestored">): AuditedRestore {
  return { position, at: new Date(at).toISOString(), actor, ...data };
}

export function describeRestore(restore: AuditedRestore): string {
  const { position, at, actor, backupHead, replacedHead, sharedPosition } = restore;
  const by = actor.name === undefined ? "" : ` by ${quoteValue(actor.name)}`;
  const discarded =
    replacedHead === null
      ? "the replaced history was lost"
      : `${replacedHead.position - sharedPosition} events up to ${formatHead(replacedHead)} were discarded`;
  return `LedgerRestored at position ${position}, on ${at}${by}: the backup ended at position ${backupHead.position}, and ${discarded}`;
}

/** Yields `history`, which follows `start`, and throws unless it contains `noted`. It may have grown since. */
export function requireNotedHead(noted: NotedHead | undefined, history: History, start = EMPTY_HEAD): History {
  return noted === undefined ? history : verifyNotedHead(noted, history, start);
}

/** Whether the restore discarded, or can have discarded, an event that is the noted head. */
function explainsHead({ backupHead, replacedHead, sharedPosition }: AuditedRestore, noted: NotedHead): boolean {
  if (noted.position === undefined || noted.position === replacedHead?.position)
    return noted.hash === replacedHead?.hash;
  // The restore did not see this pool's history: it was lost, or an empty ledger had replaced it.
  if (replacedHead === null || sharedPosition === 0) return noted.position > backupHead.position;
  return noted.position > sharedPosition && noted.position < replacedHead.position;
}

async function* verifyNotedHead(noted: NotedHead, history: History, start: Head): History {
  let [isFound, isMismatched, last] = [false, false, start.position];
  const compareHash = (hash: string): void => {
    isFound ||= hash === noted.hash && (noted.position ?? last) === last;
    isMismatched ||= !isFound && last === noted.position;
  };
  compareHash(start.hash);
  let restore: AuditedRestore | undefined;
  for await (const checked of history) {
    for (const event of checked.events) {
      last = event.position;
      compareHash(event.hash);
      const candidate = event.type === "LedgerRestored" ? toAuditedRestore(event) : undefined;
      if (candidate !== undefined && explainsHead(candidate, noted)) restore = candidate;
    }
    // After a mismatch the rest is read only for a restore that explains it.
    if (!isMismatched) yield checked;
  }
  if (isFound) return;
  if (restore !== undefined) {
    throw new ViolationError(
      "restored",
      restore.position,
      `the noted head is in the part that a restore replaced. ${describeRestore(restore)}`,
    );
  }
  if (isMismatched) {
    throw new ViolationError(
      "head",
      noted.position!,
      "it does not have the noted hash, so it or an earlier event was rewritten",
    );
  }
  if ((noted.position ?? 0) < start.position) {
    const subject =
      noted.position === undefined ? "no retained event has the noted hash, and it may be" : "the noted head is";
    const problem = `${subject} in the part up to this position, which retention has deleted; specify a later head`;
    throw new ViolationError("trimmed", start.position, problem);
  }
  const problem =
    noted.position === undefined
      ? `none of the ${last} events has the noted hash, so the history was truncated or rewritten`
      : `the history ends at position ${last}, and the noted head was at ${noted.position}`;
  throw new ViolationError("head", last + 1, problem);
}
