import type { EventData, ExecutionStatus, FinalStatus } from "../src/events/catalog.ts";
import type { EventMetadata } from "../src/events/envelope.ts";
import { reallocateCollection } from "../src/platform/collections/reallocate.ts";
import type { Children } from "./children.ts";
import { DueQueue } from "./due-queue.ts";
import { estimateCachedBytes, measureExecution, REFERENCE_BYTES } from "./execution-size.ts";
import { ExecutionsById } from "./executions-by-id.ts";
import { measureInput } from "./footprints.ts";
import type { Footprints } from "./footprints.ts";
import type { History } from "./history.ts";
import { assertDefined, CorruptRowError } from "./invariant.ts";
import type { FairQueue } from "./queue.ts";
import type { Checkpoint } from "./tables.ts";

type SubmitData = EventData<"ExecutionQueued">;

/** The fields of the submit that never change. An absent one is `undefined`. */
type SubmitFields = {
  readonly [Name in Exclude<keyof SubmitData, "executionClass" | "status" | "delayMs">]: SubmitData[Name];
};

/** Fields that do not apply are `undefined`. A payload is referred to by its position; see `Payloads`. */
export interface Execution extends SubmitFields {
  /** The payload of the submit, or of the last retry. */
  inputPosition: number | undefined;
  /** 0 once it has finished. */
  inputBytes: number;
  /** The ledger position of the submit, which orders executions by age. */
  readonly position: number;
  readonly submittedAt: number;

  /** A submit that joins the execution can lower this number, which is a higher priority. */
  executionClass: number;
  status: ExecutionStatus;
  /** When the status last changed. */
  changedAt: number;
  /** The position of its outcome, from which it is a history row. */
  finishPosition: number | undefined;
  dueAt: number | undefined;
  /** The ledger position and time at which this run was first queued. */
  joined: number | undefined;
  queuedAt: number | undefined;
  /** Requeued after a lease that had no outcome, and so sorted first in its class. */
  isReturned: true | undefined;
  /** The current lease. */
  token: number | undefined;
  attempts: number;
  /** Starts at 1. Each explicit retry increments it, and resets `failures` and `lostLeases`. */
  run: number;
  failures: number;
  lostLeases: number;
  /** Leases lost in a crash of unknown cause, in a process that also ran other tenants' work. */
  sharedCrashCount: number | undefined;
  /** After a batch has lost or returned it: the size of the largest batch that it may be in. */
  batchLimit: number | undefined;
  /** From its grant until its outcome, no other execution of its instance is queued. */
  ownsInstance: true | undefined;
  /** An earlier attempt of this run wrote state or waited for children, so the next one continues from there. */
  hasWrittenState: true | undefined;
  /** The group of the run that submitted it, and its index among that run's children. */
  parentGroupId: number | undefined;
  childIndex: number | undefined;
  /** The values of its `ChildCounts` at its outcome, separated by commas. */
  finalChildCounts: string | undefined;
  /** The last error that was reported after one of its leases had ended. */
  lateErrorPosition: number | undefined;
  /** The payload of the last lease end: an output or an error. */
  outcomePosition: number | undefined;
  /** The payload of the last report of this run. */
  progressPosition: number | undefined;
  /** The number of its log's pages, in all runs; see `Logs`. */
  logPageCount: number | undefined;
  /** The correlation id of the last cancel, interrupt or retry, so that a duplicate gets the same result. */
  decidedBy: string | undefined;
  /** Its share of the tenant's footprint while it waits. */
  heapBytes: number | undefined;
  requeuedBytes: number | undefined;
}

export function isFinished(status: ExecutionStatus): status is FinalStatus {
  return status === "completed" || status === "failed" || status === "cancelled";
}

/** Whether it waits for anything: a member, its instance, its due time or its children. */
export function isWaiting(status: ExecutionStatus): boolean {
  return status === "queued" || status === "held" || status === "scheduled" || status === "waiting";
}

/** Excludes a waiting parent, because a throttle for its memory would stop the children that it waits for. */
export function getRequeuedBytes({ attempts, isReturned, status, heapBytes }: Execution): number | undefined {
  return (attempts > 0 || isReturned) && status !== "waiting" ? heapBytes : undefined;
}

export function listPayloadPositions(execution: Execution): (number | undefined)[] {
  return [execution.inputPosition, execution.outcomePosition, execution.progressPosition, execution.lateErrorPosition];
}

