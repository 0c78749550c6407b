// The estimated start of a queued execution. docs/guides/estimates.md describes the method.
import type { Execution } from "../../../../projections/executions.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import { compareQueueItems } from "../../../../projections/queue-item.ts";
import type { RingEntry } from "../../../../projections/ring.ts";
import { compareStrings } from "../../../platform/collections/ranked-list.ts";
import { getRingFraction, getSlotsPerTenant, isSuspended } from "./flows.ts";
import { getMeanMs, getRecentLoad } from "./recent-load.ts";
import { getRingModel } from "./ring-model.ts";
import type { WorkAhead } from "./ring-model.ts";
import { getThrottleWaitMs } from "./throttle-wait.ts";

/** Bounds the models that one `execution` query builds, however many kinds of member take the pipeline. */
const MAX_MODELED_RINGS = 4;
/** Of a tenant's pipeline queues. Each takes a binary search for every entry of a page. */
const MAX_RANKED_QUEUES = 16;
/** The last time with a four-digit year. */
const MAX_TIME = Date.parse("9999-12-31T23:59:59.999Z");

function getWorkAhead(
  state: PoolState,
  now: number,
  entry: RingEntry,
  execution: Execution,
  position: number,
): WorkAhead {
  const { ring, pipelineQueues } = entry;
  const recentLoad = getRecentLoad(state, now);
  const firstUnranked = pipelineQueues.at(MAX_RANKED_QUEUES);
  if (firstUnranked !== undefined && compareQueueItems(firstUnranked.items.first()!, execution) < 0) {
    const itemCount = (position - 1) * getRingFraction(state, ring, execution.pipeline);
    return { itemCount, workMs: itemCount * getMeanMs(recentLoad.getDurations(execution)) };
  }
  let [itemCount, workMs] = [0, 0];
  for (let index = 0; index < Math.min(pipelineQueues.size, MAX_RANKED_QUEUES); index += 1) {
    const { pipeline, items } = pipelineQueues.at(index)!;
    const ringItemCount = items.getRank(execution) * getRingFraction(state, ring, pipeline);
    itemCount += ringItemCount;
    workMs += ringItemCount * getMeanMs(recentLoad.getDurations(execution, pipeline));
  }
  return { itemCount, workMs };
}

/** The first are those that run most of the pipeline's executions. */
function selectEntries(entries: readonly RingEntry[]): readonly RingEntry[] {
  if (entries.length <= MAX_MODELED_RINGS) return entries;
  return entries
    .toSorted(({ ring: a }, { ring: b }) => getSlotsPerTenant(b) - getSlotsPerTenant(a) || compareStrings(a.key, b.key))
    .slice(0, MAX_MODELED_RINGS);
}

/** In epoch milliseconds, and never before `now`. Undefined if `execution` is not queued, or if there is no basis. */
export function estimateStartTime(
  state: PoolState,
  now: number,
  execution: Execution,
  positionInTenant: number,
): number | undefined {
  const { tenantId, pipeline, status } = execution;
  if (status !== "queued" || state.workloads.table.size === 0) return undefined;
  const { isRouted, ringEntries } = state.queue.getPipelineQueueOrThrow(execution);
  if (!isRouted || state.throttling.isPaused(null) || isSuspended(state, tenantId)) return undefined;

  let [shortestMs, rateSum, fractionSum, itemCount] = [Infinity, 0, 0, 0];
  for (const entry of selectEntries(ringEntries)) {
    const ahead = getWorkAhead(state, now, entry, execution, positionInTenant);
    const waitMs = getRingModel(state, now, entry.ring).getWaitMs(entry, ahead);
    const fraction = getRingFraction(state, entry.ring, pipeline);
    shortestMs = Math.min(shortestMs, waitMs);
    rateSum += fraction / waitMs;
    fractionSum += fraction;
    itemCount += ahead.itemCount;
  }
  // The first ring to reach the tenant takes its first execution. For later ones, the rings' rates add up.
  const ringWaitMs = itemCount === 0 ? shortestMs : fractionSum / rateSum;
  const waitMs = Math.max(ringWaitMs, getThrottleWaitMs(state, now, tenantId, Math.round(itemCount / fractionSum)));
  return Math.min(MAX_TIME, now + Math.round(waitMs));
}
