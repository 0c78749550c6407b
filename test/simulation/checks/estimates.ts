// An estimate's value depends on the controller's clock, which a replay lacks. Whether there is one depends only on the
// events, and it is never before the execution was queued.
import type { WireMessage } from "./messages.ts";

/** Replaces each valid estimate in a query result by a constant. An invalid one stays, and so differs from a replay. */
export function classifyEstimates(result: WireMessage): WireMessage {
  if (result?.entries !== undefined) return { ...result, entries: result.entries.map(classifyEstimates) };
  const isValid = Date.parse(result?.estimatedStartAtUtc) >= Date.parse(result?.queuedAtUtc);
  return isValid ? { ...result, estimatedStartAtUtc: "valid" } : result;
}
