// Finds the events that record removals, without parsing the commits that have none.
import type { TenantErasure } from "../../projections/tenant-erasures.ts";
import type { EventType } from "../events/catalog.ts";
import { decodeCommit } from "../storage/ledger/chain.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import type { LedgerReader } from "../storage/ledger/ledger.ts";
import { findSnapshot } from "../storage/snapshots/find.ts";
import type { SnapshotFinder } from "../storage/snapshots/find.ts";
import { readSnapshot } from "../storage/snapshots/read.ts";
import { ignoreCorruption } from "./compare.ts";

export const REMOVAL_TYPES = ["HistoryTrimmed", "ContentExpired", "TenantErased"] as const;

export interface RequestedErasure {
  readonly tenantId: string;
  readonly requestedAtUtc: string;
}

export function isRemoval({ type }: LedgerEvent): boolean {
  return REMOVAL_TYPES.some((each) => each === type);
}

/** The pool's events of `types` after position `after`, up to the commit that contains `last`. */
export async function* readEventsOfTypes<Type extends EventType>(
  ledger: Pick<LedgerReader, "read">,
  pool: string,
  types: readonly Type[],
  after: number,
  last = Infinity,
): AsyncGenerator<LedgerEvent<Type>> {
  for await (const commit of ledger.read(pool, after)) {
    if (commit.previous.position >= last) return;
    if (!types.some((type) => commit.facts.includes(`"${type}"`))) continue;
    for (const event of decodeCommit(commit))
      if (event.position > after && types.includes(event.type as Type)) yield event as LedgerEvent<Type>;
  }
}

export async function hasRemovalAfter(ledger: LedgerReader, pool: string, after: number): Promise<boolean> {
  for await (const _ of readEventsOfTypes(ledger, pool, REMOVAL_TYPES, after)) return true;
  return false;
}

/** Each tenant's last erasure that was requested after position `after`. `isComplete` is false if corruption hides some. */
export async function listErasuresAfter(
  ledger: LedgerReader & SnapshotFinder,
  pool: string,
  after: number,
): Promise<{ erasures: RequestedErasure[]; isComplete: boolean }> {
  const times = new Map<string, number>();
  const start = await ledger.readStart(pool);
  async function collectTrimmed(): Promise<boolean> {
    const snapshot = await findSnapshot(ledger, pool, { maxPosition: start.position });
    if (snapshot === undefined) return false;
    for await (const { rows } of readSnapshot(ledger, pool, snapshot)) {
      for (const { row } of rows.filter(({ table }) => table === "tenant-erasures")) {
        const { tenantId, position, requestedAt } = row as TenantErasure;
        if (position > after) times.set(tenantId, requestedAt);
      }
    }
    return true;
  }
  async function collectRetained(): Promise<boolean> {
    const requests = readEventsOfTypes(ledger, pool, ["TenantErasureRequested"], Math.max(after, start.position));
    for await (const { data, at } of requests) times.set(data.tenantId, at);
    return true;
  }
  const hasTrimmed = after >= start.position || (await ignoreCorruption(collectTrimmed()));
  const hasRetained = await ignoreCorruption(collectRetained());
  const erasures = [...times].map(([tenantId, at]) => ({ tenantId, requestedAtUtc: new Date(at).toISOString() }));
  return { erasures, isComplete: Boolean(hasTrimmed && hasRetained) };
}
