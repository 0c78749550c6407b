// A worker process, which runs many containers concurrently.
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { ContainerGrant, ContainerInfo } from "../../protocol/results.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { ContainerRun } from "./container-run.ts";
import { ProcessHandle } from "../member/handle.ts";
import type { ProcessSettings } from "../member/handle.ts";
import type { LeaseHandle } from "../member/lease-handle.ts";
import type { ContainerLease } from "../member/lease.ts";
import { reclaimContainer } from "./reclaim.ts";
import { validateFunction, validateTimeout } from "../rpc/arguments.ts";

const DEFAULT_STOP_TIMEOUT_MS = 20_000;

export interface WorkerSettings<Metadata = unknown> extends ProcessSettings<ContainerLease<Metadata>> {
  /** The default is unique. A second process under the same id supersedes the first. */
  readonly workerId?: string | undefined;
  /** Runs until `container.signal` aborts. If it throws before that, it is started again after a backoff. */
  readonly run: (container: ContainerLease<Metadata>) => unknown;
  /** The maximum number of containers. */
  readonly capacity?: number | undefined;
  /** For service discovery. Reported by `members()`, and not used otherwise. */
  readonly index?: number | undefined;
  readonly address?: string | undefined;
  readonly port?: number | undefined;
  /** How long a container may take to stop. After that, the worker stops its heartbeats and closes. Default: 20 s. */
  readonly stopTimeoutMs?: number | undefined;
}

export class Worker extends ProcessHandle {
  readonly workerId: string;
  protected readonly mayLeaveWhileRunning = false;
  readonly #code: WorkerSettings["run"];
  readonly #stopTimeoutMs: number;
  /** By token. */
  readonly #runs = new Map<number, ContainerRun>();
  /** The latest run of each container in this process. The next run waits for it to end. */
  readonly #latestRuns = new Map<string, ContainerRun>();
  /** Grants may arrive in any order, so only a token up to this one can be a delayed duplicate. */
  #highestEndedToken = 0;
  #isStoppingAll = false;

  private constructor(runtime: Runtime, workerId: string, settings: WorkerSettings) {
    const { index, address, port, capacity } = settings;
    validateFunction("run", settings.run);
    const stopTimeoutMs = validateTimeout("stopTimeoutMs", settings.stopTimeoutMs) ?? DEFAULT_STOP_TIMEOUT_MS;
    super(runtime, workerId, settings, {
      registrationFields: { role: "worker", index, address, port, capacity },
      startLease: (grant) => this.#startLease(grant as ContainerGrant),
      stopLease: (token) =>
        this.findLeaseHandle(token)?.abort(new LeaseholdError("interrupted", "the container was changed or removed")),
      recoverFromDeath: async () => {
        for (const leaseHandle of this.listLeaseHandles()) leaseHandle.markLost();
        await this.waitForLeases();
      },
      reclaimLeases: () => this.#reclaimAll(),
    });
    this.workerId = workerId;
    this.#stopTimeoutMs = stopTimeoutMs;
    this.#code = (container) => settings.run(container);
  }

  /** Takes ownership of `runtime.transport`, unless it throws synchronously. Users call `startWorker`. */
  static start(runtime: Runtime, settings: WorkerSettings): Promise<Worker> {
    return new Worker(runtime, settings.workerId ?? `worker-${runtime.random.id()}`, settings).open();
  }

  /**
   * A `dynamic` container runs on this worker and ends with it. Any other is assigned as with `Pool.ensureContainer`.
   */
  ensureContainer(definition: Omit<Fields<"createContainer">, "incarnation">): Promise<ContainerInfo> {
    return this.session.rpcClient.call("createContainer", { ...definition, incarnation: this.session.incarnation });
  }

  /** Drops the registration locally. Containers keep running, and heartbeats stop until `register()`. */
  forget(): void {
    this.session.forget();
  }

  register(): Promise<void> {
    return this.session.register();
  }

