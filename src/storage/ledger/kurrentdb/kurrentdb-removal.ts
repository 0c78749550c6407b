// Trims, redacts and deletes a ledger stream. Each step is first recorded, in the manifest or by a reset marker, and
// `#truncateObsolete` then hides what the layout no longer refers to. So any later call completes an interrupted one.
import { randomBytes } from "node:crypto";
import { EMPTY_HEAD, HistoryTrimmedError, isSameHead, LedgerConflictError, toHead } from "../ledger.ts";
import type { Commit, Head, Redaction, StoreTask } from "../ledger.ts";
import { hasHistory } from "../lookups.ts";
import { hasContent } from "../payloads.ts";
import type { KurrentDbConnection } from "./kurrentdb-connection.ts";
import { createJsonRecord, encodeEvent } from "./kurrentdb-event.ts";
import {
  createHeadMarker,
  createResetMarker,
  getArchivedPosition,
  getFirstRetainedRevision,
  replaceArchives,
  writeManifest,
} from "./kurrentdb-layout.ts";
import type { Archive, Layout, Manifest } from "./kurrentdb-layout.ts";
import { addListEntry } from "./kurrentdb-lists.ts";
import type { KurrentDbReader } from "./kurrentdb-reader.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import { truncateBefore } from "./kurrentdb-streams.ts";
import type { StreamNames } from "./kurrentdb-streams.ts";
import type { NewRecord } from "./kurrentdb-wire.ts";

/** Removing one payload from an archive copies all of it. */
const DEFAULT_ARCHIVE_EVENTS = 50_000;
/** Archives of a longer history are larger, so that the manifest stays small. */
const TARGET_ARCHIVE_COUNT = 256;
/** Bounds the memory of a redaction. */
const MAX_BUFFERED_POSITIONS = 500_000;
/** Copies share a connection with the pools' appends, which wait for one batch at most. */
const BATCH_BYTES = 128 * 1024;
const ARCHIVE_END = "ArchiveDiscarded";

export interface RemovalContext {
  readonly connection: KurrentDbConnection;
  readonly names: StreamNames;
  readonly reader: KurrentDbReader;
  /** Sets the ACL of every stream that `name` depends on, and of `archiveStreams`. */
  readonly restrictStreams: (session: KurrentDbSession, name: string, ...archiveStreams: string[]) => Promise<void>;
  readonly archiveEvents?: number | undefined;
}

/** One call of `trim`, `redact` or `deleteStream`. */
export class Removal {
  readonly #context: RemovalContext;
  readonly #name: string;
  readonly #stream: string;
  readonly #task: StoreTask;

  constructor(context: RemovalContext, name: string, task: StoreTask = {}) {
    this.#context = context;
    this.#name = name;
    this.#stream = context.names.getEventStream(name);
    this.#task = task;
  }

  async trim(start: Head): Promise<void> {
    for (let layout = await this.#readLayout(); layout.manifest.start.position < start.position;) {
      const { manifest, revision } = layout;
      if (layout.isEmpty) {
        await this.#restrictStreams();
        await this.#append(this.#stream, revision, [createResetMarker(start)]);
      } else if (await this.#checkStart(start, layout.head)) {
        const archives = manifest.archives.filter(({ last }) => last > start.position);
        await this.#writeManifest(layout, { ...replaceArchives(manifest, archives), start: toHead(start) });
      }
      layout = await this.#readLayout();
    }
    await this.#truncateObsolete();
    this.#task.onProgress?.(1);
  }

