// Forwards HTTP requests over NATS. Requests of one caller to one pool share an `RpcClient`, so they are batched and
// retried like the SDK's, and the pool's current leader serves them.
import { Pool } from "../../sdk/client/pool.ts";
import { DEFAULT_REQUEST_TIMEOUT_MS, RpcClient } from "../../sdk/rpc/rpc-client.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { ADMIN, getInboxPrefix, getRequestSubject } from "../../protocol/subjects.ts";
import type { Caller } from "../../protocol/subjects.ts";
import type { Cancel } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";

/** A client that is idle for this long is closed, with its subscription. */
const IDLE_TIMEOUT_MS = 10_000;
/** Callers choose pool names and actors freely, so above this count the least recently used idle client is closed. */
const MAX_IDLE_CLIENTS = 256;
const STOPPING = new LeaseholdError("unavailable", "this controller is stopping; send the request to another");

export interface Route {
  readonly pool: string;
  /** Undefined for the operators' subject. */
  readonly tenantId?: string | undefined;
  readonly actor?: string | undefined;
}

export interface GatewayClient {
  readonly rpcClient: RpcClient;
  readonly pool: Pool;
}

interface CachedClient extends GatewayClient {
  referenceCount: number;
  cancelIdleTimer?: Cancel;
}

export class Gateway {
  readonly #runtime: Runtime;
  readonly #clients = new Map<string, CachedClient>();
  readonly #idleKeys = new Set<string>();
  #isClosed = false;

  constructor(runtime: Runtime) {
    this.#runtime = runtime;
  }

  async withClient<Value>(route: Route, action: (client: GatewayClient) => Promise<Value>): Promise<Value> {
    if (this.#isClosed) throw STOPPING;
    const key = `${route.pool}\n${route.tenantId ?? ""}\n${route.actor ?? ""}`;
    const client = this.#clients.get(key) ?? this.#createClient(key, route);
    client.cancelIdleTimer?.();
    this.#idleKeys.delete(key);
    client.referenceCount += 1;
    try {
      return await action(client);
    } finally {
      if (--client.referenceCount === 0 && !this.#isClosed) this.#markIdle(key, client);
    }
  }

  /** Calls in flight reject with `unavailable`. */
  close(): void {
    this.#isClosed = true;
    for (const key of this.#clients.keys()) this.#closeClient(key);
  }

  #createClient(key: string, { pool, tenantId, actor = "http" }: Route): CachedClient {
    const caller: Caller = tenantId === undefined ? ADMIN : { kind: "tenant", id: tenantId };
    const subject = getRequestSubject(pool, caller);
    // It is explicit so that it also ends a request that waits for indexing, and whose HTTP client may be gone.
    const timeoutMs = DEFAULT_REQUEST_TIMEOUT_MS;
    const inboxPrefix = getInboxPrefix(pool, caller);
    const rpcClient = new RpcClient(this.#runtime, { subject, inboxPrefix, actor, timeoutMs });
    const client = { rpcClient, pool: new Pool(pool, this.#runtime, rpcClient), referenceCount: 0 };
    this.#clients.set(key, client);
    return client;
  }

  #markIdle(key: string, client: CachedClient): void {
    client.cancelIdleTimer = this.#runtime.clock.setTimer(IDLE_TIMEOUT_MS, () => this.#closeClient(key));
    if (this.#idleKeys.add(key).size > MAX_IDLE_CLIENTS) this.#closeClient(this.#idleKeys.values().next().value!);
  }

  #closeClient(key: string): void {
    const client = this.#clients.get(key)!;
    client.cancelIdleTimer?.();
    client.rpcClient.close(STOPPING);
    this.#clients.delete(key);
    this.#idleKeys.delete(key);
  }
}
