import type { EventData, RateLimit, SchedulingMode } from "../src/events/catalog.ts";
import type { EventMetadata } from "../src/events/envelope.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

const POOL_DEFAULTS = {
  heartbeatMs: 5_000,
  memberTimeoutMs: 30_000,
  leaseTtlMs: 15 * 60_000,
  maxLeaseMs: 90 * 24 * 3_600_000,
  retries: 0,
  retryBackoffMs: 1_000,
  maxRetryBackoffMs: 5 * 60_000,
  retryJitter: 0.2,
  maxLostLeases: 3,
  scheduling: "round-robin" as SchedulingMode,
  retentionMs: null as number | null,
  contentRetentionMs: null as number | null,
  lender: null as string | null,
  borrowers: null as string[] | null,
};
export const TENANT_DEFAULTS = {
  weight: 1,
  maxConcurrent: null as number | null,
  maxQueued: 1_000_000,
  maxQueuedBytes: 2 ** 30,
  rateLimit: null as RateLimit | null,
  /** The pool keys that a caller with this tenant's access may name. */
  poolKeys: [] as string[],
};
export type PoolSettings = typeof POOL_DEFAULTS;
export type TenantSettings = typeof TENANT_DEFAULTS;

const HEARTBEATS_PER_TIMEOUT = POOL_DEFAULTS.memberTimeoutMs / POOL_DEFAULTS.heartbeatMs;

export interface Election {
  controllerId: string;
  epoch: string;
  rulesVersion?: number | undefined;
  at: number;
  /** The time of the last event before it. */
  previousEventAt: number;
}

interface PoolRow {
  ledgerId: string;
  election: Election | null;
  /** Each `LedgerRestored`, oldest first. */
  restores?: { position: number; restoreId: string }[];
  given: Partial<PoolSettings>;
  tenantDefaults: Partial<TenantSettings>;
  /** Until when a process may still use a `memberTimeoutMs` that is longer than the current one. */
  longerTimeoutUntil: number;
}

interface TenantRow {
  tenantId: string;
  given: Partial<TenantSettings>;
}

type Change<Values> = { [Name in keyof Values]?: Values[Name] | null | undefined };

export function mergeSettings<Values>(overrides: Partial<Values>, change: Change<Values>): Partial<Values> {
  const changes = Object.entries(change).filter(([, value]) => value !== undefined);
  const entries = Object.entries({ ...overrides, ...Object.fromEntries(changes) });
  return Object.fromEntries(entries.filter(([, value]) => value !== null)) as Partial<Values>;
}

/**
 * Defaults are clamped by related overrides: a short `memberTimeoutMs`, for example, lowers the default `heartbeatMs`.
 */
export function resolveSettings(overrides: Partial<PoolSettings>): PoolSettings {
  const merged = { ...POOL_DEFAULTS, ...overrides };
  return {
    ...POOL_DEFAULTS,
    heartbeatMs: Math.min(merged.heartbeatMs, Math.ceil(merged.memberTimeoutMs / HEARTBEATS_PER_TIMEOUT)),
    leaseTtlMs: Math.min(merged.leaseTtlMs, merged.maxLeaseMs),
    maxRetryBackoffMs: Math.max(merged.maxRetryBackoffMs, merged.retryBackoffMs),
    ...overrides,
  };
}

/** The pool's ledger id and leader, and the pool and tenant settings. */
export class Settings {
  readonly poolTable = new Table<PoolRow>("pool");
  readonly tenantTable = new Table<TenantRow>("tenants");
  pool = POOL_DEFAULTS;
  /** For tenants without overrides. */
  tenantDefaults = TENANT_DEFAULTS;
  #row: PoolRow = { ledgerId: "", election: null, given: {}, tenantDefaults: {}, longerTimeoutUntil: 0 };
  #borrowers: Set<string> | null = null;
  /** The keys of `tenants`, sorted. */
  readonly tenantIds = new RankedList(compareStrings);
  readonly #tenants = new Map<string, TenantSettings>();

