// Creates a client and selects a pool from the flags, the environment and the data directory.
import { userInfo } from "node:os";
import type { Command } from "commander";
import type { Client } from "../../sdk/client/client.ts";
import type { Pool } from "../../sdk/client/pool.ts";
import { hasCode, LeaseholdError } from "../../protocol/errors.ts";
import { ADMIN, getInboxPrefix, POOLS_SUBJECT } from "../../protocol/subjects.ts";
import type { Runtime } from "../../platform/runtime.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { getEnvFilePath, readEnvFile } from "./env-file.ts";
import { UsageError } from "./exit.ts";
import { truncateText } from "./output.ts";
import type { JsonFlag } from "./output.ts";

const CONNECT_HINT = "start `leasehold dev` in this directory, or specify a broker with --nats or LEASEHOLD_NATS_URL";

export interface ConnectionFlags {
  readonly data: string;
  readonly nats?: string | undefined;
  readonly actor?: string | undefined;
}

export interface PoolFlags extends ConnectionFlags, JsonFlag {
  readonly pool?: string | undefined;
}

/** The token in the `dev` env file is used only with the broker URL in that file. */
export function resolveConnection({ data, nats }: ConnectionFlags): ConnectionOptions {
  const envSettings = readEnvFile(data);
  const servers = nats || process.env.LEASEHOLD_NATS_URL || envSettings.url;
  if (!servers) throw new LeaseholdError("unavailable", `there is no ${getEnvFilePath(data)}; ${CONNECT_HINT}`);
  return { servers, token: servers === envSettings.url ? envSettings.token : undefined };
}

export interface TenantFlags extends PoolFlags {
  readonly tenant?: string;
}

export function getUserName(): string {
  try {
    return userInfo().username;
  } catch {
    // Containers often run under a uid that has no user name.
    return `uid ${process.getuid?.()}`;
  }
}

/** The SDK retries until a controller has restarted. An interactive command fails immediately if none is subscribed. */
async function checkControllerListens({ transport, random }: Runtime): Promise<void> {
  const inbox = `${getInboxPrefix("", ADMIN)}.${random.salt()}`;
  let hasNoResponders = false;
  const cancel = transport.subscribe(inbox, ({ isNoResponders }) => (hasNoResponders ||= isNoResponders));
  transport.publish(POOLS_SUBJECT, JSON.stringify({ op: "pools", correlationId: random.id() }), inbox);
  await transport.flush();
  cancel();
  if (!hasNoResponders) return;
  throw new LeaseholdError("unavailable", "no controller is running on this broker; start `leasehold serve`");
}

/** The caller closes its transport. */
export async function connectRuntime(flags: ConnectionFlags): Promise<Runtime> {
  const connection = resolveConnection(flags);
  const [{ createSystemRuntime }, { connectTransport }] = await Promise.all([
    import("../../platform/runtime.ts"),
    import("../../platform/nats/nats.ts"),
  ]);
  const transport = await connectTransport(connection).catch((error: unknown) => {
    // The other messages name a TLS setting, which also applies to the CLI.
    if (!hasCode(error, "unavailable") || !error.message.startsWith("cannot reach")) throw error;
    throw new LeaseholdError(error.code, `${error.message.split("; ")[0]}; ${CONNECT_HINT}`, { cause: error });
  });
  return createSystemRuntime(transport);
}

export async function withClient<Result>(
  flags: ConnectionFlags,
  action: (client: Client) => Promise<Result>,
): Promise<Result> {
  const [{ Client }, runtime] = await Promise.all([import("../../sdk/client/client.ts"), connectRuntime(flags)]);
  let client: Client | undefined;
  try {
    client = new Client(runtime, { actor: flags.actor ?? getUserName() });
    await checkControllerListens(runtime);
    return await action(client);
  } finally {
    await (client ?? runtime.transport).close();
  }
}

async function findOnlyPool(client: Client): Promise<string> {
  const pools = await client.pools();
  if (pools.length === 1) return pools[0]!;
  if (pools.length > 1) throw new UsageError(`--pool: choose one of ${truncateText(pools.join(", "), 200)}`);
  throw new LeaseholdError("pool_not_found", "there is no pool yet; create one with `leasehold pool set NAME`");
}

export function withPool<Result>(flags: PoolFlags, action: (pool: Pool) => Promise<Result>): Promise<Result> {
  return withClient(flags, async (client) => action(client.pool(flags.pool ?? (await findOnlyPool(client)))));
}

/** Wraps a command's action, which then receives the selected pool before its arguments and flags. */
export function createPoolAction<Args extends unknown[]>(action: (pool: Pool, ...args: Args) => Promise<void>) {
  return function (this: Command, ...args: Args): Promise<void> {
    return withPool(this.opts<PoolFlags>(), (pool) => action(pool, ...args));
  };
}
