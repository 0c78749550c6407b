// Conditions that must hold after the faults have ended and the pool has recovered.
import { isDeepStrictEqual } from "node:util";
import type { Pool } from "../../../src/sdk/client/pool.ts";
import type { Fleet } from "../fleet.ts";
import type { Deployment } from "../deployment.ts";
import { TENANTS } from "../workload.ts";
import type { Workload } from "../workload.ts";
import { POOL } from "../environment/store.ts";

/** Describes the first recovery condition that does not hold, or returns undefined. */
export function findRecoveryProblem(
  { store, tenancy }: Deployment,
  fleet: Fleet,
  workload: Workload,
): string | undefined {
  const { state, events } = store.history;
  const roles = fleet.controllers.map(({ handle, current }) => current.machine.isAlive && handle?.getRoles().get(POOL));
  if (
    roles.filter((role) => role === "leader").length !== 1 ||
    !roles.every((role) => role === "leader" || role === "standby")
  ) {
    return `the controllers are ${roles.join(", ")}`;
  }
  const [status, count] = Object.entries(state.executions.counts).find(([, each]) => each > 0) ?? [];
  if (status !== undefined) return `${count} executions are ${status}`;
  if (state.retention.pendingRemovals.size + state.tenantErasures.activeCount > 0) return "a removal is not complete";
  for (const { description } of workload.openCalls) return `a client still waits for ${description}`;
  if ((workload.readPosition ?? events.length) !== events.length)
    return `the subscriber is at event ${workload.readPosition} of ${events.length}`;

  for (const { handle, current } of fleet.processes) {
    if (!handle?.isRegistered || handle.isFenced || handle.isDraining)
      return `${current.machine.name} is not in service`;
    if (current.host.openPolls > 0) return `a container of ${current.machine.name} still waits for a reply`;
    if ("pendingReleaseCount" in handle && handle.pendingReleaseCount !== 0)
      return `${current.machine.name} has a pending release`;
  }
  const registered = [...state.members.table.values()];
  if (registered.length !== fleet.processes.length)
    return `${registered.length} processes are registered, but ${fleet.processes.length} are running`;
  const blocked = registered.find(({ acceptsWork, slots }) => !acceptsWork || slots.some(({ isIdle }) => !isIdle));
  if (blocked !== undefined) return `${blocked.id} does not accept work`;

  const activeLeases = [...tenancy.activeLeases];
  for (const container of state.containers.sorted) {
    const { tenantId, containerId, token, isRemoved } = container;
    const metadata = state.containers.getMetadata(container);
    const activeLease = activeLeases.find(({ lease }) => lease.token === token);
    if (isRemoved || activeLease === undefined || activeLease.lease.signal.aborted)
      return `container ${tenantId}/${containerId} does not match the ledger`;
    const hasCurrentMetadata =
      "metadata" in activeLease.lease &&
      isDeepStrictEqual(activeLease.lease.metadata, JSON.parse(metadata ?? "{}").metadata ?? null);
    if (!hasCurrentMetadata) return `container ${tenantId}/${containerId} runs with outdated metadata`;
  }
  const orphan = activeLeases.find(({ lease }) => state.leases.get(lease.token) === undefined);
  return orphan && `${orphan.host.machine.name} still runs lease ${orphan.lease.token}`;
}

/** Reads all client-visible state that survives a controller restart. Most of it comes from the stored projections. */
export function readPoolState(pool: Pool): Promise<unknown> {
  const instances = TENANTS.flatMap((tenantId) => ["x", "y", "k1", "k2"].map((instance) => ({ tenantId, instance })));
  return Promise.all([
    listAllExecutions(pool),
    pool.containers(),
    // The time of open leases grows during the rebuild.
    pool.usage().then((entries) => entries.map((entry) => ({ ...entry, runningMs: 0 }))),
    ...instances.map((instance) => pool.state(instance)),
  ]);
}

/** Where a page ends depends on how long its content takes to read. */
async function listAllExecutions(pool: Pool, after?: string): Promise<unknown[]> {
  const { entries, next } = await pool.executions({ limit: 10_000, after });
  return next === null ? entries : [...entries, ...(await listAllExecutions(pool, next))];
}
