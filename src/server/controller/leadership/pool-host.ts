// The lifecycle of one pool on one controller: load, follow, get elected, lead. After a conflict or a fault it discards
// its state and loads again. It ends if the pool does not exist, and halts if continuing could corrupt the pool.
// A recorded deletion interrupts every state.
import { once } from "node:events";
import type { Logger } from "pino";
import type { PoolState } from "../../../../projections/pool-state.ts";
import { closeInBackground, saveInBackground } from "../../../storage/checkpoints/closing.ts";
import { Replica, StoreRebuiltError } from "../../../storage/checkpoints/replica.ts";
import { CheckpointStore, isCorruptStoreError } from "../../../storage/checkpoints/store.ts";
import { deleteProjectionFiles } from "../../../storage/deletions/projection-files.ts";
import { checkNotImporting } from "../../../storage/ledger/importing.ts";
import { LedgerConflictError } from "../../../storage/ledger/ledger.ts";
import { hasHistory } from "../../../storage/ledger/lookups.ts";
import { PoolCounters } from "../resources/pool-counters.ts";
import { LeaseholdError, Rejection } from "../../../protocol/errors.ts";
import { getLeaderSubject } from "../../../protocol/subjects.ts";
import { getBackoffMs, sleep } from "../../../platform/clock.ts";
import type { Cancel } from "../../../platform/clock.ts";
import type { Message } from "../../../platform/transport.ts";
import { parseLeaderProbe, SplitBrainError } from "./leader-heartbeat.ts";
import type { LeaderHeartbeat } from "./leader-heartbeat.ts";
import type { HostContext } from "./host-context.ts";
import { RequestBatch } from "../requests/request-batch.ts";
import { DeletionRouter } from "../deletion/deletion-router.ts";
import { DeletionWatcher } from "../deletion/deletion-watcher.ts";
import { PoolDeleter } from "../deletion/pool-deleter.ts";
import { FAULT_KINDS, isPermanentError, toRejection } from "../resources/faults.ts";
import type { Loop } from "../loop/loop.ts";
import { rejectUnlessCreatingPool } from "../requests/missing-pool.ts";
import { getTerm } from "./host-state.ts";
import type { HostState } from "./host-state.ts";
import { RequestBuffer } from "./request-buffer.ts";
import { Standby } from "./standby.ts";
import { Term } from "./term.ts";

const FIRST_RETRY_MS = 50;
const MAX_RETRY_MS = 2_000;
/** A fault this long after the previous one resets the backoff. */
const BACKOFF_RESET_MS = 10_000;

export type PoolRole = "loading" | "standby" | "leader" | "faulted" | "halted";

/** A snapshot of one pool's status on this controller. */
export interface PoolStatus {
  readonly pool: string;
  readonly role: PoolRole;
  readonly counters: PoolCounters;
  /** The last known position of the ledger, and the positions of the projections in memory and on disk. */
  readonly progress: { readonly ledger: number; readonly memory: number; readonly disk: number } | undefined;
  /** Set on the leader. `state` may include events that are not in the ledger yet. */
  readonly leading: { readonly state: PoolState; readonly now: number } | undefined;
}

export class PoolHost {
  readonly counters = new PoolCounters();
  /** Resolves once the host leads, follows a leader, or has failed. */
  readonly ready: Promise<void>;
  readonly #ended: Promise<void>;
  readonly #context: HostContext;
  readonly #pool: string;
  readonly #log: Logger;
  readonly #deleter: PoolDeleter;
  readonly #deletionRouter: DeletionRouter;
  readonly #deletionWatcher: DeletionWatcher;
  /** Its requests are dropped if another leader appears, which may have executed them. */
  readonly #buffer: RequestBuffer;
  readonly #ready = Promise.withResolvers<void>();
  readonly #closing = new AbortController();
  readonly #onPoolNotFound: () => void;
  #state: HostState = { name: "loading" };
  #standby: Standby;
  /** Ends the current cycle, and the wait after it. */
  #interruption = new AbortController();
  #replica: Replica | undefined;
  /**
   * Cancels the subscription to probes. It stays open while a rebuilt store loads, or standbys would start an election.
   */
  #cancelProbeSubscription: Cancel | undefined;
  /** The last logged fault message, so that a fault that recurs on every retry is logged once. */
  #lastLoggedMessage: string | undefined;

