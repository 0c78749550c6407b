// Where the events of a ledger stream are on the server, which cannot edit a record and can only truncate a prefix.
//
// Every append goes to the event stream, so its expected revision is the only arbiter between writers. A redaction
// moves a prefix of it into archive streams. The manifest, updated by compare-and-swap, lists those and the start:
//
//   0 <= start.position < archives[0].last < archives[1].last < ... <= head.position
//
// A scavenge never deletes a stream's last record. To remove the last event, a marker that repeats the head is appended
// first. Markers precede all retained events of the event stream, so those have one offset from position to revision.
import { z } from "zod";
import { endsCommit } from "../format-1.ts";
import { BrokenChainError, EMPTY_HEAD, toHead } from "../ledger.ts";
import type { Head } from "../ledger.ts";
import { createForeignRecordError, createJsonRecord, decodeEvent, parseJsonObject } from "./kurrentdb-event.ts";
import type { KurrentDbSession } from "./kurrentdb-session.ts";
import { keepOnlyLastRecord, readLastRecord } from "./kurrentdb-streams.ts";
import type { StreamNames } from "./kurrentdb-streams.ts";
import { createLostHistoryError, NO_REVISION } from "./kurrentdb-wire.ts";
import type { NewRecord, StreamRecord } from "./kurrentdb-wire.ts";

/** The history continues after `head`. */
const HEAD_MARKER = "HeadMarked";
/** The history before this record is deleted, and an empty one starts at `head`. It overrides an older manifest. */
const RESET_MARKER = "StreamReset";

const headSchema = z.object({ position: z.int().nonnegative(), hash: z.string() });

const manifestSchema = z.object({
  start: headSchema,
  /** The revision of the latest reset marker that this manifest reflects. */
  resetRevision: z.int(),
  /** Consecutive. Each has the positions from `first`, at revision 0, to `last`. */
  archives: z.array(z.object({ id: z.string(), first: z.int(), last: z.int() })),
  /** Archives that are being written. Any change to `start` or `archives` makes them obsolete. */
  pendingIds: z.array(z.string()),
  /** Archives that are still to be truncated. */
  obsoleteIds: z.array(z.string()),
});

export type Manifest = z.output<typeof manifestSchema>;
export type Archive = Manifest["archives"][number];

/** The manifest of a stream that has none. */
const INITIAL_MANIFEST: Manifest = {
  start: EMPTY_HEAD,
  resetRevision: NO_REVISION,
  archives: [],
  pendingIds: [],
  obsoleteIds: [],
};

/** What the last record of an event stream says. */
export interface StreamEnd {
  readonly head: Head;
  readonly revision: number;
  /** True if no event was appended since the stream's creation or its last reset. */
  readonly isEmpty: boolean;
  readonly isMarker: boolean;
}

export interface Layout extends StreamEnd {
  readonly manifest: Manifest;
  readonly manifestRevision: number;
  /** True if `manifest` reflects a reset marker and the stored one does not. Save it before the next event. */
  readonly hasUnsavedReset: boolean;
}

export function createHeadMarker(head: Head): NewRecord {
  return createJsonRecord(HEAD_MARKER, { head: toHead(head) });
}

export function createResetMarker(head: Head): NewRecord {
  return createJsonRecord(RESET_MARKER, { head: toHead(head) });
}

function decodeStreamEnd(record: StreamRecord): StreamEnd {
  const { type, revision } = record;
  if (type === HEAD_MARKER || type === RESET_MARKER) {
    const { data: head } = headSchema.safeParse(parseJsonObject(record.data)["head"]);
    if (head !== undefined) return { head, revision, isEmpty: type === RESET_MARKER, isMarker: true };
  }
  const event = decodeEvent(record);
  if (event === undefined) throw createForeignRecordError(revision + 1);
  if (!endsCommit(event.body))
    throw new BrokenChainError(event.position + 1, "the stream ends in the middle of a commit");
  return { head: toHead(event), revision, isEmpty: false, isMarker: false };
}

export async function readStreamEnd(session: KurrentDbSession, stream: string): Promise<StreamEnd> {
  const last = await readLastRecord(session, stream);
  return last ? decodeStreamEnd(last) : { head: EMPTY_HEAD, revision: NO_REVISION, isEmpty: true, isMarker: false };
}

/** The last position that is trimmed or archived. The event stream has the later ones. */
export function getArchivedPosition({ start, archives }: Manifest): number {
  return archives.at(-1)?.last ?? start.position;
}

/** The revision of `position` in the event stream, for a position that is neither trimmed nor archived. */
export function toRevision({ head, revision }: StreamEnd, position: number): number {
  return revision + position - head.position;
}

/** The first record that the event stream must keep. */
export function getFirstRetainedRevision(layout: Layout): number {
  return Math.max(0, Math.min(layout.revision, toRevision(layout, getArchivedPosition(layout.manifest) + 1)));
}

/** Makes the pending archives obsolete, and those that `archives` omits. */
export function replaceArchives(manifest: Manifest, archives: Archive[]): Manifest {
  const retainedIds = new Set(archives.map(({ id }) => id));
  const ids = [...manifest.obsoleteIds, ...manifest.pendingIds, ...manifest.archives.map(({ id }) => id)];
  return { ...manifest, archives, pendingIds: [], obsoleteIds: ids.filter((id) => !retainedIds.has(id)) };
}

/** Linearizable. */
export async function readLayout(session: KurrentDbSession, names: StreamNames, name: string): Promise<Layout> {
  const [stream, manifestStream] = [names.getEventStream(name), names.getManifestStream(name)];
  await session.confirmLeader(stream);
  for (let previousRevision: number | undefined; ;) {
    // In this order, so that the manifest reflects every reset marker before the last record.
    const end = await readStreamEnd(session, stream);
    const record = await session.readLast(manifestStream);
    const stored = record ? manifestSchema.safeParse(parseJsonObject(record.data)).data : INITIAL_MANIFEST;
    if (stored === undefined) throw createLostHistoryError(manifestStream, "was written by another program");
    const hasUnsavedReset = end.isEmpty && end.revision > stored.resetRevision;
    const manifest = hasUnsavedReset
      ? { ...replaceArchives(stored, []), start: end.head, resetRevision: end.revision }
      : stored;
    if (manifest.resetRevision <= end.revision && getArchivedPosition(manifest) <= end.head.position)
      return { ...end, manifest, manifestRevision: record?.revision ?? NO_REVISION, hasUnsavedReset };
    // The manifest is ahead of the last record. That is a race only if the stream has grown since.
    if (end.revision === previousRevision) throw createLostHistoryError(stream, "ends before its manifest does");
    previousRevision = end.revision;
  }
}

/** False if the stored manifest has changed since `layout` was read. */
export async function writeManifest(
  session: KurrentDbSession,
  stream: string,
  { manifestRevision }: Layout,
  manifest: Manifest,
): Promise<boolean> {
  if (manifestRevision === NO_REVISION) await keepOnlyLastRecord(session, stream);
  return session.append(stream, manifestRevision, [createJsonRecord("ManifestWritten", manifest)]);
}
