import { isFinished } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { ERASED } from "../../../projections/payloads.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Failure } from "../../events/catalog.ts";
import { serializeWithPayload } from "../../protocol/json.ts";
import type { ExecutionInfo } from "../../protocol/results.ts";
import { ContentNeeded, getInputText, getPayloadTexts, hasRemovedContent } from "../history.ts";
import { removeTracestate } from "../submit-payload.ts";
import { isDeadlocked } from "./deadlocks.ts";
import { estimateStartTime } from "./estimates/start-time.ts";
import { formatIsoTime, formatIsoTimeOrNull } from "./page.ts";
import { getQueuePositions } from "./queue-order.ts";
import { getBlockedBy, getInterruption } from "./queue.ts";
import { describeTick } from "./schedules.ts";

function parseError(payload: string | undefined): Failure | null {
  return payload === undefined ? null : ((JSON.parse(payload) as { error?: Failure }).error ?? null);
}

export function serializeInput(state: PoolState, execution: Execution): string | ContentNeeded {
  const text = getInputText(state, execution);
  if (text instanceof ContentNeeded) return text;
  return text === ERASED ? '{"input":null,"isErased":true}' : (removeTracestate(text) ?? '{"input":null}');
}

export function serializeExecution(
  state: PoolState,
  execution: Execution,
  now = state.progress.at,
): string | ContentNeeded {
  const { status, tenantId, instance } = execution;
  const { outcomePosition, progressPosition, lateErrorPosition } = execution;
  const texts = getPayloadTexts(state, execution, [outcomePosition, progressPosition, lateErrorPosition]);
  if (texts instanceof ContentNeeded) return texts;
  const [outcome, reported, lateError] = texts.map((text) => text || undefined);
  const children = state.children.getCounts(execution);
  const progress = reported ?? `{"progress":${status === "waiting" ? JSON.stringify(children) : null}}`;
  const positions = status === "queued" ? getQueuePositions(state.queue, execution) : undefined;
  const lease = state.leases.get(execution.token);
  const unqueued = lease === undefined ? null : 0;
  const blocker =
    status === "held"
      ? state.instances.findBlocker(tenantId, assertDefined(instance, "instance", execution))
      : undefined;
  const hasOutput = status === "completed" && outcome !== undefined;
  const fields: Partial<ExecutionInfo> = {
    tenantId,
    executionId: execution.executionId,
    pipeline: execution.pipeline,
    pipelineName: execution.pipelineName ?? null,
    executionClass: execution.executionClass,
    instance: instance ?? null,
    poolKey: execution.poolKey ?? null,
    dedupeKey: execution.dedupeKey ?? null,
    parentExecutionId: execution.parentExecutionId ?? null,
    schedule: describeTick(execution) ?? null,
    status,
    attempts: execution.attempts,
    run: execution.run,
    submittedAtUtc: formatIsoTime(execution.submittedAt),
    dueAtUtc: formatIsoTimeOrNull(execution.dueAt),
    queuedAtUtc: formatIsoTimeOrNull(execution.queuedAt),
    finishedAtUtc: isFinished(status) ? formatIsoTime(execution.changedAt) : null,
    positionInTenant: positions?.positionInTenant ?? unqueued,
    tenantsAheadInRotation: positions?.tenantsAhead ?? unqueued,
    blockedBy:
      status === "held" && state.instancePauses.isPaused(execution)
        ? "instance_paused"
        : isDeadlocked(state, execution)
          ? "deadlock"
          : getBlockedBy(state, execution),
    heldBehind: blocker === undefined || blocker === execution ? null : blocker.executionId,
    estimatedStartAtUtc: formatIsoTimeOrNull(
      positions && estimateStartTime(state, now, execution, positions.positionInTenant),
    ),
    leasedOnMemberId: lease?.memberId ?? null,
    leaseExpiresAtUtc: formatIsoTimeOrNull(lease?.expiresAt),
    interruption: getInterruption(lease),
    children,
    // The `outcome` payload supplies it.
    output: hasOutput ? undefined : null,
    error: hasOutput ? null : parseError(outcome),
    lateError: parseError(lateError),
    isErased: texts.includes(ERASED) || hasRemovedContent(state, execution) || undefined,
  };
  return serializeWithPayload(fields, hasOutput ? `${progress.slice(0, -1)},${outcome.slice(1)}` : progress);
}
