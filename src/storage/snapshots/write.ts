// Writes a snapshot's stream, one bounded commit at a time.
import { yieldToEventLoop } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import type { Random } from "../../platform/random.ts";
import { CommitBuilder } from "../ledger/commit-builder.ts";
import { EMPTY_HEAD, getSnapshotStream, LedgerConflictError } from "../ledger/ledger.ts";
import type { Head, Ledger } from "../ledger/ledger.ts";
import { hasHistory, readEvents } from "../ledger/lookups.ts";
import { createSnapshotId, joinPayloadTexts, SNAPSHOT_VERSION } from "./format.ts";
import type { Snapshot, SnapshotEvent, SnapshotHeader, SnapshotPayload, SnapshotRow } from "./format.ts";

/** Takes a few milliseconds to build. A larger row or payload has a commit of its own. */
const COMMIT_BYTES = 128 * 1024;
/** The allowances for the envelope of an event, and for the position and length of a payload. */
const BYTES_PER_EVENT = 256;
const BYTES_PER_PAYLOAD = 24;

const ACTOR = { subject: "controller" };

export interface SnapshotContent {
  readonly header: SnapshotHeader;
  /** In canonical order, and consumed lazily. At an `undefined`, the writer yields to the event loop. */
  readonly rows: Iterable<SnapshotRow | undefined>;
  /** In ascending order of position. */
  readonly payloads: Iterable<SnapshotPayload>;
}

export interface WriteOptions {
  readonly ledger: Pick<Ledger, "append" | "deleteStream" | "read">;
  readonly pool: string;
  readonly clock: Clock;
  readonly random: Random;
  readonly signal?: AbortSignal | undefined;
  /** A head of the pool in the writer's term. The write fails if that term has ended before the stream exists. */
  readonly termHead?: Head | undefined;
}

interface CommitContent {
  readonly events: SnapshotEvent[];
  readonly bytes: number;
}

/** Yields groups of at most `COMMIT_BYTES`, each with one event for each key. */
function* groupIntoCommits<Item>(
  items: Iterable<Item | undefined>,
  getKey: (item: Item) => string,
  measureItem: (item: Item) => number,
  createEvent: (group: Item[]) => SnapshotEvent,
): Generator<CommitContent> {
  const itemsByKey = new Map<string, Item[]>();
  let bytes = 0;
  const takeCommit = (): CommitContent => {
    const content = { events: Array.from(itemsByKey.values(), createEvent), bytes };
    itemsByKey.clear();
    bytes = 0;
    return content;
  };
  for (const item of items) {
    if (item === undefined) {
      yield { events: [], bytes: 0 };
      continue;
    }
    const [key, itemBytes] = [getKey(item), measureItem(item)];
    if (bytes > 0 && bytes + itemBytes > COMMIT_BYTES) yield takeCommit();
    bytes += itemBytes + (itemsByKey.has(key) ? 0 : BYTES_PER_EVENT + Buffer.byteLength(key));
    itemsByKey.getOrInsertComputed(key, () => []).push(item);
  }
  if (bytes > 0) yield takeCommit();
}

function* listCommitContents({ rows, payloads }: SnapshotContent): Generator<CommitContent> {
  yield* groupIntoCommits(
    payloads,
    ({ tenantId, text }) => `${text === undefined ? "-" : "+"}${tenantId}`,
    ({ text = "" }) => Buffer.byteLength(text) + BYTES_PER_PAYLOAD,
    (group) => ({
      type: "SnapshotPayloads",
      data: { tenantId: group[0]!.tenantId, positions: group.map(({ position }) => position) },
      payload: group[0]!.text === undefined ? undefined : joinPayloadTexts(group.map(({ text }) => text!)),
    }),
  );
  yield* groupIntoCommits(
    rows,
    ({ table }) => table,
    ({ key, row }) => Buffer.byteLength(JSON.stringify([key, row])),
    (group) => ({
      type: "SnapshotRows",
      data: { table: group[0]!.table, rows: group.map(({ key, row }) => [key, row]) },
    }),
  );
}

/**
 * A leader deletes or redacts every snapshot stream that exists at its election. One that a deposed leader created later
 * would keep content that the successor has erased.
 */
async function checkTerm({ ledger, pool, termHead }: WriteOptions): Promise<void> {
  if (termHead === undefined) return;
  if (!(await hasHistory(ledger, pool, termHead))) throw new LedgerConflictError(pool, termHead);
  for await (const events of readEvents(ledger, pool, termHead.position))
    if (events.some(({ type }) => type === "ControllerElected")) throw new LedgerConflictError(pool, termHead);
}

/** Resolves once the snapshot is complete and durable. The caller records it with `SnapshotTaken`. */
export async function writeSnapshot(options: WriteOptions, content: SnapshotContent): Promise<Snapshot> {
  const { ledger, pool, clock, random, signal } = options;
  const { header } = content;
  const snapshotId = createSnapshotId(header.head.position, random);
  const stream = getSnapshotStream(pool, snapshotId);
  let head: Head = EMPTY_HEAD;
  const appendEvents = async (events: readonly SnapshotEvent[]): Promise<void> => {
    signal?.throwIfAborted();
    const builder = new CommitBuilder<SnapshotEvent>(head, header.at, random);
    for (const event of events) builder.add(event, "", ACTOR);
    const commit = builder.seal();
    await ledger.append(stream, commit);
    head = commit;
  };
  try {
    await appendEvents([{ type: "SnapshotStarted", data: { version: SNAPSHOT_VERSION, ...header } }]);
    await checkTerm(options);
    let bytes = 0;
    for (const commitContent of listCommitContents(content)) {
      if (commitContent.events.length > 0) await appendEvents(commitContent.events);
      bytes += commitContent.bytes;
      await yieldToEventLoop(clock);
    }
    await appendEvents([{ type: "SnapshotEnded", data: { bytes } }]);
    return { ...header, snapshotId, digest: head.hash, bytes };
  } catch (error) {
    // If this fails too, `deleteUnusableSnapshots` removes the stream later.
    await ledger.deleteStream(stream, { signal }).catch(() => {});
    throw error;
  }
}
