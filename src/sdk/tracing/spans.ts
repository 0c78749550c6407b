// The spans of submits, and what all of this package's spans have in common. They follow OpenTelemetry's messaging
// conventions, and contain no content: no input or output, and no message or code of an error that tenant code threw.
import type { Attributes, Context, Span, SpanOptions } from "@opentelemetry/api";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { Submitted } from "../../protocol/results.ts";
import type { TracingApi } from "./api.ts";
import { formatTraceFields, parseTraceFields } from "./trace-fields.ts";
import type { TraceFields } from "./trace-fields.ts";

const SYSTEM_NAME = "leasehold";

export interface SpanSubject {
  readonly tenantId?: string | undefined;
  readonly executionId?: string | undefined;
  readonly pipeline?: string | undefined;
}

export function createAttributes(pool: string, { tenantId, executionId, pipeline }: SpanSubject): Attributes {
  return {
    "messaging.system.name": SYSTEM_NAME,
    // The conventions have renamed this attribute, and backends recognize a messaging span by one name or the other.
    "messaging.system": SYSTEM_NAME,
    "messaging.destination.name": pool,
    "messaging.message.id": executionId,
    "leasehold.tenant.id": tenantId,
    "leasehold.pipeline": pipeline,
  };
}

/** `options.attributes` include those of `createAttributes`. */
export function startSpan(api: TracingApi, operation: string, options: SpanOptions, parent: Context): Span {
  const attributes: Attributes = { ...options.attributes, "messaging.operation.name": operation };
  const name = `${operation} ${String(attributes["messaging.destination.name"])}`;
  return api.trace.getTracer(SYSTEM_NAME).startSpan(name, { ...options, attributes }, parent);
}

export function endSpan(api: TracingApi, span: Span, errorType?: string): void {
  if (errorType !== undefined) span.setAttribute("error.type", errorType).setStatus({ code: api.SpanStatusCode.ERROR });
  span.end();
}

/** Starts the span of one submit, and returns the submit with its trace context. */
export type TraceSubmit = <Work extends SpanSubject & TraceFields>(work: Work) => Work;

export interface SubmitOrigin {
  readonly pool: string;
  readonly parent: Context;
  /** Of the lease, for child submissions. */
  readonly tenantId?: string | undefined;
}

/** `send` passes each submit through its argument, and resolves with their results in the same order. */
export async function traceSubmits(
  api: TracingApi,
  { pool, parent, tenantId }: SubmitOrigin,
  send: (traceSubmit: TraceSubmit) => Promise<Submitted[]>,
): Promise<Submitted[]> {
  const spans: (Span | undefined)[] = [];
  const traceSubmit: TraceSubmit = (work) => {
    if (work.traceparent === null) {
      spans.push(undefined);
      return work;
    }
    const attributes = {
      ...createAttributes(pool, { ...work, tenantId: tenantId ?? work.tenantId }),
      "messaging.operation.type": "send",
    };
    if (work.traceparent === undefined) {
      const span = startSpan(api, "submit", { kind: api.SpanKind.PRODUCER, attributes }, parent);
      spans.push(span);
      return { ...work, ...formatTraceFields(api, span.spanContext()) };
    }
    // An explicit context is stored unchanged. The conventions reserve `PRODUCER` for the span that consumers refer to.
    const explicit = parseTraceFields(api, work);
    const options = { kind: api.SpanKind.CLIENT, attributes, links: explicit ? [{ context: explicit }] : [] };
    spans.push(
      startSpan(api, "submit", options, explicit ? api.trace.setSpanContext(api.ROOT_CONTEXT, explicit) : parent),
    );
    return work;
  };
  let errorType: string | undefined;
  try {
    const results = await send(traceSubmit);
    for (const [index, { tenantId: resultTenantId, executionId, duplicate }] of results.entries()) {
      spans[index]?.setAttributes({
        "messaging.message.id": executionId,
        "leasehold.tenant.id": resultTenantId,
        "leasehold.duplicate": duplicate,
      });
    }
    return results;
  } catch (error) {
    errorType = error instanceof LeaseholdError ? error.code : "_OTHER";
    throw error;
  } finally {
    for (const span of spans) if (span !== undefined) endSpan(api, span, errorType);
  }
}
