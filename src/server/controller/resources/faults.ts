// The faults of one controller. Each report reaches the log here; the metrics, `leasehold controllers` and `/readyz`
// read the registry.
import type { Logger } from "pino";
import { isStoreError } from "../../../storage/checkpoints/store.ts";
import { LedgerError } from "../../../storage/ledger/ledger.ts";
import { formatFault } from "../../../protocol/controller-list.ts";
import type { ControllerReport, Fault, FaultSeverity } from "../../../protocol/controller-list.ts";
import { Rejection } from "../../../protocol/errors.ts";
import type { Clock } from "../../../platform/clock.ts";

interface FaultPolicy {
  readonly severity: FaultSeverity;
  /** For a fault whose end cannot be observed: how long it stays active after its last report. */
  readonly ttlMs?: number;
}

const WARNING_TTL_MS = 15 * 60_000;

const FAULT_POLICIES = {
  credentials_rejected: { severity: "critical" },
  subscription_denied: { severity: "critical" },
  // Leader heartbeats renew it several times within the TTL.
  publish_denied: { severity: "critical", ttlMs: 10_000 },
  ledger_corrupt: { severity: "critical" },
  container_undeliverable: { severity: "error", ttlMs: 60_000 },
  relay_failed: { severity: "error" },
  relay_blocked: { severity: "error" },
  relay_gap: { severity: "error", ttlMs: WARNING_TTL_MS },
  maintenance_failed: { severity: "error" },
  projections_unsaved: { severity: "error" },
  purge_incomplete: { severity: "warning" },
  projections_unpurged: { severity: "error", ttlMs: 60_000 },
  projections_rebuilt: { severity: "warning", ttlMs: WARNING_TTL_MS },
  broker_access_restored: { severity: "warning", ttlMs: WARNING_TTL_MS },
  submits_missing: { severity: "warning", ttlMs: WARNING_TTL_MS },
  message_too_large: { severity: "warning", ttlMs: WARNING_TTL_MS },
} as const satisfies Record<string, FaultPolicy>;

export type FaultKind = keyof typeof FAULT_POLICIES;
export const FAULT_KINDS = Object.keys(FAULT_POLICIES) as readonly FaultKind[];

const SEVERITY_ORDER: readonly FaultSeverity[] = ["critical", "error", "warning"];

export interface FaultDetails {
  /** Omitted for a fault of the whole controller. */
  readonly pool?: string | undefined;
  readonly error?: unknown;
}

export function isLedgerCorruption(error: unknown): error is LedgerError & { code: "ledger_damaged" } {
  return error instanceof LedgerError && error.code === "ledger_damaged";
}

/** Whether loading the pool again cannot help: its ledger needs an operator, or `error` is a defect. */
export function isPermanentError(error: unknown): boolean {
  if (error instanceof LedgerError) return error.code === "ledger_damaged" || error.code === "ledger_unsupported";
  return !isStoreError(error);
}

/** Any tenant may receive the result. Only a `LedgerError` keeps its message: any other can name another tenant's work. */
export function toRejection(error: unknown): Rejection {
  if (error instanceof LedgerError)
    return new Rejection(isLedgerCorruption(error) ? "ledger_damaged" : "unavailable", error.message);
  const message = isStoreError(error)
    ? `the projections cannot be used (${error.errstr ?? error.code ?? error.name}); check the controller's disk and its log`
    : "the controller had an internal error in this pool; its log has the details";
  return new Rejection("unavailable", message);
}

export class FaultRegistry {
  readonly #clock: Clock;
  readonly #log: Logger;
  readonly #entries = new Map<string, { readonly fault: Fault; readonly expiresAtMs: number }>();
  readonly #activationCounts = new Map<FaultKind, number>();

  constructor(clock: Clock, log: Logger) {
    this.#clock = clock;
    this.#log = log;
  }

  /** There is one fault for each kind and pool. Reporting it again with the same `message` logs nothing. */
  reportFault(kind: FaultKind, message: string, { pool, error }: FaultDetails = {}): void {
    const { severity, ttlMs = Infinity }: FaultPolicy = FAULT_POLICIES[kind];
    const previous = this.#findActive(kind, pool);
    const since = previous?.since ?? new Date(this.#clock.wallMs()).toISOString();
    this.#entries.set(formatKey(kind, pool), {
      fault: { kind, severity, pool: pool ?? null, message, since },
      expiresAtMs: this.#clock.monotonicMs() + ttlMs,
    });
    if (previous === undefined) this.#activationCounts.set(kind, this.countActivations(kind) + 1);
    if (previous?.message === message) return;
    this.#log[severity === "warning" ? "warn" : "error"]({ fault: kind, pool, err: error }, message);
  }

  /** For an error of a read that does not stop the pool. Ignores every error but corruption. */
  reportReadError(pool: string, error: unknown): void {
    if (!isLedgerCorruption(error)) return;
    // Readers can alternate between corrupt positions, and each new message would be logged.
    if (this.#findActive("ledger_corrupt", pool) !== undefined) return;
    this.reportFault("ledger_corrupt", error.message, { pool, error });
  }

  /** Returns the fault, if it was active. */
  clearFault(kind: FaultKind, pool?: string): Fault | undefined {
    const fault = this.#findActive(kind, pool);
    if (fault !== undefined) this.#log.info({ fault: kind, pool }, "the fault has ended");
    this.#entries.delete(formatKey(kind, pool));
    return fault;
  }

  /** The active faults, most severe first. */
  listFaults(): Fault[] {
    const nowMs = this.#clock.monotonicMs();
    const faults = [...this.#entries.values()].flatMap(({ fault, expiresAtMs }) =>
      expiresAtMs > nowMs ? [fault] : [],
    );
    return faults.sort((a, b) => SEVERITY_ORDER.indexOf(a.severity) - SEVERITY_ORDER.indexOf(b.severity));
  }

  /** How often a fault of this kind has become active, over all pools. */
  countActivations(kind: FaultKind): number {
    return this.#activationCounts.get(kind) ?? 0;
  }

  #findActive(kind: FaultKind, pool: string | undefined): Fault | undefined {
    const entry = this.#entries.get(formatKey(kind, pool));
    return entry !== undefined && entry.expiresAtMs > this.#clock.monotonicMs() ? entry.fault : undefined;
  }
}

/**
 * Returns the health fields of a controller report. `outage` says why its ledger or one of its pools is unavailable.
 */
export function summarizeFaults(
  faults: readonly Fault[],
  outage: string | undefined,
): Pick<ControllerReport, "problem" | "isReady" | "faults"> {
  const worst = faults.find(({ severity }) => severity !== "warning");
  const problem = outage ?? (worst === undefined ? null : formatFault(worst));
  return { problem, isReady: outage === undefined && worst?.severity !== "critical", faults };
}

function formatKey(kind: FaultKind, pool = ""): string {
  return `${kind} ${pool}`;
}
