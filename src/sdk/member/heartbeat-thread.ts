// The main thread's side of the heartbeat thread. Work that blocks the event loop also blocks heartbeats, so a thread
// sends them until the lease's TTL: CPU-bound work keeps its lease, and a hung process still loses it.
import { Worker } from "node:worker_threads";
import { serveAuthenticator } from "../../platform/nats/authenticator-proxy.ts";
import type { AuthenticatorChannel } from "../../platform/nats/authenticator-proxy.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import type { Session } from "./session.ts";

/** Indexes into `SharedTimes`. The thread writes `FENCE_DEADLINE`, and the main thread writes the others. */
export const [TICKED_AT, HEARTBEAT_MS, TIMEOUT_MS, LEASE_DEADLINE, FENCE_DEADLINE] = [0, 1, 2, 3, 4] as const;
const SHARED_BYTES = (FENCE_DEADLINE + 1) * Float64Array.BYTES_PER_ELEMENT;

/** Shared memory, because a blocked event loop reads no messages. An aligned eight-byte store is not torn. */
type SharedTimes = Float64Array<SharedArrayBuffer> & Record<0 | 1 | 2 | 3 | 4, number>;

export interface HeartbeatThreadData {
  readonly times: SharedTimes;
  readonly connection: ConnectionOptions;
  readonly authenticatorChannel: AuthenticatorChannel | undefined;
  readonly pool: string;
  readonly processId: string;
  readonly incarnation: string;
}

/** The thread opens its own connection, and functions cannot be cloned to it. */
function omitFunctions(options: ConnectionOptions): ConnectionOptions {
  const isData = (value: unknown): boolean => [value].flat().every((each) => typeof each !== "function");
  return Object.fromEntries(Object.entries(options).filter(([, value]) => isData(value)));
}

export class HeartbeatThread {
  readonly #times = new Float64Array(new SharedArrayBuffer(SHARED_BYTES)) as SharedTimes;
  readonly #session: Session;
  readonly #connection: ConnectionOptions;
  #canStart = true;
  #thread: Worker | undefined;

  constructor(session: Session, connection: ConnectionOptions) {
    this.#session = session;
    this.#connection = connection;
  }

  /** The fence deadline that the thread's last acknowledged heartbeat has established. */
  get fenceDeadline(): number {
    return this.#times[FENCE_DEADLINE];
  }

  /** Call it whenever a heartbeat is due, which shows that the event loop is not blocked. */
  recordTick(): void {
    const { runtime, heartbeatMs, timeoutMs } = this.#session;
    this.#times.set([runtime.clock.monotonicMs(), heartbeatMs, timeoutMs], TICKED_AT);
  }

  /** An authenticator runs on the main thread, which a lease may block, so the thread then connects in advance. */
  async prepare(): Promise<void> {
    if (this.#connection.authenticator === undefined) return;
    this.#startOnce();
    await new Promise((resolve) => this.#thread?.once("message", resolve).once("exit", resolve) ?? resolve(null));
  }

  /** The first call starts the thread, which cannot be started once the event loop is blocked. */
  extendLeaseDeadline(deadline: number): void {
    // A lease that is granted in the registration response starts before the first tick.
    if (this.#times[TICKED_AT] === 0) this.recordTick();
    if (deadline > this.#times[LEASE_DEADLINE]) this.#times[LEASE_DEADLINE] = deadline;
    this.#startOnce();
  }

  /** Call it when the last lease has ended. */
  clearLeaseDeadline(): void {
    this.#times[LEASE_DEADLINE] = 0;
  }

  async close(): Promise<void> {
    this.#canStart = false;
    await this.#thread?.terminate();
  }

  #startOnce(): void {
    if (!this.#canStart) return;
    this.#canStart = false;
    const { incarnation, options, status } = this.#session;
    const { pool, processId } = options;
    const reportError = (error: unknown): void => status.emit({ type: "error", error });
    const authenticatorChannel = this.#connection.authenticator && serveAuthenticator(this.#connection.authenticator);
    const connection = omitFunctions(this.#connection);
    const data = { times: this.#times, connection, authenticatorChannel, pool, processId, incarnation };
    try {
      // `execArgv` is empty because loaders and profilers are intended for user code.
      this.#thread = new Worker(new URL("./heartbeat-thread-main.js", import.meta.url), {
        workerData: data satisfies HeartbeatThreadData,
        execArgv: [],
        transferList: authenticatorChannel && [authenticatorChannel.port],
      });
      this.#thread.on("error", reportError).on("message", (error: Error | null) => error && reportError(error));
      this.#thread.unref();
    } catch (error) {
      reportError(error);
    }
  }
}
