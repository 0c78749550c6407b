// The stored form of an execution. Finished executions are most of a store, so it is compact:
//
//   <position> LF <tenantId> LF <executionId> LF <status><mask><integers><strings>
//
// The first three parts are columns. The mask has a bit for each of `FIELDS` that differs from its default, and only
// those follow. The strings are the elements of a JSON array.
import { createExecution } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { executionStatus } from "../../events/catalog.ts";
import type { ExecutionStatus } from "../../events/catalog.ts";
import { verifyRowChecksum } from "./rows.ts";
import type { StoredRow } from "./rows.ts";

/** Selects a `StoredRow` from the columns of `executions`. */
export const STORED_EXECUTION = `concat(crc, ' ', position, char(10),
  (SELECT name FROM tenants WHERE key = tenant), char(10), id, char(10), row)`;

type ColumnName = "position" | "tenantId" | "executionId" | "status";
type FieldName = Exclude<keyof Execution, ColumnName>;
type Values = Record<string, number | string | true | undefined>;
/** An integer is stored relative to the field that is named here, which comes earlier and is defined. */
type Encoding = "string" | "flag" | "integer" | "position" | "submittedAt";

/** The most frequent come first, which keeps the mask short. */
const ENCODINGS: Record<FieldName, Encoding> = {
  pipeline: "string",
  submittedAt: "integer",
  changedAt: "submittedAt",
  queuedAt: "submittedAt",
  inputPosition: "position",
  attempts: "integer",
  finishPosition: "position",
  outcomePosition: "position",
  joined: "position",
  inputBytes: "integer",
  heapBytes: "integer",
  executionClass: "integer",
  pipelineName: "string",
  traceparent: "string",
  instance: "string",
  ownsInstance: "flag",
  hasWrittenState: "flag",
  poolKey: "string",
  dedupeKey: "string",
  progressPosition: "position",
  logPageCount: "integer",
  leaseTtlMs: "integer",
  retries: "integer",
  dueAt: "submittedAt",
  token: "integer",
  failures: "integer",
  decidedBy: "string",
  run: "integer",
  isReturned: "flag",
  lostLeases: "integer",
  requeuedBytes: "integer",
  sharedCrashCount: "integer",
  lateErrorPosition: "position",
  tracestate: "string",
  parentExecutionId: "string",
  scheduleId: "string",
  tickAt: "submittedAt",
  parentGroupId: "position",
  childIndex: "integer",
  instanceAncestorId: "string",
  finalChildCounts: "string",
  batchLimit: "integer",
};

function createBlankExecution(tenantId: string, executionId: string, position: number, status: string): Execution {
  const data = { tenantId, executionId, pipeline: "", executionClass: 1, status: status as "queued" };
  return createExecution(data, undefined, { position, at: 0 });
}

const BLANK = createBlankExecution("", "", 0, "");
const FIELDS = Object.entries(ENCODINGS).map(([name, encoding], index) => ({
  name,
  bit: 2 ** index,
  encoding,
  defaultValue: BLANK[name as FieldName],
  valueIndex: Object.keys(BLANK).indexOf(name),
}));
const STATUSES = executionStatus.options;

/** An integer is in base 48, lowest digit first. The last digit is a character from 32, and the others from 80. */
const [RADIX, LAST_DIGIT, OTHER_DIGIT] = [48, 32, 80];
const DIGIT_ZERO = 48;
const MINUS = 31;

/** Appends the character codes of `value` to `codes`. */
function encodeInteger(codes: number[], value: number): void {
  if (value < 0) codes.push(MINUS);
  let rest = Math.abs(value);
  while (rest >= RADIX) {
    // `%` is a library call for a value above 32 bits, such as a time.
    const quotient = Math.floor(rest / RADIX);
    codes.push((OTHER_DIGIT + (rest - quotient * RADIX)) | 0);
    rest = quotient;
  }
  codes.push((LAST_DIGIT + rest) | 0);
}

class IntegerReader {
  readonly #text: string;
  offset: number;

  constructor(text: string, offset: number) {
    this.#text = text;
    this.offset = offset;
  }

