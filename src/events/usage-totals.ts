// Sums over the events that end leases.
import type { LeaseEndData } from "./catalog.ts";

export const HOUR_MS = 3_600_000;

export interface UsageTotals {
  leases: number;
  waitedMs: number;
  heldMs: number;
  workMs: number;
}

export interface UsageRow extends UsageTotals {
  readonly tenantId: string;
  readonly hourUtc: string;
}

export function createUsageRow(tenantId: string, hourUtc: string): UsageRow {
  return { tenantId, hourUtc, leases: 0, waitedMs: 0, heldMs: 0, workMs: 0 };
}

export function addUsage(totals: UsageTotals, added: Omit<UsageTotals, "leases">, leases: number): void {
  totals.leases += leases;
  totals.waitedMs += added.waitedMs;
  totals.heldMs += added.heldMs;
  totals.workMs += added.workMs;
}

/** The usage of one lease, from the event that ended it. */
export function addLeaseUsage(totals: UsageTotals, data: LeaseEndData): void {
  if (!data.isWaived) addUsage(totals, data, 1);
}
