// Fair share's account of each tenant's member time in each ring. It is start-time fair queueing: a ring's clock is the
// highest used time at which it has served a tenant, and a tenant that joins starts no earlier. So idling earns no
// credit, using idle members incurs no debt, and no constant depends on how long jobs take.
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** A tenant that has neither queued nor leased work in a ring for this long starts again at the clock. */
const IDLE_EXPIRY_MS = 3_600_000;
/** Bounds the lag of a tenant whose share is a fraction of a member that it cannot be given. */
const MAX_CREDIT_MS = 3_600_000;

/** Heap size of a share with its table entry, excluding its strings. */
const SHARE_BYTES = 200;

interface ShareRow {
  readonly ringKey: string;
  readonly tenantId: string;
  /** Member time divided by the tenant's weight, on the ring's clock. */
  usedMs: number;
  idleSince: number | undefined;
}

interface ClockRow {
  readonly ringKey: string;
  usedMs: number;
}

export class Share implements ShareRow {
  readonly ringKey: string;
  readonly tenantId: string;
  readonly key: string;
  usedMs: number;
  idleSince: number | undefined;
  leaseCount = 0;
  isQueued = false;

  constructor({ ringKey, tenantId, usedMs, idleSince }: ShareRow) {
    this.ringKey = ringKey;
    this.tenantId = tenantId;
    this.key = joinKey(ringKey, tenantId);
    this.usedMs = usedMs;
    this.idleSince = idleSince;
  }

  toJSON(): ShareRow {
    return { ringKey: this.ringKey, tenantId: this.tenantId, usedMs: this.usedMs, idleSince: this.idleSince };
  }
}

function measureShare({ key }: Share): number {
  return SHARE_BYTES + 2 * measureString(key);
}

export class Shares {
  readonly table = new Table<Share>("shares");
  readonly clocks = new Table<ClockRow>("share-clocks");
  readonly #idle = new RankedList<Share>((a, b) => a.idleSince! - b.idleSince! || compareStrings(a.key, b.key));
  readonly #footprints: Footprints;

  constructor(checkpoint: Checkpoint, footprints: Footprints) {
    this.#footprints = footprints;
    for (const row of checkpoint.listRows(this.clocks.name) as Iterable<ClockRow>) this.clocks.put(row.ringKey, row);
    for (const row of checkpoint.listRows(this.table.name)) {
      const share = this.#add(row as ShareRow);
      if (share.idleSince !== undefined) this.#idle.add(share);
    }
  }

  get(ringKey: string, tenantId: string): Share | undefined {
    return this.table.get(joinKey(ringKey, tenantId));
  }

  getClockMs(ringKey: string): number {
    return this.clocks.get(ringKey)?.usedMs ?? 0;
  }

  /** For a tenant that joins the ring, or is unblocked. */
  activate(ringKey: string, tenantId: string, at: number): Share {
    for (let oldest; (oldest = this.#idle.first()) && oldest.idleSince! + IDLE_EXPIRY_MS <= at;) this.#delete(oldest);
    const share = this.get(ringKey, tenantId) ?? this.#add({ ringKey, tenantId, usedMs: 0, idleSince: undefined });
    if (share.idleSince !== undefined) this.#idle.delete(share);
    share.idleSince = undefined;
    share.usedMs = Math.max(share.usedMs, this.getClockMs(ringKey));
    this.table.markDirty(share.key);
    return share;
  }

  applyGrant(share: Share): void {
    const { ringKey } = share;
    const clockMs = Math.max(share.usedMs, this.getClockMs(ringKey));
    this.clocks.put(ringKey, { ringKey, usedMs: clockMs });
    share.usedMs = Math.max(share.usedMs, clockMs - MAX_CREDIT_MS);
    share.leaseCount += 1;
    this.table.markDirty(share.key);
  }

  applyLeaseEnd(share: Share, usedMs: number, at: number): void {
    share.usedMs += usedMs;
    share.leaseCount -= 1;
    this.table.markDirty(share.key);
    this.#markIfIdle(share, at);
  }

  /** For a tenant that leaves the ring. */
  deactivate(share: Share, at: number): void {
    share.isQueued = false;
    this.#markIfIdle(share, at);
  }

  clear(): void {
    for (const share of this.table.values()) this.#delete(share);
    for (const { ringKey } of this.clocks.values()) this.clocks.delete(ringKey);
  }

  #add(row: ShareRow): Share {
    const share = new Share(row);
    this.table.put(share.key, share);
    this.#footprints.add(share.tenantId, measureShare(share));
    return share;
  }

  #delete(share: Share): void {
    if (share.idleSince !== undefined) this.#idle.delete(share);
    this.table.delete(share.key);
    this.#footprints.add(share.tenantId, -measureShare(share));
  }

  #markIfIdle(share: Share, at: number): void {
    if (share.isQueued || share.leaseCount > 0) return;
    share.idleSince = at;
    this.#idle.add(share);
    this.table.markDirty(share.key);
  }
}
