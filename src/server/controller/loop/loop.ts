// A leader's loop over one pool; `#runIteration` is its core. No reply or push is sent before the events that it reflects
// are durable. The next commit is decided during an append, so the state is up to two commits ahead of the ledger. If an
// append fails, `run` throws and the state is discarded with the loop.
import { InvariantError } from "../../../../projections/invariant.ts";
import { assignContainers } from "../../../domain/commands/containers.ts";
import { applyPendingTransitions, expireLeases, expireProcess } from "../../../domain/commands/pending-transitions.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import { yieldToEventLoop } from "../../../platform/clock.ts";
import { DeadlineTimer } from "../../../platform/deadline-timer.ts";
import { toError } from "../../../protocol/errors.ts";
import type { Rejection } from "../../../protocol/errors.ts";
import { operations } from "../../../protocol/operations.ts";
import { isSameHead, LedgerConflictError, toHead } from "../../../storage/ledger/ledger.ts";
import type { Head } from "../../../storage/ledger/ledger.ts";
import { DeliveryLimits } from "../commit/delivery-limits.ts";
import { FailureDetector } from "../commit/failure-detector.ts";
import { PendingCommit } from "../commit/pending-commit.ts";
import type { MaintenanceOptions } from "../maintenance/context.ts";
import { MaintenanceRunner } from "../maintenance/runner.ts";
import { CheckpointWaiters } from "../reads/checkpoint-waiters.ts";
import { LongPolls } from "../reads/long-polls.ts";
import { Dispatcher, NOT_LEADER } from "../requests/dispatcher.ts";
import type { RequestBatch } from "../requests/request-batch.ts";
import { toRejection } from "../resources/faults.ts";
import type { PoolCounters } from "../resources/pool-counters.ts";
import { inspectCommands, needsInspection } from "./arrival.ts";
import { GroupCommitDelay } from "./group-commit-delay.ts";
import { InternalCommands } from "./internal-commands.ts";
import { assertPositions } from "./positions.ts";
import { Responder } from "./responder.ts";
import type { ResponderOptions } from "./responder.ts";

const CHECKPOINT_INTERVAL_MS = 2_000;
/** Heartbeats are aligned to this many slots per interval, so that a controller's pools share head checks. */
const HEARTBEAT_SLOTS = 16;

export interface LoopOptions extends ResponderOptions, MaintenanceOptions {
  readonly counters: PoolCounters;
  /** Returns the pool time. */
  readonly now: () => number;
  readonly ledPools: ReadonlySet<string>;
  /** Called once per leader heartbeat interval, just after the ledger has confirmed that this controller leads. */
  readonly onConfirmed: () => void;
}

/** The state of the current commit. The previous commit's pipelined append can be in flight in any of them. */
type LoopState =
  | { readonly name: "idle"; readonly resume: () => void }
  | { readonly name: "deciding" }
  /** The commit stays open until the previous append, or the group commit delay, has ended. */
  | { readonly name: "blocked"; readonly resume: () => void }
  | { readonly name: "committing" }
  | { readonly name: "stopped" };

const NEXT_STATES: Record<LoopState["name"], readonly LoopState["name"][]> = {
  idle: ["deciding", "stopped"],
  deciding: ["blocked", "committing", "stopped"],
  blocked: ["deciding", "stopped"],
  committing: ["idle", "stopped"],
  stopped: [],
};

export class Loop {
  readonly maintenance: MaintenanceRunner;
  readonly #options: LoopOptions;
  readonly #failureDetector: FailureDetector;
  readonly #longPolls: LongPolls;
  readonly #deliveryLimits: DeliveryLimits;
  readonly #checkpointWaiters: CheckpointWaiters;
  readonly #dispatcher: Dispatcher;
  readonly #responder: Responder;
  readonly #timer: DeadlineTimer;
  readonly #groupCommitDelay = new GroupCommitDelay();
  readonly #internalCommands = new InternalCommands();
  /** The first commit is the election. */
  #state: LoopState = { name: "committing" };
  #sealedHead: Head;
  /** Set until it has succeeded. */
  #pipelinedAppend: Promise<void> | undefined;
  #heartbeatAt = 0;
  #checkpointAt = 0;
  /** The pool time of the last durable iteration. */
  #durableAt = 0;
  #hasOverdueProcesses = false;
  #hasWork = true;
  #isStopRequested = false;

