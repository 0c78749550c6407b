// A user's program with the OpenTelemetry SDK that its argument names.
import assert from "node:assert/strict";
import { context, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { startTestPool } from "leasehold/testing";

const sdk = await import(process.argv[2]);
const spans = [];
const processor = { onStart() {}, onEnd: (span) => spans.push(span) };
trace.setGlobalTracerProvider(new (sdk.TracerProvider ?? sdk.BasicTracerProvider)({ spanProcessors: [processor] }));
context.setGlobalContextManager(new AsyncLocalStorageContextManager());

const testPool = await startTestPool();
await testPool.member({ work: () => trace.getTracer("consumer").startSpan("query").end() });
const { pool } = testPool;
await pool.result(await pool.submit({ tenantId: "acme", pipeline: "p" }));
await testPool.close();

const operations = new Map(spans.map((span) => [span.spanContext().spanId, span.name.split(" ")[0]]));
const edges = spans.map((span) => [span.name.split(" ")[0], operations.get(span.parentSpanContext?.spanId)]);
assert.deepEqual(Object.fromEntries(edges), {
  submit: undefined,
  wait: "submit",
  process: "submit",
  enter: "process",
  work: "process",
  query: "work",
  leave: "process",
});
