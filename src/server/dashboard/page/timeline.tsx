// The timeline of each member's leases.
import type { JSX } from "preact";
import type { LeaseInterval } from "../types.ts";
import { getColorClass } from "./colors.ts";
import { Choice, Empty, Id, selectExecution, Tenant } from "./components.tsx";
import { formatCount, formatQuantity, formatDuration, formatPreciseTime, formatTime } from "./format.ts";
import { Panel } from "./panel.tsx";
import { navigate } from "./route.ts";
import { useSnapshot } from "./snapshot.ts";
import type { LoadedSnapshot } from "./snapshot.ts";
import { useViewContext } from "./view-context.ts";

const SPANS = { "10 s": "10000", "1 min": undefined, "10 min": "600000", "1 h": "3600000" };
const MAX_ROWS = 128;
const MAX_LEGEND = 10;
const TICKS = [0, 0.25, 0.5, 0.75, 1];
const FAILURE_OUTCOMES = new Set<string | null>(["failed", "expired", "lost"]);

type TimelineSnapshot = LoadedSnapshot<"timeline" | "members">;
type Row = [memberId: string, bars: LeaseInterval[]];

function groupByMember({ timeline, members }: TimelineSnapshot): Row[] {
  const barsByMember = Map.groupBy(timeline.bars, ({ memberId }) => memberId);
  // A member that is not listed may hold a lease from before the timeline, so its row could be incomplete.
  const rows = members.next === null ? barsByMember : new Map<string, LeaseInterval[]>();
  for (const { memberId, role, token, tenantId, executionId } of members.entries) {
    if (role !== "member") continue;
    const bars = barsByMember.get(memberId) ?? [];
    rows.set(memberId, bars);
    if (token === null || executionId === null || bars.some((bar) => bar.token === token)) continue;
    // Granted before the timeline begins, or as a further lease of a batch.
    const start = bars.at(-1)?.end ?? -Infinity;
    bars.push({ token, memberId, tenantId: tenantId!, executionId, start, end: null, outcome: null });
  }
  return [...rows].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
}

function formatOmissions({ timeline, members, info }: TimelineSnapshot, rows: readonly Row[]): string {
  const memberCount = members.next === null ? rows.length : info.counts.members;
  const shownCount = Math.min(rows.length, MAX_ROWS);
  return [
    timeline.isCut && `There were so many leases that only ${formatDuration(timeline.to - timeline.from)} is shown.`,
    memberCount > shownCount && `${formatCount(shownCount)} of ${formatQuantity(memberCount, "member")} are shown.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/** A row is one tab stop, and the arrow keys move between its leases. */
function moveFocus(event: KeyboardEvent): void {
  const { previousElementSibling, nextElementSibling } = event.target as HTMLElement;
  const neighbour = { ArrowLeft: previousElementSibling, ArrowRight: nextElementSibling }[event.key];
  (neighbour as HTMLElement | null | undefined)?.focus();
}

function Tracks({ snapshot, rows }: { snapshot: TimelineSnapshot; rows: readonly Row[] }): JSX.Element {
  const { route } = useViewContext();
  const { from, to } = snapshot.timeline;
  const tenants = [...new Set(rows.flatMap(([, bars]) => bars.map(({ tenantId }) => tenantId)))].sort();
  const toPercent = (time: number): number => (100 * (Math.max(from, time) - from)) / (to - from);

  const renderBar = (
    { token, tenantId, executionId, start, end, outcome }: LeaseInterval,
    index: number,
    all: LeaseInterval[],
  ): JSX.Element => {
    const title = `${tenantId} / ${executionId}: ${end === null ? "running" : `${outcome} after ${formatDuration(end - start)}`}`;
    const isOpen = executionId === route.storyExecutionId && tenantId === route.storyTenantId;
    return (
      <button
        key={token}
        class={`bar ${getColorClass(tenantId)} ${FAILURE_OUTCOMES.has(outcome) ? "is-bad" : ""} ${isOpen ? "is-open" : ""}`}
        style={{ right: `${100 - toPercent(end ?? to)}%`, width: `${toPercent(end ?? to) - toPercent(start)}%` }}
        title={title}
        tabIndex={index === all.length - 1 ? 0 : -1}
        onClick={() => navigate(selectExecution(tenantId, executionId))}
      />
    );
  };

  if (rows.length === 0) return <Empty>No member is registered, and no lease ended in this time.</Empty>;
  return (
    <>
      <div class="timeline">
        {rows.slice(0, MAX_ROWS).map(([memberId, bars]) => (
          <div key={memberId} class="timeline-row">
            <span class="code note">
              <Id value={memberId} />
            </span>
            <div class="track" role="toolbar" aria-label={`Leases of ${memberId}`} onKeyDown={moveFocus}>
              {bars.map(renderBar)}
            </div>
          </div>
        ))}
      </div>
      <div class="axis note" aria-hidden="true">
        {TICKS.map((tick) => (
          <span>{(to - from < 5_000 ? formatPreciseTime : formatTime)(from + tick * (to - from))}</span>
        ))}
      </div>
      <footer class="legend">
        {tenants.slice(0, MAX_LEGEND).map((id) => (
          <Tenant key={id} id={id} />
        ))}
        {tenants.length > MAX_LEGEND && <span class="note">and {formatCount(tenants.length - MAX_LEGEND)} more</span>}
        <span class="bad-key note">failed, expired or lost</span>
      </footer>
    </>
  );
}

export function Timeline(): JSX.Element {
  const { spanMs } = useViewContext().route;
  const query = useSnapshot(["timeline", "members"], { spanMs: Number(spanMs) || undefined, limit: MAX_ROWS });
  const rows = query.data === undefined ? [] : groupByMember(query.data);
  return (
    <Panel
      title="Leases"
      note="who held each member"
      tools={
        <Choice label="How far back" options={SPANS} value={spanMs} onChoose={(value) => navigate({ spanMs: value })} />
      }
      query={query}
      partial={query.data && formatOmissions(query.data, rows)}
    >
      {(snapshot) => <Tracks snapshot={snapshot} rows={rows} />}
    </Panel>
  );
}
