// A backoff removes a tenant from the rotation, so it must be justified by that tenant's own faults.
import type { EventData, Fault } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

/** The documented upper bound of the backoff for the `count`th fault, jitter included. */
function getMaxBackoffMs(count: number): number {
  return count <= 2 ? 0 : Math.ceil(750 * 1.5 ** (count - 3));
}

export class FaultChecker {
  readonly #lastFaults = new Map<string, { count: number; backoffUntil: number }>();

  restore(rows: SnapshotRows): void {
    for (const fault of rows.list("faults")) this.#lastFaults.set(fault.tenantId, fault);
  }

  recordFault(tenantId: string, { count, backoffMs }: Fault, at: number): void {
    const previousCount = this.#lastFaults.get(tenantId)?.count ?? 0;
    if (count > previousCount + 1 || backoffMs > getMaxBackoffMs(count)) {
      const fault = `fault ${count} with a backoff of ${backoffMs} ms`;
      fail("fair-turns", `tenant ${quoteId(tenantId)} is charged ${fault} after ${previousCount} faults`);
    }
    this.#lastFaults.set(tenantId, { count, backoffUntil: at + backoffMs });
  }

  checkBackoff({ tenantId, forMs }: EventData<"TenantThrottled">, at: number): void {
    if (at + forMs <= (this.#lastFaults.get(tenantId)?.backoffUntil ?? 0)) return;
    fail("fair-turns", `tenant ${quoteId(tenantId)} is backed off for ${forMs} ms, longer than its faults allow`);
  }
}
