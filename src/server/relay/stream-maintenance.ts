// The part of retention, erasure and pool deletion that concerns the relay's streams. It runs even if the relay is off,
// because an earlier run may have left a stream.
import type { Logger } from "pino";
import type { PendingRemoval } from "../../../projections/retention.ts";
import { sleep, systemClock } from "../../platform/clock.ts";
import type { StreamLog } from "../../platform/nats/jetstream.ts";
import type { ConnectionOptions } from "../../platform/nats/nats.ts";
import { systemRandom } from "../../platform/random.ts";
import type { Transport } from "../../platform/transport.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { formatEventStreamName } from "../../protocol/relay-subjects.ts";
import { getControllerInbox } from "../../protocol/subjects.ts";
import { DeletionLog } from "../../storage/deletions/deletion-log.ts";
import type { Ledger } from "../../storage/ledger/ledger.ts";
import type { ExternalCopies } from "../controller/deletion/context.ts";
import type { MaintenanceContext } from "../controller/maintenance/context.ts";
import type { MaintenanceScheduler } from "../controller/maintenance/scheduler.ts";
import { createStreamDefinition } from "./cloud-event.ts";
import { deleteStreamIfOrphaned } from "./orphaned-stream.ts";
import type { Relay } from "./relay.ts";
import { applyStreamRemovals, getStreamRemovals, isConsumedThrough } from "./stream-removals.ts";

/** A relay or a consumer that has stopped must not keep the ledger growing, or delay an erasure for long. */
const MAX_TRIM_DELAY_MS = 30_000;
const POLL_INTERVAL_MS = 100;
const SWEEP_RETRY_MS = 10_000;

export class StreamMaintenance implements ExternalCopies {
  readonly #connection: ConnectionOptions;
  readonly #relay: Relay;

  constructor(connection: ConnectionOptions, relay: Relay) {
    this.#connection = { ...connection, inboxPrefix: getControllerInbox(`relay-${systemRandom.id()}`) };
    this.#relay = relay;
  }

  addHooks(scheduler: MaintenanceScheduler): void {
    scheduler.preRemovalHooks.push((context, removals) => this.#waitBeforeTrim(context, removals));
    scheduler.removalHooks.push((context, removals) => this.#applyRemovals(context, removals));
  }

  async #waitBeforeTrim(
    { pool, replica, signal }: MaintenanceContext,
    removals: readonly PendingRemoval[],
  ): Promise<void> {
    const trim = removals.findLast((removal) => removal.type === "HistoryTrimmed");
    if (trim === undefined || !this.#relay.isEnabled) return;
    const deadline = systemClock.monotonicMs() + MAX_TRIM_DELAY_MS;
    const { ledgerId } = replica.state.settings;
    await this.#forEachStream([pool], async (stream) => {
      while (!signal.aborted && systemClock.monotonicMs() < deadline) {
        // The relay reports a failure of the stream.
        const isConsumed = await isConsumedThrough(stream, ledgerId, trim.data.start.position).catch(() => true);
        if (isConsumed) return;
        await sleep(systemClock, POLL_INTERVAL_MS, signal);
      }
    });
  }

  async #applyRemovals(
    { ledger, pool, replica, signal }: MaintenanceContext,
    pending: readonly PendingRemoval[],
  ): Promise<void> {
    const { retention, settings } = replica.state;
    const erasure = pending.findLast(({ type }) => type === "TenantErased");
    const completed = getStreamRemovals(retention, pending.at(-1)!.position);
    const removals = { ...completed, erasurePosition: erasure?.position ?? completed.erasurePosition };
    const onGap = (problem: string): void => this.#relay.reportGap(pool, problem);
    await this.#relay.withCopyingSuspended(pool, removals, () =>
      this.#forEachStream([pool], async (stream) => {
        const state = await deleteStreamIfOrphaned(ledger, pool, stream);
        const route = { ledger, pool, ledgerId: settings.ledgerId, stream, signal, onGap };
        signal.throwIfAborted();
        if (state !== undefined) await applyStreamRemovals(route, state, removals, erasure !== undefined);
      }),
    );
  }

  deletePool(pool: string, isStillRequired: () => Promise<boolean>): Promise<void> {
    return this.#relay.withCopyingSuspended(pool, undefined, () =>
      this.#forEachStream([pool], async (stream) => {
        if ((await stream.getState()) !== undefined && (await isStillRequired())) await stream.delete();
      }),
    );
  }

  /**
   * Deletes the streams of deleted pools, now and after each reconnection, because JetStream may have been enabled since
   * their deletion. Returns a function that stops it.
   */
  startOrphanSweeps(ledger: Ledger, transport: Transport, log: Logger): () => void {
    let currentSweep = new AbortController();
    const sweepUntilDone = async (signal: AbortSignal): Promise<void> => {
      for (; !signal.aborted; await sleep(systemClock, SWEEP_RETRY_MS, signal)) {
        try {
          return await this.#deleteOrphanedStreams(ledger, signal);
        } catch (error) {
          if (!signal.aborted) log.warn({ err: error }, "cannot check for streams of deleted pools; this is retried");
        }
      }
    };
    void sweepUntilDone(currentSweep.signal);
    const unsubscribe = transport.onStatus(({ type }) => {
      if (type !== "reconnected") return;
      currentSweep.abort();
      currentSweep = new AbortController();
      void sweepUntilDone(currentSweep.signal);
    });
    return () => {
      unsubscribe();
      currentSweep.abort();
    };
  }

  async #deleteOrphanedStreams(ledger: Ledger, signal: AbortSignal): Promise<void> {
    const deletions = new DeletionLog(ledger);
    await deletions.syncUnlessCorrupt();
    // The relay checks the streams of the names that are in use again, and a second deletion could hit its new stream.
    const relayedPools = new Set(this.#relay.isEnabled ? await ledger.listPools() : []);
    const pools = deletions.listPools().filter((pool) => !relayedPools.has(pool));
    await this.#forEachStream(pools, async (stream, pool) => {
      signal.throwIfAborted();
      await deleteStreamIfOrphaned(ledger, pool, stream);
    });
  }

  /** Does nothing where JetStream is not available to this controller, which then cannot relay either. */
  async #forEachStream(
    pools: readonly string[],
    action: (stream: StreamLog, pool: string) => Promise<void>,
  ): Promise<void> {
    let [pool] = pools;
    if (pool === undefined) return;
    // Imported on demand, because most controllers never need the JetStream client on this thread.
    const { connectJetStream, isPermissionError, JetStreamDisabledError } =
      await import("../../platform/nats/jetstream.ts");
    try {
      await using jetStream = await connectJetStream(this.#connection);
      for (pool of pools) await action(jetStream.openStream(createStreamDefinition(pool)), pool);
    } catch (cause) {
      if (cause instanceof JetStreamDisabledError || (isPermissionError(cause) && !this.#relay.isEnabled)) return;
      const message = `cannot update stream ${formatEventStreamName(pool)}: ${(cause as Error).message}`;
      throw new LeaseholdError("unavailable", message, { cause });
    }
  }
}
