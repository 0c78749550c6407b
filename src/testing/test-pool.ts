import { pino } from "pino";
import type { Logger } from "pino";
import type { PoolState } from "../../projections/pool-state.ts";
import { NO_DIRECTORY } from "../storage/checkpoints/directory.ts";
import { Client } from "../sdk/client/client.ts";
import type { ClientSettings } from "../sdk/client/client.ts";
import type { EventOptions } from "../sdk/client/events.ts";
import type { Pool, PoolConfig } from "../sdk/client/pool.ts";
import { Controller } from "../server/controller/controller.ts";
import type { EventType } from "../events/catalog.ts";
import type { PoolEvent } from "../events/envelope.ts";
import { IN_MEMORY } from "../storage/ledger/sqlite/sqlite-file.ts";
import { SqliteLedger } from "../storage/ledger/sqlite/sqlite-ledger.ts";
import { addDefaultLabels } from "../sdk/member/labels.ts";
import { Member } from "../sdk/member/member.ts";
import type { MemberSettings } from "../sdk/member/member.ts";
import { Worker } from "../sdk/worker/worker.ts";
import type { WorkerSettings } from "../sdk/worker/worker.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { validatePoolName } from "../protocol/ids.ts";
import { getNextDueAt } from "../domain/commands/due-work.ts";
import { sleep } from "../platform/clock.ts";
import { systemRandom } from "../platform/random.ts";
import type { Runtime } from "../platform/runtime.ts";
import { LocalBroker } from "./local-broker.ts";
import type { LocalConnection } from "./local-broker.ts";
import { SkippingClock } from "./skipping-clock.ts";

/** Shorter than in production, so that running work does not delay the end of a test. */
const CLOSE_GRACE_MS = 250;

export interface TestPoolOptions {
  /** Default: `test`. */
  readonly name?: string | undefined;
  /** As for `pool.configure`. The defaults are those of production. */
  readonly config?: PoolConfig | undefined;
  /** The controller's logger. Default: errors, to standard error. */
  readonly log?: Logger | undefined;
}

type Settings<Options> = Omit<Options, "pool">;

export class TestPool {
  /** With operator rights. */
  readonly pool: Pool;
  readonly #clock = new SkippingClock();
  readonly #broker = new LocalBroker((callback) => this.#clock.defer(callback));
  readonly #ledger: SqliteLedger;
  readonly #log: Logger;
  readonly #clients: Client[] = [];
  readonly #connections = new Map<Member | Worker, LocalConnection>();
  /** The keys of processes whose leases nobody will release. */
  readonly #crashedProcessKeys = new Set<string | undefined>();
  #controller: Controller | undefined;
  #closing: Promise<void> | undefined;

  private constructor({ name = "test", log = pino({ level: "error" }, process.stderr) }: TestPoolOptions) {
    this.pool = this.client().pool(validatePoolName(name));
    this.#ledger = new SqliteLedger(IN_MEMORY, { clock: this.#clock });
    this.#log = log;
  }

  /** Users call `startTestPool`. */
  static async start(options: TestPoolOptions): Promise<TestPool> {
    const testPool = new TestPool(options);
    try {
      await testPool.restartController();
      await testPool.pool.configure(options.config);
      return testPool;
    } catch (error) {
      await testPool.close();
      throw error;
    }
  }

