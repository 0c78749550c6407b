// What blocks grants to a pool or a tenant, other than `maxConcurrent`: pauses, rate limits and fault backoff.
import type { EventData, RateLimit } from "../src/events/catalog.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { Faults } from "./faults.ts";
import { findGrantTime, recordGrant } from "./grant-log.ts";
import type { GrantLog } from "./grant-log.ts";
import { ColdTable, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** The key of a pool-wide pause. No tenant id is empty. */
const WHOLE_POOL = "";

type Pause = EventData<"LeasingPaused">;

interface Throttle {
  readonly tenantId: string;
  /** When to check the throttle again. Only an event ends it, so the ring's order never depends on a clock. */
  readonly until: number;
  readonly isBackoff?: boolean;
  readonly isOverBudget?: boolean;
}

export class Throttling {
  readonly pauses = new Table<Pause>("pauses");
  readonly pausedTenantIds = new RankedList(compareStrings);
  readonly throttles = new Table<Throttle>("throttles");
  /** A sliding-window log for each rate-limited tenant, so that no window of `perMs` exceeds the limit. */
  readonly grantTimes: ColdTable<GrantLog>;
  readonly faults: Faults;
  readonly throttlesByExpiry = new RankedList<Throttle>(
    (a, b) => a.until - b.until || compareStrings(a.tenantId, b.tenantId),
  );

  constructor(checkpoint: Checkpoint) {
    this.grantTimes = new ColdTable("grant-times", checkpoint);
    this.faults = new Faults(checkpoint);
    for (const pause of checkpoint.listRows(this.pauses.name)) this.applyPause(pause as Pause);
    for (const row of checkpoint.listRows(this.throttles.name)) this.applyThrottle(row as Throttle);
  }

  /** A null `tenantId` means the whole pool. */
  isPaused(tenantId: string | null): boolean {
    return this.pauses.get(tenantId ?? WHOLE_POOL) !== undefined;
  }

  isThrottled(tenantId: string): boolean {
    return this.throttles.get(tenantId) !== undefined;
  }

  isRateLimited(tenantId: string): boolean {
    const throttle = this.throttles.get(tenantId);
    return throttle !== undefined && !throttle.isBackoff && !throttle.isOverBudget;
  }

  isBackedOff(tenantId: string): boolean {
    return this.throttles.get(tenantId)?.isBackoff ?? false;
  }

  /** The time until `limit` allows the tenant another grant. */
  getRateLimitDelayMs(tenantId: string, limit: RateLimit | null, now: number): number {
    if (limit === null) return 0;
    const log = this.grantTimes.get(tenantId);
    const oldest = log && findGrantTime(log, limit.max);
    return oldest === undefined ? 0 : Math.max(0, oldest + limit.perMs - now);
  }

  applyPause({ tenantId, reason }: Pause): void {
    if (tenantId !== null && !this.isPaused(tenantId)) this.pausedTenantIds.add(tenantId);
    this.pauses.put(tenantId ?? WHOLE_POOL, { tenantId, reason });
  }

  applyResume(tenantId: string | null): void {
    if (tenantId !== null) this.pausedTenantIds.delete(tenantId);
    this.pauses.delete(tenantId ?? WHOLE_POOL);
    if (tenantId !== null) this.faults.clear(tenantId);
  }

  applyGrant(tenantId: string, limit: RateLimit, at: number): void {
    const log = this.grantTimes.get(tenantId) ?? { recent: [], levels: [] };
    recordGrant(log, limit, at);
    this.grantTimes.put(tenantId, log);
  }

  /** For a grant that was not used. One that has left the window no longer counts anyway. */
  refundGrant(tenantId: string, at: number): void {
    const log = this.grantTimes.get(tenantId);
    const index = log?.recent.lastIndexOf(at) ?? -1;
    if (index === -1) return;
    log!.recent.splice(index, 1);
    this.grantTimes.put(tenantId, log!);
  }

  applyThrottle({ tenantId, until, isBackoff = false, isOverBudget = false }: Throttle): void {
    this.clearThrottle(tenantId);
    const throttle = { tenantId, until, isBackoff, isOverBudget };
    this.throttles.put(tenantId, throttle);
    this.throttlesByExpiry.add(throttle);
  }

  clearThrottle(tenantId: string): void {
    const throttle = this.throttles.get(tenantId);
    if (throttle === undefined) return;
    this.throttles.delete(tenantId);
    this.throttlesByExpiry.delete(throttle);
  }
}
