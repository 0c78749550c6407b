import type { DatabaseSync } from "node:sqlite";
import { runInTransaction } from "../../../platform/sqlite.ts";

/** Maps `statement` over `calls` in one transaction. It must execute one SQL statement, so a single call needs no `BEGIN`. */
export function runCalls<Call, Result>(
  database: DatabaseSync,
  mode: "DEFERRED" | "IMMEDIATE",
  calls: readonly Call[],
  statement: (call: Call) => Result,
): Result[] {
  return calls.length === 1 ? [statement(calls[0]!)] : runInTransaction(database, mode, () => calls.map(statement));
}
