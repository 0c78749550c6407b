import { statSync } from "node:fs";
import { join } from "node:path";
import { SqliteLedger } from "../../../src/storage/ledger/sqlite/sqlite-ledger.ts";

export const measureLedgerBytes = (dataDir: string) => statSync(join(dataDir, "ledger.db")).size;

export async function withLedger<Result>(dataDir: string, action: (ledger: SqliteLedger) => Promise<Result>) {
  const ledger = new SqliteLedger(join(dataDir, "ledger.db"));
  try {
    return await action(ledger);
  } finally {
    await ledger.close();
  }
}
