// An instance has one execution queued or leased at a time. The others are held, by class and then by age. An
// execution that has started owns the instance until its outcome, and all others are held meanwhile. While it waits
// for its children, the same rules apply among its descendants.
import { listLenderIds } from "./children.ts";
import type { Relative } from "./children.ts";
import { Heap } from "./heap.ts";
import { InstancePauseChecker } from "./instance-pauses.ts";
import { quoteId, fail } from "./violation.ts";
import type { IsRuleActive } from "./violation.ts";

export interface Contender extends Pick<Relative, "parents"> {
  readonly tenantId: string;
  readonly executionId: string;
  readonly instance: string | undefined;
  readonly executionClass: number;
  readonly submittedAt: number;
  readonly status: string;
}

interface InstanceQueue {
  readonly key: string;
  /** Has two entries between the event that admits an execution and the event that holds the displaced one. */
  readonly active: Set<Contender>;
  readonly held: Heap<Contender>;
  /** The held descendants of each owner, by its id. */
  borrowers: Map<string, Heap<Contender>> | undefined;
}

type InstanceRef = Pick<Contender, "tenantId" | "instance">;

function getInstanceKey({ tenantId, instance }: InstanceRef): string {
  return JSON.stringify([tenantId, instance]);
}

function hasPriorityOver(a: Contender, b: Contender): boolean {
  return a.executionClass === b.executionClass ? a.submittedAt < b.submittedAt : a.executionClass < b.executionClass;
}

/** Of those that may use the instance, unless `owner` is using it. */
function findFirstHeld(queue: InstanceQueue | undefined, owner: Contender | undefined): Contender | undefined {
  return (owner === undefined ? queue?.held : queue?.borrowers?.get(owner.executionId))?.first;
}

/** The held execution that should be queued, if any. */
function findAdmissible(queue: InstanceQueue, owner: Contender | undefined): Contender | undefined {
  if (owner !== undefined && owner.status !== "waiting") return owner.status === "held" ? owner : undefined;
  const [{ active }, first] = [queue, findFirstHeld(queue, owner)];
  const isDisplaceable = (other: Contender): boolean =>
    other.status === "queued" && other.executionClass > first!.executionClass;
  return first !== undefined && [...active].every(isDisplaceable) ? first : undefined;
}

export class InstanceChecker {
  readonly pauses = new InstancePauseChecker();
  readonly #queues = new Map<string, InstanceQueue>();
  readonly #changed = new Set<InstanceQueue>();
  /** The started and unfinished executions of each instance. The first is the one that started last. */
  readonly #owners = new Map<string, Heap<Contender>>();
  readonly #startPositions = new Map<Contender, number>();
  readonly #isRuleActive: IsRuleActive;

  constructor(isRuleActive: IsRuleActive) {
    this.#isRuleActive = isRuleActive;
  }

  /** Call before the status or class of `execution` changes. */
  remove(execution: Contender): void {
    const queue = this.#findQueue(execution);
    if (queue === undefined) return;
    queue.active.delete(execution);
    queue.held.delete(execution);
    for (const lenderId of this.#listLenderIds(execution)) {
      const borrowers = queue.borrowers?.get(lenderId);
      borrowers?.delete(execution);
      if (borrowers?.first === undefined) queue.borrowers?.delete(lenderId);
    }
    this.#changed.add(queue);
    if (queue.active.size > 0 || queue.held.first !== undefined) return;
    this.#queues.delete(getInstanceKey(execution));
    this.#changed.delete(queue);
  }

