import * as fc from "fast-check";
import { expect, test } from "vitest";
import { Rejection } from "../../../src/protocol/errors.ts";
import { SerializedContent, serializePayload } from "../../../src/protocol/json.ts";
import { MAX_CONTENT_BYTES, MAX_CONTENT_DEPTH } from "../../../src/protocol/limits.ts";
import { decodeMessage } from "../../../src/protocol/requests.ts";
import { MIN_SERIALIZED_BYTES } from "../../../src/protocol/serialized-requests.ts";

const SEED = 20270108;
const PADDING = JSON.stringify("x".repeat(MIN_SERIALIZED_BYTES));

const createRequest = (json, field = "input") => `{"op":"submit","${field}":[${PADDING},${json}],"correlationId":"é"}`;

/** Each request with its content as a payload or a rejection. */
function decodeToPayloads(bytes, keepsContentSerialized) {
  const decoded = decodeMessage(bytes, keepsContentSerialized);
  if (decoded instanceof Rejection) return decoded;
  return [decoded.body].flat().map((request) => ({
    ...request,
    input: serializePayload("input", request?.input),
    output: serializePayload("output", request?.output),
  }));
}

/** Asserts that both ways of decoding agree, and returns whether any content was left serialized. */
function compareDecodings(message) {
  // An offset, as in a socket's read buffer.
  const bytes = Buffer.concat([Buffer.from('"'), Buffer.from(message), Buffer.from('"}')]).subarray(1, -2);
  expect(decodeToPayloads(bytes, true)).toEqual(decodeToPayloads(bytes, false));
  return [decodeMessage(bytes, true).body]
    .flat()
    .some((request) => [request?.input, request?.output].some((value) => value instanceof SerializedContent));
}

test.for([
  '{"a":{"a":1,"b":[]},"b":{},"":null,"__proto__":true,"toJSON":false,"1a":0}',
  '"Köln 注文 📦 \u007f \u2028 !#[] \\" \\\\ \\b\\f\\n\\r\\t"',
  "[0,-0,-1.5,0.000001,1e-7,1.5e+21,0.30000000000000004,9007199254740991,100000000000000000000]",
])("canonical content %s is not parsed", (json) => {
  expect(compareDecodings(createRequest(json))).toBe(true);
  expect(compareDecodings(`[${createRequest(json, "output")},{},${createRequest(json)}]`)).toBe(true);
});

test.for([
  "1.0",
  "1.50",
  "1E3",
  "1e3",
  "1e+3",
  "0.0000001",
  "9007199254740993",
  "1e+999",
  "0.10000000000000001",
  "01",
  "1.",
  ".5",
  "-",
  "+1",
  "1e",
  "-0.0",
  "tru",
  "nul1",
  "",
  "[1,]",
  "[1}",
  '{"a"}',
  '{"a":1,}',
  "{a:1}",
  '{"a":1,"b":{"c":2},"a":3}',
  '{"b":1,"2":2}',
  '{"a": 1}',
  "[1,\n2]",
  '"\\u0041"',
  '"\\/"',
  '"\\x"',
  '"\\ud800"',
  '"a\nb"',
  `"${"a".repeat(40)}\t${"a".repeat(40)}"`,
  '"open',
])("other content %j is normalized or rejected", (json) => {
  expect(compareDecodings(createRequest(json))).toBe(false);
});

test("a repeated field, trailing bytes and invalid UTF-8 are decoded as in a small message", () => {
  const request = createRequest("1");
  for (const message of [
    `${request.slice(0, -1)},"input":2}`,
    `${request}}`,
    `[${request},1]`,
    Buffer.from(createRequest('"\xff"'), "latin1"),
  ])
    expect(compareDecodings(message)).toBe(false);
});

test("the depth and size limits are exact", () => {
  const createNested = (depth) => createRequest("[".repeat(depth - 1) + "]".repeat(depth - 1));
  expect(compareDecodings(createNested(MAX_CONTENT_DEPTH))).toBe(true);
  expect(compareDecodings(createNested(MAX_CONTENT_DEPTH + 1))).toBe(false);
  expect(compareDecodings(createNested(100_000))).toBe(false);
  const createSized = (bytes) => `{"input":["${"x".repeat(bytes - 4)}"]}`;
  expect(compareDecodings(createSized(MAX_CONTENT_BYTES))).toBe(true);
  expect(compareDecodings(createSized(MAX_CONTENT_BYTES + 1))).toBe(false);
});

test("a request serializes to the same JSON, which its digest covers", () => {
  const request = createRequest('{"a":[1,"b"]}');
  expect(JSON.stringify(decodeMessage(Buffer.from(request), true).body)).toBe(request);
});

test("any JSON value, intact or with one byte replaced, has the same payload or rejection", async () => {
  const byte = fc.oneof(fc.constantFrom(...Buffer.from('"\\,:[]{}0-.e \n')), fc.nat(255));
  let serializedCount = 0;
  const property = fc.property(
    fc.jsonValue({ stringUnit: "grapheme" }),
    fc.nat(),
    byte,
    (value, index, replacement) => {
      const json = Buffer.from(JSON.stringify(value));
      const [prefix, suffix] = createRequest("\0").split("\0");
      const createMessage = () => Buffer.concat([Buffer.from(prefix), json, Buffer.from(suffix)]);
      serializedCount += Number(compareDecodings(createMessage()));
      json[index % json.length] = replacement;
      compareDecodings(createMessage());
    },
  );
  await fc.assert(property, { seed: SEED, numRuns: 2_000 });
  expect(serializedCount).toBeGreaterThan(1_000);
});
