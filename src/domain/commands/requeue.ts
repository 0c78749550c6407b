// How a lease ends after `interrupt` with `requeue`.
import type { LeaseEnd } from "./leases.ts";

/**
 * A failure or a partial result may be the effect of the interrupt, so it becomes a return, which uses no retry. A full
 * result stands, and so does a delay that the work requested.
 */
export function toRequeuedEnd(leaseEnd: LeaseEnd, isPartial = false): LeaseEnd {
  const { outcome, workMs, isCrash, payload } = leaseEnd;
  const returned: LeaseEnd = { outcome: "returned", reason: "interrupted", workMs, isCrash };
  const isResult = outcome === "completed" || outcome === "failed" || leaseEnd.reason === "children";
  if (isPartial && isResult) return returned;
  return outcome === "failed" ? { ...returned, payload } : leaseEnd;
}
