import { ACTIVITY_RANGES, createActivityCounts } from "../../../projections/activity.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { ActivityBucket, ActivityInfo } from "../../protocol/monitoring.ts";
import { formatIsoTime } from "./page.ts";

/** The last bucket is the one that contains `now`. */
export function getActivity(
  { activity }: PoolState,
  now: number,
  rangeName: keyof typeof ACTIVITY_RANGES = "hour",
): ActivityInfo {
  const range = ACTIVITY_RANGES[rangeName];
  const { bucketMs, bucketCount } = range;
  const firstAt = now - (now % bucketMs) - (bucketCount - 1) * bucketMs;
  const gaps = activity.listGaps();
  const buckets: ActivityBucket[] = [];
  for (let startAt = firstAt; startAt <= now; startAt += bucketMs) {
    const endAt = Math.min(startAt + bucketMs, now);
    let coveredMs = endAt - startAt;
    for (const [since, until] of gaps) coveredMs -= Math.max(0, Math.min(endAt, until) - Math.max(startAt, since));
    const row = activity.getBucket(range, startAt);
    if (coveredMs === 0 && row === undefined) continue;
    const { startAt: _, ...counts } = row ?? { startAt, ...createActivityCounts() };
    buckets.push({ startUtc: formatIsoTime(startAt), coveredMs, ...counts });
  }
  return { sinceUtc: formatIsoTime(firstAt), untilUtc: formatIsoTime(now), bucketMs, buckets };
}
