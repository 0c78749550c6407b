// Measures how much the relay may append to a stream. A full stream discards its oldest messages, so the relay appends
// only while that displaces no message that a durable consumer has yet to acknowledge. The rest waits in the ledger.
import type { StreamLog } from "../../platform/nats/jetstream.ts";

/** A lower bound on the stored size of a relayed event: its headers and its two cursors alone are larger. */
const MIN_MESSAGE_BYTES = 256;

export interface Capacity {
  bytes: number;
  messageCount: number;
  /** The durable consumer that is furthest behind. Undefined if none has unacknowledged messages. */
  readonly slowestConsumer: string | undefined;
}

/** Call it with no append in flight. `requiredBytes` is the stored size of the next message. */
export async function measureCapacity(stream: StreamLog, requiredBytes: number): Promise<Capacity> {
  const state = await stream.getState();
  if (state === undefined) throw new Error("the stream was deleted");
  const { maxBytes, maxMessageCount, storedBytes, messageCount, firstSequence, lastSequence, deletedCount } = state;
  const free = { bytes: maxBytes - storedBytes, messageCount: maxMessageCount - messageCount };
  if (free.bytes >= requiredBytes && free.messageCount > 0) return { ...free, slowestConsumer: undefined };

  const consumers = state.consumerCount === 0 ? [] : await stream.listDurableConsumers(lastSequence);
  const [slowest] = consumers.sort((a, b) => a.acknowledgedSequence - b.acknowledgedSequence);
  if (slowest === undefined || slowest.acknowledgedSequence >= lastSequence) {
    // A message above `max_bytes` is sent too, so that the broker's error is reported.
    return { bytes: Math.max(maxBytes, requiredBytes), messageCount: maxMessageCount, slowestConsumer: undefined };
  }
  // JetStream does not report the size of a range. The lower bound only delays the relay until the consumer catches up.
  const discardableCount = Math.max(0, slowest.acknowledgedSequence - firstSequence + 1 - deletedCount);
  return {
    bytes: free.bytes + discardableCount * MIN_MESSAGE_BYTES,
    messageCount: free.messageCount + discardableCount,
    slowestConsumer: slowest.name,
  };
}
