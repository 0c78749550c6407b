// Resolves the NATS client's options from the user's options and the environment.
import { readFileSync } from "node:fs";
import { unescape } from "node:querystring";
import { jwtAuthenticator, nkeyAuthenticator } from "@nats-io/transport-node";
import type { Authenticator, ConnectionOptions as NatsOptions } from "@nats-io/transport-node";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";

/** The NATS client's own options, and two that name credentials as plain data, which can be sent to a thread. */
export interface ConnectionOptions extends NatsOptions {
  /** The path of a `.creds` file. Default: `LEASEHOLD_NATS_CREDS`. */
  credsFile?: string;
  /** Default: `LEASEHOLD_NATS_NKEY`. */
  nkeySeed?: string;
}

const DEFAULTS: NatsOptions = {
  maxReconnectAttempts: -1,
  // Jitter, so that members do not all reconnect to a restarted broker at once.
  reconnectTimeWait: 100,
  reconnectJitter: 400,
  reconnectJitterTLS: 1_000,
  // An unresponsive connection is closed well within the default member timeout.
  pingInterval: 4_000,
  maxPingOut: 3,
  timeout: 5_000,
  // A restarted broker may reject connections until its accounts are loaded.
  ignoreAuthErrorAbort: true,
  noAsyncTraces: true,
};

const USER_IN_URL = /(?<=^|:\/\/)(?!\w+:\/\/)([^:]*)(?::(.*))?@/;
const JWT = /eyJ[\w-]+\.[\w-]+\.[\w-]+/;
const USER_SEED = /\bSU[A-Z2-7]{56}\b/;

function omitUndefined<Fields extends object>(fields: Fields): Partial<Fields> {
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined)) as Partial<Fields>;
}

export function hasCredentials({ token, user, authenticator, credsFile, nkeySeed }: ConnectionOptions): boolean {
  return [token, user, authenticator, credsFile, nkeySeed].some(Boolean);
}

export function readEnvCredentials(env: NodeJS.Dict<string>): ConnectionOptions {
  return omitUndefined({
    token: env.LEASEHOLD_NATS_TOKEN || undefined,
    user: env.LEASEHOLD_NATS_USER || undefined,
    pass: env.LEASEHOLD_NATS_PASSWORD || undefined,
    credsFile: env.LEASEHOLD_NATS_CREDS || undefined,
    nkeySeed: env.LEASEHOLD_NATS_NKEY || undefined,
  });
}

/** Other NATS clients accept `user:password@` and `token@`. nats.js ignores them, and may parse a port from them. */
function parseUrlCredentials(urls: readonly string[]): ConnectionOptions | undefined {
  const [, name, pass] = urls.map((url) => USER_IN_URL.exec(url)).find((match) => match !== null) ?? [];
  if (name === undefined) return undefined;
  return pass === undefined ? { token: unescape(name) } : { user: unescape(name), pass: unescape(pass) };
}

/** Invalid credentials would otherwise fail in the handshake, and be reported as an unreachable broker. */
function validateAuthenticator(
  create: () => Authenticator,
  describeError: (error: NodeJS.ErrnoException) => string,
): Authenticator {
  try {
    const authenticator = create();
    void authenticator("trial");
    return authenticator;
  } catch (cause) {
    throw new LeaseholdError("invalid_request", describeError(cause as NodeJS.ErrnoException), { cause });
  }
}

function readCredentials(file: string): Authenticator {
  const create = (): Authenticator => {
    // Both parts are ASCII, so without its zero bytes a file in UTF-16 reads the same.
    const text = readFileSync(file, "latin1").replaceAll("\0", "");
    return jwtAuthenticator(JWT.exec(text)![0], Buffer.from(USER_SEED.exec(text)![0]));
  };
  return validateAuthenticator(
    create,
    ({ syscall, message }) => `credsFile: ${syscall ? message : `${file} does not contain a user's JWT and seed`}`,
  );
}

/** Each handshake rereads the file, because a JWT expires and its file is renewed while the process runs. */
function createFileAuthenticator(file: string): Authenticator {
  let latest = readCredentials(file);
  return (nonce) => {
    try {
      latest = readCredentials(file);
    } catch {
      // The file may be partially written. If the previous credentials are no longer valid, the broker rejects them.
    }
    return latest(nonce);
  };
}

function createAuthenticator({ credsFile, nkeySeed }: ConnectionOptions): Authenticator | undefined {
  if (credsFile) return createFileAuthenticator(credsFile);
  if (!nkeySeed) return undefined;
  return validateAuthenticator(
    () => nkeyAuthenticator(Buffer.from(nkeySeed.trim())),
    () => "nkeySeed: must be a user's seed, which begins with SU",
  );
}

function parseTlsFirst(value = ""): boolean {
  if (/^(true|1)$/i.test(value)) return true;
  if (/^(false|0|)$/i.test(value)) return false;
  throw new LeaseholdError(
    "invalid_request",
    `LEASEHOLD_NATS_TLS_FIRST: must be true or false, not ${quoteValue(value)}`,
  );
}

/** The client ignores a URL's scheme, and without `tls` would send credentials to a server that offers none. */
function resolveTlsOptions(urls: readonly string[], env: NodeJS.Dict<string>): NatsOptions["tls"] {
  const settings = omitUndefined({
    handshakeFirst: parseTlsFirst(env.LEASEHOLD_NATS_TLS_FIRST) || undefined,
    caFile: env.LEASEHOLD_NATS_CA || undefined,
    certFile: env.LEASEHOLD_NATS_CERT || undefined,
    keyFile: env.LEASEHOLD_NATS_KEY || undefined,
  });
  return Object.keys(settings).length > 0 || urls.some((url) => /^tls:/i.test(url)) ? settings : undefined;
}

/**
 * Merges in the environment, so the result also works in a process that does not inherit it. Credentials come from one
 * source: the options, or else the URL, or else the environment.
 */
function resolveConnectionOptions(userOptions: ConnectionOptions): ConnectionOptions {
  const { env } = process;
  const servers = userOptions.servers ?? (userOptions.port === undefined ? env.LEASEHOLD_NATS_URL : undefined);
  const urls = (typeof servers === "string" ? servers.split(",") : (servers ?? [])).map((url) => url.trim());
  const addresses = urls.filter(Boolean).map((url) => url.replace(USER_IN_URL, ""));
  return omitUndefined({
    ...userOptions,
    ...(hasCredentials(userOptions) ? {} : (parseUrlCredentials(urls) ?? readEnvCredentials(env))),
    servers: addresses.length > 0 ? addresses : undefined,
    tls: userOptions.tls === undefined ? resolveTlsOptions(urls, env) : userOptions.tls,
  });
}

export function toNatsOptions(userOptions: ConnectionOptions): NatsOptions {
  const options = resolveConnectionOptions(userOptions);
  return { ...DEFAULTS, ...options, ...omitUndefined({ authenticator: createAuthenticator(options) }) };
}
