// Rows as a Markdown table. A row has a figure of ours, perhaps one to compare it with, and perhaps a bound.

function formatNumber(value) {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

/** Bounds are on the ratio or, where there is nothing to compare with, on our own figure. */
export function evaluateRow(row) {
  const { ours, other, atLeast, atMost, aim } = row;
  const ratio = other === undefined ? undefined : ours / other;
  if ((atLeast ?? atMost) === undefined) return { ...row, ratio };
  const meetsBound = (bound) => (atLeast === undefined ? (ratio ?? ours) <= bound : (ratio ?? ours) >= bound);
  const verdict = aim !== undefined && meetsBound(aim) ? "aim met" : meetsBound(atLeast ?? atMost) ? "met" : "short";
  return { ...row, ratio, verdict };
}

function formatCells({ name, unit, ours, other, otherName, ratio, atLeast, atMost, aim, verdict, stallMs }) {
  const formatBound = (value) => `${value}${ratio === undefined ? ` ${unit}` : "×"}`;
  return {
    Case: name,
    Leasehold: `${formatNumber(ours)} ${unit}`,
    Against: other && `${formatNumber(other)} (${otherName})`,
    Ratio: ratio && `${ratio.toFixed(2)}×`,
    Must: verdict && (atLeast === undefined ? `≤ ${formatBound(atMost)}` : `≥ ${formatBound(atLeast)}`),
    Aim: aim && formatBound(aim),
    Result: verdict,
    "Longest stall": stallMs ? `${formatNumber(stallMs)} ms` : undefined,
  };
}

export function formatTable(rows) {
  const all = rows.map(formatCells);
  const columns = Object.keys(all[0]).filter((column) => all.some((row) => row[column] !== undefined));
  const lines = [columns, columns.map(() => "---"), ...all.map((row) => columns.map((column) => row[column] ?? ""))];
  const widths = columns.map((_, index) => Math.max(...lines.map((line) => line[index].length)));
  return lines.map((line) => `| ${line.map((cell, index) => cell.padEnd(widths[index])).join(" | ")} |`).join("\n");
}
