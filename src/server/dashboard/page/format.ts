import type { ChildCounts } from "../../../events/catalog.ts";

const integerFormat = new Intl.NumberFormat("en");
const compactFormat = new Intl.NumberFormat("en", { notation: "compact" });
const timeFormat = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const preciseTimeFormat = new Intl.DateTimeFormat("en-GB", {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
});
const dateFormat = new Intl.DateTimeFormat("en-GB", {
  day: "numeric",
  month: "short",
  year: "numeric",
  timeZoneName: "short",
});

export const formatCount = (value: number): string => integerFormat.format(value);
export const formatCompactCount = (value: number): string => compactFormat.format(value);
export const formatQuantity = (value: number, noun: string, plural = `${noun}s`): string =>
  `${formatCount(value)} ${value === 1 ? noun : plural}`;

/** In the browser's time zone, which `formatDate` shows. */
export const formatTime = (time: number | string): string => timeFormat.format(new Date(time));
export const formatPreciseTime = (time: number | string): string => preciseTimeFormat.format(new Date(time));
export const formatDate = (time: number | string): string => dateFormat.format(new Date(time)).replace(/,| at/, "");
export const formatDateTime = (time: number | string): string => `${formatTime(time)}, ${formatDate(time)}`;

export function formatDuration(ms: number): string {
  if (ms < 1_000) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 10_000) return `${(ms / 1_000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1_000);
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3_600)];
  if (minutes === 0) return `${seconds} s`;
  const formatRemainder = (amount: number, unit: string): string => (amount === 0 ? "" : ` ${amount} ${unit}`);
  if (hours === 0) return `${minutes} min${formatRemainder(seconds % 60, "s")}`;
  if (hours < 48) return `${hours} h${formatRemainder(minutes % 60, "min")}`;
  return `${formatCount(Math.floor(hours / 24))} d${formatRemainder(hours % 24, "h")}`;
}

export const formatTimeSince = (time: string, now: number): string => formatDuration(now - Date.parse(time));
export const formatTimeUntil = (time: string, now: number): string => formatDuration(Date.parse(time) - now);

export function formatExecutionClass(executionClass: number): string {
  return ["interactive", "batch"][executionClass] ?? `class ${executionClass}`;
}

export const BLOCK_REASON_LABELS = {
  pool_paused: "pool paused",
  tenant_paused: "paused",
  instance_paused: "instance paused",
  deadlock: "deadlocked",
  tenant_erasing: "being erased",
  memory_limit: "at its memory limit",
  crash_backoff: "backed off after crashes",
  rate_limited: "rate limited",
  max_concurrent: "at its cap",
  no_member: "no member",
};

export function formatChildCounts({ total, completed, failed, cancelled }: ChildCounts): string {
  return `${formatCount(completed)} of ${formatCount(total)} completed, ${formatCount(failed)} failed, ${formatCount(cancelled)} cancelled`;
}
