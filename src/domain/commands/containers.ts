// Commands that create, remove and assign containers.
import { getContainerKey } from "../../../projections/containers.ts";
import type { Container, ContainerRef } from "../../../projections/containers.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Process } from "../../../projections/process.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { serializePayload } from "../../protocol/json.ts";
import { MAX_CONTAINERS_PER_WORKER } from "../../protocol/limits.ts";
import type { Request, Result, Fields } from "../../protocol/operations.ts";
import { checkMemory } from "./capacity.ts";
import type { CommandContext } from "./command-context.ts";
import { getLeaseFields, getNextToken, requireHeldLease } from "./leases.ts";
import { requireRegisteredProcess } from "./processes.ts";
import { checkBorrower } from "./settings.ts";
import { isSameJson } from "./submit.ts";

type ContainerSpec = Fields<"ensureContainer">;

export function checkContainerIdUnused(
  state: PoolState,
  { tenantId, containerId }: ContainerRef,
): Rejection | undefined {
  if (state.instances.get(tenantId, containerId) === undefined) return undefined;
  return new Rejection(
    "instance_conflict",
    `containerId: ${quoteValue(containerId)} is the instance of unfinished executions; choose another id`,
  );
}

function hasCapacity(worker: Process): boolean {
  const { role, capacity = MAX_CONTAINERS_PER_WORKER } = worker.registration;
  return role === "worker" && worker.acceptsWork && worker.leases.size < capacity;
}

function assignContainer(context: CommandContext, { tenantId, containerId }: ContainerRef, worker: Process): void {
  const data = { tenantId, executionId: null, containerId, memberId: worker.id, token: getNextToken(context) };
  context.emit({ type: "ContainerAssigned", data });
}

/** With `creator`, the container is dynamic: it is assigned to that worker, and deleted when the lease ends. */
export function ensureContainer(
  context: CommandContext,
  definition: ContainerSpec,
  creator?: Process,
): Container | Rejection {
  const { state } = context;
  const { tenantId, containerId, poolKey } = definition;
  const isDynamic = creator !== undefined;
  const metadata = serializePayload("metadata", definition.metadata ?? undefined);
  if (metadata instanceof Rejection) return metadata;

  const existing = state.containers.get(definition);
  if (existing !== undefined) {
    const isSame =
      !existing.isRemoved &&
      existing.poolKey === poolKey &&
      isSameJson(state.containers.getMetadata(existing), metadata);
    const isOwnedByCreator = isDynamic && state.leases.get(existing.token)?.processKey === creator.key;
    if (isSame && (existing.isDynamic ? isOwnedByCreator : !isDynamic)) return existing;
    if (existing.isDynamic || isDynamic) {
      const problem = existing.isRemoved
        ? "was removed, and its worker is still stopping it; try again shortly"
        : "exists, and a dynamic container neither changes nor moves; remove it first";
      return new Rejection("container_conflict", `containerId: ${quoteValue(containerId)} ${problem}`);
    }
  }
  if (creator !== undefined && !hasCapacity(creator)) {
    return new Rejection("container_conflict", "this worker is draining, reclaiming or at its capacity");
  }
  const rejection =
    checkBorrower(state, tenantId) ??
    checkContainerIdUnused(state, definition) ??
    (existing === undefined ? checkMemory(context, tenantId) : undefined) ??
    context.reserve(2, metadata);
  if (rejection !== undefined) return rejection;

  context.emit({ type: "ContainerEnsured", data: { tenantId, containerId, isDynamic, poolKey }, payload: metadata });
  if (creator !== undefined) assignContainer(context, definition, creator);
  return state.containers.getOrThrow(definition);
}

/** The container inherits the creating worker's `poolKey`. */
export function createContainer(
  context: CommandContext,
  processId: string,
  request: Request<"createContainer">,
): Container | Rejection {
  const worker = requireRegisteredProcess(context.state, processId, request.incarnation);
  if (worker instanceof Rejection) return worker;
  const definition = { ...request, poolKey: worker.registration.poolKey };
  return ensureContainer(context, definition, request.dynamic ? worker : undefined);
}

/** Recorded even for an unknown container: a worker from a replaced ledger may be about to reclaim it. */
export function removeContainer(context: CommandContext, request: ContainerRef): Result<"removeContainer"> | Rejection {
  const { tenantId, containerId } = request;
  const { containers } = context.state;
  if (containers.tombstones.get(getContainerKey(request))?.removedBy === context.correlationId) return "removed";
  const existing = containers.get(request);
  const rejection = existing === undefined ? checkBorrower(context.state, tenantId) : undefined;
  if (rejection !== undefined) return rejection;
  if (!existing?.isRemoved) context.emit({ type: "ContainerRemoved", data: { tenantId, containerId } });
  return existing === undefined ? "not_found" : "removed";
}

export function reportContainerFailure(
  context: CommandContext,
  processId: string,
  request: Request<"containerFailed">,
): Rejection | undefined {
  const lease = requireHeldLease(context.state, processId, request);
  if (lease instanceof Rejection) return lease;
  const { tenantId, containerId } = lease;
  if (containerId === undefined) return new Rejection("invalid_request", "token: is not a container's lease");
  const { failures, error } = request;
  if (failures <= context.state.containers.getOrThrow({ tenantId, containerId }).failures) return undefined;
  const payload = JSON.stringify({ error });
  context.reserve(1, payload);
  context.emit({ type: "ContainerFailed", data: { ...getLeaseFields(lease), containerId, failures }, payload });
  return undefined;
}

/**
 * After a ledger replacement, a container that this ledger shows as unassigned may be running on a worker that has not
 * reclaimed it yet. Returns the time until which such containers are not assigned.
 */
export function getReclaimDeadline({ progress, settings }: PoolState): number {
  return progress.reclaimingSince === 0 ? 0 : progress.reclaimingSince + settings.pool.memberTimeoutMs;
}

/** Assigns each waiting container to the least-loaded worker, while the commit has space. */
export function assignContainers(context: CommandContext): void {
  const { state, now } = context;
  const isReclaiming = now < getReclaimDeadline(state);
  const reservedBefore = isReclaiming ? assertDefined(state.settings.election, "election", state.progress).at : 0;
  for (const [poolKey, waiting] of state.containers.unassigned) {
    let workers = [...state.members.listProcesses()].filter((each) => each.poolKey === poolKey && hasCapacity(each));
    if (workers.length === 0) continue;
    for (const container of waiting.iterateWaiting(({ dealtAt }) => dealtAt >= reservedBefore)) {
      if (workers.length === 0 || !context.hasSpace) break;
      const worker = workers.reduce((least, each) => (each.leases.size < least.leases.size ? each : least));
      assignContainer(context, container, worker);
      if (!hasCapacity(worker)) workers = workers.filter((each) => each !== worker);
    }
  }
}
