import type { EventData, LeaseFields } from "../src/events/catalog.ts";
import { RankedList } from "../src/platform/collections/ranked-list.ts";
import { Batches } from "./batches.ts";
import type { History, HistoryTable } from "./history.ts";
import { assertDefined } from "./invariant.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** A fencing token is at least the wall clock in milliseconds times this factor. */
export const TOKENS_PER_MS = 1_000;

export type LossReason =
  "declared_dead" | "superseded" | "left" | "ledger_replaced" | "crashed" | "bystander" | "erased";

/** For a lease that was lost with those of other tenants, for an unknown cause: whether its tenant is the likely cause. */
export type SharedCrashRole = "suspect" | "unsuspected";

/** The right to run one attempt of an execution, or to own a container. */
export interface Lease extends Readonly<LeaseFields> {
  /** The instance whose state the lease can read and write. */
  readonly instance: string | undefined;
  readonly processKey: string;
  /** The index of the process's slot that holds it. */
  readonly slot: number;
  readonly grantedAt: number;
  readonly waitedMs: number;
  /** For a reclaimed container, its token in the ledger that was replaced. */
  readonly previousToken: number | undefined;
  /** Null for a container, which has no time limit. */
  expiresAt: number | null;
  /** `expiresAt` without the grace after an outage. Billing stops here. */
  ttlEndsAt: number | null;
  /** The time of the grant, or of the holder's last event under the lease. */
  activeAt: number;
  /** The time since `activeAt` in which the ledger had no leader, or which a restore removed from it. */
  unobservedMs: number;
  isGraced: boolean;
  /** Interrupted, or its container was changed or removed. */
  isStopping: boolean;
  /** Interrupted only to be requeued. */
  isRequeuing: true | undefined;
  lastWrite: number;
  lastReport: number;
  /** Set once its holder can no longer release it. */
  lostBecause: LossReason | undefined;
  sharedCrashRole: SharedCrashRole | undefined;
  /** Under fair share, the key of the ring whose members' time it uses. */
  ringKey: string | undefined;
  /** The token of the first lease of its batch, which may be its own. */
  batchToken: number | undefined;
  /** Both are kept on a batch's last open lease: what its ended ones were billed, and whether one has `isBatchLoss`. */
  batchBilledMs?: number | undefined;
  hasBatchLoss?: true | undefined;
}

/** Not for a container's lease, which has no TTL. */
export function getExpiryTime(lease: Lease): number {
  return assertDefined(lease.expiresAt, "expiry time", lease);
}

export class Leases {
  readonly table = new Table<Lease, number>("leases");
  readonly byExpiry = new RankedList<Lease>((a, b) => getExpiryTime(a) - getExpiryTime(b) || a.token - b.token);
  readonly batches = new Batches();
  /** Leases for which a `LeaseLost` is pending. */
  readonly orphans = new RankedList<Lease>((a, b) => a.token - b.token);
  /** The tokens for which a late error is recorded, so that a duplicate report has no effect. */
  readonly lateErrorTokens: HistoryTable<true>;

  constructor(checkpoint: Checkpoint, history: History) {
    this.lateErrorTokens = history.createTable("late-errors", () => true);
    const rows = [...checkpoint.listRows(this.table.name)] as Lease[];
    for (const lease of rows.sort((a, b) => a.token - b.token)) this.add(lease);
  }

  get(token: number | undefined): Lease | undefined {
    return token === undefined ? undefined : this.table.get(token);
  }

  /** Sorted by token. */
  listLeases(): Iterable<Lease> {
    return this.table.values();
  }

  add(lease: Lease): void {
    this.table.put(lease.token, lease);
    this.batches.add(lease);
    if (lease.expiresAt !== null) this.byExpiry.add(lease);
    if (lease.lostBecause !== undefined) this.orphans.add(lease);
  }

  remove(lease: Lease): void {
    this.table.delete(lease.token);
    this.batches.remove(lease);
    if (lease.expiresAt !== null) this.byExpiry.delete(lease);
    if (lease.lostBecause !== undefined) this.orphans.delete(lease);
  }

  extend(lease: Lease, { ttlMs, isGrace }: EventData<"LeaseExtended">, at: number): void {
    if (isGrace) return this.setExpiry(lease, at + ttlMs, true);
    for (const each of this.batches.get(lease) ?? [lease]) this.setExpiry(each, at + ttlMs);
    this.#recordActivity(lease, at);
  }

  setExpiry(lease: Lease, expiresAt: number, isGrace = false): void {
    this.byExpiry.delete(lease);
    lease.expiresAt = expiresAt;
    lease.isGraced = isGrace;
    if (!isGrace) lease.ttlEndsAt = expiresAt;
    this.byExpiry.add(lease);
    this.table.markDirty(lease.token);
  }

  /** For the fields that no index depends on. */
  update(
    lease: Lease,
    change: Partial<
      Pick<
        Lease,
        "isStopping" | "isRequeuing" | "sharedCrashRole" | "unobservedMs" | "ringKey" | "batchBilledMs" | "hasBatchLoss"
      >
    >,
  ): void {
    Object.assign(lease, change);
    this.table.markDirty(lease.token);
  }

  recordWrite(lease: Lease, sequence: number, at: number): void {
    lease.lastWrite = Math.max(lease.lastWrite, sequence);
    // Sequence 0 is state that a reclaiming worker restores, which need not be the holder.
    if (sequence > 0) this.#recordActivity(lease, at);
  }

  recordProgress(lease: Lease, sequence: number, at: number): void {
    lease.lastReport = sequence;
    this.#recordActivity(lease, at);
  }

  markOrphaned(lease: Lease, reason: LossReason): void {
    if (lease.lostBecause === undefined) this.orphans.add(lease);
    lease.lostBecause = reason;
    this.table.markDirty(lease.token);
  }

  /** For the interval before an election, an import or a restore. */
  addUnobservedTime(durationMs: number): void {
    for (const lease of this.listLeases()) this.update(lease, { unobservedMs: lease.unobservedMs + durationMs });
  }

  #recordActivity(lease: Lease, at: number): void {
    lease.activeAt = at;
    lease.unobservedMs = 0;
    this.table.markDirty(lease.token);
  }
}
