// The Members section: members and workers, and the containers that workers own.
import type { JSX } from "preact";
import type { ContainerInfo, MemberInfo } from "../../../protocol/results.ts";
import { callOperation } from "./api.ts";
import { Badge, Execution, Id, Tenant, Text } from "./components.tsx";
import { ActionButton } from "./dialog.tsx";
import type { Action } from "./dialog.tsx";
import { formatCount, formatQuantity, formatTimeSince, formatTimeUntil } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useSnapshot } from "./snapshot.ts";
import { PagedTable, usePaging } from "./table.tsx";
import type { Column } from "./table.tsx";
import { TenantInput } from "./tenant-input.tsx";
import { useViewContext } from "./view-context.ts";

const DEFAULT_DRAIN_REASON = "requested in the dashboard";

function createDrainAction(pool: string, { memberId, processId }: MemberInfo): Action {
  return {
    title: "Drain this member?",
    verb: "Drain member",
    isDangerous: true,
    subject: <Text value={processId} />,
    body: (
      <>
        <p>Its whole process finishes what it has, takes nothing more, and leaves. This cannot be undone.</p>
        <label>
          Reason, for the ledger
          <input name="reason" maxLength={1024} placeholder={DEFAULT_DRAIN_REASON} autocomplete="off" />
        </label>
      </>
    ),
    async run({ getField }) {
      await callOperation(pool, "drain", { memberId, reason: getField("reason").trim() || DEFAULT_DRAIN_REASON });
      return "The drain was requested. The process leaves when its work has ended.";
    },
  };
}

function formatAcceptedWork({ role, poolKey, pipelines, maxBatchSize, capacity }: MemberInfo): string {
  const containers = capacity === null ? "containers" : `up to ${formatQuantity(capacity, "container")}`;
  const executions = pipelines.map(({ name }) => name).join(", ") || "any pipeline";
  return [
    poolKey !== null && `key ${poolKey}`,
    maxBatchSize > 1 && `batches of ${formatCount(maxBatchSize)}`,
    role === "member" ? executions : containers,
  ]
    .filter(Boolean)
    .join(" · ");
}

function renderHeldWork({
  containerCount,
  tenantId,
  executionId,
  batchSize = 1,
}: MemberInfo): JSX.Element | string | false {
  if (containerCount !== null) return formatQuantity(containerCount, "container");
  return (
    executionId !== null && (
      <span class="line">
        <Execution tenantId={tenantId!} id={executionId} />
        {batchSize > 1 && <span class="note-inline"> and {formatCount(batchSize - 1)} more</span>}
      </span>
    )
  );
}

function createMemberColumns(pool: string, now: number): Column<MemberInfo>[] {
  return [
    { title: "Member", kind: "code", render: ({ memberId }) => <Id value={memberId} /> },
    {
      title: "Status",
      render: ({ status, drainReason }) => (
        <span class="line">
          <Badge kind={status} />
          <span class="note">{drainReason !== null && <Text value={drainReason} />}</span>
        </span>
      ),
    },
    { title: "Tenant", kind: "identifier", render: ({ tenantId }) => tenantId !== null && <Tenant id={tenantId} /> },
    { title: "Holds", kind: "identifier", render: renderHeldWork },
    { title: "Takes", kind: "fill note", render: (member) => <Text value={formatAcceptedWork(member)} /> },
    {
      title: "Labels",
      kind: "fill note",
      render: ({ labels }) => (
        <Text
          value={Object.entries(labels)
            .map((label) => label.join("="))
            .join(" ")}
        />
      ),
    },
    {
      title: "Lease left",
      kind: "number minor note",
      render: ({ leaseExpiresAtUtc }) => leaseExpiresAtUtc && formatTimeUntil(leaseExpiresAtUtc, now),
    },
    {
      title: "Heartbeat",
      kind: "number note",
      render: ({ lastHeartbeatAtUtc }) => lastHeartbeatAtUtc && `${formatTimeSince(lastHeartbeatAtUtc, now)} ago`,
    },
    {
      title: "Action",
      kind: "action",
      render: (member) =>
        member.status !== "draining" && (
          <ActionButton label="Drain" target={member.memberId} action={createDrainAction(pool, member)} />
        ),
    },
  ];
}

function createContainerColumns(now: number): Column<ContainerInfo>[] {
  return [
    { title: "Container", kind: "code", render: ({ containerId }) => <Id value={containerId} /> },
    { title: "Tenant", render: ({ tenantId }) => <Tenant id={tenantId} /> },
    { title: "Status", render: ({ status }) => <Badge kind={status} /> },
    { title: "Worker", kind: "code", render: ({ workerId }) => workerId !== null && <Id value={workerId} /> },
    {
      title: "Last failure",
      kind: "fill bad",
      render: ({ failures, error }) => error !== null && <Text value={`${formatCount(failures)}× ${error.message}`} />,
    },
    { title: "For", kind: "number minor note", render: ({ sinceUtc }) => formatTimeSince(sinceUtc, now) },
  ];
}

function MemberList(): JSX.Element {
  const { pool } = useViewContext();
  const paging = usePaging();
  const query = useSnapshot(["members"], { after: paging.after });
  const counts = query.data?.info.counts;
  const note = counts && `${formatQuantity(counts.members, "member")}, ${formatQuantity(counts.workers, "worker")}`;
  return (
    <Panel title="Members" note={note} query={query}>
      {({ members, time, info }) => (
        <PagedTable
          page={members}
          paging={paging}
          total={info.counts.members + info.counts.workers}
          columns={createMemberColumns(pool, time)}
          getKey={({ memberId, incarnation }) => `${memberId}\n${incarnation}`}
          empty={
            <>
              No process is registered, so nothing can run. <code>leasehold run</code> starts some.
            </>
          }
        />
      )}
    </Panel>
  );
}

function ContainerList(): JSX.Element {
  const { tenantId } = useViewContext().route;
  const paging = usePaging(tenantId);
  const query = useSnapshot(["containers"], { tenantId, after: paging.after });
  return (
    <Panel title="Containers" tools={<TenantInput label="Exact tenant id" />} query={query}>
      {({ containers, time, info, request }) => (
        <PagedTable
          page={containers}
          paging={paging}
          total={request.tenantId === undefined ? info.counts.containers : undefined}
          columns={createContainerColumns(time)}
          getKey={(container) => `${container.tenantId}\n${container.containerId}`}
          empty={request.tenantId === undefined ? "There are no containers." : "This tenant has no containers."}
        />
      )}
    </Panel>
  );
}

export function Members(): JSX.Element {
  return (
    <>
      <MemberList />
      <ContainerList />
    </>
  );
}