  constructor(checkpoint: Checkpoint) {
    for (const row of checkpoint.listRows(this.poolTable.name)) this.#setPool(row as PoolRow);
    for (const row of checkpoint.listRows(this.tenantTable.name)) this.#setTenant(row as TenantRow);
  }

  get ledgerId(): string {
    return this.#row.ledgerId;
  }

  get restores(): NonNullable<PoolRow["restores"]> {
    return this.#row.restores ?? [];
  }

  get election(): Election | null {
    return this.#row.election;
  }

  get overrides(): Partial<PoolSettings> {
    return this.#row.given;
  }

  get tenantDefaultOverrides(): Partial<TenantSettings> {
    return this.#row.tenantDefaults;
  }

  get tenants(): ReadonlyMap<string, TenantSettings> {
    return this.#tenants;
  }

  getTenantSettings(tenantId: string): TenantSettings {
    return this.#tenants.get(tenantId) ?? this.tenantDefaults;
  }

  mayBorrow(tenantId: string): boolean {
    return this.#borrowers === null || this.#borrowers.has(tenantId) || tenantId === this.pool.lender;
  }

  /**
   * When a process whose last heartbeat was at `now` will have fenced itself, with either the old or the new timeout.
   */
  getFencingDeadline(now: number): number {
    return Math.max(now + this.pool.memberTimeoutMs, this.#row.longerTimeoutUntil);
  }

  applyCreation({ ledgerId }: EventData<"PoolCreated">): void {
    this.#setPool({ ...this.#row, ledgerId });
  }

  applyRestore({ restoreId }: EventData<"LedgerRestored">, { position }: EventMetadata): void {
    this.#setPool({ ...this.#row, restores: [...this.restores, { position, restoreId }] });
  }

  applyElection(data: EventData<"ControllerElected">, { at }: EventMetadata, previousEventAt: number): void {
    // The gap before an election may be a clock jump rather than time that passed, so none of it is counted.
    const remainingMs = this.#row.longerTimeoutUntil - previousEventAt;
    this.#setPool({
      ...this.#row,
      election: { ...data, at, previousEventAt },
      longerTimeoutUntil: remainingMs > 0 ? at + remainingMs : 0,
    });
  }

  applyConfiguration(data: EventData<"PoolConfigured">, { at }: EventMetadata, hasProcesses: boolean): void {
    const { settings, tenantDefaults, tenants } = data;
    const given = mergeSettings(this.#row.given, settings);
    const isShortened = hasProcesses && resolveSettings(given).memberTimeoutMs < this.pool.memberTimeoutMs;
    this.#setPool({
      ...this.#row,
      given,
      tenantDefaults: mergeSettings(this.#row.tenantDefaults, tenantDefaults ?? {}),
      longerTimeoutUntil: isShortened ? this.getFencingDeadline(at) : this.#row.longerTimeoutUntil,
    });
    if (tenantDefaults !== undefined) for (const row of this.tenantTable.values()) this.#resolveTenant(row);
    for (const { tenantId, ...change } of tenants) {
      this.#setTenant({ tenantId, given: mergeSettings(this.tenantTable.get(tenantId)?.given ?? {}, change) });
    }
  }

  #setPool(row: PoolRow): void {
    this.#row = row;
    this.pool = resolveSettings(row.given);
    this.tenantDefaults = { ...TENANT_DEFAULTS, ...row.tenantDefaults };
    this.#borrowers = this.pool.borrowers && new Set(this.pool.borrowers);
    this.poolTable.put("pool", row);
  }

  #setTenant(row: TenantRow): void {
    if (Object.keys(row.given).length === 0) {
      this.tenantTable.delete(row.tenantId);
      this.#tenants.delete(row.tenantId);
      this.tenantIds.delete(row.tenantId);
    } else {
      this.tenantTable.put(row.tenantId, row);
      this.#resolveTenant(row);
    }
  }

  #resolveTenant({ tenantId, given }: TenantRow): void {
    if (!this.#tenants.has(tenantId)) this.tenantIds.add(tenantId);
    this.#tenants.set(tenantId, { ...this.tenantDefaults, ...given });
  }
}
