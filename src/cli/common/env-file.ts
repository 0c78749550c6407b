// `<data>/env`: the addresses and tokens of the broker and HTTP server of `dev`. `node --env-file` and shells can read
// it.
import { existsSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseEnv } from "node:util";

const HEADING = "# Written by `leasehold dev` at each start.";

export interface EnvFileSettings {
  readonly url: string | undefined;
  readonly token: string | undefined;
  readonly httpUrl: string | undefined;
  /** The file was not written by `dev`, which therefore must not replace it. */
  readonly isForeign: boolean;
}

export function getEnvFilePath(dataDir: string): string {
  return join(dataDir, "env");
}

export function readEnvFile(dataDir: string): EnvFileSettings {
  const text = existsSync(getEnvFilePath(dataDir)) ? readFileSync(getEnvFilePath(dataDir), "utf8").trim() : "";
  const variables: NodeJS.Dict<string> = parseEnv(`${text}\n`);
  const { LEASEHOLD_NATS_URL: url, LEASEHOLD_NATS_TOKEN: token, LEASEHOLD_HTTP_URL: httpUrl } = variables;
  return { url, token, httpUrl, isForeign: text !== "" && !text.startsWith(HEADING) };
}

/** Replaces the file atomically, so that no reader sees a partial file and no wider permissions are kept. */
export function writeSecretFile(path: string, text: string): void {
  const temporaryPath = `${path}.new`;
  rmSync(temporaryPath, { force: true });
  writeFileSync(temporaryPath, text, { mode: 0o600, flag: "wx" });
  renameSync(temporaryPath, path);
}

export function quoteShellWord(text: string): string {
  return /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export function writeEnvFile(dataDir: string, url: string, token: string, http: { url: string; token: string }): void {
  const settings = { NATS_URL: url, NATS_TOKEN: token, HTTP_URL: http.url, HTTP_TOKEN: http.token };
  const lines = Object.entries(settings).map(([name, value]) => `LEASEHOLD_${name}=${quoteShellWord(value)}\n`);
  writeSecretFile(getEnvFilePath(dataDir), `${HEADING}\n${lines.join("")}`);
}
