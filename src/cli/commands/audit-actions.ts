// Implements the `audit` commands.
import { open, rm } from "node:fs/promises";
import { pipeline } from "node:stream/promises";
import { PoolExport } from "../../audit/export.ts";
import type { VerifyFailure } from "../../audit/failure.ts";
import { readLedgerHistory, formatHead } from "../../audit/history.ts";
import { describeRestore } from "../../audit/noted-head.ts";
import type { NotedHead } from "../../audit/noted-head.ts";
import { withLedger, withStoredPool } from "../../audit/source.ts";
import type { LedgerFlags } from "../../audit/source.ts";
import { filterHistory } from "../../audit/filter-history.ts";
import type { FormattedEvent } from "../../audit/filter-history.ts";
import { verifyExport } from "../../audit/verify.ts";
import type { StreamReport } from "../../audit/verify.ts";
import { verifyLedger } from "../../audit/verify-ledger.ts";
import type { LedgerReport, PoolReport } from "../../audit/verify-ledger.ts";
import { formatDeletion } from "../../storage/deletions/deletion-log.ts";
import { ACCESS_STREAM, DELETIONS_STREAM } from "../../storage/ledger/ledger.ts";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { EXIT_FAILED, UsageError } from "../common/exit.ts";
import { formatJson, printDiagnostic, printJson, printLine } from "../common/output.ts";
import { escapeControlCharacters } from "../../protocol/control-characters.ts";
import type { JsonFlag } from "../common/output.ts";

/** With a smaller buffer, an export would pause reading at each write. */
const WRITE_AHEAD_BYTES = 1024 * 1024;

export interface VerifyFlags extends LedgerFlags, JsonFlag {
  readonly file?: string;
  readonly head?: NotedHead;
  readonly from?: NotedHead;
}

export interface ExportFlags extends LedgerFlags {
  readonly payloads: boolean;
  readonly redact?: string[];
  readonly output?: string;
}

export interface ShowFlags extends LedgerFlags, JsonFlag {
  readonly execution?: string;
  readonly container?: string;
  readonly member?: string;
  readonly tenant?: string;
  readonly correlation?: string;
}

async function createVerifyReport(flags: VerifyFlags): Promise<LedgerReport> {
  const { file, pool, head, from } = flags;
  if (file !== undefined) return { pools: [{ pool: null, ...(await verifyExport(file, head)) }] };
  if (from !== undefined && from.position === undefined)
    throw new UsageError("--from: specify <position>:<hash>, as an earlier `audit verify` printed it");
  const options = { flags, noted: from ?? head, isContinued: from !== undefined };
  return withLedger(flags, (ledger) => verifyLedger(ledger, pool, options));
}

function formatFailure(name: string, { position, line, rule, problem }: VerifyFailure & { line?: number }): string {
  return `${name}: FAILED at position ${position}${line ? `, line ${line}` : ""} (${rule}): ${problem}`;
}

function formatStreamReport(stream: string, report: StreamReport | undefined): string[] {
  if (report === undefined) return [];
  return [report.ok ? `${stream}: ok, ${report.head.position} events` : formatFailure(stream, report)];
}

function formatReport(report: PoolReport): string[] {
  const name = report.pool ?? "export";
  if (!report.ok) return [formatFailure(name, report)];
  if ("deletion" in report) return [formatDeletion(report.deletion)];
  const { after, head, executions, leases, openLeases, payloadsLeftOut, restores, snapshots = 0 } = report;
  const events = `${head.position - (after?.position ?? 0)} events${after ? ` after position ${after.position}` : ""}`;
  const recomputed = snapshots > 0 ? `, ${snapshots} snapshots recomputed` : "";
  const omitted =
    payloadsLeftOut > 0 ? `, ${payloadsLeftOut} payloads ${report.pool === null ? "left out" : "removed"}` : "";
  return [
    `${name}: ok, ${events}, ${executions} executions, ${leases} leases (${openLeases} open)${recomputed}${omitted}`,
    ...restores.map(describeRestore),
    `head ${formatHead(head)}`,
  ];
}

export async function runVerify(flags: VerifyFlags): Promise<void> {
  const { pools, access, deletions } = await createVerifyReport(flags);
  const ok = [...pools, access, deletions].every((report) => report?.ok !== false);
  const streamLines = [
    ...formatStreamReport(ACCESS_STREAM, access),
    ...formatStreamReport(DELETIONS_STREAM, deletions),
  ];
  if (flags.json) printJson({ ok, pools, access, deletions });
  else for (const line of [...streamLines, ...pools.flatMap(formatReport)]) printLine(line);
  if (!ok) process.exitCode = EXIT_FAILED;
}

/** Never overwrites a file, and deletes a partial one so that it cannot be mistaken for a complete export. */
async function writeNewFile(path: string, lines: AsyncIterable<string>): Promise<void> {
  const file = await open(path, "wx", 0o600);
  try {
    await pipeline(lines, file.createWriteStream({ flush: true, highWaterMark: WRITE_AHEAD_BYTES }));
  } catch (error) {
    await rm(path);
    throw error;
  }
}

export function runExport(flags: ExportFlags): Promise<void> {
  return withStoredPool(flags, async (ledger, pool) => {
    const poolExport = await PoolExport.open(ledger, pool, !flags.payloads || flags.redact);
    async function* generateText(): AsyncGenerator<string> {
      // Control characters occur only inside strings, where `\u` escapes are valid JSON.
      for await (const lines of poolExport.generateLines()) yield `${lines.map(escapeControlCharacters).join("\n")}\n`;
    }
    await (flags.output === undefined
      ? pipeline(generateText(), process.stdout, { end: false })
      : writeNewFile(flags.output, generateText()));
    process.stderr.write(`${pool}: exported ${poolExport.eventCount} events\nhead ${formatHead(poolExport.head)}\n`);
  });
}

function formatEventLine({ position, at, type, actor, correlationId, text }: FormattedEvent): string {
  const actorLabel = actor.name === undefined ? actor.subject : `${quoteValue(actor.name)} on ${actor.subject}`;
  return escapeControlCharacters(
    `${String(position).padStart(6)}  ${at}  ${type.padEnd(20)}  ${text}  [${actorLabel}, ${correlationId}]`,
  );
}

export function runShow(flags: ShowFlags): Promise<void> {
  const { execution: executionId, container: containerId, member: memberId, tenant: tenantId, json } = flags;
  const filter = { executionId, containerId, memberId, tenantId, correlationId: flags.correlation };
  if (Object.values(filter).every((value) => value === undefined)) {
    throw new UsageError("specify one of --execution, --container, --member, --tenant or --correlation");
  }
  return withStoredPool(flags, async (ledger, pool) => {
    const start = await ledger.readStart(pool);
    const range = start.position === 0 ? "" : ` after position ${start.position}`;
    if (start.position > 0)
      printDiagnostic(`${pool}: retention has deleted the events up to position ${start.position}`);
    // Streamed, because one tenant's events can be most of the ledger.
    async function* generateLines(): AsyncGenerator<string> {
      let count = 0;
      for await (const event of filterHistory(readLedgerHistory(ledger, pool, undefined, start), filter)) {
        yield json ? `${count === 0 ? "[" : ","}\n${formatJson(event)}` : `${formatEventLine(event)}\n`;
        count += 1;
      }
      if (count === 0) throw new LeaseholdError("not_found", `no event of pool "${pool}"${range} matches`);
      if (json) yield "\n]\n";
    }
    await pipeline(generateLines(), process.stdout, { end: false });
  });
}
