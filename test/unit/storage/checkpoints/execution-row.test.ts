import * as fc from "fast-check";
import { expect, test } from "vitest";
import { createExecution } from "../../../../projections/executions.ts";
import { executionStatus } from "../../../../src/events/catalog.ts";
import {
  getBlockRow,
  parseExecutionRow,
  serializeExecutionRow,
  serializeRowBlock,
  splitRowBlock,
} from "../../../../src/storage/checkpoints/execution-row.ts";

const BLANK = createExecution(
  { tenantId: "é", executionId: "😀 1", pipeline: "p", executionClass: 1, status: "queued" },
  undefined,
  { position: 1, at: 0 },
);
const STRING_FIELDS = /^(pipeline|pipelineName|instance|poolKey|dedupeKey|traceparent|tracestate|decidedBy)$/;
const FLAG_FIELDS = /^(isReturned|ownsInstance|hasWrittenState)$/;

function getArbitraryValue(name: string, blankValue: unknown): fc.Arbitrary<unknown> {
  if (name === "status") return fc.constantFrom(...executionStatus.options);
  if (name === "tenantId" || name === "executionId") return fc.constant(blankValue);
  if (name === "token") return fc.option(fc.maxSafeNat(), { nil: undefined });
  const integer = fc.oneof(fc.nat(100), fc.integer({ min: name === "position" ? 1 : -(2 ** 31), max: 2 ** 48 }));
  const string = fc.oneof(fc.string({ unit: "binary" }), fc.constantFrom('\n"\\', "\ud800"));
  const value = STRING_FIELDS.test(name) ? string : FLAG_FIELDS.test(name) ? fc.constant(true) : integer;
  return fc.oneof(value, fc.constant(blankValue));
}

test("every field of an execution survives its row", async () => {
  const fields = Object.entries(BLANK).map(([name, value]) => [name, getArbitraryValue(name, value)]);
  const property = fc.property(fc.record(Object.fromEntries(fields)), (values) => {
    const execution = { ...BLANK, ...(values as object) };
    const stored = Buffer.from(serializeExecutionRow(execution)).toString();
    expect(parseExecutionRow(stored)).toStrictEqual(execution);
  });
  await fc.assert(property, { seed: 20270108, numRuns: 500 });
});

test("a block returns its rows in order, and the last row of a position", () => {
  const executions = [1, 11, 1, 21].map((position, index) => ({ ...BLANK, position, dedupeKey: `\r1\n${index}` }));
  const block = serializeRowBlock(executions);
  expect(splitRowBlock(block).map(parseExecutionRow)).toStrictEqual(executions);
  expect([11, 1, 21].map((position) => parseExecutionRow(getBlockRow(block, position)))).toEqual(executions.slice(1));
  expect(splitRowBlock(serializeRowBlock([]))).toEqual([]);
});
