// Why an execution has its status, and when that is expected to change.
import type { JSX } from "preact";
import type { ExecutionInfo } from "../../../protocol/results.ts";
import type { ListedExecution } from "../types.ts";
import { Badge } from "./components.tsx";
import { BLOCK_REASON_LABELS, formatCount, formatDuration, formatQuantity } from "./format.ts";

const BLOCK_EXPLANATIONS: Record<NonNullable<ExecutionInfo["blockedBy"]>, string> = {
  pool_paused: "The pool is paused.",
  tenant_paused: "Its tenant is paused.",
  instance_paused: "Its instance is paused.",
  deadlock: "It is part of a deadlock: parents wait for children that need each other’s instances. Cancel one parent.",
  tenant_erasing: "Its tenant is being erased, so it will be cancelled.",
  memory_limit: "Its tenant’s work that waits for a retry has used the tenant’s share of memory.",
  crash_backoff: "Its tenant is backed off, because its work has repeatedly caused the loss of a process.",
  rate_limited: "Its tenant has reached its rate limit.",
  max_concurrent: "Its tenant already runs as many executions as maxConcurrent allows.",
  no_member: "No registered member has its pool key and takes its pipeline.",
};

export type StatusFields = Pick<ExecutionInfo, "status" | "positionInTenant" | "tenantsAheadInRotation"> &
  Partial<Pick<ExecutionInfo, "blockedBy" | "interruption">>;

export function StatusBadge({ fields }: { fields: StatusFields }): JSX.Element {
  const { status, blockedBy, interruption, positionInTenant, tenantsAheadInRotation } = fields;
  if (interruption) return <Badge kind="warning">{interruption} requested</Badge>;
  if (blockedBy) return <Badge kind="warning">{BLOCK_REASON_LABELS[blockedBy]}</Badge>;
  const isNext = status === "queued" && positionInTenant === 1 && tenantsAheadInRotation === 0;
  return <Badge kind={isNext ? "next" : status} />;
}

/** An estimate is rounded, so that it does not look more exact than it is. */
export function formatEstimate(startAtUtc: string, now: number): string {
  const waitMs = Date.parse(startAtUtc) - now;
  const unitMs = waitMs < 90_000 ? 1_000 : waitMs < 36_000_000 ? 60_000 : 3_600_000;
  const roundedMs = Math.round(waitMs / unitMs) * unitMs;
  return roundedMs <= 0 ? "within 1 s" : `in about ${formatDuration(roundedMs).replace(".0 s", " s")}`;
}

/** Undefined for work that has an outcome or is running normally. */
export function explainStatus(execution: ListedExecution, now: number): string | undefined {
  const { status, blockedBy, interruption, estimatedStartAtUtc, dueAtUtc, children, error } = execution;
  if (interruption)
    return `An interrupt was requested, to ${interruption} it. It runs until its work stops or its lease expires.`;
  const reason = blockedBy ? BLOCK_EXPLANATIONS[blockedBy] : undefined;
  switch (status) {
    case "queued": {
      const [position, tenantsAhead] = [execution.positionInTenant!, execution.tenantsAheadInRotation!];
      const turn = `It is number ${formatCount(position)} of its tenant, with ${formatQuantity(tenantsAhead, "tenant")} ahead.`;
      const estimate = estimatedStartAtUtc
        ? `It should start ${formatEstimate(estimatedStartAtUtc, now)}.`
        : "There is no estimate of its start.";
      return `${reason ?? turn} ${estimate}`;
    }
    case "scheduled":
      return `It waits for its ${error ? "retry backoff" : "delay"}, which ends in ${formatDuration(Date.parse(dueAtUtc!) - now)}.`;
    case "held":
      return reason ?? "Another execution has its instance.";
    case "waiting": {
      const { total, completed, failed, cancelled } = children!;
      return (
        reason ??
        `It waits for ${formatCount(total - completed - failed - cancelled)} of its ${formatQuantity(total, "child", "children")}.`
      );
    }
    default:
      return undefined;
  }
}
