import { Option } from "commander";
import type { Command } from "commander";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import type { ScheduleInfo } from "../../protocol/results.ts";
import { UsageError } from "../common/exit.ts";
import { addWriteOptions, addReadOptions, addCommand } from "../common/options.ts";
import { withPool, createPoolAction } from "../common/connection.ts";
import type { PoolFlags, TenantFlags } from "../common/connection.ts";
import { printResult, printJson, printRows, printTable } from "../common/output.ts";
import type { Columns } from "../common/output.ts";
import { parseDuration, formatDuration } from "../common/values.ts";
import { buildSubmission, addWorkOptions } from "../common/work-options.ts";
import type { WorkFlags } from "../common/work-options.ts";
import { Pool } from "../../sdk/client/pool.ts";

interface ScheduleFlags extends PoolFlags, WorkFlags {
  readonly tenant: string;
  readonly cron?: string;
  readonly every?: number;
  readonly timeZone?: string;
  readonly jitter?: number;
  readonly overlap?: boolean;
}

const COLUMNS: Columns<ScheduleInfo> = {
  TENANT: (schedule) => schedule.tenantId,
  SCHEDULE: (schedule) => schedule.scheduleId,
  PIPELINE: (schedule) => schedule.submit.pipeline,
  WHEN: ({ cron, everyMs, timeZone }) =>
    everyMs === null ? `${cron} (${timeZone ?? "UTC"})` : `every ${formatDuration(everyMs)}`,
  "NEXT TICK": (schedule) => (schedule.isPaused ? "paused" : schedule.nextTickAtUtc),
  "LAST TICK": (schedule) => schedule.lastTickAtUtc,
  SKIPPED: (schedule) => schedule.lastSkipped,
};

function ensureSchedule(scheduleId: string, flags: ScheduleFlags): Promise<void> {
  const { tenant: tenantId, pipeline, cron, every: everyMs, timeZone, jitter: jitterMs, overlap } = flags;
  if (pipeline === undefined || (cron ?? everyMs) === undefined) {
    throw new UsageError("specify --pipeline, and --cron or --every");
  }
  const timing = { cron, everyMs, timeZone, jitterMs };
  const submit = { ...buildSubmission(flags), pipeline };
  return withPool(flags, async (pool) => {
    const schedule = await pool.ensureSchedule({ tenantId, scheduleId, ...timing, overlap, submit });
    if (flags.json) printJson(schedule);
    else printTable([schedule], COLUMNS);
  });
}

async function removeSchedule(pool: Pool, scheduleId: string, flags: ScheduleFlags): Promise<void> {
  const { tenant: tenantId } = flags;
  const result = await pool.removeSchedule({ tenantId, scheduleId });
  if (result === "removed") return printResult(flags, scheduleId, { tenantId, scheduleId, result });
  throw new LeaseholdError(result, `tenant ${quoteValue(tenantId)} has no schedule ${quoteValue(scheduleId)}`);
}

export function addSchedule(program: Command): void {
  const schedule = program.command("schedule").description("ensure, remove or list work that repeats");

  const ensureCommand = addCommand(
    schedule,
    "ensure <schedule>",
    "create a schedule, or replace its whole definition",
    "requiredTenant",
  )
    .addOption(new Option("--cron <pattern>", "a cron pattern").conflicts("every"))
    .option("--every <duration>", "the interval between ticks", parseDuration)
    .option("--time-zone <name>", "the time zone of --cron, such as Europe/Berlin (default: UTC)")
    .option("--jitter <duration>", "delay each tick by up to this, at random", parseDuration)
    .option("--overlap", "tick even while the last run is unfinished");
  addWriteOptions(
    addWorkOptions(ensureCommand),
    "schedule ensure orders --pool etl --tenant acme --pipeline sync --every 5m",
    "schedule ensure report --pool etl --tenant acme --pipeline report --cron '0 6 * * 1' --time-zone Europe/Berlin",
  ).action(ensureSchedule);

  const removeCommand = addCommand(
    schedule,
    "remove <schedule>",
    "remove a schedule; its executions are kept",
    "requiredTenant",
  );
  addWriteOptions(removeCommand, "schedule remove orders --pool etl --tenant acme").action(
    createPoolAction(removeSchedule),
  );

  const listCommand = addCommand(schedule, "list", "list schedules and their ticks", "tenant");
  addReadOptions(listCommand, "schedule list --pool etl").action((flags: TenantFlags) =>
    withPool(flags, async (pool) => printRows(flags, await pool.schedules({ tenantId: flags.tenant }), COLUMNS)),
  );
}
