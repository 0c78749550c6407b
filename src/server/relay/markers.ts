// What the relay records in a stream's description, for use after its messages have been purged, expired or consumed.
import type { StreamLog, StreamState } from "../../platform/nats/jetstream.ts";

const OFFSET_MARKER = /\[ledger ([\w-]+), sequence - position = (-?\d+)\]/;
const PAYLOAD_MARKER = /\[payloads (yes|no), erasure (\d+), expiry (\d+)\]/;

export interface Markers {
  readonly ledgerId: string | undefined;
  /** The stream's last sequence, minus the position of the last event that was copied. */
  readonly offset: number;
  readonly mayHavePayloads: boolean;
  /** The position of the last `TenantErased` that was applied to the stream. */
  readonly erasurePosition: number;
  /** The `throughPosition` of the last `ContentExpired` that was applied to it. */
  readonly expiredPosition: number;
}

export function parseMarkers({ description, lastSequence }: StreamState): Markers {
  const [, ledgerId, offset = 0] = OFFSET_MARKER.exec(description) ?? [];
  const [, payloads, erasurePosition = 0, expiredPosition = 0] = PAYLOAD_MARKER.exec(description) ?? [];
  return {
    ledgerId,
    offset: Number(offset),
    mayHavePayloads: payloads === undefined ? lastSequence > 0 : payloads === "yes",
    erasurePosition: Number(erasurePosition),
    expiredPosition: Number(expiredPosition),
  };
}

/** Keeps the operator's part of the description. Returns the new state. */
export async function updateMarkers(
  stream: StreamLog,
  state: StreamState,
  change: Partial<Markers> & Pick<Markers, "offset"> & { readonly ledgerId: string },
): Promise<StreamState> {
  const { ledgerId, offset, mayHavePayloads, erasurePosition, expiredPosition } = { ...parseMarkers(state), ...change };
  const description = [
    state.description.replace(OFFSET_MARKER, "").replace(PAYLOAD_MARKER, "").trim(),
    `[ledger ${ledgerId}, sequence - position = ${offset}]`,
    `[payloads ${mayHavePayloads ? "yes" : "no"}, erasure ${erasurePosition}, expiry ${expiredPosition}]`,
  ]
    .join(" ")
    .trim();
  if (description !== state.description) await stream.setDescription(description);
  return { ...state, description };
}
