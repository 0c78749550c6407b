// Tracks which processes are registered, and which may be granted a lease.
import type { EventData } from "../../events/catalog.ts";
import { listMemberIds } from "../../events/member-ids.ts";
import { getMemberKind } from "../../events/member-kind.ts";
import type { MemberKind } from "../../events/member-kind.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { quoteId, fail } from "./violation.ts";

type Identity = EventData<"MemberSuperseded">;

/** One registration. A process that registers again after it was declared dead is a new `Holder`. */
export interface Holder extends Identity {
  readonly role: "member" | "worker";
  readonly poolKey: string | undefined;
  readonly declaredKind: MemberKind;
  readonly maxBatchSize: number | undefined;
  readonly maxBatchMs: number | undefined;
  /** The member ids under which it takes leases. */
  readonly slotIds: readonly string[];
  readonly busy: Set<string>;
  /** The tokens of its leases, by member id. A worker has one id for many leases, so it uses the token as the key. */
  tokens: Map<string | number, number>;
  isDraining: boolean;
  /** The position at which it died, left or was superseded. */
  removedAt: number | undefined;
}

type Registration = Identity &
  Pick<
    EventData<"MemberRegistered">,
    "role" | "slots" | "busy" | "poolKey" | "pipelines" | "maxBatchSize" | "maxBatchMs"
  >;

export function createHolder(registration: Registration): Holder {
  const { memberId, incarnation, role, slots, busy, poolKey, pipelines, maxBatchSize, maxBatchMs } = registration;
  const slotIds = role === "worker" ? [memberId] : listMemberIds(memberId, slots);
  const sets = { busy: new Set(busy), tokens: new Map<string | number, number>() };
  const declaredKind = getMemberKind(pipelines);
  return {
    memberId,
    incarnation,
    role,
    poolKey,
    declaredKind,
    maxBatchSize,
    maxBatchMs,
    slotIds,
    ...sets,
    isDraining: false,
    removedAt: undefined,
  };
}

export class ProcessChecker {
  /** Workers that hold leases from a replaced ledger, and have not adopted this one yet. */
  readonly reclaiming = new Set<Holder>();
  readonly #byId = new Map<string, Holder>();
  readonly #bySlotId = new Map<string, Holder>();
  readonly #setAcceptsWork: (member: Holder, acceptsWork: boolean) => void;

  constructor(setAcceptsWork: (member: Holder, acceptsWork: boolean) => void) {
    this.#setAcceptsWork = setAcceptsWork;
  }

  /** Returns the holders by row key, including the superseded ones that still have leases. */
  restore(rows: SnapshotRows): Map<string, Holder> {
    const holders = new Map<string, Holder>();
    for (const { key, registration, drainReason, isSuperseded, staleThrough, slots } of rows.list("members")) {
      if (slots.length !== (registration.role === "member" ? registration.slots : 0))
        fail("snapshot", `${quoteId(registration.memberId)} has ${slots.length} of its ${registration.slots} slots`);
      const holder = createHolder({ ...registration, busy: [] });
      holder.isDraining = drainReason !== null;
      for (const [index, [, isBusy]] of slots.entries()) if (isBusy) holder.busy.add(holder.slotIds[index]!);
      if (isSuperseded) holder.removedAt = rows.get("progress").position;
      else this.#addHolder(holder, staleThrough !== null);
      holders.set(key, holder);
    }
    return holders;
  }

  onRegistered(data: EventData<"MemberRegistered">): void {
    this.#addHolder(createHolder(data), data.isReclaiming);
  }

  #addHolder(holder: Holder, isReclaiming: boolean): void {
    const { memberId, slotIds } = holder;
    const taken = [memberId, ...slotIds].find((slotId) => this.#byId.has(slotId) || this.#bySlotId.has(slotId));
    if (taken !== undefined) fail("one-lease", `${quoteId(taken)} is registered twice`);
    this.#byId.set(memberId, holder);
    for (const slotId of slotIds) this.#bySlotId.set(slotId, holder);
    if (isReclaiming) this.reclaiming.add(holder);
    this.#updateAcceptsWork(holder);
  }

  #updateAcceptsWork(holder: Holder): void {
    const { role, isDraining, removedAt } = holder;
    if (role === "member")
      this.#setAcceptsWork(holder, !isDraining && removedAt === undefined && !this.reclaiming.has(holder));
  }

  expectRegistered({ memberId, incarnation }: Identity): Holder {
    const holder = this.#byId.get(memberId);
    if (holder?.incarnation === incarnation) return holder;
    return fail("one-lease", `this incarnation of ${quoteId(memberId)} is not registered`);
  }

  onResumed(data: EventData<"MemberResumed">): void {
    const holder = this.expectRegistered(data);
    this.reclaiming[data.isReclaiming ? "add" : "delete"](holder);
    this.#updateAcceptsWork(holder);
  }

  onDrainRequested(identity: Identity): void {
    const holder = this.expectRegistered(identity);
    holder.isDraining = true;
    this.#updateAcceptsWork(holder);
  }

  onRemoved(identity: Identity, position: number): Holder {
    const holder = this.expectRegistered(identity);
    holder.removedAt = position;
    this.#byId.delete(holder.memberId);
    for (const slotId of holder.slotIds) this.#bySlotId.delete(slotId);
    this.reclaiming.delete(holder);
    this.#updateAcceptsWork(holder);
    return holder;
  }

  /** Returns the process that owns the member id `slotId`. */
  expectProcess(slotId: string, role: Holder["role"]): Holder {
    const holder = this.#bySlotId.get(slotId);
    return holder?.role === role ? holder : fail("one-lease", `${quoteId(slotId)} is no registered ${role}`);
  }

  /** Like `expectProcess`, for a member that is granted a new lease. */
  expectAvailable(slotId: string, role: Holder["role"]): Holder {
    const holder = this.expectProcess(slotId, role);
    if (holder.isDraining) fail("one-lease", `${quoteId(slotId)} is given a lease while it drains`);
    if (holder.busy.has(slotId)) fail("one-lease", `${quoteId(slotId)} is still busy`);
    return holder;
  }
}
