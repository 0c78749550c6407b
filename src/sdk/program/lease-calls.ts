// Translates between a program's messages and the lease that a Node.js member's work gets.
import { toFailure } from "../member/failure.ts";
import type { LeaseHandle } from "../member/lease-handle.ts";
import type { Changes, ExecutionLease, HandIn } from "../member/lease.ts";
import { NonRetryable, RetryAfter } from "../member/retry-errors.ts";
import { getActiveTraceFields } from "../tracing/trace-fields.ts";
import type { ProgramMessage } from "./messages.ts";

export type Outcome = ProgramMessage<"complete" | "fail" | "retryAfter" | "yield" | "waitForChildren">;
export type Request = ProgramMessage<"getState" | "setState" | "submit" | "commit" | "listChildren" | "extend">;

/** With an OpenTelemetry SDK, the trace context is that of the work span, so that the program's spans are its children. */
export function createLeaseMessage(type: "enter" | "work", lease: ExecutionLease, participant?: string): object {
  return {
    type,
    token: lease.token,
    participant,
    tenantId: lease.tenantId,
    executionId: lease.executionId,
    pipeline: lease.pipeline,
    pipelineName: lease.pipelineName,
    instance: lease.instance,
    attempt: lease.attempt,
    waitCount: lease.waitCount,
    children: lease.children,
    schedule: lease.schedule,
    memberId: lease.memberId,
    traceparent: lease.traceparent,
    tracestate: lease.tracestate,
    input: lease.input,
    ...getActiveTraceFields(),
  };
}

/** The SDK validates the arguments, as it does for JavaScript callers. */
export async function performRequest(lease: ExecutionLease, handle: LeaseHandle, request: Request): Promise<unknown> {
  switch (request.type) {
    case "getState":
      return lease.state.get(request.name);
    case "setState":
      return lease.state.set(request.name, (request.value ?? null) as string | null);
    case "submit":
      return lease.submit(request.work as HandIn);
    case "commit":
      return lease.commit({ submit: request.submit, state: request.state } as Changes);
    case "listChildren":
      return handle.call("listChildren", { after: request.after, limit: request.limit });
    case "extend":
      return lease.extend(request.ttlMs);
  }
}

/** The message has no reply, so a rejection goes to the execution's log. */
export function reportProgress(lease: ExecutionLease, { value = null }: ProgramMessage<"progress">): void {
  try {
    lease.progress(value);
  } catch (error) {
    lease.log(`a progress report was rejected: ${toFailure(error).message}`);
  }
}

export function createWorkError({ message, code, stack, isRetryable }: ProgramMessage<"fail">): Error {
  const error = isRetryable === false ? new NonRetryable(message) : new Error(message);
  return Object.assign(error, { stack }, code !== undefined && { code });
}

/** Returns or throws what the work of a Node.js member would. */
export function applyOutcome(lease: ExecutionLease, outcome: Outcome): unknown {
  switch (outcome.type) {
    case "complete":
      return outcome.output;
    case "fail":
      throw createWorkError(outcome);
    case "retryAfter":
      throw new RetryAfter(outcome.delayMs, outcome.message);
    case "yield":
      return lease.yield();
    case "waitForChildren":
      return lease.waitForChildren();
  }
}
