// Commands on an existing execution: cancel, interrupt and retry.
import { isFinished } from "../../../projections/executions.ts";
import { describeSubmit } from "../../../projections/fold-retry.ts";
import { measureInput } from "../../../projections/footprints.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import { ERASED } from "../../../projections/payloads.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { Request, Result } from "../../protocol/operations.ts";
import { findExecution, getInputText } from "../history.ts";
import { addTracestate } from "../submit-payload.ts";
import { checkCapacity } from "./capacity.ts";
import { reattachRetriedChild } from "./child-attachment.ts";
import { cancelDescendants } from "./children.ts";
import type { CommandContext } from "./command-context.ts";
import { getLeaseFields } from "./leases.ts";
import { checkBorrower } from "./settings.ts";
import { checkInstanceName, getRunnableStatus } from "./submit.ts";

export function cancelExecution(
  context: CommandContext,
  { tenantId, executionId }: Request<"cancel">,
): Result<"cancel"> | Rejection {
  const execution = findExecution(context.state, tenantId, executionId);
  if (execution instanceof Rejection) return execution;
  if (execution === undefined) return "not_found";
  if (execution.status === "leased") return "already_leased";
  if (execution.status === "cancelled" && execution.decidedBy === context.correlationId) return "cancelled";
  if (isFinished(execution.status)) return "already_finished";
  context.emit({ type: "ExecutionCancelled", data: { tenantId, executionId } });
  cancelDescendants(context, tenantId);
  return "cancelled";
}

export function interruptExecution(
  context: CommandContext,
  request: Request<"interrupt">,
): Result<"interrupt"> | Rejection {
  const { state } = context;
  const execution = findExecution(state, request.tenantId, request.executionId);
  if (execution instanceof Rejection) return execution;
  if (execution === undefined) return "not_found";
  if (execution.status === "cancelled" && execution.decidedBy === context.correlationId) return "interrupted";
  if (isFinished(execution.status)) return "already_finished";
  if (execution.token === undefined || (request.attempt ?? execution.attempts) !== execution.attempts)
    return "not_leased";
  const lease = assertDefined(state.leases.get(execution.token), "lease", execution);
  // A cancellation overrides a requeue in either order.
  if (lease.isStopping && !lease.isRequeuing) return request.requeue ? "already_interrupted" : "interrupted";
  if (!(lease.isRequeuing && request.requeue)) {
    const isRequeue = request.requeue || undefined;
    context.emit({ type: "InterruptRequested", data: { ...getLeaseFields(lease), isRequeue } });
  }
  return "interrupted";
}

export function retryExecution(context: CommandContext, request: Request<"retry">): Result<"retry"> | Rejection {
  const { state } = context;
  const { tenantId, executionId } = request;
  const execution = findExecution(state, tenantId, executionId);
  if (execution instanceof Rejection) return execution;
  if (execution === undefined) return "not_found";
  const isDuplicate =
    request.run === undefined ? execution.decidedBy === context.correlationId : request.run < execution.run;
  if (isDuplicate && execution.run > 1) return "retried";
  const isRetryable = execution.status === "failed" || execution.status === "cancelled";
  if (!isRetryable || (request.run ?? execution.run) !== execution.run) return "not_failed";

  const input = getInputText(state, execution);
  if (input instanceof Rejection) return input;
  if (input === ERASED) {
    const message = `executionId: the input of ${quoteValue(executionId)} was erased or has expired, so it cannot be retried; submit the work again with a new id`;
    return new Rejection("invalid_request", message);
  }
  const rejection =
    checkBorrower(state, tenantId) ??
    checkInstanceName(state, execution) ??
    checkCapacity(context, tenantId, { executionCount: 1, inputBytes: measureInput(input) }) ??
    context.reserve(1, input);
  if (rejection !== undefined) return rejection;
  const status = getRunnableStatus(state, execution);
  const data = { tenantId, executionId, run: execution.run + 1, status, submit: describeSubmit(execution) };
  context.emit({ type: "ExecutionRetried", data, payload: addTracestate(input, execution.tracestate) });
  reattachRetriedChild(context, execution);
  return "retried";
}
