// Results go to standard output, as a table or as JSON. Diagnostics go to standard error.
import { once } from "node:events";
import { escapeControlCharacters } from "../../protocol/control-characters.ts";

/** A longer cell overflows its column instead of widening every row. */
const MAX_COLUMN_CHARS = 64;

/** Like `escapeControlCharacters`, but keeps line breaks. Use it only if they do not come from user input. */
export function escapeLinesForTerminal(text: string): string {
  return text.split("\n").map(escapeControlCharacters).join("\n");
}

/** JSON that parses to `value`, and is safe to print on a terminal. */
export function formatJson(value: unknown, indent?: number): string {
  return escapeLinesForTerminal(JSON.stringify(value ?? null, undefined, indent));
}

export function truncateText(text: string, maxChars = MAX_COLUMN_CHARS): string {
  return text.length > maxChars ? `${text.slice(0, maxChars - 1).replace(/[\ud800-\udbff]$/, "")}…` : text;
}

export type Cell = string | number | boolean | null | undefined;
export type Columns<Row> = Readonly<Record<string, (row: Row) => Cell>>;

export interface JsonFlag {
  readonly json?: boolean | undefined;
}

export function printJson(value: unknown): void {
  process.stdout.write(`${formatJson(value, 2)}\n`);
}

export function printLine(text: string): void {
  process.stdout.write(`${escapeControlCharacters(text)}\n`);
}

/** For unbounded output: applies backpressure from a slow reader. */
export async function streamLine(text: string): Promise<void> {
  if (!process.stdout.write(`${escapeControlCharacters(text)}\n`)) await once(process.stdout, "drain");
}

export function printDiagnostic(text: string): void {
  process.stderr.write(`${escapeControlCharacters(text)}\n`);
}

function alignColumns(rows: readonly (readonly Cell[])[]): string {
  const lines = rows.map((row) => row.map((cell) => escapeControlCharacters(String(cell ?? "-"))));
  const measureColumn = (column: number): number =>
    lines.reduce((width, line) => Math.max(width, Math.min(line[column]!.length, MAX_COLUMN_CHARS)), 0);
  const widths = lines[0]!.map((_, column) => measureColumn(column));
  const padded = lines.map((line) => line.map((cell, column) => cell.padEnd(widths[column]!)).join("  "));
  return `${padded.map((line) => line.trimEnd()).join("\n")}\n`;
}

export function formatTable<Row>(rows: readonly Row[], columns: Columns<Row>): string {
  return alignColumns([Object.keys(columns), ...rows.map((row) => Object.values(columns).map((cell) => cell(row)))]);
}

export function printTable<Row>(rows: readonly Row[], columns: Columns<Row>): void {
  process.stdout.write(formatTable(rows, columns));
}

export function printRows<Row>({ json }: JsonFlag, rows: readonly Row[], columns: Columns<Row>): void {
  if (json) printJson(rows);
  else printTable(rows, columns);
}

/** Prints the result of an operation on `subject`. */
export function printResult<Reply extends { result: string }>({ json }: JsonFlag, subject: string, reply: Reply): void {
  if (json) printJson(reply);
  else printLine(`${subject}: ${reply.result}`);
}

/** Prints one field per line, and omits null and undefined values. */
export function printFields(fields: object): void {
  const rows = Object.entries(fields)
    .filter(([, value]) => value !== null && value !== undefined)
    .map(([name, value]) => [name, typeof value === "object" ? JSON.stringify(value) : value]);
  process.stdout.write(alignColumns(rows));
}
