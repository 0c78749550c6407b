// Parses a KurrentDB URL. The client package's parser is private, ignores unknown options, and quotes the password in
// its errors.
import type { EndPoint } from "@kurrent/kurrentdb-client";
import { z } from "zod";
import { LedgerError } from "../ledger.ts";

const DEFAULT_PORT = 2113;

const boolean = z.enum(["true", "false"]).transform((value) => value === "true");
const positiveInteger = z.coerce.number().int().positive();
const nonEmptyString = z.string().min(1);

const urlOptions = z.object({
  streamPrefix: z.string().default("leasehold"),
  streamAcl: nonEmptyString.optional(),
  clusterSize: positiveInteger.optional(),
  tls: boolean.default(true),
  tlsVerifyCert: boolean.default(true),
  tlsCAFile: nonEmptyString.optional(),
  userCertFile: nonEmptyString.optional(),
  userKeyFile: nonEmptyString.optional(),
  connectionName: nonEmptyString.default("leasehold"),
  /** In seconds. Short, so that an unresponsive seed leaves time to query the others. */
  gossipTimeout: positiveInteger.default(2),
});
const USED_OPTIONS = Object.keys(urlOptions.shape);
/** Accepted for compatibility with other clients' URLs. The `Ledger` contract determines these settings. */
const IGNORED_OPTIONS = [
  "nodePreference",
  "throwOnAppendFailure",
  "defaultDeadline",
  "discoveryInterval",
  "maxDiscoverAttempts",
  "keepAliveInterval",
  "keepAliveTimeout",
];
const OPTION_NAMES = new Map([...USED_OPTIONS, ...IGNORED_OPTIONS].map((name) => [name.toLowerCase(), name]));

export interface KurrentDbUrl extends z.output<typeof urlOptions> {
  readonly hosts: readonly EndPoint[];
  readonly isDiscovery: boolean;
  /** `user:password`, decoded. */
  readonly login: string | undefined;
}

function parseHost(host: string): EndPoint {
  const [, address, port = DEFAULT_PORT] = /^([\w.-]+)(?::(\d{1,5}))?$/.exec(host.trim())!;
  return { address: address!, port: Number(port) };
}

/** Throws for an unknown option, because a mistyped `streamPrefix` would otherwise open another ledger. */
function parseOption(option: string): [name: string, value: string] {
  const [, key, value] = /^([^=]+)=(.*)$/.exec(option)!;
  const name = OPTION_NAMES.get(key!.toLowerCase());
  if (name === undefined) throw new Error("unknown option");
  return [name, decodeURIComponent(value!.trim())];
}

/** The caller has checked the scheme. No error quotes the URL. */
export function parseKurrentDbUrl(url: string): KurrentDbUrl {
  try {
    const [, scheme, login, rest] = /^([^:]+):\/\/(?:([^:@/?]+:[^@/?]*)@)?([^@]+)$/.exec(url.trim())!;
    const [, hosts, query = ""] = /^([^/?]+)\/*(?:\?(.*))?$/.exec(rest!)!;
    return {
      ...urlOptions.parse(Object.fromEntries(query.split("&").filter(Boolean).map(parseOption))),
      hosts: hosts!.split(",").map(parseHost),
      isDiscovery: scheme!.toLowerCase().endsWith("+discover"),
      login: login && decodeURIComponent(login),
    };
  } catch {
    throw new LedgerError(
      "ledger_unsupported",
      "the ledger's URL is not of the form kurrentdb://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][?OPTION=VALUE&...] " +
        `with options among ${USED_OPTIONS.join(", ")}; percent-encode any @, /, ? or % in a password`,
    );
  }
}
