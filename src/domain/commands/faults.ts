// Work that terminates a process: its tenant's backoff, the choice of its member, and its late errors.
import { assertDefined } from "../../../projections/invariant.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { Process, Slot } from "../../../projections/process.ts";
import type { Ring } from "../../../projections/ring.ts";
import { joinKey } from "../../../projections/tables.ts";
import type { Fault } from "../../events/catalog.ts";
import { quoteValue, Rejection } from "../../protocol/errors.ts";
import type { Request } from "../../protocol/operations.ts";
import { findExecution } from "../history.ts";
import type { CommandContext } from "./command-context.ts";
import { isLeaseErased } from "./erasure-checks.ts";
import { updateThrottle } from "./throttling.ts";

/** A machine failure is indistinguishable from a crash, so this many faults have no backoff. */
const TOLERATED_FAULT_COUNT = 2;
const INITIAL_BACKOFF_MS = 500;
const BACKOFF_FACTOR = 1.5;
/** The fault count stops rising here, where the backoff is about an hour. */
export const MAX_FAULT_COUNT = 25;
/** Bounds the search for an unshared process, which runs for each grant to a tenant with faults. */
const MAX_SEARCHED_SLOTS = 4_096;

/**
 * The fault to record against the tenant of a lease. Leases that ran concurrently with the tenant's previous fault add
 * none, so a machine that fails with many of them counts once. The count decays up to the grant and not up to now:
 * the time that a lease takes to crash or to expire is not fault-free.
 */
export function decideFault(
  { state, random }: CommandContext,
  { tenantId, token, grantedAt }: Pick<Lease, "tenantId" | "token" | "grantedAt">,
): Fault | undefined {
  const { faults } = state.throttling;
  if (token <= (faults.table.get(tenantId)?.lastToken ?? 0)) return undefined;
  const count = Math.min(faults.getCount(tenantId, grantedAt) + 1, MAX_FAULT_COUNT);
  if (count <= TOLERATED_FAULT_COUNT) return { count, backoffMs: 0 };
  // Jitter separates the suspects of a shared crash, so that the next crash shows which of them causes it.
  const jitter = 0.5 + random.fraction();
  const backoffMs = INITIAL_BACKOFF_MS * BACKOFF_FACTOR ** (count - TOLERATED_FAULT_COUNT - 1) * jitter;
  return { count, backoffMs: Math.round(backoffMs) };
}

/**
 * Selects the idle slot for a tenant's next lease. For a tenant with faults it prefers a process without other tenants'
 * leases: another crash then interrupts no other tenant, and its cause is known.
 */
export function selectMember({ state, now }: CommandContext, { idleSlots, key }: Ring, tenantId: string): Slot {
  const next = assertDefined(idleSlots.at(-1), "idle slot", key);
  if (state.throttling.faults.getCount(tenantId, now) === 0) return next;
  const sharedProcesses = new Set<Process>();
  for (const slot of idleSlots.slice(-MAX_SEARCHED_SLOTS).reverse()) {
    if (sharedProcesses.has(slot.process)) continue;
    if (slot.process.leases.values().every((lease) => lease.tenantId === tenantId)) return slot;
    sharedProcesses.add(slot.process);
  }
  return next;
}

export function reportLateError(
  context: CommandContext,
  processId: string,
  request: Request<"reportLateError">,
): Rejection | undefined {
  const { state, now } = context;
  const { incarnation, token, tenantId, executionId, attempt, error } = request;
  // The process may have left by now, since a late error is followed by a drain.
  if (!state.members.table.get(joinKey(processId, incarnation)) && !state.members.getDeparture(processId, incarnation))
    return new Rejection("not_registered", `incarnation: ${quoteValue(incarnation)} has never registered in this pool`);
  if (isLeaseErased(state, tenantId, token)) return undefined;
  const execution = findExecution(state, tenantId, executionId);
  if (execution instanceof Rejection) return execution;
  if (execution === undefined || attempt > execution.attempts || token > state.progress.lastToken) {
    const subject = `execution ${quoteValue(executionId)} of tenant ${quoteValue(tenantId)}`;
    return new Rejection("not_found", `${subject} has no attempt ${attempt} with token ${token}`);
  }
  if (state.leases.lateErrorTokens.get(String(token))) return undefined;

  const payload = JSON.stringify({ error });
  context.reserve(2, payload);
  const fault = decideFault(context, { tenantId, token, grantedAt: now });
  context.emit({
    type: "LateErrorReported",
    data: { tenantId, executionId, memberId: processId, leaseToken: token, attempt, fault },
    payload,
  });
  if (fault !== undefined) updateThrottle(context, tenantId);
  return undefined;
}
