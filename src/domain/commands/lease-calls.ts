// Commands of a lease holder: release, extend, and write under the lease.
import { getCrashLossReason } from "../../../projections/fold-crashes.ts";
import { getExecutionOrThrow } from "../../../projections/fold-leases.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { Slot } from "../../../projections/process.ts";
import { joinKey } from "../../../projections/tables.ts";
import { EXPIRY_REPORT_MS } from "../../events/batch-rules.ts";
import { Rejection } from "../../protocol/errors.ts";
import { rejectOversizedContent, serializePayload, serializeProgress } from "../../protocol/json.ts";
import { MAX_COMMIT_ENTRIES, MAX_CONTENT_BYTES, MAX_ID_BYTES } from "../../protocol/limits.ts";
import type { Request, Result } from "../../protocol/operations.ts";
import { toReleaseCode } from "../../protocol/reasons.ts";
import type { Submitted } from "../../protocol/results.ts";
import { findAttachments, Lineage } from "./child-attachment.ts";
import type { Attachments } from "./child-attachment.ts";
import { checkWait } from "./children.ts";
import type { CommandContext } from "./command-context.ts";
import { checkNotErasing } from "./erasure-checks.ts";
import { endLease, getLeaseFields, requireHeldLease } from "./leases.ts";
import type { LeaseEnd } from "./leases.ts";
import { drainProcess, recordOwnDrain } from "./processes.ts";
import { toRequeuedEnd } from "./requeue.ts";
import { rejectExcessiveTtl } from "./settings.ts";
import {
  checkQueueCapacity,
  checkWork,
  enqueueExecution,
  findDifferingField,
  rejectExecutionConflict,
} from "./submit.ts";
import type { CheckedWork } from "./submit.ts";

const ID_PLACEHOLDER = "x".repeat(MAX_ID_BYTES);

const UNSPECIFIED_FAILURE = { code: "work_failed", message: "the member gave no error" };

/** An invalid `output` fails the execution. Rejecting the release instead would leave the member leased. */
function toLeaseEnd(request: Request<"release">): LeaseEnd {
  const { outcome, output, workMs, isFinal, delayMs, isCrash } = request;
  if (outcome !== "completed") {
    const error = request.error ?? (outcome === "failed" ? UNSPECIFIED_FAILURE : undefined);
    const reason = request.reason && toReleaseCode(request.reason);
    const text = reason === request.reason ? undefined : request.reason;
    const payload = (error ?? text) && JSON.stringify({ error, reason: text });
    return { outcome, reason, workMs, isFinal, delayMs, isCrash, payload };
  }
  const payload = serializePayload("output", output);
  if (!(payload instanceof Rejection)) return { outcome, workMs, isCrash, payload };
  return { outcome: "failed", workMs, isCrash, isFinal: true, payload: JSON.stringify({ error: payload }) };
}

/** Returns the freed slot, whose next grant can be sent in the reply. A worker has no slots. */
export function releaseLease(
  context: CommandContext,
  processId: string,
  request: Request<"release">,
): Slot | undefined | Rejection {
  const process = context.state.members.getProcess(processId);
  const lease = requireHeldLease(context.state, processId, request);
  if (lease instanceof Rejection) {
    const isSameIncarnation = process?.incarnation === request.incarnation;
    return (isSameIncarnation ? process.slots.find((slot) => slot.lastReleased === request.token) : undefined) ?? lease;
  }
  const holder = assertDefined(process, "process", lease);
  const requestedEnd = checkWait(context.state, lease, toLeaseEnd(request), request.childCount);
  const leaseEnd = lease.isRequeuing ? toRequeuedEnd(requestedEnd, request.isPartial) : requestedEnd;
  context.reserve(3, leaseEnd.payload);
  // Drain first, so that the slot is never idle between the two events.
  if (request.drainReason) recordOwnDrain(context, holder, request.drainReason);
  if (leaseEnd.outcome === "expired") expireLease(context, lease, true, leaseEnd.workMs);
  else endLease(context, lease, leaseEnd);
  // Only the last release of a batch frees it.
  const slot = holder.slots[lease.slot];
  return slot?.lease === undefined ? slot : undefined;
}

/** The expired work may still be running, so its process is drained before another tenant can get it. */
export function expireLease(context: CommandContext, lease: Lease, isReported = false, workMs?: number): void {
  const process = context.state.members.table.get(lease.processKey);
  if (process?.isSuperseded === false) drainProcess(context, process, `lease ${lease.token} ran past its TTL`);
  endLease(context, lease, { outcome: "expired", workMs, isByController: !isReported });
}

