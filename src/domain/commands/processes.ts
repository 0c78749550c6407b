// The lifecycle of a member process or a worker: registration, heartbeats, draining and timeout.
import { assertDefined } from "../../../projections/invariant.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import type { Process } from "../../../projections/process.ts";
import { listMemberIds } from "../../events/member-ids.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import { validateJson } from "../../protocol/json.ts";
import {
  DEFAULT_MAX_BATCH_MS,
  MAX_LEASES_PER_MEMBER,
  MAX_PIPELINES_BYTES,
  MAX_TOKEN_LEAD_MS,
} from "../../protocol/limits.ts";
import type { Request } from "../../protocol/operations.ts";
import { parseDrainReason } from "../../protocol/reasons.ts";
import { TOKENS_PER_MS } from "../../../projections/leases.ts";
import type { CommandContext } from "./command-context.ts";
import { isLeaseErased } from "./erasure-checks.ts";

type Registration = Request<"register">;

function getIdentity({ id, incarnation }: Process): { memberId: string; incarnation: string } {
  return { memberId: id, incarnation };
}

/** Returns the process, or a rejection that says why it is not registered. */
export function requireRegisteredProcess(
  { members }: PoolState,
  processId: string,
  incarnation: string,
): Process | Rejection {
  const process = members.getProcess(processId);
  if (process?.incarnation === incarnation) return process;
  switch (members.getDeparture(processId, incarnation)) {
    case "superseded":
      return new Rejection(
        "superseded",
        `another process has registered as ${quoteValue(processId)}; this one must close`,
      );
    case "left":
      return new Rejection("closed", "this process has left the pool");
    case "declared_dead":
      return new Rejection(
        "declared_dead",
        "this process sent no heartbeat within memberTimeoutMs, and has lost its leases",
      );
    case undefined:
      return new Rejection("not_registered", "this process is not registered in the pool; register first");
  }
}

export function drainProcess(context: CommandContext, process: Process, reason: string, deadlineMs?: number): void {
  const isEarlier = context.now + (deadlineMs ?? Infinity) < (process.drainDeadline ?? Infinity);
  if (process.drainReason !== null && !isEarlier) return;
  context.emit({ type: "MemberDrainRequested", data: { ...getIdentity(process), reason, deadlineMs } });
}

/** The tenant of the lease with `token` or, without one, of all leases of the process. */
function findSourceTenant(state: PoolState, { leases }: Process, token: number | undefined): string | undefined {
  const sources = [...leases].filter((lease) => (token ?? lease.token) === lease.token);
  const tenantId = sources[0]?.tenantId;
  const isSource = (lease: Lease): boolean =>
    lease.tenantId === tenantId && !isLeaseErased(state, tenantId, lease.token);
  return sources.every(isSource) ? tenantId : undefined;
}

/** A drain that the process reports. A tenant's part of `text` is recorded only if that tenant's erasure would remove it. */
export function recordOwnDrain(context: CommandContext, process: Process, text: string): void {
  if (process.drainReason !== null) return;
  const { phrase: reason, token } = parseDrainReason(text);
  const tenantId = text === reason ? undefined : findSourceTenant(context.state, process, token);
  const payload = tenantId && JSON.stringify({ reason: text });
  context.emit({ type: "MemberDrainRequested", data: { ...getIdentity(process), reason, tenantId }, payload });
}

export function drainMember(
  context: CommandContext,
  { memberId, reason, deadlineMs }: Request<"drain">,
): Rejection | undefined {
  const { members } = context.state;
  const process = members.getSlot(memberId)?.process ?? members.getProcess(memberId);
  if (process === undefined)
    return new Rejection("not_found", `memberId: no member ${quoteValue(memberId)} is registered`);
  drainProcess(context, process, reason, deadlineMs);
  return undefined;
}

/** Checks member ids and `configDigest` against the other processes. The process with the same id is superseded. */
function checkRegistrationConflict(
  { members }: PoolState,
  processId: string,
  request: Registration,
): Rejection | undefined {
  for (const memberId of [processId, ...listMemberIds(processId, request.slots ?? 1)]) {
    const owner = members.getSlot(memberId)?.process ?? members.getProcess(memberId);
    if (owner === undefined || owner.id === processId) continue;
    return new Rejection(
      "member_conflict",
      `${quoteValue(memberId)} is a member of process ${quoteValue(owner.id)}; use another id`,
    );
  }
  if (request.poolKey === undefined) return undefined;
  for (const other of members.listProcesses()) {
    if (other.poolKey !== request.poolKey || other.id === processId || other.drainReason !== null) continue;
    if (other.registration.configDigest === request.configDigest) return undefined;
    return new Rejection(
      "pool_key_conflict",
      `poolKey: the members under ${quoteValue(request.poolKey)} have other startup values; drain them, or use another key`,
    );
  }
  return undefined;
}

