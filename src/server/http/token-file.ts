// The operators' token, from `LEASEHOLD_HTTP_TOKEN` or else from a file in the data directory.
import { randomBytes } from "node:crypto";
import { existsSync, linkSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { LeaseholdError } from "../../protocol/errors.ts";

const TOKEN_BYTES = 24;

export function getTokenPath(dataDir: string): string {
  return join(dataDir, "http-token");
}

function parseToken(contents: string, source: string): string {
  const token = contents.trim();
  if (/^[!-~]+$/.test(token)) return token;
  throw new LeaseholdError("invalid_request", `${source} must hold one token, of ASCII characters without spaces`);
}

/** Returns undefined if no controller has generated one yet. */
export function findToken(dataDir: string): string | undefined {
  const environmentToken = process.env.LEASEHOLD_HTTP_TOKEN;
  if (environmentToken) return parseToken(environmentToken, "LEASEHOLD_HTTP_TOKEN");
  const path = getTokenPath(dataDir);
  return existsSync(path) ? parseToken(readFileSync(path, "utf8"), path) : undefined;
}

export function ensureToken(dataDir: string): string {
  const existingToken = findToken(dataDir);
  if (existingToken !== undefined) return existingToken;
  mkdirSync(dataDir, { recursive: true, mode: 0o700 });
  const temporaryPath = `${getTokenPath(dataDir)}.${randomBytes(8).toString("hex")}`;
  writeFileSync(temporaryPath, `${randomBytes(TOKEN_BYTES).toString("hex")}\n`, { mode: 0o600, flush: true });
  try {
    // Linking is atomic and never overwrites, so controllers that start concurrently all use the first token.
    linkSync(temporaryPath, getTokenPath(dataDir));
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== "EEXIST") throw error;
  } finally {
    rmSync(temporaryPath);
  }
  return findToken(dataDir)!;
}