  /** Call after the status or class of the unfinished `execution` has changed. */
  add(execution: Contender): void {
    if (execution.status === "scheduled" || execution.status === "waiting") return;
    if (execution.instance === undefined) {
      if (execution.status === "held")
        fail("fair-turns", `execution ${quoteId(execution.executionId)} is held but has no instance`);
      return;
    }
    const key = getInstanceKey(execution);
    const queue = this.#queues.getOrInsertComputed(key, () => ({
      key,
      active: new Set(),
      held: new Heap(hasPriorityOver),
      borrowers: undefined,
    }));
    this.#changed.add(queue);
    if (execution.status !== "held") return void queue.active.add(execution);
    queue.held.add(execution);
    for (const lenderId of this.#listLenderIds(execution))
      (queue.borrowers ??= new Map()).getOrInsertComputed(lenderId, () => new Heap(hasPriorityOver)).add(execution);
  }

  /** `change` modifies the class or the parents of `execution`. */
  reindex(execution: Contender, change: () => void): void {
    this.remove(execution);
    change();
    this.add(execution);
  }

  /** For an execution of a snapshot. Whether it should have been admitted was checked when it changed. */
  restore(execution: Contender, startPosition: number | undefined): void {
    if (startPosition !== undefined) this.#addOwner(execution, startPosition);
    this.add(execution);
    this.#changed.clear();
  }

  setPaused(ref: InstanceRef, isPaused: boolean): void {
    this.pauses.setPaused(ref, isPaused);
    const queue = this.#queues.get(getInstanceKey(ref));
    if (queue !== undefined) this.#changed.add(queue);
  }

  takeOwnership(execution: Contender, position: number): void {
    if (execution.instance === undefined) return;
    this.pauses.checkNotPaused(execution);
    this.#checkNoOtherOwner(execution);
    const owner = this.#owners.get(getInstanceKey(execution))?.first;
    if (owner === execution) return;
    // Rules version 1 grants an instance that has an owner.
    if (owner !== undefined && owner.status !== "waiting") this.releaseOwnership(owner);
    this.#addOwner(execution, position);
  }

  releaseOwnership(execution: Contender): void {
    if (execution.instance === undefined || !this.#startPositions.has(execution)) return;
    const owners = this.#owners.get(getInstanceKey(execution))!;
    owners.delete(execution);
    this.#startPositions.delete(execution);
    if (owners.first === undefined) this.#owners.delete(getInstanceKey(execution));
    const queue = this.#findQueue(execution);
    if (queue !== undefined) this.#changed.add(queue);
  }

  checkUnowned(ref: InstanceRef): void {
    const owner = this.#findOwner(getInstanceKey(ref));
    if (owner === undefined) return;
    fail("no-stale-write", `an operator writes to the instance that execution ${quoteId(owner.executionId)} owns`);
  }

  /** For an execution that is queued other than by a requeue. Call after `remove`. */
  checkMayQueue(execution: Contender): void {
    if (execution.instance === undefined) return;
    this.pauses.checkNotPaused(execution);
    this.#checkNoOtherOwner(execution);
    const owner = this.#findOwner(getInstanceKey(execution));
    const first = findFirstHeld(this.#findQueue(execution), owner);
    if (first === undefined || owner === execution || hasPriorityOver(execution, first)) return;
    fail(
      "fair-turns",
      `execution ${quoteId(execution.executionId)} passes ${quoteId(first.executionId)} of its instance`,
    );
  }

  /** For a queued execution that is held again, which could also cost its tenant its position in the ring. */
  checkDisplaced(execution: Contender): void {
    const active = this.#findQueue(execution)?.active ?? [];
    const owner = this.#findOwner(getInstanceKey(execution));
    if (!this.#mayUseInstance(execution, owner) || this.pauses.isPaused(execution)) return;
    if (owner !== execution && [...active].some((other) => other.executionClass < execution.executionClass)) return;
    fail("fair-turns", `execution ${quoteId(execution.executionId)} is removed from the queue without cause`);
  }

  /** Called at each grant: holding an execution without cause is as unfair as skipping a queued one. */
  checkAdmissions(): void {
    if (this.#changed.size === 0) return;
    for (const queue of this.#changed) {
      const admissible = findAdmissible(queue, this.#findOwner(queue.key));
      if (admissible !== undefined && !this.pauses.isPaused(admissible))
        fail("fair-turns", `execution ${quoteId(admissible.executionId)} is held without cause`);
      const [first, second] = queue.active;
      if (second === undefined) continue;
      fail(
        "one-lease",
        `executions ${quoteId(first!.executionId)} and ${quoteId(second.executionId)} share an instance`,
      );
    }
    this.#changed.clear();
  }

  #findOwner(key: string): Contender | undefined {
    return this.#isRuleActive("instanceOwnership") ? this.#owners.get(key)?.first : undefined;
  }

  /** An execution that has started gets the instance back only when the later owners have finished. */
  #listLenderIds(execution: Contender): string[] {
    return this.#startPositions.has(execution) ? [] : listLenderIds(execution);
  }

  #mayUseInstance(execution: Contender, owner: Contender | undefined): boolean {
    if (owner === undefined || owner === execution) return true;
    return owner.status === "waiting" && this.#listLenderIds(execution).includes(owner.executionId);
  }

  #addOwner(execution: Contender, startPosition: number): void {
    const startPositions = this.#startPositions.set(execution, startPosition);
    const createHeap = (): Heap<Contender> => new Heap((a, b) => startPositions.get(a)! > startPositions.get(b)!);
    this.#owners.getOrInsertComputed(getInstanceKey(execution), createHeap).add(execution);
  }

  #checkNoOtherOwner(execution: Contender): void {
    const owner = this.#findOwner(getInstanceKey(execution));
    if (owner === undefined || this.#mayUseInstance(execution, owner)) return;
    const problem = `takes the instance of ${quoteId(owner.executionId)}, which has started and has no outcome`;
    fail("one-lease", `execution ${quoteId(execution.executionId)} ${problem}`);
  }

  #findQueue(execution: Contender): InstanceQueue | undefined {
    return execution.instance === undefined ? undefined : this.#queues.get(getInstanceKey(execution));
  }
}