export function createExecution(
  data: SubmitData,
  input: string | undefined,
  metadata: Pick<EventMetadata, "position" | "at">,
): Execution {
  return {
    tenantId: data.tenantId,
    executionId: data.executionId,
    pipeline: data.pipeline,
    pipelineName: data.pipelineName,
    executionClass: data.executionClass,
    instance: data.instance,
    poolKey: data.poolKey,
    dedupeKey: data.dedupeKey,
    leaseTtlMs: data.leaseTtlMs,
    retries: data.retries,
    parentExecutionId: data.parentExecutionId,
    instanceAncestorId: data.instanceAncestorId,
    traceparent: data.traceparent,
    tracestate: data.tracestate,
    scheduleId: data.scheduleId,
    tickAt: data.tickAt,
    inputPosition: input === undefined ? undefined : metadata.position,
    inputBytes: measureInput(input),
    position: metadata.position,
    submittedAt: metadata.at,
    status: data.status,
    changedAt: metadata.at,
    finishPosition: undefined,
    dueAt: data.delayMs === undefined ? undefined : metadata.at + data.delayMs,
    joined: undefined,
    queuedAt: undefined,
    isReturned: undefined,
    token: undefined,
    attempts: 0,
    run: 1,
    failures: 0,
    lostLeases: 0,
    sharedCrashCount: undefined,
    batchLimit: undefined,
    ownsInstance: undefined,
    hasWrittenState: undefined,
    parentGroupId: undefined,
    childIndex: undefined,
    finalChildCounts: undefined,
    lateErrorPosition: undefined,
    outcomePosition: undefined,
    progressPosition: undefined,
    logPageCount: undefined,
    decidedBy: undefined,
    heapBytes: undefined,
    requeuedBytes: undefined,
  };
}

/**
 * Looks up executions and tracks the dirty ones. Once stored, finished executions are evicted, and queued ones remain
 * only in their tenant queues, which keep only references when the queue is deep.
 */
export class Executions {
  readonly scheduled = new DueQueue<Execution>(
    (execution) => assertDefined(execution.dueAt, "due time", execution),
    (a, b) => a.position - b.position,
  );
  /** How many unfinished executions have each status. */
  readonly counts: Record<ExecutionStatus, number> = {
    scheduled: 0,
    held: 0,
    queued: 0,
    leased: 0,
    waiting: 0,
    completed: 0,
    failed: 0,
    cancelled: 0,
  };
  readonly #history: History;
  readonly #checkpoint: Checkpoint;
  readonly #queue: FairQueue;
  readonly #children: Children;
  readonly #footprints: Footprints;
  readonly #getCacheLimitBytes: () => number;
  readonly #byId = new ExecutionsById();
  /** The number of scheduled, held or waiting executions, by tenant. */
  readonly #deferredCounts = new Map<string, number>();
  #changed = new Set<Execution>();
  /** Dirty executions that are unlikely to change again soon, oldest first. Some may have been written already. */
  #flushable: Execution[] = [];

  /** The total size of the evictable executions if all were in the heap. */
  #evictableBytes = 0;

  constructor(
    checkpoint: Checkpoint,
    history: History,
    queue: FairQueue,
    children: Children,
    footprints: Footprints,
    getCacheLimitBytes: () => number,
  ) {
    this.#history = history;
    this.#footprints = footprints;
    this.#getCacheLimitBytes = getCacheLimitBytes;
    this.#checkpoint = checkpoint;
    this.#queue = queue;
    this.#children = children;
  }

  /** The executions that changed since they were last passed to the store. */
  get changed(): ReadonlySet<Execution> {
    return this.#changed;
  }

  get unfinishedCount(): number {
    const { scheduled, held, queued, leased, waiting } = this.counts;
    return scheduled + held + queued + leased + waiting;
  }

  get flushableCount(): number {
    return this.#flushable.length;
  }

  /** Undefined for a trimmed execution, and for a finished one that a partial store lacks. */
  get(tenantId: string, executionId: string): Execution | undefined {
    const execution = this.#byId.get(tenantId, executionId) ?? this.#getStored(tenantId, executionId);
    return execution === undefined || this.isTrimmed(execution) ? undefined : execution;
  }

  /** Finds every execution that is neither queued nor finished, without a store query. */
  findInHeap(tenantId: string, executionId: string): Execution | undefined {
    return this.#byId.get(tenantId, executionId);
  }

  isTrimmed({ finishPosition }: Execution): boolean {
    return finishPosition !== undefined && this.#history.isTrimmed(finishPosition);
  }

