// The executions in a store: one row each, queried by id or by position.
import type { DatabaseSync, SQLInputValue } from "node:sqlite";
import { isFinished } from "../../../projections/executions.ts";
import type { Execution } from "../../../projections/executions.ts";
import { findFirstIndex } from "../../platform/collections/ranked-list.ts";
import type { ExecutionFilter } from "../../../projections/tables.ts";
import { prepareSelect } from "../../platform/sqlite.ts";
import type { Select } from "../../platform/sqlite.ts";
import { prepareBulkStatement } from "./bulk-statement.ts";
import {
  parseExecution,
  parseMatching,
  readIndexedNames,
  splitExecutionRow,
  splitRowBlock,
  STORED_EXECUTION,
} from "./execution-row.ts";
import type { RowBlock } from "./execution-row.ts";
import { scanRows, withCrc } from "./rows.ts";
import type { StoredRow } from "./rows.ts";
import { getIndexedStatus, scanExecutions, SPAN } from "./stored-execution-scan.ts";

const UNFINISHED = ["scheduled", "held", "queued", "leased", "waiting"];
export const UNFINISHED_STATUSES = UNFINISHED.map((status) => `'${status}'`).join();
const COLUMNS = ["position", "tenant", "id", "status", "row", "crc"];
const TENANT_KEY = "(SELECT key FROM tenants WHERE name = :tenantId)";

// Nearly all rows are completed. Their `status` column is null, which keeps them out of the partial indexes on status.
// A tenant is stored as a key of `tenants`, because its id would be in the row and in two indexes.
export const EXECUTIONS_SCHEMA = `
  CREATE TABLE tenants (key INTEGER PRIMARY KEY, name TEXT) STRICT;
  CREATE UNIQUE INDEX by_name ON tenants (name);
  CREATE TABLE executions (
    position INTEGER PRIMARY KEY, tenant INTEGER, id TEXT, status TEXT, row TEXT, crc INTEGER, instance TEXT, parent TEXT
  ) STRICT;
  CREATE INDEX by_id ON executions (id, tenant);
  CREATE INDEX by_tenant ON executions (position / ${SPAN}, tenant);
  CREATE INDEX by_status ON executions (status) WHERE status IS NOT NULL;
  CREATE INDEX by_tenant_and_status ON executions (position / ${SPAN}, tenant, status) WHERE status IS NOT NULL;
  CREATE INDEX by_instance ON executions (instance, tenant) WHERE instance IS NOT NULL;
  CREATE INDEX by_parent ON executions (parent, tenant) WHERE parent IS NOT NULL;
`;

/** Returns a function that upserts a batch of serialized executions. */
export function preparePut(database: DatabaseSync): (blocks: readonly RowBlock[]) => void {
  const update = "ON CONFLICT DO UPDATE SET status = excluded.status, row = excluded.row, crc = excluded.crc";
  const preparePutOf = (columns: string[]): ((values: SQLInputValue[]) => void) =>
    prepareBulkStatement(
      database,
      columns.length,
      (rows) => `INSERT INTO executions (${columns.join()}) VALUES ${rows} ${update}`,
    );
  // Most rows have neither an instance nor a parent, and do not pay for binding them.
  const [putPlain, putNamed] = [preparePutOf(COLUMNS), preparePutOf([...COLUMNS, "instance", "parent"])];
  const selectTenant = prepareSelect<[number]>(database, `SELECT ${TENANT_KEY}`);
  const insertTenant = database.prepare("INSERT INTO tenants (name) VALUES (?)");
  const getTenantKey = (tenantId: string): number =>
    selectTenant.get({ tenantId })![0] ?? Number(insertTenant.run(tenantId).lastInsertRowid);
  return (blocks) => {
    const tenantKeys = new Map<string, number>();
    const [plainValues, namedValues]: [SQLInputValue[], SQLInputValue[]] = [[], []];
    for (const row of blocks.values().flatMap(splitRowBlock)) {
      const [position, tenantId, executionId, status, body] = splitExecutionRow(row);
      const tenantKey = tenantKeys.getOrInsertComputed(tenantId, getTenantKey);
      const names = readIndexedNames(row, body);
      const values = names === undefined ? plainValues : namedValues;
      values.push(position, tenantKey, executionId, getIndexedStatus(status), body, withCrc(row)[1]);
      if (names !== undefined) values.push(...names);
    }
    putPlain(plainValues);
    putNamed(namedValues);
  };
}

