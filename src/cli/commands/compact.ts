import type { Command } from "commander";
import { formatMaintenanceProgress } from "../../protocol/maintenance-progress.ts";
import type { CompactionInfo, PoolInfo } from "../../protocol/results.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { addReadOptions } from "../common/options.ts";
import { printJson, printLine } from "../common/output.ts";
import { showProgress } from "../common/progress.ts";
import { formatDuration } from "../common/values.ts";

function printCompaction({ pool, settings }: PoolInfo, compaction: CompactionInfo): void {
  const { trimmedThrough, contentExpiredThrough, manualStep } = compaction;
  const printSetting = (name: string, periodMs: number | null, position: number): void => {
    const limit = periodMs === null ? "has no limit" : `is kept for ${formatDuration(periodMs)}`;
    printLine(
      `${pool}: ${name} ${limit}; ${position === 0 ? "none has been removed" : `removed through event ${position}`}`,
    );
  };
  printSetting("history", settings.retentionMs, trimmedThrough);
  if (settings.contentRetentionMs !== null)
    printSetting("the content of finished work", settings.contentRetentionMs, contentExpiredThrough);
  else if (settings.retentionMs === null) printLine(`to set a limit: leasehold pool set ${pool} --retention 90d`);
  if (manualStep !== null) printLine(`removed data is still in the ledger's files: ${manualStep}`);
}

async function runCompaction(pool: Pool, { json }: PoolFlags): Promise<void> {
  const compaction = await pool
    .compact({ onProgress: (progress) => showProgress(formatMaintenanceProgress(progress)) })
    .finally(() => showProgress(""));
  if (json) printJson(compaction);
  else printCompaction(await pool.info(), compaction);
}

export function addCompact(ledger: Command): void {
  const command = ledger.command("compact").description("ask a running pool to apply its retention now, and wait");
  addReadOptions(command, "ledger compact --pool etl").action(createPoolAction(runCompaction));
}
