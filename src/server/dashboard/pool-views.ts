// The views that are built from the pool's queries, which go either to its leader or to a replica at a past position.
import { hasCode, toError } from "../../protocol/errors.ts";
import { INVALID_PAGE_CURSOR } from "../../domain/queries/page.ts";
import type { Fields, Result } from "../../protocol/operations.ts";
import type { Page } from "../../protocol/results.ts";
import type { BoundedCount, PoolViews, Snapshot, SnapshotQuery, ViewName, WorkFilter } from "./types.ts";

const PAGE_SIZE = 50;
const MAX_COUNTED = 1_000;
/** A filter without an index would otherwise scan the whole history at each poll. */
const MAX_SCAN_MS = 250;
/** A cursor of `queue` makes the leader copy the whole queue, so a page is cut from a longer first page instead. */
const MAX_QUEUE_ROWS = 500;

export type QueryName = "pool" | "rotation" | "queue" | "executions" | "members" | "containers" | "execution";
export type RunQuery = <Name extends QueryName>(name: Name, fields: Fields<Name>) => Promise<Result<Name>>;
export type CollectedViews = Partial<PoolViews> & Pick<Snapshot, "info">;

function toExecutionsRequest({
  tenantId,
  status,
  pipeline,
  instance,
  parentExecutionId,
  order,
}: WorkFilter): Fields<"executions"> {
  return { tenantId, status, pipeline, instance, parentExecutionId, order, maxScanMs: MAX_SCAN_MS };
}

const countEntries = ({ entries, next }: Page<unknown>): BoundedCount => ({
  count: entries.length,
  isComplete: next === null,
});

const VIEW_READERS: { [Name in keyof PoolViews]: (run: RunQuery, query: SnapshotQuery) => Promise<PoolViews[Name]> } = {
  rotation: (run, { poolKey, kindId }) => run("rotation", { poolKey, kindId }),
  async queue(run, { tenantId, poolKey, after = "0", limit = PAGE_SIZE }) {
    const offset = Number(after);
    if (!/^\d+$/.test(after) || offset >= MAX_QUEUE_ROWS) throw toError(INVALID_PAGE_CURSOR);
    const end = offset + limit;
    const { entries, next } = await run("queue", { tenantId, poolKey, explain: true, limit: end });
    const hasNextPage = next !== null && entries.length === end && end < MAX_QUEUE_ROWS;
    return {
      entries: entries.slice(offset),
      next: hasNextPage ? String(end) : null,
      isTruncated: next !== null && !hasNextPage,
    };
  },
  queueCount: (run, { tenantId }) => run("queue", { tenantId, limit: MAX_COUNTED }).then(countEntries),
  async executions(run, query) {
    const page = await run("executions", {
      ...toExecutionsRequest(query),
      after: query.after,
      limit: query.limit ?? PAGE_SIZE,
    });
    const entries = page.entries.map(
      ({ output: _output, progress: _progress, lateError: _lateError, error, ...fields }) => ({
        ...fields,
        error: error && { code: error.code, message: error.message },
      }),
    );
    return { ...page, entries };
  },
  executionCount: (run, query) =>
    run("executions", { ...toExecutionsRequest(query), limit: MAX_COUNTED }).then(countEntries),
  async members(run, { after, limit = PAGE_SIZE }) {
    const { entries, next } = await run("members", { after, limit });
    // The schemas of the pipelines can be large, and the page does not show them.
    return {
      entries: entries.map((each) => ({ ...each, pipelines: each.pipelines.map(({ name }) => ({ name })) })),
      next,
    };
  },
  containers: (run, { tenantId, after, limit = PAGE_SIZE }) => run("containers", { tenantId, after, limit }),
  async execution(run, { storyTenantId: tenantId, storyExecutionId: executionId }) {
    if (tenantId === undefined || executionId === undefined) return null;
    return run("execution", { tenantId, executionId }).catch((error: unknown) =>
      hasCode(error, "not_found") ? null : Promise.reject(error),
    );
  },
};

export const POOL_VIEW_NAMES = Object.keys(VIEW_READERS) as (keyof PoolViews)[];

export function isRequested({ views }: SnapshotQuery, name: ViewName): boolean {
  return views?.includes(name) ?? true;
}

/** The queries are sent in one tick, so they share one message. */
export async function collectViews(run: RunQuery, query: SnapshotQuery): Promise<CollectedViews> {
  const names = POOL_VIEW_NAMES.filter((name) => isRequested(query, name));
  const [info, ...views] = await Promise.all([run("pool", {}), ...names.map((name) => VIEW_READERS[name](run, query))]);
  return { info, ...Object.fromEntries(names.map((name, index) => [name, views[index]])) };
}