  /** With `head`, it deletes only a stream that ends there. Without, it also deletes one that is corrupt. */
  async deleteStream(head: Head | undefined): Promise<void> {
    await this.#restrictStreams();
    for (let isDeleted = false; !isDeleted;) {
      const layout = head && (await this.#readLayout());
      if (layout && !isSameHead(layout.head, head)) break;
      await this.#checkRecorded();
      isDeleted = await this.#append(this.#stream, layout?.revision ?? "any", [createResetMarker(EMPTY_HEAD)]);
    }
    const { resetRevision } = await this.#truncateObsolete();
    await this.#run((session) => addListEntry(session, this.#context.names, this.#name, "Unlisted", resetRevision));
    this.#task.onProgress?.(1);
  }

  async redact(redaction: Redaction): Promise<void> {
    const { head, manifest } = await this.#readLayout();
    const first = Math.max(redaction.ranges[0]?.[0] ?? 0, manifest.start.position + 1);
    const last = Math.min(redaction.ranges.at(-1)?.[1] ?? 0, head.position);
    const progress = { scanned: 0, copied: 0 };
    const reportProgress = (phase: keyof typeof progress, position: number): void => {
      progress[phase] = Math.max(progress[phase], Math.min(1, (position - first + 1) / (last - first + 1)));
      this.#task.onProgress?.((progress.scanned + progress.copied) / 2);
    };
    const scan = this.#findRemovals(redaction, last, (position) => reportProgress("scanned", position));
    for await (const positions of scan)
      await this.#removePayloads(positions, manifest.resetRevision, (position) => reportProgress("copied", position));
    await this.#truncateObsolete();
    this.#task.onProgress?.(1);
  }

  /** False if a concurrent trim has passed `start`. Throws unless it is the end of a commit before `head`. */
  async #checkStart(start: Head, head: Head): Promise<boolean> {
    try {
      for await (const commit of this.#context.reader.readCommits(this.#name, start.position - 1, this.#task.signal)) {
        if (isSameHead(commit, start) && start.position < head.position) return true;
        break;
      }
    } catch (error) {
      if (error instanceof HistoryTrimmedError) return false;
      throw error;
    }
    throw new LedgerConflictError(this.#name, start);
  }

  /** The positions up to `end` whose payloads the redaction removes, in ascending, non-empty batches. */
  async *#findRemovals(
    { ranges, rewritePayloads }: Redaction,
    end: number,
    onScanned: (position: number) => void,
  ): AsyncGenerator<number[]> {
    const positions: number[] = [];
    let scanned = 0;
    for (const range of ranges) {
      const last = Math.min(range[1], end);
      for (scanned = Math.max(scanned, range[0] - 1); scanned < last;) {
        try {
          for await (const commit of this.#context.reader.readCommits(this.#name, scanned, this.#task.signal)) {
            this.#task.signal?.throwIfAborted();
            for (const [index, stored] of (rewritePayloads(commit) ?? []).entries()) {
              if (hasContent(commit.payloads[index]!) && !hasContent(stored))
                positions.push(commit.previous.position + index + 1);
            }
            onScanned((scanned = commit.position));
            if (positions.length >= MAX_BUFFERED_POSITIONS) yield positions.splice(0);
            if (scanned >= last) break;
          }
          break;
        } catch (error) {
          if (!(error instanceof HistoryTrimmedError)) throw error;
          scanned = error.start.position;
        }
      }
    }
    if (positions.length > 0) yield positions;
  }

