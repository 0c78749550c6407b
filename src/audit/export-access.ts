// The token records that an export carries, so that tokens and their revocations apply in the ledger that imports it.
import { z } from "zod";
import { actor } from "../events/envelope.ts";
import { CommitBuilder } from "../storage/ledger/commit-builder.ts";
import { ACCESS_STREAM, EMPTY_HEAD, LedgerConflictError } from "../storage/ledger/ledger.ts";
import type { Commit, Ledger } from "../storage/ledger/ledger.ts";
import { systemRandom } from "../platform/random.ts";
import { accessEvent, readAccessEvents } from "../storage/tokens/events.ts";
import type { AccessEvent } from "../storage/tokens/events.ts";
import { isExpired } from "../storage/tokens/token-table.ts";
import { appendBatched } from "./batches.ts";

export const accessRecords = z.array(z.object({ at: z.iso.datetime(), actor, event: accessEvent }));
export type AccessRecord = z.infer<typeof accessRecords>[number];

/** In ledger order, without the records of expired tokens. */
export async function readAccessRecords(ledger: Ledger): Promise<AccessRecord[]> {
  const records: AccessRecord[] = [];
  const unexpiredIds = new Set<string>();
  for await (const [event, metadata] of readAccessEvents(ledger, EMPTY_HEAD)) {
    const { data } = event;
    if ("scope" in data && !isExpired(data, Date.now())) unexpiredIds.add(data.tokenId);
    if (!("tokenId" in data) || unexpiredIds.has(data.tokenId)) {
      records.push({ at: metadata.at, actor: metadata.actor, event });
    }
  }
  return records;
}

/** For a redacted export, which lists no valid token. A revocation needs the record of its token. */
export function selectRevocations(records: readonly AccessRecord[]): AccessRecord[] {
  const revokedIds = new Set(records.flatMap(({ event }) => (event.type === "TokenRevoked" ? event.data.tokenId : [])));
  return records.filter(({ event: { data } }) => !("tokenId" in data) || revokedIds.has(data.tokenId));
}

function getRecordKey(at: string, { type, data }: AccessEvent): string {
  return JSON.stringify([at, type, "tokenId" in data ? data.tokenId : data.tenantId]);
}

/** Appends the records that the ledger lacks, with their original time and actor. Idempotent. */
export async function mergeAccessRecords(ledger: Ledger, records: readonly AccessRecord[]): Promise<void> {
  if (records.length === 0) return;
  let ledgerHead = EMPTY_HEAD;
  const tokenIds = new Set<string>();
  const tenantRevokedAt = new Map<string | undefined, number>();
  const existingKeys = new Set<string>();
  for await (const [event, metadata] of readAccessEvents(ledger, EMPTY_HEAD)) {
    const { data } = event;
    ledgerHead = { position: metadata.position, hash: metadata.hash };
    if ("tokenId" in data) tokenIds.add(data.tokenId);
    else tenantRevokedAt.set(data.tenantId, Math.max(Date.parse(metadata.at), tenantRevokedAt.get(data.tenantId) ?? 0));
    existingKeys.add(getRecordKey(metadata.at, event));
  }
  /** Whether the record would replace the ledger's record of its token, or undo a later revocation of its tenant. */
  function isSuperseded({ at, event: { type, data } }: AccessRecord): boolean {
    if (!("scope" in data)) return false;
    const isTenantRevoked = (tenantRevokedAt.get(data.tenantId) ?? -Infinity) >= Date.parse(at);
    return tokenIds.has(data.tokenId) || (type === "TokenIssued" && isTenantRevoked);
  }
  function* createCommits(): Generator<Commit> {
    let head = ledgerHead;
    for (const record of records) {
      if (existingKeys.has(getRecordKey(record.at, record.event)) || isSuperseded(record)) continue;
      const builder = new CommitBuilder<AccessEvent>(head, Date.parse(record.at), systemRandom);
      builder.add(record.event, systemRandom.id(), record.actor);
      const commit = builder.seal();
      head = commit;
      yield commit;
    }
  }
  try {
    await appendBatched(ledger, ACCESS_STREAM, ledgerHead, createCommits());
  } catch (error) {
    if (!(error instanceof LedgerConflictError)) throw error;
    await mergeAccessRecords(ledger, records);
  }
}
