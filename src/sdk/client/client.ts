import type { ControllerReport } from "../../protocol/controller-list.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { validateId, validatePoolName } from "../../protocol/ids.ts";
import { ADMIN, getInboxPrefix, POOLS_SUBJECT, getRequestSubject } from "../../protocol/subjects.ts";
import type { Caller } from "../../protocol/subjects.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { startWithConnection } from "../../platform/nats/nats.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { listControllers } from "./list-controllers.ts";
import { Pool } from "./pool.ts";
import { RpcClient } from "../rpc/rpc-client.ts";
import { validateTimeout } from "../rpc/arguments.ts";

export interface ClientSettings {
  /** Sends requests on this tenant's subject, which is restricted to its data. Default: the operators' subject. */
  readonly tenantId?: string | undefined;
  /** Recorded as the actor of the events that this client causes. */
  readonly actor?: string | undefined;
  /** The total timeout of a call, including retries. Default: 30 s. */
  readonly requestTimeoutMs?: number | undefined;
}

export type ClientOptions = ConnectionOptions & ClientSettings;

export class Client {
  readonly #runtime: Runtime;
  readonly #settings: ClientSettings;
  readonly #caller: Caller;
  readonly #rpcClients = new Map<string, RpcClient>();
  readonly #pools = new Map<string, Pool>();
  #isClosed = false;

  /** Use `connect`. */
  constructor(runtime: Runtime, settings: ClientSettings = {}) {
    const { tenantId, actor, requestTimeoutMs } = settings;
    if (actor !== undefined) validateId("actor", actor);
    validateTimeout("requestTimeoutMs", requestTimeoutMs);
    this.#runtime = runtime;
    this.#settings = settings;
    this.#caller = tenantId === undefined ? ADMIN : { kind: "tenant", id: validateId("tenantId", tenantId) };
  }

  /** Sends no request, so the pool need not exist. */
  pool(name: string): Pool {
    return this.#pools.getOrInsertComputed(name, () => {
      const subject = getRequestSubject(validatePoolName(name), this.#caller);
      return new Pool(name, this.#runtime, this.#getRpcClient(subject, name));
    });
  }

  /** The names of all pools. */
  async pools(): Promise<string[]> {
    if (this.#caller !== ADMIN) throw new LeaseholdError("forbidden", "only an operator can list the pools");
    const rpcClient = this.#getRpcClient(POOLS_SUBJECT, "");
    return (await rpcClient.callUntyped<{ pools: string[] }>("pools", {}, { isUrgent: true })).pools;
  }

  /** The controllers that reply within 1.5 s, with their faults. */
  async controllers(): Promise<ControllerReport[]> {
    if (this.#caller !== ADMIN) throw new LeaseholdError("forbidden", "only an operator can list the controllers");
    return listControllers(this.#runtime);
  }

  /** Pending calls reject with `closed`. */
  async close(): Promise<void> {
    this.#isClosed = true;
    for (const rpcClient of this.#rpcClients.values()) rpcClient.close();
    await this.#runtime.transport.close();
  }

  #getRpcClient(subject: string, pool: string): RpcClient {
    return this.#rpcClients.getOrInsertComputed(subject, () => {
      const { actor, requestTimeoutMs: timeoutMs } = this.#settings;
      const inboxPrefix = getInboxPrefix(pool, this.#caller);
      const rpcClient = new RpcClient(this.#runtime, { subject, inboxPrefix, actor, timeoutMs });
      if (this.#isClosed) rpcClient.close();
      return rpcClient;
    });
  }
}

/** Without options, the server and the token come from `LEASEHOLD_NATS_URL` and `LEASEHOLD_NATS_TOKEN`. */
export async function connect(options: ClientOptions = {}): Promise<Client> {
  const { tenantId, actor, requestTimeoutMs, ...connection } = options;
  return startWithConnection(connection, (runtime) => new Client(runtime, { tenantId, actor, requestTimeoutMs }));
}