  constructor(context: HostContext, pool: string, onPoolNotFound: () => void) {
    this.#context = context;
    this.#pool = pool;
    this.#onPoolNotFound = onPoolNotFound;
    this.#buffer = new RequestBuffer(context.resources.requestQuota);
    this.#deletionWatcher = new DeletionWatcher(context, pool);
    this.#log = context.log.child({ pool });
    this.#standby = new Standby(context, pool);
    this.#deleter = new PoolDeleter(context, pool);
    this.#deletionRouter = new DeletionRouter({
      context,
      pool,
      deleter: this.#deleter,
      getEpoch: () => getTerm(this.#state)?.epoch,
      onRecorded: () => this.#interruptIfDeleted(),
    });
    this.ready = this.#ready.promise;
    this.#ended = this.#run().finally(() => {
      this.#unsubscribeFromProbes();
      this.#buffer.close();
      this.#ready.resolve();
    });
  }

  get role(): PoolRole {
    const { name } = this.#state;
    return name === "reloading" ? "leader" : name === "deleting" ? "loading" : name;
  }

  /** The fault that keeps the host from leading or following. */
  get problem(): string | undefined {
    return "fault" in this.#state ? this.#state.fault.message : undefined;
  }

  get status(): PoolStatus {
    const replica = this.#replica;
    const progress = replica && {
      ledger: Math.max(replica.head.position, this.#standby.lastLeaderHeartbeat?.head.position ?? 0),
      memory: replica.head.position,
      disk: replica.store.head.position,
    };
    const leading = this.#state.name === "leader" ? { state: replica!.state, now: this.#state.term.now() } : undefined;
    return { pool: this.#pool, role: this.role, counters: this.counters, progress, leading };
  }

  receive(message: Message): void {
    if (this.#standby.hasOtherLeader) return this.#context.recentClients.recordRequest(this.#pool, message);
    // While another controller deletes the pool, it also answers: this one's view of the deletion may be stale.
    if (this.#state.name === "deleting" && this.#deleter.progress === undefined) return;
    const requestBatch = RequestBatch.open(this.#context.runtime.transport, message, this.counters);
    if (requestBatch !== undefined) this.#routeBatch(requestBatch);
  }

  handleLeaderHeartbeat(heartbeat: LeaderHeartbeat): void {
    if (this.#context.deletions.listDeletions(this.#pool).some(({ epoch }) => epoch === heartbeat.epoch)) return;
    if (this.#state.name === "leader") return this.#state.term.handleLeaderHeartbeat(heartbeat);
    // A leader that names itself as its successor has stopped in order to delete the pool.
    if (heartbeat.successor === heartbeat.controllerId) this.#checkDeletionsSoon();
    if (heartbeat.controllerId === this.#context.controllerId) return;
    this.#buffer.takeAll();
    this.#standby.recordHeartbeat(heartbeat);
    if (this.#state.name === "standby") this.#ready.resolve();
  }

  handleReconnect(): void {
    if (this.#state.name === "leader") this.#state.loop.handleReconnect();
    else this.#standby.handleReconnect();
  }

  close(): Promise<void> {
    this.#closing.abort();
    this.#interruption.abort();
    if (this.#state.name === "leader") this.#state.term.resign(null);
    return this.#ended;
  }

  #routeBatch(requestBatch: RequestBatch): void {
    const { name } = this.#state;
    const isBuffering = name === "loading" || name === "standby" || name === "reloading";
    if (isBuffering || !this.#deletionRouter.tryAnswerCommands(requestBatch, () => this.#deliverBatch(requestBatch)))
      this.#deliverBatch(requestBatch);
  }

  #deliverBatch(requestBatch: RequestBatch): void {
    if (this.#state.name === "leader") {
      if (this.#deletionRouter.tryRejectFormerProcess(requestBatch, this.#replica!.state.settings.ledgerId)) return;
      return this.#state.loop.receive(requestBatch);
    }
    if (this.#state.name === "deleting" && this.#deletionRouter.tryRejectDuringDeletion(requestBatch)) return;
    if ("fault" in this.#state) return requestBatch.rejectRemaining(this.#state.fault);
    this.#buffer.add(requestBatch);
  }

  #checkDeletionsSoon(): void {
    // After a failed read, the next cycle reads the records.
    this.#deletionWatcher.sync().then(
      () => this.#interruptIfDeleted(),
      () => {},
    );
  }

  #interruptIfDeleted(): void {
    if (!this.#deletionWatcher.isDeleted) return;
    this.#interruption.abort();
    if (this.#state.name === "leader") this.#state.term.resign(this.#context.controllerId);
  }

  /** Discards what the host knows of a deleted pool, and waits until that deletion is complete. */
  async #applyDeletions(): Promise<void> {
    const { deletions, checkpoints, faults } = this.#context;
    await this.#deletionWatcher.sync();
    const [isDeleted, deletion] = [this.#deletionWatcher.isDeleted, deletions.findUnfinished(this.#pool)];
    this.#deletionWatcher.reset();
    if (!isDeleted && deletion === undefined) return;
    this.#unsubscribeFromProbes();
    this.#state = { name: "deleting" };
    this.#standby = new Standby(this.#context, this.#pool);
    this.#buffer.takeAll();
    this.#ready.resolve();
    for (const kind of FAULT_KINDS) faults.clearFault(kind, this.#pool);
    await deleteProjectionFiles(checkpoints, this.#pool, false);
    if (deletion !== undefined) await this.#deleter.completeDeletion(deletion, this.#closing.signal);
    if (deletion?.isComplete) this.#log.info({ head: deletion.head }, "the pool was deleted");
    this.#state = { name: "loading" };
  }

  /** Answers the buffered requests to a pool that has no ledger, unless one of them creates it. Returns which. */
  #shouldCreatePool(): boolean {
    this.#buffer.retain((requestBatch) => !this.#deletionRouter.tryAnswerForMissingPool(requestBatch));
    return rejectUnlessCreatingPool(this.#context.runtime, this.#pool, this.#buffer.batches);
  }

  async #run(): Promise<void> {
    const { clock } = this.#context.runtime;
    const { signal } = this.#closing;
    let failureCount = 0;
    let failedAt = -Infinity;
    while (!signal.aborted) {
      this.#interruption = new AbortController();
      const interruption = this.#interruption.signal;
      try {
        await this.#applyDeletions();
        if (signal.aborted || !(await this.#runCycle(interruption))) return;
      } catch (error) {
        // A deletion makes reads fail in many ways. If the records are unreadable too, `error` is the one to report.
        await this.#deletionWatcher.sync().catch(() => {});
        if (
          this.#deletionWatcher.isDeleted ||
          (signal.aborted && (this.#state.name === "deleting" || error === interruption.reason))
        )
          continue;
        if (error instanceof StoreRebuiltError) {
          this.#log.info(error.message);
          continue;
        }
        this.#unsubscribeFromProbes();
        if (error instanceof LedgerConflictError) {
          this.#log.warn("another controller has taken the pool over, or its ledger was restored; loading it again");
          // Either the ledger was restored, or the new leader serves the reads and reports any corruption.
          this.#context.faults.clearFault("ledger_corrupt", this.#pool);
          this.#stepDown();
          continue;
        }
        if (clock.monotonicMs() - failedAt > BACKOFF_RESET_MS) [failureCount, this.#lastLoggedMessage] = [0, undefined];
        if (!this.#becomeFaultedOrHalted(error)) {
          if (!interruption.aborted) await once(interruption, "abort");
          continue;
        }
        failureCount += 1;
        failedAt = clock.monotonicMs();
        await sleep(clock, getBackoffMs(failureCount, FIRST_RETRY_MS, MAX_RETRY_MS), interruption);
      }
    }
  }

  /** Returns whether a retry can succeed. */
  #becomeFaultedOrHalted(error: unknown): boolean {
    const isPermanent = isPermanentError(error) && this.#state.name !== "deleting";
    const rejection = error instanceof LeaseholdError ? new Rejection(error.code, error.message) : toRejection(error);
    const { message } = error as Error;
    if (isPermanent || message !== this.#lastLoggedMessage) {
      this.#lastLoggedMessage = message;
      this.#log.error({ err: error }, isPermanent ? `the pool is not served: ${message}` : message);
    }
    if (error instanceof SplitBrainError) this.#standby.recordHeartbeat(error.heartbeat);
    this.#state = isPermanent
      ? { name: "halted", fault: rejection }
      : { name: "faulted", fault: rejection, term: getTerm(this.#state) };
    for (const requestBatch of this.#buffer.takeAll()) this.#routeBatch(requestBatch);
    this.#ready.resolve();
    return !isPermanent;
  }

  /** One cycle from loading to the end of a term. Returns false if the pool does not exist. */
  async #runCycle(signal: AbortSignal): Promise<boolean> {
    const { ledger, checkpoints, deletions, resources, faults } = this.#context;
    const pool = this.#pool;
    // Captured before the ledger is read: a leader on the same ledger sends heartbeats only after its election is
    // appended.
    const { lastLeaderHeartbeat: heartbeat } = this.#standby;
    await checkNotImporting(ledger, pool);
    if ((await ledger.readHead(pool)).position === 0) {
      // The pool may have been deleted since the records were read.
      await this.#deletionWatcher.sync();
      if (this.#deletionWatcher.isDeleted) return true;
      // In a later cycle, or after a deletion, the heartbeat may predate the emptying of the ledger.
      const isFirstLoad = this.#state.name === "loading" && deletions.listDeletions(pool).length === 0;
      if (heartbeat !== undefined && isFirstLoad) throw new SplitBrainError(pool, heartbeat);
      if (this.#standby.lastLeaderHeartbeat !== heartbeat) return true;
      if (!this.#shouldCreatePool()) {
        this.#onPoolNotFound();
        return false;
      }
    }
    await this.#context.waitForLoadSlot();
    const relocate = (): string => checkpoints.getStorePath(pool);
    const path = relocate();
    const onSaveRecovered = (): void => void faults.clearFault("projections_unsaved", pool);
    onSaveRecovered();
    const replica = await Replica.load({
      ledger,
      ledgerLocation: this.#context.ledgerLocation,
      pool,
      path,
      relocate,
      signal,
      memory: resources.memory,
      report: (kind, message, error) => faults.reportFault(kind, message, { pool, error }),
      onSaveRecovered,
    });
    this.#replica = replica;
    let isCorrupt = false;
    try {
      await this.#context.purger.attachReplica(pool, replica);
      let term = await this.#findResumableTerm(replica);
      if (term === undefined) {
        this.#becomeStandby();
        term = await this.#standby.followUntilElected(replica, signal);
        // The previous leader may have recorded a deletion just before it stopped.
        if (term !== undefined) await this.#deletionWatcher.sync();
      }
      if (term !== undefined && !this.#deletionWatcher.isDeleted) await this.#lead(term, replica);
      return true;
    } catch (error) {
      isCorrupt = isCorruptStoreError(error);
      throw error;
    } finally {
      // After an error in it, the close has still happened, and the cycle's own result is the one to report.
      if (this.#usesThreads) await closeInBackground(replica).catch(() => {});
      else replica.close();
      this.#replica = undefined;
      if (isCorrupt) CheckpointStore.delete(path);
    }
  }

  /** After a local fault, such as a full disk, the term continues unless another controller has been elected since. */
  async #findResumableTerm(replica: Replica): Promise<Term | undefined> {
    const term = getTerm(this.#state);
    if (term === undefined || replica.state.settings.election?.epoch !== term.epoch) return undefined;
    return (await hasHistory(this.#context.ledger, this.#pool, term.head)) ? term : undefined;
  }

  async #lead(term: Term, replica: Replica): Promise<void> {
    try {
      await term.lead(replica, this.counters, (loop) => this.#becomeLeader(term, loop, replica));
    } catch (error) {
      this.#state = { name: "reloading", term };
      throw error;
    }
    this.#stepDown();
    if (this.#deletionWatcher.isDeleted) return;
    this.#log.info("handed the pool over");
    if (this.#usesThreads) await saveInBackground(replica);
    else replica.trySave();
  }

  /** False under a simulated clock, which would advance while the host waits for a thread. */
  get #usesThreads(): boolean {
    return this.#context.ledgerLocation !== undefined;
  }

  #becomeLeader(term: Term, loop: Loop, replica: Replica): void {
    const { runtime, ledPools, recentClients } = this.#context;
    if (this.#standby.hasOtherLeader) this.#buffer.takeAll();
    this.#standby.recordOwnElection();
    this.#state = { name: "leader", term, loop };
    this.#log.info({ position: replica.head.position }, "leading the pool");
    this.#cancelProbeSubscription ??= runtime.transport.subscribe(getLeaderSubject(this.#pool), (message) => {
      const successor = parseLeaderProbe(message)?.successor;
      if (successor === undefined) this.#checkDeletionsSoon();
      if (successor !== undefined && this.#state.name === "leader" && ledPools.size > 1)
        this.#state.term.resign(successor);
    });
    for (const requestBatch of this.#buffer.takeAll()) this.#routeBatch(requestBatch);
    recentClients.announceElection(this.#pool);
    if (this.#closing.signal.aborted) term.resign(null);
    this.#ready.resolve();
  }

  #becomeStandby(): void {
    this.#unsubscribeFromProbes();
    this.#state = { name: "standby" };
  }

  #stepDown(): void {
    this.#becomeStandby();
    this.#standby.recordOtherLeader();
  }

  #unsubscribeFromProbes(): void {
    this.#cancelProbeSubscription?.();
    this.#cancelProbeSubscription = undefined;
  }
}
