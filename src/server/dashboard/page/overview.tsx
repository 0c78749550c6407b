// The Overview section: the pool's counts, one ring with the front of its queue, recent leases and usage.
import type { JSX } from "preact";
import { getColorClass } from "./colors.ts";
import { Link, selectSection } from "./components.tsx";
import { formatCount, formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import type { Query } from "./query.ts";
import { Ring } from "./ring.tsx";
import { useSnapshot } from "./snapshot.ts";
import type { LoadedSnapshot } from "./snapshot.ts";
import { Table } from "./table.tsx";
import { Timeline } from "./timeline.tsx";
import { Usage } from "./usage.tsx";
import { useViewContext } from "./view-context.ts";
import { createQueueColumns, getQueueRowKey } from "./work-columns.tsx";
import type { QueueRow } from "./work-columns.tsx";

const COUNT_LABELS = {
  queued: "Queued",
  leased: "Leased",
  scheduled: "Scheduled",
  held: "Held",
  waiting: "Waiting",
  members: "Members",
  containers: "Containers",
};
/** The queued rows are divided among the tenants. */
const QUEUED_ROWS = 9;
const LEASED_ROWS = 5;

type QueueFront = LoadedSnapshot<"rotation" | "queue">;

/** It shares its query with the ring, so that their numbers agree. */
function Counts({ query }: { query: Query<QueueFront> }): JSX.Element {
  const info = query.data?.info;
  return (
    <div class={`counts ${query.isStale || query.isLoading ? "is-stale" : ""}`}>
      {Object.entries(COUNT_LABELS).map(([name, label]) => {
        const count = info?.counts[name as keyof typeof COUNT_LABELS];
        const isProcessCount = name === "members" || name === "containers";
        return (
          <Link
            class={count ? undefined : "is-zero"}
            to={isProcessCount ? selectSection("members") : selectSection("work", { status: name })}
          >
            <span class="note">{label}</span> <b data-count={label}>{count === undefined ? "–" : formatCount(count)}</b>
          </Link>
        );
      })}
    </div>
  );
}

/** The front of each tenant's queue. In the queue's own order, the first tenant's backlog would hide all others. */
function selectRows({ queue, rotation: { seats, ringCount } }: QueueFront): QueueRow[] {
  const rowsPerTenant = Math.max(1, Math.floor(QUEUED_ROWS / seats.length));
  // Positions count within a route, so a ring's count is their total only if the pool key has no other ring.
  const queuedRows = seats.flatMap(({ first, queued }) =>
    first.slice(0, rowsPerTenant).map((entry) => ({ ...entry, queuedCount: ringCount === 1 ? queued : undefined })),
  );
  const leasedRows = queue.entries.filter(({ leasedOnMemberId }) => leasedOnMemberId !== null);
  // An execution that is granted between the two queries is in both.
  const leasedKeys = new Set(leasedRows.map(getQueueRowKey));
  return [...leasedRows, ...queuedRows.filter((row) => !leasedKeys.has(getQueueRowKey(row))).slice(0, QUEUED_ROWS)];
}

function Front({ query }: { query: Query<QueueFront> }): JSX.Element {
  const rows = query.data === undefined ? [] : selectRows(query.data);
  const { queued = 0, leased = 0 } = query.data?.info.counts ?? {};
  const partial = queued + leased > rows.length && (
    <>
      {formatCount(rows.length)} of {formatQuantity(queued + leased, "queued or running execution")}.{" "}
      <Link to={selectSection("work")}>Show the queue</Link>
    </>
  );
  return (
    <Panel title="Work" note="running, then the front of the ring" query={query} partial={partial}>
      {({ time }) => (
        <Table
          rows={rows}
          columns={createQueueColumns(time)}
          getKey={getQueueRowKey}
          empty={queued + leased === 0 ? "Nothing is queued or running." : "This ring has no work."}
        />
      )}
    </Panel>
  );
}

export function Overview(): JSX.Element {
  const { poolKey, kindId } = useViewContext().route;
  const query = useSnapshot(["rotation", "queue"], { poolKey, kindId, limit: LEASED_ROWS });
  // Assign colors in name order, so that they do not depend on the ring order at the first load.
  query.data?.rotation.seats
    .map(({ tenantId }) => tenantId)
    .sort()
    .forEach(getColorClass);
  return (
    <>
      <Counts query={query} />
      <div class="with-sidebar">
        <div class="stack">
          <Ring query={query} />
          <Usage />
        </div>
        <div class="stack">
          <Timeline />
          <Front query={query} />
        </div>
      </div>
    </>
  );
}
