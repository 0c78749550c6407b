import type { Command } from "commander";
import type { Pool } from "../../sdk/client/pool.ts";
import type { PoolInfo } from "../../protocol/results.ts";
import { addWriteOptions, addReadOptions, addExamples, addCommand } from "../common/options.ts";
import { withClient, withPool } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { printFields, printJson, printLine, printRows, printTable } from "../common/output.ts";
import { buildPoolConfig, addSettingOptions, formatSettings } from "../common/settings.ts";
import type { SettingFlags } from "../common/settings.ts";
import { formatByteCount, formatRateLimit } from "../common/values.ts";
import { addPoolMonitoring } from "./monitoring.ts";
import { addPoolDeletion } from "./pool-delete.ts";

function listPools(flags: PoolFlags): Promise<void> {
  return withClient(flags, async (client) => {
    const pools = await Promise.all((await client.pools()).map((name) => client.pool(name).info()));
    printRows(flags, pools, {
      POOL: ({ pool }) => pool,
      PAUSED: ({ isPaused }) => (isPaused ? "yes" : null),
      QUEUED: ({ counts }) => counts.queued,
      LEASED: ({ counts }) => counts.leased,
      WAITING: ({ counts }) => counts.waiting,
      HELD: ({ counts }) => counts.held,
      SCHEDULED: ({ counts }) => counts.scheduled,
      MEMBERS: ({ counts }) => counts.members,
      WORKERS: ({ counts }) => counts.workers,
      CONTAINERS: ({ counts }) => counts.containers,
    });
  });
}

async function printPool(pool: Pool, info: PoolInfo, { json }: PoolFlags): Promise<void> {
  const tenants = await pool.tenants();
  if (json) return printJson({ ...info, tenants });
  const { settings, counts, tenantDefaults, ...fields } = info;
  printFields({ ...fields, ...counts });
  printLine("");
  printFields(formatSettings(settings));
  printLine("");
  printTable([{ ...tenantDefaults, tenantId: "(default)", isPaused: false }, ...tenants], {
    TENANT: (tenant) => tenant.tenantId,
    WEIGHT: (tenant) => tenant.weight,
    "MAX CONCURRENT": (tenant) => tenant.maxConcurrent,
    "MAX QUEUED": (tenant) => tenant.maxQueued,
    "MAX QUEUED BYTES": (tenant) => formatByteCount(tenant.maxQueuedBytes),
    "RATE LIMIT": ({ rateLimit }) => rateLimit && formatRateLimit(rateLimit),
    "POOL KEYS": ({ poolKeys }) => poolKeys.join(",") || null,
    PAUSED: ({ isPaused }) => (isPaused ? "yes" : null),
  });
}

function showPool(name: string | undefined, flags: PoolFlags): Promise<void> {
  return withPool({ ...flags, pool: name ?? flags.pool }, async (pool) => printPool(pool, await pool.info(), flags));
}

function configurePool(name: string | undefined, flags: PoolFlags & SettingFlags): Promise<void> {
  const config = buildPoolConfig(flags);
  const poolFlags = { ...flags, pool: name ?? flags.pool };
  return withPool(poolFlags, async (pool) => printPool(pool, await pool.configure(config), flags));
}

export function addPool(program: Command): void {
  const group = program.command("pool").description("list pools, or show, change or delete one");

  const listCommand = addCommand(group, "list", "list the pools and their counts", "json", "nats", "data");
  addExamples(listCommand, "pool list").action(listPools);

  const showCommand = group.command("show [pool]").description("show a pool's settings, and those of its tenants");
  addReadOptions(showCommand, "pool show etl").action(showPool);

  const setCommand = group
    .command("set [pool]")
    .summary("create a pool, or change its settings")
    .description("Creates a pool, or changes the settings that you name. The value `default` resets one.");
  addWriteOptions(
    addSettingOptions(setCommand),
    "pool set etl --retries 2 --lease-ttl 1h",
    "pool set etl --tenant acme --weight 3 --max-concurrent default",
    "pool set etl --tenant-defaults --rate-limit 100/1m",
  ).action(configurePool);

  addPoolMonitoring(group);
  addPoolDeletion(group);
}
