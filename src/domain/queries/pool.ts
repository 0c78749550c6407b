import type { PoolState } from "../../../projections/pool-state.ts";
import { compareStrings } from "../../platform/collections/ranked-list.ts";
import type { PoolInfo, TenantInfo } from "../../protocol/results.ts";
import { findRankAfter } from "./page.ts";
import type { PageEntry } from "./page.ts";

export function getRemovedPositions({
  retention,
}: PoolState): Pick<PoolInfo, "trimmedThrough" | "contentExpiredThrough"> {
  const { startPosition, expiredPosition } = retention;
  return { trimmedThrough: startPosition, contentExpiredThrough: Math.max(startPosition, expiredPosition) };
}

export function getPoolInfo(pool: string, state: PoolState): PoolInfo {
  const { scheduled, held, queued, leased, waiting } = state.executions.counts;
  const processes = [...state.members.listProcesses()];
  return {
    pool,
    ledgerId: state.settings.ledgerId,
    position: state.progress.position,
    ...getRemovedPositions(state),
    controllerId: state.settings.election?.controllerId ?? null,
    isPaused: state.throttling.isPaused(null),
    settings: state.settings.pool,
    tenantDefaults: state.settings.tenantDefaults,
    counts: {
      scheduled,
      held,
      queued,
      leased,
      waiting,
      members: processes.reduce((sum, { slots }) => sum + slots.length, 0),
      workers: processes.filter(({ slots }) => slots.length === 0).length,
      containers: state.containers.table.size,
    },
  };
}

/** The tenants that are paused or have settings of their own, by id. */
export function* listTenantEntries({ settings, throttling }: PoolState, after?: string | null): Generator<PageEntry> {
  const lists = [settings.tenantIds, throttling.pausedTenantIds];
  const findNextId = (previous: string): string | undefined =>
    lists.flatMap((ids) => ids.at(findRankAfter(ids, String, previous)) ?? []).sort(compareStrings)[0];
  for (let tenantId = findNextId(after ?? ""); tenantId !== undefined; tenantId = findNextId(tenantId)) {
    const isPaused = throttling.isPaused(tenantId);
    const info: TenantInfo = { tenantId, isPaused, ...settings.getTenantSettings(tenantId) };
    yield [tenantId, JSON.stringify(info)];
  }
}
