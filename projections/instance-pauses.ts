// The paused instances. `Instances` holds their waiting executions, which therefore are in no queue.
import type { EventData } from "../src/events/catalog.ts";
import { compareStrings, findFirstIndex, RankedList } from "../src/platform/collections/ranked-list.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import type { InstanceRef } from "./instances.ts";
import { assertDefined } from "./invariant.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Heap size of a pause with its index entries, excluding the characters of its strings. */
const PAUSE_BYTES = 384;

export type PausedInstanceRef = EventData<"InstanceResumed">;

export interface InstancePause extends Readonly<PausedInstanceRef> {
  readonly key: string;
  readonly pausedAt: number;
  /** Only an operator may end the pause. */
  readonly isByOperator?: true | undefined;
}

export class InstancePauses {
  readonly table = new Table<InstancePause>("instance-pauses");
  readonly sorted = new RankedList<InstancePause>((a, b) => compareStrings(a.key, b.key));
  readonly #footprints: Footprints;

  constructor(checkpoint: Checkpoint, footprints: Footprints) {
    this.#footprints = footprints;
    for (const row of checkpoint.listRows(this.table.name)) this.#add(row as InstancePause);
  }

  get({ tenantId, instance }: PausedInstanceRef): InstancePause | undefined {
    return this.table.get(joinKey(tenantId, instance));
  }

  isPaused({ tenantId, instance }: InstanceRef): boolean {
    return instance !== undefined && this.table.size > 0 && this.table.get(joinKey(tenantId, instance)) !== undefined;
  }

  countPauses(tenantId: string): number {
    const { sorted } = this;
    const prefix = joinKey(tenantId, "");
    const findRank = (isPast: (key: string) => boolean): number =>
      findFirstIndex(sorted.size, (rank) => isPast(sorted.at(rank)!.key));
    return findRank((key) => key > prefix && !key.startsWith(prefix)) - findRank((key) => key > prefix);
  }

  applyPause({ tenantId, instance, isByOperator }: EventData<"InstancePaused">, pausedAt: number): void {
    this.#add({ key: joinKey(tenantId, instance), tenantId, instance, pausedAt, isByOperator });
  }

  applyResume(ref: PausedInstanceRef): void {
    const pause = assertDefined(this.get(ref), "instance pause", ref);
    this.table.delete(pause.key);
    this.sorted.delete(pause);
    this.#countFootprint(pause, -1);
  }

  #add(pause: InstancePause): void {
    this.table.put(pause.key, pause);
    this.sorted.add(pause);
    this.#countFootprint(pause, 1);
  }

  /** The ids are stored twice: as fields, and in the key. */
  #countFootprint({ tenantId, key }: InstancePause, sign: 1 | -1): void {
    this.#footprints.add(tenantId, sign * (PAUSE_BYTES + 2 * measureString(key)));
  }
}
