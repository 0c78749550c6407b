// Dispatches `pause` and `unpause` by their target: the pool, a tenant, one instance or one schedule.
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { Request } from "../../protocol/operations.ts";
import type { Caller } from "../../protocol/subjects.ts";
import type { CommandContext } from "./command-context.ts";
import { pauseInstance, resumeInstance } from "./instance-pauses.ts";
import { pauseSchedule, resumeSchedule } from "./schedules.ts";
import { pauseLeasing, resumeLeasing } from "./throttling.ts";

function checkTarget({ tenantId, instance, scheduleId }: Request<"unpause">, caller: Caller): Rejection | undefined {
  if (instance !== undefined && scheduleId !== undefined)
    return new Rejection("invalid_request", "instance, scheduleId: specify at most one of them");
  if ((instance ?? scheduleId) === undefined) {
    // A tenant must not end the pause that an operator has imposed on it.
    const message = "only an operator may pause or resume a whole tenant; specify instance or scheduleId";
    return caller.kind === "tenant" ? new Rejection("forbidden", message) : undefined;
  }
  if (tenantId !== undefined) return undefined;
  return new Rejection("invalid_request", "tenantId: is required with instance or scheduleId");
}

/** Call before a request that would end the pause of an instance or a schedule. */
export function checkMayEndPause(
  { state }: CommandContext,
  { tenantId, instance, scheduleId }: Pick<Request<"unpause">, "tenantId" | "instance" | "scheduleId">,
  caller: Caller,
): Rejection | undefined {
  if (caller.kind !== "tenant" || tenantId === undefined) return undefined;
  if (instance && state.instancePauses.get({ tenantId, instance })?.isByOperator)
    return new Rejection("forbidden", `instance: an operator has paused ${quoteValue(instance)}, and must resume it`);
  if (scheduleId && state.schedules.get({ tenantId, scheduleId })?.isPausedByOperator)
    return new Rejection(
      "forbidden",
      `scheduleId: an operator has paused ${quoteValue(scheduleId)}, and must resume it`,
    );
  return undefined;
}

export function pauseTarget(context: CommandContext, request: Request<"pause">, caller: Caller): Rejection | void {
  const rejection = checkTarget(request, caller);
  if (rejection !== undefined) return rejection;
  const { tenantId, instance, scheduleId, reason } = request;
  // It may be a tenant's text, which must be erasable.
  const payload = reason && JSON.stringify({ reason });
  const isByOperator = caller.kind !== "tenant" || undefined;
  if (tenantId && instance) return pauseInstance(context, { tenantId, instance, isByOperator }, payload);
  if (tenantId && scheduleId) return pauseSchedule(context, { tenantId, scheduleId, isByOperator }, payload);
  return pauseLeasing(context, request);
}

export function resumeTarget(context: CommandContext, request: Request<"unpause">, caller: Caller): Rejection | void {
  const rejection = checkTarget(request, caller) ?? checkMayEndPause(context, request, caller);
  if (rejection !== undefined) return rejection;
  const { tenantId, instance, scheduleId } = request;
  if (tenantId && instance) return resumeInstance(context, { tenantId, instance });
  if (tenantId && scheduleId) return resumeSchedule(context, { tenantId, scheduleId });
  return resumeLeasing(context, request);
}
