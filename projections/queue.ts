// The queued executions, by tenant, pool key and pipeline, and which tenants are blocked. `Rings` decides whose turn it is.
import type { RankedList } from "../src/platform/collections/ranked-list.ts";
import { reallocateCollection } from "../src/platform/collections/reallocate.ts";
import type { Execution } from "./executions.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import { assertDefined } from "./invariant.ts";
import { getSubmitPosition, isReference, toReference } from "./queue-item.ts";
import type { QueueItem } from "./queue-item.ts";
import type { Ring, RingEntry } from "./ring.ts";
import { Rings } from "./rings.ts";
import type { Settings } from "./settings.ts";
import { Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";
import type { TenantErasures } from "./tenant-erasures.ts";
import { PipelineQueue, TenantLoad, TenantQueue } from "./tenant-queue.ts";
import type { TenantQueueRow } from "./tenant-queue.ts";
import type { Throttling } from "./throttling.ts";

/** The map key for work without a pool key. A real pool key is never empty. */
export const NO_POOL_KEY = "";

/** Executions per store read. Reading a single one takes three times as long per execution. */
export const READ_BATCH_SIZE = 32;

/** Heap size of a tenant queue with its table row and its tenant's entries, excluding strings. */
const TENANT_QUEUE_BYTES = 350;
/** Heap size of a pool key's routing table, which may contain only this queue. */
const ROUTING_TABLE_BYTES = 1_000;
/** Heap size of a pipeline queue with its lists, excluding its name. */
const PIPELINE_QUEUE_BYTES = 350;

function measureTenantQueue({ key, poolKey }: TenantQueue): number {
  return TENANT_QUEUE_BYTES + 2 * measureString(key) + (poolKey === NO_POOL_KEY ? 0 : ROUTING_TABLE_BYTES);
}

function measurePipelineQueue({ pipeline }: PipelineQueue): number {
  return PIPELINE_QUEUE_BYTES + 2 * pipeline.length;
}

/** Why a tenant is excluded from its rings. */
export type BlockReason =
  "tenant_erasing" | "tenant_paused" | "crash_backoff" | "memory_limit" | "rate_limited" | "max_concurrent";

export class FairQueue {
  readonly table = new Table<TenantQueue>("queue");
  readonly rings: Rings;
  readonly #checkpoint: Checkpoint;
  readonly #settings: Settings;
  readonly #throttling: Throttling;
  readonly #erasures: TenantErasures;
  readonly #footprints: Footprints;
  #tenants = new Map<string, TenantLoad>();

  constructor(
    checkpoint: Checkpoint,
    settings: Settings,
    throttling: Throttling,
    erasures: TenantErasures,
    footprints: Footprints,
    progress: { readonly position: number; readonly at: number },
  ) {
    this.rings = new Rings(checkpoint, settings, footprints, progress, this.table);
    this.#footprints = footprints;
    this.#checkpoint = checkpoint;
    this.#settings = settings;
    this.#throttling = throttling;
    this.#erasures = erasures;
    for (const row of checkpoint.listRows(this.table.name)) this.#addTenantQueue(row as TenantQueueRow);
  }

  /** The execution that the next idle member of `ring` is granted. */
  peekNext(ring: Ring): Execution | undefined {
    const items = ring.active.first()?.pipelineQueues.first()?.items;
    if (items === undefined) return undefined;
    if (isReference(assertDefined(items.first(), "queued execution", ring.key))) this.#readAhead(ring.active);
    return items.first() as Execution;
  }

  /** The tenant's next execution for `ring`, in or out of its turn. `readCount` is how many the caller expects to take. */
  peekTenant({ poolKey, kind }: Ring, tenantId: string, readCount = 1): Execution | undefined {
    const items = this.getTenantQueue({ tenantId, poolKey })?.ringEntries.get(kind.id)?.pipelineQueues.first()?.items;
    if (items === undefined) return undefined;
    if (isReference(items.first()!)) {
      const references = Iterator.from(items).take(Math.min(readCount, READ_BATCH_SIZE)).filter(isReference).toArray();
      for (const [index, execution] of this.loadExecutions(references).entries())
        items.replace(references[index]!, execution);
    }
    return items.first() as Execution;
  }

  loadExecutions(items: readonly QueueItem[]): Execution[] {
    const stored = this.#checkpoint.getQueuedExecutions(items.filter(isReference).map(getSubmitPosition)).reverse();
    return items.map((item) => (isReference(item) ? assertDefined(stored.pop(), "stored execution", item) : item));
  }

  /** The earliest `changedAt` of `items`, or Infinity if there are none. */
  getOldestWaitStart(items: readonly QueueItem[]): number {
    let [since, oldestPosition] = [Infinity, Infinity];
    for (const item of items) {
      if (isReference(item)) oldestPosition = Math.min(oldestPosition, getSubmitPosition(item));
      else since = Math.min(since, item.changedAt);
    }
    if (oldestPosition === Infinity) return since;
    const [oldest] = this.#checkpoint.getQueuedExecutions([oldestPosition]);
    return Math.min(since, assertDefined(oldest, "stored execution", oldestPosition).changedAt);
  }

  /** Returns the queued object that corresponds to `stored`. */
  resolveStoredRow(stored: Execution): Execution | undefined {
    const item = this.getPipelineQueue(stored)?.items.find(stored);
    return item !== undefined && isReference(item) ? stored : item;
  }

  /** Replaces `execution` by its reference. The store must have its current version. */
  evictExecution(execution: Execution): void {
    const reference = toReference(execution);
    if (reference !== undefined) this.getPipelineQueueOrThrow(execution).items.replace(execution, reference);
  }

  /** The tenants that have queued or leased work. */
  listTenantIds(): Iterable<string> {
    return this.#tenants.keys();
  }

  getQueuedCount(tenantId: string): number {
    return this.#tenants.get(tenantId)?.queuedCount ?? 0;
  }

  getLeasedCount(tenantId: string): number {
    return this.#tenants.get(tenantId)?.leasedCount ?? 0;
  }

  listTenantQueues(tenantId: string): Iterable<TenantQueue> {
    return this.#tenants.get(tenantId)?.queues.values() ?? [];
  }

  getTenantQueue({ tenantId, poolKey = NO_POOL_KEY }: { tenantId: string; poolKey?: string }): TenantQueue | undefined {
    return this.#tenants.get(tenantId)?.queues.get(poolKey);
  }

  getPipelineQueue(ref: { tenantId: string; poolKey?: string; pipeline: string }): PipelineQueue | undefined {
    return this.getTenantQueue(ref)?.pipelineQueues.get(ref.pipeline);
  }

  getPipelineQueueOrThrow(execution: Execution): PipelineQueue {
    return assertDefined(this.getPipelineQueue(execution), "pipeline queue", execution);
  }

  add(execution: Execution, position: number): void {
    const { tenantId, poolKey = NO_POOL_KEY, pipeline } = execution;
    const tenant = this.#getOrCreateTenant(tenantId);
    tenant.queuedCount += 1;
    let tenantQueue = tenant.queues.get(poolKey);
    if (tenantQueue === undefined) {
      const turn = this.getBlockReason(tenantId) ? null : position;
      tenantQueue = this.#addTenantQueue({ poolKey, tenantId, turn, grantsThisTurn: 0 });
    }
    const existing = tenantQueue.pipelineQueues.get(pipeline);
    if (existing !== undefined) return existing.add(execution);
    const pipelineQueue = new PipelineQueue(tenantQueue, pipeline);
    pipelineQueue.items.add(execution);
    tenantQueue.pipelineQueues.add(pipeline, pipelineQueue);
    this.rings.addPipelineQueue(pipelineQueue);
    this.#footprints.add(tenantId, measurePipelineQueue(pipelineQueue));
  }

  remove(execution: Execution): void {
    const { tenantId, poolKey = NO_POOL_KEY, pipeline } = execution;
    const tenant = this.#getOrCreateTenant(tenantId);
    tenant.queuedCount -= 1;
    const pipelineQueue = assertDefined(tenant.queues.get(poolKey)?.pipelineQueues.get(pipeline), "queue", execution);
    const { items, tenantQueue } = pipelineQueue;
    const item = items.first() === execution ? execution : assertDefined(items.find(execution), "item", execution);
    if (items.size > 1) return pipelineQueue.delete(item);
    this.rings.removePipelineQueue(pipelineQueue);
    tenantQueue.pipelineQueues.delete(pipeline);
    this.#footprints.add(tenantId, -measurePipelineQueue(pipelineQueue));
    if (tenantQueue.pipelineQueues.size === 0) this.#removeTenantQueue(tenant, tenantQueue);
  }

  /** `change` may modify the sort keys of the queued `execution`. Its tenant keeps its turns. */
  reorder(execution: Execution, change: () => void): void {
    const pipelineQueue = this.getPipelineQueueOrThrow(execution);
    pipelineQueue.reorder(() => {
      pipelineQueue.items.delete(execution);
      change();
      pipelineQueue.items.add(execution);
    });
  }

  adjustLeaseCount(tenantId: string, change: 1 | -1): void {
    const tenant = this.#getOrCreateTenant(tenantId);
    tenant.leasedCount += change;
    this.#deleteIfIdle(tenantId, tenant);
  }

  /** Removes a blocked tenant from its rings, or appends an unblocked one to them. */
  updateBlocked(tenantId: string): void {
    const tenant = this.#tenants.get(tenantId);
    if (tenant === undefined || tenant.queuedCount === 0) return;
    const isBlocked = this.getBlockReason(tenantId) !== undefined;
    for (const tenantQueue of tenant.queues.values()) {
      // A tenant's queues are all blocked or all active, so checking the first is enough.
      if ((tenantQueue.turn === null) === isBlocked) return;
      this.rings.setBlocked(tenantQueue, isBlocked);
    }
  }

  /** `maxConcurrent` minus the tenant's open leases. */
  getRemainingConcurrency(tenantId: string): number {
    const { maxConcurrent } = this.#settings.getTenantSettings(tenantId);
    return maxConcurrent === null ? Infinity : maxConcurrent - this.getLeasedCount(tenantId);
  }

  getBlockReason(tenantId: string): BlockReason | undefined {
    if (this.#erasures.isActive(tenantId)) return "tenant_erasing";
    if (this.#throttling.isPaused(tenantId)) return "tenant_paused";
    const throttle = this.#throttling.throttles.get(tenantId);
    if (throttle?.isOverBudget) return "memory_limit";
    if (throttle !== undefined) return throttle.isBackoff ? "crash_backoff" : "rate_limited";
    return this.getRemainingConcurrency(tenantId) <= 0 ? "max_concurrent" : undefined;
  }

  reallocate(): void {
    this.table.reallocate();
    this.rings.reallocate();
    this.#tenants = reallocateCollection(this.#tenants);
  }

  /** Loads the executions of the references that are likely to be granted next. */
  #readAhead(entries: RankedList<RingEntry>): void {
    const references: { readonly items: RankedList<QueueItem>; readonly item: number }[] = [];
    for (let rank = 0, entry; rank < READ_BATCH_SIZE && (entry = entries.at(rank)); rank += 1) {
      const countPerEntry = Math.ceil(READ_BATCH_SIZE / entries.size);
      const queueCount = Math.min(countPerEntry, entry.pipelineQueues.size);
      for (let index = 0; index < countPerEntry; index += 1) {
        const { items } = entry.pipelineQueues.at(index % queueCount)!;
        const item = items.at(Math.floor(index / queueCount));
        if (item !== undefined && isReference(item)) references.push({ items, item });
      }
    }
    const executions = this.loadExecutions(references.map(({ item }) => item));
    for (const [index, { items, item }] of references.entries()) items.replace(item, executions[index]!);
  }

  #getOrCreateTenant(tenantId: string): TenantLoad {
    let tenant = this.#tenants.get(tenantId);
    if (tenant === undefined) this.#tenants.set(tenantId, (tenant = new TenantLoad()));
    return tenant;
  }

  #deleteIfIdle(tenantId: string, tenant: TenantLoad): void {
    if (tenant.isIdle) this.#tenants.delete(tenantId);
  }

  #addTenantQueue(row: TenantQueueRow): TenantQueue {
    const tenantQueue = new TenantQueue(row);
    this.#getOrCreateTenant(tenantQueue.tenantId).queues.add(tenantQueue.poolKey, tenantQueue);
    this.table.put(tenantQueue.key, tenantQueue);
    this.rings.addTenantQueue(tenantQueue);
    this.#footprints.add(tenantQueue.tenantId, measureTenantQueue(tenantQueue));
    return tenantQueue;
  }

  #removeTenantQueue(tenant: TenantLoad, tenantQueue: TenantQueue): void {
    tenant.queues.delete(tenantQueue.poolKey);
    this.#deleteIfIdle(tenantQueue.tenantId, tenant);
    this.table.delete(tenantQueue.key);
    this.rings.removeTenantQueue(tenantQueue);
    this.#footprints.add(tenantQueue.tenantId, -measureTenantQueue(tenantQueue));
  }
}
