// The rings of one pool key: one for each kind of member that accepts work, and one for the work that none takes.
import { ANY_PIPELINE_KIND } from "../src/events/member-kind.ts";
import type { MemberKind } from "../src/events/member-kind.ts";
import { compareStrings } from "../src/platform/collections/ranked-list.ts";
import { Ring } from "./ring.ts";
import type { TenantQueue } from "./tenant-queue.ts";

export const UNROUTED_KIND: MemberKind = { id: "none", pipelines: new Set() };

export class RoutingTable {
  readonly poolKey: string;
  /** Its entries have the turns of their tenant queues, so it shows the order that a new ring would start with. */
  readonly unroutedRing: Ring;
  /** By the id of their kind. */
  readonly memberRings = new Map<string, Ring>();
  tenantQueueCount = 0;
  /** The rings of the kinds that declare each pipeline. */
  readonly #ringsByPipeline = new Map<string, Ring[]>();
  #undeclaredRings: readonly [Ring];

  constructor(poolKey: string) {
    this.poolKey = poolKey;
    this.unroutedRing = new Ring(poolKey, UNROUTED_KIND, false);
    this.#undeclaredRings = [this.unroutedRing];
  }

  /** Never empty. */
  getRings(pipeline: string): readonly Ring[] {
    const declaring = this.#ringsByPipeline.size === 0 ? undefined : this.#ringsByPipeline.get(pipeline);
    if (declaring === undefined) return this.#undeclaredRings;
    return this.#undeclaredRings[0].hasMembers ? [...declaring, ...this.#undeclaredRings] : declaring;
  }

  /** In an order that depends only on the registered kinds, with the unrouted ring last. */
  listRings(): Ring[] {
    return [...[...this.memberRings.values()].sort((a, b) => compareStrings(a.key, b.key)), this.unroutedRing];
  }

  listTenantQueues(): Set<TenantQueue> {
    return new Set(this.listRings().flatMap((ring) => ring.listEntries().map(({ tenantQueue }) => tenantQueue)));
  }

  addRing(kind: MemberKind): Ring {
    const ring = new Ring(this.poolKey, kind, true);
    this.memberRings.set(kind.id, ring);
    if (kind === ANY_PIPELINE_KIND) this.#undeclaredRings = [ring];
    for (const pipeline of kind.pipelines ?? []) this.#ringsByPipeline.getOrInsert(pipeline, []).push(ring);
    return ring;
  }

  removeRing(ring: Ring): void {
    this.memberRings.delete(ring.kind.id);
    if (ring.kind === ANY_PIPELINE_KIND) this.#undeclaredRings = [this.unroutedRing];
    for (const pipeline of ring.kind.pipelines ?? []) {
      const otherRings = this.#ringsByPipeline.get(pipeline)!.filter((each) => each !== ring);
      if (otherRings.length === 0) this.#ringsByPipeline.delete(pipeline);
      else this.#ringsByPipeline.set(pipeline, otherRings);
    }
  }
}
