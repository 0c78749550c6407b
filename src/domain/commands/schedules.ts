// Creating, changing, pausing and removing schedules.
import { measureInput } from "../../../projections/footprints.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { Schedule, ScheduleDefinition, ScheduleRef } from "../../../projections/schedules.ts";
import type { EventData } from "../../events/catalog.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { Request, Result } from "../../protocol/operations.ts";
import { checkCapacity, checkMemory } from "./capacity.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNotErasing } from "./erasure-checks.ts";
import { planTick } from "./schedule-ticks.ts";
import { checkNewWork, isSameJson } from "./submit.ts";
import { findNextTick } from "./ticks.ts";
import type { Timing } from "./ticks.ts";
import { TimeZone } from "./time-zone.ts";

function checkTiming(
  { cron, everyMs, timeZone, jitterMs = 0 }: ScheduleDefinition,
  now: number,
): Rejection | undefined {
  const reject = (message: string): Rejection => new Rejection("invalid_request", message);
  if ((cron === undefined) === (everyMs === undefined)) return reject("cron, everyMs: specify exactly one of them");
  if (everyMs !== undefined) {
    if (timeZone !== undefined) return reject("timeZone: is valid only with cron, not with everyMs");
    return jitterMs > everyMs ? reject("jitterMs: must be at most everyMs") : undefined;
  }
  try {
    new TimeZone(timeZone ?? "UTC").getOffset(now);
  } catch {
    return reject(`timeZone: ${quoteValue(timeZone ?? "UTC")} is unknown; use an IANA name such as Europe/Berlin`);
  }
  try {
    return findNextTick({ cron, timeZone }, now, now) === undefined
      ? reject("cron: matches no future time")
      : undefined;
  } catch (error) {
    return reject(`cron: ${quoteValue((error as Error).message.replace(/^CronPattern: /, ""))}`);
  }
}

function isSameTiming(a: Timing, b: Timing): boolean {
  return a.cron === b.cron && a.everyMs === b.everyMs && a.timeZone === b.timeZone;
}

export function ensureSchedule(context: CommandContext, request: Request<"ensureSchedule">): Schedule | Rejection {
  const { state, now } = context;
  const { tenantId, scheduleId, cron, everyMs, timeZone, jitterMs, overlap = false } = request;
  const { input: _input, ...submit } = request.submit;
  const definition = { tenantId, scheduleId, cron, everyMs, timeZone, jitterMs, overlap, submit };
  const checked = checkTiming(definition, now) ?? checkNewWork(state, tenantId, "", request.submit, ["submit"]);
  if (checked instanceof Rejection) return checked;

  // Services ensure their schedules at every start, which must neither move nor repeat a tick.
  const existing = state.schedules.get(request);
  const isSame = existing !== undefined && isSameJson(JSON.stringify(existing.definition), JSON.stringify(definition));
  if (isSame && isSameJson(state.schedules.getInput(existing), checked.input)) return existing;
  const inputBytes = measureInput(checked.input) - (existing?.inputBytes ?? 0);
  const isGrowing = JSON.stringify(definition).length > (existing ? JSON.stringify(existing.definition).length : 0);
  const rejection =
    checkCapacity(context, tenantId, { executionCount: 0, inputBytes }) ??
    (isGrowing ? checkMemory(context, tenantId) : undefined);
  if (rejection !== undefined) return rejection;
  const isTimingUnchanged = existing !== undefined && isSameTiming(existing.definition, definition);
  const next = isTimingUnchanged
    ? state.schedules.getTickState(existing).next
    : planTick(context, definition, now, now);
  context.reserve(1, checked.input);
  context.emit({ type: "ScheduleEnsured", data: { ...definition, next }, payload: checked.input });
  return assertDefined(state.schedules.get(request), "schedule", request);
}

export function removeSchedule(context: CommandContext, request: Request<"removeSchedule">): Result<"removeSchedule"> {
  const { tenantId, scheduleId } = request;
  if (context.state.schedules.get(request) === undefined) return "not_found";
  context.emit({ type: "ScheduleRemoved", data: { tenantId, scheduleId } });
  return "removed";
}

function rejectUnknownSchedule({ tenantId, scheduleId }: ScheduleRef): Rejection {
  return new Rejection(
    "not_found",
    `scheduleId: tenant ${quoteValue(tenantId)} has no schedule ${quoteValue(scheduleId)}`,
  );
}

export function pauseSchedule(
  context: CommandContext,
  data: EventData<"SchedulePaused">,
  payload: string | undefined,
): Rejection | undefined {
  const ref = { tenantId: data.tenantId, scheduleId: data.scheduleId };
  const schedule = context.state.schedules.get(ref);
  if (schedule === undefined) return rejectUnknownSchedule(ref);
  const rejection = checkNotErasing(context.state, ref.tenantId);
  if (rejection !== undefined || schedule.isPausedByOperator || (schedule.isPaused && !data.isByOperator))
    return rejection;
  // An operator's pause replaces the tenant's, which the tenant could end.
  resumeSchedule(context, ref);
  context.emit({ type: "SchedulePaused", data, payload });
  return undefined;
}

export function resumeSchedule(context: CommandContext, ref: ScheduleRef): Rejection | undefined {
  const { state, now } = context;
  const schedule = state.schedules.get(ref);
  if (schedule === undefined) return rejectUnknownSchedule(ref);
  if (!schedule.isPaused) return undefined;
  const { definition, next: planned } = schedule;
  const next = planned === null || planned.dueAt > now ? planned : planTick(context, definition, now, planned.tickAt);
  context.emit({ type: "ScheduleResumed", data: { ...ref, next } });
  return undefined;
}
