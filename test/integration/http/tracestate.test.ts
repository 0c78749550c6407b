import { expect, test } from "vitest";
import { normalizeTracestate } from "../../../src/protocol/tracestate.ts";
import { readAllEvents } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";
import { createErrorResponse, startHttpServer } from "./http-server.ts";

const traceparent = `00-${"a1".repeat(16)}-${"b2".repeat(8)}-01`;
const createMembers = (count: number, valueChars: number) =>
  Array.from({ length: count }, (_, index) => `k${index}=${"v".repeat(valueChars)}`);

test("tracestate is normalized, and truncated by whole members with the large ones first", () => {
  expect(normalizeTracestate(" a=1 ,\t,t@sys= x y\t")).toBe("a=1,t@sys= x y");
  expect(normalizeTracestate("")).toBe("");
  const small = createMembers(6, 97);
  expect(normalizeTracestate(small.join())).toBe(small.slice(0, 5).join());
  expect(normalizeTracestate([`large=${"v".repeat(200)}`, ...small.slice(0, 4)].join())).toBe(small.slice(0, 4).join());
  expect(normalizeTracestate(createMembers(32, 1).join())).toBe(createMembers(32, 1).join());
  for (const malformed of ["a", "A=1", "a=", "a=1=2", "a=é", "a=x\ty", "a=1\n", createMembers(33, 1).join()])
    expect(normalizeTracestate(malformed), malformed).toBeUndefined();
});

test("tracestate reaches the event, the CloudEvent and, after a restart, the grant", async () => {
  const { http, pool, broker, addController } = await startHttpServer();
  const submit = (executionId: string, fields: object, headers = {}) =>
    http.post("submit", { tenantId: "a", pipeline: "p", executionId, ...fields }, headers);
  await submit("header", {}, { traceparent, tracestate: "a=1,\tb=2" });
  await submit("malformed header", {}, { traceparent, tracestate: "A" });
  await submit("field", { traceparent, tracestate: "c=3" }, { traceparent, tracestate: "a=1" });
  await submit("another trace", { traceparent }, { traceparent, tracestate: "a=1" });
  await submit("no traceparent", { traceparent: null, tracestate: "a=1" });
  const rejected = await submit("malformed field", { traceparent, tracestate: "A" });
  expect(rejected).toMatchObject(createErrorResponse(400, "invalid_request"));
  expect(rejected.body.error.message).toMatch(/^tracestate: must be a W3C/);
  const events = await readAllEvents(pool, { types: ["ExecutionQueued"], payloads: true });
  expect(events.map(({ payload }) => payload?.tracestate)).toEqual(["a=1,b=2", undefined, "c=3", undefined, undefined]);

  const { nats } = await connectPlainClient(broker.connection, "leasehold.inbox.member.etl.m");
  const relayed = nats.subscribe("leasehold.events.etl.ExecutionQueued.*", { max: 1 })[Symbol.asyncIterator]().next();
  await nats.flush();
  await http.process.kill("SIGTERM");
  await addController({}, "--port", "0", "--relay-payloads");
  expect((await relayed).value.json()).toMatchObject({ traceparent, tracestate: "a=1,b=2" });
  await pool.info();
  const registration = { op: "register", correlationId: "c", incarnation: "i" };
  const reply = await nats.request("leasehold.v1.etl.member.m", JSON.stringify(registration), { timeout: 30_000 });
  expect(reply.json()).toMatchObject({ result: { grants: [{ traceparent, tracestate: "a=1,b=2" }] } });
});
