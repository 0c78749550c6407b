// How long each running lease is expected to continue.
import { getExecutionOrThrow } from "../../../../projections/fold-leases.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Ring } from "../../../../projections/ring.ts";
import { ModelCache } from "./model-cache.ts";
import { getDeviationMs, getMeanMs, getRecentLoad } from "./recent-load.ts";

/** Its multiples are evenly spread modulo 1, for any number of them. */
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

/** A batch is one. */
export interface RunningLease {
  /** Undefined if its member takes no further work. */
  readonly ring: Ring | undefined;
  readonly remainingMs: number;
}

export interface RunningLeases {
  readonly inputCount: number;
  /** Each list is sorted by `remainingMs`. */
  readonly byRing: ReadonlyMap<Ring | undefined, readonly RunningLease[]>;
  readonly byTenant: ReadonlyMap<string, readonly RunningLease[]>;
}

/** How many of `maxSize` executions of a batch start within `maxBatchMs`. */
export function getBatchSize(maxSize: number, maxBatchMs: number, meanMs: number): number {
  return Math.max(1, Math.min(Math.floor(maxSize), Math.ceil(maxBatchMs / meanMs)));
}

/** A duration is a constant plus an exponential tail. The tail grows with the time by which the lease is overdue. */
function getRemainingMs(meanMs: number, deviationMs: number, elapsedMs: number, quantile: number): number {
  const tailMs = Math.max(Math.min(deviationMs, meanMs), elapsedMs - meanMs - 2 * deviationMs);
  return Math.max(0, meanMs - deviationMs - elapsedMs) - tailMs * Math.log(1 - quantile);
}

function predictRunningLeases(state: PoolState, now: number): RunningLeases {
  const recentLoad = getRecentLoad(state, now);
  const { byExpiry, batches } = state.leases;
  const leases = byExpiry
    .toArray()
    .filter((lease) => batches.isFirst(lease))
    .map((lease, index) => {
      const holder = state.members.table.get(lease.processKey);
      const execution = getExecutionOrThrow(state, lease);
      const durations = recentLoad.getDurations(execution, execution.pipeline);
      const batchSize = getBatchSize(
        batches.get(lease)?.length ?? 1,
        holder?.registration.maxBatchMs ?? 0,
        getMeanMs(durations),
      );
      const [meanMs, deviationMs] = [
        batchSize * getMeanMs(durations),
        Math.sqrt(batchSize) * getDeviationMs(durations),
      ];
      // Each lease gets another quantile, because the first of many ends much earlier than the average one.
      const quantile = 0.05 + 0.9 * ((0.5 + index * GOLDEN_RATIO) % 1);
      return {
        tenantId: lease.tenantId,
        ring: holder?.ring,
        remainingMs: getRemainingMs(meanMs, deviationMs, now - lease.grantedAt, quantile),
      };
    });
  leases.sort((a, b) => a.remainingMs - b.remainingMs);
  return {
    inputCount: byExpiry.size,
    byRing: Map.groupBy(leases, ({ ring }) => ring),
    byTenant: Map.groupBy(leases, ({ tenantId }) => tenantId),
  };
}

const cache = new ModelCache(predictRunningLeases);

export function getRunningLeases(state: PoolState, now: number): RunningLeases {
  return cache.get(state, now, state);
}
