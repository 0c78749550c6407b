// Keeps each pipeline queue in the rings of the members that take it, and each ring in its order. An operation costs
// O(log n) for each kind of member that takes the pipeline, whatever the number of other pipelines and kinds.
import type { MemberKind } from "../src/events/member-kind.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { reallocateCollection } from "../src/platform/collections/reallocate.ts";
import { Deficits } from "./deficits.ts";
import type { Footprints } from "./footprints.ts";
import { assertDefined } from "./invariant.ts";
import type { Slot } from "./process.ts";
import { compareNextGrants, RingEntry } from "./ring.ts";
import type { Ring, Turn } from "./ring.ts";
import { RoutingTable, UNROUTED_KIND } from "./routing-table.ts";
import type { Settings } from "./settings.ts";
import { Shares } from "./shares.ts";
import type { Checkpoint, Table } from "./tables.ts";
import type { PipelineQueue, TenantQueue } from "./tenant-queue.ts";

/** Heap size of a ring entry with its list. */
const RING_ENTRY_BYTES = 400;
/** Bounds the cost of a grant when thousands of rings become grantable at once, as when a pool is resumed. */
const MAX_COMPARED_RINGS = 64;

/** The position and time of the event that is being folded. */
interface Progress {
  readonly position: number;
  readonly at: number;
}

/** The tenant's pipeline queues that a kind of member other than that of `excluded` takes. */
function listOtherRoutedQueues({ ringEntries }: TenantQueue, excluded: Ring): PipelineQueue[] {
  const entries = [...ringEntries.values()].filter(({ ring }) => ring.hasMembers && ring !== excluded);
  return entries.length === 0 ? [] : [...new Set(entries.flatMap(({ pipelineQueues }) => pipelineQueues.toArray()))];
}

export class Rings {
  readonly shares: Shares;
  readonly deficits: Deficits;
  /** The pool keys that have queued work, sorted. */
  readonly poolKeys = new RankedList(compareStrings);
  /** The rings that have both an active entry and an idle slot. */
  grantable = new Set<Ring>();
  readonly #settings: Settings;
  readonly #footprints: Footprints;
  readonly #progress: Progress;
  readonly #tenantQueues: Table<TenantQueue>;
  #routingTables = new Map<string, RoutingTable>();
  #isLoading = true;

  constructor(
    checkpoint: Checkpoint,
    settings: Settings,
    footprints: Footprints,
    progress: Progress,
    tenantQueues: Table<TenantQueue>,
  ) {
    this.shares = new Shares(checkpoint, footprints);
    this.deficits = new Deficits(checkpoint, footprints);
    this.#settings = settings;
    this.#footprints = footprints;
    this.#progress = progress;
    this.#tenantQueues = tenantQueues;
  }

  /** By pool key, for the keys that have queued work or members. */
  get routingTables(): ReadonlyMap<string, RoutingTable> {
    return this.#routingTables;
  }

  get isFairShare(): boolean {
    return this.#settings.pool.scheduling === "fair-share";
  }

  /** The order matters to a tenant that may start only one more lease, which would otherwise always use the same ring. */
  findNextGrantable(): Ring | undefined {
    let next: Ring | undefined;
    let comparedCount = 0;
    for (const ring of this.grantable) {
      if (next === undefined || compareNextGrants(ring, next) < 0) next = ring;
      if (++comparedCount === MAX_COMPARED_RINGS) break;
    }
    return next;
  }

