// Counts the starts and exits of one pool's supervised processes.
import { isIsolationDrainReason } from "../../protocol/reasons.ts";
import type { Child } from "./child.ts";

/** A drain reason is arbitrary text and may quote a tenant, so only its cause is counted. */
const DRAIN_CAUSES = {
  idle: (reason) => reason === "idle",
  shutdown: (reason) => /^(its spec |the supervisor is closing$|SIG(TERM|INT)$)/.test(reason),
  max_leases: (reason) => reason.startsWith("the process has reached maxLeases"),
  max_memory: (reason) => /^the process uses \d+ MiB/.test(reason),
  isolation: isIsolationDrainReason,
  other: () => true,
} satisfies Record<string, (reason: string) => boolean>;

export class ProcessCounters {
  startCount = 0;
  crashCount = 0;
  killCount = 0;
  /** Every cause starts at 0, since Prometheus sees no increase in the first sample of a series. */
  readonly drainCounts = Object.fromEntries(Object.keys(DRAIN_CAUSES).map((cause) => [cause, 0]));

  recordExit({ drainReason, wasKilled }: Child, hasCrashed: boolean): void {
    if (hasCrashed) this.crashCount += 1;
    if (wasKilled) this.killCount += 1;
    if (drainReason === undefined) return;
    const [cause] = Object.entries(DRAIN_CAUSES).find(([, matches]) => matches(drainReason))!;
    this.drainCounts[cause]! += 1;
  }
}
