// An item of a tenant queue: an execution or, if that was evicted to the store, a reference. A reference is a number,
// so it takes eight bytes and adds no garbage collection work. That lets a million queued executions fit a 256 MB heap.
import type { Execution } from "./executions.ts";
import { assertDefined } from "./invariant.ts";

/** The two named values of `executionClass`. */
export const [INTERACTIVE_CLASS, BATCH_CLASS] = [0, 1];

/** The submit position for `BATCH_CLASS`, and its negative for `INTERACTIVE_CLASS`. */
type ExecutionReference = number;

export type QueueItem = Execution | ExecutionReference;

/** Undefined if a number cannot encode the execution's sort keys and the start of its wait. */
export function toReference(execution: Execution): ExecutionReference | undefined {
  const { executionClass, position, joined, attempts, isReturned, run, changedAt, submittedAt } = execution;
  if (joined !== position || attempts > 0 || isReturned || run > 1 || changedAt !== submittedAt) return undefined;
  return executionClass === BATCH_CLASS ? position : executionClass === INTERACTIVE_CLASS ? -position : undefined;
}

export function isReference(item: QueueItem): item is ExecutionReference {
  return typeof item === "number";
}

export function getSubmitPosition(reference: ExecutionReference): number {
  return Math.abs(reference);
}

export function getExecutionClass(item: QueueItem): number {
  if (!isReference(item)) return item.executionClass;
  return item < 0 ? INTERACTIVE_CLASS : BATCH_CLASS;
}

const getRequeueRank = (item: QueueItem): number => (!isReference(item) && item.isReturned ? 1 : 0);
const getEnqueuePosition = (item: QueueItem): number =>
  isReference(item) ? getSubmitPosition(item) : assertDefined(item.joined, "enqueue position", item);

export function compareQueueItems(a: QueueItem, b: QueueItem): number {
  return (
    getExecutionClass(a) - getExecutionClass(b) ||
    getRequeueRank(b) - getRequeueRank(a) ||
    getEnqueuePosition(a) - getEnqueuePosition(b)
  );
}
