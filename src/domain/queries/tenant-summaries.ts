// One page of the tenants that have unfinished work, schedules, containers, settings, a pause or recent member time.
// No index orders tenants by values that change with every grant, so a page scans all of them, in small steps.
import type { PoolState } from "../../../projections/pool-state.ts";
import { compareStrings, RankedList } from "../../platform/collections/ranked-list.ts";
import type { Rejection } from "../../protocol/errors.ts";
import { RawJson } from "../../protocol/json.ts";
import { DEFAULT_PAGE_ENTRIES } from "../../protocol/limits.ts";
import type { TenantSummary, TenantSummaryPage } from "../../protocol/monitoring.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { MemberTime } from "./member-time.ts";
import { BoundedList, formatIsoTime, INVALID_PAGE_CURSOR } from "./page.ts";

/** About 1 ms. */
const TENANTS_PER_STEP = 2_048;
const SUMMARIES_PER_STEP = 512;

interface SortKey {
  readonly value: number;
  readonly tenantId: string;
}

function compareSortKeys(a: SortKey, b: SortKey): number {
  return b.value - a.value || compareStrings(a.tenantId, b.tenantId);
}

/** The id is encoded, so that a cursor needs no quoting in a shell. */
function formatPageCursor({ value, tenantId }: SortKey): string {
  return `${value}:${Buffer.from(tenantId).toString("base64url")}`;
}

function parsePageCursor(cursor: string): SortKey | undefined {
  const [, value, encodedId] = /^(\d{1,16}):([\w-]+)$/.exec(cursor) ?? [];
  if (encodedId === undefined) return undefined;
  return { value: Number(value), tenantId: Buffer.from(encodedId, "base64url").toString() };
}

/** Copies, because the collections change between two steps. An id may be in several. */
function copyTenantIds({ footprints, queue, settings, throttling }: PoolState, memberTime: MemberTime): string[][] {
  return [
    [...footprints.listTenantIds()],
    [...queue.listTenantIds()],
    settings.tenantIds.toArray(),
    throttling.pausedTenantIds.toArray(),
    [...memberTime.msByTenant.keys()],
  ];
}

function summarizeTenant(state: PoolState, tenantId: string, memberTime: MemberTime): TenantSummary {
  const { settings, queue } = state;
  return {
    tenantId,
    isPaused: state.throttling.isPaused(tenantId),
    ...settings.getTenantSettings(tenantId),
    overrides: Object.keys(settings.tenantTable.get(tenantId)?.given ?? {}) as TenantSummary["overrides"],
    blockedBy: queue.getBlockReason(tenantId) ?? null,
    backlog: state.getWaitingCount(tenantId),
    backlogBytes: state.footprints.get(tenantId).contentBytes,
    queued: queue.getQueuedCount(tenantId),
    leased: queue.getLeasedCount(tenantId),
    memberMs: memberTime.msByTenant.get(tenantId) ?? 0,
  };
}

export function* buildTenantSummaryPage(
  state: PoolState,
  { search = "", order = "id", limit = DEFAULT_PAGE_ENTRIES, after }: Fields<"tenantSummaries">,
  memberTime: MemberTime,
  maxPageBytes: number,
): Generator<void, RawJson | Rejection> {
  const afterKey = after ? parsePageCursor(after) : undefined;
  if (after && afterKey === undefined) return INVALID_PAGE_CURSOR;
  const getSortValue = {
    id: () => 0,
    backlog: (tenantId: string) => state.getWaitingCount(tenantId),
    memberTime: (tenantId: string) => memberTime.msByTenant.get(tenantId) ?? 0,
  }[order];
  const lowerCaseSearch = search.toLowerCase();
  const seenIds = new Set<string>();
  /** One more than `limit`, which shows that there is a further page. */
  const firstKeys = new RankedList(compareSortKeys);
  let [matchCount, scannedCount] = [0, 0];
  for (const tenantIds of copyTenantIds(state, memberTime)) {
    for (const tenantId of tenantIds) {
      if (++scannedCount % TENANTS_PER_STEP === 0) yield;
      if (seenIds.has(tenantId)) continue;
      seenIds.add(tenantId);
      if (!tenantId.toLowerCase().includes(lowerCaseSearch)) continue;
      matchCount += 1;
      const key = { value: tenantId === search ? Number.MAX_SAFE_INTEGER : getSortValue(tenantId), tenantId };
      if (afterKey !== undefined && compareSortKeys(key, afterKey) <= 0) continue;
      if (firstKeys.size > limit && compareSortKeys(key, firstKeys.last()!) > 0) continue;
      firstKeys.add(key);
      if (firstKeys.size > limit + 1) firstKeys.delete(firstKeys.last()!);
    }
  }

  const keys = firstKeys.toArray();
  const entries = new BoundedList(maxPageBytes);
  for (const { tenantId } of keys.slice(0, limit)) {
    if (!entries.tryAdd(JSON.stringify(summarizeTenant(state, tenantId, memberTime)))) break;
    if (entries.size % SUMMARIES_PER_STEP === 0) yield;
  }
  const { sinceAt, asOf, totalMs } = memberTime;
  const fields: Omit<TenantSummaryPage, "entries"> = {
    next: entries.size < keys.length ? formatPageCursor(keys[entries.size - 1]!) : null,
    matchCount,
    tenantCount: seenIds.size,
    memberTime: { sinceUtc: formatIsoTime(sinceAt), asOfUtc: formatIsoTime(asOf), totalMs },
  };
  return new RawJson(`{"entries":${entries.toString()},${JSON.stringify(fields).slice(1)}`);
}
