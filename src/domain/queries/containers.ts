import { getContainerKey } from "../../../projections/containers.ts";
import type { Container, ContainerRef } from "../../../projections/containers.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Failure } from "../../events/catalog.ts";
import { serializeWithPayload } from "../../protocol/json.ts";
import type { ContainerInfo } from "../../protocol/results.ts";
import { formatIsoTime, scanTenantRange } from "./page.ts";
import type { PageEntry, TenantPaging } from "./page.ts";

export function serializeContainer(state: PoolState, container: Container): string {
  const lease = state.leases.get(container.token);
  const lastError = state.containers.getLastError(container);
  const fields: Omit<ContainerInfo, "metadata"> = {
    containerId: container.containerId,
    tenantId: container.tenantId,
    status: lease === undefined ? "unassigned" : lease.isStopping ? "stopping" : "assigned",
    workerId: lease?.memberId ?? null,
    token: lease?.token ?? null,
    poolKey: container.poolKey ?? null,
    dynamic: container.isDynamic,
    sinceUtc: formatIsoTime(container.changedAt),
    failures: container.failures,
    error: lastError === undefined ? null : (JSON.parse(lastError) as { error: Failure }).error,
  };
  return serializeWithPayload(fields, state.containers.getMetadata(container) ?? '{"metadata":null}');
}

/** The result for a duplicate request whose container has since been removed. */
export function describeRemovedContainer(
  { tenantId, containerId, metadata = null }: ContainerRef & { readonly metadata?: unknown },
  now: number,
): ContainerInfo {
  const unassigned = { status: "unassigned", workerId: null, token: null, poolKey: null, dynamic: false } as const;
  return { containerId, tenantId, ...unassigned, sinceUtc: formatIsoTime(now), failures: 0, error: null, metadata };
}

/** Sorted by tenant and id. A removed container is omitted immediately, although its owner may still be stopping it. */
export function* listContainerEntries(state: PoolState, paging: TenantPaging): Generator<PageEntry> {
  for (const container of scanTenantRange(state.containers.sorted, getContainerKey, paging)) {
    if (!container.isRemoved) yield [getContainerKey(container), serializeContainer(state, container)];
  }
}
