// Reads and verifies one snapshot's stream.
import { decodeUntypedCommit, verifyCommit } from "../ledger/chain.ts";
import { BrokenChainError, EMPTY_HEAD, getSnapshotStream, HistoryTrimmedError, LedgerError } from "../ledger/ledger.ts";
import type { Commit, Head, Ledger } from "../ledger/ledger.ts";
import { readCommitAt } from "../ledger/lookups.ts";
import {
  CorruptSnapshotError,
  getSnapshotPosition,
  SNAPSHOT_VERSION,
  snapshotEventData,
  splitPayloadTexts,
} from "./format.ts";
import type { Snapshot, SnapshotEvent, SnapshotPayload, SnapshotRow } from "./format.ts";

export type SnapshotReader = Pick<Ledger, "read" | "readHead">;

/** The content of one commit. Only one of the lists has entries. */
export interface SnapshotChunk {
  readonly rows: readonly SnapshotRow[];
  /** In ascending order of position. */
  readonly payloads: readonly SnapshotPayload[];
}

const EVENT_ORDER = Object.keys(snapshotEventData);

/** Checks the hash and the shape of each event. */
function decodeSnapshotCommit(commit: Commit, previous?: Head): SnapshotEvent[] {
  verifyCommit(commit, previous);
  const events = decodeUntypedCommit(commit);
  for (const { type, data, position } of events) {
    const { version = SNAPSHOT_VERSION } = Object(data) as { version?: number };
    if (version > SNAPSHOT_VERSION) {
      const message = `a snapshot has version ${version}, from a newer release of Leasehold; upgrade to read this ledger`;
      throw new LedgerError("ledger_unsupported", message);
    }
    if (!EVENT_ORDER.includes(type) || !snapshotEventData[type as SnapshotEvent["type"]].safeParse(data).success)
      throw new BrokenChainError(position, "it is not a valid snapshot event");
  }
  return events as SnapshotEvent[];
}

/** These errors would be attributed to the pool's own stream. */
function toSnapshotError(snapshotId: string, error: unknown): unknown {
  if (error instanceof HistoryTrimmedError) return new CorruptSnapshotError(snapshotId, "it is being deleted");
  if (!(error instanceof BrokenChainError)) return error;
  return new CorruptSnapshotError(snapshotId, `at its event ${error.position}, ${error.problem}`, { cause: error });
}

/** Empty past the head, and while the stream is being deleted. */
async function readEventsAt(
  ledger: SnapshotReader,
  pool: string,
  snapshotId: string,
  position: number,
): Promise<SnapshotEvent[]> {
  try {
    const commit = await readCommitAt(ledger, getSnapshotStream(pool, snapshotId), position);
    return commit === undefined ? [] : decodeSnapshotCommit(commit);
  } catch (error) {
    if (error instanceof HistoryTrimmedError) return [];
    throw toSnapshotError(snapshotId, error);
  }
}

function listRows(events: readonly SnapshotEvent[]): SnapshotRow[] {
  return events.flatMap(({ type, data }) =>
    type === "SnapshotRows" ? data.rows.map(([key, row]) => ({ table: data.table, key, row })) : [],
  );
}

function listPayloads(events: readonly SnapshotEvent[]): SnapshotPayload[] {
  const payloads = events.flatMap(({ type, data, payload }) => {
    if (type !== "SnapshotPayloads") return [];
    const texts = payload === undefined ? [] : splitPayloadTexts(payload);
    return data.positions.map((position, index) => ({ position, tenantId: data.tenantId, text: texts[index] }));
  });
  return payloads.sort((a, b) => a.position - b.position);
}

/** Reads only the first and the last commit. Undefined if the snapshot is incomplete or does not exist. */
export async function readSnapshotInfo(
  ledger: SnapshotReader,
  pool: string,
  snapshotId: string,
): Promise<Snapshot | undefined> {
  const { position, hash: digest } = await ledger.readHead(getSnapshotStream(pool, snapshotId));
  const [first] = await readEventsAt(ledger, pool, snapshotId, 1);
  if (position === 0 || first === undefined) return undefined;
  const [last] = await readEventsAt(ledger, pool, snapshotId, position);
  if (last?.type !== "SnapshotEnded") return undefined;
  if (first.type !== "SnapshotStarted" || first.data.head.position !== getSnapshotPosition(snapshotId))
    throw new CorruptSnapshotError(snapshotId, "it does not start with a header for the position in its id");
  const { head, at, ledgerId, restores } = first.data;
  return { head, at, ledgerId, restores, snapshotId, digest, bytes: last.data.bytes };
}

/**
 * Yields all payloads and then all rows. Throws `CorruptSnapshotError`, possibly after the last chunk, unless the
 * stream is a whole snapshot with the given `digest`.
 */
export async function* readSnapshot(
  ledger: Pick<Ledger, "read">,
  pool: string,
  { snapshotId, digest }: Pick<Snapshot, "snapshotId" | "digest">,
): AsyncGenerator<SnapshotChunk> {
  let head = EMPTY_HEAD;
  let orderIndex = 0;
  try {
    for await (const commit of ledger.read(getSnapshotStream(pool, snapshotId), 0)) {
      const events = decodeSnapshotCommit(commit, head);
      for (const { type } of events) {
        if (EVENT_ORDER.indexOf(type) < orderIndex)
          throw new CorruptSnapshotError(snapshotId, `${type} follows ${EVENT_ORDER[orderIndex]}`);
        orderIndex = EVENT_ORDER.indexOf(type);
      }
      head = commit;
      yield { rows: listRows(events), payloads: listPayloads(events) };
    }
  } catch (error) {
    throw toSnapshotError(snapshotId, error);
  }
  if (EVENT_ORDER[orderIndex] !== "SnapshotEnded") throw new CorruptSnapshotError(snapshotId, "it is incomplete");
  if (head.hash !== digest) throw new CorruptSnapshotError(snapshotId, `its digest is ${head.hash}, not ${digest}`);
}

/** Throws `CorruptSnapshotError` unless the whole snapshot can be read. */
export async function verifySnapshot(ledger: Pick<Ledger, "read">, pool: string, snapshot: Snapshot): Promise<void> {
  for await (const _chunk of readSnapshot(ledger, pool, snapshot));
}

/** The ascending positions of the payloads that a snapshot refers to, including those that were removed from it. */
export async function* listPayloadPositions(
  ledger: Pick<Ledger, "read">,
  pool: string,
  snapshot: Pick<Snapshot, "snapshotId" | "digest">,
): AsyncGenerator<number[]> {
  for await (const { payloads } of readSnapshot(ledger, pool, snapshot))
    if (payloads.length > 0) yield payloads.map(({ position }) => position);
}

/** The payloads of the commit whose range includes the pool's `position`, by binary search. Empty if there is none. */
export async function readSnapshotPayloads(
  ledger: SnapshotReader,
  pool: string,
  snapshotId: string,
  position: number,
): Promise<SnapshotPayload[]> {
  let high = (await ledger.readHead(getSnapshotStream(pool, snapshotId))).position;
  // Excludes `SnapshotStarted`, so every commit without payloads is after those with them.
  for (let low = 2; low <= high;) {
    const middle = Math.floor((low + high) / 2);
    const payloads = listPayloads(await readEventsAt(ledger, pool, snapshotId, middle));
    if (position < (payloads[0]?.position ?? Infinity)) high = middle - 1;
    else if (position > payloads.at(-1)!.position) low = middle + 1;
    else return payloads;
  }
  return [];
}
