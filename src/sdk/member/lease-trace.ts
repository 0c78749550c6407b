// The spans and the trace context of one lease. An attempt has a `wait` span and a `process` span, whose children are
// `enter`, `work` and `leave`. A container can run for months, so it has a context of its own but no span.
import type { Attributes, Context, Span } from "@opentelemetry/api";
import type { ExecutionGrant } from "../../protocol/results.ts";
import { getTracingApi, shutDownTracerProvider } from "../tracing/api.ts";
import type { TracingApi } from "../tracing/api.ts";
import { createAttributes, endSpan, startSpan } from "../tracing/spans.ts";
import type { SubmitOrigin } from "../tracing/spans.ts";
import { parseTraceFields } from "../tracing/trace-fields.ts";
import { attributionStorage } from "./scope.ts";

/** Its value is the `LeaseTrace` that a context derives from. */
const OWNER_KEY = Symbol("leasehold.leaseTrace");

export type Step = "enter" | "work" | "leave";

export interface AttemptEnd {
  readonly outcome: string;
  readonly reason?: string | undefined;
  readonly errorType?: string | undefined;
}

const openTraces = new Set<LeaseTrace>();

/** What a span processor starts is not the lease's pending work. */
function runUncharged(action: () => void): void {
  attributionStorage.run(undefined, action);
}

/** Call it before the process exits. It exports all spans, including those of work that has ignored its signal. */
export function shutDownTracing(): Promise<void> {
  for (const trace of openTraces) trace.endAttempt({ outcome: "returned", reason: "closed" });
  return shutDownTracerProvider();
}

export class LeaseTrace {
  readonly api: TracingApi;
  /** That of the step that started last. It derives from the root, so it inherits nothing from an earlier lease. */
  context: Context;
  readonly #pool: string;
  readonly #tenantId: string;
  #attempt: { readonly span: Span; readonly context: Context; readonly attributes: Attributes } | undefined;
  readonly #stepSpans = new Map<Step, Span>();

  private constructor(api: TracingApi, pool: string, tenantId: string) {
    this.api = api;
    this.#pool = pool;
    this.#tenantId = tenantId;
    this.context = api.ROOT_CONTEXT.setValue(OWNER_KEY, this);
  }

  /** Undefined unless an OpenTelemetry SDK is running. */
  static create(pool: string, tenantId: string): LeaseTrace | undefined {
    const api = getTracingApi();
    return api && new LeaseTrace(api, pool, tenantId);
  }

  /** `delayMs` is the time since the grant arrived, which an execution of a batch has waited too. */
  startAttempt(grant: ExecutionGrant, delayMs: number): void {
    const { api } = this;
    const attributes = {
      ...createAttributes(this.#pool, grant),
      "messaging.client.id": grant.memberId,
      "leasehold.attempt": grant.attempt,
    };
    const submit = parseTraceFields(api, grant);
    const parent = submit === undefined ? this.context : api.trace.setSpanContext(this.context, submit);
    const options = {
      kind: api.SpanKind.CONSUMER,
      attributes: { ...attributes, "messaging.operation.type": "process" },
      links: submit === undefined ? [] : [{ context: submit }],
    };
    const now = Date.now();
    const span = startSpan(api, "process", options, parent);
    this.context = api.trace.setSpan(parent, span);
    this.#attempt = { span, context: this.context, attributes };
    openTraces.add(this);
    // The duration is the controller's and the end is this process's, so their clocks need not agree.
    const startTime = new Date(now - grant.waitedMs - delayMs);
    const waitSpan = startSpan(api, "wait", { attributes, startTime }, submit === undefined ? this.context : parent);
    runUncharged(() => waitSpan.end(new Date(now)));
  }

  startStep(step: Step): void {
    if (this.#attempt === undefined) return;
    const { api } = this;
    const { attributes, context } = this.#attempt;
    const span = startSpan(api, step, { attributes }, context);
    this.#stepSpans.set(step, span);
    this.context = api.trace.setSpan(context, span);
  }

  runInContext<Result>(action: () => Result): Result {
    return this.api.context.with(this.context, action);
  }

  endStep(step: Step, isFailed: boolean): void {
    const span = this.#stepSpans.get(step);
    if (!this.#stepSpans.delete(step)) return;
    runUncharged(() => endSpan(this.api, span!, isFailed ? `${step}_failed` : undefined));
  }

  /** Also ends the spans of abandoned steps. */
  endAttempt({ outcome, reason, errorType }: AttemptEnd): void {
    if (!openTraces.delete(this)) return;
    for (const step of this.#stepSpans.keys()) this.endStep(step, false);
    const { span } = this.#attempt!;
    span.setAttributes({ "leasehold.outcome": outcome, ...(reason && { "leasehold.reason": reason }) });
    endSpan(this.api, span, errorType);
  }

  /** A callback of a shared connection runs in the context that opened it, which may be another tenant's. */
  getSubmitOrigin(): SubmitOrigin {
    const active = this.api.context.active();
    const parent = active.getValue(OWNER_KEY) === this ? active : this.context;
    return { pool: this.#pool, parent, tenantId: this.#tenantId };
  }
}
