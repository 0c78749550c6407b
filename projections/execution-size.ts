// The heap size of a waiting execution, and whether it can be evicted to the store.
import type { Execution } from "./executions.ts";
import { measureString } from "./footprints.ts";
import { toReference } from "./queue-item.ts";

/** One number in an array, including the array's spare capacity. */
export const REFERENCE_BYTES = 16;
/** The object, its boxed numbers, its string headers and its entries in the lists and maps. */
const OBJECT_BYTES = 640;
/** An entry in the index by instance, by dedupe key or by due time, with a list of its own. */
const INDEX_ENTRY_BYTES = 480;

/** Whether a waiting execution can be replaced in the heap by a reference in its tenant queue. */
export function isEvictable(execution: Execution): boolean {
  const { status, instance, dedupeKey } = execution;
  return (
    status === "queued" && instance === undefined && dedupeKey === undefined && toReference(execution) !== undefined
  );
}

/** The size of an evictable execution that is in the heap. It only bounds a cache, so it trades precision for speed. */
export function estimateCachedBytes(execution: Execution): number {
  const { tenantId, executionId, pipeline, pipelineName = "", poolKey = "", tracestate = "" } = execution;
  const idChars = tenantId.length + executionId.length + pipeline.length + pipelineName.length + poolKey.length;
  const submitterId = execution.parentExecutionId ?? execution.scheduleId ?? "";
  return OBJECT_BYTES + 2 * (idChars + tracestate.length + submitterId.length);
}

/** The size of a waiting execution after it has been stored. */
export function measureExecution(execution: Execution): number {
  if (isEvictable(execution)) return REFERENCE_BYTES;
  const { tenantId, instance, dedupeKey, status, ...fields } = execution;
  // The strings of a loaded row are slices of one string, so one two-byte character doubles the size of all of them.
  const strings = [tenantId, instance, dedupeKey, ...Object.values(fields).filter((each) => typeof each === "string")];
  let bytes = OBJECT_BYTES + measureString(strings.join(""));
  for (const key of [instance, dedupeKey]) {
    if (key !== undefined) bytes += INDEX_ENTRY_BYTES + measureString(tenantId + key);
  }
  return status === "scheduled" ? bytes + INDEX_ENTRY_BYTES / 4 : bytes;
}