  /** Until this call, new entries continue from the stored turns and shares. */
  finishLoading(): void {
    this.#isLoading = false;
    for (const tenantQueue of this.#tenantQueues.values()) tenantQueue.storedTurns = undefined;
  }

  addTenantQueue({ poolKey }: TenantQueue): void {
    if (++this.#getOrCreateTable(poolKey).tenantQueueCount === 1) this.poolKeys.add(poolKey);
  }

  removeTenantQueue({ poolKey }: TenantQueue): void {
    const table = this.#getOrCreateTable(poolKey);
    if (--table.tenantQueueCount > 0) return;
    this.poolKeys.delete(poolKey);
    this.#deleteIfUnused(table);
  }

  /** The tenant joins at the back of each ring that it is not in yet. */
  addPipelineQueue(pipelineQueue: PipelineQueue): void {
    const { tenantQueue, pipeline } = pipelineQueue;
    const back = { turn: tenantQueue.turn === null ? null : this.#progress.position, grantsThisTurn: 0 };
    for (const ring of this.#getOrCreateTable(tenantQueue.poolKey).getRings(pipeline)) {
      const turn =
        this.#isLoading || !ring.hasMembers ? (tenantQueue.storedTurns?.[ring.kind.id] ?? tenantQueue) : back;
      this.#attach(pipelineQueue, ring, turn);
    }
  }

  removePipelineQueue(pipelineQueue: PipelineQueue): void {
    for (let entry; (entry = pipelineQueue.ringEntries.pop());) this.#removeFromEntry(pipelineQueue, entry);
  }

  /** Returns the ring that the slots serve, which is created if they are the first of their kind. */
  addSlots(poolKey: string, kind: MemberKind, slotCount: number): Ring {
    const table = this.#getOrCreateTable(poolKey);
    const ring = table.memberRings.get(kind.id) ?? table.addRing(kind);
    if (ring.slotCount === 0)
      for (const tenantQueue of table.listTenantQueues()) this.#joinRing(tenantQueue, ring, table.unroutedRing);
    ring.slotCount += slotCount;
    return ring;
  }

  /** None of the slots may be idle. */
  removeSlots(ring: Ring, slotCount: number): void {
    ring.slotCount -= slotCount;
    if (ring.slotCount > 0) return;
    const table = this.#getOrCreateTable(ring.poolKey);
    table.removeRing(ring);
    for (const entry of ring.listEntries()) this.#leaveRing(entry, table.unroutedRing);
    this.#deleteIfUnused(table);
  }

  setIdle(ring: Ring, slot: Slot, isIdle: boolean): void {
    const { idleSlots } = ring;
    if (isIdle) idleSlots.push(slot);
    else if (idleSlots.at(-1) === slot) idleSlots.pop();
    else idleSlots.splice(idleSlots.lastIndexOf(slot), 1);
    this.#updateGrantable(ring);
  }

  /** Counts a grant against the tenant's weight. The execution has been removed from `tenantQueue` already. */
  countGrant(tenantQueue: TenantQueue, ring: Ring): void {
    if (tenantQueue.turn === null) return;
    const entry = tenantQueue.ringEntries.get(ring.kind.id);
    const { weight } = this.#settings.getTenantSettings(tenantQueue.tenantId);
    const isTurnOver = entry === undefined || entry.grantsThisTurn + 1 >= weight;
    tenantQueue.turn = isTurnOver ? this.#progress.position : entry.turn;
    tenantQueue.grantsThisTurn = isTurnOver ? 0 : entry.grantsThisTurn + 1;
    if (entry !== undefined) this.#reposition(entry, tenantQueue);
    const unrouted = tenantQueue.ringEntries.get(UNROUTED_KIND.id);
    if (unrouted !== undefined) this.#reposition(unrouted, tenantQueue);
    this.#tenantQueues.markDirty(tenantQueue.key);
  }

  /** Call after the tenant's deficit has changed. */
  moveEntry(entry: RingEntry, turn: number | null, grantsThisTurn: number): void {
    this.#reposition(entry, { turn, grantsThisTurn });
    this.#tenantQueues.markDirty(entry.tenantQueue.key);
  }

  /** Removes a blocked tenant from its rings, or appends an unblocked one to them. */
  setBlocked(tenantQueue: TenantQueue, isBlocked: boolean): void {
    tenantQueue.turn = isBlocked ? null : this.#progress.position;
    tenantQueue.grantsThisTurn = 0;
    for (const entry of tenantQueue.ringEntries.values()) {
      if (!isBlocked) this.#activateShare(entry);
      this.#reposition(entry, tenantQueue);
    }
    this.#tenantQueues.markDirty(tenantQueue.key);
  }

  /** Call after the tenant's weight or one of its shares has changed. */
  updateOrder(tenantQueue: TenantQueue, kindId?: string): void {
    const { ringEntries } = tenantQueue;
    for (const entry of kindId === undefined ? ringEntries.values() : [ringEntries.get(kindId)])
      if (entry?.share !== undefined) this.#reposition(entry, entry);
  }

  /** Call after the `scheduling` setting has changed. */
  applySchedulingMode(): void {
    for (const tenantQueue of this.#tenantQueues.values()) {
      for (const entry of tenantQueue.ringEntries.values()) {
        this.#activateShare(entry);
        this.#reposition(entry, entry);
      }
    }
  }

  reallocate(): void {
    this.#routingTables = reallocateCollection(this.#routingTables);
    this.grantable = reallocateCollection(this.grantable);
  }

  /** For a new `ring`. Like `#leaveRing`, it visits only declared pipelines, because a tenant can invent any number. */
  #joinRing(tenantQueue: TenantQueue, ring: Ring, unroutedRing: Ring): void {
    const { pipelines } = ring.kind;
    const unrouted = tenantQueue.ringEntries.get(UNROUTED_KIND.id);
    const declared = pipelines ? tenantQueue.listQueuesOf(pipelines) : listOtherRoutedQueues(tenantQueue, ring);
    const takesAll = !pipelines || declared.length === tenantQueue.pipelineQueues.size;
    const isTransfer = takesAll && unrouted !== undefined;
    if (isTransfer) this.#transferEntry(unrouted, ring);
    for (const pipelineQueue of declared) {
      if (isTransfer && pipelineQueue.ringEntries[0] === unrouted) continue;
      this.#attach(pipelineQueue, ring, tenantQueue);
      this.#detach(pipelineQueue, unroutedRing);
    }
  }

  /** For a ring that has been removed from its table. */
  #leaveRing(entry: RingEntry, unroutedRing: Ring): void {
    const { ring, tenantQueue } = entry;
    if (tenantQueue.ringEntries.size === 1) return this.#transferEntry(entry, unroutedRing);
    const { pipelines } = ring.kind;
    for (const pipelineQueue of pipelines ? entry.pipelineQueues.toArray() : listOtherRoutedQueues(tenantQueue, ring)) {
      this.#detach(pipelineQueue, ring);
      if (pipelineQueue.ringEntries.length === 0) this.#attach(pipelineQueue, unroutedRing, tenantQueue);
    }
    if (tenantQueue.ringEntries.get(ring.kind.id) === entry) this.#transferEntry(entry, unroutedRing);
  }

  /** Moves all pipeline queues of `entry` at once. Its tenant must have no entry in `ring`. */
  #transferEntry(entry: RingEntry, ring: Ring): void {
    const { tenantQueue } = entry;
    this.#removeEntry(entry);
    entry.ring = ring;
    entry.turn = tenantQueue.turn;
    entry.grantsThisTurn = tenantQueue.grantsThisTurn;
    this.#addEntry(entry);
  }

