// The paths of a controller's files.
import { join } from "node:path";

export interface DataLocation {
  readonly dataDir: string;
  /** A file, or the URL of a PostgreSQL or KurrentDB server. The default is `ledger.db` in `dataDir`. */
  readonly ledger?: string | undefined;
}

export function getLedgerLocation({ dataDir, ledger }: DataLocation): string {
  return ledger ?? join(dataDir, "ledger.db");
}

export function getProjectionsDirectory({ dataDir }: DataLocation): string {
  return join(dataDir, "projections");
}