function checkPipelines({ pipelines }: Registration): Rejection | undefined {
  if (pipelines === undefined) return undefined;
  const rejection = validateJson(pipelines, ["pipelines"]);
  if (rejection !== undefined || Buffer.byteLength(JSON.stringify(pipelines)) <= MAX_PIPELINES_BYTES) return rejection;
  return new Rejection("too_large", `pipelines: must be at most ${MAX_PIPELINES_BYTES} bytes as JSON`);
}

function checkBatchSize({ slots = 1, maxBatchSize = 1 }: Registration): Rejection | undefined {
  if (slots * maxBatchSize <= MAX_LEASES_PER_MEMBER) return undefined;
  const message = `maxBatchSize: ${maxBatchSize} times slots (${slots}) must be at most ${MAX_LEASES_PER_MEMBER}`;
  return new Rejection("invalid_request", message);
}

function registerIncarnation(
  context: CommandContext,
  processId: string,
  request: Registration,
  isReclaiming: boolean,
): Rejection | undefined {
  const { incarnation, role = "member", slots = 1, highestToken = 0, sequence, pipelines, labels } = request;
  const reportedBusy = new Set(request.busy);
  const busy = listMemberIds(processId, slots).filter((memberId) => reportedBusy.has(memberId));
  const rejection =
    checkPipelines(request) ??
    checkBatchSize(request) ??
    checkRegistrationConflict(context.state, processId, request) ??
    context.reserve(3, JSON.stringify([busy, pipelines, labels]));
  if (rejection !== undefined) return rejection;

  const predecessor = context.state.members.getProcess(processId);
  if (predecessor !== undefined) context.emit({ type: "MemberSuperseded", data: getIdentity(predecessor) });
  const { poolKey, configDigest, index, address, port, capacity } = request;
  const { maxBatchSize = 1, maxBatchMs = DEFAULT_MAX_BATCH_MS } = request;
  const batchFields = role === "member" && maxBatchSize > 1 ? { maxBatchSize, maxBatchMs } : undefined;
  const attributes = {
    role,
    slots,
    ...batchFields,
    busy,
    poolKey,
    configDigest,
    pipelines,
    index,
    address,
    port,
    capacity,
    labels,
  };
  context.emit({
    type: "MemberRegistered",
    data: { memberId: processId, incarnation, highestToken, isReclaiming, sequence, ...attributes },
  });
  return undefined;
}

/** Handles `register` and `resume`. `isLedgerReplaced` is true if this ledger lacks the process's last cursor. */
export function registerProcess(
  context: CommandContext,
  processId: string,
  request: Registration,
  isLedgerReplaced: boolean,
): Process | Rejection {
  const { state, wallMs } = context;
  const { highestToken = 0, sequence, leases = [] } = request;
  const isAhead = highestToken > state.progress.lastToken;
  if (isAhead && highestToken > (wallMs + MAX_TOKEN_LEAD_MS) * TOKENS_PER_MS) {
    return new Rejection("invalid_request", `highestToken: ${highestToken} is more than a year ahead of the clock`);
  }
  const isWorker = request.role === "worker";
  const isReclaiming = isWorker && isLedgerReplaced;
  const registered = requireRegisteredProcess(state, processId, request.incarnation);

  if (registered instanceof Rejection) {
    // A dead worker's containers may have been reassigned, so it must stop them before it registers again.
    const mustStopFirst = registered.code === "declared_dead" && isWorker && leases.length > 0 && !isLedgerReplaced;
    if (mustStopFirst || registered.code === "superseded" || registered.code === "closed") return registered;
    const rejection = registerIncarnation(context, processId, request, isReclaiming);
    if (rejection !== undefined) return rejection;
  } else if (sequence !== undefined && sequence <= registered.lastRegistration) {
    // A late duplicate could restart a finished reclaim, or end an unfinished one.
    return registered;
  } else if (leases.length > 0 || isAhead || isReclaiming || registered.staleThrough !== null) {
    const data = { ...getIdentity(registered), highestToken, isReclaiming, sequence, leaseCount: leases.length };
    context.emit({ type: "MemberResumed", data });
  }
  const process = assertDefined(state.members.getProcess(processId), "process", { memberId: processId });
  applyHeartbeat(context, process, request);
  return process;
}

/** Applies the status that a process reports in each heartbeat and registration. */
export function applyHeartbeat(
  context: CommandContext,
  process: Process,
  { drainReason, busy }: Pick<Request<"heartbeat">, "drainReason" | "busy">,
): void {
  if (drainReason) recordOwnDrain(context, process, drainReason);
  if (busy === undefined) return;
  for (const { memberId, isBusy } of process.slots) {
    // Any that do not fit this commit are freed by the next heartbeat.
    if (isBusy && context.hasSpace && !busy.includes(memberId))
      context.emit({ type: "MemberFreed", data: { memberId } });
  }
}
