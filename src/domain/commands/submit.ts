// Validates and enqueues a submission, from a client or from a lease.
import { isDeepStrictEqual } from "node:util";
import type { Execution } from "../../../projections/executions.ts";
import { measureInput } from "../../../projections/footprints.ts";
import { ERASED } from "../../../projections/payloads.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { BATCH_CLASS } from "../../../projections/queue-item.ts";
import { joinKey } from "../../../projections/tables.ts";
import type { WaitingStatus } from "../../events/catalog.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { formatFieldPath, serializePayload } from "../../protocol/json.ts";
import type { Request } from "../../protocol/operations.ts";
import type { Submitted } from "../../protocol/results.ts";
import type { InstanceRef } from "../../../projections/instances.ts";
import { findExecution, getInputText } from "../history.ts";
import { addTracestate, removeTracestate } from "../submit-payload.ts";
import { checkCapacity } from "./capacity.ts";
import type { Lineage } from "./child-attachment.ts";
import type { CommandContext } from "./command-context.ts";
import { checkBorrower, rejectExcessiveTtl } from "./settings.ts";

/** Later versions of the standard may append any text, which must not become a fact that no erasure can remove. */
const TRACEPARENT_CHARS = 55;

export type Work = Omit<Request<"submit">, "correlationId" | "op" | "actor" | "tenantId" | "executionId">;

/** Work that has passed every check except the tenant's queue limit. */
export interface CheckedWork {
  readonly work: Work;
  readonly executionId: string;
  readonly input: string | undefined;
  /** The id was submitted before, and `executionId` is the execution that it maps to. */
  readonly duplicate: boolean;
  /** It is not a duplicate and joins nothing, so it adds to the tenant's waiting executions. */
  readonly isNew: boolean;
  /** Set if a schedule submits it. */
  readonly tick?: { readonly scheduleId: string; readonly tickAt: number };
  /** The execution that it duplicates or joins, unless retention has removed that. */
  readonly existing?: Execution | undefined;
}

export function isSameJson(a: string | undefined, b: string | undefined): boolean {
  return a === b || (a !== undefined && b !== undefined && isDeepStrictEqual(JSON.parse(a), JSON.parse(b)));
}

/** `delayMs` and the trace context are not compared, because they differ when a caller retries. */
export function findDifferingField(
  first: Work,
  firstInput: string | undefined,
  second: Work,
  secondInput: string | undefined,
): string | undefined {
  // A submit with the same `dedupeKey` may have changed `executionClass` since.
  const isSameClass =
    first.dedupeKey !== undefined || (first.executionClass ?? BATCH_CLASS) === (second.executionClass ?? BATCH_CLASS);
  if (!isSameClass) return "executionClass";
  const fields = ["pipeline", "pipelineName", "instance", "poolKey", "dedupeKey", "leaseTtlMs", "retries"] as const;
  return (
    fields.find((field) => first[field] !== second[field]) ??
    (isSameJson(firstInput, secondInput) ? undefined : "input")
  );
}

export function rejectExecutionConflict(executionId: string, field: string): Rejection {
  return new Rejection(
    "execution_conflict",
    `executionId: ${quoteValue(executionId)} was submitted before with another ${field}; use a new id for new work`,
  );
}

export function checkInstanceName(state: PoolState, { tenantId, instance }: InstanceRef): Rejection | undefined {
  if (instance === undefined || state.containers.get({ tenantId, containerId: instance }) === undefined)
    return undefined;
  return new Rejection(
    "instance_conflict",
    `instance: ${quoteValue(instance)} belongs to a container; choose another name`,
  );
}

/** Whether the tenant has capacity for those of `submissions` that are new. */
export function checkQueueCapacity(
  context: CommandContext,
  tenantId: string,
  submissions: readonly CheckedWork[],
): Rejection | undefined {
  const growth = { executionCount: 0, inputBytes: 0 };
  for (const { isNew, input } of submissions) {
    if (!isNew) continue;
    growth.executionCount += 1;
    growth.inputBytes += measureInput(input);
  }
  return checkCapacity(context, tenantId, growth);
}

export function checkNewWork(
  state: PoolState,
  tenantId: string,
  executionId: string,
  work: Work,
  parentPath: PropertyKey[],
): CheckedWork | Rejection {
  const input = serializePayload("input", work.input, parentPath);
  if (input instanceof Rejection) return input;
  const { maxLeaseMs } = state.settings.pool;
  if ((work.leaseTtlMs ?? 0) > maxLeaseMs)
    return rejectExcessiveTtl(formatFieldPath([...parentPath, "leaseTtlMs"]), maxLeaseMs);
  const existing = state.dedupe.findWaiting(tenantId, work.dedupeKey);
  return (
    checkBorrower(state, tenantId) ??
    checkInstanceName(state, { tenantId, instance: work.instance }) ?? {
      work,
      executionId,
      input,
      duplicate: false,
      isNew: existing === undefined,
      existing,
    }
  );
}

