import { scryptSync } from "node:crypto";
import * as fc from "fast-check";
import { poolKey } from "leasehold/supervisor";
import { expect, test } from "vitest";
import { serializeCanonical } from "../../../src/sdk/supervisor/canonical-json.ts";
import { toFailure } from "../../../src/sdk/member/failure.ts";
import { createRedactor } from "../../../src/sdk/supervisor/redact.ts";

const computeKey = (startupValues: unknown, adapterId = "etl") => poolKey({ adapterId, startupValues });

test("a key is scrypt over the sorted values, salted with the adapter id", async () => {
  const expected = scryptSync('{"a":[1,{"x":null,"y":true}],"b":"é"}', "etl", 16).toString("hex");
  expect(await computeKey({ b: "é", a: [1, { y: true, x: null }] })).toBe(expected);
  expect(await computeKey({}, "etl")).not.toBe(await computeKey({}, "ci"));
  expect(await computeKey(undefined)).toBe(await computeKey({}));
  expect(await poolKey({ adapterId: "etl", startupValues: { a: 1 }, poolKey: "shop" })).toBe("shop");
});

function reverseKeys(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(reverseKeys);
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(
    Object.entries(value)
      .map(([key, item]) => [key, reverseKeys(item)])
      .reverse(),
  );
}

test("key order never matters, and the canonical JSON round-trips, so distinct values never share it", async () => {
  const property = fc.property(fc.jsonValue({ stringUnit: "binary" }), (generated) => {
    const value = reverseKeys(reverseKeys(generated));
    const json = serializeCanonical(value);
    expect(serializeCanonical(reverseKeys(value))).toBe(json);
    expect(JSON.parse(json)).toStrictEqual(value);
  });
  await fc.assert(property, { seed: 7, numRuns: 500 });
});

test("similar values serialize differently", () => {
  const values = [
    0,
    -0,
    "0",
    null,
    "null",
    [],
    {},
    [[]],
    { 0: 0 },
    [0],
    "\ud800",
    "\ud801",
    "\ufffd",
    "\u00e9",
    "e\u0301",
    "a",
    "a\0",
    JSON.parse('{"__proto__":1}'),
    JSON.parse('{"__proto__":2}'),
  ];
  expect(new Set(values.map((value) => Buffer.from(serializeCanonical(value)).toString("hex"))).size).toBe(
    values.length,
  );
});

const circular: Record<string, unknown> = {};
circular.self = circular;

test.each([
  ["undefined", undefined],
  ["a function", () => "hunter2"],
  ["a symbol", Symbol("hunter2")],
  ["a BigInt", 1n],
  ["NaN", NaN],
  ["a Date", new Date()],
  ["a Map", new Map([["a", "hunter2"]])],
  ["a Buffer", Buffer.from("hunter2")],
  ["inherited properties", Object.create({ password: "hunter2" })],
  ["toJSON", { toJSON: () => "hunter2" }],
  ["a symbol key", { [Symbol("key")]: "hunter2" }],
  ["a hidden property", Object.defineProperty({}, "password", { value: "hunter2" })],
  ["holes", Object.assign([], { length: 2 ** 31 })],
  ["a named array property", Object.assign([], { password: "hunter2" })],
  ["a cycle", circular],
])("%s is rejected with its path and without its value", async (_name, db) => {
  const error = await computeKey({ db }).catch((thrown) => thrown);
  expect(error).toMatchObject({ code: "invalid_request", message: expect.stringMatching(/^startupValues\.db/) });
  expect(error.message).not.toContain("hunter2");
});

test("a value that expands exponentially through shared references is rejected", async () => {
  let value: unknown = "x";
  for (let level = 0; level < 50; level += 1) value = [value, value];
  await expect(computeKey(value)).rejects.toMatchObject({ code: "too_large" });
});

test("the password of a URL is redacted both percent-encoded and decoded", () => {
  const redact = createRedactor({ url: "postgres://app:p%40ss%2Fword@db", rawUrl: "mysql://app:se^cret%@db" });
  expect(redact("p%40ss%2Fword, p@ss/word")).toBe("[startupValues.url], [startupValues.url]");
  expect(redact("bad password se^cret%")).toBe("bad password [startupValues.rawUrl]");
});

test("startup values are redacted from errors, and the rest of the message is kept", () => {
  const redact = createRedactor({
    region: "us",
    url: "postgres://app:s3cret-pw@db",
    keys: ['a"b/long key'],
    blank: "",
  });
  expect(redact("status 401 in us")).toBe("status 401 in [startupValues.region]");
  expect(redact("bad password s3cret-pw")).toBe("bad password [startupValues.url]");
  expect(redact('{"k":"a\\"b/long key"} ?k=a%22b%2Flong%20key')).toBe(
    '{"k":"[startupValues.keys[0]]"} ?k=[startupValues.keys[0]]',
  );
  const error = new Error("failed", { cause: new RangeError("s3cret-pw") });
  for (const thrown of [error, Object.freeze(new Error("s3cret-pw")), "s3cret-pw", { pw: "s3cret-pw" }]) {
    const { message, stack } = toFailure(thrown, undefined, redact);
    expect(message).toContain("[startupValues.url]");
    expect(`${message}${stack}`).not.toContain("s3cret");
  }
});
