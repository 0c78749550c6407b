import * as fc from "fast-check";
import { expect, onTestFinished, test } from "vitest";
import { parseExactly } from "../../../../src/protocol/json.ts";
import { MAX_LOG_LINE_BYTES, serializeLogContent } from "../../../../src/protocol/log-lines.ts";
import { logLines } from "../../../../src/protocol/logs.ts";
import { createLogContent } from "../../../../src/sdk/member/log-content.ts";
import { processState } from "../../../../src/sdk/member/scope.ts";
import { createRedactor } from "../../../../src/sdk/supervisor/redact.ts";

const createLine = (message, fields?) => JSON.parse(`{${createLogContent(message, fields, MAX_LOG_LINE_BYTES).json}}`);

test("a field without a JSON form is converted or marked, and the others are kept", () => {
  const circular: any = {};
  circular.self = circular;
  const { proxy, revoke } = Proxy.revocable({}, {});
  revoke();
  let shared: unknown[] = [1];
  for (let depth = 0; depth < 30; depth += 1) shared = [shared, shared];
  const fields = {
    rows: 7,
    absent: undefined,
    id: 2n ** 64n,
    ratio: NaN,
    since: new Date(0),
    tags: new Set(["a"]),
    error: Object.assign(new Error("no route", { cause: "timeout" }), { code: "ENETUNREACH", password: "hidden" }),
    circular,
    proxy,
    shared,
    body: { data: Buffer.alloc(50_000_000) },
    get broken() {
      throw new Error("getter");
    },
  };
  expect(createLine("loaded", fields).fields).toEqual({
    rows: 7,
    id: "18446744073709551616",
    ratio: "NaN",
    since: "1970-01-01T00:00:00.000Z",
    tags: ["a"],
    error: { code: "ENETUNREACH", message: "no route (caused by timeout)" },
    circular: "[unserializable]",
    proxy: "[unserializable]",
    shared: "[too large]",
    body: "[too large]",
    broken: "[unserializable]",
  });
  expect([createLine(new Error("a"), new Error("b")), createLine({ n: 1 }, [2]), createLine(proxy, proxy)]).toEqual([
    { message: "a", fields: { error: { code: "error", message: "b" } } },
    { message: "{ n: 1 }", fields: { value: [2] } },
    { message: expect.any(String), fields: { value: "[unserializable]" } },
  ]);
});

test("a field is kept up to the depth that the controller accepts", () => {
  const nest = (depth) => JSON.parse(`${"[".repeat(depth)}${"]".repeat(depth)}`);
  expect(createLine("", { a: nest(31), b: nest(32) }).fields).toEqual({ a: nest(31), b: "[unserializable]" });
});

test("an oversized line keeps the start of its message and its small fields", () => {
  const { message, fields } = createLine("😀".repeat(9_000), { page: 3, body: "x".repeat(6_000) });
  expect(message).toMatch(/^(?:😀){1900,}… \[truncated\]$/u);
  expect(fields).toEqual({ page: 3, body: "[too large]" });
  const longest = "x".repeat(MAX_LOG_LINE_BYTES - 2);
  expect(createLine(longest)).toEqual({ message: longest });
});

test("startup values are redacted before a line is shortened", () => {
  processState.guard = { redact: createRedactor({ key: "s3cr3t-value" }) } as never;
  onTestFinished(() => {
    delete processState.guard;
  });
  expect(createLine("key s3cr3t-value", { nested: ["s3cr3t-value"] })).toEqual({
    message: "key [startupValues.key]",
    fields: { nested: ["[startupValues.key]"] },
  });
  expect(createLine("s3cr3t-value".repeat(1_000)).message).not.toContain("s3");
});

test("the controller accepts the line for any arguments, and counts the same size", async () => {
  const anything = fc.anything({ withBigInt: true, withMap: true, withTypedArray: true, stringUnit: "binary" });
  const long = fc.tuple(fc.string({ unit: "binary" }), fc.nat(200)).map(([text, count]) => text.repeat(count));
  const fields = fc.oneof(anything, fc.dictionary(fc.oneof(fc.string(), long), fc.oneof(anything, long)));
  const property = fc.property(fc.oneof(long, anything), fields, fc.integer({ min: 200, max: 3_000 }), (...args) => {
    const content = createLogContent(...args);
    const [line] = logLines.parse([parseExactly(`{${content.json}}`)]);
    expect(serializeLogContent(line.message, line.fields)).toEqual(content);
    expect(content.bytes).toBeLessThanOrEqual(args[2]);
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});
