// The ledger in KurrentDB (EventStoreDB), with one record for each event. `kurrentdb-layout.ts` describes its streams.
//
// The server checks an append's revision but not its hash, and acknowledges a duplicate append even if the head has
// advanced since. So the head is read before and after each append, unless it continues this session's last append.
import { KurrentDbConnection } from "./kurrentdb-connection.ts";
import type { KurrentDbTiming } from "./kurrentdb-connection.ts";
import { encodeCommit } from "./kurrentdb-event.ts";
import { getFirstRetainedRevision, writeManifest } from "./kurrentdb-layout.ts";
import type { Layout } from "./kurrentdb-layout.ts";
import { addListEntry, listSnapshotIds, PoolList } from "./kurrentdb-lists.ts";
import { parseKurrentDbLocation } from "./kurrentdb-location.ts";
import { KurrentDbReader, readStreamHead } from "./kurrentdb-reader.ts";
import { Removal } from "./kurrentdb-removal.ts";
import type { RemovalContext } from "./kurrentdb-removal.ts";
import { Scavenger } from "./kurrentdb-scavenge.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import {
  checkNotTruncated,
  parseSnapshotName,
  readImportMark,
  readMetadata,
  restrictAccess,
  setImportMark,
  StreamNames,
} from "./kurrentdb-streams.ts";
import {
  ACCESS_STREAM,
  DELETIONS_STREAM,
  filterPoolNames,
  toHead,
  isSameHead,
  LedgerConflictError,
  LedgerError,
} from "../ledger.ts";
import type { Commit, Head, Ledger, Redaction, StoreTask, StreamDeletion } from "../ledger.ts";

export interface KurrentDbLedgerOptions extends KurrentDbTiming, Pick<RemovalContext, "archiveEvents"> {
  readonly isReadOnly?: boolean | undefined;
}

export class KurrentDbLedger implements Ledger {
  /** A purge scavenges the whole server. */
  readonly backgroundPurgeIntervalMs = 3_600_000;
  readonly #connection: KurrentDbConnection;
  readonly #names: StreamNames;
  readonly #reader: KurrentDbReader;
  readonly #scavenger: Scavenger;
  readonly #removalContext: RemovalContext;
  readonly #isReadOnly: boolean;
  readonly #aclRoles: readonly string[] | undefined;
  readonly #poolLists = new WeakMap<KurrentDbSession, PoolList>();

