// Pausing, and throttling a tenant for its rate limit or its backoff.
import type { Request } from "../../protocol/operations.ts";
import type { CommandContext } from "./command-context.ts";

export function pauseLeasing(context: CommandContext, { tenantId, reason }: Request<"pause">): void {
  if (context.state.throttling.isPaused(tenantId ?? null)) return;
  context.emit({ type: "LeasingPaused", data: { tenantId: tenantId ?? null, reason } });
}

/** Also clears the tenant's faults, so that an operator who has deployed a fix need not wait for the backoff. */
export function resumeLeasing(context: CommandContext, { tenantId }: Request<"unpause">): void {
  const { throttling } = context.state;
  const isBackedOff = tenantId !== undefined && throttling.isBackedOff(tenantId);
  if (!isBackedOff && !throttling.isPaused(tenantId ?? null)) return;
  context.emit({ type: "LeasingResumed", data: { tenantId: tenantId ?? null } });
  if (isBackedOff) updateThrottle(context, tenantId);
}

/** Removes a tenant from its rings or returns it, as its rate limit and backoff require. Returns whether it must wait. */
export function updateThrottle(context: CommandContext, tenantId: string): boolean {
  const { state, now } = context;
  const { throttling, settings } = state;
  const backoffMs = throttling.faults.getRemainingBackoffMs(tenantId, now);
  const forMs =
    backoffMs || throttling.getRateLimitDelayMs(tenantId, settings.getTenantSettings(tenantId).rateLimit, now);
  if (forMs > 0)
    context.emit({ type: "TenantThrottled", data: { tenantId, forMs, isBackoff: backoffMs > 0 || undefined } });
  else if (throttling.isThrottled(tenantId)) context.emit({ type: "TenantUnthrottled", data: { tenantId } });
  return forMs > 0;
}
