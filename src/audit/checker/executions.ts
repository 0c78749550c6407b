// Checks the status transitions of each execution, so that each run has exactly one outcome.
import { isUnstarted } from "../../events/batch-rules.ts";
import { executionStatus } from "../../events/catalog.ts";
import type { EventData, ExecutionStatus, LeaseEndData } from "../../events/catalog.ts";
import type { Batch } from "./batches.ts";
import { ChildChecker } from "./children.ts";
import type { Relative } from "./children.ts";
import { FinishedExecutions } from "./finished-executions.ts";
import type { ChunkStore, FinishedExecution } from "./finished-executions.ts";
import { InstanceChecker } from "./instances.ts";
import type { Holder } from "./processes.ts";
import type { RetentionChecker } from "./retention.ts";
import type { QueuedEntry } from "./rings.ts";
import type { RotationChecker } from "./rotation.ts";
import type { SnapshotRows } from "./snapshot-rows.ts";
import { UnfinishedExecutions } from "./unfinished-executions.ts";
import { quoteId, fail } from "./violation.ts";
import type { IsRuleActive, Rule } from "./violation.ts";

type ExecutionKey = EventData<"ExecutionCancelled">;

interface TrackedExecution extends FinishedExecution, Pick<Relative, "parents" | "parentRun"> {
  joinedAt: number | undefined;
  isReturned: boolean;
  queueEntry: QueuedEntry | undefined;
}

export const WAITING: readonly ExecutionStatus[] = ["scheduled", "held", "queued"];
const UNFINISHED: readonly ExecutionStatus[] = [...WAITING, "waiting", "leased"];

const REPEATED_FIELDS = ["pipeline", "instance", "poolKey", "executionClass", "submittedAt", "attempts"] as const;

/** The statuses that an execution may have after each lease outcome. */
const STATUSES_AFTER: Record<LeaseEndData["outcome"], readonly (ExecutionStatus | null)[]> = {
  completed: ["completed"],
  failed: ["scheduled", "failed"],
  cancelled: ["cancelled"],
  returned: ["queued", "scheduled", "waiting"],
  refused: ["queued", "cancelled"],
  expired: ["queued", "failed", "cancelled"],
  lost: ["queued", "failed", "cancelled"],
};

/** The caller sets the status. All tracked executions have one shape, which keeps their property accesses fast. */
function createExecution(
  { tenantId, executionId }: ExecutionKey,
  {
    pipeline,
    instance,
    poolKey,
    executionClass,
  }: Pick<EventData<"ExecutionQueued">, "pipeline" | "instance" | "poolKey" | "executionClass">,
  submittedAt: number,
  attempts: number,
  run: number,
): TrackedExecution {
  return {
    tenantId,
    executionId,
    pipeline,
    instance,
    poolKey,
    executionClass,
    submittedAt,
    attempts,
    run,
    status: "scheduled",
    changedAt: submittedAt,
    joinedAt: undefined,
    isReturned: false,
    queueEntry: undefined,
    parents: undefined,
    parentRun: undefined,
  };
}

function formatExecution({ tenantId, executionId }: ExecutionKey): string {
  return `execution ${quoteId(executionId)} of tenant ${quoteId(tenantId)}`;
}

export class ExecutionChecker {
  count = 0;
  readonly #rotation: RotationChecker;
  readonly instances: InstanceChecker;
  readonly #children = new ChildChecker();
  readonly #retention: RetentionChecker;
  readonly #finished: FinishedExecutions;
  readonly #live = new UnfinishedExecutions<TrackedExecution>();
  readonly #reindexChild = (child: Relative, change: () => void): void =>
    this.instances.reindex(child as TrackedExecution, change);

  constructor(isRuleActive: IsRuleActive, rotation: RotationChecker, retention: RetentionChecker, chunks: ChunkStore) {
    this.#rotation = rotation;
    this.#retention = retention;
    this.instances = new InstanceChecker(isRuleActive);
    this.#finished = new FinishedExecutions(chunks);
  }

  restore(rows: SnapshotRows): void {
    const { position } = rows.get("progress");
    const byPosition = new Map<number, TrackedExecution>();
    for (const row of rows.list("executions")) {
      const execution = createExecution(row, row, row.position, row.attempts, row.run);
      Object.assign(execution, { status: row.status, joinedAt: row.joined, isReturned: row.isReturned ?? false });
      this.count += 1;
      this.#live.add(execution);
      byPosition.set(row.position, execution);
    }
    this.#children.restore(rows, byPosition);
    // An owner that lends its instance has children, and started before the next owner had any.
    const groups = rows.list("child-groups").filter(({ isCancelling }) => !isCancelling);
    const ranks = new Map(groups.map(({ id, parentPosition }) => [parentPosition, id]));
    for (const row of rows.list("executions")) {
      const execution = byPosition.get(row.position)!;
      this.instances.restore(execution, row.ownsInstance ? (ranks.get(row.position) ?? position + 1) : undefined);
      if (row.status === "queued") this.#enqueue(execution, position);
    }
  }

