import { createKurrentdbUrl } from "./kurrentdb-server.ts";
import { createPostgresUrl, HAS_POSTGRES } from "./postgres-server.ts";

/** The stores other than SQLite that can be tested here, each with a function that returns the URL of an empty ledger. */
export const SERVER_STORES: [name: string, createUrl: () => Promise<string>][] = [["KurrentDB", createKurrentdbUrl]];
if (HAS_POSTGRES) SERVER_STORES.push(["PostgreSQL", createPostgresUrl]);

export function createStoreUrl(name: string) {
  return new Map(SERVER_STORES).get(name)!();
}