/** Ends all leases of a process. `applyPendingTransitions` ends those that do not fit this commit. */
export function leavePool(context: CommandContext, processId: string, { incarnation, crash }: Request<"leave">): void {
  const process = context.state.members.table.get(joinKey(processId, incarnation));
  if (process === undefined) return;
  const leases = [...process.leases];
  const tokens = crash?.tokens;
  const errorJson = crash?.error && JSON.stringify(crash.error);
  context.reserve(3, JSON.stringify(crash));
  // A supervisor's report may arrive after the registration of the replacement, which supersedes the process.
  if (!process.isSuperseded) {
    context.emit({ type: "MemberLeft", data: { memberId: processId, incarnation, crash: crash && { tokens } } });
  }
  if (crash === undefined) return;
  const culprits = leases.filter((lease) => getCrashLossReason(lease, tokens) === "crashed");
  const hasOneCulprit = culprits.every(({ tenantId }) => tenantId === culprits[0]!.tenantId);
  for (const lease of leases) {
    const reason = getCrashLossReason(lease, tokens);
    const sharedCrashRole = tokens === undefined ? lease.sharedCrashRole : undefined;
    // The error may contain the data of the tenant that caused it, so only that tenant gets it.
    const error = reason === "crashed" && hasOneCulprit && sharedCrashRole === undefined ? crash.error : undefined;
    if (context.hasSpaceFor(Buffer.byteLength((error && errorJson) ?? "")))
      endLease(context, lease, { outcome: "lost", isByController: true, reason, sharedCrashRole, error });
  }
}

/** The lease lasts at least `ttlMs` from now. It is never shortened, so a late duplicate cannot undo a later call. */
export function extendLease(
  context: CommandContext,
  processId: string,
  request: Request<"extend">,
): Result<"extend"> | Rejection {
  const lease = requireHeldLease(context.state, processId, request);
  if (lease instanceof Rejection) return lease;
  if (lease.expiresAt === null) return new Rejection("invalid_request", "token: a container's lease has no time limit");
  const { maxLeaseMs } = context.state.settings.pool;
  if (request.ttlMs > maxLeaseMs) return rejectExcessiveTtl("ttlMs", maxLeaseMs);
  const ttlMs = request.ttlMs + (lease.batchToken === undefined ? 0 : EXPIRY_REPORT_MS);
  if (context.now + ttlMs > lease.expiresAt) {
    context.emit({ type: "LeaseExtended", data: { ...getLeaseFields(lease), ttlMs, isGrace: false } });
  }
  return { ttlMs: lease.expiresAt - context.now };
}

export function reportProgress(
  context: CommandContext,
  processId: string,
  request: Request<"progress">,
): Rejection | undefined {
  const lease = requireHeldLease(context.state, processId, request);
  if (lease instanceof Rejection) return lease;
  if (lease.executionId === null) return new Rejection("invalid_request", "token: a container reports no progress");
  const payload = serializeProgress(request.progress);
  if (payload instanceof Rejection) return payload;
  const { sequence } = request;
  if (sequence > lease.lastReport)
    context.emit({ type: "ProgressReported", data: { ...getLeaseFields(lease), sequence }, payload });
  return undefined;
}

export function requireInstance(lease: Lease): string | Rejection {
  return (
    lease.instance ?? new Rejection("no_instance", "this lease has no state; submit the execution with an instance")
  );
}

export type StateChange = readonly [name: string, payload: string | undefined];

export function checkStateChanges(changes: readonly [string, string | null][]): StateChange[] | Rejection {
  const checked: StateChange[] = [];
  for (const [name, value] of changes) {
    const payload = serializePayload("value", value ?? undefined, ["state", name]);
    if (payload instanceof Rejection) return payload;
    checked.push([name, payload]);
  }
  return checked;
}

export function writeState(context: CommandContext, lease: Lease, sequence: number, changes: StateChange[]): void {
  for (const [name, payload] of changes) {
    const instance = assertDefined(lease.instance, "instance", lease);
    const data = { ...getLeaseFields(lease), instance, name, sequence, isDeleted: payload === undefined };
    context.emit({ type: "StateWritten", data, payload });
  }
}

/** The size that `serializePayload` checks: without the enclosing field, or a string's quotation marks. */
function measureContent(payload: string | undefined): number {
  if (payload === undefined) return 0;
  const start = payload.indexOf(":") + 1;
  return Buffer.byteLength(payload) - start - (payload[start] === '"' ? 3 : 1);
}