function prepareStatements(database: DatabaseSync) {
  const prepareRowSelect = (from: string): Select<[StoredRow]> =>
    prepareSelect(database, `SELECT ${STORED_EXECUTION} FROM ${from}`);
  return {
    unfinished: prepareRowSelect(
      `executions WHERE position IN (SELECT position FROM executions WHERE status IN (${UNFINISHED_STATUSES}))
       ORDER BY position`,
    ),
    // The id of a trimmed execution can be used again before its row is deleted.
    byId: prepareRowSelect(
      `executions INDEXED BY by_id WHERE id = :executionId AND tenant = ${TENANT_KEY} ORDER BY position DESC LIMIT 1`,
    ),
    byPositions: prepareRowSelect("(SELECT value FROM json_each(?)) CROSS JOIN executions ON position = value"),
    firstFrom: prepareRowSelect("executions WHERE position >= ? ORDER BY position LIMIT 1"),
  };
}

export class StoredExecutions {
  readonly #database: DatabaseSync;
  readonly #statements: ReturnType<typeof prepareStatements>;

  constructor(database: DatabaseSync) {
    this.#database = database;
    this.#statements = prepareStatements(database);
  }

  /** Oldest first. */
  *listUnfinished(): Generator<Execution> {
    for (const [stored] of this.#statements.unfinished.iterate())
      yield parseMatching(stored, ({ status }) => !isFinished(status));
  }

  get(tenantId: string, executionId: string): Execution | undefined {
    const stored = this.#statements.byId.get({ executionId, tenantId })?.[0];
    if (stored === undefined) return undefined;
    return parseMatching(stored, (found) => found.executionId === executionId && found.tenantId === tenantId);
  }

  /** Up to `limit` tenants that have an execution with this id. */
  listTenantIds(executionId: string, limit: number): string[] {
    const sql = "SELECT name FROM executions INDEXED BY by_id CROSS JOIN tenants ON key = tenant WHERE id = ? LIMIT ?";
    return prepareSelect<[string]>(this.#database, sql).all(executionId, limit).flat();
  }

  /** Positions without a stored execution are omitted. */
  getByPositions(positions: readonly number[]): Map<number, Execution> {
    const stored = positions.length === 0 ? [] : this.#statements.byPositions.all(JSON.stringify(positions)).flat();
    return new Map(stored.map(parseExecution).map((execution) => [execution.position, execution]));
  }

  /** By status and then by position, including `deferred`, which are the newest. No query stays open between two batches. */
  *listUnfinishedBatches(deferred: readonly Execution[]): Generator<Execution[]> {
    const select = prepareSelect<[number, StoredRow]>(
      this.#database,
      `SELECT position, ${STORED_EXECUTION} FROM executions INDEXED BY by_status
       WHERE status = ? AND position >= ? ORDER BY position`,
    );
    for (const status of UNFINISHED) {
      for (const batch of scanRows(select, 0, status))
        yield batch.map(([, stored]) => parseMatching(stored, (found) => found.status === status));
      for (const execution of deferred) if (execution.status === status) yield [execution];
    }
  }

  /** Lists the rows before position `end`; see `scanExecutions`. */
  list(filter: ExecutionFilter, end: number): Generator<Execution | number> {
    const { since, until, afterPosition, isNewestFirst } = filter;
    let from = since === undefined ? 1 : this.#findFirstPositionAt(since, end);
    let to = until === undefined ? end : this.#findFirstPositionAt(until, end);
    if (!isNewestFirst) from = Math.max(from, afterPosition + 1);
    else if (afterPosition > 0) to = Math.min(to, afterPosition);
    return scanExecutions(this.#database, filter, Math.max(from, 1), to);
  }

  /** Every execution, with the value of its `status` column. */
  *listAll(): Generator<Execution & { readonly indexedAs: unknown }> {
    const select = prepareSelect<[StoredRow, unknown]>(
      this.#database,
      `SELECT ${STORED_EXECUTION}, status FROM executions ORDER BY position`,
    );
    for (const [stored, indexedAs] of select.iterate()) yield { ...parseExecution(stored), indexedAs };
  }

  /** Time is monotonic in position, so a binary search replaces an index. */
  #findFirstPositionAt(time: number, end: number): number {
    return findFirstIndex(end, (position) => {
      const stored = this.#statements.firstFrom.get(position)?.[0];
      return stored === undefined || parseExecution(stored).submittedAt >= time;
    });
  }
}
