// The dashboard's reads from the ledger and the checkpoint stores. It runs in a separate process.
import { basename, dirname, join } from "node:path";
import { getCheckpointFileName, listStorePaths } from "../../storage/checkpoints/directory.ts";
import type { Execution } from "../../../projections/executions.ts";
import { HISTORY_MISSING } from "../../domain/history.ts";
import { inspectStore } from "../../storage/checkpoints/inspect.ts";
import { CheckpointStore } from "../../storage/checkpoints/store.ts";
import { findLastEventBefore, readEventAt, readEvents } from "../../storage/ledger/lookups.ts";
import type { LedgerEvent } from "../../storage/ledger/chain.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { isRequested } from "./pool-views.ts";
import type { CollectedViews } from "./pool-views.ts";
import { SeekableReplica } from "./seekable-replica.ts";
import type {
  SnapshotQuery,
  ArchiveViews,
  Snapshot,
  StoreLag,
  ExecutionSearch,
  ExecutionHistory,
  HistoryQuery,
  UsageSummary,
} from "./types.ts";
import { readExecutionHistory } from "./execution-history.ts";
import { TimelineReader } from "./timeline.ts";
import { summarizeUsage } from "./usage.ts";
import { computePastViews } from "./past-views.ts";

const DEFAULT_SPAN_MS = 60_000;
/** A store that lags by more than this is being rebuilt, or its controller has stopped. */
const MAX_TAIL_EVENTS = 200_000;
const MAX_FOUND_TENANTS = 20;
/** Live usage is cached for this multiple of its computation time, which matters only with very many tenants. */
const USAGE_CACHE_FACTOR = 20;

export class Archive {
  readonly #ledger: Ledger;
  readonly #projectionsDir: string;
  readonly #timelineReader: TimelineReader;
  readonly #seekableReplica: SeekableReplica;
  #cachedUsage: { pool: string; summary: UsageSummary; expiresAt: number } | undefined;

  constructor(ledger: Ledger, projectionsDir: string) {
    this.#ledger = ledger;
    this.#projectionsDir = projectionsDir;
    this.#seekableReplica = new SeekableReplica(ledger);
    this.#timelineReader = new TimelineReader(ledger);
  }