/** Reserves commit space for state changes and child submissions, each of which includes the lease's ids. */
export function reserveWrites(
  context: CommandContext,
  lease: Lease,
  changes: readonly StateChange[],
  children: readonly CheckedWork[] = [],
  attachments?: Attachments,
): Rejection | undefined {
  const ids = JSON.stringify([getLeaseFields(lease), lease.instance]);
  const strings = [
    ...changes.flatMap(([name, payload]) => [ids, JSON.stringify(name), payload]),
    ...children.flatMap(({ work, input }) => [
      JSON.stringify([lease.tenantId, lease.executionId, { ...work, input: undefined }]),
      // Its `instanceAncestorId` may be any id.
      work.instance && ID_PLACEHOLDER,
      input,
    ]),
    attachments && JSON.stringify(attachments),
  ];
  const payloads = [...changes.map(([, payload]) => payload), ...children.map(({ input }) => input)];
  const bytes = payloads.reduce((sum, payload) => sum + measureContent(payload), 0);
  if (bytes > MAX_CONTENT_BYTES) return rejectOversizedContent("commit", bytes);
  return context.reserve(payloads.length, strings.join(""));
}

function checkChildSubmissions(
  context: CommandContext,
  lease: Lease,
  request: Request<"commit">,
  isRepeated: boolean,
): CheckedWork[] | Rejection {
  const newById = new Map<string, CheckedWork>();
  const children: CheckedWork[] = [];
  for (const [index, work] of (request.submit ?? []).entries()) {
    const checked = checkWork(context.state, lease.tenantId, work.executionId, work, ["submit", index]);
    if (checked instanceof Rejection) return checked;
    if (isRepeated) {
      // Retention may have removed the execution that the first delivery submitted.
      children.push({ ...checked, duplicate: true, isNew: false });
      continue;
    }
    const earlier = newById.get(work.executionId);
    const field = earlier && findDifferingField(earlier.work, earlier.input, work, checked.input);
    if (field !== undefined) return rejectExecutionConflict(work.executionId, field);
    if (!checked.duplicate && earlier === undefined) newById.set(work.executionId, checked);
    children.push(earlier === undefined ? checked : { ...checked, isNew: false });
  }
  return checkQueueCapacity(context, lease.tenantId, children) ?? children;
}

export function commitWrites(
  context: CommandContext,
  processId: string,
  request: Request<"commit">,
): Submitted[] | Rejection {
  const lease = requireHeldLease(context.state, processId, request);
  if (lease instanceof Rejection) return lease;
  const erasing = checkNotErasing(context.state, lease.tenantId);
  if (erasing !== undefined) return erasing;
  const { state = [], submit = [], sequence = 0 } = request;
  const entries = state.length + submit.length;
  if (entries > MAX_COMMIT_ENTRIES) {
    const message = `commit: has ${entries} submissions and state changes, over the limit of ${MAX_COMMIT_ENTRIES}; split it`;
    return new Rejection("too_large", message);
  }
  if (state.length > 0) {
    const instance = requireInstance(lease);
    if (instance instanceof Rejection) return instance;
    if (sequence === 0) return new Rejection("invalid_request", "sequence: is required with state");
    if (sequence < lease.lastWrite) {
      return new Rejection(
        "invalid_request",
        `sequence: ${sequence} comes after write ${lease.lastWrite} of this lease`,
      );
    }
  }
  const isRepeated = state.length > 0 && sequence === lease.lastWrite;
  const changes = checkStateChanges(isRepeated ? [] : state);
  if (changes instanceof Rejection) return changes;
  const children = checkChildSubmissions(context, lease, request, isRepeated);
  if (children instanceof Rejection) return children;
  const hasParent = children.length > 0 && lease.executionId !== null;
  const lineage = hasParent ? new Lineage(context.state, getExecutionOrThrow(context.state, lease)) : undefined;
  const attachments = lineage === undefined || isRepeated ? undefined : findAttachments(context, lineage, children);
  const rejection = reserveWrites(context, lease, changes, children, attachments);
  if (rejection !== undefined) return rejection;

  if (attachments !== undefined) context.emit({ type: "ChildrenAttached", data: attachments });
  const accepted = new Map<string, Submitted>();
  const submitted = children.map((child) => {
    const earlier = accepted.get(child.executionId);
    if (earlier !== undefined) return { ...earlier, duplicate: true };
    const result = enqueueExecution(context, lease.tenantId, child, lineage);
    return accepted.getOrInsert(child.executionId, result);
  });
  writeState(context, lease, sequence, changes);
  return submitted;
}
