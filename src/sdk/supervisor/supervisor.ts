// Keeps processes running for each spec that it was given, until it is closed.
import { statSync } from "node:fs";
import { fileURLToPath, pathToFileURL } from "node:url";
import { isDeepStrictEqual } from "node:util";
import { pino } from "pino";
import type { Logger } from "pino";
import { connect } from "../client/client.ts";
import type { Client } from "../client/client.ts";
import type { Pool } from "../client/pool.ts";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { validatePoolName } from "../../protocol/ids.ts";
import { createSystemRuntime } from "../../platform/runtime.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { connectTransport } from "../../platform/nats/nats.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { buildChildConnection } from "./environment.ts";
import { Fleet } from "./fleet.ts";
import type { FleetStatus } from "./fleet.ts";
import type { Code, LaunchConfig } from "./messages.ts";
import { computeConfigDigest, parseConfiguration, poolKey } from "./pool-key.ts";
import type { AdapterSpec, CodeSpec } from "./pool-key.ts";
import { PoolMonitor } from "./pool-monitor.ts";
import { resolveSettings } from "./settings.ts";
import type { ProcessOptions } from "./settings.ts";
import { createInputError, validateInteger } from "../rpc/arguments.ts";

const DEFAULT_POLL_MS = 500;
const MAX_POLL_MS = 60_000;

export interface SupervisorOptions extends ConnectionOptions, ProcessOptions {
  /** Separate credentials for the processes, which do not need operator rights. */
  readonly memberConnection?: ConnectionOptions | undefined;
  /** Without `memberConnection`, gives the processes the supervisor's user. A broker's shared token needs neither. */
  readonly shareCredentials?: boolean | undefined;
  /** Default: warnings and errors, to standard error. */
  readonly log?: Logger | undefined;
  /** Called when a pool is found to be deleted. Its specs are released, and their processes are not replaced. */
  readonly onPoolDeleted?: ((pool: string) => void) | undefined;
  /** The interval at which each pool's members and demand are polled. Default: 500 ms. */
  readonly pollMs?: number | undefined;
  /** The total timeout of a call, including retries, here and in the processes. Default: 30 s. */
  readonly requestTimeoutMs?: number | undefined;
}

type Spec = Pick<LaunchConfig, "pool" | "code" | "valuesJson" | "poolKey" | "configDigest" | "settings">;

interface Rental {
  readonly spec: Spec;
  readonly fleets: Fleet[];
  readonly started: Promise<Pool>;
  ended?: Promise<unknown>;
}

function resolveModuleUrl(module: unknown): string {
  const location = module instanceof URL ? module.href : module;
  if (typeof location !== "string" || location === "") throw createInputError("module: must be a path or a file: URL");
  const url = location.startsWith("file:") ? new URL(location) : pathToFileURL(location);
  if (statSync(url, { throwIfNoEntry: false })?.isFile()) return url.href;
  throw createInputError(`module: there is no file ${fileURLToPath(url)}`);
}

function resolveCode({ module, exec }: CodeSpec): Code {
  if (exec === undefined) return { moduleUrl: resolveModuleUrl(module) };
  if (module !== undefined) throw createInputError("exec: cannot be combined with module");
  if (typeof exec === "string" && exec.trim() !== "" && !exec.includes("\0")) return { command: exec };
  throw createInputError('exec: must be a shell command, such as "python3 worker.py"');
}

function getRentalId(pool: string, key: string | undefined): string {
  return `${pool} ${key ?? ""}`;
}

export class Supervisor {
  /** Connected with the processes' credentials, to send `leave` on their behalf. */
  readonly #runtime: Runtime;
  readonly #client: Client;
  readonly #options: SupervisorOptions;
  readonly #connection: ConnectionOptions;
  readonly #log: Logger;
  readonly #pollMs: number;
  readonly #rentals = new Map<string, Rental>();
  readonly #monitors = new Map<string, PoolMonitor>();
  #closing: Promise<void> | undefined;

  private constructor(client: Client, runtime: Runtime, connection: ConnectionOptions, options: SupervisorOptions) {
    this.#runtime = runtime;
    this.#client = client;
    this.#options = options;
    this.#connection = connection;
    this.#log = options.log ?? pino({ level: "warn" }, process.stderr);
    this.#pollMs = options.pollMs ?? DEFAULT_POLL_MS;
  }

  /** Users call `startSupervisor`. */
  static async start(options: SupervisorOptions): Promise<Supervisor> {
    const { log: _log, onPoolDeleted: _onPoolDeleted, pollMs, memberConnection, shareCredentials, ...rest } = options;
    const settings = resolveSettings(options);
    validateInteger("pollMs", pollMs ?? DEFAULT_POLL_MS, 1, MAX_POLL_MS);
    const clientOptions = Object.fromEntries(Object.entries(rest).filter(([name]) => !(name in settings)));
    const connection = buildChildConnection(clientOptions, memberConnection, shareCredentials === true);
    const client = await connect({ actor: "supervisor", ...clientOptions });
    try {
      return new Supervisor(client, createSystemRuntime(await connectTransport(connection)), connection, options);
    } catch (error) {
      await client.close();
      throw error;
    }
  }

