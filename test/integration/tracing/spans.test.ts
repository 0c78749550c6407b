import { EventEmitter, once } from "node:events";
import { context, createTraceState, ROOT_CONTEXT, SpanKind, SpanStatusCode, trace } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { InMemorySpanExporter, SimpleSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";
import type { ReadableSpan } from "@opentelemetry/sdk-trace";
import { RetryAfter } from "leasehold/member";
import { startTestPool } from "leasehold/testing";
import { expect, onTestFinished, test } from "vitest";
import { readAllEvents, startRig, waitForAbort } from "../../support/rig.ts";
import { startHttpServer } from "../http/http-server.ts";

const CALLER = { traceId: "a1".repeat(16), spanId: "b2".repeat(8), traceFlags: 1 };
const CALLER_TRACEPARENT = `00-${CALLER.traceId}-${CALLER.spanId}-01`;

function startSdk() {
  const exporter = new InMemorySpanExporter();
  trace.setGlobalTracerProvider(new TracerProvider({ spanProcessors: [new SimpleSpanProcessor({ exporter })] }));
  context.setGlobalContextManager(new AsyncLocalStorageContextManager());
  onTestFinished(() => [trace, context].forEach((api) => api.disable()));
  const listSpans = () => exporter.getFinishedSpans();
  const formatSpan = (span: ReadableSpan, depth: number): string[] => {
    const { name, attributes, status } = span;
    const words = [name.replace(/ \S+$/, ""), attributes["messaging.message.id"], attributes["leasehold.outcome"]];
    words.push(attributes["leasehold.reason"], status.code === SpanStatusCode.ERROR && attributes["error.type"]);
    return ["  ".repeat(depth) + words.filter(Boolean).join(" "), ...formatTree(span.spanContext().spanId, depth + 1)];
  };
  /** One line for each descendant of `parentId`, in the order in which siblings ended. */
  const formatTree = (parentId?: string, depth = 0) =>
    listSpans()
      .filter((span) => span.parentSpanContext?.spanId === parentId)
      .flatMap((span) => formatSpan(span, depth));
  return { listSpans, formatTree, recordSpan: (name: string) => trace.getTracer("user").startSpan(name).end() };
}

const runAsCaller = <Result>(action: () => Result, fields = {}) =>
  context.with(trace.setSpanContext(ROOT_CONTEXT, { ...CALLER, ...fields }), action);

const formatAttempt = (id: string, ending: string, workLines = [`    work ${id}`]) => [
  `  wait ${id}`,
  `  process ${id} ${ending}`,
  `    enter ${id}`,
  ...workLines,
  `    leave ${id}`,
];

test("an execution has the spans of the messaging conventions, which are parents of the user's and have no content", async () => {
  const { listSpans, formatTree, recordSpan } = startSdk();
  const { pool, startMember } = await startRig({ retryBackoffMs: 0 });
  const submission = { tenantId: "acme", executionId: "e", pipeline: "sync", input: "secret", retries: 1 };
  await runAsCaller(() => pool.submit(submission), { traceState: createTraceState("vendor=1") });
  await startMember({
    memberId: "m",
    participants: [{ name: "db", enter: () => recordSpan("connect"), leave: () => recordSpan("close") }],
    async work({ attempt }) {
      await new Promise(setImmediate);
      recordSpan("query");
      if (attempt === 1) throw Object.assign(new Error("secret"), { code: "secret", name: "secret" });
      return "secret";
    },
  });
  await pool.result(submission);

  const formatSteps = (work: string) => [
    "    enter e",
    "      connect",
    work,
    "      query",
    "    leave e",
    "      close",
  ];
  expect(formatTree(CALLER.spanId)).toEqual([
    "submit e",
    "  wait e",
    "  process e failed work_failed",
    ...formatSteps("    work e work_failed"),
    "  wait e",
    "  process e completed",
    ...formatSteps("    work e"),
  ]);
  const [submit, wait, process] = ["submit", "wait", "process"].map((operation) =>
    listSpans().find(({ name }) => name === `${operation} etl`),
  );
  const attributes = {
    "messaging.system.name": "leasehold",
    "messaging.destination.name": "etl",
    "leasehold.tenant.id": "acme",
    "leasehold.pipeline": "sync",
  };
  expect(submit).toMatchObject({
    kind: SpanKind.PRODUCER,
    attributes: { ...attributes, "messaging.operation.type": "send" },
  });
  expect(process).toMatchObject({
    kind: SpanKind.CONSUMER,
    attributes: {
      ...attributes,
      "messaging.operation.type": "process",
      "messaging.client.id": "m",
      "leasehold.attempt": 1,
    },
    links: [{ context: { spanId: submit!.spanContext().spanId } }],
  });
  const [release] = await readAllEvents(pool, { types: ["LeaseReleased"] });
  expect(release!.data.waitedMs).toBeGreaterThan(0);
  expect(wait!.duration[0] * 1e3 + wait!.duration[1] / 1e6).toBeGreaterThanOrEqual(release!.data.waitedMs);
  for (const span of listSpans()) {
    expect(span.spanContext().traceState?.serialize()).toBe("vendor=1");
    expect(span.droppedAttributesCount).toBe(0);
    expect(JSON.stringify([span.name, span.attributes, span.status, span.events])).not.toContain("secret");
  }
});

test("the context is carried through yields, delays, child submissions and the wait for children", async () => {
  const { formatTree, listSpans } = startSdk();
  const { pool, startMember } = await startRig();
  await startMember({
    async work(lease) {
      if (lease.pipeline === "child" || lease.waitCount > 0) return;
      if (lease.attempt === 1) return lease.yield();
      if (lease.attempt === 2) throw new RetryAfter(1);
      await lease.commit({ submit: ["c1", "c2"].map((executionId) => ({ executionId, pipeline: "child" })) });
      return lease.waitForChildren();
    },
  });
  await pool.result(await pool.submit({ tenantId: "acme", executionId: "p", pipeline: "parent" }));

  const childLines = ["c1", "c2"].flatMap((id) => [`submit ${id}`, ...formatAttempt(id, "completed")]);
  expect(formatTree()).toEqual([
    "submit p",
    ...formatAttempt("p", "returned yielded"),
    ...formatAttempt("p", "returned retry_after"),
    ...formatAttempt("p", "returned children", ["    work p", ...childLines.map((line) => `      ${line}`)]),
    ...formatAttempt("p", "completed"),
  ]);
  expect(new Set(listSpans().map((span) => span.spanContext().traceId)).size).toBe(1);
});

test("each execution of a batch stays in its own trace, and the participants are in that of the first", async () => {
  const { formatTree, recordSpan } = startSdk();
  const { pool, startMember } = await startRig();
  const refs = [];
  for (const executionId of ["e1", "e2"])
    refs.push(await pool.submit({ tenantId: "acme", executionId, pipeline: "p" }));
  await startMember({
    maxBatchSize: 8,
    maxBatchMs: 600_000,
    work: ({ executionId }) => recordSpan(`query-${executionId}`),
  });
  await Promise.all(refs.map((ref) => pool.result(ref)));

  expect(formatTree()).toEqual([
    "submit e1",
    ...formatAttempt("e1", "completed", ["    work e1", "      query-e1"]),
    "submit e2",
    "  wait e2",
    "  process e2 completed",
    "    work e2",
    "      query-e2",
  ]);
});

test("a lease gets no context from its member's caller, from another tenant's callback or from its drain", async () => {
  const { listSpans, recordSpan } = startSdk();
  const { pool, startMember } = await startRig();
  const [sharedConnection, started] = [new EventEmitter(), Promise.withResolvers<void>()];
  const member = await runAsCaller(() =>
    startMember({
      slots: 2,
      async work({ tenantId, draining, submit }) {
        if (tenantId === "a") {
          sharedConnection.emit("data");
          return void member.drain();
        }
        recordSpan("of-b");
        draining.addEventListener("abort", () => recordSpan("of-b"));
        const submitted = new Promise((resolve) =>
          sharedConnection.once("data", () => resolve(submit({ pipeline: "child", delayMs: 600_000 }))),
        );
        started.resolve();
        await Promise.all([submitted, once(draining, "abort")]);
      },
    }),
  );
  const ref = await runAsCaller(() => pool.submit({ tenantId: "b", pipeline: "p", traceparent: null }));
  await started.promise;
  await pool.result(await runAsCaller(() => pool.submit({ tenantId: "a", pipeline: "p" })));
  await pool.result(ref);

  const spans = listSpans().filter(
    ({ name, attributes }) => name === "of-b" || attributes["leasehold.tenant.id"] === "b",
  );
  expect(spans.map(({ name }) => name).toSorted()).toEqual([
    "enter etl",
    "leave etl",
    "of-b",
    "of-b",
    "process etl",
    "submit etl",
    "wait etl",
    "work etl",
  ]);
  const traceIds = new Set(spans.map((span) => span.spanContext().traceId));
  expect(traceIds.size).toBe(1);
  expect(traceIds).not.toContain(CALLER.traceId);
});

test("a container has no span, and its submits start traces or continue its own", async () => {
  const { formatTree } = startSdk();
  const { pool, startWorker } = await startRig();
  const submitted = Promise.withResolvers<void>();
  await runAsCaller(() =>
    startWorker({
      async run({ submit, signal }) {
        await submit({ executionId: "e1", pipeline: "p" });
        await trace.getTracer("user").startActiveSpan("poll", async (span) => {
          await submit({ executionId: "e2", pipeline: "p" });
          span.end();
        });
        submitted.resolve();
        await waitForAbort(signal);
      },
    }),
  );
  await pool.ensureContainer({ tenantId: "acme", containerId: "k" });
  await submitted.promise;
  expect(formatTree()).toEqual(["submit e1", "poll", "  submit e2"]);
});

test("an explicit context reaches the lease unchanged and is the parent, also over HTTP", async () => {
  const { listSpans, formatTree } = startSdk();
  const { http, pool, addMember } = await startHttpServer();
  await addMember({ work: ({ traceparent, tracestate }) => ({ traceparent, tracestate }) });
  const fields = { traceparent: CALLER_TRACEPARENT, tracestate: "vendor=1" };
  const work = { tenantId: "acme", pipeline: "p" };
  await runAsCaller(() => pool.submit({ ...work, executionId: "sdk", ...fields }), { traceId: "c3".repeat(16) });
  expect((await pool.result({ ...work, executionId: "sdk" })).output).toEqual(fields);
  await http.post("submit", { ...work, executionId: "http" }, fields);
  expect((await pool.result({ ...work, executionId: "http" })).output).toEqual(fields);

  const attemptLines = ["sdk", "http"].flatMap((id) => formatAttempt(id, "completed").map((line) => line.slice(2)));
  expect(formatTree(CALLER.spanId).toSorted()).toEqual(["submit sdk", ...attemptLines].toSorted());
  for (const span of listSpans()) expect(span.spanContext()).toMatchObject({ traceId: CALLER.traceId });
});

test("an unsampled trace stays unsampled, and rejections and participants' failures are errors", async () => {
  const { formatTree, listSpans } = startSdk();
  const testPool = await startTestPool();
  onTestFinished(() => testPool.close());
  const { pool } = testPool;
  const failUnlessUnsampled = ({ executionId }: { executionId: string }) => expect(executionId).toBe("unsampled");
  await testPool.member({
    participants: [{ name: "db", enter: failUnlessUnsampled, leave: failUnlessUnsampled }],
    work() {},
  });
  const work = { tenantId: "acme", pipeline: "p", retries: 0 };
  await pool.result(await runAsCaller(() => pool.submit({ ...work, executionId: "unsampled" }), { traceFlags: 0 }));
  expect(listSpans()).toEqual([]);

  const malformed = pool.submit({ ...work, executionId: "bad", traceparent: "00-zz" });
  await expect(malformed).rejects.toMatchObject({ code: "invalid_request" });
  await pool.result(await pool.submit({ ...work, executionId: "e" }));
  expect(formatTree()).toEqual([
    "submit bad invalid_request",
    "submit e",
    "  wait e",
    "  process e failed enter_failed",
    "    enter e enter_failed",
    "    leave e leave_failed",
  ]);
});
