// The processes of one spec in one role: how many there are, and when the next may start.
//
//   running → (crash before any lease) → backing_off → running → … → (crash loop) → quarantined → one probe process → …
import type { Logger } from "pino";
import type { Pool } from "../client/pool.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import type { Demand, MemberInfo } from "../../protocol/results.ts";
import { getBackoffMs, waitWithTimeout, systemClock as clock } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import { Child } from "./child.ts";
import type { ChildState } from "./child.ts";
import type { Capabilities, LaunchConfig, Role } from "./messages.ts";
import type { PoolMonitor } from "./pool-monitor.ts";
import { computeScaleUpCount, countWaiting } from "./scaling.ts";

/** How long `start` waits for the first process to exit when it is not needed. */
const PROBE_EXIT_TIMEOUT_MS = 2_000;

export interface FleetStatus {
  readonly pool: string;
  readonly poolKey: string | null;
  readonly role: Role | null;
  readonly state: "running" | "backing_off" | "quarantined";
  /** The number of consecutive crashes. `error` is the cause of the last. */
  readonly crashes: number;
  readonly error: string | null;
  readonly processes: readonly { memberId: string; pid: number | undefined; state: ChildState }[];
}

export class Fleet {
  /** Bound to this fleet's pool key. */
  readonly pool: Pool;
  readonly #launch: LaunchConfig;
  readonly #monitor: PoolMonitor;
  readonly #log: Logger;
  readonly #children = new Set<Child>();
  readonly #exitHandlers = new Set<Promise<void>>();
  #capabilities: Capabilities | undefined;
  #state: FleetStatus["state"] = "running";
  #crashCount = 0;
  #lastCrash: { readonly at: number; readonly error: LeaseholdError } | undefined;
  #cancelBackoff: Cancel | undefined;
  #isClosed = false;
  /** The processes that the last poll called for, and that a backoff or `max` kept from starting. */
  #deferredCount = 0;

  constructor(pool: Pool, launch: LaunchConfig, monitor: PoolMonitor, log: Logger) {
    this.pool = pool;
    this.#launch = launch;
    this.#monitor = monitor;
    this.#log = log.child({ pool: launch.pool, poolKey: launch.poolKey });
    monitor.add(this);
  }

