// Runs one led pool's maintenance in the background, one job at a time, so that snapshots and removals cannot race. It
// has no timer: the loop polls it after each iteration, and so at least once per leader heartbeat.
import { getBackoffMs } from "../../../platform/clock.ts";
import { LeaseholdError, Rejection } from "../../../protocol/errors.ts";
import type { MaintenanceProgress } from "../../../protocol/results.ts";
import { LedgerConflictError } from "../../../storage/ledger/ledger.ts";
import type { StoreTask } from "../../../storage/ledger/ledger.ts";
import { deleteReplacedSnapshots, executeRemovals } from "../../../storage/removals.ts";
import { isSnapshotDue } from "../../../storage/snapshots/due.ts";
import { toRejection } from "../resources/faults.ts";
import type { PoolCounters } from "../resources/pool-counters.ts";
import type { MaintenanceContext, MaintenancePhase } from "./context.ts";
import {
  deleteExpiredCopies,
  findRemovalTime,
  getAppliedPosition,
  recordRemoval,
  RETENTION_SETTINGS,
} from "./retention-policy.ts";
import type { RetentionSetting } from "./retention-policy.ts";
import { RetentionSchedule } from "./retention-schedule.ts";
import type { MaintenanceScheduler } from "./scheduler.ts";
import { deleteAbandonedSnapshots, takeCheckpointSnapshot } from "./snapshots.ts";

const FIRST_RETRY_MS = 250;
const MAX_RETRY_MS = 30_000;

export interface RunnerOptions extends Omit<MaintenanceContext, "signal" | "beginPhase"> {
  readonly scheduler: MaintenanceScheduler;
  readonly counters: PoolCounters;
  /** Makes the loop call `poll`. */
  readonly wakeLoop: () => void;
}

/** Retention has been applied as of the pool time `asOf`, and the store has been purged. */
export interface Compaction {
  readonly asOf: number;
  readonly manualStep: string | undefined;
}

export class MaintenanceRunner {
  readonly #context: MaintenanceContext;
  readonly #scheduler: MaintenanceScheduler;
  readonly #counters: PoolCounters;
  readonly #wakeLoop: () => void;
  readonly #retentionSchedule: RetentionSchedule;
  readonly #stopping = new AbortController();
  readonly #waiters = new Set<() => void>();
  #isRunning = false;
  #failure: { readonly rejection: Rejection; readonly count: number; readonly retryAt: number } | undefined;
  /** Set at the start of the term, and after a failure. */
  #mayHaveAbandonedSnapshots = true;
  #compactionRequest: { readonly asOf: number } | undefined;
  /** With the pool's settings at its start. */
  #lastCompaction: (Compaction & { readonly settings: object }) | undefined;

  constructor({ scheduler, counters, wakeLoop, ...options }: RunnerOptions) {
    this.#context = { ...options, signal: this.#stopping.signal, beginPhase: (phase) => this.#beginPhase(phase) };
    this.#scheduler = scheduler;
    this.#counters = counters;
    this.#wakeLoop = wakeLoop;
    const { state } = options.replica;
    this.#retentionSchedule = new RetentionSchedule(state);
    // The previous leader may have ended before the purge that follows a trim or an expiry.
    if (getAppliedPosition(state, "contentRetentionMs") > 0) scheduler.purger.recordRemoval();
  }

  /** Undefined between jobs. */
  get progress(): MaintenanceProgress | undefined {
    return this.#counters.maintenanceProgress;
  }

  /** Why the last job failed. It is retried after a backoff. */
  get failure(): Rejection | undefined {
    return this.#failure?.rejection;
  }

  get isStopped(): boolean {
    return this.#stopping.signal.aborted;
  }

