import { getChildCounts } from "../../../projections/children.ts";
import { getExecutionOrThrow } from "../../../projections/fold-leases.ts";
import { getExpiryTime } from "../../../projections/leases.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { serializeWithPayload } from "../../protocol/json.ts";
import type { ContainerGrant, ExecutionGrant } from "../../protocol/results.ts";
import { describeTick } from "./schedules.ts";

/** Serializes a lease for its holder. */
export function serializeGrant(state: PoolState, lease: Lease, now: number): string {
  const { token, memberId, tenantId, containerId } = lease;
  if (containerId !== undefined) {
    const container = state.containers.getOrThrow({ tenantId, containerId });
    const fields: ContainerGrant = { token, memberId, tenantId, containerId, dynamic: container.isDynamic };
    return serializeWithPayload(fields, state.containers.getMetadata(container));
  }
  const execution = getExecutionOrThrow(state, lease);
  const group = state.children.findGroup(execution);
  const fields: ExecutionGrant = {
    token,
    memberId,
    tenantId,
    executionId: execution.executionId,
    pipeline: execution.pipeline,
    pipelineName: execution.pipelineName,
    instance: execution.instance,
    traceparent: execution.traceparent,
    tracestate: execution.tracestate,
    schedule: describeTick(execution),
    attempt: execution.attempts,
    children: group && getChildCounts(group),
    waitCount: group?.row.waitCount,
    waitedMs: lease.waitedMs,
    ttlMs: Math.max(0, getExpiryTime(lease) - now),
  };
  return serializeWithPayload(fields, state.payloads.getContent(execution.inputPosition));
}