  /**
   * A pool whose work runs only on processes that were started for this spec. It resolves once they have registered.
   * An equal spec gets the same processes, under the `options` of the first call.
   */
  async rent(spec: AdapterSpec, options?: ProcessOptions): Promise<Pool> {
    const configuration = parseConfiguration(spec);
    const resolved = {
      ...configuration,
      code: resolveCode(spec),
      settings: resolveSettings(this.#options, options),
    };
    // A spec is often rented once per request, so a known digest is reused to avoid scrypt.
    const existing = [...this.#rentals.values()].find(
      ({ spec: each }) => each.pool === resolved.pool && each.valuesJson === resolved.valuesJson,
    );
    const digest = existing?.spec.configDigest ?? (await computeConfigDigest(configuration));
    return this.#ensureRental({ ...resolved, configDigest: digest, poolKey: configuration.poolKey ?? digest });
  }

  /** Runs a module or a program with no startup values and no pool key, so that plain submits to the pool reach it. */
  async run(spec: CodeSpec & { readonly pool: string }, options?: ProcessOptions): Promise<Pool> {
    return this.#ensureRental({
      pool: validatePoolName(spec.pool),
      code: resolveCode(spec),
      valuesJson: "{}",
      poolKey: undefined,
      configDigest: undefined,
      settings: resolveSettings(this.#options, options),
    });
  }

  /** Drains a rented spec's processes and starts no more. Work that still waits under its key stays queued. */
  async release(spec: AdapterSpec): Promise<void> {
    const id = getRentalId(spec?.adapterId, await poolKey(spec));
    await this.#endRental(id, "its spec was released");
  }

  /** One entry for each spec and role. */
  status(): FleetStatus[] {
    return [...this.#rentals.values()].flatMap(({ fleets }) => fleets.map((fleet) => fleet.getStatus()));
  }

  /** The supervisor's metrics, in Prometheus's text format. The first call loads the Prometheus client. */
  async metrics(): Promise<string> {
    const { formatMetrics } = await import("./metrics.ts");
    return formatMetrics([...this.#monitors.values()]);
  }

  /** Drains every process, and resolves when all have exited. The pools that it returned are closed too. */
  close(): Promise<void> {
    this.#closing ??= (async () => {
      await Promise.all([...this.#rentals.keys()].map((id) => this.#endRental(id, "the supervisor is closing")));
      await Promise.all([this.#client.close(), this.#runtime.transport.close()]);
    })();
    return this.#closing;
  }

  async #ensureRental(spec: Spec): Promise<Pool> {
    if (this.#closing !== undefined) throw new LeaseholdError("closed", "this supervisor is closed");
    const id = getRentalId(spec.pool, spec.poolKey);
    const existing = this.#rentals.get(id);
    if (existing?.ended !== undefined) return existing.ended.then(() => this.#ensureRental(spec));
    if (existing === undefined) {
      const fleets: Fleet[] = [];
      const isLive = (): boolean =>
        this.#rentals.get(id)?.fleets === fleets && this.#rentals.get(id)!.ended === undefined;
      const started = this.#startFleets(spec, fleets, isLive).catch(async (error: unknown) => {
        if (isLive()) await this.#endRental(id, "its spec could not be started");
        throw error;
      });
      this.#rentals.set(id, { spec, fleets, started });
      return started;
    }
    if (existing.spec.valuesJson === spec.valuesJson && isDeepStrictEqual(existing.spec.code, spec.code))
      return existing.started;
    const otherCode = "command" in existing.spec.code ? "another command" : "another module";
    const conflict = existing.spec.valuesJson === spec.valuesJson ? otherCode : "other startup values";
    const keyDescription =
      spec.poolKey === undefined ? "with no pool key" : `under the pool key ${quoteValue(spec.poolKey)}`;
    const fix = "release that spec first, or use another poolKey";
    throw new LeaseholdError(
      "pool_key_conflict",
      `pool ${spec.pool} already runs ${conflict} ${keyDescription}; ${fix}`,
    );
  }

  /** A member serves one tenant at a time and containers share their process, so each role has its own fleet. */
  async #startFleets(spec: Spec, fleets: Fleet[], isLive: () => boolean): Promise<Pool> {
    const unkeyedPool = this.#client.pool(spec.pool);
    const pool = spec.poolKey === undefined ? unkeyedPool : unkeyedPool.withPoolKey(spec.poolKey);
    const monitor = this.#monitors.getOrInsertComputed(spec.pool, (name) => {
      return new PoolMonitor(this.#runtime, unkeyedPool, this.#pollMs, this.#log.child({ pool: name }), () =>
        this.#endRentalsOf(name),
      );
    });
    const startFleet = (role: LaunchConfig["role"]): ReturnType<Fleet["start"]> => {
      const launch = { ...spec, role, connection: this.#connection, pollMs: this.#pollMs };
      const fleet = new Fleet(pool, launch, monitor, this.#log);
      fleets.push(fleet);
      return fleet.start();
    };
    const { role, hasRun } = await startFleet(undefined);
    if (role === "member" && hasRun && isLive()) await startFleet("worker");
    return pool;
  }

  #endRentalsOf(deletedPool: string): void {
    const rentals = [...this.#rentals].filter(
      ([, { spec, ended }]) => spec.pool === deletedPool && ended === undefined,
    );
    if (rentals.length === 0) return;
    this.#log.warn({ pool: deletedPool }, "the pool was deleted, so its processes are stopped");
    for (const [id] of rentals) void this.#endRental(id, "its spec was released");
    this.#options.onPoolDeleted?.(deletedPool);
  }

  async #endRental(id: string, reason: string): Promise<void> {
    const rental = this.#rentals.get(id);
    if (rental === undefined) return;
    rental.ended ??= Promise.all(rental.fleets.map((fleet) => fleet.close(reason))).then(() =>
      this.#rentals.delete(id),
    );
    await rental.ended;
  }
}
