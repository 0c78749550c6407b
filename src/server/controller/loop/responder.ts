// Turns one commit into replies and pushes. They pass through `outbox`, which buffers them until the commit is durable.
import type { Logger } from "pino";
import type { DomainEvent } from "../../../events/envelope.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import { formatCursor } from "../../../protocol/cursor.ts";
import type { Rejection } from "../../../protocol/errors.ts";
import { operations } from "../../../protocol/operations.ts";
import { getPushSubject } from "../../../protocol/subjects.ts";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { LedgerError } from "../../../storage/ledger/ledger.ts";
import type { Head, Ledger } from "../../../storage/ledger/ledger.ts";
import { PublishedEventCache } from "../../../storage/ledger/published-events.ts";
import { Timeline } from "../../../storage/ledger/timeline.ts";
import { Deliveries } from "../commit/deliveries.ts";
import type { DeliveryLimits } from "../commit/delivery-limits.ts";
import { Outbox } from "../commit/outbox.ts";
import type { FeedSource } from "../reads/event-feed.ts";
import { FollowerPacer } from "../reads/follower-pacer.ts";
import { PendingResult } from "../reads/query.ts";
import type { DecidedCommand } from "../requests/dispatcher.ts";
import type { CommitView, DeferredResult } from "../requests/handlers.ts";
import { OVERLOADED } from "../requests/request-batch.ts";
import type { Resources } from "../requests/resources.ts";
import { toRejection } from "../resources/faults.ts";
import type { FaultRegistry } from "../resources/faults.ts";

/** The memory of an `events` request that waits for the scan scheduler or for a commit. */
const SCAN_BYTES = 2_048;

export interface ResponderOptions {
  readonly runtime: Runtime;
  readonly ledger: Ledger;
  readonly pool: string;
  readonly replica: Replica;
  readonly log: Logger;
  readonly faults: FaultRegistry;
  readonly resources: Resources;
}

export class Responder {
  readonly outbox = new Outbox();
  readonly feed: FeedSource;
  readonly #options: ResponderOptions;
  readonly #limits: DeliveryLimits;

  constructor(
    options: ResponderOptions,
    limits: DeliveryLimits,
    commits: Pick<FeedSource, "isDurableUntil" | "waitForCommit">,
  ) {
    const { ledger, pool, replica } = options;
    const { ledgerId, restores } = replica.state.settings;
    const published = new PublishedEventCache(new Timeline(ledgerId, restores));
    const [getHead, getMaxPageBytes] = [(): Head => replica.head, (): number => limits.maxPageBytes];
    const getDecidedPosition = (): number => replica.state.progress.position;
    const pacer = new FollowerPacer(options.runtime.clock, { getHead, ...commits });
    this.feed = {
      ledger,
      pool,
      ledgerId,
      published,
      retention: replica.state.retention,
      getHead,
      getDecidedPosition,
      getMaxPageBytes,
      pacer,
      waitForNextRound: () => pacer.waitForNextRound(),
      ...commits,
    };
    this.#options = options;
    this.#limits = limits;
  }

  /** Call it while the state is at `head`, the last event of the commit. */
  sendResponses(commands: readonly DecidedCommand[], events: readonly DomainEvent[], head: Head, now: number): void {
    const { runtime, pool, replica } = this.#options;
    const { state } = replica;
    const cursor = formatCursor(state.settings.ledgerId, head);
    const deliveries = new Deliveries(state, now, cursor, this.#limits);
    const view: CommitView = { pool, state, cursor, deliveries, feed: this.feed };
    for (const command of commands) {
      const isScan = typeof command.result === "function" && operations[command.op].consistency === "ledger";
      if (isScan) this.#scheduleScan(command, view);
      else if (!(command.result instanceof PendingResult)) this.#setResult(command, view);
    }
    deliveries.sendPushes(events, (processId, json) =>
      this.outbox.send((failure) => failure ?? runtime.transport.publish(getPushSubject(pool, processId), json)),
    );
  }

  /** For a failed ledger read that does not stop the pool. */
  readonly rejectRead = (error: unknown): Rejection => {
    const { pool, log, faults } = this.#options;
    if (error instanceof LedgerError) faults.reportReadError(pool, error);
    else log.error({ pool, err: error }, "a ledger read failed");
    return toRejection(error);
  };

  #setResult({ requestBatch, index, tenantId, result }: DecidedCommand, view: CommitView): void {
    const { runtime, resources } = this.#options;
    // Removing stack traces from a tenant's result can cost more than computing the result.
    const startedAt = requestBatch.caller.kind === "tenant" ? runtime.clock.monotonicMs() : undefined;
    requestBatch.setResult(index, typeof result === "function" ? (result as DeferredResult)(view) : result);
    if (startedAt === undefined) return;
    const now = runtime.clock.monotonicMs();
    resources.timeShare.charge(requestBatch.sender, tenantId, now - startedAt, now);
  }

  #scheduleScan({ requestBatch, index, tenantId, result }: DecidedCommand, view: CommitView): void {
    if (!requestBatch.tryReserveWait(SCAN_BYTES)) return requestBatch.setResult(index, OVERLOADED);
    void this.#options.resources.scans.run(requestBatch.sender, tenantId, this.feed, async (feed) => {
      const page = await ((result as DeferredResult)({ ...view, feed }) as Promise<unknown>).catch(this.rejectRead);
      requestBatch.setResult(index, requestBatch.mayRetainResult ? page : OVERLOADED);
    });
  }
}
