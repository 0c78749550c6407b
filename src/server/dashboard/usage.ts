// Usage per tenant in the 24 hours up to a time: the rows of a checkpoint store, the events after its head, and the
// leases that are still open.
import { compareStrings } from "../../platform/collections/ranked-list.ts";
import type { Lease } from "../../../projections/leases.ts";
import { Usage } from "../../../projections/usage.ts";
import { addLeaseUsage, addUsage, HOUR_MS } from "../../events/usage-totals.ts";
import type { UsageRow } from "../../events/usage-totals.ts";
import type { CheckpointStore } from "../../storage/checkpoints/store.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import { formatIsoTime } from "../../domain/queries/page.ts";
import type { TenantUsage, UsageSummary } from "./types.ts";

const HOURS = 24;
const TENANTS_SHOWN = 10;

export async function summarizeUsage(
  time: number,
  store: CheckpointStore,
  tail: AsyncIterable<readonly LedgerEvent[]> | [],
): Promise<UsageSummary> {
  const since = time - (time % HOUR_MS) - (HOURS - 1) * HOUR_MS;
  const tenants = new Map<string, TenantUsage>();
  const getTotals = (tenantId: string): TenantUsage =>
    tenants.getOrInsert(tenantId, {
      tenantId,
      leases: 0,
      waitedMs: 0,
      heldMs: 0,
      workMs: 0,
      runningCount: 0,
      runningMs: 0,
    });
  const { name } = new Usage(store).table;
  for (const row of store.listRowsByPrefix<UsageRow>(name, Usage.PREFIX, formatIsoTime(since))) {
    addUsage(getTotals(row.tenantId), row, row.leases);
  }

  const openLeases = new Map<number, Pick<Lease, "tenantId" | "grantedAt" | "batchToken">>();
  /** By batch, the time of its ended leases, which `heldMs` already includes. */
  const billedMs = new Map<number | undefined, number>();
  for (const lease of store.listRows("leases") as Iterable<Lease>) {
    openLeases.set(lease.token, lease);
    if (lease.batchBilledMs !== undefined) billedMs.set(lease.batchToken, lease.batchBilledMs);
  }
  for await (const events of tail) {
    for (const { type, at, data } of events) {
      if (type === "LeaseGranted" || type === "ContainerAssigned" || type === "ContainerReclaimed") {
        const batchToken = "batchToken" in data ? data.batchToken : undefined;
        openLeases.set(data.token, { tenantId: data.tenantId, grantedAt: at, batchToken });
      } else if ("heldMs" in data) {
        if (at >= since) addLeaseUsage(getTotals(data.tenantId), data);
        const batchToken = openLeases.get(data.token)?.batchToken ?? data.token;
        billedMs.set(batchToken, (billedMs.get(batchToken) ?? 0) + data.heldMs);
        openLeases.delete(data.token);
      }
    }
  }
  // A batch occupies one member, so it is counted once.
  const batches = new Map(openLeases.entries().map(([token, lease]) => [lease.batchToken ?? token, lease]));
  for (const [token, { tenantId, grantedAt }] of batches) {
    const totals = getTotals(tenantId);
    totals.runningCount += 1;
    totals.runningMs += Math.max(0, time - Math.max(since, grantedAt + (billedMs.get(token) ?? 0)));
  }

  const ranked = [...tenants.values()].sort(
    (a, b) => b.heldMs + b.runningMs - a.heldMs - a.runningMs || compareStrings(a.tenantId, b.tenantId),
  );
  return { since, until: time, tenantCount: tenants.size, top: ranked.slice(0, TENANTS_SHOWN) };
}
