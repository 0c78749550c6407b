// Parsers for flag values. An invalid value is a usage error.
import { InvalidArgumentError } from "commander";
import { instant } from "../../protocol/fields.ts";
import { parseExactly } from "../../protocol/json.ts";

const UNIT_MS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1_000, ms: 1 };
const UNIT_BYTES = { TiB: 2 ** 40, TB: 1e12, GiB: 2 ** 30, GB: 1e9, MiB: 2 ** 20, MB: 1e6, KiB: 1024, KB: 1e3, B: 1 };

/** Uses the largest unit that is exact. `units` is in descending order. */
function formatAmount(amount: number, units: Record<string, number>): string {
  const sizes = Object.entries(units);
  const [unit, size] = sizes.find(([, size]) => amount >= size && amount % size === 0) ?? sizes.at(-1)!;
  return `${amount / size}${unit}`;
}

export const formatDuration = (ms: number): string => formatAmount(ms, UNIT_MS);
export const formatByteCount = (bytes: number): string => formatAmount(bytes, UNIT_BYTES);

export function parseInteger(value: string): number {
  if (/^\d{1,15}$/.test(value)) return Number(value);
  throw new InvalidArgumentError("Specify a non-negative integer.");
}

export function parsePositiveInteger(value: string): number {
  if (parseInteger(value) > 0) return Number(value);
  throw new InvalidArgumentError("Specify a positive integer.");
}

export function parsePort(value: string): number {
  if (/^\d{1,5}$/.test(value) && Number(value) <= 65_535) return Number(value);
  throw new InvalidArgumentError("Specify a port from 1 to 65535, or 0 for a free one.");
}

/** Returns milliseconds. A number without a unit is rejected, because it could mean seconds or milliseconds. */
export function parseDuration(value: string): number {
  if (value === "0") return 0;
  const [, amount, unit] = /^(\d+(?:\.\d+)?) ?(ms|s|m|h|d)$/.exec(value) ?? [];
  if (unit !== undefined) return Math.round(Number(amount) * UNIT_MS[unit as keyof typeof UNIT_MS]);
  throw new InvalidArgumentError("Specify a number with its unit, such as 500ms, 30s, 15m, 2h or 7d.");
}

export function parseByteCount(value: string): number {
  const [, amount, unit = "B"] = /^(\d{1,15}(?:\.\d+)?) ?([KMGT]i?B|B)?$/.exec(value) ?? [];
  if (amount !== undefined) return Math.round(Number(amount) * UNIT_BYTES[unit as keyof typeof UNIT_BYTES]);
  throw new InvalidArgumentError("Specify a number of bytes, with or without a unit, such as 500MB or 2GiB.");
}

export function parseRate(value: string): { max: number; perMs: number } {
  const [, max, amount, unit] = /^(\d{1,15})\/([\d.]*)(\w+)$/.exec(value) ?? [];
  if (max !== undefined) return { max: Number(max), perMs: parseDuration(`${amount || 1}${unit}`) };
  throw new InvalidArgumentError("Specify a count and a duration, such as 10/s or 100/5m.");
}

export function formatRateLimit({ max, perMs }: { max: number; perMs: number }): string {
  return `${max}/${formatDuration(perMs)}`;
}

export function parseFraction(value: string): number {
  if (/^(0?\.\d+|0|1(\.0+)?)$/.test(value)) return Number(value);
  throw new InvalidArgumentError("Specify a number from 0 to 1, such as 0.2.");
}

export function parseTime(value: string): string {
  if (instant.safeParse(value).success) return value;
  throw new InvalidArgumentError("Specify a date, or a time with its zone, such as 2027-01-31T09:00:00Z.");
}

/** Wrapped, because commander treats `null` as a missing value. The SDK rejects an integer that would be rounded. */
export interface JsonArgument {
  readonly value: unknown;
}

export function parseJsonArgument(value: string): JsonArgument {
  try {
    return { value: parseExactly(value) };
  } catch (error) {
    throw new InvalidArgumentError(`It is not JSON: ${(error as Error).message}.`);
  }
}

export function parseLabel(text: string): [name: string, value: string] {
  const separatorIndex = text.indexOf("=");
  if (separatorIndex > 0) return [text.slice(0, separatorIndex), text.slice(separatorIndex + 1)];
  throw new InvalidArgumentError("Specify name=value, such as version=1.4.2.");
}

/** For a repeatable flag. Values are not split, because an id may contain a comma. */
export function createCollector<Value>(parse: (text: string) => Value) {
  return (text: string, previous?: readonly Value[] | false): Value[] => [...(previous || []), parse(text)];
}

export const collectRepeated = createCollector(String);
