// For any input file, `audit verify` returns a result or throws a coded error, with a message of bounded length.
import { writeFileSync } from "node:fs";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { ExportFile } from "../../../src/audit/export-file.ts";
import { auditHistory } from "../../../src/audit/verify.ts";
import { createAllEventTypes } from "../../support/all-event-types.ts";
import {
  writeExportFile,
  appendForgedEvents,
  formatExportLines,
  truncateHistory,
} from "../../support/audit-fixtures.ts";
import { FUZZ_OPTIONS } from "../../support/fuzz-options.ts";
import { parseRecord } from "../../support/records.ts";

const { history } = createAllEventTypes();
const lines = formatExportLines(history);
const fuzzOptions = { seed: FUZZ_OPTIONS.seed, numRuns: FUZZ_OPTIONS.runs * 3 };
const MAX_PROBLEM_CHARS = 2_000;

function createVerifier() {
  const path = writeExportFile("");
  return async (content: string[] | Uint8Array) => {
    writeFileSync(path, Array.isArray(content) ? content.join("\n") : content);
    const result = await auditHistory(new ExportFile(path).readHistory()).catch((error) => {
      if (error.code !== "ledger_unsupported") throw error;
      return { ok: false as const, problem: error.message as string };
    });
    if (!result.ok) expect(result.problem.length).toBeLessThan(MAX_PROBLEM_CHARS);
    return result;
  };
}

test("arbitrary bytes and arbitrary JSON are rejected", async () => {
  const verify = createVerifier();
  const content = fc.oneof(fc.uint8Array({ size: "medium" }), fc.array(fc.json()));
  await fc.assert(
    fc.property(content, async (input) => !(await verify(input)).ok),
    fuzzOptions,
  );
});

test("an export with spliced bytes passes only as the same history or a prefix of it", async () => {
  const verify = createVerifier();
  const original = Buffer.from(lines.join("\n"));
  const bytes = fc.oneof(
    fc.uint8Array({ maxLength: 3 }),
    fc.constantFrom(" ", "\n", ",", '"', "}", "0", "\\").map((each) => Buffer.from(each)),
  );
  const splice = fc.property(fc.nat(original.length), fc.nat(3), bytes, async (offset, deleteCount, inserted) => {
    const result = await verify(
      Buffer.concat([original.subarray(0, offset), inserted, original.subarray(offset + deleteCount)]),
    );
    if (result.ok) expect(result.head.hash).toBe(history[result.head.position - 1]!.hash);
  });
  await fc.assert(splice, fuzzOptions);
});

test("forged events with a valid hash chain produce an audit result", async () => {
  const verify = createVerifier();
  const bodies = history.map(parseRecord);
  const existingValues = bodies.flatMap(({ data }) => Object.values<unknown>(data));
  const value = fc.oneof(
    fc.jsonValue(),
    fc.constantFrom(...existingValues),
    fc.constantFrom(-1, 2 ** 53 - 1, "__proto__"),
  );
  const forgery = fc.tuple(fc.constantFrom(...bodies), fc.nat(), value).map(([{ type, data }, fieldIndex, changed]) => {
    const names = Object.keys(data);
    // In half of the cases no existing field changes, and only the event's position is invalid.
    return { type, data: { ...data, [names[fieldIndex % (2 * names.length)] ?? "unknown"]: changed } };
  });
  const arbitraryPosition = fc.integer({ min: 1, max: history.length });
  const property = fc.property(
    arbitraryPosition,
    fc.array(forgery, { minLength: 1, maxLength: 3 }),
    async (position, events) => {
      const result = await verify(formatExportLines(appendForgedEvents(truncateHistory(history, position), ...events)));
      if ("position" in result) expect(result.position).toBeGreaterThan(position);
    },
  );
  await fc.assert(property, fuzzOptions);
});

const registration = history.map(parseRecord).find(({ type }) => type === "MemberRegistered")!.data;
const forgeLine = (type: string, data: object) =>
  formatExportLines(appendForgedEvents(history.slice(0, 3), { type, data }))[3]!;

test.each([
  ["deep nesting", lines[3]!.replace('"data":{', `"data":{"deep":${"[".repeat(1e6)}${"]".repeat(1e6)},`)],
  [
    "deep nesting in a payload",
    lines[3]!.replace('"payload":{', `"payload":{"deep":${"[".repeat(1e6)}${"]".repeat(1e6)},`),
  ],
  ["a long run of escapes", lines[3]!.replace('"data":{', `"data": {"text":"${"\\n".repeat(2.5e6)}",`)],
  ["a long run of spaces", lines[3]!.replace("{", `{${" ".repeat(5e6)}"x":1,`)],
  ["a long string", lines[3]!.replace('"data":{', `"data": {"text":"${"x".repeat(5e6)}",`)],
  ["a long number", lines[3]!.replace('"position":4', `"position":4${"0".repeat(5e6)}`)],
  ["a billion slots", forgeLine("MemberRegistered", { ...registration, slots: 1e9 })],
  ["a long type", lines[3]!.replace('"type":"', `"type":"${"x".repeat(1e6)}`)],
])("a line with %s is rejected", async (_, line) => {
  expect(line).not.toBe(lines[3]);
  expect(await createVerifier()(lines.with(3, line))).toMatchObject({ ok: false });
});
