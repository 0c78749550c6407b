// `tenant list`, `state instances`, `pool activity` and `pool storage`.
import { Option } from "commander";
import type { Command } from "commander";
import { formatMaintenanceProgress } from "../../protocol/maintenance-progress.ts";
import { activityRange, tenantOrder } from "../../protocol/monitoring.ts";
import type { DiskUse, TenantOrder } from "../../protocol/monitoring.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags, TenantFlags } from "../common/connection.ts";
import { addCommand, addReadOptions } from "../common/options.ts";
import { printFields, printJson, printLine, printTable } from "../common/output.ts";
import { addPagingOptions, printPage, readPages } from "../common/paging.ts";
import type { PagingFlags } from "../common/paging.ts";
import { formatDuration, formatRateLimit } from "../common/values.ts";

interface TenantListFlags extends PoolFlags, PagingFlags {
  readonly search?: string;
  readonly order: TenantOrder;
}

async function listTenants(pool: Pool, flags: TenantListFlags): Promise<void> {
  const page = await readPages(flags, async (paging) => {
    const { entries, next, memberTime } = await pool.tenantSummaries({
      search: flags.search,
      order: flags.order,
      ...paging,
    });
    const { totalMs } = memberTime;
    return { entries: entries.map((entry) => ({ ...entry, share: totalMs ? entry.memberMs / totalMs : null })), next };
  });
  printPage(flags, page, {
    TENANT: ({ tenantId }) => tenantId,
    BACKLOG: ({ backlog }) => backlog,
    LEASED: ({ leased }) => leased,
    "MEMBER TIME": ({ share }) => (share === null ? null : `${(100 * share).toFixed(1)}%`),
    WEIGHT: ({ weight }) => weight,
    "MAX CONCURRENT": ({ maxConcurrent }) => maxConcurrent,
    "MAX QUEUED": ({ maxQueued }) => maxQueued,
    "RATE LIMIT": ({ rateLimit }) => rateLimit && formatRateLimit(rateLimit),
    "BLOCKED BY": ({ blockedBy }) => blockedBy,
  });
}

async function listInstances(pool: Pool, flags: TenantFlags & PagingFlags): Promise<void> {
  printPage(flags, await readPages(flags, (paging) => pool.instances({ tenantId: flags.tenant, ...paging })), {
    TENANT: ({ tenantId }) => tenantId,
    INSTANCE: ({ instance }) => instance,
    PAUSED: ({ isPaused }) => (isPaused ? "yes" : null),
    OWNER: ({ ownerExecutionId }) => ownerExecutionId,
  });
}

async function showActivity(pool: Pool, { range, json }: PoolFlags & Fields<"activity">): Promise<void> {
  const activity = await pool.activity({ range });
  if (json) return printJson(activity);
  printTable(activity.buckets, {
    START: ({ startUtc }) => startUtc,
    "COVERED (s)": ({ coveredMs }) => Math.round(coveredMs / 1_000),
    SUBMITTED: ({ submitted }) => submitted,
    STARTED: ({ started }) => started,
    COMPLETED: ({ completed }) => completed,
    FAILED: ({ failed }) => failed,
    RETRIED: ({ retried }) => retried,
    CANCELLED: ({ cancelled }) => cancelled,
    "MEAN WAIT (ms)": ({ started, waitedMs }) => (started === 0 ? null : Math.round(waitedMs / started)),
    "MAX WAIT (ms)": ({ started, maxWaitedMs }) => (started === 0 ? null : maxWaitedMs),
  });
}

function formatDiskUse(diskUse: DiskUse | null): string {
  if (diskUse === null) return "size not known";
  const formatMegabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(1)} MB`;
  const { bytes, freeBytes } = diskUse;
  return formatMegabytes(bytes) + (freeBytes === null ? "" : `; ${formatMegabytes(freeBytes)} free`);
}

async function showStorage(pool: Pool, { json }: PoolFlags): Promise<void> {
  const storage = await pool.storage();
  if (json) return printJson(storage);
  const formatRetention = (periodMs: number | null, sinceUtc: string): string =>
    `retained since ${sinceUtc}; ${periodMs === null ? "no limit" : `limit ${formatDuration(periodMs)}`}`;
  printFields({
    "ledger, all pools": formatDiskUse(storage.ledger),
    projections: formatDiskUse(storage.projections),
    history: formatRetention(storage.retentionMs, storage.historySinceUtc),
    content: formatRetention(storage.contentRetentionMs, storage.contentSinceUtc),
    "pending removals": storage.pendingRemovalCount,
    maintenance: storage.progress && formatMaintenanceProgress(storage.progress),
    problem: storage.problem,
  });
  if (storage.erasures.length === 0) return;
  printLine("");
  printTable(storage.erasures, {
    ERASURE: ({ tenantId }) => tenantId,
    REQUESTED: ({ requestedAtUtc }) => requestedAtUtc,
    STATUS: ({ status }) => status,
  });
}

export function addTenantList(tenant: Command): void {
  const command = addCommand(tenant, "list", "list the tenants with their backlog, share of member time and limits")
    .option("--search <text>", "only tenants whose id contains this, in any case")
    .addOption(new Option("--order <column>", "the sort order").choices(tenantOrder.options).default("id"));
  addReadOptions(addPagingOptions(command), "tenant list --pool etl --order backlog --limit 10");
  command.action(createPoolAction(listTenants));
}

export function addInstanceList(state: Command): void {
  const command = addCommand(state, "instances", "list the instances that have state", "tenant");
  addReadOptions(addPagingOptions(command), "state instances --pool etl --tenant acme");
  command.action(createPoolAction(listInstances));
}

export function addPoolMonitoring(group: Command): void {
  const activity = addCommand(group, "activity", "count a pool's submits, grants and outcomes over time").addOption(
    new Option("--range <length>", "the last hour or day").choices(activityRange.options).default("hour"),
  );
  addReadOptions(activity, "pool activity --pool etl --range day").action(createPoolAction(showActivity));

  const storage = addCommand(group, "storage", "show a pool's disk use, what it retains, and its removals");
  addReadOptions(storage, "pool storage --pool etl").action(createPoolAction(showStorage));
}
