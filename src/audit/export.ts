// `audit export`: a pool's retained history, with the snapshots that a controller needs to serve it.
import { LeaseholdError, quoteValue } from "../protocol/errors.ts";
import { decodeUntypedCommit, removePayloads } from "../storage/ledger/chain.ts";
import type { UntypedLedgerEvent } from "../storage/ledger/chain.ts";
import { getSnapshotStream, HistoryTrimmedError, LedgerError, toHead } from "../storage/ledger/ledger.ts";
import type { Commit, Head, Ledger } from "../storage/ledger/ledger.ts";
import { MissingPayloads } from "../storage/ledger/missing-payloads.ts";
import { getSnapshotPosition } from "../storage/snapshots/format.ts";
import { readSnapshot, readSnapshotInfo } from "../storage/snapshots/read.ts";
import { readAccessRecords, selectRevocations } from "./export-access.ts";
import { createExportHeader, formatExportLines, getTenantId } from "./export-lines.ts";
import type { ExportHeader, Redacted } from "./export-lines.ts";
import { formatHead, readCheckedCommits, readLedgerHistory, readVerifiedCommits } from "./history.ts";
import { findOrigin } from "./origin.ts";
import type { Origin } from "./origin.ts";
import { SnapshotRecords } from "./snapshot-records.ts";

/** Runs before any output: a mistyped `--redact` tenant would export the payloads that were meant to be omitted. */
async function checkTenantsExist({ store, pool, start, base }: Origin, tenantIds: readonly string[]): Promise<void> {
  const unseen = new Set<unknown>(tenantIds);
  for await (const { payloads, rows } of base === undefined ? [] : readSnapshot(store, pool, base)) {
    for (const { tenantId } of payloads) unseen.delete(tenantId);
    // The usage of a tenant whose events were all trimmed remains.
    for (const { row } of rows) unseen.delete((Object(row) as { tenantId?: string }).tenantId);
  }
  if (unseen.size === 0) return;
  for await (const { events } of readLedgerHistory(store, pool, undefined, start))
    for (const event of events) if (unseen.delete(getTenantId(event)) && unseen.size === 0) return;
  throw new LeaseholdError("not_found", `--redact: pool "${pool}" has no tenant ${quoteValue(String([...unseen][0]))}`);
}

function createOvertakenError(pool: string, part: string): LedgerError {
  return new LedgerError(
    "ledger_unavailable",
    `retention deleted ${part} of pool "${pool}" during the export; run it again`,
  );
}

export class PoolExport {
  /** The last event that has been exported. */
  head: Head;
  readonly #origin: Origin;
  readonly #minHead: Head;
  readonly #isOmitted: ((event: UntypedLedgerEvent) => boolean) | undefined;
  readonly #records: SnapshotRecords;
  readonly #missingPayloads = new MissingPayloads();
  readonly #exportedIds = new Set<string>();
  /** Undefined after the first line. */
  #header: ExportHeader | undefined;

  private constructor(origin: Origin, minHead: Head, header: ExportHeader) {
    const { redacted } = header;
    const tenantIds = new Set<unknown>(redacted === true ? [] : redacted);
    this.#isOmitted = redacted && ((event) => redacted === true || tenantIds.has(getTenantId(event)));
    [this.#origin, this.head, this.#minHead, this.#header] = [origin, origin.start, minHead, header];
    this.#records = new SnapshotRecords(origin);
  }

  static async open(ledger: Ledger, pool: string, redacted?: Redacted): Promise<PoolExport> {
    if (Array.isArray(redacted)) await checkTenantsExist(await findOrigin(ledger, pool), redacted);
    const allRecords = await readAccessRecords(ledger);
    const records = redacted === undefined ? allRecords : selectRevocations(allRecords);
    const origin = await findOrigin(ledger, pool);
    const head = await ledger.readHead(pool);
    const header = createExportHeader({
      exportHead: formatHead(head),
      exportStart: origin.base && formatHead(origin.start),
      redacted,
      accessRecords: records.length > 0 ? records : undefined,
    });
    return new PoolExport(origin, head, header);
  }

  get eventCount(): number {
    return this.head.position - this.#origin.start.position;
  }

  /** Yields the lines of one commit at a time. */
  async *generateLines(): AsyncGenerator<string[]> {
    const { pool, base } = this.#origin;
    try {
      if (base !== undefined) yield* this.#exportSnapshot(base.snapshotId);
      yield* this.#exportHistory();
    } catch (error) {
      if (!(error instanceof HistoryTrimmedError)) throw error;
      throw createOvertakenError(pool, `the events up to position ${error.start.position}`);
    }
  }

  /**
   * A removal that runs meanwhile is recorded after `#minHead`. The export then continues up to that record, because
   * without it the missing payloads would be corruption.
   */
  async *#exportHistory(): AsyncGenerator<string[]> {
    const { store, pool } = this.#origin;
    for (let head = this.#minHead; head.position > this.head.position; head = await store.readHead(pool)) {
      for await (const { commit, events } of readCheckedCommits(store, pool, head, this.head)) {
        for (const event of events) this.#missingPayloads.observe(event);
        for (const event of events) this.#records.observe(event);
        yield this.#formatLines(commit);
        this.head = toHead(commit);
        if (commit.position < this.#minHead.position || this.#missingPayloads.findUnrecorded() !== undefined) continue;
        for (const snapshotId of this.#listUnexportedIds())
          if (await readSnapshotInfo(store, pool, snapshotId)) yield* this.#exportSnapshot(snapshotId);
        if (this.#listUnexportedIds().length === 0 && this.#missingPayloads.findUnrecorded() === undefined) return;
      }
    }
    this.#missingPayloads.check();
    await this.#records.check();
  }

  #listUnexportedIds(): string[] {
    return this.#records.listRequiredIds().filter((id) => !this.#exportedIds.has(id));
  }

  async *#exportSnapshot(snapshotId: string): AsyncGenerator<string[]> {
    const { store, pool } = this.#origin;
    const position = getSnapshotPosition(snapshotId);
    let lastType: string | undefined;
    for await (const commit of readVerifiedCommits(store, getSnapshotStream(pool, snapshotId))) {
      for (const event of decodeUntypedCommit(commit)) {
        if (lacksSnapshotPayloads(event)) this.#missingPayloads.add(position + 1, getTenantId(event));
        lastType = event.type;
      }
      yield this.#formatLines(commit, snapshotId);
    }
    if (lastType !== "SnapshotEnded") throw createOvertakenError(pool, `snapshot ${snapshotId}`);
    this.#exportedIds.add(snapshotId);
  }

  /** An omitted payload's salt is omitted too, or the payload could be guessed from its digest. */
  #formatLines(commit: Commit, snapshotId?: string): string[] {
    const payloads = (this.#isOmitted && removePayloads(commit, this.#isOmitted)) ?? commit.payloads;
    const lines = formatExportLines({ ...commit, payloads }, snapshotId, this.#header);
    this.#header = undefined;
    return lines;
  }
}

/** For an event of a snapshot. */
export function lacksSnapshotPayloads({ type, payload }: UntypedLedgerEvent): boolean {
  return type === "SnapshotPayloads" && payload === undefined;
}
