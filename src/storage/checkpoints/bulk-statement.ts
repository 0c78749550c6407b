import type { DatabaseSync, SQLInputValue, StatementSync } from "node:sqlite";

/**
 * A statement of several rows first copies each page that it changes, and with many tenants nearly every row changes
 * another index page. So a statement must have many more rows than there are such pages. The smaller sizes take the rest.
 */
const ROWS_PER_STATEMENT = [256, 32, 1];

/** Writes any number of rows, given as one flat list of their values. */
export type BulkStatement = (values: SQLInputValue[]) => void;

/** `sql` receives the placeholders that follow `VALUES`. Statements are prepared at their first use. */
export function prepareBulkStatement(
  database: DatabaseSync,
  columnCount: number,
  sql: (placeholders: string) => string,
): BulkStatement {
  const row = `(${Array<string>(columnCount).fill("?").join()})`;
  const statements = new Map<number, StatementSync>();
  const prepare = (rowCount: number): StatementSync => database.prepare(sql(Array<string>(rowCount).fill(row).join()));
  return (values) => {
    let offset = 0;
    for (const rowCount of ROWS_PER_STATEMENT) {
      const size = rowCount * columnCount;
      while (offset + size <= values.length)
        statements.getOrInsertComputed(rowCount, prepare).run(...values.slice(offset, (offset += size)));
    }
  };
}