  protected *listLeaseHandles(): Generator<LeaseHandle> {
    for (const { leaseHandle } of this.#runs.values()) yield leaseHandle;
  }

  protected findLeaseHandle(token: number): LeaseHandle | undefined {
    return this.#runs.get(token)?.leaseHandle;
  }

  protected get isRunning(): boolean {
    return this.#runs.size > 0;
  }

  protected releaseResources(): undefined {
    for (const run of this.#runs.values()) run.cancelStopTimer?.();
  }

  protected override updateDrain(): void {
    if (this.isDraining && !this.#isStoppingAll) {
      this.#isStoppingAll = true;
      const reason = new LeaseholdError("closed", "this worker is draining, and the container moves to another");
      for (const leaseHandle of this.listLeaseHandles()) leaseHandle.abort(reason);
    }
    super.updateDrain();
  }

  #startLease(grant: ContainerGrant): void {
    const { releases } = this.session;
    const { token } = grant;
    if (this.#runs.has(token)) return;
    const key = JSON.stringify([grant.tenantId, grant.containerId]);
    const previousRun = this.#latestRuns.get(key);
    if (token <= Math.max(this.#highestEndedToken, previousRun?.leaseHandle.token ?? 0) || this.isDraining) {
      // It may be a duplicate of an ended lease. If it is still valid, it is assigned again with a higher token.
      const reason = this.isDraining ? "draining" : "stale";
      if (!releases.listTokens().includes(token)) releases.add({ lease: { token }, outcome: "returned", reason });
      return;
    }
    previousRun?.leaseHandle.markLost();
    const run = new ContainerRun(this.session, grant, this.#code);
    run.leaseHandle.finished = Promise.resolve(previousRun?.leaseHandle.finished).then(() => this.#runToEnd(key, run));
    this.#runs.set(token, run);
    this.#latestRuns.set(key, run);
    run.leaseHandle.signal.addEventListener("abort", () => this.#enforceStopTimeout(run));
  }

  async #runToEnd(key: string, run: ContainerRun): Promise<void> {
    const { releases, runtime } = this.session;
    const { leaseHandle } = run;
    const startedAt = runtime.clock.monotonicMs();
    await run.run();
    run.cancelStopTimer?.();
    this.#runs.delete(leaseHandle.token);
    this.#highestEndedToken = Math.max(this.#highestEndedToken, leaseHandle.token);
    if (this.#latestRuns.get(key) === run) this.#latestRuns.delete(key);
    if (leaseHandle.isLost) return this.updateDrain();
    const workMs = Math.round(runtime.clock.monotonicMs() - startedAt);
    releases.add({ lease: leaseHandle, outcome: "returned", reason: leaseHandle.abortReason?.code, workMs });
  }

  /** Heartbeats must stop if a container ignores its signal, or it could never be reassigned. */
  #enforceStopTimeout(run: ContainerRun): void {
    run.cancelStopTimer = this.session.runtime.clock.setTimer(this.#stopTimeoutMs, () => {
      const message = `container ${quoteValue(run.containerId)} did not stop within ${this.#stopTimeoutMs} ms`;
      void this.shutDown(new LeaseholdError("closed", `${message}; end this process`));
    });
  }

  /** Waits for all reclaims even if one fails, so that a retry does not run concurrently with them. */
  async #reclaimAll(): Promise<void> {
    const live = [...this.#runs.values()].filter(({ leaseHandle }) => !leaseHandle.isLost);
    const results = await Promise.allSettled(live.map((run) => this.#reclaimOne(run)));
    for (const result of results) if (result.status === "rejected") throw result.reason;
  }

  async #reclaimOne(run: ContainerRun): Promise<void> {
    const { leaseHandle, tenantId, containerId } = run;
    const token = await reclaimContainer(this.session, run);
    if (token === null || token === leaseHandle.token) return;
    // The lease may have ended during the reclaim. Its release is paused, and needs the new token too.
    if (this.#runs.delete(leaseHandle.token)) this.#runs.set(token, run);
    else this.#highestEndedToken = Math.max(this.#highestEndedToken, token);
    leaseHandle.token = token;
    this.session.status.emit({ type: "reclaimed", tenantId, containerId, token });
  }
}
