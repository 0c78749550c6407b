import type { Command } from "commander";
import type { LogEntry } from "../../protocol/logs.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { addCommand, addReadOptions } from "../common/options.ts";
import { printDiagnostic, streamLine } from "../common/output.ts";

interface LogsFlags extends PoolFlags {
  readonly tenant: string;
  readonly follow?: boolean;
}

function formatEntry({ at, attempt, message, fields }: LogEntry): string {
  return `${at}  attempt ${attempt}  ${message}${fields === null ? "" : `  ${JSON.stringify(fields)}`}`;
}

async function printLog(pool: Pool, executionId: string, flags: LogsFlags): Promise<void> {
  const ref = { tenantId: flags.tenant, executionId };
  let isEmpty = true;
  for await (const entry of pool.logs(ref, { follow: flags.follow })) {
    isEmpty = false;
    await streamLine(flags.json ? JSON.stringify(entry) : formatEntry(entry));
  }
  if (isEmpty && (await pool.execution(ref)).isErased)
    printDiagnostic("the content of this execution was erased or has expired");
}

export function addLogs(program: Command): void {
  const description = "print an execution's log, one entry per line";
  const command = addCommand(program, "logs <execution>", description, "requiredTenant");
  addReadOptions(
    command.option("-f, --follow", "wait for new lines until the execution has an outcome"),
    "logs order-17 --pool etl --tenant acme --follow",
  ).action(createPoolAction(printLog));
}
