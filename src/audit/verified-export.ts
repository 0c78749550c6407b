// An export that is verified for an import, and buffered on disk because standard input cannot be read twice.
import { LeaseholdError } from "../protocol/errors.ts";
import { MAX_COMMIT_BYTES } from "../protocol/limits.ts";
import { decodeUntypedCommit, removePayloads } from "../storage/ledger/chain.ts";
import type { UntypedLedgerEvent } from "../storage/ledger/chain.ts";
import { toEventRecords } from "../storage/ledger/event-records.ts";
import { BrokenChainError, EMPTY_HEAD, getSnapshotStream, toHead } from "../storage/ledger/ledger.ts";
import type { Commit } from "../storage/ledger/ledger.ts";
import { MissingPayloads } from "../storage/ledger/missing-payloads.ts";
import { getSnapshotPosition } from "../storage/snapshots/format.ts";
import { ExportFile } from "./export-file.ts";
import { getTenantId } from "./export-lines.ts";
import { EXPORT_POOL } from "./export-snapshots.ts";
import { lacksSnapshotPayloads } from "./export.ts";
import { requireNotedHead } from "./noted-head.ts";
import type { NotedHead } from "./noted-head.ts";
import { SnapshotRecords } from "./snapshot-records.ts";
import { TemporaryMap } from "./temporary-map.ts";

/** The size as whole events. The facts have a shape or an actor once, however many events repeat it. */
function countRecordBytes(commit: Commit): number {
  return toEventRecords(commit).reduce(
    (sum, { body, payload = "" }) => sum + Buffer.byteLength(body) + Buffer.byteLength(payload),
    0,
  );
}

export class VerifiedExport implements Disposable {
  readonly file: ExportFile;
  head = EMPTY_HEAD;
  lastAt = 0;
  /** The tenants whose payloads the export omits. */
  redactedTenantIds: string[] = [];
  /** Keyed by the position before the commit. */
  readonly #commits = new TemporaryMap<number, Commit>();
  readonly #missingPayloads = new MissingPayloads();
  /** The tenants of which the export has a payload. */
  readonly #tenantsWithContent = new Set<string | undefined>();
  /** The position of the last `TenantErased`, for those of `#tenantsWithContent` that have one. */
  readonly #erasurePositions = new Map<string | undefined, number>();
  #isFormat1 = true;

  constructor(path: string) {
    this.file = new ExportFile(path);
  }

  get eventCount(): number {
    return this.head.position - this.file.snapshots.start.position;
  }

  async load(noted: NotedHead | undefined): Promise<void> {
    const origin = await this.file.readOrigin();
    const records = new SnapshotRecords(origin);
    const erasurePositions = new Map<string, number>();
    for await (const { commit, events } of requireNotedHead(noted, this.file.readHistory(), origin.start)) {
      for (const event of events) {
        records.observe(event);
        this.#missingPayloads.observe(event);
        this.#recordContent(event);
        if (event.type === "TenantErased") erasurePositions.set(event.data.tenantId, event.position);
      }
      if (countRecordBytes(commit) > MAX_COMMIT_BYTES)
        throw new BrokenChainError(commit.position, "its commit exceeds the maximum commit size");
      this.#commits.set(commit.previous.position, commit);
      [this.head, this.lastAt, this.#isFormat1] = [toHead(commit), events.at(-1)!.at, commit.format === 1];
    }
    await records.check();
    for (const snapshotId of await this.file.snapshots.listSnapshotIds()) await this.#inspectSnapshot(snapshotId);
    for (const [tenantId, position] of erasurePositions)
      if (this.#tenantsWithContent.has(tenantId)) this.#erasurePositions.set(tenantId, position);
    this.redactedTenantIds = this.#findRedactedTenants();
  }

  /** The commit that follows `position`. */
  getCommitAfter(position: number): Commit | undefined {
    const commit = this.#commits.get(position);
    return commit && this.#applyErasures(commit, (event) => event.position);
  }

  async *readSnapshotCommits(snapshotId: string, after: number): AsyncGenerator<Commit> {
    for await (const commit of this.file.snapshots.read(getSnapshotStream(EXPORT_POOL, snapshotId), after))
      yield this.#applyErasures(commit, () => getSnapshotPosition(snapshotId));
  }

  [Symbol.dispose](): void {
    this.#commits[Symbol.dispose]();
    this.file[Symbol.dispose]();
  }

  #recordContent(event: UntypedLedgerEvent): void {
    if (event.payload !== undefined) this.#tenantsWithContent.add(getTenantId(event));
  }

  async #inspectSnapshot(snapshotId: string): Promise<void> {
    const position = getSnapshotPosition(snapshotId);
    for await (const commit of this.readSnapshotCommits(snapshotId, 0)) {
      for (const event of decodeUntypedCommit(commit)) {
        this.#recordContent(event);
        if (lacksSnapshotPayloads(event)) this.#missingPayloads.add(position + 1, getTenantId(event));
      }
    }
  }

  /** An erasure that ran during the export may be recorded as complete, although earlier lines have its payloads. */
  #applyErasures(commit: Commit, getPosition: (event: UntypedLedgerEvent) => number): Commit {
    if (this.#erasurePositions.size === 0) return commit;
    const isErased = (event: UntypedLedgerEvent): boolean =>
      getPosition(event) < (this.#erasurePositions.get(getTenantId(event)) ?? 0);
    return { ...commit, payloads: removePayloads(commit, isErased) ?? commit.payloads };
  }

  /** Throws if a payload is missing for another reason. An export of format 1 does not say what it omits. */
  #findRedactedTenants(): string[] {
    const { redacted = this.#isFormat1 || [] } = this.file.header;
    const tenantIds = new Set(redacted === true ? [] : redacted.filter((id) => !this.#tenantsWithContent.has(id)));
    for (const [tenantId, position] of this.#missingPayloads.listUnrecorded()) {
      if (tenantId !== undefined && redacted === true && !this.#tenantsWithContent.has(tenantId))
        tenantIds.add(tenantId);
      if (tenantId !== undefined && tenantIds.has(tenantId)) continue;
      throw new LeaseholdError(
        "invalid_request",
        `the export lacks the payload of event ${position}, which no redaction or recorded removal explains; nothing was imported`,
      );
    }
    return [...tenantIds];
  }
}
