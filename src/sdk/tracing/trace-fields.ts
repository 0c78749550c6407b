// Converts between a span context and the `traceparent` and `tracestate` of a submit. The process's propagator is not
// used, because the fields have the W3C format whichever one is configured.
import type { SpanContext } from "@opentelemetry/api";
import { normalizeTracestate } from "../../protocol/tracestate.ts";
import { getTracingApi } from "./api.ts";
import type { TracingApi } from "./api.ts";

export interface TraceFields {
  readonly traceparent?: string | null | undefined;
  readonly tracestate?: string | null | undefined;
}

export function parseTraceFields(api: TracingApi, { traceparent, tracestate }: TraceFields): SpanContext | undefined {
  if (typeof traceparent !== "string") return undefined;
  const [, traceId = "", spanId = "", flags = ""] = traceparent.split("-", 4);
  const traceState = typeof tracestate === "string" ? { traceState: api.createTraceState(tracestate) } : undefined;
  const spanContext = { traceId, spanId, traceFlags: Number.parseInt(flags, 16), isRemote: true, ...traceState };
  return api.isSpanContextValid(spanContext) ? spanContext : undefined;
}

/** Omits what the controller would reject, so that tracing never fails a submit. */
export function formatTraceFields(api: TracingApi, spanContext: SpanContext | undefined): TraceFields | undefined {
  if (spanContext === undefined || !api.isSpanContextValid(spanContext)) return undefined;
  const { traceId, spanId, traceFlags, traceState } = spanContext;
  return {
    traceparent: `00-${traceId}-${spanId}-${(traceFlags & 0xff).toString(16).padStart(2, "0")}`.toLowerCase(),
    tracestate: (traceState && normalizeTracestate(traceState.serialize())) || null,
  };
}

/** The fields of the calling code's span, which in a lease's work is the work span. Undefined without an SDK. */
export function getActiveTraceFields(): TraceFields | undefined {
  const api = getTracingApi();
  return api && formatTraceFields(api, api.trace.getSpanContext(api.context.active()));
}