  /** Replaces one archive at a time, and repeats one only if a concurrent removal has completed a step of its own. */
  async #removePayloads(
    positions: number[],
    resetRevision: number,
    onCopied: (position: number) => void,
  ): Promise<void> {
    const removed = new Set(positions);
    for (let copied = 0; ;) {
      const layout = await this.#readLayout();
      const { manifest } = layout;
      // After a deletion, the positions belong to another history.
      if (manifest.resetRevision !== resetRevision) return;
      const next = positions.find((position) => position > Math.max(copied, manifest.start.position));
      if (next === undefined) return;
      const archive = this.#planArchive(layout, next, positions.at(-1)!);
      if (!(await this.#writeManifest(layout, { ...manifest, pendingIds: [...manifest.pendingIds, archive.id] })))
        continue;
      if (!(await this.#copyEvents(archive, removed, onCopied)) || !(await this.#commitArchive(archive))) continue;
      copied = archive.last;
      await this.#truncateObsolete();
    }
  }

  /** The archive that has position `next`, or else the next prefix of the event stream, up to `end` at most. */
  #planArchive({ manifest, head }: Layout, next: number, end: number): Archive {
    const { archives, start } = manifest;
    const id = randomBytes(8).toString("hex");
    const existing = archives.find(({ last }) => next <= last);
    if (existing) return { id, first: Math.max(existing.first, start.position + 1), last: existing.last };
    const maxEvents = Math.max(
      this.#context.archiveEvents ?? DEFAULT_ARCHIVE_EVENTS,
      Math.ceil((head.position - start.position) / TARGET_ARCHIVE_COUNT),
    );
    let first = getArchivedPosition(manifest) + 1;
    const last = Math.min(end, first + maxEvents - 1);
    // Merges with smaller predecessors. Frequent small redactions then copy each event a logarithmic number of times.
    for (const previous of archives.toReversed()) {
      const previousFirst = Math.max(previous.first, start.position + 1);
      if (first - previousFirst >= 2 * (last - first + 1) || last - previousFirst >= maxEvents) break;
      first = previousFirst;
    }
    return { id, first, last };
  }

  /** False if a concurrent removal has made the archive obsolete. */
  async #copyEvents(archive: Archive, removed: Set<number>, onCopied: (position: number) => void): Promise<boolean> {
    const { names, reader } = this.#context;
    const stream = names.getArchiveStream(this.#name, archive.id);
    await this.#restrictStreams(stream);
    let recordCount = 0;
    try {
      for await (const events of reader.readPages(this.#name, archive.first, archive.last, this.#task.signal)) {
        const records = events.map((event) =>
          encodeEvent(
            removed.has(event.position) ? { ...event, salt: undefined, payload: undefined } : event,
            event.commit,
          ),
        );
        for (const batch of splitIntoBatches(records)) {
          if (!(await this.#append(stream, recordCount - 1, batch))) return false;
          recordCount += batch.length;
        }
        onCopied(events.at(-1)!.position);
      }
    } catch (error) {
      if (error instanceof HistoryTrimmedError) return false;
      throw error;
    }
    return true;
  }

  /** An archive that is still pending was copied from the current archives, so no other redaction is undone. */
  async #commitArchive(archive: Archive): Promise<boolean> {
    for (;;) {
      const layout = await this.#readLayout();
      const { archives, pendingIds } = layout.manifest;
      if (!pendingIds.includes(archive.id)) return archives.some(({ id }) => id === archive.id);
      const [before, after] = [
        archives.filter(({ last }) => last < archive.first),
        archives.filter(({ last }) => last > archive.last),
      ];
      if (await this.#writeManifest(layout, replaceArchives(layout.manifest, [...before, archive, ...after])))
        return true;
    }
  }

  /** Also discards the pending archives, because one left by a crash may have content that is now removed. */
  async #truncateObsolete(): Promise<Manifest> {
    const { names } = this.#context;
    for (;;) {
      const layout = await this.#readLayout();
      const { manifest, head } = layout;
      if (layout.hasUnsavedReset || manifest.pendingIds.length > 0) {
        await this.#writeManifest(layout, replaceArchives(manifest, manifest.archives));
        continue;
      }
      if (!layout.isEmpty && !layout.isMarker && getArchivedPosition(manifest) === head.position) {
        // If a writer is first, its event is the last record instead.
        await this.#append(this.#stream, layout.revision, [createHeadMarker(head)]);
        continue;
      }
      await this.#truncateBefore(this.#stream, getFirstRetainedRevision(layout));
      const [oldest] = manifest.archives;
      if (oldest)
        await this.#truncateBefore(
          names.getArchiveStream(this.#name, oldest.id),
          manifest.start.position + 1 - oldest.first,
        );
      if (manifest.obsoleteIds.length === 0) return manifest;
      for (const id of manifest.obsoleteIds) await this.#discardArchive(names.getArchiveStream(this.#name, id));
      if (await this.#writeManifest(layout, { ...manifest, obsoleteIds: [] })) return manifest;
    }
  }

  /** The last record is the one that survives a scavenge. It also fails the next append of a copy in progress. */
  async #discardArchive(stream: string): Promise<void> {
    await this.#run(async (session) => {
      let last = await session.readLast(stream);
      if (last?.type !== ARCHIVE_END) {
        await session.append(stream, "any", [createJsonRecord(ARCHIVE_END, {})]);
        last = await session.readLast(stream);
      }
      await truncateBefore(session, stream, last?.revision ?? 0);
    });
  }

  /** The server may have been restored, during this call, from a backup that lacks the record of this removal. */
  async #checkRecorded(): Promise<void> {
    const { recordedAt, signal } = this.#task;
    if (recordedAt === undefined) return;
    const { pool, head } = recordedAt;
    const read = (name: string, after: number): AsyncIterable<Commit> =>
      this.#context.reader.readCommits(name, after, signal);
    if (!(await hasHistory({ read }, pool, head))) throw new LedgerConflictError(pool, head);
  }

  #run<Result>(work: (session: KurrentDbSession) => Promise<Result>): Promise<Result> {
    return this.#context.connection.run(work, this.#task.signal);
  }

  #readLayout(): Promise<Layout> {
    return this.#context.reader.readLayout(this.#name, this.#task.signal);
  }

  #restrictStreams(...archiveStreams: string[]): Promise<void> {
    return this.#run((session) => this.#context.restrictStreams(session, this.#name, ...archiveStreams));
  }

  /** A retry sends the same record ids, so the server writes them once. */
  #append(stream: string, lastRevision: number | "any", records: readonly NewRecord[]): Promise<boolean> {
    return this.#run((session) => session.append(stream, lastRevision, records));
  }

  #truncateBefore(stream: string, revision: number): Promise<void> {
    return this.#run((session) => truncateBefore(session, stream, revision));
  }

  /** After a lost reply it may return false although it has written, so each caller reads the layout again. */
  async #writeManifest(layout: Layout, manifest: Manifest): Promise<boolean> {
    await this.#checkRecorded();
    const stream = this.#context.names.getManifestStream(this.#name);
    return this.#run((session) => writeManifest(session, stream, layout, manifest));
  }
}

function* splitIntoBatches(records: readonly NewRecord[]): Generator<NewRecord[]> {
  const batch: NewRecord[] = [];
  let bytes = 0;
  for (const record of records) {
    const recordBytes = record.data.length + record.metadata.length;
    if (bytes > 0 && bytes + recordBytes > BATCH_BYTES) {
      yield batch.splice(0);
      bytes = 0;
    }
    batch.push(record);
    bytes += recordBytes;
  }
  yield batch;
}
