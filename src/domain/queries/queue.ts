// Pages of the queue. Every grant reorders the queue, so no sort key can serve as a cursor. A listing's first page is
// read from the live queue, and its other pages from one snapshot, which is taken at the second page and excludes the
// first page's entries. An entry that is queued throughout is in exactly one of the two.
import type { Execution } from "../../../projections/executions.ts";
import { assertDefined } from "../../../projections/invariant.ts";
import type { Lease } from "../../../projections/leases.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { READ_BATCH_SIZE } from "../../../projections/queue.ts";
import { Rejection } from "../../protocol/errors.ts";
import { DEFAULT_PAGE_ENTRIES } from "../../protocol/limits.ts";
import type { ExecutionInfo, QueueEntry } from "../../protocol/results.ts";
import type { Fields } from "../../protocol/operations.ts";
import { estimateStartTime } from "./estimates/start-time.ts";
import { ListingCache } from "./listing-cache.ts";
import { formatIsoTime, formatIsoTimeOrNull, INVALID_PAGE_CURSOR } from "./page.ts";
import type { PageEntry } from "./page.ts";
import { QueueSnapshot } from "./queue-snapshot.ts";
import type { QueueScope } from "./queue-snapshot.ts";

/** `now` is the time of the estimates. It defaults to that of the last event. */
export type QueueFilter = Fields<"queue"> & { readonly now?: number };

/** `start` and `firstPageSize` identify the listing. `count` and `checksum` describe the entries listed so far. */
interface QueueCursor {
  /** The ledger position of the first page. */
  readonly start: number;
  readonly firstPageSize: number;
  /** The ledger position of the snapshot, and the index of its next entry. Both are 0 after the first page. */
  readonly snapshotPosition: number;
  readonly offset: number;
  readonly count: number;
  readonly checksum: number;
}

const CURSOR = /^q(?:-\d{1,15}){6}$/;

/**
 * As `after`, it starts a listing whose first page is read from the snapshot too. The entries of all pages are then in
 * one order, with positions of one moment.
 */
export const QUEUE_SNAPSHOT = "snapshot";

const MIB = 1024 * 1024;
type Caches = Record<"firstPages" | "snapshots", ListingCache<QueueSnapshot>>;

/** Two caches, so that frequent polls of a first page cannot evict a snapshot. */
function createCaches(): Caches {
  return { firstPages: new ListingCache(32 * MIB), snapshots: new ListingCache(64 * MIB) };
}

/** For all pools of the process. Only operators can list without a `tenantId`. */
const [tenantCaches, operatorCaches] = [createCaches(), createCaches()];
const stateIds = new WeakMap<PoolState, number>();
let stateCount = 0;

function getCaches({ tenantId }: QueueScope): Caches {
  return tenantId === undefined ? operatorCaches : tenantCaches;
}

const CURSOR_EXPIRED = new Rejection(
  "cursor_expired",
  "after: the controller no longer has this listing, and the queue has changed; start again without `after`",
);

export function getBlockedBy({ throttling, queue }: PoolState, execution: Execution): ExecutionInfo["blockedBy"] {
  if (execution.status !== "queued") return null;
  if (throttling.isPaused(null)) return "pool_paused";
  return (
    queue.getBlockReason(execution.tenantId) ?? (queue.getPipelineQueueOrThrow(execution).isRouted ? null : "no_member")
  );
}

export function getInterruption(lease: Lease | undefined): ExecutionInfo["interruption"] {
  return lease?.isStopping ? (lease.isRequeuing ? "requeue" : "cancel") : undefined;
}

export function toQueueEntry(
  state: PoolState,
  filter: QueueFilter,
  execution: Execution,
  positionInTenant: number,
  tenantsAhead: number,
): QueueEntry {
  const lease = state.leases.get(execution.token);
  const entry: QueueEntry = {
    executionId: execution.executionId,
    borrowerTenantId: execution.tenantId,
    pipelineRtId: execution.pipeline,
    pipelineName: execution.pipelineName ?? null,
    executionClass: execution.executionClass,
    queuedAtUtc: formatIsoTime(assertDefined(execution.queuedAt, "enqueue time", execution)),
    positionInTenant,
    tenantsAheadInRotation: tenantsAhead,
    leasedOnMemberId: lease?.memberId ?? null,
    leaseExpiresAtUtc: formatIsoTimeOrNull(lease?.expiresAt),
  };
  if (!filter.explain) return entry;
  const startAt = estimateStartTime(state, filter.now ?? state.progress.at, execution, positionInTenant);
  entry.blockedBy = getBlockedBy(state, execution);
  entry.estimatedStartAtUtc = formatIsoTimeOrNull(startAt);
  entry.attempt = lease && execution.attempts;
  entry.interruption = getInterruption(lease);
  return entry;
}

function formatCursor({ start, firstPageSize, snapshotPosition, offset, count, checksum }: QueueCursor): string {
  return `q-${start}-${firstPageSize}-${snapshotPosition}-${offset}-${count}-${checksum}`;
}

function parseCursor(after: string): QueueCursor {
  const numbers = after.split("-").slice(1).map(Number);
  const [start = 0, firstPageSize = 0, snapshotPosition = 0, offset = 0, count = 0, checksum = 0] = numbers;
  return { start, firstPageSize, snapshotPosition, offset, count, checksum };
}

