// The unfinished executions, by tenant and id.
import { hashString } from "./hash-string.ts";

interface ExecutionRef {
  readonly tenantId: string;
  readonly executionId: string;
}

/**
 * Each execution is in one of the maps. V8 interns each string that a `Map` is searched for, which takes three times as
 * long as hashing it, so `byId` has only the executions whose hash was taken.
 */
interface TenantExecutions<Execution> {
  readonly byHash: Map<number, Execution>;
  byId: Map<string, Execution> | undefined;
}

const MIN_SWEEP_SIZE = 16_384;

/** Within V8's small integers, which are not allocated. */
export function hashExecutionId(executionId: string): number {
  return hashString(executionId, 0) >>> 2;
}

export class UnfinishedExecutions<Execution extends ExecutionRef> {
  readonly #tenants = new Map<string, TenantExecutions<Execution>>();
  #sweepAtSize = MIN_SWEEP_SIZE;

  get({ tenantId, executionId }: ExecutionRef): Execution | undefined {
    const tenant = this.#tenants.get(tenantId);
    const execution = tenant?.byHash.get(hashExecutionId(executionId));
    return execution?.executionId === executionId ? execution : tenant?.byId?.get(executionId);
  }

  findAny(tenantId: string): Execution | undefined {
    const tenant = this.#tenants.get(tenantId);
    return tenant?.byHash.values().next().value ?? tenant?.byId?.values().next().value;
  }

  /** No other execution with its ids may be present. */
  add(execution: Execution): void {
    const { tenantId, executionId } = execution;
    const tenant = this.#tenants.get(tenantId) ?? this.#addTenant(tenantId);
    if (tenant.byHash.getOrInsert(hashExecutionId(executionId), execution) !== execution)
      (tenant.byId ??= new Map()).set(executionId, execution);
  }

  /** `execution` must be present. */
  delete({ tenantId, executionId }: Execution): void {
    const tenant = this.#tenants.get(tenantId)!;
    if (!tenant.byId?.delete(executionId)) tenant.byHash.delete(hashExecutionId(executionId));
    else if (tenant.byId.size === 0) tenant.byId = undefined;
  }

  #addTenant(tenantId: string): TenantExecutions<Execution> {
    // Idle tenants are deleted late, because most submit again soon.
    if (this.#tenants.size >= this.#sweepAtSize) {
      for (const idleId of this.#tenants.keys()) if (this.findAny(idleId) === undefined) this.#tenants.delete(idleId);
      this.#sweepAtSize = Math.max(MIN_SWEEP_SIZE, 2 * this.#tenants.size);
    }
    return this.#tenants.getOrInsert(tenantId, { byHash: new Map(), byId: undefined });
  }
}
