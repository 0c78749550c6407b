// Each tenant's latest erasure, from its request until the stores have completed the removal.
import type { EventData } from "../src/events/catalog.ts";
import type { DomainEvent, EventMetadata } from "../src/events/envelope.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

export interface RemovedCounts {
  /** Waiting executions that were cancelled, and running ones that were interrupted. */
  executions: number;
  schedules: number;
  containers: number;
  stateEntries: number;
}

export interface TenantErasure {
  readonly tenantId: string;
  /** The position and time of its `TenantErasureRequested`. */
  readonly position: number;
  readonly requestedAt: number;
  /** The tenant's execution leases from before the erasure have tokens up to this one. */
  readonly throughToken: number;
  readonly previousErasedAt: number | undefined;
  readonly removed: RemovedCounts;
  /** The position of its `TenantErased`. */
  erasedPosition?: number;
  /** From the `RemovalCompleted` that covers `erasedPosition`. */
  completedAt?: number;
  manualStep?: string | undefined;
}

const COUNTED_EVENTS: Partial<Record<DomainEvent["type"], keyof RemovedCounts>> = {
  ExecutionCancelled: "executions",
  InterruptRequested: "executions",
  ScheduleRemoved: "schedules",
  ContainerRemoved: "containers",
  StateSet: "stateEntries",
};

export class TenantErasures {
  readonly table = new Table<TenantErasure>("tenant-erasures");
  /** The erasures without `completedAt`, by tenant. */
  readonly #active = new Map<string, TenantErasure>();
  #lastErasedPosition = 0;

  constructor(checkpoint: Checkpoint) {
    for (const row of checkpoint.listRows(this.table.name)) this.#add(row as TenantErasure);
  }

  get activeCount(): number {
    return this.#active.size;
  }

  /** The position of the last `TenantErased`, or 0. */
  get lastErasedPosition(): number {
    return this.#lastErasedPosition;
  }

  isActive(tenantId: string): boolean {
    return this.#active.size > 0 && this.#active.has(tenantId);
  }

  /** The erasures that have no `TenantErased` yet. */
  listStopping(): Iterable<TenantErasure> {
    if (this.#active.size === 0) return [];
    return this.#active.values().filter(({ erasedPosition }) => erasedPosition === undefined);
  }

  /** A request during an erasure joins it, because the tenant cannot have added anything since. */
  applyRequest(tenantId: string, lastToken: number, { position, at }: EventMetadata): void {
    if (this.isActive(tenantId)) return;
    this.#add({
      tenantId,
      position,
      requestedAt: at,
      throughToken: lastToken,
      previousErasedAt: this.table.get(tenantId)?.completedAt,
      removed: { executions: 0, schedules: 0, containers: 0, stateEntries: 0 },
    });
  }

  /** Call with every event while `activeCount` is above 0. */
  applyProgress({ type, data }: DomainEvent, { position, at }: EventMetadata): void {
    if (type === "RemovalCompleted") return this.#applyCompletion(data, at);
    const erasure = "tenantId" in data && data.tenantId ? this.#active.get(data.tenantId) : undefined;
    if (erasure === undefined) return;
    const counter = COUNTED_EVENTS[type];
    if (counter !== undefined) erasure.removed[counter] += 1;
    if (type === "TenantErased") erasure.erasedPosition = this.#lastErasedPosition = position;
    this.table.markDirty(erasure.tenantId);
  }

  #applyCompletion({ throughPosition, manualStep }: EventData<"RemovalCompleted">, at: number): void {
    for (const erasure of this.#active.values()) {
      if ((erasure.erasedPosition ?? Infinity) > throughPosition) continue;
      this.#active.delete(erasure.tenantId);
      this.#add({ ...erasure, completedAt: at, manualStep });
    }
  }

  #add(erasure: TenantErasure): void {
    this.table.put(erasure.tenantId, erasure);
    if (erasure.completedAt === undefined) this.#active.set(erasure.tenantId, erasure);
    this.#lastErasedPosition = Math.max(this.#lastErasedPosition, erasure.erasedPosition ?? 0);
  }
}