  /** Starts one process first, even if `min` is 0, so that an invalid module or key fails now and is not retried. */
  async start(): Promise<Capabilities> {
    const first = this.#isClosed ? undefined : this.#spawnChild();
    if (first === undefined || !(await first.ready)) {
      throw (await first?.exited) ?? new LeaseholdError("closed", "the process was stopped before it was ready");
    }
    const capabilities = (this.#capabilities = first.capabilities!);
    const { min } = this.#launch.settings;
    if (min === 0 && countWaiting(capabilities, (await this.fetchDemand())!) === 0) await this.#stopIfUnused(first);
    this.#scaleUp();
    await Promise.all([...this.#children].map(({ ready }) => ready));
    return capabilities;
  }

  /** The number of processes that should be starting or ready. */
  get targetSize(): number {
    const { min, max } = this.#launch.settings;
    return this.#isClosed ? 0 : Math.min(max, Math.max(min, this.#listActiveChildren().length + this.#deferredCount));
  }

  get maxSize(): number {
    return this.#launch.settings.max;
  }

  getStatus(): FleetStatus {
    return {
      pool: this.pool.name,
      poolKey: this.#launch.poolKey ?? null,
      role: this.#capabilities?.role ?? null,
      state: this.#state,
      crashes: this.#crashCount,
      error: this.#crashCount === 0 ? null : this.#lastCrash!.error.message,
      processes: [...this.#children].map(({ processId, pid, state }) => ({ memberId: processId, pid, state })),
    };
  }

  /** The work that this fleet's processes could take. Undefined until the first process has registered. */
  async fetchDemand(): Promise<Demand | undefined> {
    if (this.#capabilities === undefined) return undefined;
    const { role, pipelines } = this.#capabilities;
    return this.pool.demand(role === "member" ? { pipelines } : {});
  }

  /** Applies the result of one poll. `members` is keyed by process id. */
  reconcile(members: ReadonlyMap<string, readonly MemberInfo[]>, demand: Demand | undefined): void {
    for (const child of this.#children) {
      child.applyMemberStatus(members.get(child.processId) ?? []);
      if (child.isStable && this.#isSinceLastCrash(child)) this.#crashCount = 0;
    }
    if (this.#capabilities === undefined || demand === undefined) return;
    const { settings } = this.#launch;
    const active = this.#listActiveChildren();
    // `demand` still includes the work that a starting process will take.
    if (active.some(({ state }) => state === "starting")) return;
    this.#deferredCount = computeScaleUpCount(settings, this.#capabilities, demand, active.length);
    this.#scaleUp(this.#deferredCount);
    if (countWaiting(this.#capabilities, demand) > 0) return;
    const idle = active.filter(({ isIdle, idleMs }) => isIdle && idleMs >= settings.idleMs);
    for (const child of idle.slice(0, Math.max(0, active.length - settings.min))) child.drain("idle");
  }

  async close(reason: string): Promise<void> {
    this.#isClosed = true;
    this.#cancelBackoff?.();
    for (const child of this.#children) child.drain(reason, this.#launch.settings.shutdownDeadlineMs);
    await Promise.all(this.#exitHandlers);
    this.#monitor.remove(this);
  }

  async #stopIfUnused(first: Child): Promise<void> {
    if (first.hasLeased) return;
    first.drain("idle");
    await waitWithTimeout(clock, PROBE_EXIT_TIMEOUT_MS, first.exited);
  }

  #listActiveChildren(): Child[] {
    return [...this.#children].filter(({ state }) => state !== "draining");
  }

  #isSinceLastCrash({ startedAt }: Child): boolean {
    return startedAt >= (this.#lastCrash?.at ?? -Infinity);
  }

  /** Starts `requestedCount` processes, or more if needed to reach `min`. */
  #scaleUp(requestedCount = 0): void {
    if (this.#isClosed || this.#capabilities === undefined || this.#state !== "running") return;
    const { min, max, quarantineAfter } = this.#launch.settings;
    let count = Math.min(Math.max(requestedCount, min - this.#listActiveChildren().length), max - this.#children.size);
    if (this.#crashCount >= quarantineAfter) {
      count = this.#listActiveChildren().some((child) => this.#isSinceLastCrash(child)) ? 0 : Math.min(count, 1);
    }
    try {
      for (; count > 0; count -= 1) this.#spawnChild();
    } catch (cause) {
      // `fork` throws when the machine is out of memory.
      this.#monitor.counters.crashCount += 1;
      this.#recordCrash(new LeaseholdError("closed", `no process could be started: ${(cause as Error).message}`));
    }
  }

  #spawnChild(): Child {
    const child = new Child(this.#launch, this.#log);
    this.#children.add(child);
    this.#deferredCount = Math.max(0, this.#deferredCount - 1);
    this.#monitor.counters.startCount += 1;
    // Each process loads the module again, and a deploy may have changed its pipelines.
    void child.ready.then((isReady) => isReady && (this.#capabilities &&= child.capabilities));
    const exitHandler = child.exited.then(async (error) => {
      this.#children.delete(child);
      this.#monitor.counters.recordExit(child, error !== undefined);
      // Processes that started together and crash together count as one crash.
      if (error?.code === "pool_deleted" && this.#capabilities !== undefined && !this.#isClosed)
        this.#monitor.onPoolDeleted();
      if (error !== undefined && this.#isSinceLastCrash(child)) {
        // The module starts correctly if it got a lease. The controller delays the tenant whose work crashes it.
        if (child.hasLeased) this.#crashCount = 0;
        else this.#recordCrash(error, child);
      }
      this.#scaleUp();
      if (child.capabilities !== undefined) await this.#monitor.reportExit(child.processId, error && child.crash);
      this.#exitHandlers.delete(exitHandler);
    });
    this.#exitHandlers.add(exitHandler);
    return child;
  }

  #recordCrash(error: LeaseholdError, child?: Child): void {
    if (this.#isClosed || this.#capabilities === undefined) return;
    const { restartBackoffMs, quarantineAfter, quarantineMs } = this.#launch.settings;
    // An outage causes no quarantine, which would keep every tenant waiting after the outage has ended.
    const isOutage = error.code === "unavailable";
    this.#lastCrash = { at: clock.monotonicMs(), error };
    this.#crashCount = child?.isStable ? 1 : Math.min(this.#crashCount + 1, isOutage ? quarantineAfter - 1 : Infinity);
    const isLoop = this.#crashCount >= quarantineAfter;
    const pauseMs = isLoop ? quarantineMs : getBackoffMs(this.#crashCount, restartBackoffMs, quarantineMs);
    const logFields = { crashes: this.#crashCount, pauseMs, reason: error.message };
    if (isLoop) this.#log.error(logFields, "crash loop: quarantined");
    else this.#log.warn(logFields, "backing off before the next start");
    this.#state = isLoop ? "quarantined" : "backing_off";
    this.#cancelBackoff = clock.setTimer(pauseMs, () => {
      this.#state = "running";
      this.#scaleUp();
    });
  }
}
