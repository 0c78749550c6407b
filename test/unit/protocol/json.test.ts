import { runInNewContext } from "node:vm";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseExactly, serializePayload } from "../../../src/protocol/json.ts";

const SEED = 20270108;

test("a JSON value is parsed back equal, with -0 and lone surrogates", async () => {
  const property = fc.property(fc.jsonValue({ stringUnit: "binary" }), fc.constantFrom(0, -0), (value, zero) => {
    const input = structuredClone([value, { zero, "\ud800": "\udc00\\", '\\"': "9007199254740993" }]);
    expect(parseExactly(serializePayload("input", input))).toEqual({ input });
  });
  await fc.assert(property, { seed: SEED, numRuns: 500 });
});

test("an integer becomes Infinity exactly where its digits would change, and never inside a string", async () => {
  const magnitude = fc.oneof(
    fc.bigInt({ min: 0n, max: 10n ** 20n }),
    fc.bigInt({ min: 2n ** 53n - 9n, max: 2n ** 53n + 9n }),
  );
  const property = fc.property(
    magnitude,
    fc.constantFrom("", "-"),
    fc.stringMatching(/^["\\1]{0,4}$/),
    (digits, sign, prefix) => {
      const literal = `${sign}${digits}`;
      const expected = String(Number(digits)) === String(digits) ? Number(literal) : Number(`${sign}Infinity`);
      const strings = [prefix, prefix + literal];
      expect(parseExactly(`[${JSON.stringify(strings)},${literal},${literal}.0E0]`)).toEqual([
        strings,
        expected,
        expected,
      ]);
    },
  );
  await fc.assert(property, { seed: SEED, numRuns: 500 });
});

test.each(["09007199254740993", "9007199254740993.", '"9007199254740993', "[9007199254740993,]"])(
  "%s is a syntax error",
  (json) => {
    expect(() => parseExactly(json)).toThrow(SyntaxError);
  },
);

test("objects without a prototype or from another realm are plain, and toJSON() is used", () => {
  const input = [
    Object.create(null),
    runInNewContext("({ a: [1], b: undefined })"),
    new Date(0),
    new URL("https://example.com"),
    -0,
  ];
  expect(serializePayload("input", input)).toBe(
    '{"input":[{},{"a":[1]},"1970-01-01T00:00:00.000Z","https://example.com/",-0]}',
  );
});

test("a value that is small in memory and huge as JSON is rejected without being serialized", () => {
  const repeatedString = Array(100_000).fill("x".repeat(500_000));
  const repeatedKey = Array(100_000).fill({ ["k".repeat(500_000)]: 0 });
  const repeatedArray = Array(1_000).fill(Array(1_000).fill(Array(1_000).fill(0)));
  for (const input of [repeatedString, repeatedKey, repeatedArray]) {
    expect(serializePayload("input", input)).toEqual({
      code: "too_large",
      message: "input: is larger than 524288 bytes as JSON",
    });
  }
  expect(serializePayload("input", Array(262_143).fill(0))).toHaveLength(524_287 + '{"input":}'.length);
});

test("a class instance whose data are own properties is sent as a plain object", () => {
  class Entity {
    id = 1;
    save() {}
  }
  function Row() {
    this.id = 2;
  }
  Row.prototype.save = () => {};
  expect(serializePayload("input", [new Entity(), new Row()])).toBe('{"input":[{"id":1},{"id":2}]}');
});
