import type { EventData } from "../src/events/catalog.ts";
import { ANY_PIPELINE_KIND, getMemberKind } from "../src/events/member-kind.ts";
import type { MemberKind } from "../src/events/member-kind.ts";
import { isRuleActive } from "../src/events/rules-version.ts";
import { compareStrings, RankedList } from "../src/platform/collections/ranked-list.ts";
import { MAX_REALLOCATED_SIZE, reallocateCollection } from "../src/platform/collections/reallocate.ts";
import type { History, HistoryTable } from "./history.ts";
import { assertDefined } from "./invariant.ts";
import type { Lease } from "./leases.ts";
import { Process } from "./process.ts";
import type { ProcessRow, Slot } from "./process.ts";
import type { Rings } from "./rings.ts";
import type { Settings } from "./settings.ts";
import { joinKey, Table } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** Why an incarnation is no longer registered. */
export type Departure = "declared_dead" | "left" | "superseded";

/** The registered processes. It tells `Rings` which slots accept work, and which are idle. */
export class Members {
  readonly table = new Table<Process>("members");
  /** The latest incarnation of each id, and each incarnation's departure, so that an old one is rejected. */
  readonly latestIncarnations: HistoryTable<string>;
  readonly departures: HistoryTable<Departure>;
  /** The ids of `listProcesses()`, sorted. */
  readonly processIds = new RankedList(compareStrings);
  readonly #settings: Settings;
  readonly #rings: Rings;
  readonly #current = new Map<string, Process>();
  readonly #slots = new Map<string, Slot>();

  constructor(checkpoint: Checkpoint, history: History, settings: Settings, rings: Rings) {
    this.latestIncarnations = history.createTable("incarnations", () => true);
    this.departures = history.createTable("departures", () => true);
    this.#settings = settings;
    this.#rings = rings;
    for (const row of checkpoint.listRows(this.table.name)) this.#addProcess(new Process(row as ProcessRow));
  }

  /** Returns the current incarnation of `processId`. */
  getProcess(processId: string): Process | undefined {
    return this.#current.get(processId);
  }

  /** Excludes superseded processes, which remain in `table` while they hold leases. */
  listProcesses(): Iterable<Process> {
    return this.#current.values();
  }

  getSlot(memberId: string): Slot | undefined {
    return this.#slots.get(memberId);
  }

