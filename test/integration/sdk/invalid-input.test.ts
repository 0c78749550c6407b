// Invalid and unusual requests, sent without the SDK.
import { expect, test } from "vitest";
import { createSubmission } from "../../support/gated-work.ts";
import { readAllEvents, startRig } from "../../support/rig.ts";
import { connectPlainClient } from "../../support/plain-nats-client.ts";

const createSubmitRequest = (fields: object) => ({
  correlationId: "c",
  op: "submit",
  ...createSubmission("e"),
  ...fields,
});
const createRequestWithInput = (json: string) =>
  JSON.stringify(createSubmitRequest({ input: 0 })).replace(/0}$/, `${json}}`);

const INVALID_REQUESTS: [body: unknown, expectedError: RegExp][] = [
  ["", /^invalid_request the message is not JSON/],
  ['{"op":"submit"', /^invalid_request the message is not JSON/],
  [Buffer.from([0x22, 0xff, 0x22]), /^invalid_request the message is not JSON in UTF-8/],
  ["null", /^invalid_request a request must be a JSON object/],
  [{ correlationId: "c" }, /^invalid_request op: /],
  [{ correlationId: "c", op: "launch" }, /^unknown_operation op: .*"launch"/],
  [{ correlationId: "c", op: "constructor" }, /^unknown_operation op: /],
  [{ correlationId: "c", op: "release" }, /^forbidden op: /],
  [createSubmitRequest({ correlationId: undefined }), /^invalid_request correlationId: is required/],
  [createSubmitRequest({ pipeline: undefined }), /^invalid_request pipeline: is required/],
  [createSubmitRequest({ pipeline: undefined, pipelin: "sync" }), /^invalid_request pipelin: is not a known field/],
  [createSubmitRequest({ tenantId: 7 }), /^invalid_request tenantId: /],
  [createSubmitRequest({ tenantId: "" }), /^invalid_request tenantId: /],
  [createSubmitRequest({ tenantId: "a\r\nPUB x 0" }), /^invalid_request tenantId: /],
  [createSubmitRequest({ tenantId: "\ud800" }), /^invalid_request tenantId: /],
  [createSubmitRequest({ executionId: "é".repeat(129) }), /^invalid_request executionId: .*256 bytes/],
  [createSubmitRequest({ delayMs: -1 }), /^invalid_request delayMs: /],
  [createSubmitRequest({ retries: "3" }), /^invalid_request retries: /],
  [createSubmitRequest({ executionClass: 0.5 }), /^invalid_request executionClass: /],
  [createSubmitRequest({ leaseTtlMs: 91 * 86_400_000 }), /^invalid_request leaseTtlMs: /],
  [createSubmitRequest({ input: "x".repeat(512 * 1024 + 1) }), /^too_large input: /],
  [createRequestWithInput("[".repeat(65) + "]".repeat(65)), /^too_large input\[0\].*64 levels/],
  [createRequestWithInput('{"id":9007199254740993}'), /^invalid_request input\.id: .*too large to keep exactly/],
  [{ correlationId: "c", op: "configure", tenants: { a: { weight: 0 } } }, /^invalid_request tenants\.a\.weight: /],
  [{ correlationId: "c", op: "queue", after: "nonsense" }, /^invalid_request after: /],
  [Array.from({ length: 513 }, () => ({})), /^too_large a message may contain at most 512/],
];

test("an invalid request gets an error code and a message that names the field, and writes nothing", async () => {
  const { pool, connection } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  const before = await readAllEvents(pool);
  for (const [body, expectedError] of INVALID_REQUESTS) {
    const { error } = await requestJson(body);
    expect.soft(`${error?.code} ${error?.message}`).toMatch(expectedError);
  }
  expect(await readAllEvents(pool)).toEqual(before);
  expect(await requestJson(createSubmitRequest({}))).toEqual({
    correlationId: "c",
    ok: true,
    result: { tenantId: "acme", executionId: "e", duplicate: false },
  });
});

test("one invalid request in an array does not fail the others, and a missing pool is rejected", async () => {
  const { connection } = await startRig();
  const { requestJson } = await connectPlainClient(connection);
  expect(
    await requestJson([
      createSubmitRequest({ correlationId: "1", retries: -1 }),
      7,
      createSubmitRequest({ correlationId: "3" }),
    ]),
  ).toMatchObject([
    { correlationId: "1", ok: false, error: { code: "invalid_request" } },
    { correlationId: null, ok: false, error: { code: "invalid_request" } },
    { correlationId: "3", ok: true },
  ]);
  expect((await requestJson(createSubmitRequest({}), "leasehold.v1.other.admin")).error.code).toBe("pool_not_found");
});

test("a large integer that a double holds keeps its digits", async () => {
  const { connection } = await startRig();
  const { requestJson, request } = await connectPlainClient(connection);
  const input = '{"id":9007199254740992,"text":"9007199254740993"}';
  await requestJson(createRequestWithInput(input));
  const reply = await request({ correlationId: "c", op: "input", tenantId: "acme", executionId: "e" });
  expect(reply.string()).toContain(input);
});

test("malformed pushes do not stop a member", async () => {
  const { pool, connection, startMember } = await startRig();
  await startMember({ memberId: "m", work: () => "fine" });
  const { nats, publish } = await connectPlainClient(connection);
  const pushes = [
    "",
    "{",
    "null",
    "[null,7]",
    { op: "launch" },
    { op: "lease" },
    { op: "lease", lease: { token: "x" } },
  ];
  for (const push of [...pushes, { op: "drain" }, { op: "interrupt" }]) publish("leasehold.v1.etl.push.m", push);
  await nats.flush();
  expect((await pool.result(await pool.submit(createSubmission("e")))).output).toBe("fine");
});
