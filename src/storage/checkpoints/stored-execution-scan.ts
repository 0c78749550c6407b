// Lists stored executions by a filter. One index supplies the candidates, and SQLite checks the other conditions on a
// window of them at a time, so the caller can bound its work whatever the filter.
import type { DatabaseSync } from "node:sqlite";
import type { Execution } from "../../../projections/executions.ts";
import type { ExecutionFilter } from "../../../projections/tables.ts";
import { prepareSelect } from "../../platform/sqlite.ts";
import { parseMatching, STORED_EXECUTION } from "./execution-row.ts";
import type { StoredRow } from "./rows.ts";

/**
 * The tenant indexes are partitioned into spans of this many positions. With one index over the whole history, every
 * checkpoint would write one page per tenant.
 */
export const SPAN = 65_536;
const WINDOW_ROWS = 32;

const CONDITIONS = {
  span: `position / ${SPAN} = :span`,
  tenant: "tenant = :tenant",
  status: "status IS :status",
  instance: "instance = :instance",
  parent: "parent = :parent",
  // It has no column. This also finds a row in which another field has that value.
  pipeline: "instr(row, :pipeline)",
};
type ConditionName = keyof typeof CONDITIONS;

/** The indexes, with the most selective first. A scan uses the first whose columns are all in its filter. */
const INDEXES: readonly (readonly [source: string, ...ConditionName[]])[] = [
  ["INDEXED BY by_parent", "parent", "tenant"],
  ["INDEXED BY by_instance", "instance", "tenant"],
  ["INDEXED BY by_tenant_and_status", "span", "tenant", "status"],
  ["INDEXED BY by_tenant", "span", "tenant"],
  ["INDEXED BY by_status", "status"],
  ["NOT INDEXED"],
];

export function getIndexedStatus(status: string): string | null {
  return status === "completed" ? null : status;
}

/** The key of the only tenant that can have a match. Null if none can, and undefined if several can. */
function findTenantKey(database: DatabaseSync, filter: ExecutionFilter): number | null | undefined {
  const { tenantId, instance, parentExecutionId } = filter;
  if (tenantId !== undefined)
    return prepareSelect<[number]>(database, "SELECT key FROM tenants WHERE name = ?").get(tenantId)?.[0] ?? null;
  const name = parentExecutionId ?? instance;
  if (name === undefined) return undefined;
  const column = parentExecutionId === undefined ? "instance" : "parent";
  const source = `FROM executions INDEXED BY by_${column} WHERE ${column} = :name`;
  const sql = `SELECT (SELECT min(tenant) ${source}), (SELECT max(tenant) ${source})`;
  const [first, last] = prepareSelect<[number | null, number | null]>(database, sql).get({ name })!;
  return first === last ? first : undefined;
}

function prepareWindow(database: DatabaseSync, filter: ExecutionFilter, tenant: number | undefined) {
  const { status, instance, parentExecutionId: parent, pipeline, isNewestFirst } = filter;
  const values = {
    tenant,
    status: status && getIndexedStatus(status),
    instance,
    parent,
    pipeline: pipeline && JSON.stringify(pipeline),
  };
  const parameters = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== undefined));
  // The status indexes lack the rows in which it is null.
  const [index, ...columns] = INDEXES.find(([, ...names]) =>
    names.every((name) => name === "span" || (values[name] ?? null) !== null),
  )!;
  const others = (Object.keys(parameters) as ConditionName[]).filter((name) => !columns.includes(name));
  const joinConditions = (names: ConditionName[]): string => names.map((name) => ` AND ${CONDITIONS[name]}`).join("");
  // SQLite uses a partial index only if the condition excludes null, which `IS` does not.
  const keys = joinConditions(columns).replace("status IS", "status =");
  const candidates = `FROM executions ${index} WHERE position >= :from AND position < :to${keys}`;
  const order = `ORDER BY position ${isNewestFirst ? "DESC" : "ASC"}`;
  return {
    parameters: parameters as Record<string, string | number | null>,
    hasSpans: columns.includes("span"),
    last: prepareSelect<[number]>(database, `SELECT position ${candidates} ${order} LIMIT 1 OFFSET ${WINDOW_ROWS - 1}`),
    matches: prepareSelect<[StoredRow]>(
      database,
      `SELECT ${STORED_EXECUTION} ${candidates}${joinConditions(others)} ${order}`,
    ),
  };
}

/**
 * Yields the matches from position `from` until before `to`. After a window or a span without a match, it yields the
 * position reached.
 */
export function* scanExecutions(
  database: DatabaseSync,
  filter: ExecutionFilter,
  from: number,
  to: number,
): Generator<Execution | number> {
  const tenant = findTenantKey(database, filter);
  if (tenant === null) return;
  const { parameters, hasSpans, last, matches } = prepareWindow(database, filter, tenant);
  const { isNewestFirst = false, pipeline } = filter;
  let reached = isNewestFirst ? to : from - 1;
  const matchesQuery = (found: Execution): boolean =>
    (["tenantId", "status", "instance", "parentExecutionId"] as const).every(
      (field) => (filter[field] ?? found[field]) === found[field],
    ) && (isNewestFirst ? found.position < reached : found.position > reached);

  for (let next = reached; (next = reached + (isNewestFirst ? -1 : 1)) >= from && next < to;) {
    const span = Math.floor(next / SPAN);
    const [min, max] = hasSpans ? [Math.max(from, span * SPAN), Math.min(to, (span + 1) * SPAN) - 1] : [from, to - 1];
    const getRange = (end: number): Record<string, string | number | null> =>
      isNewestFirst
        ? { ...parameters, span, from: end, to: next + 1 }
        : { ...parameters, span, from: next, to: end + 1 };
    const spanEnd = isNewestFirst ? min : max;
    const windowEnd = last.get(getRange(spanEnd))?.[0] ?? spanEnd;
    for (const [stored] of matches.iterate(getRange(windowEnd))) {
      const execution = parseMatching(stored, matchesQuery);
      reached = execution.position;
      yield (pipeline ?? execution.pipeline) === execution.pipeline ? execution : reached;
    }
    if (reached !== windowEnd) yield (reached = windowEnd);
  }
}
