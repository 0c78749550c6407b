// The queue order at one ledger position, computed from the lists that the scheduler uses. A snapshot stores off-heap
// references and no executions, so it retains no input or output.
import type { Execution } from "../../../projections/executions.ts";
import { getExecutionOrThrow } from "../../../projections/fold-leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { getSubmitPosition, isReference, toReference } from "../../../projections/queue-item.ts";
import type { QueueItem } from "../../../projections/queue-item.ts";
import type { FairQueue } from "../../../projections/queue.ts";
import type { Ring, RingEntry } from "../../../projections/ring.ts";
import type { PipelineQueue } from "../../../projections/tenant-queue.ts";
import { compareStrings } from "../../platform/collections/ranked-list.ts";
import type { Fields } from "../../protocol/operations.ts";
import { countTenantsAhead, getRankOffset, listRoutes, mergeItems } from "./queue-order.ts";
import type { MergedItem } from "./queue-order.ts";

export type QueueScope = Pick<Fields<"queue">, "tenantId" | "poolKey">;

export interface SnapshotOptions {
  /** Takes only the first `maxSize` entries, at a cost that does not depend on the rest of the queue. */
  readonly maxSize?: number;
  /** The submit positions of executions to omit. */
  readonly excluded?: ReadonlySet<number>;
}

export interface SnapshotEntry {
  readonly index: number;
  readonly execution: Execution;
  readonly positionInTenant: number;
  readonly tenantsAhead: number;
}

/** A snapshot's objects take about 1.5 KiB of heap. This charge keeps that under 1/20 of the cache's budget. */
const SNAPSHOT_OVERHEAD_BYTES = 32 * 1024;

/** An append-only list of strings outside the heap. A string's offset is its reference, and is never 0. */
class StringTable {
  #bytes = Buffer.allocUnsafeSlow(1024);
  #length = 1;

  get byteCount(): number {
    return this.#bytes.length;
  }

  /** `text` has no NUL, which terminates it. */
  add(text: string): number {
    const offset = this.#length;
    const maxLength = offset + 3 * text.length + 1;
    if (maxLength > this.#bytes.length) this.#bytes = Buffer.concat([this.#bytes], Math.ceil(1.5 * maxLength));
    this.#length += this.#bytes.write(`${text}\0`, offset);
    return offset;
  }

  get(offset: number): string {
    return this.#bytes.toString("utf8", offset, this.#bytes.indexOf(0, offset));
  }
}

/** Entries with the same number of tenants ahead: one from each ring, or at a ring's end its blocked ones. */
type EntryGroup = readonly [tenantsAhead: number, entries: Iterable<RingEntry>];

type OffsetRing = readonly [ring: Ring, rankOffset: number];

function* listOffsetRings(queue: FairQueue, poolKey: string | undefined): Generator<OffsetRing> {
  for (const key of poolKey === undefined ? queue.rings.poolKeys : [poolKey]) {
    const table = queue.rings.routingTables.get(key);
    for (const ring of table?.listRings() ?? [])
      if (ring.active.size + ring.blocked.size > 0) yield [ring, getRankOffset(table!, ring)];
  }
}

function* listRingGroups(queue: FairQueue, poolKey: string | undefined): Generator<EntryGroup> {
  let rings: Iterable<OffsetRing> = listOffsetRings(queue, poolKey);
  for (let ahead = 0; ; ahead += 1) {
    // Filled as the group is consumed, so that a first page visits only the rings that it shows.
    const longerRings: OffsetRing[] = [];
    const listEntries = function* (offsetRings: Iterable<OffsetRing>): Generator<RingEntry> {
      for (const offsetRing of offsetRings) {
        const [{ active, blocked }, rankOffset] = offsetRing;
        const rank = ahead - rankOffset;
        if (rank === active.size) yield* blocked;
        else longerRings.push(offsetRing);
        if (rank >= 0 && rank < active.size) yield active.at(rank)!;
      }
    };
    yield [ahead, listEntries(rings)];
    if (longerRings.length === 0) return;
    rings = longerRings;
  }
}

function listEntryGroups(queue: FairQueue, { tenantId, poolKey }: QueueScope): Iterable<EntryGroup> {
  if (tenantId === undefined) return listRingGroups(queue, poolKey);
  const entries = [...queue.listTenantQueues(tenantId)]
    .filter((tenantQueue) => (poolKey ?? tenantQueue.poolKey) === tenantQueue.poolKey)
    .flatMap(({ ringEntries }) => [...ringEntries.values()])
    // Sorted, because the insertion order of the entries differs between a live state and a restored one.
    .sort((a, b) => compareStrings(a.ring.key, b.ring.key));
  return [...Map.groupBy(entries, (entry) => countTenantsAhead(queue, entry))].sort(([a], [b]) => a - b);
}

export class QueueSnapshot {
  /** The ledger position at which it was taken. */
  readonly position: number;
  /** An entry's reference or, if it has an execution id, its submit position. */
  readonly #references: Float64Array;
  /** 0 for a leased entry. */
  readonly #positionsInTenant: Uint32Array;
  /** Offsets into `#strings` of the fields common to one pipeline queue: tenants ahead, and its three keys. */
  readonly #sourceOffsets: Uint32Array;
  /** Offsets into `#strings`. 0 for an entry that can be found in its pipeline queue by reference. */
  readonly #idOffsets: Uint32Array;
  readonly #strings = new StringTable();
  #size = 0;

