import { Ajv2020 } from "ajv/dist/2020.js";
import { connect } from "@nats-io/transport-node";
import { expect, onTestFinished, test } from "vitest";
import { operations } from "../../../src/protocol/operations.ts";
import { waitForAbort, readAllEvents } from "../../support/rig.ts";
import { createErrorResponse, startHttpServer } from "./http-server.ts";

test("the operations work over HTTP, and their responses match the OpenAPI document", async () => {
  const { http, pool, addMember, broker } = await startHttpServer();
  const { body: document } = await http.get("/openapi.json");
  const ajv = new Ajv2020({ strict: false, validateFormats: false });
  const callOperation = async (name: string, fields: object = {}) => {
    const { status, body } = await http.post(name, fields);
    expect({ name, status, error: body.error ?? null }).toMatchObject({ status: 200 });
    expect(ajv.validate(document.components.schemas[`${name}Request`], fields), ajv.errorsText()).toBe(true);
    expect(ajv.validate(document.components.schemas[`${name}Result`], body), ajv.errorsText()).toBe(true);
    return body;
  };

  ajv.addSchema(document, "openapi");
  const expectMatchesSchema = (value: unknown, path: string, ...segments: string[]) => {
    const pointer = ["paths", path, ...segments, "content", "application/json", "schema"];
    const $ref = `openapi#/${pointer.map((segment) => encodeURIComponent(segment.replaceAll("/", "~1"))).join("/")}`;
    expect(ajv.validate({ $ref }, value), ajv.errorsText()).toBe(true);
  };
  const batch = [{ tenantId: "7", executionId: "unknown" }];
  for (const name of ["cancel", "execution"]) {
    expectMatchesSchema(batch, `/v1/pools/{pool}/${name}`, "post", "requestBody");
    expectMatchesSchema((await http.post(name, batch)).body, `/v1/pools/{pool}/${name}`, "post", "responses", "200");
  }
  for (const path of ["/v1/tokens", "/v1/tokens/revoke"]) {
    const fields = { tenantId: "7", actor: "ada" };
    expectMatchesSchema(fields, path, "post", "requestBody");
    expectMatchesSchema((await http.post(path, fields)).body, path, "post", "responses", "200");
  }
  expectMatchesSchema((await http.get("/v1/tokens")).body, "/v1/tokens", "get", "responses", "200");
  expect(document.paths["/v1/pools/{pool}/events"].get.responses).toHaveProperty("204");

  await callOperation("configure", { tenants: { 7: { weight: 2 } } });
  const ref = { tenantId: "7", executionId: "e" };
  await callOperation("submit", { ...ref, pipeline: "p", input: { n: 1 }, actor: "ada" });
  expect((await http.get("queue?tenantId=7&limit=1&explain=true")).body.entries).toEqual(
    (await pool.queue({ explain: true })).entries,
  );
  expect((await callOperation("rotation")).seats).toMatchObject([
    { tenantId: "7", weight: 2, queued: 1, first: [{ positionInTenant: 1 }] },
  ]);
  expect(await callOperation("cancel", ref)).toBe("cancelled");
  expect(await callOperation("retry", ref)).toBe("retried");
  await addMember({ memberId: "m", work: ({ signal }) => waitForAbort(signal).then(() => signal.throwIfAborted()) });
  expect(await callOperation("interrupt", { ...ref, attempt: 99 })).toBe("not_leased");
  const longPoll = callOperation("results", { refs: [ref], waitMs: 30_000 });
  expect(await callOperation("interrupt", ref)).toBe("interrupted");
  expect((await longPoll).finished).toMatchObject([{ status: "cancelled" }]);
  expect(await callOperation("input", ref)).toEqual({ input: { n: 1 } });
  await callOperation("execution", ref);
  await callOperation("setState", { tenantId: "7", instance: "i", name: "n", value: "v" });
  expect((await callOperation("state", { tenantId: "7", instance: "i" })).entries).toEqual([{ name: "n", value: "v" }]);
  await callOperation("ensureContainer", { tenantId: "7", containerId: "c" });
  await callOperation("ensureSchedule", {
    tenantId: "7",
    scheduleId: "s",
    everyMs: 3_600_000,
    submit: { pipeline: "p" },
  });
  for (const name of "pool tenants demand members executions queue schedules usage containers events pause unpause".split(
    " ",
  )) {
    await callOperation(name);
  }
  expect(await callOperation("removeSchedule", { tenantId: "7", scheduleId: "s" })).toBe("removed");
  expect(await callOperation("removeContainer", { tenantId: "7", containerId: "c" })).toBe("removed");
  await callOperation("drain", { memberId: "m", reason: "test" });

  const adminOperations = Object.entries(operations).filter(([, { callers }]) => callers.includes("admin"));
  expect(Object.keys(document.paths)).toEqual(
    expect.arrayContaining(adminOperations.map(([name]) => `/v1/pools/{pool}/${name}`)),
  );
  expect(await http.post("heartbeat", {})).toMatchObject(createErrorResponse(404, "unknown_operation"));
  expect(await http.get("cancel?tenantId=7&executionId=e")).toMatchObject(
    createErrorResponse(404, "unknown_operation"),
  );
  expect((await http.get("/v1/pools")).body).toEqual({ pools: ["etl"] });
  const { events } = (await http.get("events?types=ExecutionQueued,ExecutionCancelled")).body;
  expect(events.map(({ actor }: any) => actor.name)).toEqual(["ada", "http"]);

  await broker.kill();
  await expect.poll(async () => (await http.get("/readyz")).status).toBe(503);
  expectMatchesSchema((await http.get("/readyz")).body, "/readyz", "get", "responses", "503");
});