  constructor(options: LoopOptions) {
    const { runtime, ledger, pool, replica, resources, faults } = options;
    const { state } = replica;
    const wake = (): void => this.#wake();
    this.#options = options;
    this.#sealedHead = replica.head;
    this.#timer = new DeadlineTimer(runtime.clock, wake);
    this.#failureDetector = new FailureDetector(state, options.now());
    this.#longPolls = new LongPolls(state, runtime.clock);
    this.#deliveryLimits = new DeliveryLimits(options, wake);
    this.#checkpointWaiters = new CheckpointWaiters(replica, runtime.clock);
    this.maintenance = new MaintenanceRunner({
      ...options,
      scheduler: resources.maintenance,
      wakeLoop: wake,
      execute: (decide) => {
        this.#wake();
        return this.#internalCommands.add(decide);
      },
      waitForCheckpoint: (position) => this.#waitForCheckpoint(position),
    });
    this.#dispatcher = new Dispatcher({
      clock: runtime.clock,
      resources,
      services: {
        failureDetector: this.#failureDetector,
        reportMissingSubmits: (message) => faults.reportFault("submits_missing", message, { pool }),
      },
      context: {
        pool,
        state,
        replica,
        longPolls: this.#longPolls,
        checkpointWaiters: this.#checkpointWaiters,
        maintenance: this.maintenance,
      },
      limits: this.#deliveryLimits,
      onResume: wake,
      ledger,
      rejectRead: (error) => this.#responder.rejectRead(error),
    });
    this.#responder = new Responder(options, this.#deliveryLimits, {
      isDurableUntil: (time) => time <= this.#durableAt,
      waitForCommit: (waitMs) => this.#longPolls.waitForCommit(this.#isStopRequested ? 0 : waitMs),
    });
  }

  receive(requestBatch: RequestBatch): void {
    requestBatch.outbox = this.#responder.outbox;
    const enqueue = (): void => {
      this.#dispatcher.add(requestBatch, this.#options.now());
      this.#wake();
    };
    if (!needsInspection(requestBatch)) return enqueue();

    const { commands } = requestBatch;
    if (commands.length === 0) return;
    const cursorChecks = inspectCommands(commands, this.#failureDetector, this.#options, this.#options.now());
    if (commands.every(({ request }) => request.op === "heartbeat")) {
      this.#dispatcher.addHeartbeat(requestBatch);
      return this.#wake();
    }
    if (cursorChecks.length === 0) return enqueue();
    Promise.all(cursorChecks).then(enqueue, (error) => requestBatch.rejectRemaining(this.#responder.rejectRead(error)));
  }

  recordEcho(sentAt: number): void {
    this.#failureDetector.recordEcho(sentAt, this.#options.now());
    this.#hasOverdueProcesses = this.#failureDetector.listOverdueProcesses().length > 0;
    if (this.#hasOverdueProcesses || this.#getNextExpiryAt() <= this.#options.now()) this.#wake();
  }

  handleReconnect(): void {
    this.#failureDetector.resetDeadlines(this.#options.now());
  }

  /** `run` returns after the current iteration. */
  stop(): void {
    this.#isStopRequested = true;
    this.maintenance.stop();
    this.#wake();
  }

  /** `electionEvents` started this term. Processes are notified of them first. */
  async run(electionEvents: readonly DomainEvent[]): Promise<void> {
    const { runtime, replica, now } = this.#options;
    try {
      this.#responder.sendResponses([], electionEvents, this.#sealedHead, now());
      while (!this.#isStopRequested) {
        await this.#becomeIdle();
        await this.#runIteration();
        if (!replica.needsStaging) continue;
        // Let the transport flush the replies first.
        await yieldToEventLoop(runtime.clock);
        replica.stage();
      }
      await this.#pipelinedAppend;
      assertPositions(replica, this.#sealedHead, "durable");
    } catch (error) {
      await this.#pipelinedAppend?.catch(() => {});
      // After a conflict the new leader replies, and a rejection from this one could overtake that reply.
      if (!(error instanceof LedgerConflictError)) {
        const rejection = toRejection(error);
        this.#responder.outbox.release(rejection);
        this.#dispatcher.close(rejection);
      }
      throw error;
    } finally {
      this.#becomeStopped();
    }
  }

  /** Decide, append, then reply. A reply before the append could tell a member of a lease that a crash then forgets. */
  async #runIteration(): Promise<void> {
    const pendingCommit = await this.#decideCommit();
    const { events, now } = pendingCommit;
    const isHeartbeatDue = this.#advanceHeartbeatTime(now);
    const isPipelined = events.length > 0 && !isHeartbeatDue && !this.#needsDurableState(now);

    const append = events.length > 0 ? this.#appendCommit(pendingCommit) : this.#checkHead(now, isHeartbeatDue);
    this.#internalCommands.resolveAfter(append);
    if (isPipelined) this.#bufferResponsesUntil(append);
    else await append;

    assertPositions(this.#options.replica, this.#sealedHead, isPipelined ? "sealed" : "durable");
    this.#responder.sendResponses(this.#dispatcher.takeDecided(), events, this.#sealedHead, now);
    if (isHeartbeatDue) this.#options.onConfirmed();
    this.maintenance.poll(now);
    if (!isPipelined) await this.#saveCheckpointIfDue(now);
  }

  /** Keeps adding to one commit until it can be appended. */
  async #decideCommit(): Promise<PendingCommit> {
    const { runtime, replica, resources, now } = this.#options;
    const { clock, random } = runtime;
    const commit = new PendingCommit(replica.state, this.#sealedHead, now(), clock.wallMs(), random, resources.memory);
    commit.heartbeats = this.#failureDetector;
    commit.maxPageBytes = this.#deliveryLimits.maxPageBytes;
    this.#fillCommit(commit);
    while (this.#pipelinedAppend !== undefined || this.#shouldDelayCommit(commit)) {
      await this.#becomeBlocked();
      commit.advanceTo(now());
      this.#fillCommit(commit);
    }
    this.#hasWork = !commit.hasSpace || this.#internalCommands.hasQueued;
    this.#transitionTo({ name: "committing" });
    return commit;
  }

  #fillCommit(commit: PendingCommit): void {
    this.#internalCommands.fillCommit(commit);
    if (this.#failureDetector.isReachable(commit.now)) {
      if (this.#hasOverdueProcesses) {
        // Listed again, because a heartbeat may have arrived since the echo.
        const overdue = this.#failureDetector.listOverdueProcesses();
        this.#hasOverdueProcesses = overdue.filter((process) => !expireProcess(commit, process)).length > 0;
      }
      expireLeases(commit, this.#failureDetector.reachableSince);
    }
    this.#deliveryLimits.failOversizedLeases(commit);
    const previousCount = this.#dispatcher.decided.length;
    this.#dispatcher.fillCommit(commit);
    const arrivalCount = this.#dispatcher.decided.length - previousCount;
    this.#groupCommitDelay.recordArrivals(arrivalCount, this.#options.runtime.clock.monotonicMs());
    if (applyPendingTransitions(commit)) assignContainers(commit);
  }

  /** Schedules the timer if it returns true. */
  #shouldDelayCommit({ events, hasSpace }: PendingCommit): boolean {
    const delayMs = this.#groupCommitDelay.getDelayMs(this.#options.runtime.clock.monotonicMs());
    const now = this.#options.now();
    if (delayMs === 0 || events.length === 0 || !hasSpace || this.#dispatcher.nextRequestAt <= now) return false;
    this.#timer.scheduleBy(now + delayMs, now);
    return true;
  }

  /** Returns whether a leader heartbeat is due now. */
  #advanceHeartbeatTime(now: number): boolean {
    const isDue = now >= this.#heartbeatAt;
    const intervalMs = this.#failureDetector.leaderHeartbeatMs;
    const offsetMs = Math.floor(this.#options.runtime.clock.monotonicMs() % (intervalMs / HEARTBEAT_SLOTS));
    // A reduced `memberTimeoutMs` shortens the interval, and must not wait for the end of the longer one.
    this.#heartbeatAt = Math.min(isDue ? Infinity : this.#heartbeatAt, now + intervalMs - offsetMs);
    return isDue;
  }

  /** Whether a checkpoint or a deferred result needs the state and the ledger at the same position. */
  #needsDurableState(now: number): boolean {
    const { replica } = this.#options;
    if (now >= this.#checkpointAt || replica.isSaveDue || this.#checkpointWaiters.delayMs === 0) return true;
    const { decided } = this.#dispatcher;
    return decided.some(({ op, result }) => typeof result === "function" && operations[op].consistency !== "memory");
  }

  async #appendCommit({ builder, events, now }: PendingCommit): Promise<void> {
    const { runtime, ledger, pool, replica, counters } = this.#options;
    const commit = builder.seal();
    const sealedAt = runtime.clock.monotonicMs();
    const commandCount = this.#dispatcher.decided.length;
    this.#sealedHead = toHead(commit);
    await ledger.append(pool, commit);
    const appendedAt = runtime.clock.monotonicMs();
    counters.recordCommit(events, appendedAt - sealedAt);
    this.#groupCommitDelay.recordAppend(commandCount, appendedAt - sealedAt, appendedAt);
    replica.advance(commit);
    this.#durableAt = now;
    this.#longPolls.notifyAppend();
  }

  /** Replaces an empty append. Without it, a deposed leader would confirm leases that its successor has reassigned. */
  async #checkHead(now: number, isHeartbeatDue: boolean): Promise<void> {
    const { ledger, pool } = this.#options;
    const hasMessages = isHeartbeatDue || this.#dispatcher.decided.length > 0 || this.#internalCommands.hasDecided;
    const head = this.#sealedHead;
    if (hasMessages && !isSameHead(await ledger.readHead(pool), head)) throw new LedgerConflictError(pool, head);
    this.#durableAt = now;
  }

  /** Results are still serialized immediately, while the state matches their commit. */
  #bufferResponsesUntil(append: Promise<void>): void {
    const { outbox } = this.#responder;
    outbox.hold();
    this.#pipelinedAppend = append.then(() => {
      this.#pipelinedAppend = undefined;
      outbox.release();
    });
    // The next iteration observes the failure.
    this.#pipelinedAppend.catch(() => this.#wake());
  }

  async #saveCheckpointIfDue(now: number): Promise<void> {
    const { replica, ledPools } = this.#options;
    // Let the transport flush the replies first.
    await Promise.resolve();
    this.#checkpointWaiters.advance();
    if (now < this.#checkpointAt) return replica.saveIfDue();
    this.#checkpointAt = now + CHECKPOINT_INTERVAL_MS;
    this.#responder.feed.published.clear();
    this.#dispatcher.evictExpired(now);
    replica.saveSoon(ledPools.size);
  }

  async #waitForCheckpoint(position: number): Promise<void> {
    if (this.#options.replica.store.head.position >= position) return;
    if (this.#isStopRequested) throw toError(NOT_LEADER);
    this.#wake();
    const rejection = await new Promise((resume) => this.#checkpointWaiters.waitFor(position).start(resume));
    if (rejection !== undefined) throw toError(rejection as Rejection);
  }

  #getNextExpiryAt(): number {
    return this.#options.replica.state.leases.byExpiry.first()?.expiresAt ?? Infinity;
  }

  /** Resolves when there is work. */
  #becomeIdle(): Promise<void> {
    const now = this.#options.now();
    const workAt = Math.min(
      this.#heartbeatAt,
      this.#failureDetector.isReachable(now) ? this.#getNextExpiryAt() : Infinity,
      this.#dispatcher.nextRequestAt,
      this.#dispatcher.getNextDueAt(now),
      now + this.#checkpointWaiters.delayMs,
    );
    if (workAt > now) this.#timer.scheduleBy(workAt, now);
    return new Promise((resume) => {
      this.#transitionTo({ name: "idle", resume });
      if (this.#hasWork || workAt <= now) this.#wake();
    });
  }

  /** Resolves when the pipelined append has ended, or there is more work. */
  async #becomeBlocked(): Promise<void> {
    const woken = new Promise<void>((resume) => this.#transitionTo({ name: "blocked", resume }));
    await Promise.race([this.#pipelinedAppend ?? woken, woken]);
    if (this.#state.name === "blocked") this.#transitionTo({ name: "deciding" });
    // Let the transport flush the released messages first.
    await Promise.resolve();
  }

  #wake(): void {
    this.#hasWork = true;
    if (this.#state.name !== "idle" && this.#state.name !== "blocked") return;
    // Deferred, so that all input that has already arrived joins the commit.
    this.#options.runtime.clock.defer(this.#state.resume);
    this.#transitionTo({ name: "deciding" });
  }

  #becomeStopped(): void {
    this.#transitionTo({ name: "stopped" });
    this.#isStopRequested = true;
    this.#timer.stop();
    this.maintenance.stop();
    this.#internalCommands.close();
    this.#longPolls.rejectAll(NOT_LEADER);
    this.#checkpointWaiters.rejectAll(NOT_LEADER);
    this.#dispatcher.close();
  }

  #transitionTo(next: LoopState): void {
    const { name } = this.#state;
    if (!NEXT_STATES[name].includes(next.name)) throw new InvariantError(`the loop went from ${name} to ${next.name}`);
    this.#state = next;
  }
}
