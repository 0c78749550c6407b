// CSV for spreadsheets (RFC 4180), escaped so that user input is never evaluated or converted.
import { escapeControlCharacters } from "../../protocol/control-characters.ts";
import type { Cell, Columns } from "../common/output.ts";

/** Without it, Excel decodes the file with the system code page. */
const BYTE_ORDER_MARK = "\ufeff";

/**
 * Matches where a formula could begin, including full-width signs and leading spaces. In many locales Excel splits at
 * semicolons even inside quotes, so a cell may also begin after a semicolon.
 */
const FORMULA = /(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g;

/** Ids that a spreadsheet would convert to a different number, such as `007` to `7`. */
const CHANGED_AS_NUMBER = /^(?=(?:0\d+|\d{16,}|\d+e\d+)$)/i;

function formatCell(cell: Cell): string {
  if (typeof cell !== "string") return String(cell ?? "");
  const text = escapeControlCharacters(cell).replace(FORMULA, "$1'").replace(CHANGED_AS_NUMBER, "'");
  return /^[\w.:-]*$/.test(text) ? text : `"${text.replaceAll('"', '""')}"`;
}

export function formatCsv<Row>(rows: readonly Row[], columns: Columns<Row>): string {
  const lines = [Object.keys(columns), ...rows.map((row) => Object.values(columns).map((cell) => cell(row)))];
  return BYTE_ORDER_MARK + lines.map((line) => `${line.map(formatCell).join(",")}\r\n`).join("");
}
