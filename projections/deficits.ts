// Round-robin's account of the grants that batches have used beyond their tenants' turns. A tenant with a deficit is
// sorted behind all others until its ring reaches the round in which the deficit is repaid. A round ends when every
// tenant that was in the ring at its start has had a turn. A ring counts rounds only while it has deficits.
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { measureString } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Heap size of a deficit with its index entries, excluding its key. */
const DEFICIT_BYTES = 200;

/** It outlives the tenant's ring entry, or a tenant could avoid it by emptying its queue with each batch. */
export interface Deficit {
  readonly ringKey: string;
  readonly tenantId: string;
  readonly dueRound: number;
  /** Grants that do not add up to a round yet, of a tenant that was not in the ring to have them added to its turn. */
  readonly grantCount: number;
}

export interface Round {
  readonly ringKey: string;
  readonly round: number;
  /** A tenant whose `turn` is after this position has its next turn in the next round. */
  readonly startPosition: number;
}

function compareDeficits(a: Deficit, b: Deficit): number {
  return a.dueRound - b.dueRound || compareStrings(a.tenantId, b.tenantId);
}

export class Deficits {
  readonly table = new Table<Deficit>("deficits");
  readonly rounds = new Table<Round>("rounds");
  readonly #byRing = new Map<string, RankedList<Deficit>>();
  readonly #footprints: Footprints;

  constructor(checkpoint: Checkpoint, footprints: Footprints) {
    this.#footprints = footprints;
    for (const row of checkpoint.listRows(this.rounds.name) as Iterable<Round>) this.rounds.put(row.ringKey, row);
    for (const row of checkpoint.listRows(this.table.name) as Iterable<Deficit>) this.put(row);
  }

  get(ringKey: string, tenantId: string): Deficit | undefined {
    return this.table.size === 0 ? undefined : this.table.get(joinKey(ringKey, tenantId));
  }

  getOrStartRound(ringKey: string, position: number): Round {
    const round = this.rounds.get(ringKey) ?? { ringKey, round: 0, startPosition: position };
    this.rounds.put(ringKey, round);
    return round;
  }

  put(deficit: Deficit): void {
    const { ringKey, tenantId } = deficit;
    const key = joinKey(ringKey, tenantId);
    const previous = this.table.get(key);
    const sorted = this.#byRing.getOrInsertComputed(ringKey, () => new RankedList(compareDeficits));
    if (previous === undefined) this.#footprints.add(tenantId, DEFICIT_BYTES + measureString(key));
    else sorted.delete(previous);
    sorted.add(deficit);
    this.table.put(key, deficit);
  }

  /** Returns the tenants whose deficits are repaid in `next`. */
  advanceTo(next: Round): string[] {
    const { ringKey, round } = next;
    const sorted = this.#byRing.get(ringKey)!;
    const tenantIds: string[] = [];
    for (let first; (first = sorted.first()) && first.dueRound <= round;) {
      const key = joinKey(ringKey, first.tenantId);
      sorted.delete(first);
      this.table.delete(key);
      this.#footprints.add(first.tenantId, -DEFICIT_BYTES - measureString(key));
      tenantIds.push(first.tenantId);
    }
    if (sorted.size > 0) {
      this.rounds.put(ringKey, next);
    } else {
      this.rounds.delete(ringKey);
      this.#byRing.delete(ringKey);
    }
    return tenantIds;
  }
}
