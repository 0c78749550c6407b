import { expect, test } from "vitest";
import { decodeEventRuns, serializeEventRun } from "../../../src/protocol/compact-events.ts";

const formatCursor = (position) => `ledger--4-00000000-0123abcd:${position}:${"f".repeat(64)}`;

function createEvents(values, fields = () => ({})) {
  return values.map((value, index) => ({
    position: 9 + 2 * index,
    cursor: formatCursor(9 + 2 * index),
    type: "LeaseGranted",
    version: 1,
    at: new Date(index * 999).toISOString(),
    correlationId: `c.${index}`,
    actor: index % 2 === 0 ? { subject: "controller" } : { subject: "admin", name: "operator" },
    data: value === undefined ? { tenantId: "acme" } : { tenantId: "acme", value },
    ...fields(index),
  }));
}

function encodeAndDecode(events) {
  const encodable = events.map((event) => ({
    ...event,
    payload: JSON.stringify(event.payload),
    isErased: event.isErased ?? false,
  }));
  return [...decodeEventRuns([JSON.parse(serializeEventRun(events[0].cursor, encodable))])] as any[];
}

test.each([
  { name: "one event", values: ["a"] },
  { name: "strings that are prefixes of each other", values: ["tenant-10", "tenant-1", "tenant-100", "tenant-2"] },
  { name: "an empty string and escapes", values: ['a"\\', "", "\n"] },
  { name: "a common prefix that ends inside a surrogate pair", values: ["a😀", "a😁"] },
  { name: "numeric strings", values: ["11", "12"] },
  { name: "the extreme integers", values: [Number.MAX_SAFE_INTEGER, 0, 1] },
  { name: "integers whose difference is not exact", values: [Number.MAX_SAFE_INTEGER, 1 - Number.MAX_SAFE_INTEGER] },
  { name: "fractions", values: [0.1, 0.3, 1e300] },
  { name: "mixed types", values: [null, "1", 1, true, [null, [1]], { a: 1 }] },
  { name: "only nulls", values: [null, null] },
  { name: "an optional field", values: [1, undefined, 2, undefined] },
])("the compact encoding keeps $name, and the order of fields", ({ values }) => {
  const events = createEvents(values);
  expect(JSON.stringify(encodeAndDecode(events))).toBe(JSON.stringify(events));
});

test("the compact encoding distinguishes present, absent and erased payloads", () => {
  const events = createEvents([1, 2, 3], (index) => [{ payload: { input: null } }, {}, { isErased: true }][index]!);
  expect(encodeAndDecode(events)).toStrictEqual(events);
});

test("decoded events share no object", () => {
  const tokens = [1];
  const [first, , third] = encodeAndDecode(createEvents([tokens, tokens, tokens]));
  expect(first.data.value).not.toBe(third.data.value);
  expect(first.actor).not.toBe(third.actor);
});
