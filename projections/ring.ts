// A ring orders the tenants that have work for one kind of member. Each ring has turns of its own: if they were shared,
// a tenant's grants on plentiful members would keep it at the back of the ring of scarce ones.
import type { MemberKind } from "../src/events/member-kind.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import type { Slot } from "./process.ts";
import { compareQueueItems } from "./queue-item.ts";
import type { Share } from "./shares.ts";
import { joinKey } from "./tables.ts";
import type { PipelineQueue, TenantQueue } from "./tenant-queue.ts";

export interface Turn {
  /**
   * The position of the event that last moved the tenant to the back, so no tenant is overtaken by one that arrived
   * later. Null while the tenant is blocked.
   */
  turn: number | null;
  grantsThisTurn: number;
}

function compareFirstItems(a: PipelineQueue, b: PipelineQueue): number {
  return compareQueueItems(a.items.first()!, b.items.first()!);
}

export class RingEntry implements Turn {
  ring: Ring;
  readonly tenantQueue: TenantQueue;
  /** Those that the ring's members take. The first has the tenant's next execution. */
  readonly pipelineQueues = new RankedList(compareFirstItems);
  turn: number | null;
  grantsThisTurn: number;
  /** Only under fair share, which orders a ring by the following copies of its values. Otherwise both are 0. */
  share: Share | undefined;
  leasesPerWeight = 0;
  usedMs = 0;
  /** Only under round robin: a copy from the tenant's `Deficit`, or 0 if it has none. */
  dueRound = 0;

  constructor(ring: Ring, tenantQueue: TenantQueue, { turn, grantsThisTurn }: Turn) {
    this.ring = ring;
    this.tenantQueue = tenantQueue;
    this.turn = turn;
    this.grantsThisTurn = grantsThisTurn;
  }

  /** The list of its ring that it belongs in. */
  get list(): RankedList<RingEntry> {
    return this.turn === null ? this.ring.blocked : this.ring.active;
  }
}

function compareTenantIds(a: RingEntry, b: RingEntry): number {
  return compareStrings(a.tenantQueue.tenantId, b.tenantQueue.tenantId);
}

function compareActiveEntries(a: RingEntry, b: RingEntry): number {
  return (
    a.leasesPerWeight - b.leasesPerWeight ||
    a.usedMs - b.usedMs ||
    a.dueRound - b.dueRound ||
    a.turn! - b.turn! ||
    compareTenantIds(a, b)
  );
}

/** Of two rings that both have a grant to make: the earlier execution, and for the same one the more specialized kind. */
export function compareNextGrants(a: Ring, b: Ring): number {
  const getNext = ({ active }: Ring): PipelineQueue => active.first()!.pipelineQueues.first()!;
  const countPipelines = ({ kind }: Ring): number => kind.pipelines?.size ?? Number.MAX_SAFE_INTEGER;
  return (
    compareFirstItems(getNext(a), getNext(b)) || countPipelines(a) - countPipelines(b) || compareStrings(a.key, b.key)
  );
}

export class Ring {
  readonly key: string;
  readonly poolKey: string;
  readonly kind: MemberKind;
  /** False for the ring of the work that no registered member takes. */
  readonly hasMembers: boolean;
  readonly active = new RankedList(compareActiveEntries);
  readonly blocked = new RankedList(compareTenantIds);
  /** The last is the most recently freed: it is the likeliest to be alive, and its release reply can carry the grant. */
  readonly idleSlots: Slot[] = [];
  /** Of the processes that accept work. */
  slotCount = 0;
  /** Whether it has both an active entry and an idle slot. */
  isGrantable = false;

  constructor(poolKey: string, kind: MemberKind, hasMembers: boolean) {
    this.key = joinKey(poolKey, kind.id);
    this.poolKey = poolKey;
    this.kind = kind;
    this.hasMembers = hasMembers;
  }

  /** A copy, with the active entries first. */
  listEntries(): RingEntry[] {
    return this.active.toArray().concat(this.blocked.toArray());
  }

  takes(pipeline: string): boolean {
    return this.kind.pipelines?.has(pipeline) ?? true;
  }
}