  constructor(state: PoolState, scope: QueueScope, { maxSize = Infinity, excluded }: SnapshotOptions) {
    const { queue, executions } = state;
    const { tenantId, poolKey } = scope;
    // Unlike `listLeases()`, this list omits container leases.
    const leases = state.leases.byExpiry.toArray().filter((lease) => (tenantId ?? lease.tenantId) === lease.tenantId);
    const queuedCount = tenantId === undefined ? executions.counts.queued : queue.getQueuedCount(tenantId);
    const capacity = Math.min(maxSize, leases.length + queuedCount);
    this.position = state.progress.position;
    this.#references = new Float64Array(capacity);
    this.#positionsInTenant = new Uint32Array(capacity);
    this.#sourceOffsets = new Uint32Array(capacity);
    this.#idOffsets = new Uint32Array(capacity);

    for (const lease of leases.sort((a, b) => a.token - b.token)) {
      if (this.#size === capacity) return;
      const execution = getExecutionOrThrow(state, lease);
      if ((poolKey ?? execution.poolKey) !== execution.poolKey) continue;
      this.#add(execution, this.#addSource(execution, execution.pipeline, 0), 0, excluded);
    }
    // A route that is in several rings is listed in the first, and is known by its first pipeline queue.
    const listedRoutes = new Set<PipelineQueue>();
    const sourceOffsets = new Map<PipelineQueue, number>();
    for (const [tenantsAhead, entries] of listEntryGroups(queue, scope)) {
      const addNext = (items: Iterator<MergedItem, undefined>, position: number): boolean => {
        const next = this.#size === capacity ? undefined : items.next().value;
        if (next === undefined) return false;
        const { tenantQueue, pipeline } = next.pipelineQueue;
        let offset = sourceOffsets.get(next.pipelineQueue);
        if (offset === undefined)
          sourceOffsets.set(next.pipelineQueue, (offset = this.#addSource(tenantQueue, pipeline, tenantsAhead)));
        this.#add(next.item, offset, position, excluded);
        return true;
      };
      let remaining: Iterator<MergedItem, undefined>[] = [];
      for (const entry of entries) {
        if (this.#size === capacity) return;
        for (const route of listRoutes(entry)) {
          const [firstQueue] = route;
          if (listedRoutes.has(firstQueue!)) continue;
          listedRoutes.add(firstQueue!);
          remaining.push(mergeItems(route));
          addNext(remaining.at(-1)!, 1);
        }
      }
      for (let position = 2; remaining.length > 0; position += 1)
        remaining = remaining.filter((items) => addNext(items, position));
      if (this.#size === capacity) return;
    }
  }

  get size(): number {
    return this.#size;
  }

  get byteCount(): number {
    return (
      SNAPSHOT_OVERHEAD_BYTES + this.#references.byteLength + 3 * this.#idOffsets.byteLength + this.#strings.byteCount
    );
  }

  /** The submit positions of the first `count` entries, which identify them within the pool. */
  getSubmitPositions(count: number): Float64Array {
    return this.#references.subarray(0, count).map(getSubmitPosition);
  }

  /** Of up to `count` entries from index `from`, those that still have the status that they had in the snapshot. */
  resolve({ queue, executions }: PoolState, from: number, count: number): SnapshotEntry[] {
    const entries: Omit<SnapshotEntry, "execution">[] = [];
    const items: QueueItem[] = [];
    for (let index = from; index < Math.min(from + count, this.#size); index += 1) {
      const [tenantsAhead, tenantId = "", poolKey, pipeline = ""] = this.#strings
        .get(this.#sourceOffsets[index]!)
        .split("\n");
      const positionInTenant = this.#positionsInTenant[index]!;
      const idOffset = this.#idOffsets[index]!;
      const item =
        idOffset === 0
          ? queue.getPipelineQueue({ tenantId, poolKey, pipeline })?.items.find(this.#references[index]!)
          : executions.get(tenantId, this.#strings.get(idOffset));
      if (item === undefined) continue;
      if (!isReference(item) && item.status !== (positionInTenant === 0 ? "leased" : "queued")) continue;
      entries.push({ index, positionInTenant, tenantsAhead: Number(tenantsAhead) });
      items.push(item);
    }
    return queue.loadExecutions(items).map((execution, index) => ({ ...entries[index]!, execution }));
  }

  #addSource(
    { tenantId, poolKey = "" }: { tenantId: string; poolKey?: string },
    pipeline: string,
    tenantsAhead: number,
  ): number {
    return this.#strings.add(`${tenantsAhead}\n${tenantId}\n${poolKey}\n${pipeline}`);
  }

  #add(item: QueueItem, sourceOffset: number, positionInTenant: number, excluded: SnapshotOptions["excluded"]): void {
    if (excluded?.has(isReference(item) ? getSubmitPosition(item) : item.position)) return;
    const index = this.#size++;
    this.#positionsInTenant[index] = positionInTenant;
    this.#sourceOffsets[index] = sourceOffset;
    if (isReference(item)) {
      this.#references[index] = item;
      return;
    }
    // A submit with the same `dedupeKey` can change the class, and so the reference.
    const reference = item.dedupeKey === undefined ? toReference(item) : undefined;
    this.#references[index] = reference ?? item.position;
    if (reference === undefined) this.#idOffsets[index] = this.#strings.add(item.executionId);
  }
}
