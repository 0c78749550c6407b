import { Option } from "commander";
import type { Command } from "commander";
import type { UsageEntry, UsageQuery } from "../../sdk/client/usage.ts";
import { addPeriodOptions, addReadOptions, addCommand } from "../common/options.ts";
import type { PeriodFlags } from "../common/options.ts";
import { withPool } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";
import { printRows } from "../common/output.ts";
import type { Columns } from "../common/output.ts";
import { formatCsv } from "./usage-csv.ts";

interface UsageFlags extends TenantFlags, PeriodFlags {
  readonly period: UsageQuery["period"];
  readonly csv?: boolean;
}

const formatSeconds = (ms: number): string => (ms / 1000).toFixed(3);

const TABLE_COLUMNS: Columns<UsageEntry> = {
  TENANT: (entry) => entry.tenantId,
  PERIOD: (entry) => entry.periodStartUtc ?? "total",
  LEASES: (entry) => entry.leases,
  "WAITED (s)": (entry) => formatSeconds(entry.waitedMs),
  "HELD (s)": (entry) => formatSeconds(entry.heldMs),
  "WORKED (s)": (entry) => formatSeconds(entry.workMs),
  "RUNNING (s)": (entry) => formatSeconds(entry.runningMs),
};

/** Durations are integer milliseconds, so that they do not depend on the locale's decimal separator. */
const CSV_FIELDS = ["tenantId", "periodStartUtc", "leases", "waitedMs", "heldMs", "workMs", "runningMs"] as const;
const CSV_COLUMNS: Columns<UsageEntry> = Object.fromEntries(CSV_FIELDS.map((name) => [name, (entry) => entry[name]]));

export function addUsage(program: Command): void {
  const command = addCommand(
    program,
    "usage",
    "count each tenant's leases, and their waiting, held, working and running time",
    "tenant",
  )
    .addOption(
      new Option("--period <length>", "a row for each of these, in UTC")
        .choices(["hour", "day", "month", "total"])
        .default("total"),
    )
    .addOption(new Option("--csv", "print CSV for a spreadsheet").conflicts("json"))
    .action(async (flags: UsageFlags) => {
      const { tenant: tenantId, since, until, period } = flags;
      const entries = await withPool(flags, (pool) => pool.usage({ tenantId, since, until, period }));
      if (flags.csv) process.stdout.write(formatCsv(entries, CSV_COLUMNS));
      else printRows(flags, entries, TABLE_COLUMNS);
    });
  addReadOptions(
    addPeriodOptions(command),
    "usage --since 2027-01-01 --until 2027-02-01 --period day --csv > january.csv",
  );
}