  readInteger(): number {
    let [value, scale] = [0, 1];
    let code = this.#text.charCodeAt(this.offset++);
    if (code < LAST_DIGIT) return -this.readInteger();
    for (; code >= OTHER_DIGIT; code = this.#text.charCodeAt(this.offset++), scale *= RADIX)
      value += scale * (code - OTHER_DIGIT);
    return value + scale * (code - LAST_DIGIT);
  }
}

function getBase({ position, submittedAt }: Execution, encoding: Encoding): number {
  return encoding === "position" ? position : encoding === "submittedAt" ? submittedAt : 0;
}

/** Reused by `serializeExecutionRow`. */
const fieldValues: unknown[] = Object.values(BLANK);

/** `execution` must have the field order of `createExecution`, because reading its fields by name is slow. */
export function serializeExecutionRow(execution: Execution): string {
  const { position, tenantId, executionId, status } = execution;
  let fieldCount = 0;
  // V8 compiles this to loads by index, whereas `Object.values` is a call into the runtime.
  for (const name in execution) fieldValues[fieldCount++] = execution[name as FieldName];
  const integers: number[] = [];
  let [strings, mask] = ["", 0];
  for (const { valueIndex, encoding, defaultValue, bit } of FIELDS) {
    const value = fieldValues[valueIndex];
    if (value === undefined || value === defaultValue) continue;
    mask += bit;
    if (encoding === "string") strings += (strings && ",") + JSON.stringify(value);
    else if (encoding !== "flag") integers.push((value as number) - getBase(execution, encoding));
  }
  const codes = [DIGIT_ZERO + STATUSES.indexOf(status)];
  encodeInteger(codes, mask);
  for (const integer of integers) encodeInteger(codes, integer);
  return `${position}\n${tenantId}\n${executionId}\n${String.fromCharCode(...codes)}${strings}`;
}

/** Ids have no control characters and JSON escapes them, so no row contains it. */
const ROW_SEPARATOR = "\r";

/** Several rows in one flat string, which is cheaper to keep in the heap and to pass to a thread than its parts. */
export type RowBlock = string;

export function serializeRowBlock(executions: readonly Execution[]): RowBlock {
  return ["", ...executions.map(serializeExecutionRow), ""].join(ROW_SEPARATOR);
}

export function splitRowBlock(block: RowBlock): string[] {
  return block.split(ROW_SEPARATOR).slice(1, -1);
}

/** `block` must have a row with `position`. Returns the last one. */
export function getBlockRow(block: RowBlock, position: number): string {
  const start = block.lastIndexOf(`${ROW_SEPARATOR}${position}\n`) + 1;
  return block.slice(start, block.indexOf(ROW_SEPARATOR, start));
}

/** For an execution whose fields are in any order, and omitted where they are undefined. */
export function normalizeExecution(fields: Execution): Execution {
  return { ...BLANK, ...fields };
}

export type RowColumns = [position: number, tenantId: string, executionId: string, ExecutionStatus, body: string];

export function splitExecutionRow(row: string): RowColumns {
  const tenantStart = row.indexOf("\n") + 1;
  const idStart = row.indexOf("\n", tenantStart) + 1;
  const bodyStart = row.indexOf("\n", idStart) + 1;
  return [
    Number(row.slice(0, tenantStart - 1)),
    row.slice(tenantStart, idStart - 1),
    row.slice(idStart, bodyStart - 1),
    STATUSES[row.charCodeAt(bodyStart) - DIGIT_ZERO]!,
    row.slice(bodyStart),
  ];
}

/** `JSON.stringify` takes three times as long for an object that contains a slice of another string. */
function copyString(slice: string): string {
  return [slice.slice(0, 1), slice.slice(1)].join("");
}

export function parseExecutionRow(row: string): Execution {
  const [position, tenantId, executionId, status, body] = splitExecutionRow(row);
  const execution = createBlankExecution(tenantId, copyString(executionId), position, status);
  const values = execution as unknown as Values;
  const reader = new IntegerReader(body, 1);
  const stringNames: string[] = [];
  for (let mask = reader.readInteger(), index = 0; mask > 0; mask = Math.floor(mask / 2), index += 1) {
    if (mask % 2 === 0) continue;
    const { name, encoding } = FIELDS[index]!;
    if (encoding === "string") stringNames.push(name);
    else values[name] = encoding === "flag" || reader.readInteger() + getBase(execution, encoding);
  }
  const strings = JSON.parse(`[${body.slice(reader.offset)}]`) as string[];
  for (const [index, name] of stringNames.entries()) values[name] = strings[index];
  return execution;
}

export function parseExecution(stored: StoredRow): Execution {
  return parseExecutionRow(verifyRowChecksum(stored));
}

/** Rows are found through indexes, which have no checksums. */
export function parseMatching(stored: StoredRow, matchesQuery: (execution: Execution) => boolean): Execution {
  const execution = parseExecution(stored);
  if (matchesQuery(execution)) return execution;
  throw new CorruptRowError(`an index returned the execution at position ${execution.position}, which does not match`);
}

const INDEXED_NAME_BITS = ["instance", "parentExecutionId"].map((name) => 2 ** Object.keys(ENCODINGS).indexOf(name));

/** The values of the columns `instance` and `parent`. Undefined if both are null, which needs only the row's mask. */
export function readIndexedNames(row: string, body: string): [string | null, string | null] | undefined {
  const mask = new IntegerReader(body, 1).readInteger();
  if (INDEXED_NAME_BITS.every((bit) => Math.floor(mask / bit) % 2 === 0)) return undefined;
  const { instance = null, parentExecutionId = null } = parseExecutionRow(row);
  return [instance, parentExecutionId];
}
