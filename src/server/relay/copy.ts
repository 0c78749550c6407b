// One uninterrupted run of copying a pool's events to its stream. Every message states its expected sequence, so
// neither a retry nor a second writer, such as a deposed leader, can add an event twice or out of order. Any error ends
// the run, and the next run reads its resume point from the stream.
import { decodeCommit } from "../../storage/ledger/chain.ts";
import { hasHistory } from "../../storage/ledger/lookups.ts";
import type { Head } from "../../storage/ledger/ledger.ts";
import { loadTimeline, readLedgerId } from "../../storage/snapshots/lineage.ts";
import { getBackoffMs, yieldToEventLoop, sleep } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { MESSAGE_OVERHEAD_BYTES } from "../../platform/nats/jetstream.ts";
import type { LogMessage } from "../../platform/nats/jetstream.ts";
import { measureCapacity } from "./capacity.ts";
import type { Capacity } from "./capacity.ts";
import { createCloudEvent } from "./cloud-event.ts";
import type { CloudEventSource } from "./cloud-event.ts";
import { deleteStreamIfOrphaned } from "./orphaned-stream.ts";
import { findResumePoint } from "./resume.ts";
import type { RelayRoute } from "./resume.ts";
import { applyStreamRemovals } from "./stream-removals.ts";
import type { StreamRemovals } from "./stream-removals.ts";

/** The relay yields between two batches, so these bound how long it blocks its thread's other pools. */
const MAX_BATCH_MESSAGES = 64;
const MAX_BATCH_CHARS = 128 * 1024;
const MAX_UNACKNOWLEDGED_BATCHES = 16;
/** Without this check, lost messages or a truncated ledger would go undetected until the next event. */
const CHECK_INTERVAL_MS = 2_000;
const ID_HASH_CHARS = 16;
const FIRST_CAPACITY_RETRY_MS = 20;
const MAX_CAPACITY_RETRY_MS = 1_000;
/** About 2.5 s. A consumer that acknowledges nothing for this long is reported as blocking the relay. */
const CAPACITY_RETRIES_UNTIL_BLOCKED = 7;

export interface CopyOptions extends Omit<RelayRoute, "ledgerId"> {
  readonly removals: StreamRemovals;
  readonly clock: Clock;
  readonly hasPayloads: boolean;
  /** Called when the stream has accepted messages, or is up to date. */
  readonly onWorking: () => void;
  /** The stream has all events up to this position. */
  readonly onRelayed: (position: number) => void;
  /** The stream is full of messages that this consumer needs. Called with undefined when the relay continues. */
  readonly onBlocked: (consumer: string | undefined) => void;
  readonly onPayloadOmitted: () => void;
}

class CopyRun {
  readonly #options: CopyOptions;
  readonly #failed = new AbortController();
  readonly #signal: AbortSignal;
  readonly #unacknowledged: Promise<void>[] = [];
  #lastCopied: Head;
  #sequence: number;
  #acknowledgedSequence: number;
  /** The remainder of the last measured capacity. */
  #capacity: Capacity | undefined;
  #maxPayloadBytes = Infinity;

  constructor(options: CopyOptions, copied: Head, sequence: number) {
    this.#options = options;
    this.#signal = AbortSignal.any([options.signal, this.#failed.signal]);
    this.#lastCopied = copied;
    this.#sequence = this.#acknowledgedSequence = sequence;
  }

