// The columns of the queue and of the lists of executions.
import type { QueueEntry } from "../../../protocol/results.ts";
import type { ListedExecution } from "../types.ts";
import { ExecutionAction } from "./actions.tsx";
import { Execution, Id, Tenant, Text } from "./components.tsx";
import { explainStatus, formatEstimate, StatusBadge } from "./explain.tsx";
import { formatCount, formatDateTime, formatExecutionClass, formatTimeSince } from "./format.ts";
import type { Column } from "./table.tsx";

/** `queuedCount` is the length of its tenant's queue in one ring, where that is known. */
export type QueueRow = QueueEntry & { readonly queuedCount?: number | undefined };

export const getQueueRowKey = (row: QueueRow): string => `${row.borrowerTenantId}\n${row.executionId}`;
export const getExecutionKey = (row: ListedExecution): string => `${row.tenantId}\n${row.executionId}`;
const getStatus = (row: QueueRow): "queued" | "leased" => (row.leasedOnMemberId === null ? "queued" : "leased");

export function createQueueColumns(now: number): Column<QueueRow>[] {
  return [
    {
      title: "Execution",
      kind: "identifier",
      render: (row) => <Execution tenantId={row.borrowerTenantId} id={row.executionId} />,
    },
    { title: "Tenant", kind: "identifier", render: (row) => <Tenant id={row.borrowerTenantId} /> },
    {
      title: "Pipeline",
      kind: "minor",
      render: ({ pipelineName, pipelineRtId, executionClass }) => (
        <span class="line">
          <Text value={pipelineName ?? pipelineRtId} />
          {executionClass !== 1 && <span class="note">{formatExecutionClass(executionClass)}</span>}
        </span>
      ),
    },
    {
      title: "Tenants ahead",
      kind: "number",
      render: (row) => getStatus(row) === "queued" && formatCount(row.tenantsAheadInRotation),
    },
    {
      title: "Position",
      render: (row) =>
        getStatus(row) === "queued" && (
          <span>
            {formatCount(row.positionInTenant)}
            {row.queuedCount !== undefined && <span class="note"> of {formatCount(row.queuedCount)}</span>}
          </span>
        ),
    },
    {
      title: "Status",
      kind: "fill status",
      render: (row) => (
        <span class="line">
          <StatusBadge fields={{ ...row, status: getStatus(row) }} />
          <span class="note">
            {row.leasedOnMemberId !== null && <Id value={row.leasedOnMemberId} />}
            {row.estimatedStartAtUtc && <Text value={`starts ${formatEstimate(row.estimatedStartAtUtc, now)}`} />}
          </span>
        </span>
      ),
    },
    { title: "Age", kind: "number minor note", render: (row) => formatTimeSince(row.queuedAtUtc, now) },
    {
      title: "Action",
      kind: "action",
      render: (row) => (
        <ExecutionAction
          target={{
            tenantId: row.borrowerTenantId,
            executionId: row.executionId,
            status: getStatus(row),
            attempts: row.attempt,
          }}
        />
      ),
    },
  ];
}

function formatDetail(execution: ListedExecution, now: number): string {
  const { status, error, finishedAtUtc, isErased, leasedOnMemberId } = execution;
  if (status === "failed" && error !== null) return `${error.code}: ${error.message}`;
  if (finishedAtUtc !== null) return `${formatTimeSince(finishedAtUtc, now)} ago${isErased ? "; content removed" : ""}`;
  return explainStatus(execution, now) ?? `on ${leasedOnMemberId}`;
}

export function createExecutionColumns(now: number): Column<ListedExecution>[] {
  return [
    {
      title: "Execution",
      kind: "identifier",
      render: (row) => <Execution tenantId={row.tenantId} id={row.executionId} />,
    },
    { title: "Tenant", kind: "identifier", render: (row) => <Tenant id={row.tenantId} /> },
    { title: "Pipeline", kind: "minor", render: (row) => <Text value={row.pipelineName ?? row.pipeline} /> },
    { title: "Status", render: (row) => <StatusBadge fields={row} /> },
    { title: "Detail", kind: "fill note", render: (row) => <Text value={formatDetail(row, now)} /> },
    { title: "Attempts", kind: "number minor", render: (row) => row.attempts },
    {
      title: "Age",
      kind: "number minor note",
      render: (row) => (
        <span title={formatDateTime(row.submittedAtUtc)}>{formatTimeSince(row.submittedAtUtc, now)}</span>
      ),
    },
    { title: "Action", kind: "action", render: (row) => <ExecutionAction target={row} /> },
  ];
}
