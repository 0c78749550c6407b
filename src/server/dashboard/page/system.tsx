// The System section: the controllers, and the pool's disk use, retention and erasures.
import type { ComponentChildren, JSX } from "preact";
import type { DiskUse, StorageInfo } from "../../../protocol/monitoring.ts";
import { formatMaintenanceProgress } from "../../../protocol/maintenance-progress.ts";
import type { ErasureInfo } from "../../../protocol/results.ts";
import { Badge, Tenant } from "./components.tsx";
import { formatCount, formatDateTime, formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import { ProjectionLag } from "./projection-lag.tsx";
import { useOperation } from "./query.ts";
import { Table } from "./table.tsx";
import type { Column } from "./table.tsx";
import { Controllers } from "./controllers.tsx";
import { formatBytes, formatPeriod } from "./format-units.ts";

const ERASURE_BADGES = {
  stopping: ["warning", "stopping its work"],
  removing: ["warning", "removing its content"],
  manual_step_due: ["bad", "manual step due"],
  erased: ["good", "erased"],
} as const;

function Fact({ name, value, children }: { name: string; value: string; children?: ComponentChildren }): JSX.Element {
  return (
    <div>
      <dt>{name}</dt>
      <dd>{value}</dd>
      <dd class="note">{children}</dd>
    </div>
  );
}

function DiskFact({ name, scope, diskUse }: { name: string; scope: string; diskUse: DiskUse | null }): JSX.Element {
  if (diskUse === null)
    return (
      <Fact name={name} value="not known">
        This kind of store does not report its size.
      </Fact>
    );
  const { bytes, freeBytes } = diskUse;
  return (
    <Fact name={name} value={formatBytes(bytes)}>
      {scope}; {freeBytes === null ? "free space is not known" : `${formatBytes(freeBytes)} free`}
    </Fact>
  );
}

function renderDiskUse({ ledger, projections, snapshot, position }: StorageInfo): JSX.Element {
  return (
    <dl class="facts">
      <DiskFact name="Ledger" scope="All pools together" diskUse={ledger} />
      <DiskFact name="Projections" scope="This pool, on its leader" diskUse={projections} />
      <Fact name="Last snapshot" value={snapshot === null ? "none yet" : formatBytes(snapshot.bytes)}>
        {snapshot && `Uncompressed; at event ${formatCount(snapshot.position)} of ${formatCount(position)}`}
      </Fact>
    </dl>
  );
}

function renderRetention(storage: StorageInfo): JSX.Element {
  const { retentionMs, contentRetentionMs, trimmedThrough, pendingRemovalCount, progress, problem } = storage;
  const formatLimit = (periodMs: number | null): string => (periodMs === null ? "no limit" : formatPeriod(periodMs));
  const contentLimitMs = Math.min(retentionMs ?? Infinity, contentRetentionMs ?? Infinity);
  const isIdle = progress === null && pendingRemovalCount === 0;
  return (
    <dl class="facts">
      <Fact name="History" value={formatLimit(retentionMs)}>
        {formatQuantity(storage.position - trimmedThrough, "event")} since {formatDateTime(storage.historySinceUtc)}
      </Fact>
      <Fact name="Content of finished work" value={formatLimit(contentLimitMs < Infinity ? contentLimitMs : null)}>
        Since {formatDateTime(storage.contentSinceUtc)}
        {storage.erasureCount > 0 && ", except for erasures"}
      </Fact>
      <Fact name="Maintenance" value={problem === null ? (isIdle ? "idle" : "in progress") : "failing"}>
        {pendingRemovalCount > 0 && <p>{formatQuantity(pendingRemovalCount, "removal")} recorded and not complete</p>}
        {progress && <p>{formatMaintenanceProgress(progress)}</p>}
        {problem && <p class="bad">The last attempt failed, and is retried: {problem}</p>}
      </Fact>
    </dl>
  );
}

function describeErasure({ status, waitingExecutions, progress, problem, manualStep, removed }: ErasureInfo): string {
  if (status === "stopping") return `${formatQuantity(waitingExecutions, "execution")} left to cancel`;
  if (problem !== null) return `retrying after a failure: ${problem}`;
  if (status === "removing") return progress === null ? "waiting for the leader" : formatMaintenanceProgress(progress);
  return manualStep ?? `its content is gone; ${formatQuantity(removed.executions, "execution")} cancelled`;
}

const ERASURE_COLUMNS: Column<ErasureInfo>[] = [
  { title: "Tenant", render: ({ tenantId }) => <Tenant id={tenantId} /> },
  {
    title: "Status",
    render: ({ status }) => <Badge kind={ERASURE_BADGES[status][0]}>{ERASURE_BADGES[status][1]}</Badge>,
  },
  { title: "Requested", render: ({ requestedAtUtc }) => formatDateTime(requestedAtUtc) },
  { title: "Details", kind: "fill", render: (erasure) => <span class="wrapped">{describeErasure(erasure)}</span> },
];

export function SystemSection(): JSX.Element {
  const query = useOperation("storage", {});
  const { erasures = [], erasureCount = 0 } = query.data ?? {};
  return (
    <>
      <Controllers />
      <div class="columns">
        <Panel title="Disk use" query={query}>
          {renderDiskUse}
        </Panel>
        <Panel title="Retention" query={query}>
          {renderRetention}
        </Panel>
        <ProjectionLag />
      </div>
      <Panel
        title="Erasures"
        query={query}
        partial={
          erasureCount > erasures.length &&
          `${erasures.length} of ${formatCount(erasureCount)} are shown: unfinished ones first, and then the newest.`
        }
      >
        {() => (
          <Table
            rows={erasures}
            columns={ERASURE_COLUMNS}
            getKey={(each) => each.tenantId}
            empty="No tenant has been erased."
          />
        )}
      </Panel>
    </>
  );
}
