// Recomputes the rounds that a tenant waits under round-robin for the grants of its batches.
import { Heap, INDEX_FIELD } from "./heap.ts";
import type { IndexedItem } from "./heap.ts";
import type { Turn } from "./rings.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { fail } from "./violation.ts";

interface Deficit extends IndexedItem {
  readonly tenantId: string;
  dueRound: number;
  grantCount: number;
}

interface RingAccount {
  round: number;
  startPosition: number;
  readonly byTenant: Map<string, Deficit>;
  readonly byDueRound: Heap<Deficit>;
}

function createAccount(round: number, startPosition: number): RingAccount {
  const byDueRound = new Heap<Deficit>((a, b) => a.dueRound < b.dueRound, INDEX_FIELD);
  return { round, startPosition, byTenant: new Map(), byDueRound };
}

function setDeficit(account: RingAccount, tenantId: string, dueRound: number, grantCount: number): void {
  const deficit = account.byTenant.getOrInsert(tenantId, { tenantId, dueRound, grantCount, heapIndex: undefined });
  account.byDueRound.update(Object.assign(deficit, { dueRound, grantCount }));
}

export class DeficitChecker {
  /** By ring key, for the rings in which a tenant has a deficit. */
  readonly #accounts = new Map<string, RingAccount>();

  restore(rows: SnapshotRows): void {
    for (const { ringKey, round, startPosition } of rows.list("rounds"))
      this.#accounts.set(ringKey, createAccount(round, startPosition));
    for (const { ringKey, tenantId, dueRound, grantCount } of rows.list("deficits"))
      setDeficit(
        this.#accounts.get(ringKey) ?? fail("snapshot", "a deficit has no round"),
        tenantId,
        dueRound,
        grantCount,
      );
  }

  /** 0 for a tenant without a deficit. */
  getDueRound(ringKey: string, tenantId: string): number {
    return this.#accounts.size === 0 ? 0 : (this.#accounts.get(ringKey)?.byTenant.get(tenantId)?.dueRound ?? 0);
  }

  /** Every `weight` grants cost a round. `turn` is updated, and is undefined for a tenant that is not in the ring. */
  chargeGrant(ringKey: string, tenantId: string, turn: Turn | undefined, weight: number, position: number): void {
    if (turn !== undefined && ++turn.grants < weight) return;
    const account = this.#accounts.getOrInsertComputed(ringKey, () => createAccount(0, position));
    const hasTurnInThisRound = turn !== undefined && turn.since <= account.startPosition;
    const { dueRound = account.round + (hasTurnInThisRound ? 0 : 1), grantCount = 0 } =
      account.byTenant.get(tenantId) ?? {};
    if (turn !== undefined) turn.grants = 0;
    if (turn === undefined && grantCount + 1 < weight) setDeficit(account, tenantId, dueRound, grantCount + 1);
    else setDeficit(account, tenantId, dueRound + 1, 0);
  }

  /** For the grant of a turn. If it begins a round, returns the tenants that are due, whose turns are at `position - 1`. */
  advanceRound(ringKey: string, tenantId: string, { since }: Turn, position: number): string[] | undefined {
    const account = this.#accounts.size === 0 ? undefined : this.#accounts.get(ringKey);
    const deficit = account?.byTenant.get(tenantId);
    if (account === undefined || (deficit === undefined && since <= account.startPosition)) return undefined;
    account.round = deficit?.dueRound ?? account.round + 1;
    account.startPosition = position - 1;
    const dueTenantIds: string[] = [];
    for (let first; (first = account.byDueRound.first) && first.dueRound <= account.round;) {
      account.byDueRound.delete(first);
      account.byTenant.delete(first.tenantId);
      dueTenantIds.push(first.tenantId);
    }
    if (account.byTenant.size === 0) this.#accounts.delete(ringKey);
    return dueTenantIds;
  }
}
