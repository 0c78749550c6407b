// The environment and the connection options of a child. Any process of the same user can read its environment.
import { hasCredentials, toNatsOptions } from "../../platform/nats/connection-options.ts";
import type { ConnectionOptions } from "../../platform/nats/connection-options.ts";
import type { LaunchConfig } from "./messages.ts";
import { createInputError } from "../rpc/arguments.ts";

const CREDENTIAL_VARIABLES = /^LEASEHOLD_(NATS_\w+|HTTP_TOKEN|LEDGER)$/;
const SYSTEM_VARIABLES =
  /^(PATH|HOME|USER|LOGNAME|SHELL|TERM|TMPDIR|TZ|LANG|LANGUAGE|LC_\w+|NO_COLOR|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|UV_THREADPOOL_SIZE|OTEL_\w+|NODE_(ENV|OPTIONS|PATH|EXTRA_CA_CERTS|V8_COVERAGE)|(HTTPS?|NO)_PROXY|(https?|no)_proxy)$/;

/** Startup values, including other specs', often come from variables. A child that has any gets only an allowlist. */
export function buildChildEnvironment({ valuesJson, settings }: LaunchConfig): NodeJS.ProcessEnv {
  const isPassed = (name: string): boolean =>
    valuesJson === "{}" ? !CREDENTIAL_VARIABLES.test(name) : SYSTEM_VARIABLES.test(name);
  return { ...Object.fromEntries(Object.entries(process.env).filter(([name]) => isPassed(name))), ...settings.env };
}

/** Returns self-contained, serializable options, because a child does not inherit the credential variables. */
export function buildChildConnection(
  supervisorOptions: ConnectionOptions,
  memberOptions: ConnectionOptions | undefined,
  shareCredentials: boolean,
): ConnectionOptions {
  const resolved: ConnectionOptions = toNatsOptions(supervisorOptions);
  const { token: _token, user, pass: _pass, authenticator: _authenticator, credsFile, nkeySeed, ...shared } = resolved;
  const merged = memberOptions === undefined ? supervisorOptions : { ...shared, ...memberOptions };
  for (const [name, value] of Object.entries(merged)) {
    if (![value].flat().some((each) => typeof each === "function")) continue;
    const fix = "use token, user and pass, credsFile or nkeySeed for credentials";
    throw createInputError(`${name}: a function cannot be sent to another process; ${fix}`);
  }
  // A token is the broker's only credential. Any other identifies an operator, whose rights the module must not inherit.
  if (memberOptions === undefined && !shareCredentials && [user, credsFile, nkeySeed].some(Boolean)) {
    throw createInputError(
      "the processes have no credentials of their own: set memberConnection (--member-credentials), or give them " +
        "the supervisor's operator rights with shareCredentials (--share-credentials)",
    );
  }
  // The SDK would fill in the environment's credentials, which are the supervisor's.
  if (memberOptions !== undefined && !hasCredentials(memberOptions)) {
    throw createInputError("memberConnection: must have a token, a user, a credsFile or an nkeySeed");
  }
  const { authenticator: _derived, port, ...options } = toNatsOptions(merged);
  // In a worker's options, `port` is the advertised port.
  return port === undefined ? options : { ...options, servers: `127.0.0.1:${port}` };
}