  /** Complements live views that were read at position `at` and at `time`. */
  async readPresent(pool: string, query: SnapshotQuery): Promise<Partial<ArchiveViews>> {
    const last = await this.#requireEvent(pool, query.at!);
    const time = Math.max(query.time!, last.at);
    const usage = isRequested(query, "usage") ? await this.#readLiveUsage(pool, time, last.position) : undefined;
    return { ...(await this.#readLedgerViews(pool, query, last, time)), usage };
  }

  async readPast(
    pool: string,
    query: SnapshotQuery,
    signal: AbortSignal,
  ): Promise<CollectedViews & Partial<ArchiveViews> & Pick<Snapshot, "time">> {
    const last = await this.#requireEvent(pool, query.at!);
    const nextEventAt = (await readEventAt(this.#ledger, pool, last.position + 1))?.at ?? Date.now();
    const time = Math.max(last.at, Math.min(query.time ?? 0, nextEventAt));
    const stores = isRequested(query, "execution") ? await this.#inspectStores(pool) : [];
    const findStored = (tenantId: string, executionId: string): Execution | undefined => {
      using store = this.#openNewestStore(pool, stores);
      return store?.getExecution(tenantId, executionId);
    };
    const readViews = (needsHistory: boolean): Promise<CollectedViews & Partial<ArchiveViews>> =>
      this.#seekableReplica.runAt({ pool, position: last.position, needsHistory, signal }, async (replica) => {
        replica.save();
        const usage = isRequested(query, "usage") ? await summarizeUsage(time, replica.store, []) : undefined;
        const source = { ledger: this.#ledger, pool, replica, findStored };
        return { ...(await computePastViews(source, { ...query, time })), usage };
      });
    const views = await readViews(query.shouldReplayAll ?? false).catch((error: unknown) => {
      if ((error as Error).message !== HISTORY_MISSING.message) throw error;
      return readViews(true);
    });
    return { ...views, ...(await this.#readLedgerViews(pool, query, last, time)), time };
  }

  /** Finds the tenants that have an execution with this id, in a store's index and in the events after its head. */
  async searchExecution(pool: string, { executionId }: { executionId: string }): Promise<ExecutionSearch> {
    using store = this.#openNewestStore(pool, await this.#inspectStores(pool));
    const [start, head] = [await this.#ledger.readStart(pool), await this.#ledger.readHead(pool)];
    const storedThrough = Math.max(start.position, store?.head.position ?? 0);
    const after = Math.max(storedThrough, head.position - MAX_TAIL_EVENTS);
    const tenantIds = new Set(store?.listTenantIds(executionId, MAX_FOUND_TENANTS + 1));
    for await (const events of readEvents(this.#ledger, pool, after, head.position)) {
      for (const { type, data } of events)
        if (type === "ExecutionQueued" && data.executionId === executionId) tenantIds.add(data.tenantId);
    }
    const isIndexed = (store?.missingHistory?.position ?? 0) <= start.position && after === storedThrough;
    return {
      tenantIds: [...tenantIds].slice(0, MAX_FOUND_TENANTS).sort(),
      isComplete: isIndexed && tenantIds.size <= MAX_FOUND_TENANTS,
    };
  }

  readHistory(pool: string, query: HistoryQuery, signal: AbortSignal): Promise<ExecutionHistory> {
    return readExecutionHistory(this.#ledger, pool, query, signal);
  }

  /** Returns the position of the last event at or before `time`, or of the first retained one. */
  async findPosition(pool: string, { time }: { time: number }): Promise<{ at: number }> {
    const { position } = await findLastEventBefore(this.#ledger, pool, time + 1, await this.#ledger.readHead(pool));
    return { at: Math.max((await this.#ledger.readStart(pool)).position + 1, position) };
  }

  async #requireEvent(pool: string, position: number): Promise<LedgerEvent> {
    const event = await readEventAt(this.#ledger, pool, position);
    if (event !== undefined) return event;
    throw new LeaseholdError("not_found", `this controller's ledger has no position ${position} in pool "${pool}"`);
  }

  async #readLedgerViews(
    pool: string,
    query: SnapshotQuery,
    last: LedgerEvent,
    time: number,
  ): Promise<Partial<ArchiveViews>> {
    const timeline = isRequested(query, "timeline")
      ? await this.#timelineReader.readTimeline(pool, last, time, query.spanMs ?? DEFAULT_SPAN_MS)
      : undefined;
    if (!isRequested(query, "lag")) return { timeline };
    const stores = await this.#inspectStores(pool);
    // Read the head last, or a store that is being written could be ahead of it.
    return { timeline, lag: { stores, head: (await this.#ledger.readHead(pool)).position } };
  }

  async #inspectStores(pool: string): Promise<StoreLag[]> {
    const stores = [];
    for (const path of listStorePaths(this.#projectionsDir, pool)) {
      stores.push({ store: basename(dirname(path)), ...(await inspectStore(this.#ledger, pool, path)) });
    }
    return stores;
  }

  async #readLiveUsage(pool: string, now: number, last: number): Promise<UsageSummary | null> {
    const startedAt = performance.now();
    if (this.#cachedUsage?.pool === pool && startedAt < this.#cachedUsage.expiresAt) return this.#cachedUsage.summary;
    using store = this.#openNewestStore(pool, await this.#inspectStores(pool));
    if (store === undefined || last - store.head.position > MAX_TAIL_EVENTS) return null;
    const summary = await summarizeUsage(now, store, readEvents(this.#ledger, pool, store.head, last));
    this.#cachedUsage = { pool, summary, expiresAt: startedAt + (performance.now() - startedAt) * USAGE_CACHE_FACTOR };
    return summary;
  }

  #openNewestStore(pool: string, stores: readonly StoreLag[]): (CheckpointStore & Disposable) | undefined {
    const [newest] = stores.filter(({ position }) => position !== null).sort((a, b) => b.position! - a.position!);
    if (newest === undefined) return undefined;
    const path = join(this.#projectionsDir, newest.store, getCheckpointFileName(pool));
    const store = new CheckpointStore(path, { isReadOnly: true });
    return Object.assign(store, { [Symbol.dispose]: () => store.close() });
  }
}
