// Lists that grow with the history, and so are read from the checkpoint. The caller must ensure that it is recent
// enough.
import { isFinished } from "../../../projections/executions.ts";
import { InstanceStateTable } from "../../../projections/instance-state.ts";
import type { StateRow } from "../../../projections/instance-state.ts";
import type { PoolState } from "../../../projections/pool-state.ts";
import { joinKey } from "../../../projections/tables.ts";
import type { CheckpointLists } from "../../../projections/tables.ts";
import { Usage } from "../../../projections/usage.ts";
import type { UsageRow } from "../../events/usage-totals.ts";
import type { Rejection } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import { serializeExecution } from "./executions.ts";
import { HISTORY_MISSING } from "../history.ts";
import { formatIsoTime, INVALID_PAGE_CURSOR } from "./page.ts";
import type { PageEntry, ScanResult } from "./page.ts";
import { countRankedQueues } from "./queue-order.ts";
import { mergeRunningUsage } from "./running-usage.ts";
import type { RunningUsageRow } from "./running-usage.ts";

/** Ranking an execution in this many pipeline queues takes about as long as reading one row. */
const QUEUES_PER_ROW = 64;

interface StoredPool {
  readonly state: PoolState;
  readonly store: CheckpointLists;
}

/** In the order in which they were submitted, or in the reverse order. */
export function listExecutionEntries(
  replica: StoredPool,
  filter: Fields<"executions">,
  now?: number,
): Iterable<ScanResult> | Rejection {
  const { tenantId, status, pipeline, instance, parentExecutionId } = filter;
  const after = filter.after ?? "0";
  if (!/^\d{1,15}$/.test(after)) return INVALID_PAGE_CURSOR;
  const { state, store } = replica;
  const [since, until] = [filter.since, filter.until].map((time) => (time ? Date.parse(time) : undefined));
  const [afterPosition, isNewestFirst] = [Number(after), filter.order === "newest"];
  const mayLackRows = state.history.mayLackSubmits(isNewestFirst ? 0 : afterPosition, since);
  if (mayLackRows && (status === undefined || isFinished(status))) return HISTORY_MISSING;
  const fields = { tenantId, status, pipeline, instance, parentExecutionId };
  const rows = store.listExecutions({ ...fields, since, until, afterPosition, isNewestFirst });
  return Iterator.from(rows).map((row): ScanResult => {
    if (typeof row === "number") return [String(row)];
    const execution = state.executions.getCurrentVersion(row);
    const isMatch = execution !== undefined && (status ?? execution.status) === execution.status;
    if (!isMatch) return [String(row.position)];
    const queueCount = execution.status === "queued" ? countRankedQueues(state.queue, execution) : 0;
    return [String(row.position), serializeExecution(state, execution, now), Math.floor(queueCount / QUEUES_PER_ROW)];
  });
}

/** By name. */
export function listStateEntries(
  replica: StoredPool,
  tenantId: string,
  instance: string,
  after?: string | null,
): Iterable<PageEntry> {
  const { instanceState } = replica.state;
  const prefix = InstanceStateTable.getKeyPrefix(tenantId, instance);
  const rows = replica.store.listRowsByPrefix<StateRow>(instanceState.table.name, prefix, after ?? "");
  return Iterator.from(rows).flatMap((row): PageEntry[] => {
    const value = instanceState.getValue(row);
    return value === null ? [] : [[row.name, JSON.stringify({ name: row.name, value })]];
  });
}

/** Yields a key for each hour that has no row for `tenantId`. */
function* scanUsageRows(
  { state, store }: StoredPool,
  tenantId: string | undefined,
  from: string,
): Generator<UsageRow | string> {
  const { table } = state.usage;
  if (tenantId === undefined) return yield* store.listRowsByPrefix<UsageRow>(table.name, Usage.PREFIX, from);
  // Seeks from hour to hour, because a scan would read every other tenant's rows.
  for (let after = from; ;) {
    const [first] = store.listRowsByPrefix<UsageRow>(table.name, Usage.PREFIX, after);
    if (first === undefined) return;
    const key = joinKey(first.hourUtc, tenantId);
    after = `${first.hourUtc}~`;
    yield (key > from ? table.get(Usage.PREFIX + key) : undefined) ?? after;
  }
}

/** By hour, then by tenant. */
export function* listUsageEntries(
  replica: StoredPool,
  { tenantId, since, until, after }: Fields<"usage">,
  runningRows: readonly RunningUsageRow[],
): Generator<ScanResult> {
  const from = after ?? (since === undefined ? "" : formatIsoTime(Date.parse(since)));
  const end = until === undefined ? "~" : formatIsoTime(Date.parse(until));
  for (const row of mergeRunningUsage(scanUsageRows(replica, tenantId, from), runningRows, from)) {
    const key = typeof row === "string" ? row : joinKey(row.hourUtc, row.tenantId);
    if (key >= end) return;
    yield typeof row === "string" ? [key] : [key, JSON.stringify(row)];
  }
}
