// The tenants that held members longest.
import type { JSX } from "preact";
import type { TenantUsage } from "../types.ts";
import { getColorClass } from "./colors.ts";
import { Empty, Tenant } from "./components.tsx";
import { formatCount, formatDateTime, formatDuration, formatQuantity } from "./format.ts";
import { Panel } from "./panel.tsx";
import { useSnapshot } from "./snapshot.ts";

const INTERVAL_MS = 2_000;
/** The summary of very many tenants is cached. Above this age, the panel states its time. */
const MAX_UNSTATED_AGE_MS = 5_000;

const getTotalMs = ({ heldMs, runningMs }: TenantUsage): number => heldMs + runningMs;

function formatDetails({ leases, waitedMs, runningCount }: TenantUsage): string {
  return [
    runningCount > 0 && `${formatCount(runningCount)} running`,
    leases > 0 && `${formatCount(leases)} ended · mean wait ${formatDuration(waitedMs / leases)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

export function Usage(): JSX.Element {
  const query = useSnapshot(["usage"], {}, INTERVAL_MS);
  const { usage, time = 0 } = query.data ?? {};
  const partial =
    usage &&
    [
      usage.tenantCount > usage.top.length &&
        `The first ${usage.top.length} of ${formatQuantity(usage.tenantCount, "tenant")}.`,
      time - usage.until > MAX_UNSTATED_AGE_MS && `As of ${formatDateTime(usage.until)}.`,
    ]
      .filter(Boolean)
      .join(" ");
  return (
    <Panel title="Usage" note="lease time in 24 hours" query={query} partial={partial}>
      {() => {
        if (!usage) return <Empty>This controller’s stored projections are not up to date yet.</Empty>;
        if (usage.top.length === 0) return <Empty>No tenant has held a member in this time.</Empty>;
        const longestMs = Math.max(1, getTotalMs(usage.top[0]!));
        return (
          <ul class="usage">
            {usage.top.map((each) => (
              <li key={each.tenantId} class={getColorClass(each.tenantId)}>
                <Tenant id={each.tenantId} />
                <b>{formatDuration(getTotalMs(each))}</b>
                <span
                  class="meter"
                  title={`Reported working time: ${formatDuration(each.workMs)}`}
                  style={{ width: `${(100 * getTotalMs(each)) / longestMs}%` }}
                >
                  <span style={{ width: `${Math.min(100, (100 * each.workMs) / Math.max(1, getTotalMs(each)))}%` }} />
                </span>
                <span class="note">{formatDetails(each)}</span>
              </li>
            ))}
          </ul>
        );
      }}
    </Panel>
  );
}
