import type { EventData } from "../src/events/catalog.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { DueQueue } from "./due-queue.ts";
import { measureInput, measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import { assertDefined } from "./invariant.ts";
import type { Payloads } from "./payloads.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Heap size of a schedule with its index entries, excluding strings. */
const SCHEDULE_BYTES = 1_024;

export type ScheduleDefinition = Omit<EventData<"ScheduleEnsured">, "next">;

export interface TickState {
  /** Null where the pattern has no further match. */
  readonly next: EventData<"ScheduleEnsured">["next"];
  readonly lastTickAt: number | undefined;
  /** The number of consecutive skipped ticks, up to the last tick. */
  readonly skippedCount: number;
}

export interface Schedule extends TickState {
  readonly key: string;
  readonly definition: ScheduleDefinition;
  /** The input of each execution that it submits. */
  readonly inputPosition: number | undefined;
  readonly inputBytes: number;
  readonly lastSkipped: string | undefined;
  readonly lastExecutionId: string | undefined;
  /** A paused schedule keeps `next`, to which its ticks are aligned when it is resumed. */
  readonly isPaused: true | undefined;
  /** Only an operator may end the pause. */
  readonly isPausedByOperator: true | undefined;
}

export type ScheduleRef = EventData<"ScheduleRemoved">;

interface UnrecordedSkips extends TickState {
  /** When to check the schedule again, at or after its next tick. */
  readonly checkAt: number;
}

function isTicking({ next, isPaused }: Schedule): boolean {
  return next !== null && !isPaused;
}

export class Schedules {
  readonly table = new Table<Schedule>("schedules");
  readonly sorted = new RankedList<Schedule>((a, b) => compareStrings(a.key, b.key));
  readonly byDueTime = new DueQueue<Schedule>(
    (schedule) =>
      this.#unrecorded.get(schedule)?.checkAt ?? assertDefined(schedule.next, "next tick", schedule.definition).dueAt,
    (a, b) => compareStrings(a.key, b.key),
  );
  readonly #footprints: Footprints;
  readonly #payloads: Payloads;
  /** In the leader's memory only. The next leader derives them from the ledger's timestamps. */
  readonly #unrecorded = new Map<Schedule, UnrecordedSkips>();

  constructor(checkpoint: Checkpoint, payloads: Payloads, footprints: Footprints) {
    this.#payloads = payloads;
    this.#footprints = footprints;
    for (const row of checkpoint.listRows(this.table.name)) this.#add(row as Schedule);
  }

  get({ tenantId, scheduleId }: ScheduleRef): Schedule | undefined {
    return this.table.get(joinKey(tenantId, scheduleId));
  }

  getInput({ inputPosition }: Schedule): string | undefined {
    return this.#payloads.getContent(inputPosition);
  }

  /** Includes the skips that were counted since the schedule's last event. */
  getTickState(schedule: Schedule): TickState {
    return this.#unrecorded.get(schedule) ?? schedule;
  }

  /** Advances a schedule past ticks that are skipped for the same reason as its last recorded one. */
  countSkips(schedule: Schedule, skips: UnrecordedSkips): void {
    this.byDueTime.delete(schedule.definition.tenantId, schedule);
    this.#unrecorded.set(schedule, skips);
    this.byDueTime.add(schedule.definition.tenantId, schedule);
  }

  applyEnsure(
    { next, ...definition }: EventData<"ScheduleEnsured">,
    input: string | undefined,
    position: number,
  ): void {
    const {
      lastTickAt,
      lastSkipped,
      lastExecutionId,
      isPaused,
      isPausedByOperator,
      skippedCount = 0,
    } = this.get(definition) ?? {};
    const key = joinKey(definition.tenantId, definition.scheduleId);
    this.applyRemoval(definition);
    const inputPosition = this.#payloads.add(position, definition.tenantId, input);
    const inputBytes = measureInput(input);
    this.#add({
      key,
      definition,
      inputPosition,
      inputBytes,
      next,
      lastTickAt,
      skippedCount,
      lastSkipped,
      lastExecutionId,
      isPaused,
      isPausedByOperator,
    });
  }

  applyTick(data: EventData<"ScheduleTicked">): void {
    const schedule = assertDefined(this.get(data), "schedule", data);
    const { next, tickAt, skipped, skippedBefore = schedule.skippedCount } = data;
    this.#remove(schedule);
    this.#add({
      ...schedule,
      next,
      lastTickAt: tickAt,
      skippedCount: skipped === undefined ? 0 : skippedBefore + 1,
      lastSkipped: skipped,
      lastExecutionId: data.executionId ?? schedule.lastExecutionId,
    });
  }

  applyPause(ref: EventData<"SchedulePaused">): void {
    const schedule = assertDefined(this.get(ref), "schedule", ref);
    this.#remove(schedule);
    this.#add({ ...schedule, isPaused: true, isPausedByOperator: ref.isByOperator });
  }

  applyResume(data: EventData<"ScheduleResumed">): void {
    const schedule = assertDefined(this.get(data), "schedule", data);
    this.#remove(schedule);
    this.#add({ ...schedule, next: data.next, isPaused: undefined, isPausedByOperator: undefined });
  }

  applyRemoval(ref: ScheduleRef): void {
    const schedule = this.get(ref);
    if (schedule === undefined) return;
    this.#remove(schedule);
    this.#payloads.release(schedule.inputPosition);
  }

  #add(schedule: Schedule): void {
    this.table.put(schedule.key, schedule);
    this.sorted.add(schedule);
    this.#countFootprint(schedule, 1);
    if (isTicking(schedule)) this.byDueTime.add(schedule.definition.tenantId, schedule);
  }

  #remove(schedule: Schedule): void {
    this.table.delete(schedule.key);
    this.sorted.delete(schedule);
    this.#countFootprint(schedule, -1);
    if (isTicking(schedule)) this.byDueTime.delete(schedule.definition.tenantId, schedule);
    this.#unrecorded.delete(schedule);
  }

  #countFootprint({ key, definition, inputBytes }: Schedule, sign: 1 | -1): void {
    const heapBytes = SCHEDULE_BYTES + measureString(key + JSON.stringify(definition));
    this.#footprints.add(definition.tenantId, sign * heapBytes, sign * inputBytes);
  }
}
