// Reads the payloads of past events, wherever they are kept: in their commits or, after a trim, in a snapshot.
import { ERASED } from "../../../projections/payloads.ts";
import type { LoadedPayloads } from "../../../projections/payloads.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { ContentNeeded } from "../../domain/history.ts";
import { MAX_PAGE_BYTES } from "../../protocol/limits.ts";
import { listSnapshots } from "./find.ts";
import type { SnapshotFinder } from "./find.ts";
import type { SnapshotPayload } from "./format.ts";
import { readSnapshotPayloads } from "./read.ts";
import { decodeCommit } from "../ledger/chain.ts";
import { measureCommit } from "../ledger/facts.ts";
import { HistoryTrimmedError } from "../ledger/ledger.ts";
import type { Commit } from "../ledger/ledger.ts";

/** Reading through this many events costs less than another round trip to a remote store. */
const MAX_SKIPPED_EVENTS = 64;
/** Bounds the time and the memory of one read. */
const MAX_READ_CHARS = 256 * 1024;

function listPayloads(commit: Commit): SnapshotPayload[] {
  return decodeCommit(commit).flatMap(({ position, data, payload: text }) =>
    text !== undefined && "tenantId" in data && data.tenantId ? { position, tenantId: data.tenantId, text } : [],
  );
}

/** A later snapshot refers to no more of the trimmed payloads, but content retention empties the earlier ones. */
async function readFromSnapshots(ledger: SnapshotFinder, pool: string, position: number): Promise<SnapshotPayload[]> {
  for await (const { snapshotId } of listSnapshots(ledger, pool, { isOldestFirst: true })) {
    const payloads = await readSnapshotPayloads(ledger, pool, snapshotId, position);
    if (payloads.some((payload) => payload.position === position && payload.text !== undefined)) return payloads;
  }
  return [];
}

/**
 * Returns the verified payloads that are stored together with the one at `position`, which may have been removed. The
 * read continues over those of `nextPositions` that follow closely.
 */
export async function readPayloadsAround(
  ledger: SnapshotFinder,
  pool: string,
  position: number,
  nextPositions: Iterable<number>,
): Promise<SnapshotPayload[]> {
  const remaining = [...nextPositions].filter((next) => next > position).sort((a, b) => b - a);
  const payloads: SnapshotPayload[] = [];
  let [next, chars] = [position, 0];
  try {
    for await (const commit of ledger.read(pool, position - 1)) {
      if (next <= commit.position) payloads.push(...listPayloads(commit));
      while (next <= commit.position) next = remaining.pop() ?? Infinity;
      chars += measureCommit(commit);
      if (next > commit.position + MAX_SKIPPED_EVENTS || chars >= MAX_READ_CHARS) break;
    }
  } catch (error) {
    if (!(error instanceof HistoryTrimmedError)) throw error;
    if (next === position) return readFromSnapshots(ledger, pool, position);
  }
  return payloads;
}

function runWithLoaded<Value>({ payloads }: PoolState, loaded: LoadedPayloads, query: () => Value): Value {
  const previous = payloads.loaded;
  payloads.loaded = loaded;
  try {
    return query();
  } finally {
    payloads.loaded = previous;
  }
}

/**
 * Runs `query` outside a loop, such as on a past state, and reads the content that it needs. A missing
 * payload counts as erased, because the record of its removal may be later than `state`.
 */
export async function queryWithContent<Value>(
  ledger: SnapshotFinder,
  pool: string,
  state: PoolState,
  query: () => Value | ContentNeeded,
): Promise<Value> {
  const loaded = new Map<number, string>();
  for (;;) {
    const result = runWithLoaded(state, loaded, query);
    if (!(result instanceof ContentNeeded)) return result;
    const positions = new Set(result.refs.flat().map(({ position }) => position));
    let loadedChars = 0;
    for (const position of positions) {
      for (const payload of await readPayloadsAround(ledger, pool, position, positions))
        if (positions.delete(payload.position)) loaded.set(payload.position, payload.text ?? ERASED);
      loadedChars += loaded.getOrInsert(position, ERASED).length;
      if (loadedChars >= MAX_PAGE_BYTES) break;
    }
  }
}
