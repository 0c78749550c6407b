import { RankedList } from "../src/platform/collections/ranked-list.ts";
import type { Children } from "./children.ts";
import { isFinished } from "./executions.ts";
import type { Execution } from "./executions.ts";
import type { InstancePauses, PausedInstanceRef } from "./instance-pauses.ts";
import { assertDefined } from "./invariant.ts";
import { joinKey } from "./tables.ts";

export type InstanceRef = Pick<Execution, "tenantId" | "instance">;

export interface Instance {
  /** The queued or leased execution. There are briefly two while one displaces the other. */
  active: Execution[];
  readonly held: RankedList<Execution>;
  /** The execution that started last and has no outcome yet, whatever its status. */
  owner: Execution | undefined;
  /** The other started executions, which had to wait for children before `owner` could start. The latest is last. */
  outerOwners: RankedList<Execution> | undefined;
  /** The held executions that may use the instance while one of its owners waits, by that owner's id. */
  borrowers: Map<string, RankedList<Execution>> | undefined;
  unfinishedCount: number;
  isPaused: boolean;
}

/** The held execution that is to be queued, and the queued one that is to be held. */
interface PendingChange {
  readonly admitted: Execution | undefined;
  readonly displaced: Execution | undefined;
}

const NO_IDS: ReadonlySet<string> = new Set();

function createHeldList(): RankedList<Execution> {
  return new RankedList((a, b) => a.executionClass - b.executionClass || a.position - b.position);
}

function addHeldBorrower(instance: Instance, execution: Execution, ancestorId: string): void {
  (instance.borrowers ??= new Map()).getOrInsertComputed(ancestorId, createHeldList).add(execution);
}

function removeHeldBorrower({ borrowers }: Instance, execution: Execution, ancestorId: string): void {
  const held = borrowers?.get(ancestorId);
  if (held?.delete(execution) && held.size === 0) borrowers?.delete(ancestorId);
}

function removeOwner(instance: Instance, execution: Execution): void {
  const { outerOwners } = instance;
  if (instance.owner !== execution) return void outerOwners?.delete(execution);
  instance.owner = outerOwners?.last();
  if (instance.owner !== undefined) outerOwners?.delete(instance.owner);
}

function findAdmission(active: readonly Execution[], next: Execution | undefined): PendingChange | undefined {
  if (next === undefined || active.some((each) => each.executionClass <= next.executionClass)) return undefined;
  return { admitted: next, displaced: active[0] };
}

/** An index of the active and held executions of each instance. It is derived from the executions, and not stored. */
export class Instances {
  /** Instances that have a pending change. */
  readonly pendingInstances = new Set<Instance>();
  readonly #byKey = new Map<string, Instance>();
  readonly #children: Children;
  readonly #pauses: InstancePauses;

  constructor(children: Children, pauses: InstancePauses) {
    this.#pauses = pauses;
    this.#children = children;
  }

  get(tenantId: string, instance: string): Instance | undefined {
    return this.#byKey.get(joinKey(tenantId, instance));
  }

  /** The execution that the instance's held executions wait for. */
  findBlocker(tenantId: string, instance: string): Execution | undefined {
    const { owner, active } = assertDefined(this.get(tenantId, instance), "instance", { tenantId, instance });
    return owner ?? active[0];
  }

  /** The owner that must finish before the held `execution` is queued. */
  findBlockingOwner(execution: Execution): Execution | undefined {
    const owner = this.get(execution.tenantId, assertDefined(execution.instance, "instance", execution))?.owner;
    if (owner === undefined || owner === execution) return undefined;
    return this.#listAncestorIds(execution).has(owner.executionId) ? undefined : owner;
  }

