import { Option } from "commander";
import type { Command } from "commander";
import type { Pool, Submission } from "../../sdk/client/pool.ts";
import type { ExecutionInfo, Submitted } from "../../protocol/results.ts";
import { EXIT_FAILED, UsageError } from "../common/exit.ts";
import { addWriteOptions, addCommand } from "../common/options.ts";
import { withPool } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";
import { truncateText, printJson, printLine, printRows, printDiagnostic } from "../common/output.ts";
import { buildSubmission, addWorkOptions } from "../common/work-options.ts";
import type { WorkFlags } from "../common/work-options.ts";

interface SubmitFlags extends TenantFlags, WorkFlags {
  readonly id?: string;
  readonly file?: string;
  readonly wait?: boolean;
}

async function waitForResults(pool: Pool, refs: readonly Submitted[]): Promise<ExecutionInfo[]> {
  const { counts, isPaused } = await pool.info();
  if (isPaused) printDiagnostic(`waiting; pool ${pool.name} is paused`);
  if (counts.members === 0 && counts.queued > 0) printDiagnostic(`waiting; pool ${pool.name} has no member yet`);
  const finished = await Promise.all(refs.map((ref) => pool.result(ref)));
  if (finished.some(({ status }) => status !== "completed")) process.exitCode = EXIT_FAILED;
  return finished;
}

async function submitOne(pool: Pool, submission: Submission, flags: SubmitFlags): Promise<void> {
  const submitted = await pool.submit(submission);
  if (submitted.duplicate && !flags.json) printDiagnostic("the execution already exists, so nothing was added");
  if (!flags.wait) return flags.json ? printJson(submitted) : printLine(submitted.executionId);
  const execution = (await waitForResults(pool, [submitted]))[0]!;
  const { executionId, status, output, error } = execution;
  if (flags.json) printJson(execution);
  else if (status === "completed") printJson(output);
  else printDiagnostic(`${executionId}: ${status}${error === null ? "" : ` (${error.code}): ${error.message}`}`);
}

async function submitFile(file: string, defaults: Partial<Submission>, flags: SubmitFlags): Promise<void> {
  const { readRows, submitRows } = await import("../common/submit-file.ts");
  const rows = await readRows(file, defaults);
  if (rows.rowCount === 0) printDiagnostic(`${file === "-" ? "standard input" : file} has no rows`);
  await withPool(flags, async (pool) => {
    const accepted: Submitted[] = [];
    let [addedCount, duplicateCount] = [0, 0];
    for await (const submitted of submitRows(pool, rows)) {
      if (submitted.duplicate) duplicateCount += 1;
      else addedCount += 1;
      if (flags.wait || flags.json) accepted.push(submitted);
    }
    const rejectedCount = rows.rowCount - addedCount - duplicateCount;
    const summary = `${addedCount} submitted, ${duplicateCount} duplicate, ${rejectedCount} rejected`;
    if (rejectedCount > 0) process.exitCode = EXIT_FAILED;
    if (!flags.wait) return flags.json ? printJson(accepted) : printLine(summary);
    printDiagnostic(summary);
    printRows(flags, await waitForResults(pool, accepted), {
      TENANT: (execution) => execution.tenantId,
      EXECUTION: (execution) => execution.executionId,
      STATUS: (execution) => execution.status,
      RESULT: ({ error, output }) => truncateText(error?.message ?? JSON.stringify(output ?? null)),
    });
  });
}

export function addSubmit(program: Command): void {
  const command = addCommand(program, "submit", "submit one execution, or a file of them", "tenant");
  addWorkOptions(command)
    .addOption(new Option("--id <id>", "the execution's id; the same id again adds nothing").conflicts("file"))
    .option("--file <path>", "JSON Lines, one submission per line; - is standard input; other flags give defaults")
    .option("--wait", "wait for the result and print it; exit 1 unless it completed");
  addWriteOptions(
    command,
    `submit --pool etl --tenant acme --pipeline sync --input '{"since":"2027-01-01"}' --wait`,
    "submit --pool etl --pipeline sync --file work.jsonl",
  ).action((flags: SubmitFlags) => {
    const fields = { ...buildSubmission(flags), tenantId: flags.tenant, executionId: flags.id };
    if (flags.file !== undefined) return submitFile(flags.file, fields, flags);
    const { tenantId, pipeline } = fields;
    if (tenantId === undefined || pipeline === undefined)
      throw new UsageError("specify --tenant and --pipeline, or --file");
    return withPool(flags, (pool) => submitOne(pool, { ...fields, tenantId, pipeline }, flags));
  });
}
