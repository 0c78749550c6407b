// Computes a schedule's tick times.
import { assertDefined } from "../../../projections/invariant.ts";
import type { ScheduleDefinition } from "../../../projections/schedules.ts";
import { CronCalendar, DAY_MS, SECOND_MS } from "./cron-pattern.ts";
import { TimeZone } from "./time-zone.ts";

export type Timing = Pick<ScheduleDefinition, "cron" | "everyMs" | "timeZone">;

/** Longer than any change of offset, and shorter than half the time between two changes in any zone. */
const WINDOW_MS = DAY_MS + 3_600_000;
/**
 * A pattern such as `* * 2 25-31 3 +SUN` matches only local times that daylight saving time skips. The days of a year
 * repeat within 40 years, so a search that has met more transitions than this without a tick will never find one.
 */
const MAX_TRANSITIONS = 50;

/**
 * The earliest local time that can tick at `instant` or later, for a pattern of fixed times: the first that the clock
 * has not yet reached. That excludes a repeated hour, and includes a gap that ends at `instant`.
 */
function getFirstUnreachedTime(zone: TimeZone, instant: number): number {
  const localTime = instant + zone.getOffset(instant - SECOND_MS);
  const transition = zone.findTransition(instant - WINDOW_MS, instant);
  return transition === undefined
    ? localTime
    : Math.max(localTime, transition + zone.getOffset(transition - SECOND_MS));
}

/** Throws if `pattern` or `timeZone` is invalid. Each iteration searches one interval of constant offset. */
function findNextMatch(pattern: string, timeZone: string, after: number): number | undefined {
  const calendar = new CronCalendar(pattern);
  const zone = new TimeZone(timeZone);
  let from = (Math.floor(after / SECOND_MS) + 1) * SECOND_MS;
  for (let transitionCount = 0; transitionCount <= MAX_TRANSITIONS;) {
    const offset = zone.getOffset(from);
    const localMatch = calendar.findNext(calendar.isFixedTime ? getFirstUnreachedTime(zone, from) : from + offset);
    const match = localMatch === undefined ? Infinity : Math.max(from, localMatch - offset);
    const windowEnd = from + 2 * WINDOW_MS;
    const transition = zone.findTransition(from, Math.min(match, windowEnd));
    if (transition !== undefined) {
      from = transition;
      transitionCount += 1;
    } else if (match <= windowEnd) return match;
    else if (match === Infinity) return undefined;
    // The offset at `match` may be another, so the search resumes shortly before it.
    else from = match - WINDOW_MS;
  }
  return undefined;
}

/** The first tick later than `after`. An interval stays aligned to `anchor`, so delays do not accumulate. */
export function findNextTick(
  { cron, everyMs, timeZone = "UTC" }: Timing,
  after: number,
  anchor: number,
): number | undefined {
  if (everyMs === undefined) return findNextMatch(assertDefined(cron, "cron pattern", { timeZone }), timeZone, after);
  return anchor + (Math.floor((after - anchor) / everyMs) + 1) * everyMs;
}
