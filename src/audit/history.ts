// Reads a pool's commits from a ledger or an export, and verifies each against the hash chain and the event catalog.
import { z } from "zod";
import { eventData } from "../events/catalog.ts";
import { actor } from "../events/envelope.ts";
import { decodeCommit, decodeUntypedCommit, verifyCommit } from "../storage/ledger/chain.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { CommitAssembler } from "../storage/ledger/event-records.ts";
import type { EventRecord } from "../storage/ledger/event-records.ts";
import { BrokenChainError, EMPTY_HEAD, isSameHead } from "../storage/ledger/ledger.ts";
import type { Commit, Head, LedgerReader } from "../storage/ledger/ledger.ts";
import { MissingPayloads } from "../storage/ledger/missing-payloads.ts";
import { compileSchema } from "../protocol/compiled.ts";
import { MAX_SLOTS, POOL_NAME } from "../protocol/limits.ts";

export interface CheckedCommit {
  readonly commit: Commit;
  readonly events: readonly LedgerEvent[];
}

export type History = AsyncIterable<CheckedCommit>;

/** The range of `Date`. */
const MAX_TIME_MS = 8.64e15;

const envelope = z.object({ at: z.int().min(0).max(MAX_TIME_MS), correlationId: z.string(), actor });

export function formatHead({ position, hash }: Head): string {
  return `${position}:${hash}`;
}

function findSchemaIssue(schema: z.ZodType, value: unknown): z.core.$ZodIssue | undefined {
  // `validate` builds no result.
  return z.validate(compileSchema(schema), value) ? undefined : schema.safeParse(value).error?.issues[0];
}

/** Anyone can compute hashes, so a valid chain does not imply valid events. */
function validateEvent(event: LedgerEvent, previous: Head): void {
  const { position, type, data } = event;
  const issue = findSchemaIssue(envelope, event) ?? findSchemaIssue(eventData[type], data);
  if (issue !== undefined) throw new BrokenChainError(position, `it is not a valid ${type} (${issue.path.join(".")})`);
  if ((type === "PoolCreated") !== (position === 1)) {
    throw new BrokenChainError(position, "PoolCreated must be the first event, and only the first");
  }
  if (type === "LedgerRestored" && !isSameHead(data.backupHead, previous)) {
    throw new BrokenChainError(position, "its backupHead is not the event before it");
  }
  // Readers allocate a name per slot, so a forged `slots` could exhaust their memory.
  if (type === "MemberRegistered" && data.slots > MAX_SLOTS) {
    throw new BrokenChainError(position, "it registers more slots than a process may have");
  }
}

/** `previous` is the commit before it, where that was read. */
function checkCommit(commit: Commit, previous: Head & Partial<Commit>): CheckedCommit {
  if (commit.format < (previous.format ?? 1))
    throw new BrokenChainError(previous.position + 1, `it has format ${commit.format}, and follows a later format`);
  const events = decodeCommit(commit, previous);
  events.forEach((event, index) => validateEvent(event, events[index - 1] ?? previous));
  return { commit, events };
}

/** Throws `BrokenChainError` at the first commit that differs from the one that was written. Payloads may be absent. */
export async function* verifyHistory(
  records: AsyncIterable<EventRecord>,
  start = EMPTY_HEAD,
): AsyncGenerator<CheckedCommit> {
  const assembler = new CommitAssembler(start);
  let previous = start;
  for await (const record of records) {
    const commit = assembler.add(record);
    if (commit === undefined) continue;
    yield checkCommit(commit, previous);
    previous = commit;
  }
  if (assembler.position > start.position && !assembler.isInsideCommit) return;
  const problem =
    assembler.position === start.position ? "there is no event" : "the history ends in the middle of a commit";
  throw new BrokenChainError(assembler.position + 1, problem);
}

/** `head` is fixed at the start, so that the read also terminates on a busy pool. */
async function* readUpTo(
  ledger: LedgerReader,
  stream: string,
  previous: Head,
  head: Head,
): AsyncGenerator<[Commit, Head]> {
  if (previous.position >= head.position) return;
  for await (const commit of ledger.read(stream, previous.position)) {
    yield [commit, previous];
    previous = commit;
    if (commit.position < head.position) continue;
    if (isSameHead(commit, head)) return;
    throw new BrokenChainError(head.position, "the store's head has a different hash");
  }
  throw new BrokenChainError(previous.position + 1, "the event is missing");
}

/** The commits from `after` to `head`. Payloads may be absent. */
export async function* readCheckedCommits(ledger: LedgerReader, pool: string, head: Head, after: Head): History {
  for await (const [commit, previous] of readUpTo(ledger, pool, after, head)) yield checkCommit(commit, previous);
}

/** By default, the whole retained history. It ends with `BrokenChainError` if no record explains a missing payload. */
export async function* readLedgerHistory(ledger: LedgerReader, pool: string, head?: Head, after?: Head): History {
  after ??= await ledger.readStart(pool);
  head ??= await ledger.readHead(pool);
  const missingPayloads = new MissingPayloads();
  for await (const [commit, previous] of readUpTo(ledger, pool, after, head)) {
    const checked = checkCommit(commit, previous);
    for (const event of checked.events) missingPayloads.observe(event);
    yield checked;
  }
  await missingPayloads.checkAgainstLedger(ledger, pool, head.position);
}

/**
 * The commits of any stream after `after`, by default its start, each yielded once all of it is verified. A pool is read
 * with `readLedgerHistory`, and any other stream is checked only against its chain.
 */
export async function* readVerifiedCommits(ledger: LedgerReader, stream: string, after?: Head): AsyncGenerator<Commit> {
  after ??= await ledger.readStart(stream);
  const head = await ledger.readHead(stream);
  if (POOL_NAME.test(stream)) {
    for await (const { commit } of readLedgerHistory(ledger, stream, head, after)) yield commit;
    return;
  }
  for await (const [commit, previous] of readUpTo(ledger, stream, after, head)) {
    verifyCommit(commit, previous);
    decodeUntypedCommit(commit);
    yield commit;
  }
}
