// `pause`, `resume` and `paused-instances`.
import { Option } from "commander";
import type { Command } from "commander";
import type { Pool } from "../../sdk/client/pool.ts";
import { quoteValue } from "../../protocol/errors.ts";
import { addReadOptions, addWriteOptions, addCommand } from "../common/options.ts";
import { printResult, printDiagnostic, printRows } from "../common/output.ts";
import { createPoolAction } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";

interface PauseFlags extends TenantFlags {
  readonly instance?: string;
  readonly schedule?: string;
  readonly reason?: string;
}

function getTarget({ tenant, instance, schedule }: PauseFlags): Parameters<Pool["resume"]>[0] {
  return { tenantId: tenant, instance, scheduleId: schedule };
}

function printPauseResult(pool: Pool, flags: PauseFlags, result: string): void {
  const { tenant: tenantId = null, instance, schedule: scheduleId } = flags;
  let subject = tenantId === null ? `pool ${pool.name}` : `tenant ${quoteValue(tenantId)}`;
  if (instance !== undefined) subject = `instance ${quoteValue(instance)} of ${subject}`;
  if (scheduleId !== undefined) subject = `schedule ${quoteValue(scheduleId)} of ${subject}`;
  printResult(flags, subject, { pool: pool.name, tenantId, instance, scheduleId, result });
}

async function pauseTarget(pool: Pool, flags: PauseFlags): Promise<void> {
  await pool.pause({ ...getTarget(flags), reason: flags.reason });
  printPauseResult(pool, flags, "paused");
}

async function resumeTarget(pool: Pool, flags: PauseFlags): Promise<void> {
  await pool.resume(getTarget(flags));
  printPauseResult(pool, flags, "resumed");
  if ((await pool.info()).isPaused) printDiagnostic("the whole pool is still paused; resume it without --tenant");
}

async function listPausedInstances(pool: Pool, flags: TenantFlags): Promise<void> {
  printRows(flags, await pool.pausedInstances({ tenantId: flags.tenant }), {
    TENANT: (pause) => pause.tenantId,
    INSTANCE: (pause) => pause.instance,
    "PAUSED AT": (pause) => pause.pausedAtUtc,
  });
}

function addTargetCommand(program: Command, name: string, description: string): Command {
  return addCommand(program, name, description, "tenant")
    .option("--instance <name>", "only this instance of the tenant")
    .addOption(new Option("--schedule <id>", "only this schedule of the tenant").conflicts("instance"));
}

export function addPauseAndResume(program: Command): void {
  const pause = addTargetCommand(
    program,
    "pause",
    "start no more work for the pool, a tenant, an instance or a schedule",
  );
  pause.option("--reason <text>", "the reason to record in the ledger").action(createPoolAction(pauseTarget));
  addWriteOptions(
    pause,
    'pause --pool etl --tenant acme --reason "their API is down"',
    "pause --pool etl --tenant acme --instance shop",
  );

  const resume = addTargetCommand(program, "resume", "end one pause");
  addWriteOptions(resume, "resume --pool etl --tenant acme").action(createPoolAction(resumeTarget));

  const list = addCommand(program, "paused-instances", "list the instances that are paused", "tenant");
  addReadOptions(list, "paused-instances --pool etl").action(createPoolAction(listPausedInstances));
}