  getKind({ registration }: Process): MemberKind {
    const isRouting = isRuleActive("routing", this.#settings.election?.rulesVersion);
    return isRouting ? getMemberKind(registration.pipelines) : ANY_PIPELINE_KIND;
  }

  getDeparture(processId: string, incarnation: string): Departure | undefined {
    const departure = this.departures.get(joinKey(processId, incarnation));
    if (departure === undefined) return undefined;
    const latest = this.getProcess(processId)?.incarnation ?? this.latestIncarnations.get(processId) ?? incarnation;
    return latest === incarnation ? departure : "superseded";
  }

  getOrThrow(identity: EventData<"MemberSuperseded">): Process {
    return assertDefined(this.table.get(joinKey(identity.memberId, identity.incarnation)), "process", identity);
  }

  applyRegistration(
    registration: EventData<"MemberRegistered">,
    registeredAt: number,
    staleThrough: number | null,
  ): void {
    const row = { registration, registeredAt, drainReason: null, isSuperseded: false, staleThrough, slots: [] };
    const process = new Process(row);
    this.#addProcess(process);
    this.latestIncarnations.put(process.id, process.incarnation);
    this.departures.delete(process.key);
  }

  /**
   * Call after an election. Its rules may give a process another kind. The idle slots are sorted, because a checkpoint
   * lacks their order, and a new leader's grants must not depend on whether it loaded one.
   */
  applyRulesVersion(): void {
    const moved = [...this.#current.values()].filter(
      (each) => each.ring && each.ring.kind.id !== this.getKind(each).id,
    );
    for (const process of moved) this.#leaveRing(process);
    for (const process of moved) this.#updateProcess(process);
    for (const { memberRings } of this.#rings.routingTables.values())
      for (const { idleSlots } of memberRings.values())
        idleSlots.sort((a, b) => compareStrings(a.process.key, b.process.key) || a.index - b.index);
  }

  applyResume(process: Process, staleThrough: number | null, sequence = process.lastRegistration): void {
    process.staleThrough = staleThrough;
    process.lastRegistration = sequence;
    this.#updateProcess(process);
  }

  applyDrain(process: Process, { reason, deadlineMs }: EventData<"MemberDrainRequested">, at: number): void {
    process.drainReason ??= reason;
    if (deadlineMs !== undefined) process.drainDeadline = at + deadlineMs;
    this.#updateProcess(process);
  }

  markSlotFree(slot: Slot): void {
    slot.isBusy = false;
    this.#updateProcess(slot.process);
  }

  applyDeparture(process: Process, departure: Departure): void {
    process.isSuperseded = true;
    this.#updateProcess(process);
    this.#current.delete(process.id);
    this.processIds.delete(process.id);
    for (const { memberId } of process.slots) this.#slots.delete(memberId);
    this.departures.put(process.key, departure);
    if (departure === "superseded" && process.leases.size > 0) return;
    this.table.delete(process.key);
    // A reply of the same commit may still be built from `process`, and must not include leases that have ended.
    process.leases.clear();
    for (const slot of process.slots) slot.lease = undefined;
  }

  attachLease(lease: Lease): void {
    const process = this.table.get(lease.processKey);
    if (process === undefined) return;
    process.leases.add(lease);
    const slot = process.slots[lease.slot];
    if (slot === undefined) return;
    slot.lease ??= lease;
    this.#updateIdleIndex(slot);
  }

  /** `successor` is the first of the leases that remain of its batch. */
  detachLease(lease: Lease, wasReleased: boolean, isBusy: boolean, successor: Lease | undefined): void {
    const process = this.table.get(lease.processKey);
    if (process === undefined) return;
    process.leases.delete(lease);
    const slot = process.slots[lease.slot];
    if (slot !== undefined) {
      slot.lease = successor;
      slot.isBusy ||= isBusy;
      if (wasReleased && successor === undefined) slot.lastReleased = lease.token;
      this.table.markDirty(process.key);
      this.#updateIdleIndex(slot);
    }
    if (process.isSuperseded && process.leases.size === 0) this.table.delete(process.key);
  }

  reallocate(): void {
    if (this.#current.size > MAX_REALLOCATED_SIZE) return;
    for (const process of this.#current.values()) process.leases = reallocateCollection(process.leases);
  }

  #addProcess(process: Process): void {
    this.table.put(process.key, process);
    if (process.isSuperseded) return;
    if (!this.#current.has(process.id)) this.processIds.add(process.id);
    this.#current.set(process.id, process);
    for (const slot of process.slots) this.#slots.set(slot.memberId, slot);
    this.#updateProcess(process);
  }

  #updateProcess(process: Process): void {
    this.table.markDirty(process.key);
    const { slots, acceptsWork, poolKey } = process;
    if (!acceptsWork) return this.#leaveRing(process);
    if (slots.length > 0) process.ring ??= this.#rings.addSlots(poolKey, this.getKind(process), slots.length);
    for (const slot of slots) this.#updateIdleIndex(slot);
  }

  #leaveRing(process: Process): void {
    const { ring, slots } = process;
    if (ring === undefined) return;
    for (const slot of slots) this.#updateIdleIndex(slot, false);
    process.ring = undefined;
    this.#rings.removeSlots(ring, slots.length);
  }

  #updateIdleIndex(slot: Slot, isIdle = slot.lease === undefined && !slot.isBusy): void {
    const { ring } = slot.process;
    if (ring === undefined || isIdle === slot.isIdle) return;
    slot.isIdle = isIdle;
    this.#rings.setIdle(ring, slot, isIdle);
  }
}
