// The first tenants of a ring, each with its first executions. The cost is independent of the queue length.
import { assertDefined } from "../../../projections/invariant.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { NO_POOL_KEY } from "../../../projections/queue.ts";
import type { Ring, RingEntry } from "../../../projections/ring.ts";
import type { RankedList } from "../../platform/collections/ranked-list.ts";
import { ROTATION_LIMITS } from "../../protocol/limits.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { Rotation } from "../../protocol/results.ts";
import { getQueuePositions, mergeItems } from "./queue-order.ts";
import { getBlockedBy, toQueueEntry } from "./queue.ts";

function takeFirst<Item>(list: RankedList<Item> | undefined, count: number): Item[] {
  return Array.from({ length: Math.min(count, list?.size ?? 0) }, (_, rank) => list!.at(rank)!);
}

function describeEntry(state: PoolState, entry: RingEntry, now: number): Rotation["seats"][number] {
  const { tenantQueue, pipelineQueues, grantsThisTurn } = entry;
  const firstItems = mergeItems(pipelineQueues).take(ROTATION_LIMITS.executions);
  const first = state.queue.loadExecutions(Array.from(firstItems, ({ item }) => item));
  return {
    tenantId: tenantQueue.tenantId,
    queued: pipelineQueues.toArray().reduce((sum, { items }) => sum + items.size, 0),
    weight: state.settings.getTenantSettings(tenantQueue.tenantId).weight,
    grantsThisTurn,
    blockedBy: getBlockedBy(state, assertDefined(first[0], "queued execution", tenantQueue)),
    first: first.map((each) => {
      const { positionInTenant, tenantsAhead } = getQueuePositions(state.queue, each);
      return toQueueEntry(state, { explain: true, now }, each, positionInTenant, tenantsAhead);
    }),
  };
}

function describeRing({ kind, slotCount, active, blocked }: Ring): Rotation["rings"][number] {
  return {
    kindId: kind.id,
    memberCount: slotCount,
    tenantCount: active.size + blocked.size,
    pipelines: kind.pipelines?.values().take(ROTATION_LIMITS.pipelines).toArray() ?? [],
    pipelineCount: kind.pipelines?.size ?? 0,
  };
}

export function getRotation(state: PoolState, request: Fields<"rotation"> = {}, now = state.progress.at): Rotation {
  const keys = takeFirst(state.queue.rings.poolKeys, ROTATION_LIMITS.poolKeys);
  const poolKey = request.poolKey ?? keys[0] ?? NO_POOL_KEY;
  const allRings = state.queue.rings.routingTables.get(poolKey)?.listRings() ?? [];
  const rings = allRings.filter(({ active, blocked }) => active.size + blocked.size > 0);
  const ring =
    request.kindId === undefined
      ? (rings.find(({ active }) => active.size > 0) ?? rings[0])
      : rings.find(({ kind }) => kind.id === request.kindId);
  const toNullableKey = (key: string): string | null => (key === NO_POOL_KEY ? null : key);
  return {
    poolKey: toNullableKey(poolKey),
    poolKeys: keys.map(toNullableKey),
    kindId: ring?.kind.id ?? null,
    rings: rings.slice(-ROTATION_LIMITS.rings).map(describeRing),
    ringCount: rings.length,
    inRing: ring?.active.size ?? 0,
    braked: ring?.blocked.size ?? 0,
    seats: [
      ...takeFirst(ring?.active, ROTATION_LIMITS.inRing),
      ...takeFirst(ring?.blocked, ROTATION_LIMITS.blocked),
    ].map((entry) => describeEntry(state, entry, now)),
  };
}
