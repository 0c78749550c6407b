// Restores the access stream or the deletions stream. A restore must neither revive a revoked token nor forget a
// deletion, so it discards no readable record of the live stream.
import { decodeUntypedCommit } from "../storage/ledger/chain.ts";
import type { UntypedEvent, UntypedLedgerEvent } from "../storage/ledger/chain.ts";
import { CommitBuilder } from "../storage/ledger/commit-builder.ts";
import { EMPTY_HEAD, LedgerError } from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger, LedgerReader, LedgerWriter } from "../storage/ledger/ledger.ts";
import { hasHistory } from "../storage/ledger/lookups.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { systemRandom } from "../platform/random.ts";
import { appendBatched } from "./batches.ts";
import { CANNOT_DISCARD_MESSAGE, ignoreCorruption } from "./compare.ts";
import type { Comparison } from "./compare.ts";
import { readVerifiedCommits } from "./history.ts";
import { TemporaryMap } from "./temporary-map.ts";

/**
 * - `kept`: the live stream continues the backup's, and its records stay.
 * - `restored`: the live stream had no record that the backup lacks.
 * - `merged`: the two had diverged, and the live stream's own records now follow the backup's.
 * - `incomplete`: as `merged`, but a corrupt record hides the rest of the live stream.
 */
export type RecordsOutcome = "kept" | "restored" | "merged" | "incomplete";

/** The records of a live stream that a backup lacks, buffered outside the ledger while the stream is rewritten. */
class LiveRecords implements Disposable {
  count = 0;
  isComplete = true;
  readonly #records = new TemporaryMap<number, UntypedLedgerEvent>();

  async collect(stream: string, live: LedgerReader, backup: Ledger, after: Head): Promise<void> {
    try {
      for await (const commit of readVerifiedCommits(live, stream, after)) {
        for (const event of decodeUntypedCommit(commit)) {
          const isShared = this.count === 0 && (await hasHistory(backup, stream, event));
          if (!isShared) this.#records.set(this.count++, event);
        }
      }
    } catch (error) {
      if (!(error instanceof LedgerError && error.code === "ledger_damaged")) throw error;
      this.isComplete = false;
    }
  }

  /** Each record as a commit of its own, chained after `after`, with its original time and actor. */
  *createCommits(after: Head): Generator<Commit> {
    for (let [index, head] = [0, after]; index < this.count; index += 1) {
      const event = this.#records.get(index)!;
      const builder = new CommitBuilder<UntypedEvent>(head, event.at, systemRandom);
      builder.add(event, event.correlationId, event.actor);
      const commit = builder.seal();
      head = commit;
      yield commit;
    }
  }

  [Symbol.dispose](): void {
    this.#records[Symbol.dispose]();
  }
}

export async function restoreRecords(
  stream: string,
  backup: Ledger,
  writer: LedgerWriter,
  { backupHead, identicalPosition }: Comparison,
  replaced: Ledger | undefined,
): Promise<RecordsOutcome> {
  const live = replaced ?? writer;
  const isContinued = await ignoreCorruption(hasHistory(live, stream, backupHead));
  using records = new LiveRecords();
  await records.collect(stream, live, backup, isContinued ? backupHead : EMPTY_HEAD);
  const isIntact = records.isComplete && identicalPosition === backupHead.position;
  if (isContinued && isIntact && live === writer) return "kept";

  await writer.truncate?.(stream, identicalPosition);
  let head = await writer.readHead(stream);
  if (await hasHistory(backup, stream, head)) {
    head = await appendBatched(writer, stream, head, readVerifiedCommits(backup, stream, head));
  } else if (identicalPosition < backupHead.position) {
    throw new LeaseholdError("invalid_request", `the stream ${stream} ${CANNOT_DISCARD_MESSAGE}`);
  }
  await appendBatched(writer, stream, head, records.createCommits(head));
  if (!records.isComplete) return "incomplete";
  if (isContinued) return "kept";
  return records.count > 0 ? "merged" : "restored";
}
