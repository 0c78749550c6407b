// `tenant erase` and `tenant erasure`.
import type { Command } from "commander";
import { formatMaintenanceProgress } from "../../protocol/maintenance-progress.ts";
import { quoteValue } from "../../protocol/errors.ts";
import type { ErasureInfo } from "../../protocol/results.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { EXIT_FAILED, UsageError } from "../common/exit.ts";
import { addCommand, addReadOptions, addWriteOptions } from "../common/options.ts";
import { printDiagnostic, printFields, printJson, printLine } from "../common/output.ts";
import { showProgress } from "../common/progress.ts";
import { addTenantList } from "./monitoring.ts";

const UNFINISHED_STATUSES = ["scheduled", "held", "queued", "leased", "waiting"] as const;

interface EraseFlags extends PoolFlags {
  readonly yes?: boolean;
}

/** It reads one page for each status, so a large count is a lower bound. */
async function formatUnfinishedCount(pool: Pool, tenantId: string): Promise<string> {
  const pages = await Promise.all(UNFINISHED_STATUSES.map((status) => pool.executions({ tenantId, status })));
  const count = pages.reduce((sum, { entries }) => sum + entries.length, 0);
  return pages.some(({ next }) => next !== null) ? `at least ${count}` : String(count);
}

async function printPreview(pool: Pool, tenantId: string): Promise<void> {
  const [unfinished, schedules, containers] = await Promise.all([
    formatUnfinishedCount(pool, tenantId),
    pool.schedules({ tenantId }),
    pool.containers({ tenantId }),
  ]);
  printDiagnostic(`erasing tenant ${quoteValue(tenantId)} in pool ${pool.name} would permanently:`);
  printDiagnostic(`  cancel its unfinished executions (${unfinished})`);
  printDiagnostic(`  remove its schedules (${schedules.length}), its containers (${containers.length}) and its state`);
  printDiagnostic("  remove all of its inputs, outputs, errors and other content from the pool's history");
}

/** A mistyped id is otherwise indistinguishable from a tenant whose work has all finished. */
async function warnIfUnknown(pool: Pool, { tenantId, removed }: ErasureInfo): Promise<void> {
  if (Object.values(removed).some((count) => count > 0)) return;
  if ((await pool.executions({ tenantId, limit: 1 })).entries.length > 0) return;
  printDiagnostic(`pool ${pool.name} has no execution of tenant ${quoteValue(tenantId)}; check the id and --pool`);
}

function formatProgress({ status, waitingExecutions, progress, problem }: ErasureInfo): string {
  if (status === "stopping") return `stopping its work: ${waitingExecutions} executions to cancel`;
  if (problem !== null) return `retrying after a failure: ${problem}`;
  return progress === null ? "waiting for the leader" : formatMaintenanceProgress(progress);
}

function printErasure({ tenantId, removed, previouslyErasedAtUtc, manualStep }: ErasureInfo): void {
  printLine(
    `tenant ${quoteValue(tenantId)}: ${manualStep === null ? "erased" : "not yet gone from the ledger's files"}`,
  );
  printFields({
    "cancelled executions": removed.executions,
    "removed schedules": removed.schedules,
    "removed containers": removed.containers,
    "removed state entries": removed.stateEntries,
    "previously erased": previouslyErasedAtUtc,
  });
  printDiagnostic("its settings and credentials are unchanged; `leasehold token revoke --tenant` revokes its tokens");
}

async function eraseTenant(pool: Pool, tenantId: string, flags: EraseFlags): Promise<void> {
  if (!flags.yes) {
    await printPreview(pool, tenantId);
    throw new UsageError("nothing was changed; add --yes to erase the tenant");
  }
  let lastStep: string | undefined;
  const onProgress = (erasure: ErasureInfo): void => {
    const step = erasure.problem ?? erasure.progress?.phase ?? erasure.status;
    if (process.stderr.isTTY) showProgress(formatProgress(erasure));
    else if (step !== lastStep) printDiagnostic(formatProgress(erasure));
    lastStep = step;
  };
  const erasure = await pool.eraseTenant({ tenantId }, { onProgress }).finally(() => showProgress(""));
  if (flags.json) printJson(erasure);
  else printErasure(erasure);
  if (erasure.manualStep !== null) {
    printDiagnostic(`to complete the erasure: ${erasure.manualStep}`);
    process.exitCode = EXIT_FAILED;
  }
  // The erasure has succeeded, even if the executions cannot be listed now.
  await warnIfUnknown(pool, erasure).catch(() => {});
}

async function showErasure(pool: Pool, tenantId: string, { json }: PoolFlags): Promise<void> {
  const erasure = await pool.erasure({ tenantId });
  if (json) printJson(erasure);
  else printFields(erasure);
}

export function addTenant(program: Command): void {
  const tenant = program.command("tenant").description("list the tenants, or erase one's work and content");
  addTenantList(tenant);

  const erase = addCommand(tenant, "erase <id>", "cancel a tenant's work, and permanently remove its content");
  erase.option("--yes", "erase it; without this, only show what would be removed");
  addWriteOptions(erase, "tenant erase acme --pool etl", "tenant erase acme --pool etl --yes");
  erase.action(createPoolAction(eraseTenant));

  const erasure = addCommand(tenant, "erasure <id>", "show the status of a tenant's latest erasure");
  addReadOptions(erasure, "tenant erasure acme --pool etl").action(createPoolAction(showErasure));
}
