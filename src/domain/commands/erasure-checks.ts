// What an erasure prohibits: new content while it runs, and content from an earlier lease at any later time.
import { TOKENS_PER_MS } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";

export function checkNotErasing({ tenantErasures }: PoolState, tenantId: string): Rejection | undefined {
  if (!tenantErasures.isActive(tenantId)) return undefined;
  return new Rejection(
    "tenant_erasing",
    `tenant ${quoteValue(tenantId)} is being erased; its id can be used again when the erasure has completed`,
  );
}

/** Whether the execution lease with `token` was granted before an erasure of its tenant. */
export function isLeaseErased({ tenantErasures }: PoolState, tenantId: string, token: number): boolean {
  return token <= (tenantErasures.table.get(tenantId)?.throughToken ?? 0);
}

/**
 * Whether a worker's container predates an erasure of its tenant. `previousToken` comes from a replaced ledger, so it
 * is also compared with the time of the request.
 */
export function isContainerErased(state: PoolState, tenantId: string, previousToken: number): boolean {
  const erasure = state.tenantErasures.table.get(tenantId);
  if (erasure === undefined) return false;
  const throughToken = Math.max(erasure.throughToken, erasure.requestedAt * TOKENS_PER_MS);
  return erasure.completedAt === undefined || previousToken <= throughToken;
}
