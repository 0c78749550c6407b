// The grant times of a rate-limited tenant. Those in the current window are exact. Older ones are kept as an
// exponential histogram, so that a limit with a longer window also counts the grants from before it was set.
import type { RateLimit } from "../src/events/catalog.ts";

const BUCKETS_PER_LEVEL = 20;
/** Full levels hold (BUCKETS_PER_LEVEL - 1) * (2 ** LEVEL_COUNT - 1) grants, more than the largest `max`. */
const LEVEL_COUNT = 10;

export interface GrantLog {
  /** Oldest first. */
  readonly recent: number[];
  /** Each entry of `levels[k]` is the latest time of 2 ** k consecutive grants. Oldest first; higher levels are older. */
  readonly levels: number[][];
}

function addBucket(levels: number[][], levelIndex: number, at: number): void {
  const level = (levels[levelIndex] ??= []);
  if (level.push(at) <= BUCKETS_PER_LEVEL) return;
  const [, mergedAt] = level.splice(0, 2);
  if (levelIndex + 1 < LEVEL_COUNT) addBucket(levels, levelIndex + 1, mergedAt!);
}

export function recordGrant({ recent, levels }: GrantLog, { max, perMs }: RateLimit, at: number): void {
  recent.push(at);
  while (recent.length > max || recent[0]! + perMs <= at) addBucket(levels, 0, recent.shift()!);
}

/** The time of the `count`th most recent grant. A merged bucket rounds it up, so a limit is never exceeded. */
export function findGrantTime({ recent, levels }: GrantLog, count: number): number | undefined {
  if (count <= recent.length) return recent.at(-count);
  let remainingCount = count - recent.length;
  for (const [levelIndex, level] of levels.entries()) {
    const bucketCount = Math.ceil(remainingCount / 2 ** levelIndex);
    if (bucketCount <= level.length) return level.at(-bucketCount);
    remainingCount -= level.length * 2 ** levelIndex;
  }
  return undefined;
}
