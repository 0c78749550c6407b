// Folds the departure of a process, with each lease's role in a crash, and errors reported after a lease has ended.
import type { EventData } from "../src/events/catalog.ts";
import type { DomainEvent } from "../src/events/envelope.ts";
import { isFinished } from "./executions.ts";
import { getExecutionOrThrow } from "./fold-leases.ts";
import type { Lease, LossReason } from "./leases.ts";
import type { PoolState } from "./pool-state.ts";
import type { Process } from "./process.ts";

/** `culpritTokens` is undefined where the cause of the crash is unknown. */
export function getCrashLossReason({ token }: Lease, culpritTokens: readonly number[] | undefined): LossReason {
  return culpritTokens === undefined || culpritTokens.includes(token) ? "crashed" : "bystander";
}

/**
 * For a process that exited for an unknown reason while it ran several tenants' executions. An execution that crashes
 * its process is present at every such crash, whereas others complete in between. So the suspects are the leases with
 * the highest sum of their tenant's faults and their execution's earlier shared crashes.
 */
function assignSharedCrashRoles(state: PoolState, process: Process): void {
  const leases = [...process.leases].filter(({ executionId }) => executionId !== null);
  if (leases.every(({ tenantId }) => tenantId === leases[0]?.tenantId)) return;
  const scores = leases.map((lease) => {
    const { sharedCrashCount = 0 } = getExecutionOrThrow(state, lease);
    return sharedCrashCount + state.throttling.faults.getCount(lease.tenantId, lease.grantedAt);
  });
  const highestScore = Math.max(...scores);
  for (const [index, lease] of leases.entries()) {
    state.leases.update(lease, { sharedCrashRole: scores[index] === highestScore ? "suspect" : "unsuspected" });
  }
}

export function foldDeparture(
  state: PoolState,
  { type, data }: DomainEvent<"MemberLeft" | "MemberDeclaredDead" | "MemberSuperseded">,
): void {
  const { members, leases } = state;
  const process = members.getOrThrow(data);
  const crash = type === "MemberLeft" ? data.crash : undefined;
  if (type !== "MemberLeft" || (crash !== undefined && crash.tokens === undefined))
    assignSharedCrashRoles(state, process);
  // A superseded process keeps its leases until it has fenced itself.
  if (type === "MemberSuperseded") return members.applyDeparture(process, "superseded");
  const departure = type === "MemberLeft" ? "left" : "declared_dead";
  for (const lease of process.leases)
    leases.markOrphaned(lease, crash ? getCrashLossReason(lease, crash.tokens) : departure);
  members.applyDeparture(process, departure);
}

export function foldLateError(
  state: PoolState,
  data: EventData<"LateErrorReported">,
  payload: string | undefined,
): void {
  const { position, at, lastToken } = state.progress;
  const execution = state.executions.get(data.tenantId, data.executionId);
  if (execution !== undefined) {
    state.payloads.add(position, data.tenantId, payload);
    state.payloads.release(isFinished(execution.status) ? position : execution.lateErrorPosition);
    // Unlike `markDirty`, this also indexes a finished execution that was loaded from the store.
    state.reindexExecution(
      execution,
      () => void (execution.lateErrorPosition = payload === undefined ? undefined : position),
    );
  }
  state.leases.lateErrorTokens.put(String(data.leaseToken), true);
  if (data.fault !== undefined) state.throttling.faults.record(data.tenantId, data.fault, at, lastToken);
}
