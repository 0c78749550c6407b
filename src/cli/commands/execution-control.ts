// `cancel`, `interrupt` and `retry`.
import { Option } from "commander";
import type { Command } from "commander";
import { waitingStatus } from "../../events/catalog.ts";
import { addExecutionFilterOptions, toExecutionFilter } from "../common/execution-filter.ts";
import type { ExecutionFilterFlags } from "../common/execution-filter.ts";
import { EXIT_FAILED, UsageError } from "../common/exit.ts";
import { addWriteOptions, addPeriodOptions, addCommand } from "../common/options.ts";
import type { PeriodFlags } from "../common/options.ts";
import { withPool } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";
import { printJson, printLine, printDiagnostic } from "../common/output.ts";
import { parsePositiveInteger } from "../common/values.ts";

/** Cancels and retries are sequential, because their order can decide which execution runs next. */
const CONCURRENT_INTERRUPTS = 100;

const FILTER_COMMANDS = {
  cancel: {
    description: "remove work that is not running",
    statuses: [...waitingStatus.options, "waiting"],
    defaultStatus: "all four",
    resultName: "cancelled",
  },
  retry: {
    description: "run failed or cancelled work again",
    statuses: ["failed", "cancelled"],
    defaultStatus: "failed",
    resultName: "retried",
  },
};

interface ControlFlags extends TenantFlags, PeriodFlags, ExecutionFilterFlags {
  readonly all?: boolean;
  readonly allTenants?: boolean;
  /** Commander has validated it against the command's `statuses`. */
  readonly status?: never;
  readonly limit?: number;
  readonly requeue?: boolean;
}

/** Any other result means success. */
const REJECTION_MESSAGES: Partial<Record<string, string>> = {
  already_leased: "it is running; `leasehold interrupt` stops it",
  already_finished: "it has finished",
  already_interrupted: "an earlier interrupt cancels it; `leasehold retry` then runs it again",
  not_leased: "it is not running; `leasehold cancel` removes it",
  not_failed: "it has neither failed nor been cancelled",
  not_found: "this tenant has no such execution",
};

function applyToIds(
  verb: "cancel" | "interrupt" | "retry",
  executionIds: string[],
  flags: ControlFlags,
): Promise<void> {
  const { tenant: tenantId } = flags;
  if (tenantId === undefined)
    throw new UsageError("specify --tenant; an execution's id is unique only within its tenant");
  return withPool(flags, async (pool) => {
    const results = [];
    const applyToId = async (executionId: string) => {
      const ref = { tenantId, executionId };
      return { ...ref, result: await pool[verb](ref, { requeue: flags.requeue }) };
    };
    const concurrency = verb === "interrupt" ? CONCURRENT_INTERRUPTS : 1;
    for (let start = 0; start < executionIds.length; start += concurrency) {
      for (const entry of await Promise.all(executionIds.slice(start, start + concurrency).map(applyToId))) {
        const { executionId, result } = entry;
        const rejection = REJECTION_MESSAGES[result];
        if (rejection !== undefined) process.exitCode = EXIT_FAILED;
        if (flags.json) results.push(entry);
        else if (rejection === undefined) printLine(`${executionId}: ${result}`);
        else printDiagnostic(`error (${result}): ${executionId}: ${rejection}`);
      }
    }
    if (flags.json) printJson(results);
  });
}

/** Selecting everything requires a flag, so that an empty id or tenant in a script cannot cancel the whole queue. */
function applyToIdsOrFilter(
  verb: keyof typeof FILTER_COMMANDS,
  executionIds: string[],
  flags: ControlFlags,
): Promise<void> {
  const { tenant: tenantId, all, allTenants, status, since, until, limit } = flags;
  const filter = { allTenants, status, since, until, limit, ...toExecutionFilter(flags) };
  if (executionIds.length > 0) {
    if (!all && Object.values(filter).every((value) => value === undefined))
      return applyToIds(verb, executionIds, flags);
    throw new UsageError("specify execution ids or a filter, not both");
  }
  if (!allTenants && !(all && tenantId !== undefined)) {
    throw new UsageError("specify execution ids, or --all with --tenant, or --all-tenants");
  }
  return withPool(flags, async (pool) => {
    const count = await pool[`${verb}Many`]({ ...filter, tenantId });
    const { resultName } = FILTER_COMMANDS[verb];
    if (flags.json) printJson({ [resultName]: count });
    else printLine(`${count} ${resultName}`);
  });
}

function addFilterCommand(program: Command, verb: keyof typeof FILTER_COMMANDS): void {
  const { description, statuses, defaultStatus } = FILTER_COMMANDS[verb];
  const command = addCommand(program, `${verb} [execution...]`, description, "tenant")
    .optionsGroup("By filter:")
    .option("--all", "every execution of the tenant that matches")
    .addOption(new Option("--all-tenants", "the same for every tenant").conflicts("tenant"))
    .addOption(new Option("--status <status>", `only this status (default: ${defaultStatus})`).choices(statuses))
    .option("--limit <n>", "stop after this many", parsePositiveInteger);
  addWriteOptions(
    addPeriodOptions(addExecutionFilterOptions(command)).optionsGroup("Options:"),
    `${verb} order-17 --pool etl --tenant acme`,
    `${verb} --all --pool etl --tenant acme --pipeline sync --since 2027-01-31`,
  ).action((ids: string[], flags: ControlFlags) => applyToIdsOrFilter(verb, ids, flags));
}

export function addExecutionControl(program: Command): void {
  addFilterCommand(program, "cancel");
  const interruptCommand = addCommand(program, "interrupt <execution...>", "stop work that is running", "tenant");
  interruptCommand.option("--requeue", "return it to the queue without using a retry, instead of cancelling it");
  addWriteOptions(
    interruptCommand,
    "interrupt order-17 --pool etl --tenant acme",
    "interrupt order-17 --pool etl --tenant acme --requeue",
  ).action((ids: string[], flags: ControlFlags) => applyToIds("interrupt", ids, flags));
  addFilterCommand(program, "retry");
}
