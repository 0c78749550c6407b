import { LedgerError } from "./ledger.ts";
import type { Ledger } from "./ledger.ts";

/** A partially imported history must not be served or copied. */
export async function checkNotImporting(ledger: Ledger, pool: string): Promise<void> {
  if (!(await ledger.isImporting(pool))) return;
  throw new LedgerError(
    "ledger_unavailable",
    `pool "${pool}" is being imported or restored; finish that, or start it again`,
  );
}