  /** `turn` applies if the tenant has no entry in `ring` yet. */
  #attach(pipelineQueue: PipelineQueue, ring: Ring, turn: Turn): void {
    const { tenantQueue } = pipelineQueue;
    let entry = tenantQueue.ringEntries.get(ring.kind.id);
    if (entry === undefined) this.#addEntry((entry = new RingEntry(ring, tenantQueue, turn)));
    entry.pipelineQueues.add(pipelineQueue);
    // `push` on an empty array would allocate 16 spare elements.
    if (pipelineQueue.ringEntries.length === 0) pipelineQueue.ringEntries = [entry];
    else pipelineQueue.ringEntries.push(entry);
  }

  #detach(pipelineQueue: PipelineQueue, ring: Ring): void {
    const index = pipelineQueue.ringEntries.findIndex((entry) => entry.ring === ring);
    if (index !== -1) this.#removeFromEntry(pipelineQueue, pipelineQueue.ringEntries.splice(index, 1)[0]!);
  }

  #removeFromEntry(pipelineQueue: PipelineQueue, entry: RingEntry): void {
    if (entry.pipelineQueues.size > 1) entry.pipelineQueues.delete(pipelineQueue);
    else this.#removeEntry(entry);
  }

  #addEntry(entry: RingEntry): void {
    const { ring, tenantQueue } = entry;
    tenantQueue.ringEntries.add(ring.kind.id, entry);
    this.#activateShare(entry);
    this.#insert(entry);
    this.#recordEntryChange(tenantQueue, 1);
  }

  #removeEntry(entry: RingEntry): void {
    const { ring, tenantQueue, share } = entry;
    entry.list.delete(entry);
    tenantQueue.ringEntries.delete(ring.kind.id);
    if (share !== undefined) this.shares.deactivate(share, this.#progress.at);
    this.#recordEntryChange(tenantQueue, -1);
    this.#updateGrantable(ring);
  }

  #recordEntryChange({ tenantId, key }: TenantQueue, change: 1 | -1): void {
    this.#footprints.add(tenantId, change * RING_ENTRY_BYTES);
    this.#tenantQueues.markDirty(key);
  }

  #activateShare(entry: RingEntry): void {
    const { ring, tenantQueue } = entry;
    entry.share = undefined;
    if (!this.isFairShare || !ring.hasMembers) return;
    entry.share = this.#isLoading
      ? assertDefined(this.shares.get(ring.key, tenantQueue.tenantId), "share", tenantQueue)
      : this.shares.activate(ring.key, tenantQueue.tenantId, this.#progress.at);
    entry.share.isQueued = true;
  }

  #reposition(entry: RingEntry, { turn, grantsThisTurn }: Turn): void {
    entry.grantsThisTurn = grantsThisTurn;
    entry.list.delete(entry);
    entry.turn = turn;
    this.#insert(entry);
  }

  #insert(entry: RingEntry): void {
    const { share } = entry;
    // Rounded down. Otherwise no weight would get a second member while any tenant has none.
    entry.leasesPerWeight = share
      ? Math.floor(share.leaseCount / this.#settings.getTenantSettings(share.tenantId).weight)
      : 0;
    entry.usedMs = share?.usedMs ?? 0;
    entry.dueRound = share ? 0 : (this.deficits.get(entry.ring.key, entry.tenantQueue.tenantId)?.dueRound ?? 0);
    entry.list.add(entry);
    this.#updateGrantable(entry.ring);
  }

  #updateGrantable(ring: Ring): void {
    const isGrantable = ring.active.size > 0 && ring.idleSlots.length > 0;
    if (isGrantable === ring.isGrantable) return;
    ring.isGrantable = isGrantable;
    if (isGrantable) this.grantable.add(ring);
    else this.grantable.delete(ring);
  }

  #getOrCreateTable(poolKey: string): RoutingTable {
    let table = this.#routingTables.get(poolKey);
    if (table === undefined) this.#routingTables.set(poolKey, (table = new RoutingTable(poolKey)));
    return table;
  }

  #deleteIfUnused({ poolKey, tenantQueueCount, memberRings }: RoutingTable): void {
    if (tenantQueueCount === 0 && memberRings.size === 0) this.#routingTables.delete(poolKey);
  }
}
