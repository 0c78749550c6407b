// Runs a lease for an execution or a container: participants enter, the work runs, and participants leave.
import type { LeaseholdError } from "../../protocol/errors.ts";
import { LeaseTrace } from "./lease-trace.ts";
import { toFailure } from "./failure.ts";
import type { LeaseHandle } from "./lease-handle.ts";
import { Attribution } from "./attribution.ts";
import type { ErrorOwner } from "./attribution.ts";
import type { ContainerLease, ExecutionLease, Lease, Participant } from "./lease.ts";
import { processState, runInScope } from "./scope.ts";
import type { Scope } from "./scope.ts";
import { excludeExportsFromLeases } from "./telemetry-exports.ts";

export type LifecycleResult<Value> =
  | { readonly step: "done"; readonly value: Value }
  /** `uncaught` is an error that the lease's code caused outside the promise of its work. */
  | { readonly step: "enter" | "work" | "uncaught"; readonly thrown: unknown }
  /** The lease was aborted before the work began. */
  | { readonly step: "skipped" }
  /** It threw because the signal that shuts this process down also ended its subprocess. */
  | { readonly step: "shutdown" };

function isAborted({ leaseHandle, hasUncaughtError }: Attribution): boolean {
  return leaseHandle.abortReason !== undefined || hasUncaughtError;
}

/** The result of a step that has thrown. */
export async function classifyError(
  attribution: Attribution,
  step: "enter" | "work",
  thrown: unknown,
): Promise<LifecycleResult<never>> {
  const canRequeue = attribution.owner.execution !== undefined && !isAborted(attribution);
  return canRequeue && (await attribution.wasStoppedByShutdown()) ? { step: "shutdown" } : { step, thrown };
}

/** An uncaught error replaces the result. Work that was abandoned has none. */
export function applyUncaughtError<Value>(
  { uncaught }: ErrorOwner,
  result: LifecycleResult<Value> | undefined,
): LifecycleResult<Value> {
  return uncaught === undefined ? (result ?? { step: "skipped" }) : { step: "uncaught", thrown: uncaught.thrown };
}

/**
 * Never rejects. When it resolves, every participant whose `enter` was called has been asked to leave, the lease's
 * subprocesses have ended, and the scope is closed. `abort` aborts `lease.signal` after an uncaught error.
 */
export function runLeaseLifecycle<Value>(
  leaseHandle: LeaseHandle,
  lease: ExecutionLease | ContainerLease,
  work: () => Promise<Value>,
  abort: (reason: LeaseholdError) => void,
): Promise<LifecycleResult<Value>> {
  const { options, status, drain } = leaseHandle.session;
  const { participants } = options;
  const attribution = new Attribution(leaseHandle, lease, (reason) => runInScope(scope, () => abort(reason)));
  if (processState.guard !== undefined) excludeExportsFromLeases();
  if ("containerId" in lease) leaseHandle.trace = LeaseTrace.create(options.pool, lease.tenantId);
  const { trace } = leaseHandle;
  const scope: Scope = (leaseHandle.scope = { lease, attribution, trace });
  let enteredCount = 0;

  const callParticipant = (participant: Participant<Lease>, step: "enter" | "leave"): unknown =>
    trace === undefined ? participant[step]?.(lease) : trace.runInContext(() => participant[step]?.(lease));

  const enterAndWork = async (): Promise<LifecycleResult<Value>> => {
    let step: "enter" | "work" = "enter";
    try {
      trace?.startStep("enter");
      // Counted first: an `enter` that throws may have set up part of the tenant.
      while (enteredCount < participants.length && !isAborted(attribution))
        await callParticipant(participants[enteredCount++]!, "enter");
      trace?.endStep("enter", false);
      if (isAborted(attribution)) return { step: "skipped" };
      step = "work";
      return { step: "done", value: await work() };
    } catch (thrown) {
      trace?.endStep("enter", true);
      return classifyError(attribution, step, thrown);
    }
  };

  return runInScope(scope, async (): Promise<LifecycleResult<Value>> => {
    const result = await attribution.waitForWork(enterAndWork());
    let isLeaveFailed = false;
    trace?.startStep("leave");
    for (let index = enteredCount - 1; index >= 0; index -= 1) {
      const participant = participants[index]!;
      try {
        await callParticipant(participant, "leave");
      } catch (thrown) {
        isLeaveFailed = true;
        status.emit({ type: "error", error: thrown });
        // Tenant data may remain in the process. The message is such data, and every operator sees the drain reason.
        const { code } = toFailure(thrown, "error");
        drain.begin(`participant "${participant.name}" failed to leave lease ${leaseHandle.token} (${code})`);
      }
    }
    trace?.endStep("leave", isLeaveFailed);
    const cleanUp = attribution.end();
    if (cleanUp !== undefined) await cleanUp;
    const writes = leaseHandle.waitForPendingWrites();
    if (writes !== undefined) await writes;
    scope.lease = undefined;
    return applyUncaughtError(attribution.owner, result);
  });
}
