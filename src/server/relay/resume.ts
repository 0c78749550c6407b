// Finds the point at which copying resumes. The stream is the only record of it, so no crash can make the two disagree.
import { EMPTY_HEAD } from "../../storage/ledger/ledger.ts";
import { readHeadAt, hasHistory } from "../../storage/ledger/lookups.ts";
import type { Head, Ledger } from "../../storage/ledger/ledger.ts";
import type { StreamLog, StreamState } from "../../platform/nats/jetstream.ts";
import { parseCloudEventCursor } from "./cloud-event.ts";
import { parseMarkers, updateMarkers } from "./markers.ts";

export interface RelayRoute {
  readonly ledger: Ledger;
  readonly pool: string;
  readonly ledgerId: string;
  readonly stream: StreamLog;
  readonly signal: AbortSignal;
  /** Retention has removed events that the stream's consumers have not received. */
  readonly onGap: (problem: string) => void;
}

/** Returns the last event of this ledger that the stream has accepted. Its hash is unverified if it has been trimmed. */
export async function findLastCopied(route: RelayRoute, state: StreamState): Promise<Head> {
  const { ledger, pool, ledgerId, stream, signal } = route;
  const [start, head] = [await ledger.readStart(pool), await ledger.readHead(pool)];
  const markers = parseMarkers(state);
  let isMarkerValid = markers.ledgerId === ledgerId;
  for (let sequence = state.lastSequence; sequence >= 0;) {
    signal.throwIfAborted();
    const text = sequence === 0 ? undefined : await stream.readMessage(sequence);
    if (text === undefined) {
      const position = sequence - markers.offset;
      if (!isMarkerValid || position <= 0) return EMPTY_HEAD;
      if (position < start.position) return { position, hash: "" };
      return (await readHeadAt(ledger, pool, position)) ?? EMPTY_HEAD;
    }
    const cursor = parseCloudEventCursor(text);
    if (cursor === undefined) {
      sequence -= 1;
      continue;
    }
    if (cursor.ledgerId === ledgerId && (cursor.position < start.position || (await hasHistory(ledger, pool, cursor))))
      return cursor;
    // The ledger was replaced. Search back to where the histories diverge, skipping messages that cannot be in this
    // one.
    isMarkerValid = false;
    sequence -= cursor.ledgerId === ledgerId ? Math.max(1, cursor.position - head.position) : cursor.position;
  }
  return EMPTY_HEAD;
}

/** Returns the event after which copying continues. A new stream begins at the start of the retained history. */
export async function findResumePoint(route: RelayRoute, state: StreamState, hasPayloads: boolean): Promise<Head> {
  const { ledger, pool, ledgerId, stream, onGap } = route;
  const markers = parseMarkers(state);
  const lastCopied = await findLastCopied(route, state);
  const start = await ledger.readStart(pool);
  const isOvertaken = lastCopied.position < start.position;
  if (isOvertaken && markers.ledgerId === ledgerId) {
    const range = `positions ${lastCopied.position + 1} to ${start.position}`;
    onGap(`retention deleted ${range} before they were relayed; the stream continues after them`);
  }
  const copied = isOvertaken ? start : lastCopied;
  const mayHavePayloads = markers.mayHavePayloads || hasPayloads;
  await updateMarkers(stream, state, { ledgerId, offset: state.lastSequence - copied.position, mayHavePayloads });
  return copied;
}
