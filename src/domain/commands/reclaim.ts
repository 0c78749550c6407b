// A worker reclaims its running containers after the ledger that assigned them has been replaced.
import { getContainerKey } from "../../../projections/containers.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import { TOKENS_PER_MS } from "../../../projections/leases.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Process } from "../../../projections/process.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { serializePayload } from "../../protocol/json.ts";
import type { Request, Result } from "../../protocol/operations.ts";
import type { CommandContext } from "./command-context.ts";
import { checkContainerIdUnused } from "./containers.ts";
import { isContainerErased } from "./erasure-checks.ts";
import { checkStateChanges, reserveWrites, writeState } from "./lease-calls.ts";
import { getNextToken, loseLease } from "./leases.ts";
import { requireRegisteredProcess } from "./processes.ts";
import { isSameJson } from "./submit.ts";

export interface ReclaimContext {
  /** Whether this ledger lacks the request's `cursor`, and so the container's last submission. */
  readonly hasLostSubmits: boolean;
  readonly warn: (message: string) => void;
}

/** False for an empty replacement ledger, which has no older state to restart from. */
function isBackup({ settings }: PoolState, { ledgerId, cursor }: Request<"reclaim">): boolean {
  // A worker that sends no `ledgerId` does not support container restarts either.
  if (ledgerId === undefined) return false;
  return settings.restores.length > 0 || [ledgerId, cursor && parseCursor(cursor).ledgerId].includes(settings.ledgerId);
}

function describeMissingSubmits(request: Request<"reclaim">): string {
  const { tenantId, containerId, submitCount = 0, lastExecutionId } = request;
  const ownSubmits =
    lastExecutionId === undefined
      ? ""
      : `its ${submitCount} submissions up to execution ${quoteValue(lastExecutionId)}, and `;
  return (
    `container ${quoteValue(containerId)} of tenant ${quoteValue(tenantId)} was reclaimed into an empty ledger with its state, ` +
    `so it will not resubmit work that may be missing: ${ownSubmits}any submissions of its earlier leases`
  );
}

function requireReclaimingWorker(
  state: PoolState,
  processId: string,
  { incarnation, sequence = Infinity }: Request<"reclaim" | "restoreState">,
): Process | Rejection {
  const worker = requireRegisteredProcess(state, processId, incarnation);
  if (worker instanceof Rejection || (worker.staleThrough !== null && sequence >= worker.lastRegistration))
    return worker;
  return new Rejection(
    "controller_changed",
    "only a worker that has just reconnected from a replaced ledger can reclaim",
  );
}

function isReclaimedBy(worker: Process, lease: Lease): boolean {
  return worker.leases.has(lease) && lease.token > assertDefined(worker.staleThrough, "reclaim in progress", lease);
}

export function reclaimContainer(
  context: CommandContext,
  processId: string,
  request: Request<"reclaim">,
  { hasLostSubmits, warn }: ReclaimContext,
): Result<"reclaim"> | Rejection {
  const { state } = context;
  const { tenantId, containerId, previousToken } = request;
  const worker = requireReclaimingWorker(state, processId, request);
  if (worker instanceof Rejection) return worker;
  const metadata = serializePayload("metadata", request.metadata);
  if (metadata instanceof Rejection) return metadata;

  const lease = state.leases.get(state.containers.get(request)?.token);
  const isFromBackup = isBackup(state, request);
  const flags = {
    mustRestart: isFromBackup && hasLostSubmits,
    isLeaseUnknown: isFromBackup && lease?.token !== previousToken,
  };
  if (lease !== undefined && isReclaimedBy(worker, lease)) return { token: lease.token, ...flags };
  // A lease older than `previousToken` is the backup's record of an earlier owner. A newer lease of the same worker was
  // assigned before it reconnected, and has never started.
  const hasNewerOwner = lease !== undefined && lease.token > previousToken && !worker.leases.has(lease);
  const isRemoved = (state.containers.tombstones.get(getContainerKey(request))?.throughToken ?? 0) >= previousToken;
  const isErased = isContainerErased(state, tenantId, previousToken);
  if (hasNewerOwner || isRemoved || isErased || checkContainerIdUnused(state, request) !== undefined)
    return { token: null, ...flags };

  const existing = state.containers.get(request);
  const { poolKey } = worker.registration;
  const knownMetadata = existing && state.containers.getMetadata(existing);
  const isSame = existing?.isRemoved === false && existing.poolKey === poolKey && isSameJson(knownMetadata, metadata);
  // A definition made after the replacement takes precedence, and the worker is told to stop the container. The
  // election may not be this ledger's first, so the grant time encoded in `previousToken` is a second bound.
  const election = assertDefined(state.settings.election, "election", state.progress);
  const newSince = Math.min(election.at, Math.floor(previousToken / TOKENS_PER_MS) + 1);
  const redefined =
    !isSame && existing?.isRemoved === false && existing.ensuredAt >= newSince
      ? { poolKey: existing.poolKey, metadata: knownMetadata }
      : undefined;
  context.reserve(3, redefined === undefined ? metadata : redefined.metadata);

  const emitEnsured = (definition: { poolKey: string | undefined; metadata: string | undefined }): void => {
    const data = { tenantId, containerId, isDynamic: false, poolKey: definition.poolKey };
    context.emit({ type: "ContainerEnsured", data, payload: definition.metadata });
  };
  if (lease !== undefined) loseLease(context, lease, "ledger_replaced");
  if (state.containers.get(request) === undefined || (!isSame && !redefined)) emitEnsured({ poolKey, metadata });
  const token = getNextToken(context);
  const isEmptyLedger = !isFromBackup && request.ledgerId !== undefined;
  const missingSubmits = isEmptyLedger
    ? { count: request.submitCount ?? 0, lastExecutionId: request.lastExecutionId ?? null }
    : undefined;
  if (isEmptyLedger) warn(describeMissingSubmits(request));
  context.emit({
    type: "ContainerReclaimed",
    data: { tenantId, executionId: null, containerId, memberId: worker.id, token, previousToken, missingSubmits },
  });
  if (redefined !== undefined) emitEnsured(redefined);
  return { token, ...flags };
}

export function restoreState(
  context: CommandContext,
  processId: string,
  request: Request<"restoreState">,
): Rejection | undefined {
  const { state } = context;
  const worker = requireReclaimingWorker(state, processId, request);
  if (worker instanceof Rejection) return worker;
  const lease = state.leases.get(state.containers.get(request)?.token);
  if (lease === undefined || state.tenantErasures.isActive(request.tenantId)) return undefined;
  const isOwner = isReclaimedBy(worker, lease);
  // The request has no token, so the state of a worker that is not the owner may predate the erasure.
  if (!isOwner && state.tenantErasures.table.get(request.tenantId) !== undefined) return undefined;
  // The owner of a container that was removed after its reclaim runs it until told to stop, and its state is retained.
  if (!isOwner && state.containers.getOrThrow(request).isRemoved) return undefined;

  const changes = checkStateChanges(
    request.state.filter(([name, value]) => {
      const stored = state.instanceState.get(request.tenantId, request.containerId, name);
      return stored !== value && (isOwner || stored === null);
    }),
  );
  if (changes instanceof Rejection) return changes;
  const rejection = reserveWrites(context, lease, changes);
  if (rejection === undefined) writeState(context, lease, 0, changes);
  return rejection;
}
