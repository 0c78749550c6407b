// The files that a restore leaves beside a ledger. They hold tenants' content, so removals have to reach them.
import { readdir, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { decodeUntypedCommit } from "../chain.ts";
import { getSnapshotStream, LedgerError } from "../ledger.ts";
import type { CopyDeletion, Ledger } from "../ledger.ts";

/** A vacuumed copy of the ledger before a restore, a corrupt ledger as it was, and the unfinished successor of one. */
const COPY_KINDS = ["replaced", "corrupt", "restoring"] as const;
const COPY_SUFFIX = new RegExp(`^\\.(${COPY_KINDS.join("|")})-(\\d{8}T\\d{9}Z)(-wal|-shm|-journal)?$`);

/** The results sort by time. */
function formatTimestamp(time: Date): string {
  return time.toISOString().replace(/[-:.]/g, "");
}

export function getCopyPath(ledgerPath: string, kind: (typeof COPY_KINDS)[number], time: Date): string {
  return `${ledgerPath}.${kind}-${formatTimestamp(time)}`;
}

async function hasPayloadsOf(copy: Ledger, pool: string, tenantId: string, signal?: AbortSignal): Promise<boolean> {
  const snapshotStreams = (await copy.listSnapshotIds(pool)).map((id) => getSnapshotStream(pool, id));
  const quotedId = JSON.stringify(tenantId);
  for (const stream of [pool, ...snapshotStreams]) {
    for await (const commit of copy.read(stream, (await copy.readStart(stream)).position)) {
      signal?.throwIfAborted();
      if (!commit.facts.includes(quotedId)) continue;
      for (const { data, payload } of decodeUntypedCommit(commit))
        if (payload !== undefined && (data as { tenantId?: string }).tenantId === tenantId) return true;
    }
  }
  return false;
}

/** See `Ledger.deleteCopies`. A file that cannot be searched is deleted too. */
export async function deleteCopies(
  ledgerPath: string,
  openCopy: (path: string) => Ledger,
  { pool, tenantId, signal, createdBefore }: CopyDeletion & { pool: string; tenantId: string | undefined },
): Promise<void> {
  async function mayHaveContent(path: string): Promise<boolean> {
    let copy: Ledger | undefined;
    try {
      copy = openCopy(path);
      if (tenantId === undefined) return (await copy.readHead(pool)).position > 0;
      return await hasPayloadsOf(copy, pool, tenantId, signal);
    } catch (error) {
      if (error instanceof LedgerError) return true;
      throw error;
    } finally {
      await copy?.close();
    }
  }
  const [directory, ledgerName] = [dirname(ledgerPath), basename(ledgerPath)];
  for (const name of await readdir(directory)) {
    const match = name.startsWith(ledgerName) ? COPY_SUFFIX.exec(name.slice(ledgerName.length)) : null;
    if (match === null) continue;
    const [path, [, kind, timestamp, sideFileSuffix]] = [join(directory, name), match];
    if (createdBefore !== undefined && timestamp! >= formatTimestamp(new Date(createdBefore))) continue;
    // The others can have removed bytes in their free pages or write-ahead log, which no search finds.
    const isSearchable = kind === "replaced" && sideFileSuffix === undefined;
    if (!isSearchable || (await mayHaveContent(path))) await rm(path, { force: true });
  }
}
