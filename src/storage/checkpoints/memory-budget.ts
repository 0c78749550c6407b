// How a controller divides its heap among the states of its pools, led or followed, and among their tenants.
import { getHeapStatistics } from "node:v8";
import type { Footprints } from "../../../projections/footprints.ts";
import { MAX_QUEUE_CACHE_BYTES } from "../../../projections/pool-state.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { MemoryCheck } from "../../domain/commands/command-context.ts";
import type { Cancel } from "../../platform/clock.ts";

const MIB = 1024 * 1024;
/** V8's heap limit includes three semi-spaces, which hold only short-lived objects. */
const YOUNG_GENERATION_BYTES = 96 * MIB;
/** Heap usage of a controller without pools. */
const BASELINE_BYTES = 32 * MIB;
/**
 * Fraction of the heap above `BASELINE_BYTES` for pool state. The rest is for requests, commits, checkpoints and
 * garbage.
 */
const STATE_SHARE = 0.45;
/** Accepted executions grow when they are requeued, so they may exceed the limit for new ones by this factor. */
const REQUEUE_RATIO = 1.15;
const CACHE_SHARE = 1 / 24;
/**
 * Also a fraction of the heap above `BASELINE_BYTES`. Changes are in the heap up to four times while they are saved, and
 * twice the limit accumulates during a slow save.
 */
const UNSAVED_SHARE = 1 / 48;
const MIN_UNSAVED_BYTES = MIB / 2;
const MAX_UNSAVED_BYTES = 64 * MIB;

/** What `--max-old-space-size` sets, or its default on this machine. */
export function getHeapLimitBytes(): number {
  const { heap_size_limit: limitBytes } = getHeapStatistics();
  return Math.max(limitBytes - YOUNG_GENERATION_BYTES, limitBytes / 3);
}

/**
 * A tenant may grow while it uses less than the free space. So the largest tenant is rejected first, a single tenant
 * gets half, and space remains for a new tenant however many are at their limit.
 *
 * Leased work is not counted, and its requeue cannot be rejected, so it can take a tenant far above half. That excess is
 * bounded by the members' slots, and is charged to no other tenant.
 */
export class MemoryBudget implements MemoryCheck {
  readonly limitBytes: number;
  readonly #maxUnsavedBytes: number;
  readonly #cacheBytes: number;
  readonly #states = new Set<PoolState>();
  /** The tenants that requeued work has taken above half of the limit. Entries are removed lazily. */
  readonly #oversizedTenantIds = new Set<string>();
  #stateBytes = 0;
  #unsavedBytes = 0;

  constructor(heapBytes: number) {
    this.limitBytes = Math.floor(STATE_SHARE * (heapBytes - BASELINE_BYTES));
    const unsavedBytes = UNSAVED_SHARE * (heapBytes - BASELINE_BYTES);
    this.#maxUnsavedBytes = Math.min(Math.max(unsavedBytes, MIN_UNSAVED_BYTES), MAX_UNSAVED_BYTES);
    this.#cacheBytes = CACHE_SHARE * heapBytes;
  }

  /** Includes unsaved changes that accumulate while a store cannot be written. */
  get usedBytes(): number {
    return this.#stateBytes + Math.max(0, this.#unsavedBytes - 3 * this.#maxUnsavedBytes);
  }

  /** Limit of one pool's cache of queued executions that are also in its store. */
  get cacheLimitBytes(): number {
    return Math.min(this.#cacheBytes / Math.max(1, this.#states.size), MAX_QUEUE_CACHE_BYTES);
  }

  track(state: PoolState): Cancel {
    const { footprints } = state;
    this.#states.add(state);
    this.#stateBytes += footprints.heapBytes;
    for (const tenantId of footprints.listTenantIds()) this.#recordGrowth(footprints, tenantId);
    footprints.onChange = (tenantId, bytes) => {
      this.#stateBytes += bytes;
      if (bytes > 0) this.#recordGrowth(footprints, tenantId);
    };
    return () => {
      if (this.#states.delete(state)) this.#stateBytes -= footprints.heapBytes;
      footprints.onChange = undefined;
    };
  }

  addUnsaved(bytes: number): void {
    this.#unsavedBytes += bytes;
  }

  /** At 1 or more, a pool with `poolBytes` unsaved must save. Returns 0 for a pool below the average. */
  getUnsavedRatio(poolBytes: number): number {
    const isAboveAverage = poolBytes * Math.max(1, this.#states.size) >= this.#unsavedBytes;
    return isAboveAverage ? this.#unsavedBytes / this.#maxUnsavedBytes : 0;
  }

  admits(tenantId: string): boolean {
    const freeBytes = this.limitBytes - this.usedBytes;
    if (this.#stateBytes < freeBytes) return true;
    const { heapBytes, requeuedBytes, totalRequeuedBytes } = this.#sumFootprints(tenantId);
    // Other tenants' requeued work is charged to the headroom above the limit first, so that it does not block this one.
    const headroomBytes = (REQUEUE_RATIO - 1) * this.limitBytes + this.#sumExcessOfOthers(tenantId);
    return heapBytes < freeBytes + Math.min(totalRequeuedBytes - requeuedBytes, headroomBytes);
  }

  admitsRequeue(tenantId: string): boolean {
    const freeBytes = REQUEUE_RATIO * this.limitBytes - this.usedBytes;
    if (this.#stateBytes < freeBytes) return true;
    const { requeuedBytes } = this.#sumFootprints(tenantId);
    // Without requeued work, a tenant's next execution is what frees its memory.
    return requeuedBytes === 0 || requeuedBytes < freeBytes + this.#sumExcessOfOthers(tenantId);
  }

  #recordGrowth(footprints: Footprints, tenantId: string): void {
    if (this.#stateBytes <= this.limitBytes / 2 || footprints.get(tenantId).requeuedBytes === 0) return;
    if (this.#getExcessBytes(tenantId) > 0) this.#oversizedTenantIds.add(tenantId);
  }

  /** The tenant's requeued work above half of the limit. Not positive if it has none. */
  #getExcessBytes(tenantId: string): number {
    const { heapBytes, requeuedBytes } = this.#sumFootprints(tenantId);
    return Math.min(requeuedBytes, heapBytes - this.limitBytes / 2);
  }

  #sumExcessOfOthers(tenantId: string): number {
    let totalBytes = 0;
    for (const otherId of this.#oversizedTenantIds) {
      if (otherId === tenantId) continue;
      const excessBytes = this.#getExcessBytes(otherId);
      if (excessBytes > 0) totalBytes += excessBytes;
      else this.#oversizedTenantIds.delete(otherId);
    }
    return totalBytes;
  }

  #sumFootprints(tenantId: string): Record<"heapBytes" | "requeuedBytes" | "totalRequeuedBytes", number> {
    const sums = { heapBytes: 0, requeuedBytes: 0, totalRequeuedBytes: 0 };
    for (const { footprints } of this.#states) {
      const footprint = footprints.get(tenantId);
      sums.heapBytes += footprint.heapBytes;
      sums.requeuedBytes += footprint.requeuedBytes;
      sums.totalRequeuedBytes += footprints.requeuedBytes;
    }
    return sums;
  }
}
