// Folds the history again, and compares the state with each stored snapshot. A controller trusts a snapshot's content,
// and the chain shows only that it has not changed since it was written.
import { decodeUntypedCommit } from "../storage/ledger/chain.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import type { Commit, Ledger } from "../storage/ledger/ledger.ts";
import { MissingPayloads } from "../storage/ledger/missing-payloads.ts";
import type { Snapshot, SnapshotHeader, SnapshotPayload } from "../storage/snapshots/format.ts";
import { readSnapshot } from "../storage/snapshots/read.ts";
import { quoteId, ViolationError } from "./checker/violation.ts";
import { toFailure } from "./failure.ts";
import type { VerifyFailure } from "./failure.ts";
import { LiveReplay } from "./live-replay.ts";
import { checkUnlessRetired } from "./snapshot-records.ts";

export interface RecomputeJob {
  readonly pool: string;
  readonly base: Snapshot | undefined;
  /** The other snapshots from the base on, oldest first. */
  readonly snapshots: readonly Snapshot[];
}

type Commits = AsyncIterable<Commit> | Iterable<Commit>;

function serializeHeader({ head, at, ledgerId, restores }: SnapshotHeader): string {
  return JSON.stringify([head.position, head.hash, at, ledgerId, restores]);
}

class SnapshotComparison {
  readonly #ledger: Ledger;
  readonly #job: RecomputeJob;
  readonly #receivedCommits: Commits;
  /** The payloads that a snapshot refers to, and that it or the history lacks. */
  readonly #missingPayloads = new MissingPayloads();

  constructor(ledger: Ledger, job: RecomputeJob, receivedCommits: Commits) {
    this.#receivedCommits = receivedCommits;
    this.#ledger = ledger;
    this.#job = job;
  }

  async run(): Promise<void> {
    const ledger = this.#ledger;
    const { pool, base, snapshots } = this.#job;
    if (base !== undefined) {
      for await (const { payloads } of readSnapshot(ledger, pool, base))
        for (const { tenantId, text } of payloads) if (text === undefined) this.#addGap(base, tenantId);
    }
    if (snapshots.length > 0) await this.#compareSnapshots();
    // Searched here, because a record that is before a snapshot does not explain what that snapshot lacks.
    const position = (snapshots.at(-1) ?? base)?.head.position ?? 0;
    const unrecorded = await this.#missingPayloads.findUnrecordedInLedger(ledger, pool, position);
    if (unrecorded !== undefined)
      throw new ViolationError("snapshot", unrecorded - 1, "a payload that its snapshot refers to is missing");
  }

  #addGap({ head }: Snapshot, tenantId: string): void {
    this.#missingPayloads.add(head.position + 1, tenantId);
  }

  async #compareSnapshots(): Promise<void> {
    const ledger = this.#ledger;
    const { pool, base, snapshots } = this.#job;
    const until = base?.head.position ?? 0;
    // A replay that started from another snapshot at the position of `base` would compare that one with itself.
    const excludedIds = snapshots.filter(({ head }) => head.position === until).map(({ snapshotId }) => snapshotId);
    using replay = await LiveReplay.open({ ledger, pool, until, excludedIds });
    await using commits = this.#readCommits(replay);
    for (const snapshot of snapshots) {
      const { position } = snapshot.head;
      while (replay.replica.head.position < position) {
        const { value: commit } = await commits.next();
        if (commit === undefined) break;
        // It verifies no hash, because the check of the history does that.
        const events = decodeUntypedCommit(commit) as LedgerEvent[];
        replay.applyEvents(events);
        for (const event of events) this.#missingPayloads.observeRecord(event);
      }
      await checkUnlessRetired({ store: ledger, pool }, position, () => this.#compare(snapshot, replay));
    }
  }

  async *#readCommits({ replica }: LiveReplay): AsyncGenerator<Commit, undefined> {
    yield* this.#receivedCommits;
    yield* this.#ledger.read(this.#job.pool, replica.head.position);
  }

  async #compare(snapshot: Snapshot, replay: LiveReplay): Promise<void> {
    const fail = (difference: string): never => {
      const problem = `snapshot ${quoteId(snapshot.snapshotId)} differs from the history in ${difference}`;
      throw new ViolationError("snapshot", snapshot.head.position, problem);
    };
    const expected = replay.listContent();
    if (serializeHeader(snapshot) !== serializeHeader(expected.header)) fail("its header");
    using expectedRows = Iterator.from(expected.rows).filter((row) => row !== undefined);
    using expectedPayloads = Iterator.from(expected.payloads);
    for await (const { rows, payloads } of readSnapshot(this.#ledger, this.#job.pool, snapshot)) {
      for (const payload of payloads) {
        if (!this.#comparePayload(snapshot, payload, expectedPayloads.next().value))
          fail(`the payload of event ${payload.position}`);
      }
      for (const { table, key, row } of rows) {
        const other = expectedRows.next().value;
        if (table !== other?.table || key !== other.key || JSON.stringify(row) !== JSON.stringify(other.row))
          fail(`row ${quoteId(key)} of table ${quoteId(table)}`);
      }
    }
    const [omittedRow, omittedPayload] = [expectedRows.next().value, expectedPayloads.next().value];
    if (omittedRow !== undefined) fail(`row ${quoteId(omittedRow.key)} of table ${quoteId(omittedRow.table)}`);
    if (omittedPayload !== undefined) fail(`the payload of event ${omittedPayload.position}`);
  }

  #comparePayload(snapshot: Snapshot, stored: SnapshotPayload, expected: SnapshotPayload | undefined): boolean {
    if (stored.position !== expected?.position || stored.tenantId !== expected.tenantId) return false;
    if (stored.text !== undefined && expected.text !== undefined) return stored.text === expected.text;
    // What the base lacks has been counted as its own gap.
    const isFromBase = stored.position <= (this.#job.base?.head.position ?? 0);
    if (stored.text === undefined || !isFromBase) this.#addGap(snapshot, stored.tenantId);
    return true;
  }
}

/** Resolves with the first failure, if there is one. `receivedCommits` follow the base, and the rest are read from `ledger`. */
export function recomputeSnapshots(
  ledger: Ledger,
  job: RecomputeJob,
  receivedCommits: Commits = [],
): Promise<VerifyFailure | undefined> {
  return new SnapshotComparison(ledger, job, receivedCommits).run().then(() => undefined, toFailure);
}
