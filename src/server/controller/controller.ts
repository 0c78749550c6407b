// A controller subscribes to the requests of all pools, and has a `PoolHost` for each pool in its ledger.
import { hostname } from "node:os";
import type { Logger } from "pino";
import type { CheckpointDirectory } from "../../storage/checkpoints/directory.ts";
import { getHeapLimitBytes } from "../../storage/checkpoints/memory-budget.ts";
import type { MemoryBudget } from "../../storage/checkpoints/memory-budget.ts";
import { DeletionLog } from "../../storage/deletions/deletion-log.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import { PoolCounters } from "./resources/pool-counters.ts";
import { Rejection } from "../../protocol/errors.ts";
import { POOL_NAME_RULE } from "../../protocol/ids.ts";
import { POOL_NAME } from "../../protocol/limits.ts";
import { getCorrelationId } from "../../protocol/requests.ts";
import { LEDGER_PROBE_TIMEOUT_MS, CONTROLLER_LIST_SUBJECT } from "../../protocol/controller-list.ts";
import type { ControllerReport } from "../../protocol/controller-list.ts";
import {
  LEADER_HEARTBEAT_SUBJECTS,
  getControllerInbox,
  getPurgeSubject,
  parsePoolName,
  POOLS_SUBJECT,
  REQUEST_SUBJECTS,
} from "../../protocol/subjects.ts";
import { yieldToEventLoop, waitWithTimeout } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { parseMessage } from "../../platform/transport.ts";
import type { Message } from "../../platform/transport.ts";
import { pingBroker } from "./leadership/election-timer.ts";
import { parseLeaderHeartbeat } from "./leadership/leader-heartbeat.ts";
import type { LeaderProbe } from "./leadership/leader-heartbeat.ts";
import { watchBrokerConnection } from "./broker-faults.ts";
import type { ExternalCopies } from "./deletion/context.ts";
import { ProjectionPurger } from "./erasure/projection-purger.ts";
import { answerPurgeProbe, createPurgeHook } from "./erasure/purge-probes.ts";
import type { HostContext } from "./leadership/host-context.ts";
import { RequestBatch, serializeReply } from "./requests/request-batch.ts";
import { FaultRegistry, summarizeFaults, toRejection } from "./resources/faults.ts";
import { PeerMonitor } from "./leadership/peer-monitor.ts";
import { RecentClients } from "./leadership/recent-clients.ts";
import { PoolHost } from "./leadership/pool-host.ts";
import type { PoolRole, PoolStatus } from "./leadership/pool-host.ts";
import { createResources } from "./requests/resources.ts";

/** The minimum interval between two handover requests. */
const HANDOVER_INTERVAL_MS = 100;

export interface ControllerOptions {
  readonly runtime: Runtime;
  readonly ledger: Ledger;
  /** Where a thread can open the same ledger. Without it, long replays run on the controller's own thread. */
  readonly ledgerLocation?: string | undefined;
  /** The minimum number of events between periodic snapshots. */
  readonly snapshotIntervalEvents?: number | undefined;
  readonly checkpoints: CheckpointDirectory;
  readonly log: Logger;
  /** Shown in elections and logs. It must differ from every other running controller's. */
  readonly controllerId?: string | undefined;
  /** The heap size to budget for. Default: the process's heap limit. */
  readonly heapBytes?: number | undefined;
  readonly externalCopies?: ExternalCopies | undefined;
}

/** The caller owns `runtime`, `ledger` and `checkpoints`, and closes them after `close`. */
export class Controller {
  /** Rejections for pools that do not exist. Callers can name any number of those, so they share these counters. */
  readonly unknownPoolCounters = new PoolCounters();
  readonly #context: HostContext;
  readonly #hosts = new Map<string, PoolHost>();
  readonly #subscriptions: Cancel[] = [];
  readonly #noRespondersCallbacks = new Map<string, () => void>();
  readonly #inbox: string;
  #nextHandoverAt = 0;
  #lastLoadSlot = Promise.resolve();

