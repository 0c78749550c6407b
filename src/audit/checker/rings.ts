// The checker's own queue structures. A ring has the tenants that one kind of member has work for.
import type { MemberKind } from "../../events/member-kind.ts";
import { Heap, INDEX_FIELD } from "./heap.ts";
import type { IndexedItem } from "./heap.ts";
import { PriorityQueue } from "./priority-queue.ts";
import type { LinkedItem } from "./priority-queue.ts";
import type { Account } from "./shares.ts";

/** The fields of a queued execution that determine its order. */
export interface QueuedEntry extends LinkedItem<QueuedEntry> {
  readonly tenantId: string;
  readonly executionId: string;
  readonly poolKey: string | undefined;
  readonly pipeline: string;
  readonly executionClass: number;
  readonly isReturned: boolean;
  /** The position at which its run first joined the queue. */
  readonly joinedAt: number;
}

export interface Turn {
  /** The position of the event that moved the tenant to the back. */
  since: number;
  grants: number;
}

/** One tenant's work with one pool key. Its turn is that of its last grant, with which it enters a new ring. */
export interface TenantQueue extends Turn {
  readonly tenantId: string;
  readonly pipelines: Map<string, PipelineQueue>;
  readonly entries: RingEntry[];
}

export interface PipelineQueue {
  readonly queue: PriorityQueue<QueuedEntry>;
  links: Link[];
}

/** A pipeline queue's item in the heap of a ring entry. */
export interface Link extends IndexedItem {
  readonly queue: PriorityQueue<QueuedEntry>;
  readonly entry: RingEntry;
}

export interface RingEntry extends IndexedItem, Turn {
  readonly ring: Ring;
  readonly tenantQueue: TenantQueue;
  readonly links: Heap<Link>;
  /** Only under fair share. Otherwise the two sort keys are 0. */
  account: Account | undefined;
  leasesPerWeight: number;
  usedMs: number;
  /** Only under round robin, for a tenant with a deficit. Otherwise it is 0. */
  dueRound: number;
}

export interface Ring {
  readonly key: string;
  readonly poolKey: string | undefined;
  readonly kind: MemberKind;
  /** The tenants that are not blocked. */
  readonly entries: Heap<RingEntry>;
  processCount: number;
}

function isServedBefore(a: QueuedEntry, b: QueuedEntry): boolean {
  if (a.executionClass !== b.executionClass) return a.executionClass < b.executionClass;
  return a.isReturned === b.isReturned ? a.joinedAt < b.joinedAt : a.isReturned;
}

function isLinkBefore(a: Link, b: Link): boolean {
  return isServedBefore(a.queue.first!, b.queue.first!);
}

/** Entries that one event moved to the back may be in any order. */
export function isTurnBefore(a: RingEntry, b: RingEntry): boolean {
  return (
    (a.leasesPerWeight - b.leasesPerWeight || a.usedMs - b.usedMs || a.dueRound - b.dueRound || a.since - b.since) < 0
  );
}

export function getRingKey(poolKey: string | undefined, kind: MemberKind): string {
  return `${poolKey ?? ""}\n${kind.id}`;
}

export function createRing(poolKey: string | undefined, kind: MemberKind): Ring {
  const entries = new Heap(isTurnBefore, INDEX_FIELD);
  return { key: getRingKey(poolKey, kind), poolKey, kind, entries, processCount: 0 };
}

export function createRingEntry(ring: Ring, tenantQueue: TenantQueue, since: number, grants: number): RingEntry {
  const links = new Heap(isLinkBefore, INDEX_FIELD);
  const account = undefined;
  return {
    ring,
    tenantQueue,
    links,
    since,
    grants,
    account,
    leasesPerWeight: 0,
    usedMs: 0,
    dueRound: 0,
    heapIndex: undefined,
  };
}

export function createPipelineQueue(first: QueuedEntry): PipelineQueue {
  const queue = new PriorityQueue(isServedBefore);
  queue.add(first);
  return { queue, links: [] };
}

export function takesPipeline({ kind }: Ring, pipeline: string): boolean {
  return kind.pipelines?.has(pipeline) ?? true;
}
