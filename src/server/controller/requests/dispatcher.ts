// Fills a pending commit with due work and queued requests, and charges each to its tenant or sender.
import type { PoolState } from "../../../../projections/pool-state.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { RawJson } from "../../../protocol/json.ts";
import { operations } from "../../../protocol/operations.ts";
import type { OperationName } from "../../../protocol/operations.ts";
import type { Caller } from "../../../protocol/subjects.ts";
import { admitDueWork, getNextDueAt } from "../../../domain/commands/due-work.ts";
import { applyPendingTransitions } from "../../../domain/commands/pending-transitions.ts";
import { ContentNeeded } from "../../../domain/history.ts";
import type { Clock } from "../../../platform/clock.ts";
import { FairRequestQueue } from "./fair-request-queue.ts";
import type { SenderQueue } from "./fair-request-queue.ts";
import { COMMIT_FULL, CONTROLLER_ACTOR } from "../commit/pending-commit.ts";
import type { PendingCommit } from "../commit/pending-commit.ts";
import { CostMeter } from "./cost-meter.ts";
import { OVERLOADED, REPLY_TOO_LARGE } from "./request-batch.ts";
import type { Command, RequestBatch } from "./request-batch.ts";
import { handleCommand } from "./handlers.ts";
import type { Services } from "./handlers.ts";
import { IdempotencyCache } from "./idempotency-cache.ts";
import { ContentReader } from "./content-reader.ts";
import type { ContentReaderOptions } from "./content-reader.ts";
import { Query, PendingResult } from "../reads/query.ts";
import type { QueryContext } from "../reads/query.ts";
import type { Quota } from "../resources/quota.ts";
import type { Resources } from "./resources.ts";
import { SubmitOrder } from "./submit-order.ts";
import { getTenantAccount } from "../resources/time-share.ts";

/** The time budgets of one `fillCommit` call, for requests and for due work. Then the loop reads input and replies. */
const MAX_REQUESTS_MS = 8;
const MAX_DUE_WORK_MS = 3;
/** The time slice of one sender, unless parsing its message took longer. */
const QUANTUM_MS = 1;
/** Reads add no bytes to a commit, so its size alone would not bound an iteration. */
const MAX_COMMANDS_PER_COMMIT = 2_048;
const MAX_REPLY_CHARS_PER_COMMIT = 4 * 1024 * 1024;
/**
 * The SDK retries after this long. A queue with a longer delay rejects new requests, or it would fill with duplicates.
 */
const MAX_QUEUE_DELAY_MS = 500;
/** A sender with fewer queued bytes, and within its time share, is not the cause of its queue's delay. */
const SMALL_QUEUE_BYTES = 1024 * 1024;

const HEARTBEAT_SUFFIX = "\nheartbeat";

export const NOT_LEADER = new Rejection("unavailable", "this controller no longer leads the pool; try again");

/** Does not reference the `Command`, whose parsed content may be large. */
export interface DecidedCommand {
  readonly requestBatch: RequestBatch;
  readonly index: number;
  readonly op: OperationName;
  readonly tenantId: string | undefined;
  /** A `PendingResult` produces no reply yet, but still makes the loop check the ledger's head. */
  readonly result: unknown;
}

export interface DispatcherOptions extends Pick<ContentReaderOptions, "ledger" | "rejectRead"> {
  readonly clock: Clock;
  readonly resources: Resources;
  readonly services: Services;
  readonly context: Omit<QueryContext, "now" | "maxPageBytes">;
  readonly limits: Pick<QueryContext, "maxPageBytes">;
  /** Called when a waiting command can resume. */
  readonly onResume: () => void;
}

function findTenantId({ leases }: PoolState, caller: Caller, command: Command | undefined): string | undefined {
  if (caller.kind === "tenant") return caller.id;
  if (command === undefined) return undefined;
  const { request } = command;
  if ("token" in request) return leases.get(request.token)?.tenantId;
  if ("refs" in request) return request.refs[0]?.tenantId;
  return "tenantId" in request ? request.tenantId : undefined;
}

