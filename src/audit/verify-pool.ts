// `audit verify` on a ledger: checks a pool's history, and meanwhile recomputes its snapshots on a second thread.
import { once } from "node:events";
import { startThread } from "../platform/threads.ts";
import { checkNotImporting } from "../storage/ledger/importing.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { listSnapshots } from "../storage/snapshots/find.ts";
import { sendCommits } from "./commit-channel.ts";
import { toFailure } from "./failure.ts";
import type { VerifyFailure } from "./failure.ts";
import { readLedgerHistory } from "./history.ts";
import type { History } from "./history.ts";
import type { NotedHead } from "./noted-head.ts";
import { findOrigin, findOriginBefore, isSnapshotRetired } from "./origin.ts";
import type { RecomputeJob } from "./recompute-snapshots.ts";
import type { LedgerFlags } from "./source.ts";
import { auditHistory } from "./verify.ts";
import type { VerifyResult } from "./verify.ts";

export interface VerifyOptions {
  /** The location of the ledger. With it, snapshots are recomputed on a thread. */
  readonly flags?: LedgerFlags | undefined;
  readonly noted?: NotedHead | undefined;
  /** The history up to `noted` was verified earlier, so the check begins at the last snapshot that it recorded. */
  readonly isContinued?: boolean | undefined;
}

interface Recomputation extends AsyncDisposable {
  /** Yields `history`, and may use its commits. */
  observe(history: History): History;
  getFailure(): Promise<VerifyFailure | undefined>;
}

function startRecomputation(ledger: Ledger, job: RecomputeJob, flags: LedgerFlags | undefined): Recomputation {
  if (flags === undefined || job.snapshots.length === 0) {
    return {
      observe: (history) => history,
      getFailure: async () =>
        (job.base ?? job.snapshots[0])
          ? (await import("./recompute-snapshots.ts")).recomputeSnapshots(ledger, job)
          : undefined,
      [Symbol.asyncDispose]: async () => {},
    };
  }
  const { port1, port2: port } = new MessageChannel();
  const thread = startThread(
    "audit/recompute-thread",
    { flags: { data: flags.data, ledger: flags.ledger }, job, port },
    [port],
  );
  const result = once(thread, "message") as Promise<[VerifyFailure | undefined]>;
  // It is not awaited if the history fails first.
  result.catch(() => {});
  return {
    observe: (history) => sendCommits(port1, history, job.snapshots.at(-1)!.head.position),
    getFailure: async () => (await result)[0],
    [Symbol.asyncDispose]: () => thread[Symbol.asyncDispose](),
  };
}

async function verifyOnce(ledger: Ledger, pool: string, options: VerifyOptions): Promise<VerifyResult> {
  const { flags, noted, isContinued } = options;
  const origin = await (isContinued ? findOriginBefore(ledger, pool, noted?.position ?? 0) : findOrigin(ledger, pool));
  const { base } = origin;
  // Read after the start, so that it includes the record of that start.
  const head = await ledger.readHead(pool);
  const minPosition = base?.head.position ?? 0;
  const snapshots = [];
  for await (const snapshot of listSnapshots(ledger, pool, { maxPosition: head.position })) {
    if (snapshot.head.position < minPosition) break;
    if (snapshot.snapshotId !== base?.snapshotId) snapshots.push(snapshot);
  }
  await using recomputation = startRecomputation(ledger, { pool, base, snapshots: snapshots.reverse() }, flags);
  const history = recomputation.observe(readLedgerHistory(ledger, pool, head, base?.head ?? origin.start));
  const result = await auditHistory(history, noted, origin);
  if (!result.ok && result.rule !== "trimmed") return result;
  return (await recomputation.getFailure()) ?? (result.ok ? { ...result, snapshots: snapshots.length } : result);
}

/** Starts again if retention deletes what it is reading. */
export async function verifyPool(ledger: Ledger, pool: string, options: VerifyOptions = {}): Promise<VerifyResult> {
  await checkNotImporting(ledger, pool);
  for (let failedPosition: number | undefined; ;) {
    const start = await ledger.readStart(pool);
    try {
      const result = await verifyOnce(ledger, pool, options).catch(toFailure);
      if (result.ok || result.rule !== "snapshot" || result.position === failedPosition) return result;
      if (!(await isSnapshotRetired(ledger, pool, result.position))) return result;
      failedPosition = result.position;
    } catch (error) {
      // Not a test of its class, which an error from the thread has lost.
      if ((await ledger.readStart(pool)).position === start.position) throw error;
    }
  }
}