/** Detects a duplicate first, so that a retry gets its result even if the work would now be rejected. */
export function checkWork(
  state: PoolState,
  tenantId: string,
  executionId: string,
  work: Work,
  parentPath: PropertyKey[] = [],
): CheckedWork | Rejection {
  const existing = findExecution(state, tenantId, executionId);
  if (existing instanceof Rejection) return existing;
  if (existing !== undefined) {
    const input = serializePayload("input", work.input, parentPath);
    if (input instanceof Rejection) return input;
    const firstInput = getInputText(state, existing);
    if (firstInput instanceof Rejection) return firstInput;
    const field = findDifferingField(
      existing,
      firstInput === ERASED ? input : removeTracestate(firstInput),
      work,
      input,
    );
    return field === undefined
      ? { work, executionId, input, duplicate: true, isNew: false, existing }
      : rejectExecutionConflict(executionId, field);
  }
  const joined = work.dedupeKey === undefined ? undefined : state.dedupe.joined.get(joinKey(tenantId, executionId));
  if (joined === undefined) return checkNewWork(state, tenantId, executionId, work, parentPath);
  const target = state.executions.get(tenantId, joined);
  return { work, executionId: joined, input: undefined, duplicate: true, isNew: false, existing: target };
}

/** `applyPendingTransitions` later admits a held execution that has priority over its instance's queued one. */
export function getRunnableStatus(state: PoolState, execution: InstanceRef): WaitingStatus {
  return state.instances.isBlocked(execution) ? "held" : "queued";
}

function joinWaitingExecution(
  context: CommandContext,
  waiting: Execution,
  { work, executionId: submittedAs }: CheckedWork,
): Submitted {
  const { tenantId, executionId, attempts, dueAt = 0 } = waiting;
  const { delayMs = 0 } = work;
  const executionClass = Math.min(work.executionClass ?? BATCH_CLASS, waiting.executionClass);
  // A retry backoff is not shortened, because the cause of the failure has not changed.
  const isEarlier = attempts === 0 && context.now + delayMs < dueAt;
  const data = { tenantId, executionId, submittedAs, executionClass, delayMs: isEarlier ? delayMs : undefined };
  context.emit({ type: "ExecutionJoined", data });
  return { tenantId, executionId, duplicate: true };
}

export function enqueueExecution(
  context: CommandContext,
  tenantId: string,
  checked: CheckedWork,
  lineage?: Lineage,
): Submitted {
  const { work, executionId, input, duplicate } = checked;
  if (duplicate) return { tenantId, executionId, duplicate };
  const waiting = context.state.dedupe.findWaiting(tenantId, work.dedupeKey);
  if (waiting !== undefined) return joinWaitingExecution(context, waiting, checked);

  const { instance } = work;
  const delayMs = work.delayMs || undefined;
  context.emit({
    type: "ExecutionQueued",
    data: {
      tenantId,
      executionId,
      pipeline: work.pipeline,
      executionClass: work.executionClass ?? BATCH_CLASS,
      status: delayMs === undefined ? getRunnableStatus(context.state, { tenantId, instance }) : "scheduled",
      pipelineName: work.pipelineName,
      instance,
      poolKey: work.poolKey,
      dedupeKey: work.dedupeKey,
      delayMs,
      leaseTtlMs: work.leaseTtlMs,
      retries: work.retries,
      parentExecutionId: lineage?.parent.executionId,
      instanceAncestorId: lineage?.findInstanceAncestor(instance)?.executionId,
      traceparent: work.traceparent?.slice(0, TRACEPARENT_CHARS),
      scheduleId: checked.tick?.scheduleId,
      tickAt: checked.tick?.tickAt,
    },
    // The standard discards a tracestate that has no traceparent.
    payload: addTracestate(input, (work.traceparent && work.tracestate) || undefined),
  });
  return { tenantId, executionId, duplicate };
}

export function submitExecution(
  context: CommandContext,
  request: Request<"submit">,
  executionId: string,
): Submitted | Rejection {
  const { tenantId } = request;
  const checked = checkWork(context.state, tenantId, executionId, request);
  if (checked instanceof Rejection) return checked;
  return (
    checkQueueCapacity(context, tenantId, [checked]) ??
    context.reserve(1, checked.input) ??
    enqueueExecution(context, tenantId, checked)
  );
}