/**
 * Single-slot members share one account per tenant. Otherwise a tenant would get a share for each member that it holds.
 */
function findLeaseAccount({ members }: PoolState, { key }: SenderQueue, caller: Caller): string | undefined {
  const slots =
    caller.kind === "member" && !key.endsWith(HEARTBEAT_SUFFIX) ? members.getProcess(caller.id)?.slots : undefined;
  const lease = slots?.length === 1 ? slots[0]!.lease : undefined;
  return lease && `leases ${lease.tenantId}`;
}

export class Dispatcher {
  readonly #options: DispatcherOptions;
  readonly #requestQueue = new FairRequestQueue();
  readonly #requestQuota: Quota;
  readonly #idempotencyQuota: Quota;
  readonly #idempotency: IdempotencyCache;
  readonly #submitOrder: SubmitOrder;
  readonly #content: ContentReader;
  #decided: DecidedCommand[] = [];
  #replyChars = 0;
  /** The number of the pending commit's events that `longPolls` has been notified of. */
  #notifiedCount = 0;
  /** Due work goes first, except after a commit in which it may have left no space for a request. */
  #isDueWorkFirst = true;
  #wasCommitFull = false;

  constructor(options: DispatcherOptions) {
    this.#options = options;
    this.#requestQuota = options.resources.requestQuota.openScope();
    this.#idempotencyQuota = options.resources.idempotencyQuota.openScope();
    this.#idempotency = new IdempotencyCache(options.context.state, this.#idempotencyQuota);
    this.#submitOrder = new SubmitOrder(this.#idempotencyQuota);
    this.#content = new ContentReader({ ...options, ...options.context });
    options.context.state.payloads.loaded = this.#content;
  }

  /** The commands of the pending commit. */
  get decided(): readonly DecidedCommand[] {
    return this.#decided;
  }

  /** The pool time at which a waiting request can next be served. */
  get nextRequestAt(): number {
    return this.#requestQueue.nextRunAt;
  }

  getNextDueAt(now: number): number {
    const { clock, resources, context } = this.#options;
    return getNextDueAt(context.state, now, (tenantId) => {
      const delayMs = resources.timeShare.getDelayMs(getTenantAccount(tenantId), clock.monotonicMs());
      return delayMs && now + delayMs;
    });
  }

