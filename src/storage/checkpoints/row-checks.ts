// The steps of a scrub: checks each row against its checksum, and against every index that must contain it.
import type { DatabaseSync } from "node:sqlite";
import { CorruptRowError } from "../../../projections/invariant.ts";
import { prepareSelect, selectValue } from "../../platform/sqlite.ts";
import { parseExecution, STORED_EXECUTION } from "./execution-row.ts";
import { verifyRowChecksum, getRowLabel, STORED_ROW } from "./rows.ts";
import type { StoredRow } from "./rows.ts";
import { getIndexedStatus, SPAN } from "./stored-execution-scan.ts";

const ROWS_PER_STEP = 128;
const CHARS_PER_STEP = 512 * 1024;

type ScannedRow = [rowid: number, isIndexed: number, stored: StoredRow, ...columns: (string | null)[]];

interface TableCheck {
  readonly table: string;
  /** The expression of its `StoredRow`, and then any further columns. */
  readonly columns: string;
  /** An SQL condition on the row `t`. */
  readonly isIndexed: string;
  readonly checkRow: (scanned: ScannedRow) => void;
}

function buildIndexCondition(table: string, index: string, ...conditions: string[]): string {
  return `EXISTS (SELECT 1 FROM ${table} INDEXED BY ${index} WHERE ${conditions.join(" AND ")} AND rowid = t.rowid)`;
}

function buildNameCondition(column: "instance" | "parent"): string {
  const conditions = [`${column} = t.${column}`, "tenant = t.tenant"];
  return `(t.${column} IS NULL OR ${buildIndexCondition("executions", `by_${column}`, ...conditions)})`;
}

const SAME_TENANT = `position / ${SPAN} = t.position / ${SPAN} AND tenant = t.tenant`;

const CHECKS: readonly TableCheck[] = [
  {
    table: "rows",
    columns: `${STORED_ROW}, name, key`,
    isIndexed: `${buildIndexCondition("rows", "by_key", "name = t.name", "key = t.key")}
      AND (t.position IS NULL OR ${buildIndexCondition("rows", "by_position", "position = t.position")})`,
    checkRow: ([, , stored, name, key]) => void verifyRowChecksum(stored, getRowLabel(name!, key!)),
  },
  {
    table: "executions",
    columns: `${STORED_EXECUTION}, status, instance, parent`,
    isIndexed: `${buildIndexCondition("executions", "by_id", "id = t.id", "tenant = t.tenant")}
      AND ${buildIndexCondition("executions", "by_tenant", SAME_TENANT)}
      AND (t.status IS NULL OR ${buildIndexCondition("executions", "by_status", "status = t.status")}
        AND ${buildIndexCondition("executions", "by_tenant_and_status", SAME_TENANT, "status = t.status")})
      AND ${buildNameCondition("instance")} AND ${buildNameCondition("parent")}`,
    checkRow([rowid, , stored, ...columns]) {
      const { status, instance = null, parentExecutionId = null } = parseExecution(stored);
      if ([getIndexedStatus(status), instance, parentExecutionId].some((value, index) => value !== columns[index]))
        throw new CorruptRowError(`an indexed column of the execution at position ${rowid} differs from its row`);
    },
  },
  {
    table: "tenants",
    columns: "name",
    isIndexed: buildIndexCondition("tenants", "by_name", "name = t.name"),
    // The checksum of each execution covers its tenant's name.
    checkRow() {},
  },
  {
    table: "payloads",
    columns: STORED_ROW,
    isIndexed: "1",
    checkRow: ([rowid, , stored]) => void verifyRowChecksum(stored, rowid),
  },
];

/** No query stays open between two steps, so the store can be written meanwhile. */
export function* checkRows(database: DatabaseSync): Generator<void> {
  for (const { table, columns, isIndexed, checkRow } of CHECKS) {
    const lastRowid = selectValue<number | null>(database, `SELECT max(rowid) FROM ${table}`);
    if (lastRowid === null) continue;
    const select = prepareSelect<ScannedRow>(
      database,
      `SELECT rowid, ${isIndexed}, ${columns} FROM ${table} t WHERE rowid > ? LIMIT ${ROWS_PER_STEP}`,
    );
    for (let after = 0, before = -1; after > before && after < lastRowid;) {
      let chars = 0;
      before = after;
      for (const scanned of select.iterate(after)) {
        [after] = scanned;
        if (!scanned[1]) throw new CorruptRowError(`an index of the table ${table} lacks row ${after}`);
        checkRow(scanned);
        if ((chars += scanned[2].length) > CHARS_PER_STEP) break;
      }
      yield;
    }
  }
}
