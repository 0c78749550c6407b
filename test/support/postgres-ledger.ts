import { onTestFinished } from "vitest";
import { PostgresLedger } from "../../src/storage/ledger/postgres/postgres-ledger.ts";
import type { PostgresLedgerOptions } from "../../src/storage/ledger/postgres/postgres-ledger.ts";

/** The ledger is closed when the test ends. */
export async function openPostgresLedger(url: string, options?: PostgresLedgerOptions) {
  const ledger = await PostgresLedger.open(url, options);
  onTestFinished(() => ledger.close());
  return ledger;
}
