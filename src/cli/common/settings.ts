// The flags of `pool set`. A flag is named after its setting without the `Ms` suffix, because its value has a unit.
import type { Command } from "commander";
import type { PoolConfig } from "../../sdk/client/pool.ts";
import type { PoolInfo } from "../../protocol/results.ts";
import { UsageError } from "./exit.ts";
import {
  parseDuration,
  formatDuration,
  parseJsonArgument,
  parseByteCount,
  parseRate,
  collectRepeated,
  parseFraction,
  parseInteger,
} from "./values.ts";

/** Represents `null`, which commander treats as a missing value. */
const RESET = Symbol("default");

type TenantConfig = NonNullable<NonNullable<PoolConfig["tenants"]>[string]>;
type PoolSettingName = Exclude<keyof PoolConfig, "tenants" | "tenantDefaults" | "lender" | "borrowers">;
type Setting = readonly [placeholder: string, parse: (text: string) => unknown, help: string];

const POOL_SETTINGS: Record<PoolSettingName, Setting> = {
  heartbeatMs: ["duration", parseDuration, "the interval between member heartbeats"],
  memberTimeoutMs: ["duration", parseDuration, "the time without a heartbeat after which a member is declared dead"],
  leaseTtlMs: ["duration", parseDuration, "how long one attempt may take"],
  maxLeaseMs: ["duration", parseDuration, "the maximum TTL of a submit or an extension"],
  retries: ["n", parseInteger, "further attempts after a failure"],
  retryBackoffMs: ["duration", parseDuration, "the delay before the first retry"],
  maxRetryBackoffMs: ["duration", parseDuration, "the maximum delay before a retry"],
  retryJitter: ["0 to 1", parseFraction, "the maximum random fraction added to each delay"],
  maxLostLeases: ["n", parseInteger, "how many expired or lost leases fail an execution"],
  scheduling: ["mode", String, "round-robin divides grants among the tenants, and fair-share divides member time"],
  retentionMs: ["duration", parseDuration, "how long events and finished executions are kept, such as 90d"],
  contentRetentionMs: ["duration", parseDuration, "how long the inputs, outputs and errors of finished work are kept"],
};

/** Also accepts a JSON array, for keys that contain a comma. */
function parseKeyList(text: string): unknown {
  return text.startsWith("[") ? parseJsonArgument(text).value : text.split(",").flatMap((key) => key.trim() || []);
}

const TENANT_SETTINGS: Record<keyof TenantConfig, Setting> = {
  weight: ["n", parseInteger, "its relative share of grants or, under fair-share, of member time"],
  maxConcurrent: ["n", parseInteger, "the maximum number of running executions"],
  maxQueued: ["n", parseInteger, "the maximum number of waiting executions"],
  maxQueuedBytes: [
    "size",
    parseByteCount,
    "the maximum total input size of its waiting executions and schedules, such as 2GiB",
  ],
  rateLimit: ["n/duration", parseRate, "the maximum number of grants per interval, such as 100/1m"],
  poolKeys: ["keys", parseKeyList, "the pool keys that its own callers may name, separated by commas"],
};

export interface SettingFlags {
  readonly tenant?: string[];
  readonly tenantDefaults?: boolean;
  readonly reset?: boolean;
  /**
   * False after `--no-lender` or `--no-borrower`. The value `default` cannot reset these, because it is a valid tenant
   * id.
   */
  readonly lender?: string | false;
  readonly borrower?: string[] | false;
  readonly [attribute: string]: unknown;
}

const toAttributeName = (setting: string): string => setting.replace(/Ms$/, "");
const toFlagName = (setting: string): string =>
  toAttributeName(setting).replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);

function addSettings(command: Command, settings: Record<string, Setting>): void {
  for (const [name, [placeholder, parse, help]] of Object.entries(settings)) {
    command.option(`--${toFlagName(name)} <${placeholder}>`, help, (text) =>
      text === "default" ? RESET : parse(text),
    );
  }
}

export function addSettingOptions(command: Command): Command {
  addSettings(command.optionsGroup("Settings of the pool:"), POOL_SETTINGS);
  command
    .option("--lender <tenant>", "the tenant that owns the pool")
    .option("--no-lender", "remove the lender")
    .option("--borrower <tenant>", "only these tenants may submit; repeat it for each", collectRepeated)
    .option("--no-borrower", "remove the borrower list, so that any tenant may submit");
  command
    .optionsGroup("Settings of a tenant:")
    .option("--tenant <id>", "the tenant to configure; may be repeated", collectRepeated)
    .option("--tenant-defaults", "configure the defaults of all tenants")
    .option("--reset", "reset each of these settings that is not specified");
  addSettings(command, TENANT_SETTINGS);
  return command.optionsGroup("Options:");
}

function collectChanges(flags: SettingFlags, settings: Record<string, Setting>): Record<string, unknown> {
  const values = Object.keys(settings).map((name) => [name, flags[toAttributeName(name)]] as const);
  return Object.fromEntries(
    values.filter(([, value]) => value !== undefined).map(([name, value]) => [name, value === RESET ? null : value]),
  );
}

export function buildPoolConfig(flags: SettingFlags): PoolConfig {
  const { tenant: tenantIds = [], tenantDefaults = false, lender, borrower } = flags;
  const specifiedChanges = collectChanges(flags, TENANT_SETTINGS);
  const resets = flags.reset ? Object.fromEntries(Object.keys(TENANT_SETTINGS).map((name) => [name, null])) : {};
  const tenantChanges = { ...resets, ...specifiedChanges };
  const firstSetting = flags.reset ? "reset" : Object.keys(specifiedChanges)[0];
  const isForTenants = tenantDefaults || tenantIds.length > 0;
  if (firstSetting !== undefined && !isForTenants)
    throw new UsageError(`--${toFlagName(firstSetting)} needs --tenant or --tenant-defaults`);
  if (firstSetting === undefined && isForTenants) {
    const flagNames = Object.keys(TENANT_SETTINGS).map((name) => `--${toFlagName(name)}`);
    throw new UsageError(`a tenant's settings are ${flagNames.join(", ")}; specify at least one`);
  }
  return {
    ...collectChanges(flags, POOL_SETTINGS),
    lender: lender === false ? null : lender,
    borrowers: borrower === false ? null : borrower,
    tenantDefaults: tenantDefaults ? tenantChanges : undefined,
    tenants: Object.fromEntries(tenantIds.map((tenantId) => [tenantId, tenantChanges])),
  };
}

/** Uses the flag names and value formats of `pool set`. */
export function formatSettings(settings: PoolInfo["settings"]): object {
  return Object.fromEntries(
    Object.entries(settings).map(([name, value]) => [
      toFlagName(name),
      name.endsWith("Ms") && typeof value === "number" ? formatDuration(value) : value,
    ]),
  );
}
