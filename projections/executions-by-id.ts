import { reallocateCollection } from "../src/platform/collections/reallocate.ts";
import type { Execution } from "./executions.ts";
import { hashId } from "./hash-id.ts";
import { joinKey } from "./tables.ts";

function getKey({ tenantId, executionId }: Execution): string {
  return joinKey(tenantId, executionId);
}

/** Within V8's small integers, which are not allocated. */
export function getHashKey(executionId: string): number {
  return hashId(executionId) >>> 2;
}

/**
 * Keyed by a hash of the id, because V8 interns each string that a `Map` is searched for, and every parsed event has a new
 * one. Executions with the same hash share an inner map, so chosen collisions cost no more than string keys.
 */
export class ExecutionsById {
  #entries = new Map<number, Execution | Map<string, Execution>>();

  get(tenantId: string, executionId: string): Execution | undefined {
    const entry = this.#entries.get(getHashKey(executionId));
    if (entry instanceof Map) return entry.get(joinKey(tenantId, executionId));
    return entry?.executionId === executionId && entry.tenantId === tenantId ? entry : undefined;
  }

  /** Returns the other object with the same ids that it replaces: a finished execution that was retried or trimmed. */
  add(execution: Execution): Execution | undefined {
    const { tenantId, executionId } = execution;
    const hashKey = getHashKey(executionId);
    const entry = this.#entries.get(hashKey);
    if (entry === execution) return undefined;
    const replaced = entry && this.get(tenantId, executionId);
    if (entry === replaced) this.#entries.set(hashKey, execution);
    else if (entry instanceof Map) entry.set(getKey(execution), execution);
    else this.#entries.set(hashKey, new Map([entry!, execution].map((each) => [getKey(each), each])));
    return replaced === execution ? undefined : replaced;
  }

  /** The execution must have been added. */
  delete(execution: Execution): void {
    const hashKey = getHashKey(execution.executionId);
    const entry = this.#entries.get(hashKey);
    if (entry instanceof Map && entry.size > 1) entry.delete(getKey(execution));
    else this.#entries.delete(hashKey);
  }

  reallocate(): void {
    this.#entries = reallocateCollection(this.#entries);
  }
}
