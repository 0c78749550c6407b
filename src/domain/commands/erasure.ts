// The decisions of an erasure. They remove what a tenant has in the pool, one ordinary event at a time, and end with
// `TenantErased`. The tenant can add nothing meanwhile, so a new leader derives the remaining steps from the state.
import { getContainerKey } from "../../../projections/containers.ts";
import type { Execution } from "../../../projections/executions.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { joinKey, KEY_SEPARATOR } from "../../../projections/tables.ts";
import type { TenantErasure } from "../../../projections/tenant-erasures.ts";
import type { DomainEvent } from "../../events/envelope.ts";
import { findFirstIndex } from "../../platform/collections/ranked-list.ts";
import type { RankedList } from "../../platform/collections/ranked-list.ts";
import type { Request } from "../../protocol/operations.ts";
import type { CommandContext } from "./command-context.ts";
import { getLeaseFields, loseLease } from "./leases.ts";

/** The interval between two checks for leases that have not ended. */
const LEASE_POLL_MS = 50;

/** `skip` bounds the time of a step that finds nothing to remove. */
type Step = DomainEvent | { readonly type: "revoke"; readonly lease: Lease } | { readonly type: "wait" | "skip" };

interface Plan {
  readonly steps: Iterator<Step, void>;
  dueAt: number;
}

/** In the leader's memory only. A plan's steps are computed on demand, each from the current state. */
const plans = new WeakMap<TenantErasure, Plan>();

/** Recorded even during an erasure, so that any leader recognizes a late duplicate of this request. */
export function requestErasure(context: CommandContext, { tenantId }: Request<"eraseTenant">): void {
  context.emit({ type: "TenantErasureRequested", data: { tenantId } });
}

/** Seeks for each item, because the list changes between two of them. */
function* scanTenantItems<Item>(
  sorted: RankedList<Item>,
  getKey: (item: Item) => string,
  tenantId: string,
): Generator<Item> {
  const prefix = joinKey(tenantId, "");
  for (let after = prefix; ;) {
    const item = sorted.at(findFirstIndex(sorted.size, (rank) => getKey(sorted.at(rank)!) > after));
    if (item === undefined || !getKey(item).startsWith(prefix)) return;
    after = getKey(item);
    yield item;
  }
}

/** Yields only leases that are still open when they are reached. */
function scanLeases({ leases }: PoolState, tenantId: string): IteratorObject<Lease> {
  const tenantLeases = [...leases.listLeases()].filter((lease) => lease.tenantId === tenantId);
  return tenantLeases.values().filter((lease) => leases.get(lease.token) === lease);
}

/** A held execution is not found. It is queued when the one that it waits for has ended. */
function findWaitingExecution({ queue, executions, children }: PoolState, tenantId: string): Execution | undefined {
  const [tenantQueue] = queue.listTenantQueues(tenantId);
  if (tenantQueue === undefined)
    return executions.scheduled.peekTenant(tenantId) ?? children.waiting.peekTenant(tenantId)?.parent;
  const [pipelineQueue] = tenantQueue.pipelineQueues.values();
  return queue.loadExecutions([pipelineQueue!.items.first()!])[0];
}

function* cancelWaitingExecutions(state: PoolState, tenantId: string): Generator<Step> {
  for (let execution; (execution = findWaitingExecution(state, tenantId));)
    yield { type: "ExecutionCancelled", data: { tenantId, executionId: execution.executionId } };
}

function* deleteState({ instanceState: { table } }: PoolState, tenantId: string): Generator<Step> {
  for (const key of table.scanKeys(joinKey(tenantId, ""))) {
    const [, instance = "", name = ""] = key.split(KEY_SEPARATOR);
    if (table.get(key) === undefined) yield { type: "skip" };
    else yield { type: "StateSet", data: { tenantId, instance, name, isDeleted: true } };
  }
}

function* endLeases(state: PoolState, tenantId: string, isGraceOver: () => boolean): Generator<Step> {
  for (const lease of scanLeases(state, tenantId)) {
    const isOpen = (): boolean => state.leases.get(lease.token) === lease;
    while (isOpen() && !isGraceOver()) yield { type: "wait" };
    if (isOpen()) yield { type: "revoke", lease };
  }
}

function* planErasure(state: PoolState, tenantId: string, isGraceOver: () => boolean): Generator<Step, void> {
  for (const lease of scanLeases(state, tenantId)) {
    if (lease.executionId !== null && !lease.isStopping)
      yield { type: "InterruptRequested", data: getLeaseFields(lease) };
  }
  for (const { containerId, isRemoved } of scanTenantItems(state.containers.sorted, getContainerKey, tenantId))
    yield isRemoved ? { type: "skip" } : { type: "ContainerRemoved", data: { tenantId, containerId } };
  for (const { definition } of scanTenantItems(state.schedules.sorted, ({ key }) => key, tenantId))
    yield { type: "ScheduleRemoved", data: { tenantId, scheduleId: definition.scheduleId } };
  for (const { instance } of scanTenantItems(state.instancePauses.sorted, ({ key }) => key, tenantId))
    yield { type: "InstanceResumed", data: { tenantId, instance } };
  yield* cancelWaitingExecutions(state, tenantId);
  yield* endLeases(state, tenantId, isGraceOver);
  // Those that were held behind a running execution, or requeued before their interrupt.
  yield* cancelWaitingExecutions(state, tenantId);
  yield* deleteState(state, tenantId);
  yield { type: "TenantErased", data: { tenantId } };
}

/** When `applyErasureStep` next has work for `erasure`. */
export function getErasureDueAt(erasure: TenantErasure): number {
  return plans.get(erasure)?.dueAt ?? 0;
}

/**
 * Emits at most one event. Pending transitions must have been applied, or a held execution could be missed. A lease that
 * is still open `graceMs` after the request is revoked, so work that ignores its signal cannot block the erasure.
 */
export function applyErasureStep(
  context: CommandContext,
  erasure: TenantErasure,
  graceMs = context.state.settings.pool.heartbeatMs,
): void {
  const plan: Plan = plans.getOrInsertComputed(erasure, () => ({
    steps: planErasure(context.state, erasure.tenantId, () => plan.dueAt >= erasure.requestedAt + graceMs),
    dueAt: 0,
  }));
  plan.dueAt = context.now;
  const step = plan.steps.next().value!;
  if (step.type === "wait") plan.dueAt += LEASE_POLL_MS;
  else if (step.type === "revoke") loseLease(context, step.lease, "erased");
  else if ("data" in step) context.emit(step);
}