test("invalid input is rejected with the field's name, and writes nothing", async () => {
  const { http, pool } = await startHttpServer();
  const { position } = await pool.info();
  const bodyPrefix = '{"tenantId":"a","pipeline":"p"';
  const bodies: [string | Buffer, number, RegExp][] = [
    [`${bodyPrefix},"input":{"id":9007199254740993}}`, 400, /^input\.id: .*send it as a string/],
    [`${bodyPrefix},"inptu":1}`, 400, /^inptu: is not a known field/],
    [`${bodyPrefix},"__proto__":{"retries":1}}`, 400, /^__proto__: is not a known field/],
    [`${bodyPrefix},"op":"pause"}`, 400, /^op: /],
    [`${bodyPrefix},"input":"${"x".repeat(600_000)}"}`, 413, /^input: /],
    [`${bodyPrefix},"input":${"[".repeat(50_000)}${"]".repeat(50_000)}}`, 413, /levels deep/],
    [Buffer.concat([Buffer.from(`${bodyPrefix},"input":"`), Buffer.from([0xe9]), Buffer.from('"}')]), 400, /UTF-8/],
    ["tenantId=a&pipeline=p", 400, /not JSON/],
    ["null", 400, /JSON object/],
    ["", 400, /^tenantId: is required/],
  ];
  for (const [body, status, message] of bodies) {
    expect(await http.post("submit", body)).toMatchObject({
      status,
      body: { error: { message: expect.stringMatching(message) } },
    });
  }
  for (const path of [
    "queue?limit=ten",
    "queue?limit=1&limit=2",
    "queue?tenantId=%E9",
    "queue?tenant=a",
    "/v1/pools/a.b/queue",
    "/v1/pools/%E9/queue",
  ]) {
    expect(await http.get(path), path).toMatchObject(createErrorResponse(400, "invalid_request"));
  }
  expect(await http.post("pause?tenantId=a")).toMatchObject(createErrorResponse(400, "invalid_request"));
  expect(await http.post("retry", { tenantId: "a", executionId: "e", rum: 1 })).toMatchObject(
    createErrorResponse(400, "invalid_request"),
  );
  expect(await http.get("/v1/pools/other/queue")).toMatchObject(createErrorResponse(404, "pool_not_found"));
  expect(await http.get("execution?tenantId=a&executionId=e")).toMatchObject(createErrorResponse(404, "not_found"));
  expect((await pool.info()).position).toBe(position);

  const exactJson = '{"__proto__":1,"id":9007199254740991}';
  await http.post("submit", `\ufeff${bodyPrefix},"executionId":"e","input":${exactJson}}\r\n`);
  expect(await (await http.send("input?tenantId=a&executionId=e")).text()).toBe(`{"input":${exactJson}}`);
});

test("calls are batched, and a retry creates no second execution", async () => {
  const { http, pool, broker } = await startHttpServer();
  const monitor = await connect(broker.connection);
  onTestFinished(() => monitor.close());
  const messages: any[] = [];
  monitor.subscribe("leasehold.v1.etl.admin", { callback: (_, message) => void messages.push(message.json()) });
  await monitor.flush();

  const submission = { tenantId: "a", pipeline: "p" };
  const { body } = await http.post("submit", [submission, { tenantId: "a" }, submission]);
  expect(body).toMatchObject([{ ok: true }, { ok: false, error: { code: "invalid_request" } }, { ok: true }]);
  await monitor.flush();
  // The ids are generated before the first attempt, so the controller detects a duplicate message.
  expect(messages[0].map(({ executionId }: any) => typeof executionId)).toEqual(["string", "string", "string"]);
  await monitor.request("leasehold.v1.etl.admin", JSON.stringify(messages[0]), { timeout: 30_000 });
  expect((await pool.info()).counts.queued).toBe(2);

  // Separate requests are batched too, once their connections are open.
  await Promise.all(Array.from({ length: 50 }, () => http.get("pool")));
  messages.length = 0;
  const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  const responses = await Promise.all(
    Array.from({ length: 50 }, () => http.post("submit", submission, { "idempotency-key": '"once"', traceparent })),
  );
  expect(responses.filter(({ body }) => body.duplicate === false)).toHaveLength(1);
  await monitor.flush();
  expect(messages.some((message) => message.length > 1)).toBe(true);
  expect((await readAllEvents(pool, { types: ["ExecutionQueued"] })).slice(2)).toMatchObject([
    { data: { executionId: "once", traceparent } },
  ]);
  expect(await http.post("submit", { ...submission, input: 1 }, { "idempotency-key": "once" })).toMatchObject(
    createErrorResponse(409, "execution_conflict"),
  );
  await pool.configure({ tenants: { a: { maxQueued: 1 } } });
  expect(await http.post("submit", submission)).toMatchObject(createErrorResponse(429, "queue_full"));
});
