// A child is submitted under its parent's lease. A parent that waits is queued again exactly when its last child has an
// outcome, and only its descendants may use its instance meanwhile.
import type { EventData, ExecutionStatus } from "../../events/catalog.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { fail, quoteId } from "./violation.ts";

export interface Relative {
  readonly executionId: string;
  readonly instance: string | undefined;
  readonly status: ExecutionStatus;
  /** The unfinished runs that count it as a child, each with the ancestor whose instance it may use. */
  parents: Map<ParentRun, string | undefined> | undefined;
  /** Its own current run, once that has a child. */
  parentRun: ParentRun | undefined;
}

export interface ParentRun {
  /** Undefined once the run has an outcome. */
  execution: Relative | undefined;
  unfinishedCount: number;
  /** The children that lose their right to an instance when the run ends. */
  readonly attachedBorrowers: Set<Relative>;
  /** The last ancestor that `checkLender` has found. */
  knownAncestor: Relative | undefined;
}

type Attachment = EventData<"ChildrenAttached">["children"][number];

function createParentRun(execution: Relative | undefined): ParentRun {
  return { execution, unfinishedCount: 0, attachedBorrowers: new Set(), knownAncestor: undefined };
}

function getParentRun(execution: Relative): ParentRun {
  return (execution.parentRun ??= createParentRun(execution));
}

function isInLineage(execution: Relative, ancestor: Relative): boolean {
  if (!ancestor.parentRun?.unfinishedCount) return execution === ancestor;
  const lineage = new Set([execution]);
  for (const each of lineage) {
    if (each === ancestor) return true;
    for (const run of each.parents?.keys() ?? []) if (run.execution !== undefined) lineage.add(run.execution);
  }
  return false;
}

function addChild(run: ParentRun, child: Relative, lenderId: string | undefined): void {
  (child.parents ??= new Map()).set(run, lenderId);
  run.unfinishedCount += 1;
}

/** The ids of the ancestors whose instance `execution` may use. */
export function listLenderIds({ parents }: Pick<Relative, "parents">): string[] {
  return parents === undefined ? [] : [...new Set(parents.values())].filter((id) => id !== undefined);
}

export class ChildChecker {
  /** The waiting parents whose children all have an outcome. */
  readonly #resumable = new Set<Relative>();

  /** Call it before the executions are added to any index. */
  restore(rows: SnapshotRows, byPosition: ReadonlyMap<number, Relative>): void {
    const runs = new Map<number | undefined, ParentRun>();
    for (const { id, parentPosition, isCancelling } of rows.list("child-groups")) {
      const parent = isCancelling ? undefined : byPosition.get(parentPosition);
      if (parent !== undefined) runs.set(id, getParentRun(parent));
    }
    for (const { position, parentGroupId, instanceAncestorId } of rows.list("executions")) {
      const run =
        runs.get(parentGroupId) ?? (instanceAncestorId === undefined ? undefined : createParentRun(undefined));
      if (run !== undefined) addChild(run, byPosition.get(position)!, instanceAncestorId);
    }
    for (const { groupId, position, instanceAncestorId } of rows.list("child-links")) {
      const child = byPosition.get(position) ?? fail("snapshot", `its child at position ${position} is not unfinished`);
      const run = runs.get(groupId);
      if (run === undefined) continue;
      addChild(run, child, instanceAncestorId);
      if (instanceAncestorId !== undefined) run.attachedBorrowers.add(child);
    }
    for (const execution of byPosition.values()) this.#updateResumable(execution);
  }

  /** `lender` is the execution that the event names as its `instanceAncestorId`. */
  onSubmitted(child: Relative, parent: Relative, lender: Relative | undefined): void {
    if (lender !== undefined) this.#checkLender(child, parent, lender);
    addChild(getParentRun(parent), child, lender?.executionId);
  }

  onAttached(child: Relative, parent: Relative, lender: Relative | undefined): void {
    const [childId, parentId] = [quoteId(child.executionId), quoteId(parent.executionId)];
    const run = getParentRun(parent);
    if (child.parents?.has(run)) fail("fan-in", `execution ${childId} is a child of ${parentId} already`);
    if (isInLineage(parent, child)) fail("fan-in", `execution ${parentId} would wait for itself through ${childId}`);
    this.onSubmitted(child, parent, lender);
    if (lender !== undefined) run.attachedBorrowers.add(child);
    this.#updateResumable(parent);
  }

  /** `status` is undefined if the child finished before the checked history. */
  onOutcomeAttached({ executionId, outcome }: Attachment, parent: Relative, status: ExecutionStatus | undefined): void {
    getParentRun(parent);
    if (status !== undefined && status !== outcome?.status)
      fail("fan-in", `execution ${quoteId(executionId)} is ${status}, but is counted as ${outcome?.status}`);
  }

  /** For a waiting parent that is queued or held. */
  checkMayResume({ executionId, parentRun }: Relative): void {
    const count = parentRun?.unfinishedCount ?? 0;
    if (count > 0) fail("fan-in", `execution ${quoteId(executionId)} resumes with ${count} unfinished children`);
  }

  /** Called at each grant, which a parent that should be queued might have had. */
  checkResumptions(): void {
    if (this.#resumable.size === 0) return;
    for (const { executionId } of this.#resumable)
      fail("fan-in", `execution ${quoteId(executionId)} still waits, though all of its children have an outcome`);
  }

  /** Call after a change to or from the status `waiting`. */
  onWaitChanged(execution: Relative): void {
    this.#updateResumable(execution);
  }

  /** `reindex` applies a change to the lenders of a child. */
  onFinished(execution: Relative, reindex: (child: Relative, change: () => void) => void): void {
    const { parents, parentRun } = execution;
    execution.parents = execution.parentRun = undefined;
    for (const run of parents?.keys() ?? []) {
      run.unfinishedCount -= 1;
      run.attachedBorrowers.delete(execution);
      if (run.execution !== undefined) this.#updateResumable(run.execution);
    }
    if (parentRun === undefined) return;
    parentRun.execution = parentRun.knownAncestor = undefined;
    for (const child of parentRun.attachedBorrowers) reindex(child, () => child.parents?.delete(parentRun));
  }

  #checkLender(child: Relative, parent: Relative, lender: Relative): void {
    const run = getParentRun(parent);
    const hasInstance = child.instance !== undefined && child.instance === lender.instance;
    if (hasInstance && (run.knownAncestor === lender || isInLineage(parent, lender))) {
      run.knownAncestor = lender;
      return;
    }
    const problem = `is not a descendant on the instance of ${quoteId(lender.executionId)}`;
    fail("fan-in", `execution ${quoteId(child.executionId)} ${problem}`);
  }

  #updateResumable(execution: Relative): void {
    if (execution.status === "waiting" && !execution.parentRun?.unfinishedCount) this.#resumable.add(execution);
    else this.#resumable.delete(execution);
  }
}
