// Applies a pool's trims, expiries and erasures to its stream, while nothing is being copied to it.
//
// JetStream cannot edit a message, and a message that a limit has discarded stays in its block file, where no request
// reaches it. So an erasure purges the whole stream, which deletes the files, and moves the resume point back to the
// first event that is still needed. The relay then copies those events again, in order, from the redacted ledger.
import type { Retention } from "../../../projections/retention.ts";
import type { DurableConsumer, StreamLog, StreamState } from "../../platform/nats/jetstream.ts";
import { parseMarkers, updateMarkers } from "./markers.ts";
import type { Markers } from "./markers.ts";
import { findLastCopied } from "./resume.ts";
import type { RelayRoute } from "./resume.ts";

/** Removals that are complete in the ledger. Each position is 0 if there is none. */
export interface StreamRemovals {
  readonly trimmedPosition: number;
  readonly expiredPosition: number;
  /** The position of the last `TenantErased`. */
  readonly erasurePosition: number;
}

export const NO_REMOVALS: StreamRemovals = { trimmedPosition: 0, expiredPosition: 0, erasurePosition: 0 };

/** Ignores the erasures after `lastPosition`, which the ledger has yet to execute. */
export function getStreamRemovals(retention: Retention, lastPosition = Infinity): StreamRemovals {
  let erasurePosition = 0;
  for (const { position } of retention.erasures.values())
    if (position <= lastPosition) erasurePosition = Math.max(erasurePosition, position);
  const expiredPosition = retention.current.lastExpiry?.throughPosition ?? 0;
  return { trimmedPosition: retention.startPosition, expiredPosition, erasurePosition };
}

/** The durable consumer that is furthest behind. Undefined if the stream has no durable consumer. */
async function findSlowestConsumer(stream: StreamLog, state: StreamState): Promise<DurableConsumer | undefined> {
  const consumers = state.consumerCount === 0 ? [] : await stream.listDurableConsumers(state.lastSequence);
  const [slowest] = consumers.sort((a, b) => a.acknowledgedSequence - b.acknowledgedSequence);
  return (
    slowest && { ...slowest, acknowledgedSequence: Math.max(slowest.acknowledgedSequence, state.firstSequence - 1) }
  );
}

/** Whether the stream has accepted the events up to `position`, and every durable consumer has acknowledged them. */
export async function isConsumedThrough(stream: StreamLog, ledgerId: string, position: number): Promise<boolean> {
  const state = await stream.getState();
  if (state === undefined) return false;
  const markers = parseMarkers(state);
  if (markers.ledgerId !== ledgerId) return false;
  const sequence = (await findSlowestConsumer(stream, state))?.acknowledgedSequence ?? state.lastSequence;
  return sequence - markers.offset >= position;
}

/**
 * Idempotent, and safe to interrupt at any step. With `isNewErasure` it does not trust the recorded `erasurePosition`,
 * which may be from a history that a restore has discarded.
 */
export async function applyStreamRemovals(
  route: RelayRoute,
  initialState: StreamState,
  { trimmedPosition, expiredPosition, erasurePosition }: StreamRemovals,
  isNewErasure = false,
): Promise<void> {
  const { ledgerId, stream, onGap } = route;
  const { firstSequence, lastSequence } = initialState;
  if (trimmedPosition + expiredPosition + erasurePosition === 0) return;
  const markers = parseMarkers(initialState);
  const applied = markers.ledgerId === ledgerId ? markers : NO_REMOVALS;
  const lastCopied = await findLastCopied(route, initialState);
  const offset = lastSequence - lastCopied.position;
  const toSequence = (position: number): number => (position === 0 ? 0 : Math.min(position + offset, lastSequence));
  const slowest = await findSlowestConsumer(stream, initialState);
  const trimmedSequence = toSequence(trimmedPosition);
  const isNewExpiry = markers.mayHavePayloads && expiredPosition > applied.expiredPosition;
  const expiredSequence = isNewExpiry ? toSequence(expiredPosition) : 0;
  if (slowest !== undefined && slowest.acknowledgedSequence < trimmedSequence) {
    const range = `the events up to position ${trimmedPosition}`;
    onGap(`retention removed ${range} from the stream before consumer ${slowest.name} had acknowledged them`);
  }

  const mustRewrite =
    (markers.mayHavePayloads && (isNewErasure || erasurePosition > applied.erasurePosition)) ||
    Math.max(slowest?.acknowledgedSequence ?? Infinity, trimmedSequence) < expiredSequence;
  const removedSequence = Math.max(trimmedSequence, expiredSequence);
  const unneededSequence = Math.max(slowest?.acknowledgedSequence ?? firstSequence - 1, trimmedSequence);
  const resumePosition = mustRewrite
    ? Math.min(Math.max(unneededSequence - offset, trimmedPosition), lastCopied.position)
    : lastCopied.position;
  // A stream that was never relayed from this ledger has missed nothing, so it resumes at the start.
  const isNew = markers.ledgerId !== ledgerId && lastCopied.position === 0;
  const markerPosition = isNew ? trimmedPosition : resumePosition;
  let state = initialState;
  const recordMarkers = async (change: Partial<Markers>): Promise<void> => {
    state = await updateMarkers(stream, state, { ...change, ledgerId, offset: state.lastSequence - markerPosition });
  };
  // A deposed leader's relay can append between two requests, which moves the resume point.
  for (let purgedSequence = -1; purgedSequence !== state.lastSequence;) {
    // Recorded first: once the stream is empty, nothing else says where to resume.
    await recordMarkers({ erasurePosition: applied.erasurePosition, expiredPosition: applied.expiredPosition });
    if (!mustRewrite) break;
    purgedSequence = state.lastSequence;
    await stream.purge();
    state = (await stream.getState()) ?? state;
  }
  if (!mustRewrite && removedSequence >= Math.max(firstSequence, 1)) await stream.purge(removedSequence);
  await recordMarkers({
    mayHavePayloads: markers.mayHavePayloads && !mustRewrite,
    erasurePosition: isNewErasure ? erasurePosition : Math.max(erasurePosition, applied.erasurePosition),
    expiredPosition,
  });
}