  /** Queues `requestBatch`, or rejects it as `overloaded`. */
  add(requestBatch: RequestBatch, now: number): void {
    const { sender, caller } = requestBatch;
    if (!this.#requestQuota.admits(sender, caller.kind !== "tenant") || this.#isOverloading(sender, now)) {
      return requestBatch.rejectRemaining(OVERLOADED);
    }
    requestBatch.arrivedAt = now;
    requestBatch.chargeTo(this.#requestQuota);
    this.#requestQueue.add(sender, requestBatch);
  }

  /** Uses a separate queue, which has no limit and which the process's other requests cannot delay. */
  addHeartbeat(requestBatch: RequestBatch): void {
    this.#requestQueue.add(requestBatch.sender + HEARTBEAT_SUFFIX, requestBatch);
  }

  fillCommit(pendingCommit: PendingCommit): void {
    if (this.#isDueWorkFirst) this.#admitDueWork(pendingCommit);
    this.#requestQueue.resumeQueues(pendingCommit.now);
    const meter = new CostMeter(this.#options.clock, pendingCommit);
    for (
      let queue;
      meter.totalMs < MAX_REQUESTS_MS && this.#finishStep(pendingCommit) && (queue = this.#requestQueue.takeQueue());
    ) {
      this.#serveQueue(pendingCommit, queue, meter);
    }
    if (!this.#isDueWorkFirst) this.#admitDueWork(pendingCommit);
    this.#finishStep(pendingCommit);
  }

  /** Returns the commands of the pending commit, and resets the state for the next one. */
  takeDecided(): DecidedCommand[] {
    const decided = this.#decided;
    this.#isDueWorkFirst = !(this.#wasCommitFull && this.#isDueWorkFirst);
    [this.#decided, this.#replyChars, this.#notifiedCount, this.#wasCommitFull] = [[], 0, 0, false];
    return decided;
  }

  evictExpired(now: number): void {
    this.#idempotency.evictExpired(now);
    this.#submitOrder.evictExpired(now);
  }

  /**
   * Without `rejection`, requests are left for the next leader, except waiting queries, which it cannot have received.
   */
  close(rejection?: Rejection): void {
    if (rejection !== undefined) for (const { requestBatch } of this.#decided) requestBatch.rejectRemaining(rejection);
    for (const { resumed, requestBatches } of this.#requestQueue.listQueues()) {
      for (const { requestBatch, index, query } of resumed.splice(0)) {
        if (rejection !== undefined || query !== undefined) requestBatch.setResult(index, rejection ?? NOT_LEADER);
      }
      for (const requestBatch of requestBatches.drain()) {
        if (rejection !== undefined) requestBatch.rejectRemaining(rejection);
        requestBatch.pin();
      }
    }
    this.#content.close(rejection ?? NOT_LEADER);
    this.#requestQuota.close();
    this.#idempotencyQuota.close();
  }

  #isOverloading(sender: string, now: number): boolean {
    const queue = this.#requestQueue.findQueue(sender);
    if (now - (queue?.requestBatches.peek()?.arrivedAt ?? now) < MAX_QUEUE_DELAY_MS) return false;
    const { clock, resources } = this.#options;
    return queue!.bytes > SMALL_QUEUE_BYTES || resources.timeShare.getDelayMs(sender, clock.monotonicMs()) > 0;
  }

  /** Applies pending transitions and resumes the polls that they satisfy. Returns whether another command fits. */
  #finishStep(pendingCommit: PendingCommit): boolean {
    const hasCommitSpace = applyPendingTransitions(pendingCommit);
    this.#options.context.longPolls.notifyOutcomes(pendingCommit.events, this.#notifiedCount);
    this.#notifiedCount = pendingCommit.events.length;
    return (
      hasCommitSpace && this.#decided.length < MAX_COMMANDS_PER_COMMIT && this.#replyChars < MAX_REPLY_CHARS_PER_COMMIT
    );
  }

  #admitDueWork(pendingCommit: PendingCommit): void {
    const { clock, resources } = this.#options;
    const meter = new CostMeter(clock, pendingCommit);
    admitDueWork(pendingCommit, {
      isExhausted: () => meter.totalMs >= MAX_DUE_WORK_MS,
      isBlocked: (tenantId) => resources.timeShare.getDelayMs(getTenantAccount(tenantId), meter.now) > 0,
      charge: (tenantId) =>
        resources.timeShare.charge(getTenantAccount(tenantId), tenantId, meter.measureCost(), meter.now),
    });
  }

  #serveQueue(pendingCommit: PendingCommit, queue: SenderQueue, meter: CostMeter): void {
    const { timeShare } = this.#options.resources;
    const startMs = meter.totalMs;
    let suspendUntil: number | undefined;
    for (let endMs = Infinity, hasSpace = true; hasSpace && !queue.isEmpty && meter.totalMs < endMs;) {
      const { caller } = queue.resumed.at(-1)?.requestBatch ?? queue.requestBatches.peek()!;
      const account = findLeaseAccount(pendingCommit.state, queue, caller) ?? queue.key;
      const delayMs = timeShare.getDelayMs(account, meter.now);
      if (delayMs > 0) {
        suspendUntil = pendingCommit.now + delayMs;
        break;
      }
      const command = queue.takeCommand();
      const tenantId = findTenantId(pendingCommit.state, caller, command);
      const replyChars = this.#replyChars;
      const obstacle = command && this.#tryDecide(pendingCommit, command, tenantId);
      if (command !== undefined && obstacle !== undefined) {
        // The command stays first in its queue, which keeps the sender's order. Other senders are still served.
        queue.resumed.push(command);
        if (obstacle === COMMIT_FULL) this.#wasCommitFull = true;
        else void this.#loadForCommand(queue, command, tenantId, obstacle);
        suspendUntil = obstacle === COMMIT_FULL ? pendingCommit.now : Infinity;
      }
      hasSpace = this.#finishStep(pendingCommit) && suspendUntil === undefined;
      const costMs = meter.measureCost(this.#replyChars - replyChars);
      timeShare.charge(account, tenantId, costMs, meter.now);
      if (endMs === Infinity)
        endMs = meter.totalMs + Math.max(QUANTUM_MS, command?.requestBatch.hasCommands ? costMs : 0);
    }
    this.#requestQueue.returnQueue(
      queue,
      suspendUntil === pendingCommit.now ? 0 : meter.totalMs - startMs,
      suspendUntil,
    );
  }

  /** Returns why the command cannot be decided yet, if so. It has then changed nothing. */
  #tryDecide(
    pendingCommit: PendingCommit,
    command: Command,
    tenantId: string | undefined,
  ): typeof COMMIT_FULL | ContentNeeded | undefined {
    const { request, requestBatch, index } = command;
    pendingCommit.setActor(requestBatch.getActor(request), request.correlationId);
    this.#content.current = command.payloads;
    try {
      const decided =
        command.query ??
        this.#submitOrder.checkOrder(command, pendingCommit.now) ??
        this.#idempotency.decideOnce(pendingCommit, command, (isDuplicate) =>
          handleCommand(pendingCommit, command, this.#options.services, isDuplicate),
        );
      if (decided instanceof ContentNeeded) return decided;
      const result = decided instanceof Query ? this.#runQuery(pendingCommit, command, tenantId, decided) : decided;
      this.#submitOrder.recordResult(command, result);
      if (!(result instanceof PendingResult)) this.#content.release(command);
      if (result instanceof RawJson) this.#replyChars += result.text.length;
      this.#decided.push({ requestBatch, index, op: request.op, tenantId, result });
      return undefined;
    } catch (error) {
      if (error === COMMIT_FULL) return COMMIT_FULL;
      // The loop ends, and rejects what is still queued.
      this.#requestQueue.resume(command);
      throw error;
    } finally {
      this.#content.current = undefined;
      pendingCommit.setActor(CONTROLLER_ACTOR, request.correlationId);
    }
  }

  async #loadForCommand(
    queue: SenderQueue,
    command: Command,
    tenantId: string | undefined,
    needed: ContentNeeded,
  ): Promise<void> {
    const rejection = await this.#content.load(command, tenantId, needed);
    if (rejection !== undefined) command.query = new Query(() => rejection);
    this.#requestQueue.wakeQueue(queue);
    this.#options.onResume();
  }

  #runQuery(pendingCommit: PendingCommit, command: Command, tenantId: string | undefined, query: Query): unknown {
    const { request, requestBatch, index } = command;
    // The page would be built and discarded, and again for the sender's retry.
    if (requestBatch.isReplyFull && operations[request.op].resultSize === "large") return REPLY_TOO_LARGE;
    if (!requestBatch.mayRetainResult) return OVERLOADED;
    const { context, limits } = this.#options;
    const outcome = query.run({ ...context, now: pendingCommit.now, maxPageBytes: limits.maxPageBytes });
    const result =
      outcome instanceof ContentNeeded
        ? new PendingResult(0, (resume) => void this.#content.load(command, tenantId, outcome).then(resume))
        : outcome;
    if (!(result instanceof PendingResult)) return result;
    if (!requestBatch.tryReserveWait(result.bytes)) return OVERLOADED;
    command.query = query;
    result.start((finalResult) => {
      if (finalResult !== undefined) return requestBatch.setResult(index, finalResult);
      this.#requestQueue.resume(command);
      this.#options.onResume();
    });
    return result;
  }
}
