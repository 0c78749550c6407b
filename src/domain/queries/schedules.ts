import type { Execution } from "../../../projections/executions.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Schedule, ScheduleDefinition } from "../../../projections/schedules.ts";
import { serializeWithPayload } from "../../protocol/json.ts";
import type { Request } from "../../protocol/operations.ts";
import type { ScheduleInfo, ScheduleTick } from "../../protocol/results.ts";
import { formatIsoTime, formatIsoTimeOrNull, scanTenantRange } from "./page.ts";
import type { PageEntry, TenantPaging } from "./page.ts";

function describeSchedule(
  definition: Omit<ScheduleDefinition, "submit" | "overlap"> & { readonly overlap?: boolean | undefined },
  ticks: Partial<Schedule>,
): Omit<ScheduleInfo, "submit"> {
  return {
    tenantId: definition.tenantId,
    scheduleId: definition.scheduleId,
    cron: definition.cron ?? null,
    everyMs: definition.everyMs ?? null,
    timeZone: definition.cron === undefined ? null : (definition.timeZone ?? "UTC"),
    jitterMs: definition.jitterMs ?? 0,
    overlap: definition.overlap ?? false,
    isPaused: ticks.isPaused ?? false,
    nextTickAtUtc: ticks.isPaused ? null : formatIsoTimeOrNull(ticks.next?.dueAt),
    lastTickAtUtc: formatIsoTimeOrNull(ticks.lastTickAt),
    lastSkipped: ticks.lastSkipped ?? null,
    skippedCount: ticks.skippedCount ?? 0,
    lastExecutionId: ticks.lastExecutionId ?? null,
  };
}

export function serializeSchedule({ schedules }: PoolState, schedule: Schedule): string {
  const { definition } = schedule;
  const fields = describeSchedule(definition, { ...schedule, ...schedules.getTickState(schedule) });
  return serializeWithPayload(
    fields,
    `{"submit":${serializeWithPayload(definition.submit, schedules.getInput(schedule))}}`,
  );
}

/** The tick that submitted an execution, if one did. */
export function describeTick({ scheduleId, tickAt }: Execution): ScheduleTick | undefined {
  return scheduleId === undefined || tickAt === undefined
    ? undefined
    : { scheduleId, tickAtUtc: formatIsoTime(tickAt) };
}

/** The result for a duplicate request whose schedule has since been removed. */
export function describeRemovedSchedule(request: Request<"ensureSchedule">): ScheduleInfo {
  return { ...describeSchedule(request, {}), submit: request.submit };
}

/** By tenant, then by id. */
export function* listScheduleEntries(state: PoolState, paging: TenantPaging): Generator<PageEntry> {
  for (const schedule of scanTenantRange(state.schedules.sorted, ({ key }) => key, paging))
    yield [schedule.key, serializeSchedule(state, schedule)];
}
