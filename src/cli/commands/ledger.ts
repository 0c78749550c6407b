import type { Command } from "commander";
import type { NotedHead } from "../../audit/noted-head.ts";
import type { RestoreFlags } from "../../audit/restore-file.ts";
import type { RestoreResult } from "../../audit/restore.ts";
import type { LedgerFlags } from "../../audit/source.ts";
import { addExamples, addOptions, createPoolOption } from "../common/options.ts";
import { printJson, printLine, printDiagnostic } from "../common/output.ts";
import type { JsonFlag } from "../common/output.ts";
import { getUserName } from "../common/connection.ts";
import { addCompact } from "./compact.ts";

interface ImportFlags extends LedgerFlags, JsonFlag {
  readonly pool: string;
  readonly file: string;
  readonly head?: NotedHead;
}

async function runImport(file: string | undefined, flags: ImportFlags): Promise<void> {
  const { importExport } = await import("../../audit/import.ts");
  const imported = await importExport(file ?? flags.file, flags, flags.head);
  if (flags.json) return printJson(imported);
  const { pool, eventCount, resumedAfter, erasedTenantIds, head } = imported;
  const resumed = resumedAfter > 0 ? `, resuming after event ${resumedAfter}` : "";
  for (const tenantId of erasedTenantIds)
    printDiagnostic(`${pool}: erased tenant ${JSON.stringify(tenantId)}, whose payloads the export omits`);
  process.stdout.write(`${pool}: imported ${eventCount} events${resumed}\nhead ${head.position}:${head.hash}\n`);
}

async function runBackup(file: string, flags: LedgerFlags & JsonFlag): Promise<void> {
  const [{ backUpLedger }, { withLedger }] = await Promise.all([
    import("../../audit/backup.ts"),
    import("../../audit/source.ts"),
  ]);
  const result = await withLedger(flags, (ledger) => backUpLedger(ledger, file));
  if (flags.json) return printJson(result);
  for (const { pool, head } of result.pools) {
    printLine(`${pool}: backed up ${head.position} events`);
    printLine(`head ${head.position}:${head.hash}`);
  }
}

/** The erasures and deletions that the restore has undone. */
function* formatRepeats({ pools, deletionsToRepeat }: RestoreResult): Generator<string> {
  for (const { pool, erasuresToRepeat, areErasuresKnown } of pools) {
    const deletion = deletionsToRepeat.find((each) => each.pool === pool);
    if (deletion !== undefined) yield `${pool}: repeat \`pool delete\`, first requested on ${deletion.requestedAtUtc}`;
    else if (!areErasuresKnown)
      yield `${pool}: the replaced history is missing or corrupt; repeat every erasure since the backup`;
    for (const { tenantId, requestedAtUtc } of erasuresToRepeat)
      yield `${pool}: repeat \`tenant erase\` for ${JSON.stringify(tenantId)}, first requested on ${requestedAtUtc}`;
  }
}

async function runRestore(file: string, flags: RestoreFlags & JsonFlag): Promise<void> {
  const { restoreFile } = await import("../../audit/restore-file.ts");
  const result = await restoreFile(file, { ...flags, actor: flags.actor ?? getUserName() });
  if (result.access === "incomplete")
    printDiagnostic("the ledger's token records are corrupt; repeat each revocation since the backup");
  if (result.needsRestart)
    printDiagnostic("the ledger's file was corrupt and has been replaced; restart the controllers");
  if (flags.json) return printJson(result);
  for (const { pool, backupHead, discardedEventCount, head } of result.pools) {
    const discarded = discardedEventCount === null ? "" : `, discarded ${discardedEventCount}`;
    printLine(`${pool}: restored ${backupHead.position} events${discarded}`);
    printLine(`head ${head.position}:${head.hash}`);
  }
  for (const pool of result.otherPools) printLine(`${pool}: not in the backup, and unchanged`);
  if (result.replacedFile !== null)
    printLine(`the replaced ledger is kept as ${result.replacedFile}, until an erasure or retention removes it`);
  for (const line of formatRepeats(result)) printLine(line);
}

export function addLedger(program: Command): void {
  const ledger = program.command("ledger").description("back up and restore a ledger, or move a pool between ledgers");

  const backup = ledger
    .command("backup")
    .description("write a verified copy of every pool to a new file, also while controllers run")
    .argument("<file>", "the file to create")
    .action(runBackup);
  addExamples(addOptions(backup, "data", "ledger", "json"), "ledger backup monday.db");

  const restore = ledger
    .command("restore")
    .description("return every pool in a backup to that state, and record the restore")
    .argument("<file>", "what `ledger backup` wrote, or a copy of a SQLite ledger")
    .option(
      "--replaces <ledger>",
      "when restoring into a new ledger: the old one, for its token revocations, erasures and deletions",
    )
    .action(runRestore);
  addExamples(addOptions(restore, "data", "ledger", "actor", "json"), "ledger restore monday.db");

  addCompact(ledger);

  const command = ledger
    .command("import")
    .description("copy an export into an empty pool; run it again if it was interrupted")
    .argument("[export]", "what `audit export` wrote; - is standard input")
    .option("--file <export>", "the same, as `audit verify` takes it", "-")
    .addOption(createPoolOption("the pool to fill; an export does not name one").makeOptionMandatory())
    .action(runImport);
  addOptions(command, "data", "ledger", "head", "json");
  addExamples(command, "ledger import etl.jsonl --pool etl --data restored");
}
