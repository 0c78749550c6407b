// Copies the events of each pool that a controller leads to JetStream. That costs as much as serving the pool, so it
// runs on a worker thread. It only reads the ledger, and no request waits for it: every failure is reported and retried.
import { addAbortListener, once } from "node:events";
import type { Worker } from "node:worker_threads";
import type { Controller } from "../controller/controller.ts";
import type { FaultKind } from "../controller/resources/faults.ts";
import { getControllerInbox } from "../../protocol/subjects.ts";
import { sleep, systemClock } from "../../platform/clock.ts";
import { startThread } from "../../platform/threads.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { getStreamRemovals, NO_REMOVALS } from "./stream-removals.ts";
import type { StreamRemovals } from "./stream-removals.ts";

const ROLE_POLL_INTERVAL_MS = 100;
const RESTART_DELAY_MS = 2_000;

export interface RelaySettings {
  /** Includes tenants' payloads, which every reader of the stream can then see. */
  readonly payloads?: boolean | undefined;
  /**
   * The size limit of a stream that the relay creates. Above it, the oldest messages that no durable consumer needs are
   * dropped. Default: 256 MiB.
   */
  readonly maxBytes?: number | undefined;
}

export interface RelayData extends RelaySettings {
  /** Must be structured-cloneable. */
  readonly connection: ConnectionOptions;
  /** The ledger's location, as in `--ledger`. */
  readonly location: string;
}

type RelayController = Pick<Controller, "id" | "listPoolStatuses" | "faults">;

/** The full list of pools that the thread should copy from now on, or "close". */
export type RelayCommand = readonly (readonly [pool: string, removals: StreamRemovals])[] | "close";

export type RelayReport =
  | { readonly type: "started" }
  /** One for each list of pools, in order, once the thread has stopped copying those that the list omits. */
  | { readonly type: "acknowledged" }
  /** Without a `message`, the fault has ended. */
  | { readonly type: "fault"; readonly pool: string; readonly kind: FaultKind; readonly message: string | undefined }
  /** For each pool whose stream has grown, the position of the last event in it. */
  | { readonly type: "progress"; readonly positions: ReadonlyMap<string, number> };

export function formatNotRelayed(problem: string): string {
  return `events are not being relayed, and wait in the ledger: ${problem}`;
}

export class Relay {
  readonly #data: RelayData | undefined;
  readonly #controller = Promise.withResolvers<RelayController>();
  readonly #closing = new AbortController();
  #ended: Promise<void> | undefined;
  #running: { readonly thread: Worker; readonly controller: RelayController } | undefined;
  /** The pools that the controller leads. The thread applies their removals, in case JetStream was off at the time. */
  readonly #ledPools = new Map<string, StreamRemovals>();
  readonly #suspendedPools = new Set<string>();
  readonly #acknowledgementWaiters: (() => void)[] = [];

  /** Without `data`, it copies nothing. */
  constructor(data: RelayData | undefined) {
    this.#data = data;
  }

  get isEnabled(): boolean {
    return this.#data !== undefined;
  }

  start(controller: RelayController): void {
    this.#controller.resolve(controller);
    if (this.#data !== undefined) this.#ended = this.#run(controller, this.#data);
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await this.#ended;
  }

  reportGap(pool: string, problem: string): void {
    void this.#controller.promise.then(({ faults }) => faults.reportFault("relay_gap", problem, { pool }));
  }

  /** Runs `action` while no message of `pool` is in flight. `removals` are those that the ledger has executed by now. */
  async withCopyingSuspended(
    pool: string,
    removals: StreamRemovals | undefined,
    action: () => Promise<void>,
  ): Promise<void> {
    this.#suspendedPools.add(pool);
    try {
      await this.#sendPools();
      await action();
    } finally {
      this.#suspendedPools.delete(pool);
      this.#updateLedPools();
      if (removals !== undefined && this.#ledPools.has(pool)) this.#ledPools.set(pool, removals);
      void this.#sendPools();
    }
  }

  async #run(controller: RelayController, data: RelayData): Promise<void> {
    const { signal } = this.#closing;
    for (; !signal.aborted; await sleep(systemClock, RESTART_DELAY_MS, signal)) {
      const problem = await this.#runThread(controller, data);
      if (!signal.aborted) controller.faults.reportFault("relay_failed", formatNotRelayed(problem));
    }
  }

  /** Runs until `close` or a failure of the thread, and returns the reason. Stopping it at any time loses no message. */
  async #runThread(controller: RelayController, data: RelayData): Promise<string> {
    const connection = { ...data.connection, inboxPrefix: getControllerInbox(`relay-${controller.id}`) };
    const thread = startThread("server/relay/relay-thread", { ...data, connection } satisfies RelayData);
    this.#running = { thread, controller };
    thread.on("message", (report: RelayReport) => this.#applyReport(controller, report));
    const roleTimer = setInterval(() => this.#updateLedPools() && void this.#sendPools(), ROLE_POLL_INTERVAL_MS);
    using _closing = addAbortListener(this.#closing.signal, () => thread.postMessage("close" satisfies RelayCommand));
    try {
      await once(thread, "exit");
      return "the relay's thread has ended";
    } catch (error) {
      return (error as Error).message;
    } finally {
      clearInterval(roleTimer);
      this.#running = undefined;
      for (const pool of this.#ledPools.keys()) this.#removeLedPool(controller, pool);
      for (const resolve of this.#acknowledgementWaiters.splice(0)) resolve();
    }
  }

  /** Returns whether they have changed. */
  #updateLedPools(): boolean {
    if (this.#running === undefined) return false;
    const { controller } = this.#running;
    const formerPools = new Set(this.#ledPools.keys());
    let hasNewPool = false;
    for (const { pool, role, counters, leading } of controller.listPoolStatuses()) {
      if (role !== "leader" || formerPools.delete(pool) || leading === undefined) continue;
      const { retention } = leading.state;
      // A pending removal is applied by its hook, after the ledger has executed it.
      this.#ledPools.set(pool, retention.pendingRemovals.size > 0 ? NO_REMOVALS : getStreamRemovals(retention));
      // Until the thread has read the stream, the whole history counts as lag.
      counters.relayedPosition ??= 0;
      hasNewPool = true;
    }
    for (const pool of formerPools) this.#removeLedPool(controller, pool);
    return hasNewPool || formerPools.size > 0;
  }

  #removeLedPool({ faults }: RelayController, pool: string): void {
    this.#ledPools.delete(pool);
    for (const kind of ["relay_failed", "relay_blocked"] as const) faults.clearFault(kind, pool);
  }

  /** Resolves once the thread copies no other pool. */
  async #sendPools(): Promise<void> {
    if (this.#running === undefined) return;
    const pools = [...this.#ledPools].filter(([pool]) => !this.#suspendedPools.has(pool));
    this.#running.thread.postMessage(pools satisfies RelayCommand);
    await new Promise<void>((resolve) => this.#acknowledgementWaiters.push(resolve));
  }

  #applyReport(controller: RelayController, report: RelayReport): void {
    const { faults } = controller;
    switch (report.type) {
      case "started":
        return void faults.clearFault("relay_failed");
      case "acknowledged":
        return this.#acknowledgementWaiters.shift()?.();
      case "fault": {
        const { pool, kind, message } = report;
        if (message === undefined) faults.clearFault(kind, pool);
        else if (this.#ledPools.has(pool)) faults.reportFault(kind, message, { pool });
        return;
      }
      case "progress":
        for (const { pool, counters } of controller.listPoolStatuses()) {
          counters.relayedPosition = report.positions.get(pool) ?? counters.relayedPosition;
        }
    }
  }
}