  findPendingChange({ active, held, owner, borrowers, isPaused }: Instance): PendingChange | undefined {
    if (isPaused) {
      const displaced = active.find(({ status }) => status === "queued");
      return displaced && { admitted: undefined, displaced };
    }
    if (owner === undefined) return findAdmission(active, held.first());
    if (owner.status !== "waiting") {
      const admitted = owner.status === "held" ? owner : undefined;
      const displaced = active.find((each) => each !== owner);
      return (admitted ?? displaced) && { admitted, displaced };
    }
    const displaced = active.find((each) => !this.#listAncestorIds(each).has(owner.executionId));
    if (displaced !== undefined) return { admitted: undefined, displaced };
    return findAdmission(active, borrowers?.get(owner.executionId)?.first());
  }

  /** Whether an execution that becomes runnable has to be held behind another of its instance. */
  isBlocked(execution: InstanceRef): boolean {
    if (this.#pauses.isPaused(execution)) return true;
    const instance = execution.instance === undefined ? undefined : this.get(execution.tenantId, execution.instance);
    if (instance === undefined) return false;
    return instance.owner === undefined
      ? instance.active.length + instance.held.size > 0
      : instance.owner !== execution;
  }

  /** Call after the instance was paused or resumed. */
  updatePause(ref: PausedInstanceRef): void {
    const instance = this.get(ref.tenantId, ref.instance);
    if (instance === undefined) return;
    instance.isPaused = this.#pauses.isPaused(ref);
    this.#updatePending(instance);
  }

  addToIndex(execution: Execution): void {
    if (execution.instance === undefined || isFinished(execution.status)) return;
    const instance = this.#byKey.getOrInsertComputed(joinKey(execution.tenantId, execution.instance), () => ({
      active: [],
      held: createHeldList(),
      owner: undefined,
      outerOwners: undefined,
      borrowers: undefined,
      unfinishedCount: 0,
      isPaused: this.#pauses.isPaused(execution),
    }));
    instance.unfinishedCount += 1;
    if (execution.ownsInstance) this.#addOwner(instance, execution);
    if (execution.status === "held") {
      instance.held.add(execution);
      for (const ancestorId of this.#listAncestorIds(execution)) addHeldBorrower(instance, execution, ancestorId);
    } else if (execution.status === "queued" || execution.status === "leased") instance.active.push(execution);
    this.#updatePending(instance);
  }

  removeFromIndex(execution: Execution): void {
    if (execution.instance === undefined || isFinished(execution.status)) return;
    const key = joinKey(execution.tenantId, execution.instance);
    const instance = assertDefined(this.#byKey.get(key), "instance", execution);
    instance.unfinishedCount -= 1;
    removeOwner(instance, execution);
    if (execution.status === "held") {
      instance.held.delete(execution);
      for (const ancestorId of this.#listAncestorIds(execution)) removeHeldBorrower(instance, execution, ancestorId);
    } else instance.active = instance.active.filter((other) => other !== execution);
    if (instance.unfinishedCount === 0) this.#byKey.delete(key);
    this.#updatePending(instance);
  }

  /** Call after a link of the indexed execution `child` was added or deleted, with its `instanceAncestorId`. */
  updateBorrower(child: Execution, ancestorId: string): void {
    const name = assertDefined(child.instance, "instance", child);
    const instance = assertDefined(this.get(child.tenantId, name), "instance", child);
    removeHeldBorrower(instance, child, ancestorId);
    if (child.status === "held" && this.#listAncestorIds(child).has(ancestorId))
      addHeldBorrower(instance, child, ancestorId);
    this.#updatePending(instance);
  }

  /** The owners that lend their instance to `execution` while they wait. One that has started waits for later owners. */
  #listAncestorIds(execution: Execution): ReadonlySet<string> {
    if (execution.ownsInstance) return NO_IDS;
    if (execution.instanceAncestorId === undefined && this.#children.countLinks(execution) === 0) return NO_IDS;
    const ancestorIds = new Set<string>();
    if (execution.instanceAncestorId !== undefined) ancestorIds.add(execution.instanceAncestorId);
    for (const { instanceAncestorId } of this.#children.listLinks(execution))
      if (instanceAncestorId !== undefined) ancestorIds.add(instanceAncestorId);
    return ancestorIds;
  }

  #addOwner(instance: Instance, execution: Execution): void {
    const { owner } = instance;
    if (owner === undefined) return void (instance.owner = execution);
    const compare = (a: Execution, b: Execution): number => this.getOwnerRank(a) - this.getOwnerRank(b);
    const isInner = compare(execution, owner) > 0;
    (instance.outerOwners ??= new RankedList(compare)).add(isInner ? owner : execution);
    if (isInner) instance.owner = execution;
  }

  /** Orders the owners of one instance by their start. Each but the last has waited, and so has a group. */
  getOwnerRank(owner: Execution): number {
    return this.#children.findGroup(owner)?.row.id ?? Number.MAX_SAFE_INTEGER;
  }

  #updatePending(instance: Instance): void {
    if (this.findPendingChange(instance) !== undefined) this.pendingInstances.add(instance);
    else this.pendingInstances.delete(instance);
  }
}