  /** Starts a job if one is due. */
  poll(now: number): void {
    if (this.isStopped) return;
    this.#scheduler.purger.poll(this.#context);
    if (this.#isRunning || now < (this.#failure?.retryAt ?? 0)) return;
    const { state, store } = this.#context.replica;
    if (state.retention.pendingRemovals.size > 0) return this.#startJob(() => this.#completeRemovals());
    if (this.#compactionRequest !== undefined) return this.#startJob(() => this.#compact());
    if (isSnapshotDue(state, store.head.position, this.#context.snapshotIntervalEvents))
      return this.#startJob(() => this.#runInSlot(() => takeCheckpointSnapshot(this.#context)));
    const setting = this.#retentionSchedule.findDueSetting(now);
    if (setting !== undefined) return this.#startJob(() => this.#runRetentionPass(setting));
    if (this.#retentionSchedule.isCopyCheckDue(now)) return this.#startJob(() => this.#checkCopies());
    // The failed job may have become unnecessary.
    if (this.#failure !== undefined) this.#clearFailure();
  }

  /** Returns a compaction as of `asOf` or later if one has completed, and otherwise requests one. */
  requestCompaction(asOf: number): Compaction | undefined {
    const last = this.#lastCompaction;
    if (last?.settings === this.#context.replica.state.settings.pool && last.asOf >= asOf) return last;
    if (asOf > (this.#compactionRequest?.asOf ?? -Infinity)) this.#compactionRequest = { asOf };
    return undefined;
  }

  /** Calls `callback` once: when a job or the term ends, or else after `waitMs`. */
  waitForJob(waitMs: number, callback: () => void): void {
    const waiter = (): void => {
      cancel();
      this.#waiters.delete(waiter);
      callback();
    };
    const cancel = this.#context.runtime.clock.setTimer(waitMs, waiter);
    this.#waiters.add(waiter);
  }

  /** Does not wait for the current job, which the next leader repeats. */
  stop(): void {
    this.#stopping.abort();
    this.#counters.maintenanceProgress = undefined;
    this.#clearFailure();
    for (const waiter of this.#waiters) waiter();
  }

  #startJob(job: () => Promise<unknown>): void {
    const { pool } = this.#context;
    this.#isRunning = true;
    this.#beginPhase("waiting");
    this.#scheduler.startJob(pool, async () => {
      try {
        await job();
        this.#clearFailure();
      } catch (error) {
        if (!this.isStopped) this.#recordFailure(error);
      }
      if (this.isStopped) return;
      [this.#isRunning, this.#counters.maintenanceProgress] = [false, undefined];
      for (const waiter of this.#waiters) waiter();
      this.#wakeLoop();
    });
  }

  #recordFailure(error: unknown): void {
    const { pool, now, faults } = this.#context;
    const rejection = error instanceof LeaseholdError ? new Rejection(error.code, error.message) : toRejection(error);
    const count = (this.#failure?.count ?? 0) + 1;
    this.#failure = { rejection, count, retryAt: now() + getBackoffMs(count, FIRST_RETRY_MS, MAX_RETRY_MS) };
    this.#mayHaveAbandonedSnapshots = true;
    // A caller that still waits requests it again.
    this.#compactionRequest = undefined;
    // This leader has been deposed, or its ledger restored. Its loop is about to notice.
    if (error instanceof LedgerConflictError) return;
    const message = `maintenance failed in phase ${this.progress?.phase}, and is retried: ${rejection.message}`;
    faults.reportFault("maintenance_failed", message, { pool, error });
  }

  #clearFailure(): void {
    this.#failure = undefined;
    this.#context.faults.clearFault("maintenance_failed", this.#context.pool);
  }

  #beginPhase(phase: MaintenancePhase): StoreTask {
    const { signal } = this.#stopping;
    signal.throwIfAborted();
    const progress = (this.#counters.maintenanceProgress = { phase, fraction: 0 });
    const { pool, replica } = this.#context;
    return {
      signal,
      recordedAt: { pool, head: replica.head },
      onProgress: (fraction) => (progress.fraction = fraction),
    };
  }

  /** Resolves with the duration of `action`, which excludes the wait for the slot. */
  #runInSlot(action: () => Promise<void>): Promise<number> {
    const context = this.#context;
    this.#beginPhase("waiting");
    return this.#scheduler.slots.run(context.signal, async () => {
      const startedAt = context.now();
      if (this.#mayHaveAbandonedSnapshots) await deleteAbandonedSnapshots(context);
      this.#mayHaveAbandonedSnapshots = false;
      await action();
      const durationMs = context.now() - startedAt;
      this.#counters.maintenanceMs += durationMs;
      return durationMs;
    });
  }

  /** Resolves with the duration of the store calls. */
  async #completeRemovals(): Promise<number> {
    const [context, { preRemovalHooks, removalHooks, purger }] = [this.#context, this.#scheduler];
    // Read through the loop, so that nothing is removed before its record is durable.
    const removals = await context.execute(({ state }) => state.retention.listPendingRemovals());
    if (removals.length === 0) return 0;
    context.beginPhase("replicas");
    for (const hook of preRemovalHooks) await hook(context, removals);
    const durationMs = await this.#runInSlot(() => executeRemovals(context, removals));
    context.beginPhase("replicas");
    for (const hook of removalHooks) await hook(context, removals);
    let manualStep: string | undefined;
    if (removals.some(({ type }) => type === "TenantErased")) {
      purger.recordRemoval();
      manualStep = await purger.purge(context, context.beginPhase("purge"));
    }
    const data = { throughPosition: removals.at(-1)!.position, manualStep };
    await context.execute((commit) => commit.emit({ type: "RemovalCompleted", data }));
    // Only now, because a repeat of the expiry would read it.
    await deleteReplacedSnapshots(context, removals);
    if (removals.some(({ type }) => type !== "TenantErased")) purger.recordRemoval();
    return durationMs;
  }

  async #applyRetention(setting: RetentionSetting, asOf: number, precision: "commit" | "snapshot"): Promise<number> {
    const durationMs = await this.#runInSlot(() => recordRemoval(this.#context, setting, asOf, precision));
    return durationMs + (await this.#completeRemovals());
  }

  async #runRetentionPass(setting: RetentionSetting): Promise<void> {
    const { replica, now } = this.#context;
    const periodMs = replica.state.settings.pool[setting];
    if (periodMs === null) return;
    const dueAt = await findRemovalTime(this.#context, setting, periodMs);
    if (dueAt !== undefined && now() < dueAt) return this.#retentionSchedule.deferPass(setting, periodMs, dueAt);
    const durationMs = await (dueAt === undefined
      ? this.#runInSlot(() => takeCheckpointSnapshot(this.#context, replica.head.position))
      : this.#applyRetention(setting, now(), "snapshot"));
    this.#retentionSchedule.recordPass(setting, periodMs, durationMs, now());
  }

  async #checkCopies(): Promise<void> {
    await deleteExpiredCopies(this.#context);
    this.#retentionSchedule.recordCopyCheck(this.#context.now());
  }

  async #compact(): Promise<void> {
    const context = this.#context;
    const [request, settings] = [this.#compactionRequest!, context.replica.state.settings.pool];
    for (const setting of RETENTION_SETTINGS) await this.#applyRetention(setting, request.asOf, "commit");
    await deleteExpiredCopies(context);
    const manualStep = await this.#scheduler.purger.purge(context, context.beginPhase("purge"));
    await context.waitForCheckpoint(getAppliedPosition(context.replica.state, "contentRetentionMs"));
    await context.purger.purgeExpiredContent(context.pool);
    this.#lastCompaction = { asOf: request.asOf, manualStep, settings };
    if (this.#compactionRequest === request) this.#compactionRequest = undefined;
  }
}
