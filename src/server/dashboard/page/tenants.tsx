// The Tenants section: the pool's default limits, and each tenant's backlog, share of member time and limits.
import type { JSX } from "preact";
import type { TenantOrder, TenantSummary } from "../../../protocol/monitoring.ts";
import { getColorClass } from "./colors.ts";
import { Badge, Choice, Tenant, Text } from "./components.tsx";
import { BLOCK_REASON_LABELS, formatCount, formatDuration, formatQuantity, formatTime } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useOperation } from "./query.ts";
import { navigate } from "./route.ts";
import { PagedTable, usePaging } from "./table.tsx";
import type { Column } from "./table.tsx";
import { useViewContext } from "./view-context.ts";
import { formatBytes, formatMinute, formatPercent, formatRateLimit } from "./format-units.ts";
import { LimitsButton } from "./limits-form.tsx";
import { PauseButton } from "./pause-button.tsx";
import { TenantInput } from "./tenant-input.tsx";

const PAGE_SIZE = 25;
const ORDERS: Record<string, TenantOrder> = { Backlog: "backlog", "Member time": "memberTime", Id: "id" };
const LIMIT_LABELS: Record<TenantSummary["overrides"][number], (tenant: TenantSummary) => string> = {
  weight: ({ weight }) => `weight ${formatCount(weight)}`,
  maxConcurrent: ({ maxConcurrent }) => `${formatCount(maxConcurrent!)} concurrent`,
  rateLimit: ({ rateLimit }) => formatRateLimit(rateLimit),
  maxQueued: ({ maxQueued }) => `backlog ${formatCount(maxQueued)}`,
  maxQueuedBytes: ({ maxQueuedBytes }) => `backlog ${formatBytes(maxQueuedBytes)}`,
  poolKeys: ({ poolKeys }) => formatQuantity(poolKeys.length, "pool key"),
};

function renderStatus({
  blockedBy,
  backlog,
  backlogBytes,
  maxQueued,
  maxQueuedBytes,
}: TenantSummary): JSX.Element | null {
  const isFull = backlog >= maxQueued || backlogBytes >= maxQueuedBytes;
  if (blockedBy === null && !isFull) return null;
  return (
    <span class="badges">
      {blockedBy !== null && <Badge kind="warning">{BLOCK_REASON_LABELS[blockedBy]}</Badge>}
      {isFull && <Badge kind="bad">backlog full</Badge>}
    </span>
  );
}

function renderLimits(tenant: TenantSummary): JSX.Element {
  const { overrides } = tenant;
  if (overrides.length === 0) return <span class="note">default</span>;
  const labels = Object.entries(LIMIT_LABELS).filter(([name]) => overrides.some((each) => each === name));
  return <span class="wrapped">{labels.map(([, format]) => format(tenant)).join(" · ")}</span>;
}

function createColumns(totalMs: number): Column<TenantSummary>[] {
  return [
    { title: "Tenant", render: ({ tenantId }) => <Tenant id={tenantId} /> },
    {
      title: "Backlog",
      kind: "number",
      render: ({ backlog, queued, backlogBytes }) => (
        <span title={`${formatCount(queued)} queued; ${formatBytes(backlogBytes)} of content`}>
          {formatCount(backlog)}
        </span>
      ),
    },
    { title: "Running", kind: "number", render: ({ leased }) => formatCount(leased) },
    {
      title: "Member time",
      render: ({ tenantId, memberMs }) =>
        memberMs === 0 ? (
          <span class="share note">none</span>
        ) : (
          <span class={`share ${getColorClass(tenantId)}`}>
            <b>{formatPercent(memberMs / totalMs)}</b>
            <span class="meter">
              <span style={{ width: `${(100 * memberMs) / totalMs}%` }} />
            </span>
            <span class="note">{formatDuration(memberMs)}</span>
          </span>
        ),
    },
    { title: "Limits", kind: "fill", render: renderLimits },
    { title: "Status", render: renderStatus },
    {
      title: "Actions",
      kind: "action",
      render: (tenant) => (
        <>
          <LimitsButton
            label="Limits"
            tenantId={tenant.tenantId}
            limits={Object.fromEntries(tenant.overrides.map((name) => [name, tenant[name]]))}
          />
          <PauseButton target={{ tenantId: tenant.tenantId }} isPaused={tenant.isPaused} />
        </>
      ),
    },
  ];
}

function PoolDefaults(): JSX.Element {
  const query = useOperation("pool", {});
  const info = query.data;
  return (
    <Panel
      title="Pool"
      note={info && `${info.settings.scheduling} scheduling, with these default limits for each tenant`}
      query={query}
      tools={
        info && (
          <span>
            <LimitsButton label="Edit defaults" limits={info.tenantDefaults} />
            <PauseButton target={{}} isPaused={info.isPaused} />
          </span>
        )
      }
    >
      {({ tenantDefaults: { weight, maxConcurrent, rateLimit, maxQueued, maxQueuedBytes } }) => (
        <dl class="figures">
          {Object.entries({
            Weight: formatCount(weight),
            "Concurrent leases": maxConcurrent === null ? "no limit" : formatCount(maxConcurrent),
            "Rate limit": formatRateLimit(rateLimit),
            Backlog: `${formatCount(maxQueued)} or ${formatBytes(maxQueuedBytes)}`,
          }).map(([name, value]) => (
            <div>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ))}
        </dl>
      )}
    </Panel>
  );
}

function TenantList(): JSX.Element {
  const { route } = useViewContext();
  const order = Object.values(ORDERS).find((each) => each === route.order) ?? "backlog";
  const search = route.tenantId;
  const paging = usePaging([search, order]);
  const query = useOperation("tenantSummaries", { search, order, limit: PAGE_SIZE, after: paging.after });
  const { data, isLoading } = query;
  // An exact match would be the first entry.
  const isSearchUnlisted =
    search !== undefined && !isLoading && paging.after === undefined && data?.entries[0]?.tenantId !== search;
  return (
    <Panel
      title="Tenants"
      note={
        data &&
        (data.matchCount === data.tenantCount
          ? formatQuantity(data.tenantCount, "tenant")
          : `${formatCount(data.matchCount)} of ${formatCount(data.tenantCount)} match`)
      }
      query={query}
      tools={
        <>
          <TenantInput label="Search tenants" />
          <Choice label="Order" options={ORDERS} value={order} onChoose={(each) => navigate({ order: each })} />
        </>
      }
      partial={
        data &&
        `Member time is from ${formatMinute(data.memberTime.sinceUtc)} to ${formatTime(data.memberTime.asOfUtc)}. ` +
          "A tenant without any is listed only if it has work, a schedule, a container, its own limits or a pause."
      }
    >
      {(page) => (
        <>
          <PagedTable
            page={page}
            paging={paging}
            total={page.matchCount}
            columns={createColumns(page.memberTime.totalMs)}
            getKey={({ tenantId }) => tenantId}
            empty={page.tenantCount === 0 ? "No tenant is active." : "No active tenant matches the search."}
          />
          {isSearchUnlisted && (
            <p class="unlisted-tenant">
              <span class="note">No active tenant has exactly this id:</span>
              <Text value={search} />
              <span>
                <LimitsButton label="Limits" tenantId={search} limits={{}} />
                <PauseButton target={{ tenantId: search }} isPaused={false} />
              </span>
            </p>
          )}
        </>
      )}
    </Panel>
  );
}

export function TenantsSection(): JSX.Element {
  return (
    <>
      <PoolDefaults />
      <TenantList />
    </>
  );
}
