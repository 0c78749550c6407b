// Time-driven transitions: throttles end, delayed executions are admitted, schedules tick, and erasures and
// cancellations of descendants advance.
import type { PoolState } from "../../../projections/pool-state.ts";
import { cancelDescendants } from "./children.ts";
import type { CommandContext } from "./command-context.ts";
import { getReclaimDeadline } from "./containers.ts";
import { applyErasureStep, getErasureDueAt } from "./erasure.ts";
import { applyPendingTransitions, emitStatusChange } from "./pending-transitions.ts";
import { fireTick } from "./schedule-ticks.ts";
import { getRunnableStatus } from "./submit.ts";
import { updateThrottle } from "./throttling.ts";

/** Charges due work to its tenant, and bounds the work of one `admitDueWork` call. */
export interface DueWorkMeter {
  readonly isExhausted: () => boolean;
  readonly isBlocked: (tenantId: string) => boolean;
  /** Charges everything since the previous charge. */
  readonly charge: (tenantId: string) => void;
}

export function admitDueWork(context: CommandContext, { isExhausted, isBlocked, charge }: DueWorkMeter): void {
  const { state, now } = context;
  for (let isAnyDue = true; isAnyDue && !isExhausted();) {
    isAnyDue = false;
    const throttle = state.throttling.throttlesByExpiry.first();
    if (throttle !== undefined && throttle.until <= now && applyPendingTransitions(context)) {
      isAnyDue = true;
      updateThrottle(context, throttle.tenantId);
      charge(throttle.tenantId);
    }

    const execution = applyPendingTransitions(context) ? state.executions.scheduled.findDue(now, isBlocked) : undefined;
    if (execution !== undefined) {
      isAnyDue = true;
      const type = getRunnableStatus(state, execution) === "held" ? "ExecutionHeld" : "ExecutionAdmitted";
      emitStatusChange(context, type, execution);
      charge(execution.tenantId);
    }

    const schedule = applyPendingTransitions(context) ? state.schedules.byDueTime.findDue(now, isBlocked) : undefined;
    if (schedule !== undefined && context.hasSpaceFor(schedule.inputBytes)) {
      isAnyDue = true;
      fireTick(context, schedule);
      charge(schedule.definition.tenantId);
    }

    const group = applyPendingTransitions(context) ? state.children.cancelling.findDue(now, isBlocked) : undefined;
    if (group !== undefined) {
      isAnyDue = true;
      cancelDescendants(context, group.row.tenantId);
      charge(group.row.tenantId);
    }

    for (const erasure of state.tenantErasures.listStopping()) {
      if (getErasureDueAt(erasure) > now || isBlocked(erasure.tenantId)) continue;
      if (isExhausted() || !applyPendingTransitions(context)) return;
      isAnyDue = true;
      applyErasureStep(context, erasure);
      charge(erasure.tenantId);
    }
  }
}

/** The next time at which `admitDueWork` has work, or at which the reclaim deadline frees containers for assignment. */
export function getNextDueAt(
  state: PoolState,
  now: number,
  getBlockedUntil: (tenantId: string) => number = () => 0,
): number {
  const reclaimDeadline = state.containers.unassigned.size > 0 ? getReclaimDeadline(state) : 0;
  let erasureDueAt = Infinity;
  for (const erasure of state.tenantErasures.listStopping())
    erasureDueAt = Math.min(erasureDueAt, Math.max(getErasureDueAt(erasure), getBlockedUntil(erasure.tenantId)));
  return Math.min(
    erasureDueAt,
    state.children.cancelling.getNextDueAt(getBlockedUntil),
    state.executions.scheduled.getNextDueAt(getBlockedUntil),
    state.schedules.byDueTime.getNextDueAt(getBlockedUntil),
    state.throttling.throttlesByExpiry.first()?.until ?? Infinity,
    reclaimDeadline > now ? reclaimDeadline : Infinity,
  );
}
