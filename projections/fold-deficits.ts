// Folds the grants of a batch into round-robin's deficits. Fair share needs none, because it charges member time.
import type { PoolState } from "./pool-state.ts";
import type { Process } from "./process.ts";
import type { Ring, RingEntry } from "./ring.ts";
import { joinKey } from "./tables.ts";

function findEntry({ queue }: PoolState, ring: Ring | undefined, tenantId: string): RingEntry | undefined {
  return ring && queue.getTenantQueue({ tenantId, poolKey: ring.poolKey })?.ringEntries.get(ring.kind.id);
}

/**
 * Counts an execution of a batch, other than the first, against its tenant's weight. That happens at its release and not
 * at its grant, so that one which never started needs no refund.
 */
export function chargeBatchedGrant(state: PoolState, holder: Process, tenantId: string): void {
  const { rings } = state.queue;
  if (rings.isFairShare) return;
  // The holder may be draining, and the last of its kind until its replacement has registered.
  const kind = holder.ring?.kind ?? state.members.getKind(holder);
  const ring = holder.ring ?? rings.routingTables.get(holder.poolKey)?.memberRings.get(kind.id);
  const ringKey = ring?.key ?? joinKey(holder.poolKey, kind.id);
  const found = findEntry(state, ring, tenantId);
  const entry = found?.turn === null ? undefined : found;
  // Members that no other tenant is waiting for are free.
  if (ring?.active.size === (entry === undefined ? 0 : 1)) return;

  const deficit = rings.deficits.get(ringKey, tenantId);
  const grantCount = (entry?.grantsThisTurn ?? deficit?.grantCount ?? 0) + 1;
  const isTurnUsed = grantCount >= state.settings.getTenantSettings(tenantId).weight;
  const remainder = isTurnUsed ? 0 : grantCount;
  if (isTurnUsed || entry === undefined) {
    const { round, startPosition } = rings.deficits.getOrStartRound(ringKey, state.progress.position);
    const nextTurnRound = deficit?.dueRound ?? round + ((entry?.turn ?? Infinity) > startPosition ? 1 : 0);
    const dueRound = nextTurnRound + (isTurnUsed ? 1 : 0);
    rings.deficits.put({ ringKey, tenantId, dueRound, grantCount: entry === undefined ? remainder : 0 });
  }
  if (found !== undefined) rings.moveEntry(found, found.turn, entry === undefined ? 0 : remainder);
}

/** Call before a turn's grant is counted. If it begins a round, the tenants that are due rejoin at the back. */
export function advanceRound(state: PoolState, ring: Ring, tenantId: string): void {
  const { rings } = state.queue;
  const current = rings.deficits.rounds.get(ring.key);
  if (current === undefined || rings.isFairShare) return;
  const { turn, dueRound } = findEntry(state, ring, tenantId)!;
  if (dueRound === 0 && turn! <= current.startPosition) return;
  // If the granted tenant has a deficit then all have, and the rounds in which none has a turn are skipped.
  const next = { ringKey: ring.key, round: dueRound || current.round + 1, startPosition: state.progress.position - 1 };
  for (const dueTenantId of rings.deficits.advanceTo(next)) {
    const entry = findEntry(state, ring, dueTenantId);
    if (entry !== undefined) rings.moveEntry(entry, entry.turn && next.startPosition, entry.grantsThisTurn);
  }
}
