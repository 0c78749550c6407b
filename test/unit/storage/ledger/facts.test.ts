import * as fc from "fast-check";
import { expect, test } from "vitest";
import { systemRandom } from "../../../../src/platform/random.ts";
import { decodeUntypedCommit, sealCommit } from "../../../../src/storage/ledger/chain.ts";
import { CommitBuilder } from "../../../../src/storage/ledger/commit-builder.ts";
import { toEventRecords } from "../../../../src/storage/ledger/event-records.ts";
import { EMPTY_HEAD } from "../../../../src/storage/ledger/ledger.ts";
import { assembleCommits } from "../../../support/records.ts";

function buildCommit(events) {
  const builder = new CommitBuilder<any>(EMPTY_HEAD, 0, systemRandom);
  for (const { at = 5, correlationId = "c", actor = { subject: "s" }, requestDigest, ...event } of events) {
    builder.advanceTo(at);
    builder.add(event, correlationId, actor, requestDigest);
  }
  return { commit: builder.seal(), maxBytes: builder.bytes };
}

const arbitraryEvent = fc.record({
  type: fc.constantFrom("Queued", "Granted"),
  at: fc.integer({ min: 0, max: 4e12 }),
  correlationId: fc.string({ unit: "binary" }),
  actor: fc.record(
    { subject: fc.constantFrom("a", "b"), name: fc.string({ unit: "binary" }) },
    { requiredKeys: ["subject"] },
  ),
  requestDigest: fc.constantFrom(undefined, "", "digest"),
  data: fc.dictionary(
    fc.constantFrom("a", "b", "c", "constructor", "return"),
    fc.option(fc.jsonValue(), { nil: undefined }),
  ),
});

test("any events are decoded as they were added, and their records give the same commit", async () => {
  const property = fc.property(fc.array(arbitraryEvent, { minLength: 1 }), (events) => {
    const { commit, maxBytes } = buildCommit(events);
    const decoded = decodeUntypedCommit(commit).map(({ type, at, correlationId, actor, requestDigest, data }) => ({
      type,
      at,
      correlationId,
      actor,
      requestDigest,
      data,
    }));
    expect(JSON.stringify(decoded)).toBe(JSON.stringify(events));
    const records = toEventRecords(commit);
    expect(assembleCommits(records)).toEqual([commit]);
    expect(records.reduce((sum, { body }) => sum + Buffer.byteLength(body), 0)).toBeLessThan(maxBytes);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test("a shape and an actor are stored once in a commit, however many shapes precede their second use", () => {
  const others = Array.from({ length: 5_000 }, (_, index) => ({ type: "Other", data: { [`key${index}`]: 1 } }));
  const repeated = { type: "Repeated", data: { id: "x" } };
  const { facts } = buildCommit([repeated, ...others, repeated]).commit;
  expect(facts.startsWith('[["Repeated","id"],5,"c",{"subject":"s"},null,"x",')).toBe(true);
  expect(facts.endsWith(',0,0,"c",0,null,"x"]')).toBe(true);
});

test.each([
  ["an index in place of its actor", '"actor":{"subject":"s"}', '"actor":0'],
  ["an array in place of its empty data", '"data":{}', '"data":[]'],
  ["a number in place of its empty data", '"data":{}', '"data":1'],
  ["null in place of its empty data", '"data":{}', '"data":null'],
  ["a null request digest", '"data":{}', '"data":{},"requestDigest":null'],
  ["a prototype in its data", '"data":{}', '"data":{"__proto__":{}}'],
  ["a time in another form", ".005Z", ".005+00:00"],
])("a record with %s is rejected, although its hash could match", (_, original, replacement) => {
  const event = { type: "Empty", data: {} };
  const [first, second] = toEventRecords(buildCommit([event, event]).commit);
  const changed = { ...second!, body: second!.body.replace(original, replacement) };
  expect(() => assembleCommits([first!, changed])).toThrow(expect.objectContaining({ position: 2 }));
});

test.each([
  ["source text as a key", [["T", "a: (globalThis.isInjected = true), b"], 0, "c", {}, null, 1]],
  ["a prototype as a key", [["T", "__proto__"], 0, "c", {}, null, { tenantId: "hidden" }]],
  ["a key that is no string", [["T", ["a"]], 0, "c", {}, null, 1]],
  ["an unknown shape index", [0, 0, "c", {}, null]],
  ["a missing value", [["T", "a"], 0, "c", {}, null]],
  ["a further event", [["T"], 0, "c", {}, null, 0, 0, "c", 0, null]],
])("facts with %s are not decoded", (_, values) => {
  expect(() => decodeUntypedCommit(sealCommit(EMPTY_HEAD, JSON.stringify(values), [""]))).toThrow("not a valid event");
  expect(globalThis).not.toHaveProperty("isInjected");
});
