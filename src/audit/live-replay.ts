// A replay that produces only the live state, which is all that a snapshot has. Its store is temporary, so it takes two
// shortcuts that a controller's replay cannot: it keeps unfinished executions and live payloads in the heap until they
// exceed a limit, and it discards an execution that finishes before it was stored.
import { estimateCachedBytes } from "../../projections/execution-size.ts";
import { isFinished } from "../../projections/executions.ts";
import type { Execution } from "../../projections/executions.ts";
import { getHeapLimitBytes } from "../storage/checkpoints/memory-budget.ts";
import { Replica } from "../storage/checkpoints/replica.ts";
import type { ReplayOptions } from "../storage/checkpoints/replica.ts";
import { listSnapshotContent } from "../storage/checkpoints/snapshot-writer.ts";
import { TEMPORARY_STORE } from "../storage/checkpoints/store.ts";
import type { LedgerEvent } from "../storage/ledger/chain.ts";
import { readEvents } from "../storage/ledger/lookups.ts";
import type { SnapshotContent } from "../storage/snapshots/write.ts";

const MAX_DEFERRED_BYTES = 256 * 1024 * 1024;
const DEFERRED_HEAP_SHARE = 1 / 8;
/** The heap size of a payload's object, its map entry and its string header. */
const PAYLOAD_OVERHEAD_BYTES = 128;

export interface LiveReplayOptions extends Pick<ReplayOptions, "ledger" | "pool" | "excludedIds"> {
  readonly until: number;
  readonly maxDeferredBytes?: number;
}

export class LiveReplay implements Disposable {
  /** Its store lacks executions, so only its state and its tables can be queried. */
  readonly replica: Replica;
  readonly #maxDeferredBytes: number;
  /** The position of the last save that wrote all unfinished executions and live payloads. */
  #fullSavePosition: number;
  /** As of the last save. Some may have finished since. */
  readonly #deferredExecutions = new Set<Execution>();

  private constructor(replica: Replica, { maxDeferredBytes }: LiveReplayOptions) {
    this.replica = replica;
    this.#maxDeferredBytes =
      maxDeferredBytes ?? Math.min(MAX_DEFERRED_BYTES, DEFERRED_HEAP_SHARE * getHeapLimitBytes());
    this.#fullSavePosition = replica.head.position;
  }

  /** Replays from the nearest snapshot to position `until`, which may be inside a commit. */
  static async open(options: LiveReplayOptions): Promise<LiveReplay> {
    const { ledger, pool, until } = options;
    let replay: LiveReplay | undefined;
    await Replica.replayTo({ ...options, path: TEMPORARY_STORE }, async (replica) => {
      replay = new LiveReplay(replica, options);
      for await (const events of readEvents(ledger, pool, replica.head, until)) replay.applyEvents(events);
    });
    return replay!;
  }

  applyEvents(events: readonly LedgerEvent[]): void {
    this.replica.foldEvents(events);
    this.#discardFinishedExecutions();
    if (this.replica.isSaveDue) this.#save();
  }

  /** The content of a snapshot at the last event. It is valid until the next call of `applyEvents`. */
  listContent(): SnapshotContent {
    this.#save();
    const { state, store } = this.replica;
    const executions = [...this.#deferredExecutions].sort((a, b) => a.position - b.position);
    return listSnapshotContent(store, { deferred: { executions, payloads: state.payloads.deferred.values() } });
  }

  [Symbol.dispose](): void {
    this.replica.close();
  }

  /** The store has no execution or payload after this position. It gets all of format 1, whose retries read them. */
  get #storedThrough(): number {
    return Math.max(this.#fullSavePosition, this.replica.state.retention.current.format2Position ?? Infinity);
  }

  #discardFinishedExecutions(): void {
    const { state, head } = this.replica;
    const { executions, history, payloads } = state;
    const storedThrough = this.#storedThrough;
    const discarded = executions
      .takeFlushable(executions.flushableCount)
      .filter(({ status, position }) => isFinished(status) && position > storedThrough);
    payloads.durablePosition = head.position;
    for (const { tenantId, executionId, inputPosition, outcomePosition } of discarded) {
      // The store would have done this.
      history.greatestIds.add(tenantId, executionId);
      payloads.evict(inputPosition, 0);
      payloads.evict(outcomePosition, 0);
    }
    executions.markWritten(discarded);
    state.reallocateIfDue();
  }

  #save(): void {
    const { executions, history, payloads } = this.replica.state;
    const deferred = this.#deferredExecutions;
    for (const execution of executions.takeChangedAfter(this.#storedThrough)) {
      history.greatestIds.add(execution.tenantId, execution.executionId);
      deferred.add(execution);
    }
    payloads.deferAfter(this.#storedThrough);

    let bytes = 0;
    for (const { text } of payloads.deferred.values()) bytes += PAYLOAD_OVERHEAD_BYTES + 2 * text.length;
    for (const execution of deferred) {
      if (isFinished(execution.status)) deferred.delete(execution);
      else bytes += estimateCachedBytes(execution);
    }
    if (bytes > this.#maxDeferredBytes) {
      for (const execution of deferred) executions.markDirty(execution);
      deferred.clear();
      payloads.restoreDeferred();
      this.#fullSavePosition = this.replica.head.position;
    }
    this.replica.save();
  }
}
