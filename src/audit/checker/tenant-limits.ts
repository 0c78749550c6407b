// Tracks each tenant's weight, and what blocks it: a pause, an erasure, `maxConcurrent` or its rate limit.
import type { EventData } from "../../events/catalog.ts";
import type { ErasureChecker } from "./erasures.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

type SettingsChange = NonNullable<EventData<"PoolConfigured">["tenantDefaults"]>;

/** `rateSince` is when the rate limit was last set. Earlier grants do not count against it. */
type TenantSettings = SettingsChange & { rateSince?: number | undefined };

function applyChange(before: TenantSettings | undefined, change: SettingsChange, at: number): TenantSettings {
  return { ...before, ...change, rateSince: change.rateLimit === undefined ? before?.rateSince : at };
}

export class TenantLimitChecker {
  #defaults: TenantSettings = {};
  readonly #byTenant = new Map<string, TenantSettings>();
  /** Null means the whole pool. */
  readonly #paused = new Set<string | null>();
  readonly #throttled = new Set<string>();
  /** For tenants with a rate limit, the times of the grants that still count. */
  readonly #grants = new Map<string, number[]>();
  #sweepAtSize = 0;
  readonly #erasures: ErasureChecker;

  constructor(erasures: ErasureChecker) {
    this.#erasures = erasures;
  }

  restore(rows: SnapshotRows): void {
    // The time at which a rate limit was set is not stored, and is at most that of the snapshot.
    this.#defaults = { ...rows.get("pool").tenantDefaults, rateSince: rows.get("progress").at };
    for (const { tenantId, given } of rows.list("tenants")) this.#byTenant.set(tenantId, given);
    for (const { tenantId } of rows.list("pauses")) this.#paused.add(tenantId);
    for (const { tenantId } of rows.list("throttles")) this.#throttled.add(tenantId);
    for (const { key: tenantId, recent } of rows.list("grant-times"))
      if (this.#getSetting(tenantId, "rateLimit")) this.#grants.set(tenantId, recent);
  }

  onConfigured({ tenantDefaults = {}, tenants }: EventData<"PoolConfigured">, at: number): void {
    this.#defaults = applyChange(this.#defaults, tenantDefaults, at);
    if (tenantDefaults.rateLimit !== undefined) this.#grants.clear();
    for (const { tenantId, ...change } of tenants) {
      this.#byTenant.set(tenantId, applyChange(this.#byTenant.get(tenantId), change, at));
      if (change.rateLimit !== undefined) this.#grants.delete(tenantId);
    }
  }

  setPaused(tenantId: string | null, isPaused: boolean): void {
    this.#paused[isPaused ? "add" : "delete"](tenantId);
  }

  /** An unjustified throttle would be a way to skip a tenant. */
  onThrottled({ tenantId, forMs, isBackoff, isOverBudget }: EventData<"TenantThrottled">, at: number): void {
    this.#throttled.add(tenantId);
    // The ledger does not show a controller's memory.
    if (isBackoff || isOverBudget) return;
    const limit = this.#getSetting(tenantId, "rateLimit");
    const since = Math.max(this.#byTenant.get(tenantId)?.rateSince ?? 0, this.#defaults.rateSince ?? 0);
    // Shortly after the limit changes, grants under the previous limit may justify the throttle.
    const oldest = limit && (this.#grants.get(tenantId)?.at(-limit.max) ?? since);
    if (!limit || at + forMs > oldest! + limit.perMs) {
      fail("fair-turns", `tenant ${quoteId(tenantId)} is throttled for longer than any rate limit requires`);
    }
  }

  onUnthrottled(tenantId: string): void {
    this.#throttled.delete(tenantId);
  }

  getWeight(tenantId: string): number {
    return this.#getSetting(tenantId, "weight") ?? 1;
  }

  /**
   * Why the tenant is excluded from every ring, if it is. Pausing the pool excludes no tenant: it freezes the rings.
   */
  findBlockReason(tenantId: string, running: number): string | undefined {
    if (this.#erasures.isActive(tenantId)) return "it is being erased";
    if (this.#paused.has(tenantId)) return "it is paused";
    if (this.#throttled.has(tenantId)) return "it is throttled";
    const cap = this.#getSetting(tenantId, "maxConcurrent") ?? Infinity;
    return running >= cap ? `it is at its cap of ${cap}` : undefined;
  }

  /** For a grant that a batch did not use. */
  refundGrant(tenantId: string, grantedAt: number): void {
    const times = this.#grants.get(tenantId) ?? [];
    if (times.includes(grantedAt)) times.splice(times.lastIndexOf(grantedAt), 1);
    if (times.length === 0) this.#grants.delete(tenantId);
  }

  onGranted(tenantId: string, running: number, at: number): void {
    const blockReason = this.#paused.has(null) ? "the pool is paused" : this.findBlockReason(tenantId, running);
    if (blockReason !== undefined) fail("fair-turns", `tenant ${quoteId(tenantId)} is served although ${blockReason}`);
    const limit = this.#getSetting(tenantId, "rateLimit");
    if (!limit) return;
    const times = this.#grants.getOrInsert(tenantId, []);
    while (times.length > 0 && times[0]! + limit.perMs <= at) times.shift();
    if (times.push(at) > limit.max) {
      fail("fair-turns", `tenant ${quoteId(tenantId)} is served more than ${limit.max} times in ${limit.perMs} ms`);
    }
    if (this.#grants.size > this.#sweepAtSize) this.#sweep(at);
  }

  #getSetting<Name extends keyof SettingsChange>(tenantId: string, name: Name): SettingsChange[Name] {
    return this.#byTenant.get(tenantId)?.[name] ?? this.#defaults[name];
  }

  /** Under a default limit, every tenant that was ever served would otherwise stay in memory. */
  #sweep(at: number): void {
    for (const [tenantId, times] of this.#grants) {
      if (times.at(-1)! + this.#getSetting(tenantId, "rateLimit")!.perMs <= at) this.#grants.delete(tenantId);
    }
    this.#sweepAtSize = 2 * this.#grants.size;
  }
}
