// `pool delete` and `pool deletions`.
import type { Command } from "commander";
import { hasCode } from "../../protocol/errors.ts";
import { formatEventStreamName } from "../../protocol/relay-subjects.ts";
import type { DeletionProgress, PoolDeletion } from "../../protocol/results.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { withPool } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { UsageError } from "../common/exit.ts";
import { addCommand, addExamples } from "../common/options.ts";
import { printDiagnostic, printFields, printJson, printLine, printRows } from "../common/output.ts";
import { showProgress } from "../common/progress.ts";

const PHASE_LABELS: Record<DeletionProgress["phase"], string> = {
  history: "deleting the history",
  snapshots: "deleting a snapshot",
  replicas: "deleting the relay stream and the projections",
  purge: "purging the ledger's files",
};

function formatLastHead({ head }: PoolDeletion): string | null {
  return head && `${head.position}:${head.hash}`;
}

async function printContents(pool: Pool, { json }: PoolFlags): Promise<void> {
  const { ledgerId, position: events, counts, settings } = await pool.info();
  const [schedules, relayStream] = [(await pool.schedules()).length, formatEventStreamName(pool.name)];
  const contents = { pool: pool.name, ledgerId, events, ...counts, schedules, relayStream };
  if (json) return printJson({ ...contents, lender: settings.lender, borrowers: settings.borrowers });
  printLine(
    "This would permanently remove the pool, with its history, state, snapshots, projections and relay stream:",
  );
  printFields({ ...contents, lender: settings.lender, borrowers: settings.borrowers?.length ?? null });
  printLine("Its running work would be aborted, its processes closed, and the tokens that are limited to it revoked.");
}

function deletePool(name: string, flags: PoolFlags & { readonly yes?: boolean }): Promise<void> {
  return withPool({ ...flags, pool: name }, async (pool) => {
    if (!flags.yes) {
      await printContents(pool, flags).catch((error: unknown) => {
        if (!hasCode(error, "ledger_damaged")) throw error;
        printLine(`The pool's contents cannot be listed: ${error.message}`);
      });
      throw new UsageError(`nothing was deleted; add --yes to delete pool "${name}"`);
    }
    let lastPhase: string | undefined;
    const onProgress = ({ phase, fraction }: DeletionProgress): void => {
      if (process.stderr.isTTY) showProgress(`${PHASE_LABELS[phase]}: ${Math.floor(100 * fraction)}%`);
      else if (phase !== lastPhase) printDiagnostic(PHASE_LABELS[phase]);
      lastPhase = phase;
    };
    const deletion = await pool.delete({ onProgress }).finally(() => showProgress(""));
    if (deletion.manualStep !== null)
      printDiagnostic(`to remove its bytes from the store's files: ${deletion.manualStep}`);
    if (flags.json) return printJson(deletion);
    printLine(`pool "${name}" is deleted; its last head was ${formatLastHead(deletion)}`);
  });
}

function listDeletions(name: string, flags: PoolFlags): Promise<void> {
  return withPool({ ...flags, pool: name }, async (pool) =>
    printRows(flags, await pool.deletions(), {
      REQUESTED: ({ requestedAtUtc }) => requestedAtUtc,
      BY: ({ requestedBy }) => requestedBy,
      STATUS: ({ isComplete }) => (isComplete ? "deleted" : "deleting"),
      "LEDGER ID": ({ ledgerId }) => ledgerId,
      "LAST HEAD": formatLastHead,
    }),
  );
}

export function addPoolDeletion(group: Command): void {
  const description = "permanently remove a pool, its history, its projections and its relay stream";
  const deleteCommand = addCommand(group, "delete <pool>", description, "actor", "json", "nats", "data");
  deleteCommand.option("--yes", "delete it; without this, only show what would be removed");
  addExamples(deleteCommand, "pool delete etl", "pool delete etl --yes").action(deletePool);

  const listDescription = "list the deleted pools that had this name, with their last heads";
  const listCommand = addCommand(group, "deletions <pool>", listDescription, "json", "nats", "data");
  addExamples(listCommand, "pool deletions etl").action(listDeletions);
}