  async run(source: CloudEventSource): Promise<void> {
    await Promise.all([this.#copyCommits(source), this.#checkPeriodically()].map((task) => task.catch(this.#fail)));
    // A purge may follow, which no message of this run must overtake.
    await Promise.all(this.#unacknowledged);
    this.#failed.signal.throwIfAborted();
  }

  readonly #fail = (error: unknown): void => this.#failed.abort(error);

  async #copyCommits(source: CloudEventSource): Promise<void> {
    const { ledger, pool, stream, onPayloadOmitted } = this.#options;
    let previousId: string | undefined;
    for await (const commit of ledger.follow(pool, this.#lastCopied.position, this.#signal)) {
      let batch: LogMessage[] = [];
      let chars = 0;
      for (const event of decodeCommit(commit, this.#lastCopied)) {
        this.#maxPayloadBytes = stream.maxPayloadBytes ?? this.#maxPayloadBytes;
        const maxTextBytes = this.#maxPayloadBytes - MESSAGE_OVERHEAD_BYTES;
        const message = createCloudEvent(source, event, maxTextBytes);
        if (message.isPayloadOmitted) onPayloadOmitted();
        const storedBytes = message.subject.length + message.textBytes + MESSAGE_OVERHEAD_BYTES;
        if (!this.#reserveCapacity(storedBytes)) {
          if (batch.length > 0) await this.#sendBatch(batch);
          [batch, chars] = [[], 0];
          await this.#waitForCapacity(storedBytes);
          if (this.#signal.aborted) return;
        }
        const sequence = ++this.#sequence;
        // The id includes the sequence, so that JetStream does not deduplicate an event that has to be copied again.
        const id = `${sequence}-${event.hash.slice(0, ID_HASH_CHARS)}`;
        // Send the first message alone: only a batch's last message reports its own error, and any other appears as a
        // sequence mismatch.
        const isFirst = previousId === undefined;
        batch.push({ ...message, sequence, id, previousId });
        [this.#lastCopied, previousId] = [event, id];
        chars += message.text.length;
        if (
          !isFirst &&
          event.position < commit.position &&
          batch.length < MAX_BATCH_MESSAGES &&
          chars < MAX_BATCH_CHARS
        )
          continue;
        await this.#sendBatch(batch);
        if (this.#signal.aborted) return;
        [batch, chars] = [[], 0];
      }
    }
  }

  #reserveCapacity(storedBytes: number): boolean {
    const capacity = this.#capacity;
    if (capacity === undefined || capacity.bytes < storedBytes || capacity.messageCount < 1) return false;
    capacity.bytes -= storedBytes;
    capacity.messageCount -= 1;
    return true;
  }

  async #waitForCapacity(storedBytes: number): Promise<void> {
    const { stream, clock, onBlocked } = this.#options;
    await Promise.all(this.#unacknowledged.splice(0));
    for (let attempt = 1; !this.#signal.aborted; attempt += 1) {
      this.#capacity = await measureCapacity(stream, storedBytes);
      if (this.#reserveCapacity(storedBytes)) return onBlocked(undefined);
      if (attempt > CAPACITY_RETRIES_UNTIL_BLOCKED) onBlocked(this.#capacity.slowestConsumer);
      await sleep(clock, getBackoffMs(attempt, FIRST_CAPACITY_RETRY_MS, MAX_CAPACITY_RETRY_MS), this.#signal);
    }
  }

  /** `batch` ends with the event at `#lastCopied`. */
  async #sendBatch(batch: LogMessage[]): Promise<void> {
    const { stream, clock, onRelayed } = this.#options;
    const { position } = this.#lastCopied;
    const acknowledge = (): void => {
      this.#acknowledgedSequence = batch.at(-1)!.sequence;
      onRelayed(position);
    };
    this.#unacknowledged.push(stream.append(batch).then(acknowledge, this.#fail));
    if (this.#unacknowledged.length >= MAX_UNACKNOWLEDGED_BATCHES) await this.#unacknowledged.shift();
    await yieldToEventLoop(clock);
  }

  async #checkPeriodically(): Promise<void> {
    const { ledger, pool, stream, clock, onWorking } = this.#options;
    const first = this.#sequence;
    for (;;) {
      await sleep(clock, CHECK_INTERVAL_MS, this.#signal);
      if (this.#signal.aborted) return;
      // Consumers may have been added, and limits changed.
      this.#capacity = undefined;
      const acknowledgedSequence = this.#acknowledgedSequence;
      const state = await stream.getState();
      if (state === undefined) throw new Error("the stream was deleted");
      if (state.lastSequence < acknowledgedSequence) throw new Error("the stream has lost messages");
      if (!(await hasHistory(ledger, pool, this.#lastCopied))) throw new Error("the ledger was replaced");
      if (acknowledgedSequence > first || this.#sequence === first) onWorking();
    }
  }
}

/** Runs until `options.signal` aborts, or throws. */
export async function copyEvents(options: CopyOptions): Promise<void> {
  const { ledger, pool, stream, hasPayloads, removals } = options;
  const ledgerId = await readLedgerId(ledger, pool);
  if (ledgerId === undefined) throw new Error("the ledger no longer holds the pool");
  const route = { ...options, ledgerId };
  // The limits of an existing stream belong to its operator, and are not changed.
  const initialState = (await deleteStreamIfOrphaned(ledger, pool, stream)) ?? (await stream.create());
  await applyStreamRemovals(route, initialState, removals);
  const state = await stream.getState();
  if (state === undefined) throw new Error("the stream was deleted");
  const copied = await findResumePoint(route, state, hasPayloads);
  options.onRelayed(copied.position);
  const timeline = await loadTimeline(ledger, pool, ledgerId, copied);
  await new CopyRun(options, copied, state.lastSequence).run({ pool, timeline, hasPayloads });
}
