// One tenant's queued executions: a tenant queue for each pool key, and in it a list for each pipeline.
import { CompactMap } from "../src/platform/collections/compact-map.ts";
import { RankedList } from "../src/platform/collections/ranked-list.ts";
import { compareQueueItems } from "./queue-item.ts";
import type { QueueItem } from "./queue-item.ts";
import type { RingEntry, Turn } from "./ring.ts";
import { joinKey } from "./tables.ts";

/** Its own `Turn` is that of its last grant in any ring, and orders it in a ring that is created later. */
export interface TenantQueueRow extends Turn {
  readonly poolKey: string;
  readonly tenantId: string;
  /** By kind of member, the turns that differ from its own. */
  readonly turns?: Record<string, Turn> | undefined;
}

export class TenantQueue implements Turn {
  readonly poolKey: string;
  readonly tenantId: string;
  readonly key: string;
  turn: number | null;
  grantsThisTurn: number;
  /** Only while the state is loaded. */
  storedTurns: TenantQueueRow["turns"];
  readonly pipelineQueues = new CompactMap<PipelineQueue>();
  /** By kind of member. */
  readonly ringEntries = new CompactMap<RingEntry>();

  constructor(row: TenantQueueRow) {
    this.poolKey = row.poolKey;
    this.tenantId = row.tenantId;
    this.key = joinKey(row.poolKey, row.tenantId);
    this.turn = row.turn;
    this.grantsThisTurn = row.grantsThisTurn;
    this.storedTurns = row.turns;
  }

  /** Iterates over the smaller of `pipelines` and its own. */
  listQueuesOf(pipelines: ReadonlySet<string>): PipelineQueue[] {
    const { pipelineQueues } = this;
    return pipelineQueues.size <= pipelines.size
      ? [...pipelineQueues.values()].filter(({ pipeline }) => pipelines.has(pipeline))
      : [...pipelines].flatMap((pipeline) => pipelineQueues.get(pipeline) ?? []);
  }

  toJSON(): TenantQueueRow {
    const { poolKey, tenantId } = this;
    // Sorted, because a snapshot's rows must not depend on the order in which the entries were created.
    const turns = [...this.ringEntries.values()]
      .filter(({ turn, grantsThisTurn }) => turn !== this.turn || grantsThisTurn !== this.grantsThisTurn)
      .sort((a, b) => (a.ring.kind.id < b.ring.kind.id ? -1 : 1))
      .map(({ ring, turn, grantsThisTurn }): [string, Turn] => [ring.kind.id, { turn, grantsThisTurn }]);
    const row = { poolKey, tenantId, turn: this.turn, grantsThisTurn: this.grantsThisTurn };
    return turns.length === 0 ? row : { ...row, turns: Object.fromEntries(turns) };
  }
}

/** Never empty while it is in its tenant queue. */
export class PipelineQueue {
  readonly tenantQueue: TenantQueue;
  readonly pipeline: string;
  readonly items = new RankedList(compareQueueItems);
  /** One for each ring whose members take the pipeline. Each sorts its pipeline queues by their first items. */
  ringEntries: RingEntry[] = [];

  constructor(tenantQueue: TenantQueue, pipeline: string) {
    this.tenantQueue = tenantQueue;
    this.pipeline = pipeline;
  }

  /** Whether a registered member takes the pipeline. */
  get isRouted(): boolean {
    return this.ringEntries[0]!.ring.hasMembers;
  }

  add(item: QueueItem): void {
    if (!this.#affectsOrder(item)) return this.items.add(item);
    this.reorder(() => this.items.add(item));
  }

  /** Not for the last item. */
  delete(item: QueueItem): void {
    if (!this.#affectsOrder(item)) return void this.items.delete(item);
    this.reorder(() => this.items.delete(item));
  }

  /** `change` may replace the first item, or modify its sort keys. */
  reorder(change: () => void): void {
    for (const { pipelineQueues } of this.ringEntries) pipelineQueues.delete(this);
    change();
    for (const { pipelineQueues } of this.ringEntries) pipelineQueues.add(this);
  }

  #affectsOrder(item: QueueItem): boolean {
    return this.tenantQueue.pipelineQueues.size > 1 && compareQueueItems(item, this.items.first()!) <= 0;
  }
}

export class TenantLoad {
  queuedCount = 0;
  leasedCount = 0;
  /** By pool key. */
  readonly queues = new CompactMap<TenantQueue>();

  get isIdle(): boolean {
    return this.leasedCount === 0 && this.queues.size === 0;
  }
}