/** A sum of hashes, so it depends on the set of entries and not on their order. */
function addToChecksum(checksum: number, submitPosition: number): number {
  const hash = Math.imul(submitPosition ^ (submitPosition >>> 15), 0x2c1b3c6d);
  return (checksum + Math.imul(hash ^ (hash >>> 13), 0x297a2d39)) >>> 0;
}

function getCacheKey(state: PoolState, { poolKey = "" }: QueueScope, ...numbers: number[]): string {
  return `${stateIds.getOrInsertComputed(state, () => ++stateCount)} ${numbers.join()} ${poolKey}`;
}

/** Yields the entries from `cursor.offset` on that still have the status that they had in `snapshot`. */
function* readEntries(
  state: PoolState,
  filter: QueueFilter,
  snapshot: QueueSnapshot,
  cursor: QueueCursor,
): Generator<PageEntry> {
  const isFirstPage = cursor.snapshotPosition === 0;
  let { count, checksum } = cursor;
  for (let from = cursor.offset; from < snapshot.size; from += READ_BATCH_SIZE) {
    for (const { index, execution, positionInTenant, tenantsAhead } of snapshot.resolve(state, from, READ_BATCH_SIZE)) {
      count += 1;
      checksum = addToChecksum(checksum, execution.position);
      const progress = isFirstPage ? { firstPageSize: count } : { offset: index + 1 };
      const entry = toQueueEntry(state, filter, execution, positionInTenant, tenantsAhead);
      yield [formatCursor({ ...cursor, ...progress, count, checksum }), JSON.stringify(entry)];
    }
  }
}

function createStartCursor({ progress }: PoolState): QueueCursor {
  return { start: progress.position, firstPageSize: 0, snapshotPosition: 0, offset: 0, count: 0, checksum: 0 };
}

function readFirstPage(state: PoolState, filter: QueueFilter): Iterable<PageEntry> {
  const { firstPages } = getCaches(filter);
  const { position } = state.progress;
  // Not the time of the last event, which jumps when an idle pool becomes busy and would expire every listing.
  const at = performance.now();
  // The extra entry tells `buildPage` that there is a next page.
  const page = new QueueSnapshot(state, filter, { maxSize: (filter.limit ?? DEFAULT_PAGE_ENTRIES) + 1 });
  const key = getCacheKey(state, filter, position);
  // At one ledger position a shorter page is a prefix of a longer one, so the longest serves every reader.
  if (page.size > Math.max(1, firstPages.get(filter.tenantId, key, at)?.size ?? 0)) {
    firstPages.set(filter.tenantId, key, page, at);
  }
  return readEntries(state, filter, page, createStartCursor(state));
}

/** The snapshot that `cursor` refers to, which is taken now if `cursor` is at the end of a first page. */
function getSnapshot(state: PoolState, filter: QueueFilter, cursor: QueueCursor): QueueSnapshot | undefined {
  const { firstPages, snapshots } = getCaches(filter);
  const { start, firstPageSize, snapshotPosition } = cursor;
  const at = performance.now();
  const key = getCacheKey(state, filter, start, firstPageSize);
  const cached = snapshots.get(filter.tenantId, key, at);
  if (snapshotPosition !== 0) return cached?.position === snapshotPosition ? cached : undefined;
  if (cached !== undefined) return cached;

  const firstPage = firstPages.get(filter.tenantId, getCacheKey(state, filter, start), at);
  if (firstPageSize > (firstPage?.size ?? 0)) return undefined;
  const snapshot = new QueueSnapshot(state, filter, {
    excluded: new Set(firstPage?.getSubmitPositions(firstPageSize)),
  });
  snapshots.set(filter.tenantId, key, snapshot, at);
  return snapshot;
}

/**
 * Continues a listing that is not cached, after a failover, an eviction or in another `--at` process. That is correct
 * only if the entries listed so far are exactly the first `count` of the current queue.
 */
function resumeListing(
  state: PoolState,
  filter: QueueFilter,
  { count, checksum }: QueueCursor,
): Iterable<PageEntry> | Rejection {
  const start = createStartCursor(state);
  const snapshot = getSnapshot(state, filter, start)!;
  if (count > snapshot.size || snapshot.getSubmitPositions(count).reduce(addToChecksum, 0) !== checksum) {
    return CURSOR_EXPIRED;
  }
  const cursor = { ...start, snapshotPosition: snapshot.position, offset: count, count, checksum };
  return readEntries(state, filter, snapshot, cursor);
}

/** Leased work first, then by tenants ahead, then by position. Enough entries for one page of `filter.limit`. */
export function listQueueEntries(state: PoolState, filter: QueueFilter): Iterable<PageEntry> | Rejection {
  const { after } = filter;
  if (after === undefined || after === null) return readFirstPage(state, filter);
  if (after === QUEUE_SNAPSHOT) return resumeListing(state, filter, createStartCursor(state));
  if (!CURSOR.test(after)) return INVALID_PAGE_CURSOR;
  const cursor = parseCursor(after);
  const snapshot = getSnapshot(state, filter, cursor);
  if (snapshot === undefined) return resumeListing(state, filter, cursor);
  return readEntries(state, filter, snapshot, { ...cursor, snapshotPosition: snapshot.position });
}
