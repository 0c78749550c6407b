import { Option } from "commander";
import type { Command } from "commander";
import { parseNotedHead } from "../../audit/noted-head.ts";
import { addExamples, addOptions } from "../common/options.ts";
import { collectRepeated } from "../common/values.ts";
import type { ExportFlags, ShowFlags, VerifyFlags } from "./audit-actions.ts";

const loadActions = (): Promise<typeof import("./audit-actions.ts")> => import("./audit-actions.ts");

/** Adds the common options and the examples of a command that reads a ledger directly. */
function addLedgerOptions(command: Command, ...examples: string[]): Command {
  return addExamples(addOptions(command, "pool", "data", "ledger"), ...examples);
}

export function addAudit(program: Command): void {
  const audit = program.command("audit").description("verify, export and read a ledger, with or without a controller");

  const verify = audit
    .command("verify")
    .description("check the hash chain and the guarantees of one pool, of all pools, or of an export")
    .option("--file <export>", "check an export instead of a ledger; - is standard input")
    .addOption(
      new Option("--from <head>", "continue from a head that an earlier run verified, without the history before it")
        .argParser(parseNotedHead)
        .conflicts(["head", "file"]),
    )
    .action(async (flags: VerifyFlags) => (await loadActions()).runVerify(flags));
  addLedgerOptions(addOptions(verify, "head", "json"), "audit verify", "audit verify --file etl.jsonl");

  const exportCommand = audit
    .command("export")
    .description("write a pool's events as JSON Lines to standard output")
    .option("--no-payloads", "omit all inputs, outputs, errors, state values and metadata")
    .option("--redact <tenant>", "omit only this tenant's payloads; may be repeated", collectRepeated)
    .option("--output <file>", "write to a new file that only you can read")
    .action(async (flags: ExportFlags) => (await loadActions()).runExport(flags));
  addLedgerOptions(exportCommand, "audit export --pool etl --no-payloads > etl.jsonl");

  const show = audit
    .command("show")
    .description("show the history of an execution, a container, a member, a tenant or a request")
    .option("--execution <id>", "the execution")
    .option("--container <id>", "the container")
    .option("--member <id>", "the member, or a process with all of its slots")
    .option("--correlation <id>", "the correlation id of a request")
    .action(async (flags: ShowFlags) => (await loadActions()).runShow(flags));
  addLedgerOptions(addOptions(show, "tenant", "json"), "audit show --pool etl --tenant acme --execution order-17");
}
