// Names, metadata and ACLs of the KurrentDB streams, and the import marks. Throughout this store, `name` is a stream of
// the `Ledger` interface, and `stream` is one on the server.
import { createJsonRecord, parseJsonObject } from "./kurrentdb-event.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import { createLostHistoryError, NO_REVISION, WriteDeniedError } from "./kurrentdb-wire.ts";
import type { StreamRecord } from "./kurrentdb-wire.ts";
import { SNAPSHOT_PREFIX } from "../ledger.ts";

/** The server uses the part before the first dash as the category, so the prefix's category has only pools' streams. */
export class StreamNames {
  /** The server can list streams only by reading `$all`, or through projections, which may be disabled. */
  readonly poolList: string;
  readonly #prefix: string;

  constructor(prefix: string) {
    this.#prefix = prefix;
    this.poolList = `${prefix}_pools`;
  }

  getEventStream(name: string): string {
    if (name.startsWith(SNAPSHOT_PREFIX)) return `${this.#prefix}_snapshot-${name.slice(SNAPSHOT_PREFIX.length)}`;
    return name.startsWith("@") ? `${this.#prefix}_${name.slice(1)}` : `${this.#prefix}-${name}`;
  }

  getManifestStream(name: string): string {
    return `${this.#prefix}_manifest-${name}`;
  }

  getArchiveStream(name: string, archiveId: string): string {
    return `${this.#prefix}_archive-${name}/${archiveId}`;
  }

  getSnapshotList(pool: string): string {
    return `${this.#prefix}_snapshots-${pool}`;
  }

  getImportMarkStream(pool: string): string {
    return `${this.#prefix}_import-${pool}`;
  }
}

/** The inverse of `getSnapshotStream`. Undefined if `name` is not a snapshot's. */
export function parseSnapshotName(name: string): { pool: string; snapshotId: string } | undefined {
  if (!name.startsWith(SNAPSHOT_PREFIX)) return undefined;
  const separator = name.indexOf("/", SNAPSHOT_PREFIX.length);
  return { pool: name.slice(SNAPSHOT_PREFIX.length, separator), snapshotId: name.slice(separator + 1) };
}

type StreamMetadata = Readonly<Record<string, unknown>>;

export async function readMetadata(session: KurrentDbSession, stream: string): Promise<StreamMetadata> {
  return parseJsonObject((await session.readLast(`$$${stream}`))?.data);
}

/** Merges the result of `getChanges` into the metadata by compare-and-swap, so no concurrent change is lost. */
async function updateMetadata(
  session: KurrentDbSession,
  stream: string,
  getChanges: (metadata: StreamMetadata) => StreamMetadata | undefined,
): Promise<void> {
  for (;;) {
    const last = await session.readLast(`$$${stream}`);
    const metadata = parseJsonObject(last?.data);
    const changes = getChanges(metadata);
    if (changes === undefined) return;
    const record = createJsonRecord("$metadata", { ...metadata, ...changes });
    if (await session.append(`$$${stream}`, last?.revision ?? NO_REVISION, [record])) return;
  }
}

/** A soft delete sets `$tb` to the largest 64-bit integer. */
function getFirstRevision(metadata: StreamMetadata): number {
  return Number(metadata["$tb"] ?? 0);
}

/** Hides the records before `revision`, which the next scavenge deletes. It never lowers `$tb`. */
export function truncateBefore(session: KurrentDbSession, stream: string, revision: number): Promise<void> {
  return updateMetadata(session, stream, (metadata) =>
    getFirstRevision(metadata) < revision ? { $tb: revision } : undefined,
  );
}

export function keepOnlyLastRecord(session: KurrentDbSession, stream: string): Promise<void> {
  return updateMetadata(session, stream, (metadata) => (metadata["$maxCount"] ? undefined : { $maxCount: 1 }));
}

/** These settings hide records from reads without an error. Leasehold needs those from `firstRevision` on. */
export function checkNotTruncated(stream: string, metadata: StreamMetadata, firstRevision = 0): void {
  const setting =
    getFirstRevision(metadata) > firstRevision ? "$tb" : ["$maxAge", "$maxCount"].find((key) => metadata[key]);
  if (setting) throw createLostHistoryError(stream, `was deleted or is truncated (its metadata sets ${setting})`);
}

/**
 * The server's default ACL lets every user read, write, truncate and delete a stream. This gives each of `streams`
 * that has no ACL of its own, whether or not it exists yet, the ACL of `template`, or else one for `roles`. So the
 * operator's own ACL on a pool's stream also applies to its later snapshots and archives.
 */
export async function restrictAccess(
  session: KurrentDbSession,
  roles: readonly string[] | undefined,
  template: string,
  streams: readonly string[],
): Promise<void> {
  const defaultAcl = roles && { $r: roles, $w: roles, $mr: roles, $mw: roles, $d: ["$admins"] };
  const { $acl = defaultAcl } = await readMetadata(session, template);
  if ($acl === undefined) return;
  // Writing metadata would undelete a soft-deleted stream, and hide the loss that its next reader must report.
  const getChanges = (metadata: StreamMetadata): StreamMetadata | undefined =>
    metadata["$acl"] === undefined && Number.isSafeInteger(getFirstRevision(metadata)) ? { $acl } : undefined;
  try {
    await Promise.all([...new Set(streams)].map((stream) => updateMetadata(session, stream, getChanges)));
  } catch (error) {
    // The operator has restricted metadata writes, so the permissive default is not in force.
    if (!(error instanceof WriteDeniedError)) throw error;
  }
}

/** Undefined only if `stream` never had a record: Leasehold's own truncations keep the last one. */
export async function readLastRecord(session: KurrentDbSession, stream: string): Promise<StreamRecord | undefined> {
  const last = await session.readLast(stream);
  if (last !== undefined) return last;
  const metadata = await readMetadata(session, stream);
  // Another process may have created and truncated the stream between the two reads.
  const created = metadata["$tb"] ? await session.readLast(stream) : undefined;
  if (created === undefined) checkNotTruncated(stream, metadata);
  return created;
}

export async function readImportMark(
  session: KurrentDbSession,
  stream: string,
): Promise<{ isSet: boolean; revision: number }> {
  await session.confirmLeader(stream);
  const last = await readLastRecord(session, stream);
  return { isSet: parseJsonObject(last?.data)["isImporting"] === true, revision: last?.revision ?? NO_REVISION };
}

/**
 * Appends at an expected revision, so that an attempt that timed out cannot be applied late and undo the next change.
 */
export async function setImportMark(session: KurrentDbSession, stream: string, isImporting: boolean): Promise<void> {
  for (
    let mark = await readImportMark(session, stream);
    mark.isSet !== isImporting;
    mark = await readImportMark(session, stream)
  ) {
    await session.append(stream, mark.revision, [createJsonRecord("ImportMarked", { isImporting })]);
  }
}