  /** The equivalent of `connect`. With a `tenantId`, the client is restricted to that tenant. */
  client(settings: ClientSettings = {}): Client {
    const client = new Client(this.#createRuntime(), settings);
    this.#clients.push(client);
    return client;
  }

  /** Takes the options of `startMember`, except the connection options and `pool`. */
  member<Input = unknown>(settings: Settings<MemberSettings<Input>>): Promise<Member> {
    return this.#startProcess((runtime) => Member.start(runtime, this.#applyDefaults(settings) as MemberSettings));
  }

  /** Takes the options of `startWorker`, except the connection options and `pool`. */
  worker<Metadata = unknown>(settings: Settings<WorkerSettings<Metadata>>): Promise<Worker> {
    return this.#startProcess((runtime) => Worker.start(runtime, this.#applyDefaults(settings) as WorkerSettings));
  }

  /** The ledger up to now, with payloads. */
  async events<Type extends EventType = EventType>(
    options: Omit<EventOptions<Type>, "follow"> = {},
  ): Promise<PoolEvent<Type>[]> {
    return Array.fromAsync(this.pool.events({ payloads: true, ...options }));
  }

  /**
   * Resolves when no execution runs and none can start. It does not wait for delayed work, or work without a member.
   */
  async idle(): Promise<void> {
    for (;;) {
      await this.#clock.waitUntilIdle();
      const { leases, children } = this.#getLeaderState().state;
      const isRunning = [...leases.byExpiry].some(({ processKey }) => !this.#crashedProcessKeys.has(processKey));
      if (!isRunning && children.cancelling.getNextDueAt(() => 0) === Infinity) return;
      await sleep(this.#clock, 1);
    }
  }

  /**
   * Advances the pool's clock by `ms`, stopping at each delay, backoff, schedule and timeout. At each step it waits in
   * real time for running executions. Pass `waitForWork: false` to let an execution exceed its TTL.
   */
  async advance(ms: number, { waitForWork = true }: { waitForWork?: boolean | undefined } = {}): Promise<void> {
    if (!Number.isFinite(ms) || ms < 0)
      throw new LeaseholdError("invalid_request", "ms: must be a non-negative number");
    const waitForStep = (): Promise<void> => (waitForWork ? this.idle() : this.#clock.waitUntilIdle());
    await waitForStep();
    for (let remainingMs = ms; remainingMs > 0;) {
      const stepMs = Math.min(remainingMs, this.#getMaxStepMs());
      this.#clock.skip(stepMs);
      remainingMs -= stepMs;
      await waitForStep();
    }
  }

  /** Permanently disconnects a member or a worker. The pool detects it once you `advance` past `memberTimeoutMs`. */
  crash(handle: Member | Worker): void {
    const connection = this.#connections.get(handle);
    if (connection === undefined) throw new LeaseholdError("not_found", "this test pool did not start that process");
    const processId = handle instanceof Member ? handle.memberId : handle.workerId;
    this.#crashedProcessKeys.add(this.#getLeaderState().state.members.getProcess(processId)?.key);
    connection.disconnect(new Error("the test crashed this process"));
  }

  /** The new controller rebuilds its state from the ledger. */
  async restartController(): Promise<void> {
    await this.#controller?.close();
    // A controller that received its predecessor's last leader heartbeat would start as a standby.
    await this.#clock.waitUntilIdle();
    const options = { runtime: this.#createRuntime(), ledger: this.#ledger, checkpoints: NO_DIRECTORY, log: this.#log };
    this.#controller = await Controller.start(options);
    await this.#clock.waitUntilIdle();
  }

  /** Closes every member, worker and client that it created. Afterwards, nothing keeps the process alive. */
  close(): Promise<void> {
    this.#closing ??= (async () => {
      await Promise.all([...this.#connections.keys()].map((handle) => handle.close()));
      await Promise.all(this.#clients.map((client) => client.close()));
      await this.#controller?.close();
      await this.#ledger.close();
    })();
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #createRuntime(): Runtime & { readonly transport: LocalConnection } {
    if (this.#closing !== undefined) throw new LeaseholdError("closed", "this test pool is closed");
    return { transport: this.#broker.connect(), clock: this.#clock, random: systemRandom };
  }

  #applyDefaults<Options extends object>(settings: Options): Options & { pool: string } {
    return { closeGraceMs: CLOSE_GRACE_MS, ...addDefaultLabels(settings), pool: this.pool.name };
  }

  async #startProcess<Handle extends Member | Worker>(start: (runtime: Runtime) => Promise<Handle>): Promise<Handle> {
    const runtime = this.#createRuntime();
    const handle = await start(runtime);
    this.#connections.set(handle, runtime.transport);
    // The test pool was closed during the registration.
    if (this.#closing !== undefined) await handle.close();
    return handle;
  }

  #getLeaderState(): { readonly state: PoolState; readonly now: number } {
    const leading = this.#controller!.listPoolStatuses().find(({ pool }) => pool === this.pool.name)?.leading;
    if (leading === undefined) throw new LeaseholdError("closed", "this test pool's controller is not running");
    return leading;
  }

  /** The time to the next due timer, limited so that no process misses its heartbeat timeout. */
  #getMaxStepMs(): number {
    const { state, now } = this.#getLeaderState();
    const { heartbeatMs, memberTimeoutMs } = state.settings.pool;
    const dueAt = Math.min(getNextDueAt(state, now), state.leases.byExpiry.first()?.expiresAt ?? Infinity);
    return Math.max(1, Math.min(dueAt - now, heartbeatMs, (memberTimeoutMs - heartbeatMs) / 4));
  }
}