  findUnfinishedId(tenantId: string): string | undefined {
    return this.#live.findAny(tenantId)?.executionId;
  }

  onSubmitted(data: EventData<"ExecutionQueued">, position: number): void {
    if (this.#find(data) !== undefined) fail("one-outcome", `${formatExecution(data)} is submitted a second time`);
    this.count += 1;
    const execution = createExecution(data, data, position, 0, 1);
    const { tenantId, parentExecutionId, instanceAncestorId } = data;
    if (parentExecutionId !== undefined) {
      const parent = this.expectStatus({ tenantId, executionId: parentExecutionId }, ["leased"], "fan-in");
      this.#children.onSubmitted(execution, parent, this.#findLender(tenantId, instanceAncestorId));
    } else if (instanceAncestorId !== undefined) fail("fan-in", `${formatExecution(data)} has no parent`);
    this.#start(execution, data.status, position);
  }

  /** Only the retry of a child can change the children of a run that has no lease. */
  onChildrenAttached(data: EventData<"ChildrenAttached">): void {
    const { tenantId } = data;
    for (const attachment of data.children) {
      const parent = this.expectStatus(data, attachment.retriedStatus ? UNFINISHED : ["leased"], "fan-in");
      const ref = { tenantId, executionId: attachment.executionId };
      if (attachment.outcome !== undefined) {
        const isKnown = attachment.outcome.position > this.#retention.basePosition;
        const child = isKnown ? this.expectStatus(ref, executionStatus.options, "fan-in") : this.#find(ref);
        this.#children.onOutcomeAttached(attachment, parent, child?.status);
        continue;
      }
      const child = this.expectStatus(ref, UNFINISHED, "fan-in");
      const lender = this.#findLender(tenantId, attachment.instanceAncestorId);
      this.instances.reindex(child, () => this.#children.onAttached(child, parent, lender));
    }
  }

  /** Only an unfinished run with children can keep content from retention. */
  checkIsParent(ref: EventData<"ChildResultsReleased">): void {
    if (this.expectStatus(ref, UNFINISHED, "fan-in").parentRun === undefined)
      fail("fan-in", `${formatExecution(ref)} has no children whose results it could retain`);
  }

  /** The execution may move forward in its tenant's queue. The tenant keeps its position in the ring. */
  onJoined(data: EventData<"ExecutionJoined">, position: number): void {
    const { executionClass } = data;
    const execution = this.expectStatus(data, WAITING);
    if (executionClass > execution.executionClass)
      fail("fair-turns", `${formatExecution(data)} is moved to a lower-priority class`);
    this.instances.reindex(execution, () => (execution.executionClass = executionClass));
    const previousEntry = execution.queueEntry;
    if (previousEntry === undefined) return;
    this.#rotation.add((execution.queueEntry = { ...previousEntry, executionClass }), position);
    this.#rotation.remove(previousEntry);
  }

  onAdmitted(ref: ExecutionKey, position: number): void {
    this.#transition(this.expectStatus(ref, ["scheduled", "held", "waiting"]), "queued", position);
  }

  onHeld(ref: ExecutionKey, position: number): void {
    const execution = this.expectStatus(ref, ["scheduled", "queued", "waiting"]);
    if (execution.status === "queued") this.instances.checkDisplaced(execution);
    this.#transition(execution, "held", position);
  }

  onCancelled(ref: ExecutionKey, position: number): void {
    this.#transition(this.expectStatus(ref, [...WAITING, "waiting"]), "cancelled", position);
  }

  onRetried(data: EventData<"ExecutionRetried">, position: number): void {
    const { submit, run } = data;
    const { basePosition, startPosition } = this.#retention;
    const isBeforeBase = submit !== undefined && submit.position <= basePosition && basePosition > startPosition;
    // The check began after its outcome, so only the event describes it.
    if (isBeforeBase && this.#find(data) === undefined)
      return this.#start(createExecution(data, submit, submit.position, submit.attempts, run), data.status, position);
    const execution = this.expectStatus(data, ["failed", "cancelled"]);
    if (run !== ++execution.run) fail("one-outcome", `${formatExecution(data)} opens run ${run}, not ${execution.run}`);
    const repeated = submit && createExecution(data, submit, submit.position, submit.attempts, run);
    const field = repeated && REPEATED_FIELDS.find((name) => repeated[name] !== execution[name]);
    if (field !== undefined) fail("one-outcome", `${formatExecution(data)} is retried with another ${field}`);
    this.#start(execution, data.status, position);
  }

  /** `execution` is queued. */
  onGranted(execution: TrackedExecution, data: EventData<"LeaseGranted">, holder: Holder, position: number): void {
    if (data.pipeline !== execution.pipeline)
      fail("routing", `${formatExecution(data)} is granted as another pipeline`);
    if (data.attempt !== ++execution.attempts) {
      fail("one-outcome", `${formatExecution(data)} begins attempt ${data.attempt}, not ${execution.attempts}`);
    }
    this.#children.checkResumptions();
    this.instances.checkAdmissions();
    this.instances.takeOwnership(execution, position);
    this.#rotation.onGranted(execution.queueEntry!, holder, data, position);
    execution.queueEntry = undefined;
    this.#transition(execution, "leased", position);
  }

  onLeaseEnded(data: LeaseEndData, batch: Batch | undefined, position: number): void {
    const { tenantId, executionId, outcome, status, isWaived } = data;
    if (executionId === null) return;
    const ref = { tenantId, executionId };
    if (!STATUSES_AFTER[outcome].includes(status) || (isWaived && status === "failed")) {
      fail("one-outcome", `${formatExecution(ref)} cannot be ${status} after a lease that ended as ${outcome}`);
    }
    const execution = this.expectStatus(ref, ["leased"]);
    execution.isReturned = status === "queued";
    if (isUnstarted(data)) execution.attempts -= 1;
    this.#rotation.onLeaseEnded(data, batch, position);
    this.#transition(execution, status!, position);
  }

  checkAttempted(data: EventData<"LateErrorReported">): void {
    const { basePosition, startPosition } = this.#retention;
    const mayBeForgotten = Math.max(basePosition, startPosition) > 0;
    // After a trim, a known execution may also be a later one with the same id.
    if (!mayBeForgotten && data.attempt > (this.#find(data)?.attempts ?? 0))
      fail("one-outcome", `${formatExecution(data)} has no attempt ${data.attempt}`);
  }

  expectStatus(ref: ExecutionKey, statuses: readonly ExecutionStatus[], rule: Rule = "one-outcome"): TrackedExecution {
    const execution = this.#find(ref) ?? fail(rule, `${formatExecution(ref)} was never submitted`);
    if (statuses.includes(execution.status)) return execution;
    return fail(rule, `${formatExecution(ref)} is ${execution.status}, not ${statuses.join(" or ")}`);
  }

  #findLender(tenantId: string, executionId: string | undefined): TrackedExecution | undefined {
    return executionId === undefined ? undefined : this.expectStatus({ tenantId, executionId }, UNFINISHED, "fan-in");
  }

  /** An execution whose outcome a trim has passed is forgotten, and its id can be used again. */
  #find(ref: ExecutionKey): TrackedExecution | undefined {
    const live = this.#live.get(ref);
    if (live !== undefined) return live;
    const finished = this.#finished.get(ref.tenantId, ref.executionId);
    if (finished === undefined || finished.changedAt <= this.#retention.startPosition) return undefined;
    const execution = createExecution(ref, finished, finished.submittedAt, finished.attempts, finished.run);
    execution.status = finished.status;
    return execution;
  }

  #start(execution: TrackedExecution, status: ExecutionStatus, position: number): void {
    this.#live.add(execution);
    this.#transition(execution, status, position);
  }

  #transition(execution: TrackedExecution, status: ExecutionStatus, position: number): void {
    if (execution.queueEntry !== undefined) this.#rotation.remove(execution.queueEntry);
    execution.queueEntry = undefined;
    this.instances.remove(execution);
    if (status === "queued" && execution.status !== "leased") this.instances.checkMayQueue(execution);
    const wasWaiting = execution.status === "waiting";
    if (wasWaiting && status !== "cancelled") this.#children.checkMayResume(execution);
    execution.status = status;
    execution.changedAt = position;
    if (wasWaiting || status === "waiting") this.#children.onWaitChanged(execution);

    if (!UNFINISHED.includes(status)) {
      this.#children.onFinished(execution, this.#reindexChild);
      this.instances.releaseOwnership(execution);
      this.#live.delete(execution);
      return this.#finished.set(execution);
    }
    this.instances.add(execution);
    if (status === "queued") this.#enqueue(execution, position);
  }

  #enqueue(execution: TrackedExecution, position: number): void {
    const { tenantId, executionId, poolKey, pipeline, executionClass, isReturned } = execution;
    const joinedAt = (execution.joinedAt ??= position);
    execution.queueEntry = {
      tenantId,
      executionId,
      poolKey,
      pipeline,
      executionClass,
      isReturned,
      joinedAt,
      heapIndex: undefined,
      previous: undefined,
      next: undefined,
    };
    this.#rotation.add(execution.queueEntry, position);
  }
}