  /** Connects at the first call. */
  constructor(url: string, options: KurrentDbLedgerOptions = {}) {
    const location = parseKurrentDbLocation(url);
    this.#connection = new KurrentDbConnection(location, options);
    this.#names = new StreamNames(location.prefix);
    this.#reader = new KurrentDbReader(this.#connection, this.#names);
    this.#scavenger = new Scavenger(this.#connection, location);
    this.#removalContext = {
      connection: this.#connection,
      names: this.#names,
      reader: this.#reader,
      restrictStreams: this.#restrictStreams.bind(this),
      archiveEvents: options.archiveEvents,
    };
    this.#aclRoles = location.aclRoles;
    this.#isReadOnly = options.isReadOnly ?? false;
  }

  async listPools(): Promise<string[]> {
    return filterPoolNames(await this.listStreams());
  }

  listStreams(): Promise<string[]> {
    return this.#connection.run((session) =>
      this.#poolLists.getOrInsertComputed(session, () => new PoolList(session, this.#names)).listStreams(),
    );
  }

  listSnapshotIds(pool: string): Promise<string[]> {
    return this.#connection.run((session) => listSnapshotIds(session, this.#names.getSnapshotList(pool)));
  }

  readHead(name: string): Promise<Head> {
    return this.#reader.readHead(name);
  }

  async readStart(name: string): Promise<Head> {
    return (await this.#reader.readLayout(name)).manifest.start;
  }

  async append(name: string, ...commits: Commit[]): Promise<void> {
    this.#checkWritable();
    const [stream, expected, head] = [this.#names.getEventStream(name), commits[0]!.previous, toHead(commits.at(-1)!)];
    const records = commits.flatMap(encodeCommit);
    await this.#connection.run(async (session) => {
      const appendAfter = (revision: number): Promise<boolean> => session.append(stream, revision, records);
      const recordWrite = (revision: number): void =>
        void session.lastWrites.set(stream, { head, revision: revision + records.length });
      const written = session.lastWrites.get(stream);
      session.lastWrites.delete(stream);
      if (written && isSameHead(written.head, expected) && (await appendAfter(written.revision)))
        return recordWrite(written.revision);
      // Repeats only after a concurrent write. A marker changes the revision without changing the head.
      for (session.openWriter(); ;) {
        // Read first, so that the layout accounts for every truncation of Leasehold's own that the metadata shows.
        const metadata = await readMetadata(session, stream);
        const layout = await this.#reader.loadLayout(session, name);
        checkNotTruncated(stream, metadata, getFirstRetainedRevision(layout));
        if (isSameHead(layout.head, head)) return;
        if (!isSameHead(layout.head, expected)) throw new LedgerConflictError(name, expected);
        if (!(await this.#prepareAppend(session, name, layout)) || !(await appendAfter(layout.revision))) continue;
        if (!isSameHead(await readStreamHead(session, stream), head)) throw new LedgerConflictError(name, expected);
        return recordWrite(layout.revision);
      }
    });
  }

  read(name: string, after: number): AsyncGenerator<Commit> {
    return this.#reader.readCommits(name, after);
  }

  follow(name: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    return this.#reader.follow(name, after, signal);
  }

  async trim(name: string, start: Head, task?: StoreTask): Promise<void> {
    await this.#createRemoval(name, task).trim(start);
  }

  async redact(name: string, redaction: Redaction, task?: StoreTask): Promise<void> {
    await this.#createRemoval(name, task).redact(redaction);
  }

  async deleteStream(name: string, task?: StreamDeletion): Promise<void> {
    await this.#createRemoval(name, task).deleteStream(task?.head);
  }

  async purge(task?: StoreTask): Promise<string | undefined> {
    this.#checkWritable();
    return this.#scavenger.purge(task);
  }

  async setImporting(pool: string, isImporting: boolean): Promise<void> {
    this.#checkWritable();
    await this.#connection.run((session) => setImportMark(session, this.#names.getImportMarkStream(pool), isImporting));
  }

  async isImporting(pool: string): Promise<boolean> {
    return (await this.#connection.run((session) => readImportMark(session, this.#names.getImportMarkStream(pool))))
      .isSet;
  }

  async close(): Promise<void> {
    this.#connection.close();
  }

  #createRemoval(name: string, task: StoreTask | undefined): Removal {
    this.#checkWritable();
    return new Removal(this.#removalContext, name, task);
  }

  /** False if `layout` is out of date. */
  async #prepareAppend(session: KurrentDbSession, name: string, layout: Layout): Promise<boolean> {
    await this.#restrictStreams(session, name);
    if (layout.isEmpty) await addListEntry(session, this.#names, name, "Listed", layout.revision + 1);
    return (
      !layout.hasUnsavedReset || writeManifest(session, this.#names.getManifestStream(name), layout, layout.manifest)
    );
  }

  async #restrictStreams(session: KurrentDbSession, name: string, ...archiveStreams: string[]): Promise<void> {
    const [names, roles] = [this.#names, this.#aclRoles];
    const pool = parseSnapshotName(name)?.pool ?? name;
    await restrictAccess(session, roles, names.getEventStream(pool), [
      names.getEventStream(name),
      names.getManifestStream(name),
      names.getImportMarkStream(pool),
      names.getSnapshotList(pool),
      ...archiveStreams,
    ]);
    await restrictAccess(session, roles, names.poolList, [
      names.poolList,
      ...[ACCESS_STREAM, DELETIONS_STREAM].flatMap((shared) => [
        names.getEventStream(shared),
        names.getManifestStream(shared),
      ]),
    ]);
  }

  #checkWritable(): void {
    if (this.#isReadOnly) throw new LedgerError("ledger_unavailable", "the ledger was opened for reading only");
  }
}
