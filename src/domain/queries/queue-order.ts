// The two position numbers. A route is a tenant's queued work that the same kinds of member take. It is served in its
// own order, which gives `positionInTenant`, by whichever of its rings reaches the tenant first.
import type { Execution } from "../../../projections/executions.ts";
import { compareQueueItems } from "../../../projections/queue-item.ts";
import type { QueueItem } from "../../../projections/queue-item.ts";
import type { FairQueue } from "../../../projections/queue.ts";
import type { Ring, RingEntry } from "../../../projections/ring.ts";
import type { RoutingTable } from "../../../projections/routing-table.ts";
import type { PipelineQueue } from "../../../projections/tenant-queue.ts";
import { RankedList } from "../../platform/collections/ranked-list.ts";

/** Sorted by their first items. */
export type Route = Iterable<PipelineQueue>;

export interface QueuePositions {
  readonly positionInTenant: number;
  readonly tenantsAhead: number;
}

/** Work that no member takes is shown behind the tenants of the other rings. */
export function getRankOffset({ memberRings }: RoutingTable, ring: Ring): number {
  if (ring.hasMembers) return 0;
  return memberRings.values().reduce((longest, { active }) => Math.max(longest, active.size), 0);
}

export function countTenantsAhead(queue: FairQueue, entry: RingEntry): number {
  const { ring, turn } = entry;
  return (
    getRankOffset(queue.rings.routingTables.get(ring.poolKey)!, ring) +
    (turn === null ? ring.active.size : ring.active.getRank(entry))
  );
}

function getRouteKey({ ringEntries }: PipelineQueue): string {
  if (ringEntries.length === 1) return "";
  return ringEntries
    .map(({ ring }) => ring.kind.id)
    .sort()
    .join();
}

export function listRoutes({ ring, tenantQueue, pipelineQueues }: RingEntry): Iterable<Route> {
  if (!ring.hasMembers || tenantQueue.ringEntries.size === 1) return [pipelineQueues];
  return Map.groupBy(pipelineQueues, getRouteKey).values();
}

/** The most pipeline queues that `getQueuePositions` reads for `execution`. */
export function countRankedQueues(queue: FairQueue, execution: Execution): number {
  return queue.getPipelineQueueOrThrow(execution).ringEntries[0]!.pipelineQueues.size;
}

export function getQueuePositions(queue: FairQueue, execution: Execution): QueuePositions {
  const pipelineQueue = queue.getPipelineQueueOrThrow(execution);
  const routeKey = getRouteKey(pipelineQueue);
  let positionInTenant = 1;
  for (const other of pipelineQueue.ringEntries[0]!.pipelineQueues) {
    if (compareQueueItems(other.items.first()!, execution) >= 0) break;
    if (getRouteKey(other) === routeKey) positionInTenant += other.items.getRank(execution);
  }
  const tenantsAhead = Math.min(...pipelineQueue.ringEntries.map((entry) => countTenantsAhead(queue, entry)));
  return { positionInTenant, tenantsAhead };
}

export interface MergedItem {
  readonly item: QueueItem;
  readonly pipelineQueue: PipelineQueue;
}

/** Yields the items in serving order. `pipelineQueues` is sorted by first item, and is read only as far as needed. */
export function* mergeItems(pipelineQueues: Iterable<PipelineQueue>): Generator<MergedItem, undefined> {
  const open = new RankedList<MergedItem & { rest: Iterator<QueueItem> }>((a, b) => compareQueueItems(a.item, b.item));
  const advance = (pipelineQueue: PipelineQueue, rest: Iterator<QueueItem>): void => {
    const { done, value: item } = rest.next();
    if (!done) open.add({ item, pipelineQueue, rest });
  };
  const unopened = pipelineQueues[Symbol.iterator]();
  for (let next: PipelineQueue | undefined = unopened.next().value; ;) {
    const first = open.first();
    if (next !== undefined && (first === undefined || compareQueueItems(next.items.first()!, first.item) < 0)) {
      advance(next, next.items[Symbol.iterator]());
      next = unopened.next().value;
      continue;
    }
    if (first === undefined) return;
    yield first;
    open.delete(first);
    if (next === undefined && open.size === 0) {
      const { pipelineQueue, rest } = first;
      for (let each = rest.next(); !each.done; each = rest.next()) yield { item: each.value, pipelineQueue };
      return;
    }
    advance(first.pipelineQueue, first.rest);
  }
}
