// With LEASEHOLD_TEST_ESDB_URL set, the controllers that tests start keep their ledgers on that server.
import { randomBytes } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";

const getUrlFilePath = (dataDir: string) => join(dataDir, "ledger.url");

export const getRealServerUrl = () => process.env["LEASEHOLD_TEST_ESDB_URL"] || undefined;

export function createLedgerUrl(server: string) {
  return `${server}${server.includes("?") ? "&" : "?"}streamPrefix=test.${randomBytes(8).toString("hex")}`;
}

/** Makes the controllers and commands that use `dataDir` keep their ledger at `url`. */
export function recordLedgerUrl(dataDir: string, url: string) {
  mkdirSync(dataDir, { recursive: true });
  writeFileSync(getUrlFilePath(dataDir), url);
}

/** Returns the ledger URL recorded in `dataDir`, or undefined if the ledger is the default file. */
export function readLedgerUrl(dataDir: string) {
  return existsSync(getUrlFilePath(dataDir)) ? readFileSync(getUrlFilePath(dataDir), "utf8") : undefined;
}

/**
 * Returns undefined for the default file. The URL is stored in `dataDir`, so deleting the directory resets either kind
 * of ledger.
 */
export function resolveLedgerUrl(dataDir: string) {
  const server = getRealServerUrl();
  if (server !== undefined && !existsSync(getUrlFilePath(dataDir)) && !existsSync(join(dataDir, "ledger.db")))
    recordLedgerUrl(dataDir, createLedgerUrl(server));
  return readLedgerUrl(dataDir);
}

/** Forces a SQLite ledger. Call it first in a test that copies, reads or corrupts the ledger file. */
export function keepLedgerInFile() {
  vi.stubEnv("LEASEHOLD_TEST_ESDB_URL", "");
  onTestFinished(() => void vi.unstubAllEnvs());
}
