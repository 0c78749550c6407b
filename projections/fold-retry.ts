// Folds an explicit retry. The finished execution is a history row, which the store may lack, so the event repeats it.
import type { EventData } from "../src/events/catalog.ts";
import type { EventMetadata } from "../src/events/envelope.ts";
import { createExecution } from "./executions.ts";
import type { Execution } from "./executions.ts";
import { getExecutionOrThrow } from "./fold-leases.ts";
import type { PoolState } from "./pool-state.ts";

type RetryData = EventData<"ExecutionRetried">;
type RetriedSubmit = NonNullable<RetryData["submit"]>;

export function describeSubmit(execution: Execution): RetriedSubmit {
  const { pipeline, pipelineName, executionClass, instance, poolKey, dedupeKey, leaseTtlMs, retries } = execution;
  const { parentExecutionId, scheduleId, tickAt, traceparent, position, submittedAt, attempts } = execution;
  const { logPageCount } = execution;
  const options = { pipeline, pipelineName, executionClass, instance, poolKey, dedupeKey, leaseTtlMs, retries };
  return {
    ...options,
    parentExecutionId,
    scheduleId,
    tickAt,
    traceparent,
    position,
    submittedAt,
    attempts,
    logPageCount,
  };
}

/** A format 1 event has neither `submit` nor a payload. */
function findFormat1Submit(
  state: PoolState,
  data: RetryData,
): [RetriedSubmit & Pick<Execution, "tracestate">, input: string | undefined] {
  const finished = getExecutionOrThrow(state, data);
  const { tracestate, inputPosition } = finished;
  return [
    { ...describeSubmit(finished), tracestate },
    inputPosition === undefined ? undefined : state.payloads.getText(inputPosition),
  ];
}

export function foldRetry(
  state: PoolState,
  data: RetryData,
  payload: string | undefined,
  metadata: EventMetadata,
): void {
  const { tenantId, executionId, status } = data;
  const [submit, input] = data.submit === undefined ? findFormat1Submit(state, data) : [data.submit, payload];
  const submitted = { position: submit.position, at: submit.submittedAt };
  const execution = createExecution({ ...submit, tenantId, executionId, status }, input, submitted);
  execution.inputPosition = state.payloads.add(data.submit ? metadata.position : submit.position, tenantId, input);
  execution.attempts = submit.attempts;
  execution.logPageCount = submit.logPageCount;
  execution.run = data.run;
  execution.changedAt = metadata.at;
  execution.decidedBy = metadata.correlationId;
  state.indexExecution(execution);
}
