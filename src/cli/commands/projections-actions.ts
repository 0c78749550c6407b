// Implements the `projections` commands. Each covers `--pool`, or else every pool of the ledger.
import { selectPools, withLedger } from "../../audit/source.ts";
import type { LedgerFlags } from "../../audit/source.ts";
import { listStorePaths } from "../../storage/checkpoints/directory.ts";
import { listProjectionNames, inspectStore, verifyStore } from "../../storage/checkpoints/inspect.ts";
import type { StoreReport } from "../../storage/checkpoints/inspect.ts";
import { rebuildStores } from "../../storage/checkpoints/rebuild.ts";
import { getProjectionsDirectory } from "../../storage/data-location.ts";
import { checkNotImporting } from "../../storage/ledger/importing.ts";
import type { Head, Ledger } from "../../storage/ledger/ledger.ts";
import { EXIT_FAILED, UsageError } from "../common/exit.ts";
import { printJson, printTable } from "../common/output.ts";
import type { Columns, JsonFlag } from "../common/output.ts";
import { quoteValue } from "../../protocol/errors.ts";

export type ProjectionsFlags = LedgerFlags & JsonFlag;

type StoreRow = StoreReport & { readonly store: string | null };

/** A missing store fails `verify`, so that a wrong `--data` does not pass as a verified store. */
const MISSING: StoreRow = { store: null, position: null, problem: "missing" };

const BAR_CHARS = 30;

/** Prints to standard error: one redrawn line on a terminal, and otherwise one line per 10%. */
class ProgressBar implements Disposable {
  readonly #label: string;
  readonly #startPosition: number;
  #step = -1;

  constructor(label: string, start: Head) {
    this.#label = label;
    this.#startPosition = start.position;
  }

  /** `position` may exceed `lastPosition`, because a served pool grows during the replay. */
  update(position: number, lastPosition: number): void {
    const [done, total] = [position - this.#startPosition, lastPosition - this.#startPosition];
    const { stderr } = process;
    const fraction = Math.min(1, done / total);
    const step = Math.floor(fraction * (stderr.isTTY ? 100 : 10));
    if (step <= this.#step) return;
    this.#step = step;
    const bar = "#".repeat(Math.floor(fraction * BAR_CHARS)).padEnd(BAR_CHARS, "-");
    const line = `${this.#label} [${bar}] ${Math.floor(fraction * 100)}% ${Math.min(done, total)}/${total} events`;
    stderr.write(stderr.isTTY ? `\r${line}` : `${line}\n`);
  }

  [Symbol.dispose](): void {
    if (process.stderr.isTTY && this.#step >= 0) process.stderr.write("\n");
  }
}

async function printPerPool<Row extends object>(
  flags: ProjectionsFlags,
  createRows: (ledger: Ledger, pool: string, dir: string) => Promise<Row[]>,
  columns: Columns<Row>,
): Promise<Row[]> {
  const rows: ({ pool: string } & Row)[] = [];
  await withLedger(flags, async (ledger) => {
    for (const pool of await selectPools(ledger, flags.pool)) {
      for (const row of await createRows(ledger, pool, getProjectionsDirectory({ dataDir: flags.data })))
        rows.push({ pool, ...row });
    }
  });
  if (flags.json) printJson(rows);
  else printTable(rows, { POOL: (row) => row.pool, ...columns });
  return rows;
}

async function reportEachStore(
  dir: string,
  pool: string,
  report: (path: string) => Promise<StoreReport>,
): Promise<StoreRow[]> {
  const rows: StoreRow[] = [];
  for (const store of listStorePaths(dir, pool)) rows.push({ store, ...(await report(store)) });
  return rows.length === 0 ? [MISSING] : rows;
}

function formatIndexing({ indexing }: StoreReport): string | undefined {
  return indexing && `indexing the history before position ${indexing.missingThrough}; at ${indexing.position}`;
}

export async function listProjections(flags: ProjectionsFlags): Promise<void> {
  await printPerPool(
    flags,
    async (ledger, pool, dir) => {
      const stores = await reportEachStore(dir, pool, (path) => inspectStore(ledger, pool, path));
      // Read the head last, or a store that is being written could be ahead of it.
      const { position: head } = await ledger.readHead(pool);
      return stores.flatMap((row) =>
        listProjectionNames().map((name) => ({ name, ...row, head, lag: head - (row.position ?? 0) })),
      );
    },
    {
      NAME: (row) => row.name,
      POSITION: (row) => row.position,
      LAG: (row) => row.lag,
      STORE: (row) => row.store,
      STATUS: (row) => row.problem ?? formatIndexing(row) ?? "ok",
    },
  );
}

export async function rebuildProjections(name: string | undefined, flags: ProjectionsFlags): Promise<void> {
  const names = listProjectionNames();
  if (name !== undefined && !names.includes(name)) {
    throw new UsageError(`there is no projection ${quoteValue(name)}; there are ${names.join(", ")}`);
  }
  const rows = await printPerPool(
    flags,
    async (ledger, pool, dir) => {
      await checkNotImporting(ledger, pool);
      const { position: head } = await ledger.readHead(pool);
      using bar = new ProgressBar(pool, await ledger.readStart(pool));
      const onProgress = (position: number): void => bar.update(position, head);
      return await rebuildStores({ ledger, pool, projectionsDir: dir, onProgress });
    },
    {
      POSITION: (row) => row.position,
      STORE: (row) => row.store,
      RESULT: (row) =>
        row.isSwapped ? "rebuilt" : "rebuilt, but its controller has not loaded it; restart that controller",
    },
  );
  if (rows.some((row) => !row.isSwapped)) process.exitCode = EXIT_FAILED;
}

export async function verifyProjections(flags: ProjectionsFlags): Promise<void> {
  const rows = await printPerPool(
    flags,
    (ledger, pool, dir) =>
      reportEachStore(dir, pool, async (path) => {
        using bar = new ProgressBar(pool, await ledger.readStart(pool));
        return await verifyStore({ ledger, pool, path, onProgress: (done, total) => bar.update(done, total) });
      }),
    {
      POSITION: (row) => row.position,
      STORE: (row) => row.store,
      RESULT: (row) => row.problem ?? "matches the replay",
    },
  );
  if (rows.every((row) => row.problem === null)) return;
  process.stderr.write("error: not every store matches its ledger; run `leasehold projections rebuild`\n");
  process.exitCode = EXIT_FAILED;
}
