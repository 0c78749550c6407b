import type { EventData } from "../src/events/catalog.ts";
import { listMemberIds } from "../src/events/member-ids.ts";
import type { Lease } from "./leases.ts";
import { NO_POOL_KEY } from "./queue.ts";
import type { Ring } from "./ring.ts";
import { joinKey } from "./tables.ts";

/** One member: a process's capacity for one execution lease. */
export interface Slot {
  readonly memberId: string;
  readonly index: number;
  readonly process: Process;
  lease: Lease | undefined;
  /** It runs work for which this ledger has no lease. */
  isBusy: boolean;
  /** The token of its last release, which distinguishes a duplicate release from one that came too late. */
  lastReleased: number;
  isIdle: boolean;
}

export interface ProcessRow {
  readonly registration: EventData<"MemberRegistered">;
  readonly registeredAt: number;
  readonly drainReason: string | null;
  readonly drainDeadline?: number | undefined;
  readonly isSuperseded: boolean;
  readonly staleThrough: number | null;
  readonly lastRegistration?: number | undefined;
  readonly slots: readonly [lastReleased: number, isBusy: boolean][];
}

/** One incarnation of a member process or a worker: the unit of registration, heartbeats, draining and failure. */
export class Process {
  readonly registration: EventData<"MemberRegistered">;
  readonly registeredAt: number;
  readonly id: string;
  readonly incarnation: string;
  readonly key: string;
  readonly poolKey: string;
  /** A worker has none. */
  readonly slots: readonly Slot[];
  leases = new Set<Lease>();
  /** The ring that its slots serve, while it accepts work. */
  ring: Ring | undefined;
  drainReason: string | null;
  drainDeadline: number | undefined;
  isSuperseded: boolean;
  /** While a worker reclaims: its leases up to this token are from a history that it has since left. */
  staleThrough: number | null;
  /** The `sequence` of the last recorded registration. */
  lastRegistration: number;

  constructor(row: ProcessRow) {
    const { memberId, incarnation, role, slots, busy, poolKey = NO_POOL_KEY } = row.registration;
    this.registration = row.registration;
    this.registeredAt = row.registeredAt;
    this.id = memberId;
    this.incarnation = incarnation;
    this.key = joinKey(memberId, incarnation);
    this.poolKey = poolKey;
    this.drainReason = row.drainReason;
    this.drainDeadline = row.drainDeadline;
    this.isSuperseded = row.isSuperseded;
    this.staleThrough = row.staleThrough;
    this.lastRegistration = row.lastRegistration ?? row.registration.sequence ?? 0;
    this.slots = (role === "member" ? listMemberIds(memberId, slots) : []).map((id, index) => {
      const [lastReleased, isBusy] = row.slots[index] ?? [0, busy.includes(id)];
      return { memberId: id, index, process: this, lease: undefined, isBusy, lastReleased, isIdle: false };
    });
  }

  get acceptsWork(): boolean {
    return this.drainReason === null && !this.isSuperseded && this.staleThrough === null;
  }

  toJSON(): ProcessRow {
    return {
      registration: this.registration,
      registeredAt: this.registeredAt,
      drainReason: this.drainReason,
      drainDeadline: this.drainDeadline,
      isSuperseded: this.isSuperseded,
      staleThrough: this.staleThrough,
      lastRegistration: this.lastRegistration,
      slots: this.slots.map((slot) => [slot.lastReleased, slot.isBusy]),
    };
  }
}
