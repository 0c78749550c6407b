// What the recent workloads predict: how long an execution takes, and which tenants keep submitting.
import { getArrivalRate } from "../../../../projections/arrivals.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import { NO_POOL_KEY } from "../../../../projections/queue.ts";
import { findPipelineWindow } from "../../../../projections/workloads.ts";
import type { DurationWindow, Workload, Workloads } from "../../../../projections/workloads.ts";
import { ModelCache } from "./model-cache.ts";

/** Durations are recorded in whole milliseconds, and a mean of 0 would make every rate infinite. */
const MIN_MEAN_MS = 0.05;

export type DurationSums = Pick<DurationWindow, "sampleCount" | "sumMs" | "squareSum">;

export function getMeanMs({ sumMs, sampleCount }: DurationSums): number {
  return Math.max(MIN_MEAN_MS, sumMs / sampleCount);
}

export function getDeviationMs(sums: DurationSums): number {
  return Math.sqrt(Math.max(0, sums.squareSum / sums.sampleCount - getMeanMs(sums) ** 2));
}

function createSums(): DurationSums {
  return { sampleCount: 0, sumMs: 0, squareSum: 0 };
}

function addSums(total: DurationSums, { sampleCount, sumMs, squareSum }: DurationSums): void {
  total.sampleCount += sampleCount;
  total.sumMs += sumMs;
  total.squareSum += squareSum;
}

export class RecentLoad {
  readonly inputCount: number;
  readonly #workloads: Workloads;
  readonly #poolSums = createSums();
  readonly #byPoolKey = new Map<string, { sums: DurationSums; submitting: Workload[] }>();

  /** The pool must have a workload. */
  constructor({ workloads }: PoolState, now: number) {
    this.#workloads = workloads;
    this.inputCount = workloads.table.size;
    for (const workload of workloads.table.values()) {
      const group = this.#byPoolKey.getOrInsertComputed(workload.poolKey, () => ({
        sums: createSums(),
        submitting: [],
      }));
      addSums(group.sums, workload.durations);
      addSums(this.#poolSums, workload.durations);
      if (getArrivalRate(workload.arrivals, now) > 0) group.submitting.push(workload);
    }
  }

  /**
   * Falls back to the tenant's other pipelines, then to the pool key, then to the pool. Other tenants' durations are never
   * selected by `pipeline`, or a tenant could probe which pipelines they run.
   */
  getDurations(ref: { tenantId: string; poolKey?: string | undefined }, pipeline?: string): DurationSums {
    const workload = this.#workloads.get(ref);
    if (workload === undefined) return this.#byPoolKey.get(ref.poolKey ?? NO_POOL_KEY)?.sums ?? this.#poolSums;
    return (pipeline === undefined ? undefined : findPipelineWindow(workload, pipeline)) ?? workload.durations;
  }

  listSubmitting(poolKey: string): readonly Workload[] {
    return this.#byPoolKey.get(poolKey)?.submitting ?? [];
  }
}

const cache = new ModelCache((state, now) => new RecentLoad(state, now));

export function getRecentLoad(state: PoolState, now: number): RecentLoad {
  return cache.get(state, now, state);
}
