// Parses a PostgreSQL URL as libpq does. The driver's parser accepts one host only, ignores unknown parameters, and
// gives the values of `sslmode` other meanings.
import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import type { ConnectionOptions } from "node:tls";
import { z } from "zod";
import { LedgerError } from "../ledger.ts";

const DEFAULT_PORT = 5432;
const URL_PARTS = /^[a-z]+:\/\/(?:([^:@/?]*)(?::([^@/?]*))?@)?([^@/?]*)(?:\/([^@/?]*))?(?:\?(.*))?$/i;

const optionalString = z.string().optional();

const urlParameters = z.strictObject({
  schema: z
    .string()
    .regex(/^(?!pg_)[a-z_][a-z0-9_]{0,62}$/, "expected 1 to 63 of a-z, 0-9 and _, not starting with a digit or pg_")
    .default("leasehold"),
  host: z.string().default("localhost"),
  port: z
    .string()
    .regex(/^\d{0,5}(,\d{0,5})*$/, "expected numbers")
    .default(""),
  user: optionalString,
  password: optionalString,
  dbname: optionalString,
  application_name: z.string().default("leasehold"),
  options: optionalString,
  connect_timeout: z.coerce.number().int().min(0).optional(),
  sslmode: z.enum(["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]).optional(),
  sslrootcert: optionalString,
  sslcert: optionalString,
  sslkey: optionalString,
  sslpassword: optionalString,
  sslcrl: optionalString,
  sslnegotiation: z.enum(["postgres", "direct"]).default("postgres"),
  channel_binding: z.enum(["disable", "prefer", "require"]).default("prefer"),
  // Only a primary is ever used.
  target_session_attrs: z.enum(["any", "read-write", "primary"]).optional(),
  gssencmode: z.enum(["disable", "prefer"]).optional(),
});
type UrlParameters = z.output<typeof urlParameters>;

/** Hosting providers add these to their URLs, for libpq's TCP settings and for other clients' pools. */
const IGNORED_PARAMETER = /^(keepalives(_idle|_interval|_count)?|pgbouncer|connection_limit|pool_timeout|supa)$/;

/** The defaults of the parameters. */
const ENVIRONMENT_VARIABLES = {
  host: "PGHOST",
  port: "PGPORT",
  user: "PGUSER",
  password: "PGPASSWORD",
  dbname: "PGDATABASE",
  application_name: "PGAPPNAME",
  options: "PGOPTIONS",
  connect_timeout: "PGCONNECT_TIMEOUT",
  sslmode: "PGSSLMODE",
  sslrootcert: "PGSSLROOTCERT",
  sslcert: "PGSSLCERT",
  sslkey: "PGSSLKEY",
  sslcrl: "PGSSLCRL",
  sslnegotiation: "PGSSLNEGOTIATION",
  channel_binding: "PGCHANNELBINDING",
} satisfies Partial<Record<keyof UrlParameters, string>>;

export interface PostgresHost {
  /** A name, an IP address, or the directory of a Unix socket. */
  readonly host: string;
  readonly port: number;
}

export interface PostgresUrl extends UrlParameters {
  readonly hosts: readonly PostgresHost[];
  /** The hosts, for messages. */
  readonly name: string;
}

function createUrlError(problem: string): LedgerError {
  return new LedgerError("ledger_unsupported", `the ledger's PostgreSQL URL is invalid: ${problem}`);
}

function splitUrl(url: string): Record<string, string> {
  const [, user, password, authority, dbname, query = ""] = URL_PARTS.exec(url.trim())!;
  const addresses = authority!.split(",").map((address) => /^(?:\[(.+)\]|([^:]*))(?::(\d*))?$/.exec(address)!);
  const host = addresses.map(([, ipv6, name]) => ipv6 ?? name).join();
  const port = addresses.map(([, , , number]) => number).join();
  const entries = Object.entries({ user, password, host, port: /\d/.test(port) ? port : "", dbname });
  for (const parameter of query.split("&").filter(Boolean)) {
    const [, name, value] = /^([^=]+)=(.*)$/.exec(parameter)!;
    if (IGNORED_PARAMETER.test(name!)) continue;
    entries.push(parameter === "ssl=true" ? ["sslmode", "require"] : [name!, value]);
  }
  return Object.fromEntries(entries.flatMap(([name, value]) => (value ? [[name, decodeURIComponent(value)]] : [])));
}

/** The caller has checked the scheme. No error quotes any part of the URL, which may be a misplaced password. */
export function parsePostgresUrl(url: string, environment: NodeJS.ProcessEnv = process.env): PostgresUrl {
  let explicit: Record<string, string>;
  try {
    explicit = splitUrl(url);
  } catch {
    throw createUrlError(
      "expected postgres://[USER[:PASSWORD]@]HOST[:PORT][,HOST[:PORT]...][/DATABASE][?NAME=VALUE&...]; " +
        "percent-encode any @, /, ? or % in a password",
    );
  }
  const defaults = Object.entries(ENVIRONMENT_VARIABLES).map(([name, key]) => [name, environment[key] || undefined]);
  const { data, error } = urlParameters.safeParse({ ...Object.fromEntries(defaults), ...explicit });
  if (error !== undefined) {
    const { code, path, message } = error.issues[0]!;
    // A mistyped `schema` would open another ledger, and a mistyped `sslmode` would disable verification.
    if (code !== "unrecognized_keys") throw createUrlError(`${path.join()}: ${message}`);
    throw createUrlError(`it has a parameter other than ${Object.keys(urlParameters.shape).join(", ")}`);
  }
  const [names, ports] = [data.host.split(","), data.port.split(",")];
  const hosts = names.map((host, index) => ({ host, port: Number((ports[index] ?? ports[0]) || DEFAULT_PORT) }));
  if ((ports.length > 1 && ports.length !== names.length) || hosts.some(({ port }) => port < 1 || port > 65_535))
    throw createUrlError("port: expected one number from 1 to 65535, or one for each host");
  return { ...data, hosts, name: hosts.map(({ host, port }) => `${host}:${port}`).join() };
}

/** Without `path`, reads libpq's default file if that exists. */
function readTlsFile(parameter: string, path: string | undefined, defaultName: string): Buffer | undefined {
  const defaultPath = join(homedir(), ".postgresql", defaultName);
  try {
    return path !== undefined || existsSync(defaultPath) ? readFileSync(path ?? defaultPath) : undefined;
  } catch (error) {
    throw new LedgerError("ledger_unavailable", `the file of ${parameter} cannot be read: ${(error as Error).message}`);
  }
}

/** The ways to connect to `host`, in the order of the attempts. It reads the files each time, so they can be rotated. */
export function listTlsAttempts(url: PostgresUrl, { host }: PostgresHost): (ConnectionOptions | false)[] {
  const isSystemCa = url.sslrootcert === "system";
  const mode = url.sslmode ?? (isSystemCa ? "verify-full" : "prefer");
  if (isSystemCa && mode !== "verify-full") throw createUrlError("sslrootcert=system requires sslmode=verify-full");
  if (mode === "disable" || host.startsWith("/")) return [false];
  const ca = isSystemCa ? undefined : readTlsFile("sslrootcert", url.sslrootcert, "root.crt");
  if (mode === "verify-ca" && ca === undefined) throw createUrlError("sslmode=verify-ca requires sslrootcert");
  const tls: ConnectionOptions = {
    ca,
    cert: readTlsFile("sslcert", url.sslcert, "postgresql.crt"),
    key: readTlsFile("sslkey", url.sslkey, "postgresql.key"),
    crl: readTlsFile("sslcrl", url.sslcrl, "root.crl"),
    passphrase: url.sslpassword,
    rejectUnauthorized: mode === "verify-full" || ca !== undefined,
    ...(mode !== "verify-full" && { checkServerIdentity: () => undefined }),
  };
  if (mode !== "allow" && mode !== "prefer") return [tls];
  if (url.sslnegotiation === "direct")
    throw createUrlError("sslnegotiation=direct requires sslmode=require or stricter");
  return mode === "allow" ? [false, tls] : [tls, false];
}
