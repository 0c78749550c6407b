// A request to all controllers. Each replies for itself, so it also serves as a health check.
export const CONTROLLER_LIST_SUBJECT = "leasehold.v1.controllers";
/** How long a controller waits for its ledger before it reports it as unreachable. */
export const LEDGER_PROBE_TIMEOUT_MS = 1_000;

/**
 * `critical`: `/readyz` fails, so that traffic goes to another controller. `error`: an operator must act, but requests
 * are served. `warning`: something that has already happened, listed for a limited time.
 */
export type FaultSeverity = "critical" | "error" | "warning";

export interface Fault {
  readonly kind: string;
  readonly severity: FaultSeverity;
  /** Null for a fault of the whole controller. */
  readonly pool: string | null;
  readonly message: string;
  /** ISO 8601. */
  readonly since: string;
}

export interface ControllerReport {
  readonly controllerId: string;
  readonly host: string;
  /** Counts of pools. */
  readonly leads: number;
  readonly follows: number;
  /** The most severe problem. Null if its ledger responded, every pool is served, and `faults` has only warnings. */
  readonly problem: string | null;
  /** False if its ledger did not respond, a pool is not served, or a fault is critical. */
  readonly isReady: boolean;
  /** Most severe first. */
  readonly faults: readonly Fault[];
}

export function formatFault({ pool, message }: Fault): string {
  return pool === null ? message : `pool ${pool}: ${message}`;
}
