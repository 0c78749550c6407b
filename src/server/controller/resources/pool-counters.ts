// One controller's counters for one pool. They are plain numbers, because the loop updates them on every commit.
import type { LeaseEndEvent } from "../../../../projections/fold-leases.ts";
import type { EventType } from "../../../events/catalog.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import type { ErrorCode } from "../../../protocol/errors.ts";
import type { MaintenanceProgress } from "../../../protocol/results.ts";

/** From a local disk's sync time to beyond the write timeout of a remote ledger. */
export const COMMIT_BUCKETS_MS = [0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1_000, 5_000, Infinity];

export class PoolCounters {
  readonly eventCounts = new Map<EventType, number>();
  /**
   * This and the next three fields cover execution leases only. Container leases can last months, and would dominate.
   */
  readonly leaseOutcomes: Record<LeaseEndEvent["data"]["outcome"], number> = {
    completed: 0,
    failed: 0,
    cancelled: 0,
    returned: 0,
    refused: 0,
    expired: 0,
    lost: 0,
  };
  waitedMs = 0;
  heldMs = 0;
  workMs = 0;
  readonly rejections = new Map<ErrorCode, number>();
  /** The number of commits in each bucket, not cumulative. */
  readonly commits = COMMIT_BUCKETS_MS.map(() => 0);
  commitMs = 0;
  /** The last event that is in the pool's JetStream stream. Undefined without the relay. */
  relayedPosition: number | undefined;
  /** The duration of snapshots and removals. */
  maintenanceMs = 0;
  /** Undefined between maintenance jobs. */
  maintenanceProgress: MaintenanceProgress | undefined;

  recordCommit(events: readonly DomainEvent[], durationMs: number): void {
    this.commits[COMMIT_BUCKETS_MS.findIndex((bound) => durationMs <= bound)]! += 1;
    this.commitMs += durationMs;
    for (const event of events) this.#countEvent(event);
  }

  recordRejection(code: ErrorCode, count = 1): void {
    this.rejections.set(code, (this.rejections.get(code) ?? 0) + count);
  }

  #countEvent({ type, data }: DomainEvent): void {
    this.eventCounts.set(type, (this.eventCounts.get(type) ?? 0) + 1);
    if ((type !== "LeaseReleased" && type !== "LeaseExpired" && type !== "LeaseLost") || data.executionId === null)
      return;
    this.leaseOutcomes[data.outcome] += 1;
    this.waitedMs += data.waitedMs;
    this.heldMs += data.heldMs;
    this.workMs += data.workMs;
  }
}
