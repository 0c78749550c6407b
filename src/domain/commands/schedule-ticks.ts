// Fires due schedules. A tick, its execution and the next tick time are in one commit, so no tick fires twice. Of
// consecutive skips for one reason, only the first is an event; the rest are counted.
import { isFinished } from "../../../projections/executions.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { Schedule, ScheduleDefinition, TickState } from "../../../projections/schedules.ts";
import { Rejection } from "../../protocol/errors.ts";
import { checkCapacity } from "./capacity.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNewWork, enqueueExecution } from "./submit.ts";
import type { CheckedWork } from "./submit.ts";
import { findNextTick } from "./ticks.ts";

/** After this many consecutive skips, a schedule is checked at most once per `SKIP_CHECK_MS`. */
const SKIPS_BEFORE_BACKOFF = 10;
const SKIP_CHECK_MS = 1_000;
/** Cron ticks are counted individually, so the count for one interval is capped. */
const MAX_COUNTED_CRON_TICKS = 100;

/** The first tick after `after`. Its jitter ends before the following tick, or the two could be reordered. */
export function planTick(
  { random }: CommandContext,
  definition: ScheduleDefinition,
  after: number,
  anchor: number,
): TickState["next"] {
  const tickAt = findNextTick(definition, after, anchor);
  if (tickAt === undefined) return null;
  const { jitterMs = 0 } = definition;
  const intervalMs = jitterMs === 0 ? 0 : (findNextTick(definition, tickAt, tickAt) ?? Infinity) - tickAt;
  return { tickAt, dueAt: tickAt + Math.floor(random.fraction() * Math.min(jitterMs, intervalMs)) };
}

/** The ticks from `firstAt` through `untilAt`: how many there are, and the time of the last. */
function countTicks(definition: ScheduleDefinition, firstAt: number, untilAt: number): [count: number, lastAt: number] {
  const { everyMs } = definition;
  if (everyMs !== undefined) {
    const furtherCount = Math.floor((untilAt - firstAt) / everyMs);
    return [furtherCount + 1, firstAt + furtherCount * everyMs];
  }
  let [count, lastAt] = [1, firstAt];
  for (; count < MAX_COUNTED_CRON_TICKS; count += 1) {
    const tickAt = findNextTick(definition, lastAt, lastAt) ?? Infinity;
    if (tickAt > untilAt) break;
    lastAt = tickAt;
  }
  return [count, lastAt];
}

/** Counts the ticks through `untilAt` as skipped. Returns false if no tick follows them, which requires an event. */
function skipTicks(context: CommandContext, schedule: Schedule, untilAt: number): boolean {
  const { state, now } = context;
  const before = state.schedules.getTickState(schedule);
  const { tickAt } = assertDefined(before.next, "next tick", schedule.definition);
  const [count, lastTickAt] = countTicks(schedule.definition, tickAt, untilAt);
  const next = planTick(context, schedule.definition, untilAt, lastTickAt);
  if (next === null) return false;
  const skippedCount = before.skippedCount + count;
  const checkAt = Math.max(next.dueAt, skippedCount < SKIPS_BEFORE_BACKOFF ? 0 : now + SKIP_CHECK_MS);
  state.schedules.countSkips(schedule, { next, lastTickAt, skippedCount, checkAt });
  return true;
}

/** The work that the tick submits, without its input, or why it is skipped. */
function checkTick(
  context: CommandContext,
  { definition, inputBytes, lastExecutionId }: Schedule,
): CheckedWork | string {
  const { state } = context;
  const { tenantId, overlap, submit } = definition;
  const last = overlap || lastExecutionId === undefined ? undefined : state.executions.get(tenantId, lastExecutionId);
  if (last !== undefined && !isFinished(last.status)) return "unfinished";
  const checked = checkNewWork(state, tenantId, context.random.id(), submit, []);
  if (checked instanceof Rejection) return checked.code;
  return (checked.isNew && checkCapacity(context, tenantId, { executionCount: 1, inputBytes })?.code) || checked;
}

export function fireTick(context: CommandContext, schedule: Schedule): void {
  const { state, now } = context;
  const { definition, lastSkipped } = schedule;
  const { tenantId, scheduleId } = definition;
  const { next: due, skippedCount } = state.schedules.getTickState(schedule);
  const { tickAt, dueAt } = assertDefined(due, "next tick", definition);
  // If the previous leader was active after this tick and recorded nothing, it counted a skip.
  const { previousEventAt } = assertDefined(state.settings.election, "election", state.progress);
  if (lastSkipped !== undefined && dueAt < previousEventAt && skipTicks(context, schedule, previousEventAt)) return;
  const checked = checkTick(context, schedule);
  if (checked === lastSkipped && skipTicks(context, schedule, now)) return;

  const isSkipped = typeof checked === "string";
  const submitted = isSkipped
    ? undefined
    : enqueueExecution(context, tenantId, {
        ...checked,
        input: state.schedules.getInput(schedule),
        tick: { scheduleId, tickAt },
      });
  // A tick that is late by a whole interval replaces all ticks missed during the outage.
  const following = planTick(context, definition, tickAt, tickAt);
  const isAfterOutage = following !== null && now - dueAt >= following.tickAt - tickAt;
  context.emit({
    type: "ScheduleTicked",
    data: {
      tenantId,
      scheduleId,
      tickAt,
      executionId: submitted?.executionId ?? null,
      skipped: isSkipped ? checked : undefined,
      skippedBefore: skippedCount || undefined,
      next: isAfterOutage ? planTick(context, definition, now, tickAt) : following,
    },
  });
}
