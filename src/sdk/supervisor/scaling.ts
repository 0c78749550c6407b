// The scale-up policy, as pure functions.
import type { Demand } from "../../protocol/results.ts";
import type { Capabilities } from "./messages.ts";
import type { Settings } from "./settings.ts";

/** Executions or containers that wait for a process of this role. */
export function countWaiting({ role }: Capabilities, demand: Demand): number {
  return role === "member" ? demand.queued : demand.unassignedContainers;
}

/** At most doubles `activeCount`, because the active processes may clear a burst before new ones have loaded. */
export function computeScaleUpCount(
  settings: Pick<Settings, "scaleUpQueued" | "scaleUpWaitMs">,
  capabilities: Capabilities,
  demand: Demand,
  activeCount: number,
): number {
  const waitingCount = countWaiting(capabilities, demand);
  if (waitingCount === 0) return 0;
  const neededCount = Math.max(1, Math.ceil(waitingCount / capabilities.concurrency));
  const isUrgent =
    capabilities.role === "worker" || activeCount === 0 || demand.longestWaitMs >= settings.scaleUpWaitMs;
  const depthLimit = isUrgent ? Infinity : Math.floor(waitingCount / settings.scaleUpQueued);
  return Math.min(neededCount, depthLimit, Math.max(1, activeCount));
}