  private constructor(options: ControllerOptions) {
    const { runtime, ledger, checkpoints, log, externalCopies, controllerId = runtime.random.id() } = options;
    this.#inbox = getControllerInbox(runtime.random.id());
    const faults = new FaultRegistry(runtime.clock, log);
    this.#context = {
      controllerId,
      runtime,
      ledger,
      ledgerLocation: options.ledgerLocation,
      snapshotIntervalEvents: options.snapshotIntervalEvents,
      checkpoints,
      log,
      faults,
      purger: new ProjectionPurger({ clock: runtime.clock, checkpoints, faults }),
      resources: createResources(runtime.clock, options.heapBytes ?? getHeapLimitBytes()),
      deletions: new DeletionLog(ledger, runtime),
      externalCopies,
      peers: new PeerMonitor(runtime, controllerId),
      recentClients: new RecentClients(runtime),
      ledPools: new Set(),
      tryAcquireHandover: () => this.#tryAcquireHandover(),
      waitForLoadSlot: () => (this.#lastLoadSlot = this.#lastLoadSlot.then(() => yieldToEventLoop(runtime.clock))),
      sendProbe: (subject, probe, onNoResponders) => this.#sendProbe(subject, probe, onNoResponders),
    };
    externalCopies?.addHooks(this.#context.resources.maintenance);
    this.#context.resources.maintenance.removalHooks.push(createPurgeHook(controllerId, checkpoints));
  }

  /** Resolves once every pool in the ledger is led, by this controller or by another. */
  static async start(options: ControllerOptions): Promise<Controller> {
    const pools = await options.ledger.listPools();
    const controller = new Controller(options);
    await controller.#context.deletions.syncUnlessCorrupt();
    pools.push(...controller.#context.deletions.listUnfinishedPools());
    controller.#subscribe();
    await Promise.all([
      options.runtime.transport.flush(),
      ...pools.map((pool) => controller.#getOrCreateHost(pool).ready),
    ]);
    return controller;
  }

  get id(): string {
    return this.#context.controllerId;
  }

  get faults(): FaultRegistry {
    return this.#context.faults;
  }

  get memory(): MemoryBudget {
    return this.#context.resources.memory;
  }

  getRoles(): Map<string, PoolRole> {
    return new Map([...this.#hosts].map(([pool, host]) => [pool, host.role]));
  }

  listPoolStatuses(): PoolStatus[] {
    return [...this.#hosts.values()].map((host) => host.status);
  }

  pingBroker(timeoutMs: number): Promise<boolean> {
    return pingBroker(this.#context.runtime, timeoutMs);
  }

  async createReport(): Promise<ControllerReport> {
    const { controllerId, ledPools } = this.#context;
    const ledgerProblem = await this.probeLedger();
    const hosts = [...this.#hosts.values()];
    const problem = ledgerProblem ?? hosts.find((host) => host.problem)?.problem;
    const follows = hosts.filter((host) => host.role === "standby").length;
    const health = summarizeFaults(this.faults.listFaults(), problem);
    return { controllerId, host: hostname(), leads: ledPools.size, follows, ...health };
  }

  /** Resolves with the cause if the ledger does not respond. */
  async probeLedger(): Promise<string | undefined> {
    const pendingPools = this.#listPools();
    if (!(await waitWithTimeout(this.#context.runtime.clock, LEDGER_PROBE_TIMEOUT_MS, pendingPools)))
      return `the ledger did not respond within ${LEDGER_PROBE_TIMEOUT_MS} ms`;
    const pools = await pendingPools;
    return pools instanceof Rejection ? pools.message : undefined;
  }

  /** Finishes the commits in progress, and tells the standbys to take over immediately. */
  async close(): Promise<void> {
    for (const cancel of this.#subscriptions.splice(0)) cancel();
    await Promise.all([...this.#hosts.values()].map((host) => host.close()));
    this.#context.resources.scans.stop();
  }

  #subscribe(): void {
    const { transport } = this.#context.runtime;
    this.#subscriptions.push(
      this.#context.peers.subscribe(),
      transport.subscribe(`${this.#inbox}.*`, ({ subject, isNoResponders }) => {
        if (isNoResponders) this.#noRespondersCallbacks.get(subject.slice(this.#inbox.length + 1))?.();
      }),
      transport.subscribe(LEADER_HEARTBEAT_SUBJECTS, (message) => {
        const [pool, heartbeat] = [parsePoolName(message.subject), parseLeaderHeartbeat(message)];
        if (heartbeat === undefined || !POOL_NAME.test(pool)) return;
        this.#getOrCreateHost(pool).handleLeaderHeartbeat(heartbeat);
        this.#context.purger.startPurgeIfDue(pool);
        this.#context.purger.startRetentionPurgeIfDue(pool);
      }),
      transport.subscribe(getPurgeSubject("*"), (message) => this.#answerPurgeProbe(message)),
      ...REQUEST_SUBJECTS.map((subject) => transport.subscribe(subject, (message) => this.#routeRequest(message))),
      transport.subscribe(POOLS_SUBJECT, (message) => void this.#sendReply(message, this.#listPools())),
      transport.subscribe(CONTROLLER_LIST_SUBJECT, (message) => void this.#sendReply(message, this.createReport())),
      watchBrokerConnection(this.#context, () => {
        for (const host of this.#hosts.values()) host.handleReconnect();
      }),
    );
  }

  #routeRequest(message: Message): void {
    const pool = parsePoolName(message.subject);
    if (this.#hosts.has(pool) || POOL_NAME.test(pool)) return this.#getOrCreateHost(pool).receive(message);
    const rejection = new Rejection("invalid_request", `pool: ${POOL_NAME_RULE}`);
    RequestBatch.open(this.#context.runtime.transport, message, this.unknownPoolCounters)?.rejectRemaining(rejection);
  }

  #answerPurgeProbe(message: Message): void {
    const { runtime, controllerId, purger } = this.#context;
    const pool = parsePoolName(message.subject);
    if (!POOL_NAME.test(pool)) return;
    const host = this.#hosts.get(pool);
    const isLoading = host !== undefined && host.problem === undefined;
    answerPurgeProbe(runtime.transport, controllerId, message, (range) => purger.pollPurge(pool, range, isLoading));
  }

  #getOrCreateHost(pool: string): PoolHost {
    return this.#hosts.getOrInsertComputed(pool, () => new PoolHost(this.#context, pool, () => this.#removeHost(pool)));
  }

  #removeHost(pool: string): void {
    const { rejections } = this.#hosts.get(pool)!.counters;
    for (const [code, count] of rejections) this.unknownPoolCounters.recordRejection(code, count);
    this.#hosts.delete(pool);
    this.#context.purger.removePool(pool);
    this.#noRespondersCallbacks.delete(pool);
  }

  #listPools(): Promise<{ pools: string[] } | Rejection> {
    return this.#context.ledger.listPools().then((pools) => ({ pools }), toRejection);
  }

  async #sendReply(message: Message, result: Promise<unknown>): Promise<void> {
    const json = serializeReply(getCorrelationId(parseMessage(message)), await result);
    if (message.reply !== "") this.#context.runtime.transport.publish(message.reply, json);
  }

  #sendProbe(subject: string, probe: LeaderProbe, onNoResponders?: () => void): void {
    const pool = parsePoolName(subject);
    if (onNoResponders !== undefined) this.#noRespondersCallbacks.set(pool, onNoResponders);
    this.#context.runtime.transport.publish(subject, JSON.stringify(probe), onNoResponders && `${this.#inbox}.${pool}`);
  }

  #tryAcquireHandover(): boolean {
    const now = this.#context.runtime.clock.monotonicMs();
    if (now < this.#nextHandoverAt) return false;
    this.#nextHandoverAt = now + HANDOVER_INTERVAL_MS;
    return true;
  }
}
