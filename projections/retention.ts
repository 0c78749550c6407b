// What has been removed from the pool's history, and which removals the stores have not completed yet.
import type { EventData, EventType } from "../src/events/catalog.ts";
import type { DomainEvent, EventMetadata } from "../src/events/envelope.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

export type RemovalEvent = DomainEvent<"HistoryTrimmed" | "ContentExpired" | "TenantErased">;

/** A removal that is recorded, and that no `RemovalCompleted` covers yet. */
export type PendingRemoval = RemovalEvent & {
  readonly position: number;
  /** For `ContentExpired`: the one before it. */
  readonly previousExpiry?: EventData<"ContentExpired">;
};

/** The events that the pool's own maintenance appends. */
export function isMaintenanceEvent(type: EventType): boolean {
  return (
    type === "SnapshotTaken" || type === "HistoryTrimmed" || type === "ContentExpired" || type === "RemovalCompleted"
  );
}

interface RetentionRow {
  /** The position of the first event in format 2. Undefined while the pool is in format 1. */
  format2Position?: number;
  /** The snapshot with the highest position. */
  lastSnapshot?: EventData<"SnapshotTaken">;
  lastTrim?: EventData<"HistoryTrimmed">;
  lastExpiry?: EventData<"ContentExpired">;
  lastErasurePosition?: number;
  /** The positions of the last consecutive maintenance events. */
  maintenanceRange?: { readonly first: number; readonly last: number };
}

/** A tenant's last erasure. It is kept permanently, so that a restore of an older backup can name it. */
export interface Erasure {
  readonly tenantId: string;
  readonly position: number;
  readonly at: number;
  /** Once it is complete: what an operator still has to do to remove the bytes from the store's files. */
  readonly manualStep?: string;
}

export class Retention {
  readonly table = new Table<RetentionRow>("retention");
  /** By position. */
  readonly pendingRemovals = new Table<PendingRemoval, number>("pending-removals");
  readonly erasures = new Table<Erasure>("erasures");
  readonly #row: RetentionRow;

  constructor(checkpoint: Checkpoint) {
    [this.#row = {}] = checkpoint.listRows(this.table.name) as Iterable<RetentionRow>;
    this.#update({});
    for (const row of checkpoint.listRows(this.pendingRemovals.name) as Iterable<PendingRemoval>)
      this.pendingRemovals.put(row.position, row);
    for (const row of checkpoint.listRows(this.erasures.name) as Iterable<Erasure>)
      this.erasures.put(row.tenantId, row);
  }

  get current(): Readonly<RetentionRow> {
    return this.#row;
  }

  /** The last trimmed position, or 0. */
  get startPosition(): number {
    return this.#row.lastTrim?.start.position ?? 0;
  }

  /** The last position that content retention has been applied to, or 0. */
  get expiredPosition(): number {
    return this.#row.lastExpiry?.throughPosition ?? 0;
  }

  /** No recorded removal affects an event after this position. */
  get lastRemovedPosition(): number {
    return Math.max(this.startPosition, this.expiredPosition, this.#row.lastErasurePosition ?? 0);
  }

  /** The position of the last event that is not a maintenance event. `headPosition` is that of the last event. */
  getActivityPosition(headPosition: number): number {
    const range = this.#row.maintenanceRange;
    return range?.last === headPosition ? range.first - 1 : headPosition;
  }

  /** In ascending order of position. */
  listPendingRemovals(): PendingRemoval[] {
    return [...this.pendingRemovals.values()].sort((a, b) => a.position - b.position);
  }

  /** Whether a record explains why the event at `position` lacks its payload. */
  isRemovalRecorded(position: number, tenantId: string | undefined): boolean {
    const erasure = tenantId === undefined ? undefined : this.erasures.get(tenantId);
    return position <= Math.max(this.expiredPosition, erasure?.position ?? 0);
  }

  applyFormat(format: number, position: number): void {
    if (format === 2) this.#update({ format2Position: position });
  }

  applySnapshot(snapshot: EventData<"SnapshotTaken">, { position }: EventMetadata): void {
    this.#extendMaintenanceRange(position);
    if (snapshot.head.position > (this.#row.lastSnapshot?.head.position ?? 0)) this.#update({ lastSnapshot: snapshot });
  }

  applyRemoval({ type, data }: RemovalEvent, { position, at }: EventMetadata): void {
    const previousExpiry = type === "ContentExpired" ? this.#row.lastExpiry : undefined;
    this.pendingRemovals.put(position, {
      type,
      data,
      position,
      ...(previousExpiry && { previousExpiry }),
    } as PendingRemoval);
    if (type === "TenantErased") {
      this.erasures.put(data.tenantId, { tenantId: data.tenantId, position, at });
      return this.#update({ lastErasurePosition: position });
    }
    this.#extendMaintenanceRange(position);
    this.#update(type === "HistoryTrimmed" ? { lastTrim: data } : { lastExpiry: data });
  }

  applyCompletion({ throughPosition, manualStep }: EventData<"RemovalCompleted">, metadata: EventMetadata): void {
    this.#extendMaintenanceRange(metadata.position);
    for (const { type, data, position } of this.pendingRemovals.values()) {
      if (position > throughPosition) continue;
      this.pendingRemovals.delete(position);
      const erasure = type === "TenantErased" ? this.erasures.get(data.tenantId) : undefined;
      if (erasure?.position === position && manualStep !== undefined)
        this.erasures.put(erasure.tenantId, { ...erasure, manualStep });
    }
  }

  #extendMaintenanceRange(position: number): void {
    this.#update({ maintenanceRange: { first: this.getActivityPosition(position - 1) + 1, last: position } });
  }

  #update(change: RetentionRow): void {
    this.table.put("retention", Object.assign(this.#row, change));
  }
}
