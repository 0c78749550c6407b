// Pausing and resuming one instance. `applyPendingTransitions` then holds or admits its next execution.
import type { PausedInstanceRef } from "../../../projections/instance-pauses.ts";
import type { EventData } from "../../events/catalog.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { MAX_PAUSED_INSTANCES } from "../../protocol/limits.ts";
import { checkMemory } from "./capacity.ts";
import type { CommandContext } from "./command-context.ts";
import { checkBorrower } from "./settings.ts";
import { checkInstanceName } from "./submit.ts";

function checkPauseCapacity(context: CommandContext, { tenantId, instance }: PausedInstanceRef): Rejection | undefined {
  const { instancePauses, instances } = context.state;
  if (instancePauses.countPauses(tenantId) >= MAX_PAUSED_INSTANCES) {
    const message = `tenant ${quoteValue(tenantId)} may have ${MAX_PAUSED_INSTANCES} paused instances; resume some, or pause the tenant`;
    return new Rejection("queue_full", message);
  }
  // The work that fills a tenant's memory must remain pausable. It was admitted, and is larger than its pause.
  return instances.get(tenantId, instance) === undefined ? checkMemory(context, tenantId) : undefined;
}

export function pauseInstance(
  context: CommandContext,
  data: EventData<"InstancePaused">,
  payload: string | undefined,
): Rejection | undefined {
  const { state } = context;
  const ref = { tenantId: data.tenantId, instance: data.instance };
  const pause = state.instancePauses.get(ref);
  if (pause !== undefined) {
    if (pause.isByOperator || !data.isByOperator) return undefined;
    // The operator's pause replaces the tenant's, which the tenant could end.
    resumeInstance(context, ref);
    context.emit({ type: "InstancePaused", data, payload });
    return undefined;
  }
  const rejection =
    checkBorrower(state, ref.tenantId) ?? checkInstanceName(state, ref) ?? checkPauseCapacity(context, ref);
  if (rejection === undefined) context.emit({ type: "InstancePaused", data, payload });
  return rejection;
}

export function resumeInstance(context: CommandContext, ref: PausedInstanceRef): void {
  if (context.state.instancePauses.isPaused(ref)) context.emit({ type: "InstanceResumed", data: ref });
}
