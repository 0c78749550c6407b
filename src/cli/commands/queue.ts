import { setTimeout } from "node:timers/promises";
import { Option } from "commander";
import type { Command } from "commander";
import type { Page, QueueEntry } from "../../protocol/results.ts";
import { formatJson, formatTable } from "../common/output.ts";
import type { Columns } from "../common/output.ts";
import { addPagingOptions, printPage, readPages } from "../common/paging.ts";
import type { PagingFlags } from "../common/paging.ts";
import { addViewOptions, withView } from "../common/pool-view.ts";
import type { ViewFlags } from "../common/pool-view.ts";
import { formatExecutionClass } from "../common/work-options.ts";
import { addCommand } from "../common/options.ts";

const WATCH_INTERVAL_MS = 500;
const CLEAR_SCREEN = "\x1b[H\x1b[J";
/** The header, the truncation marker and the cursor's line. */
const RESERVED_LINE_COUNT = 3;

interface QueueFlags extends ViewFlags, PagingFlags {
  readonly poolKey?: string;
  readonly watch?: boolean;
  readonly explain?: boolean;
}

const COLUMNS: Columns<QueueEntry> = {
  TENANT: (entry) => entry.borrowerTenantId,
  "TENANTS AHEAD": (entry) => entry.tenantsAheadInRotation,
  POSITION: (entry) => entry.positionInTenant,
  EXECUTION: (entry) => entry.executionId,
  PIPELINE: (entry) => entry.pipelineName ?? entry.pipelineRtId,
  CLASS: (entry) => formatExecutionClass(entry.executionClass),
  QUEUED: (entry) => entry.queuedAtUtc,
  "BLOCKED BY": (entry) => entry.blockedBy,
  "ESTIMATED START": (entry) => entry.estimatedStartAtUtc,
  "LEASED ON": (entry) => entry.leasedOnMemberId,
};

/** Redraws a terminal, and otherwise appends each changed result. Runs until Ctrl-C. */
async function watchQueue(flags: QueueFlags, read: (limit: number) => Promise<Page<QueueEntry>>): Promise<never> {
  const { stdout } = process;
  const isScreen = stdout.isTTY && stdout.rows > RESERVED_LINE_COUNT && !flags.json;
  for (let previousText = ""; ; await setTimeout(WATCH_INTERVAL_MS)) {
    if (stdout.writableNeedDrain) continue;
    const page = await read(
      isScreen ? Math.max(1, Math.min(flags.limit, stdout.rows - RESERVED_LINE_COUNT)) : flags.limit,
    );
    const text = flags.json ? formatJson(page) : formatTable(page.entries, COLUMNS) + (page.next === null ? "" : "…");
    // Truncate lines: a wrapped line would scroll the header off the screen.
    const truncateLines = (): string => text.replace(new RegExp(`^(.{${stdout.columns}}).+`, "gmu"), "$1");
    if (text !== previousText) stdout.write(`${isScreen ? CLEAR_SCREEN + truncateLines() : text}\n`);
    previousText = text;
  }
}

export function addQueue(program: Command): void {
  const command = addCommand(program, "queue", "show what runs, and what waits in which order", "tenant");
  addPagingOptions(command)
    .option("--pool-key <key>", "only work that has this key")
    .option("--explain", "add blockedBy and estimatedStartAtUtc to --json; the table always has them")
    .addOption(new Option("--watch", "keep it up to date until Ctrl-C").conflicts(["at", "after"]));
  addViewOptions(command, "queue --pool etl --watch", "queue --tenant acme --at 2027-01-31T09:00:00Z").action(
    (flags: QueueFlags) =>
      withView(flags, async (pool) => {
        const filter = { tenantId: flags.tenant, poolKey: flags.poolKey, explain: flags.explain ?? !flags.json };
        const read = (limit: number): Promise<Page<QueueEntry>> =>
          readPages({ ...flags, limit }, (paging) => pool.queue({ ...filter, ...paging }));
        if (flags.watch) await watchQueue(flags, read);
        else printPage(flags, await read(flags.limit), COLUMNS);
      }),
  );
}
