// What the events of a batch mean, for the projections, the commands and the checker alike.

/** The member returned the lease before its batch reached it, which uses no attempt, grant or member time. */
export function isUnstarted({
  reason,
  isWaived,
}: {
  reason?: string | undefined;
  isWaived?: true | undefined;
}): boolean {
  return isWaived === true && reason === "not_started";
}

/** Lets a member report the expiry of one execution before the controller ends the leases of those that have finished. */
export const EXPIRY_REPORT_MS = 1_000;

/** What a batch's TTL adds to that of its executions, the last of which may start `maxBatchMs` late. */
export function getBatchMarginMs({ maxBatchMs = 0 }: { maxBatchMs?: number | undefined }): number {
  return maxBatchMs + EXPIRY_REPORT_MS;
}
