// The State section: the instances that have state or a pause, or the state of the selected one.
import type { JSX } from "preact";
import type { InstanceInfo } from "../../../protocol/monitoring.ts";
import type { PausedInstance } from "../../../protocol/results.ts";
import { Badge, Execution, Id, Link, Tenant } from "./components.tsx";
import { formatTimeSince } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useOperation, useResponseTime } from "./query.ts";
import { PagedTable, usePaging } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { InstanceState, STATE_INTERVAL_MS } from "./instance-state.tsx";
import type { InstanceRef } from "./instance-state.tsx";
import { PauseButton } from "./pause-button.tsx";
import { TenantInput } from "./tenant-input.tsx";

const PAGE_SIZE = 25;

const getInstanceKey = ({ tenantId, instance }: InstanceRef): string => `${tenantId}\n${instance}`;

const NAME_COLUMNS: Column<InstanceRef>[] = [
  {
    title: "Instance",
    kind: "name",
    render: ({ tenantId, instance }) => (
      <Link class="link" aria-label={instance} to={{ tenantId, instance }}>
        <Id value={instance} />
      </Link>
    ),
  },
  { title: "Tenant", render: ({ tenantId }) => <Tenant id={tenantId} /> },
];

function renderStatus({ tenantId, isPaused, ownerExecutionId }: InstanceInfo): JSX.Element | null {
  if (!isPaused && ownerExecutionId === null) return null;
  return (
    <span class="line">
      {isPaused && <Badge kind="warning">paused</Badge>}
      {ownerExecutionId !== null && (
        <>
          <span class="note">owned by</span> <Execution tenantId={tenantId} id={ownerExecutionId} />
        </>
      )}
    </span>
  );
}

function renderPauseButton({ tenantId, instance }: InstanceRef, isPaused: boolean): JSX.Element {
  return <PauseButton target={{ tenantId, instance }} isPaused={isPaused} />;
}

function InstanceList({ tenantId }: { tenantId: string | undefined }): JSX.Element {
  const paging = usePaging(tenantId);
  const fields = { tenantId, limit: PAGE_SIZE, after: paging.after };
  const columns: Column<InstanceInfo>[] = [
    ...NAME_COLUMNS,
    { title: "Status", kind: "fill", render: renderStatus },
    { title: "Actions", kind: "action", render: (row) => renderPauseButton(row, row.isPaused) },
  ];
  return (
    <Panel
      title="Instances with state"
      note={tenantId === undefined ? "of all tenants" : "of one tenant"}
      query={useOperation("instances", fields, { intervalMs: STATE_INTERVAL_MS })}
      tools={<TenantInput label="Exact tenant id" />}
    >
      {(page) => (
        <PagedTable
          page={page}
          paging={paging}
          columns={columns}
          getKey={getInstanceKey}
          empty={
            tenantId === undefined ? "No instance has state." : "No instance with exactly this tenant id has state."
          }
        />
      )}
    </Panel>
  );
}

function PausedInstances({ tenantId }: { tenantId: string | undefined }): JSX.Element {
  const paging = usePaging(tenantId);
  const query = useOperation("pausedInstances", { tenantId, limit: PAGE_SIZE, after: paging.after });
  const now = useResponseTime(query);
  const columns: Column<PausedInstance>[] = [
    ...NAME_COLUMNS,
    { title: "Paused for", kind: "fill", render: ({ pausedAtUtc }) => formatTimeSince(pausedAtUtc, now) },
    { title: "Actions", kind: "action", render: (row) => renderPauseButton(row, true) },
  ];
  return (
    <Panel title="Paused instances" note={tenantId === undefined ? "of all tenants" : "of one tenant"} query={query}>
      {(page) => (
        <PagedTable
          page={page}
          paging={paging}
          columns={columns}
          getKey={getInstanceKey}
          empty={tenantId === undefined ? "No instance is paused." : "No instance of this tenant is paused."}
        />
      )}
    </Panel>
  );
}

export function StateSection(): JSX.Element {
  const { tenantId, instance } = useViewContext().route;
  if (tenantId !== undefined && instance !== undefined)
    return <InstanceState key={getInstanceKey({ tenantId, instance })} tenantId={tenantId} instance={instance} />;
  return (
    <>
      <InstanceList tenantId={tenantId} />
      <PausedInstances tenantId={tenantId} />
    </>
  );
}
