// A schedule fires its announced tick once, and neither before it is due nor during a pause. After a skip it may fire a
// later tick, because further skips are only counted. An execution names only the tick that submitted it.
import type { EventData } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

type ScheduleRef = EventData<"ScheduleRemoved">;

interface TrackedSchedule {
  next: EventData<"ScheduleEnsured">["next"];
  lastTickAt: number;
  isSkipping: boolean;
  isPaused: boolean;
  /** The submit that names a tick whose own event has not followed yet. */
  submit?: EventData<"ExecutionQueued"> | undefined;
}

function formatSchedule({ tenantId, scheduleId }: ScheduleRef): string {
  return `schedule ${quoteId(scheduleId)} of tenant ${quoteId(tenantId)}`;
}

export class TickChecker {
  readonly #schedules = new Map<string, TrackedSchedule>();

  restore(rows: SnapshotRows): void {
    for (const { definition, next, lastTickAt = 0, lastSkipped, isPaused = false } of rows.list("schedules"))
      this.#schedules.set(formatSchedule(definition), {
        next,
        lastTickAt,
        isSkipping: lastSkipped !== undefined,
        isPaused,
      });
  }

  onEnsured(data: EventData<"ScheduleEnsured">): void {
    const created = { next: null, lastTickAt: 0, isSkipping: false, isPaused: false };
    this.#schedules.getOrInsert(formatSchedule(data), created).next = data.next;
  }

  onRemoved(ref: ScheduleRef): void {
    this.#schedules.delete(formatSchedule(ref));
  }

  onPaused(ref: ScheduleRef): void {
    this.#expectSchedule(ref, false).isPaused = true;
  }

  onResumed(data: EventData<"ScheduleResumed">, at: number): void {
    const { next } = data;
    const schedule = this.#expectSchedule(data, true);
    if (next !== null && next.dueAt <= at)
      fail("one-tick", `${formatSchedule(data)} resumes with tick ${next.tickAt}, which was due during its pause`);
    schedule.next = next;
    schedule.isPaused = false;
  }

  onSubmitted(data: EventData<"ExecutionQueued">, at: number): void {
    const { tenantId, scheduleId, tickAt = 0 } = data;
    if (scheduleId === undefined) return;
    const schedule = this.#expectDue({ tenantId, scheduleId }, tickAt, at);
    if (schedule.submit !== undefined) fail("one-tick", `tick ${tickAt} submits a second execution`);
    schedule.submit = data;
  }

  onTicked(data: EventData<"ScheduleTicked">, at: number): void {
    const { tickAt } = data;
    const schedule = this.#expectDue(data, tickAt, at);
    const { submit } = schedule;
    if (submit !== undefined && (submit.executionId !== data.executionId || submit.tickAt !== tickAt))
      fail("one-tick", `execution ${quoteId(submit.executionId)} names a tick that did not submit it`);
    schedule.next = data.next;
    schedule.lastTickAt = tickAt;
    schedule.isSkipping = data.skipped !== undefined;
    schedule.submit = undefined;
  }

  #expectSchedule(ref: ScheduleRef, isPaused: boolean): TrackedSchedule {
    const key = formatSchedule(ref);
    const schedule = this.#schedules.get(key) ?? fail("one-tick", `there is no ${key}`);
    return schedule.isPaused === isPaused ? schedule : fail("one-tick", `${key} is ${isPaused ? "not " : ""}paused`);
  }

  #expectDue(ref: ScheduleRef, tickAt: number, at: number): TrackedSchedule {
    const schedule = this.#expectSchedule(ref, false);
    const { next, lastTickAt, isSkipping } = schedule;
    if (tickAt <= lastTickAt)
      fail("one-tick", `${formatSchedule(ref)} has fired tick ${tickAt}, or a later one, already`);
    const isAnnounced = next?.tickAt === tickAt && at >= next.dueAt;
    const isAfterSkips = isSkipping && next !== null && tickAt > next.tickAt && at >= tickAt;
    return isAnnounced || isAfterSkips
      ? schedule
      : fail("one-tick", `tick ${tickAt} of ${formatSchedule(ref)} is not due`);
  }
}
