import { RankedList } from "../src/platform/collections/ranked-list.ts";
import { assertDefined } from "./invariant.ts";

interface TenantItems<Item> {
  readonly tenantId: string;
  readonly items: RankedList<Item>;
  /** The last time that `findDue` returned one of its items. It orders the tenant after those that were due earlier. */
  servedAt: number;
  readyAt: number;
  sequence: number;
}

/**
 * A priority queue by due time. Tenants with overdue items are served round-robin, so a million simultaneous items of
 * one tenant do not delay another's.
 */
export class DueQueue<Item> {
  readonly #getDueAt: (item: Item) => number;
  readonly #compare: (a: Item, b: Item) => number;
  readonly #byTenant = new Map<string, TenantItems<Item>>();
  readonly #tenants = new RankedList<TenantItems<Item>>((a, b) => a.readyAt - b.readyAt || a.sequence - b.sequence);
  #sequence = 0;

  /** `breakTie` orders one tenant's items that have the same time. */
  constructor(getDueAt: (item: Item) => number, breakTie: (a: Item, b: Item) => number) {
    this.#getDueAt = getDueAt;
    this.#compare = (a, b) => getDueAt(a) - getDueAt(b) || breakTie(a, b);
  }

  add(tenantId: string, item: Item): void {
    const tenant = this.#byTenant.getOrInsertComputed(tenantId, () => ({
      tenantId,
      items: new RankedList(this.#compare),
      servedAt: 0,
      readyAt: Infinity,
      sequence: 0,
    }));
    tenant.items.add(item);
    if (tenant.items.first() === item) this.#reposition(tenant);
  }

  delete(tenantId: string, item: Item): void {
    const tenant = assertDefined(this.#byTenant.get(tenantId), "due queue", { tenantId });
    const wasFirst = tenant.items.first() === item;
    tenant.items.delete(item);
    if (wasFirst) this.#reposition(tenant);
  }

  /** The tenant's earliest item, whether or not it is due. */
  peekTenant(tenantId: string): Item | undefined {
    return this.#byTenant.get(tenantId)?.items.first();
  }

  /** Returns the next due item of an unblocked tenant, and moves that tenant after the other due tenants. */
  findDue(now: number, isBlocked: (tenantId: string) => boolean): Item | undefined {
    for (let rank = 0, tenant; (tenant = this.#tenants.at(rank)) && tenant.readyAt <= now; rank += 1) {
      if (isBlocked(tenant.tenantId)) continue;
      tenant.servedAt = now;
      return tenant.items.first();
    }
    return undefined;
  }

  /** When `findDue` next returns an item. `getBlockedUntil` returns 0 for a tenant that is not blocked. */
  getNextDueAt(getBlockedUntil: (tenantId: string) => number): number {
    let earliest = Infinity;
    for (let rank = 0, tenant; (tenant = this.#tenants.at(rank)) && tenant.readyAt < earliest; rank += 1) {
      earliest = Math.min(earliest, Math.max(tenant.readyAt, getBlockedUntil(tenant.tenantId)));
    }
    return earliest;
  }

  /** All items, by time. */
  toArray(): Item[] {
    return [...this.#byTenant.values()].flatMap(({ items }) => [...items]).sort(this.#compare);
  }

  #reposition(tenant: TenantItems<Item>): void {
    this.#tenants.delete(tenant);
    const first = tenant.items.first();
    if (first === undefined) return void this.#byTenant.delete(tenant.tenantId);
    tenant.readyAt = Math.max(this.#getDueAt(first), tenant.servedAt);
    tenant.sequence = ++this.#sequence;
    this.#tenants.add(tenant);
  }
}
