// Pagination for list commands.
import type { Command } from "commander";
import { DEFAULT_PAGE_ENTRIES, MAX_PAGE_ENTRIES } from "../../protocol/limits.ts";
import type { Page } from "../../protocol/results.ts";
import { printJson, printTable, printDiagnostic } from "./output.ts";
import type { Columns, JsonFlag } from "./output.ts";
import { parsePositiveInteger } from "./values.ts";

export interface PagingFlags extends JsonFlag {
  readonly limit: number;
  readonly after?: string | undefined;
}

export function addPagingOptions(command: Command): Command {
  return command
    .option("--limit <n>", "the maximum number of entries", parsePositiveInteger, DEFAULT_PAGE_ENTRIES)
    .option("--after <next>", "continue after the previous page");
}

/** Reads pages until there are `limit` entries or no further page. */
export async function readPages<Entry>(
  { limit, after }: PagingFlags,
  read: (paging: { limit: number; after: string | null }) => Promise<Page<Entry>>,
): Promise<Page<Entry>> {
  const all: Page<Entry> = { entries: [], next: after ?? null };
  do {
    const page = await read({ limit: Math.min(limit - all.entries.length, MAX_PAGE_ENTRIES), after: all.next });
    all.entries.push(...page.entries);
    all.next = page.next;
  } while (all.next !== null && all.entries.length < limit);
  return all;
}

export function printPage<Entry>(flags: PagingFlags, page: Page<Entry>, columns: Columns<Entry>): void {
  if (flags.json) return printJson(page);
  printTable(page.entries, columns);
  if (page.next !== null) printDiagnostic(`there are more entries: increase --limit, or add --after ${page.next}`);
}
