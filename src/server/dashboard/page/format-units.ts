import type { TenantInfo } from "../../../protocol/results.ts";
import { formatCount } from "./format.ts";

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const UNIT_MS = { d: 86_400_000, h: 3_600_000, min: 60_000, s: 1_000, ms: 1 };
const amountFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const percentFormat = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1 });
const minuteFormat = new Intl.DateTimeFormat("en-GB", { timeStyle: "short" });
const weekdayMinuteFormat = new Intl.DateTimeFormat("en-GB", { weekday: "short", hour: "2-digit", minute: "2-digit" });

export function formatBytes(bytes: number): string {
  const exponent = Math.min(Math.floor(Math.log2(Math.max(1, bytes)) / 10), BYTE_UNITS.length - 1);
  return `${amountFormat.format(bytes / 1024 ** exponent)} ${BYTE_UNITS[exponent]}`;
}

export function formatPercent(fraction: number): string {
  return fraction > 0 && fraction < 0.001 ? "<0.1%" : percentFormat.format(fraction);
}

/** The hour and the minute, in the browser's time zone. */
export function formatMinute(time: number | string): string {
  return minuteFormat.format(new Date(time));
}

export function formatWeekdayMinute(time: string): string {
  return weekdayMinuteFormat.format(new Date(time));
}

/** Unlike `formatDuration`, it does not round, because it shows a setting. */
export function formatPeriod(ms: number): string {
  const [unit, unitMs] = Object.entries(UNIT_MS).find(([, each]) => ms % each === 0)!;
  return `${formatCount(ms / unitMs)} ${unit}`;
}

export function formatRateLimit(rateLimit: TenantInfo["rateLimit"]): string {
  return rateLimit === null ? "none" : `${formatCount(rateLimit.max)} per ${formatPeriod(rateLimit.perMs)}`;
}