  /** Returns the live object for an up-to-date row, because the indexes compare executions by identity. */
  resolveStoredRow(stored: Execution): Execution {
    const { tenantId, executionId, status } = stored;
    if (isFinished(status)) return stored;
    const found = status === "queued" ? this.#queue.resolveStoredRow(stored) : this.#byId.get(tenantId, executionId);
    if (found === undefined)
      throw new CorruptRowError(
        `the stored ${status} execution at position ${stored.position} is not in the pool state`,
      );
    return found;
  }

  /** The current version of a row from a checkpoint that may be older than the state. Undefined if it was trimmed. */
  getCurrentVersion(stored: Execution): Execution | undefined {
    const { tenantId, executionId } = stored;
    const indexed = this.#byId.get(tenantId, executionId);
    const current = indexed ?? this.#checkpoint.getUnwrittenExecution(tenantId, executionId) ?? stored;
    // The id of a trimmed execution can be used again.
    if (current.position !== stored.position || this.isTrimmed(current)) return undefined;
    return indexed ?? this.resolveStoredRow(current);
  }

  getDeferredCount(tenantId: string): number {
    return this.#deferredCounts.get(tenantId) ?? 0;
  }

  /** Indexes `execution` under its current status. */
  addToIndex(execution: Execution): void {
    const { status } = execution;
    const replaced = this.#byId.add(execution);
    if (replaced !== undefined) this.#changed.delete(replaced);
    if (isWaiting(status)) execution.heapBytes ??= measureExecution(execution);
    execution.requeuedBytes = getRequeuedBytes(execution);
    this.#updateCounts(execution, 1);
    if (status === "scheduled") this.scheduled.add(execution.tenantId, execution);
    this.#changed.add(execution);
    if (isFinished(status) || this.#shouldEvict(execution)) this.#flushable.push(execution);
  }

  /** For a change to a field that no index depends on. */
  markDirty(execution: Execution): void {
    this.#changed.add(execution);
  }

  /** Reverses `addToIndex`. Call it before the status changes. */
  removeFromIndex(execution: Execution): void {
    this.#updateCounts(execution, -1);
    execution.heapBytes = undefined;
    if (execution.status === "scheduled") this.scheduled.delete(execution.tenantId, execution);
  }

  /** Removes the `count` oldest flushable executions, and returns those that are still dirty. */
  takeFlushable(count: number): Execution[] {
    return this.#flushable.splice(0, count).filter((execution) => this.#changed.has(execution));
  }

  /** Removes the executions that were submitted after `position` from the next checkpoint. They stay in the heap. */
  takeChangedAfter(position: number): Execution[] {
    const taken = [...this.#changed].filter((execution) => execution.position > position);
    for (const execution of taken) this.#changed.delete(execution);
    return taken;
  }

  /** Call when the store has the current version of `executions`. */
  markWritten(executions: readonly Execution[]): void {
    for (const execution of executions) if (this.#changed.delete(execution)) this.#evictStored(execution);
  }

  markStored(): void {
    for (const execution of this.#changed) this.#evictStored(execution);
    this.#changed = new Set();
    this.#flushable = [];
  }

  reallocate(): void {
    this.#changed = reallocateCollection(this.#changed);
    this.#byId.reallocate();
  }

  #getStored(tenantId: string, executionId: string): Execution | undefined {
    if (!this.#history.greatestIds.mayInclude(tenantId, executionId)) return undefined;
    const stored = this.#checkpoint.getExecution(tenantId, executionId);
    return stored && this.resolveStoredRow(stored);
  }

  #shouldEvict({ heapBytes }: Execution): boolean {
    return heapBytes === REFERENCE_BYTES && this.#evictableBytes > this.#getCacheLimitBytes();
  }

  #updateCounts(execution: Execution, change: 1 | -1): void {
    const { tenantId, status, heapBytes, inputBytes, requeuedBytes = 0 } = execution;
    if (heapBytes !== undefined)
      this.#footprints.add(tenantId, change * heapBytes, change * inputBytes, change * requeuedBytes);
    if (heapBytes === REFERENCE_BYTES) this.#evictableBytes += change * estimateCachedBytes(execution);
    if (!isFinished(status)) this.counts[status] += change;
    if (status !== "scheduled" && status !== "held" && status !== "waiting") return;
    const deferredCount = this.getDeferredCount(tenantId) + change;
    if (deferredCount === 0) this.#deferredCounts.delete(tenantId);
    else this.#deferredCounts.set(tenantId, deferredCount);
  }

  /** Drops the references to data that can be reloaded from the store. */
  #evictStored(execution: Execution): void {
    if (isFinished(execution.status) || execution.status === "queued") this.#byId.delete(execution);
    if (!this.#shouldEvict(execution)) return;
    this.#queue.evictExecution(execution);
    this.#children.evictExecution(execution);
  }
}
