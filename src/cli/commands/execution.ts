import { Option } from "commander";
import type { Command } from "commander";
import { executionStatus } from "../../events/catalog.ts";
import type { ExecutionStatus } from "../../events/catalog.ts";
import { addPeriodOptions, addReadOptions, addCommand } from "../common/options.ts";
import type { PeriodFlags } from "../common/options.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { truncateText, printFields, printJson, printLine } from "../common/output.ts";
import { addPagingOptions, printPage, readPages } from "../common/paging.ts";
import type { PagingFlags } from "../common/paging.ts";
import { addExecutionFilterOptions, toExecutionFilter } from "../common/execution-filter.ts";
import type { ExecutionFilterFlags } from "../common/execution-filter.ts";
import { addViewOptions, withView } from "../common/pool-view.ts";
import type { PoolView, ViewFlags } from "../common/pool-view.ts";
import { formatExecutionClass } from "../common/work-options.ts";
import { Pool } from "../../sdk/client/pool.ts";

interface ListFlags extends ViewFlags, PagingFlags, PeriodFlags, ExecutionFilterFlags {
  readonly status?: ExecutionStatus;
  readonly order?: "oldest" | "newest";
}

async function listExecutions(pool: PoolView, flags: ListFlags): Promise<void> {
  const { tenant: tenantId, status, order, since, until } = flags;
  const filter = { tenantId, status, order, since, until, ...toExecutionFilter(flags) };
  const page = await readPages(flags, (paging) => pool.executions({ ...filter, ...paging }));
  printPage(flags, page, {
    TENANT: (execution) => execution.tenantId,
    EXECUTION: (execution) => execution.executionId,
    PIPELINE: (execution) => execution.pipelineName ?? execution.pipeline,
    STATUS: (execution) => execution.status,
    ATTEMPTS: (execution) => execution.attempts,
    SUBMITTED: (execution) => execution.submittedAtUtc,
    ERROR: ({ error }) => error && truncateText(error.message),
  });
}

async function showExecution(
  pool: Pool,
  executionId: string,
  flags: PoolFlags & { readonly tenant: string },
): Promise<void> {
  const execution = await pool.execution({ tenantId: flags.tenant, executionId });
  if (flags.json) return printJson(execution);
  const { input, progress, output, error, ...fields } = execution;
  const formatJsonField = (value: unknown): string | null => ((value ?? null) === null ? null : JSON.stringify(value));
  printFields({
    ...fields,
    executionClass: formatExecutionClass(fields.executionClass),
    children: formatJsonField(fields.children),
    input: formatJsonField(input),
    progress: formatJsonField(progress),
    output: formatJsonField(output),
    error: error && `(${error.code}) ${error.message}`,
  });
  for (const line of error?.stack?.split("\n") ?? []) printLine(`  ${line}`);
}

export function addExecution(program: Command): void {
  const execution = program.command("execution").description("list executions, or show one");

  const listCommand = addCommand(execution, "list", "list executions in the order of their submits", "tenant")
    .addOption(new Option("--status <status>", "only this status").choices(executionStatus.options))
    .addOption(new Option("--order <order>", "which come first (default: oldest)").choices(["oldest", "newest"]));
  addViewOptions(
    addPagingOptions(addPeriodOptions(addExecutionFilterOptions(listCommand))),
    "execution list --pool etl --status failed --since 2027-01-31",
    "execution list --pool etl --tenant acme --instance crm --order newest --limit 10",
  ).action((flags: ListFlags) => withView(flags, (pool) => listExecutions(pool, flags), { hasHistory: true }));

  const showCommand = addCommand(
    execution,
    "show <execution>",
    "show one execution with its input and its result; `audit show` lists each attempt",
    "requiredTenant",
  );
  addReadOptions(showCommand, "execution show order-17 --pool etl --tenant acme").action(
    createPoolAction(showExecution),
  );
}
