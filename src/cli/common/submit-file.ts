// `submit --file`: validates every row of a JSON Lines file before submitting any, so that a corrected file can be
// resubmitted.
import type { Pool, Submission } from "../../sdk/client/pool.ts";
import { hasCode, LeaseholdError, Rejection } from "../../protocol/errors.ts";
import { parseExactly, serializePayload } from "../../protocol/json.ts";
import { checkRequest } from "../../protocol/requests.ts";
import type { Submitted } from "../../protocol/results.ts";
import { ADMIN } from "../../protocol/subjects.ts";
import { readLines } from "./line-reader.ts";
import { printDiagnostic } from "./output.ts";
import { showProgress } from "./progress.ts";

const MAX_REPORTED_LINES = 20;
const MAX_BATCH_ROWS = 1_000;
const MAX_BATCH_CHARS = 4 * 1024 * 1024;
/** Fields of a request that are not valid in a submission. */
const ENVELOPE_FIELDS = ["op", "correlationId", "actor"];

/**
 * Validated rows that are submitted together. They are buffered as bytes, which are off-heap and smaller than objects.
 */
interface RowBatch {
  readonly lineNumbers: readonly number[];
  /** One row per line. */
  readonly bytes: Buffer;
}

export interface CheckedFile {
  readonly rowCount: number;
  readonly batches: readonly RowBatch[];
  readonly defaults: Partial<Submission>;
}

/** SQL exports write `null` for an absent field. Only for `input` is it a value. */
function applyDefaults(row: object, defaults: Partial<Submission>): Submission {
  const fields: Record<string, unknown> = { ...defaults, ...row };
  for (const name of Object.keys(row)) {
    if (fields[name] === null && name !== "input") fields[name] = defaults[name as keyof Submission];
  }
  return fields as Submission;
}

/** Why the row cannot be submitted, if it cannot. */
function findRowError(text: string, defaults: Partial<Submission>): string | undefined {
  let row: unknown;
  try {
    row = parseExactly(text);
  } catch (error) {
    return `is not JSON (${(error as Error).message}); write one complete object on each line`;
  }
  if (typeof row !== "object" || row === null || Array.isArray(row)) {
    return 'must be one object, such as {"tenantId":"acme","pipeline":"sync","input":1}';
  }
  const envelopeField = ENVELOPE_FIELDS.find((field) => field in row);
  if (envelopeField !== undefined) return `${envelopeField}: is not a known field`;
  const submission = applyDefaults(row, defaults);
  const checks = [
    checkRequest({ ...submission, op: "submit", correlationId: "-" }, ADMIN),
    serializePayload("input", submission.input),
  ];
  return checks.find((check) => check instanceof Rejection)?.message;
}

/** `-` is standard input. */
export async function readRows(file: string, defaults: Partial<Submission>): Promise<CheckedFile> {
  const batches: RowBatch[] = [];
  let [pendingText, lineNumbers] = ["", [] as number[]];
  const closeBatch = (): void => {
    if (lineNumbers.length > 0) batches.push({ lineNumbers, bytes: Buffer.from(pendingText) });
    [pendingText, lineNumbers] = ["", []];
  };
  let [rowCount, invalidRowCount] = [0, 0];
  for await (const { lineNumber, text } of readLines(file)) {
    const error = findRowError(text, defaults);
    if (error !== undefined) {
      printDiagnostic(`line ${lineNumber}: ${error}`);
      if (++invalidRowCount === MAX_REPORTED_LINES) break;
      continue;
    }
    rowCount += 1;
    pendingText += `${text}\n`;
    if (lineNumbers.push(lineNumber) === MAX_BATCH_ROWS || pendingText.length > MAX_BATCH_CHARS) closeBatch();
  }
  closeBatch();
  if (invalidRowCount === 0) return { rowCount, batches, defaults };
  const count =
    invalidRowCount === 1
      ? "1 row is"
      : `${invalidRowCount === MAX_REPORTED_LINES ? "at least " : ""}${invalidRowCount} rows are`;
  throw new LeaseholdError("invalid_request", `${count} invalid, so nothing was submitted`);
}

/** Yields each accepted row, and prints the line number of each rejected one. */
export async function* submitRows(pool: Pool, { rowCount, batches, defaults }: CheckedFile): AsyncGenerator<Submitted> {
  let sentCount = 0;
  for (const { lineNumbers, bytes } of batches) {
    showProgress(`submitted ${sentCount} of ${rowCount}`);
    sentCount += lineNumbers.length;
    const rows = bytes.toString().split("\n", lineNumbers.length);
    const results = await Promise.allSettled(
      rows.map((text) => pool.submit(applyDefaults(JSON.parse(text) as object, defaults))),
    );
    showProgress("");
    for (const [index, result] of results.entries()) {
      const line = lineNumbers[index]!;
      if (result.status === "fulfilled") {
        yield result.value;
        continue;
      }
      const error = result.reason as LeaseholdError;
      const { code, message } = error;
      if (code === "pool_not_found") throw error;
      if (hasCode(error, "unavailable", "closed")) {
        const status = `lines ${line} to ${lineNumbers.at(-1)!} may have been submitted, and later ones were not`;
        throw new LeaseholdError(code, `${message}; ${status}`);
      }
      printDiagnostic(`line ${line} (${code}): ${message}`);
    }
  }
}
