// Executes a recorded deletion. Every step is idempotent, and the record names one controller at a time, so another can
// continue after a crash. No pool of the same name is created until the deletion is complete.
import { sleep, yieldToEventLoop } from "../../../platform/clock.ts";
import { getLeaderSubject } from "../../../protocol/subjects.ts";
import type { DeletionProgress } from "../../../protocol/results.ts";
import type { DeletionEvent, DeletionRecord } from "../../../storage/deletions/deletion-log.ts";
import { deleteProjectionFiles } from "../../../storage/deletions/projection-files.ts";
import { getSnapshotStream } from "../../../storage/ledger/ledger.ts";
import type { StoreTask } from "../../../storage/ledger/ledger.ts";
import { AccessStream, MAX_STALENESS_MS } from "../../../storage/tokens/access-stream.ts";
import { CONTROLLER_ACTOR } from "../commit/pending-commit.ts";
import type { DeletionContext } from "./context.ts";

const PROBE_INTERVAL_MS = 250;
/** A controller that hangs keeps its subscription. Two that execute one deletion only repeat each other's steps. */
const TAKEOVER_TIMEOUT_MS = 30_000;

export class PoolDeleter {
  /** Undefined unless this controller is executing a deletion. */
  progress: DeletionProgress | undefined;
  readonly #context: DeletionContext;
  readonly #pool: string;

  constructor(context: DeletionContext, pool: string) {
    this.#context = context;
    this.#pool = pool;
  }

  /** Resolves when the deletion is complete, by this controller or another, or when `signal` aborts. */
  async completeDeletion(deletion: Readonly<DeletionRecord>, signal: AbortSignal): Promise<void> {
    const { controllerId, deletions, runtime, sendProbe } = this.#context;
    const takeoverAt = runtime.clock.monotonicMs() + TAKEOVER_TIMEOUT_MS;
    const ref = { pool: this.#pool, deletionId: deletion.deletionId };
    while (this.#isUnfinished(deletion) && !signal.aborted) {
      const executorId = deletion.controllerId;
      if (executorId === controllerId) return this.#execute(deletion, signal);
      let hasExited = false;
      sendProbe(getLeaderSubject(this.#pool), {}, () => (hasExited = true));
      await sleep(runtime.clock, PROBE_INTERVAL_MS, signal);
      await deletions.appendEvent(CONTROLLER_ACTOR, () => {
        const isAbandoned = (hasExited || runtime.clock.monotonicMs() > takeoverAt) && !signal.aborted;
        if (!isAbandoned || !this.#isUnfinished(deletion) || deletion.controllerId !== executorId) return undefined;
        return { type: "PoolDeletionClaimed", data: { ...ref, controllerId } };
      });
    }
  }

  /** Compared by identity, because a replaced ledger has other records. */
  #isUnfinished(deletion: Readonly<DeletionRecord>): boolean {
    return this.#context.deletions.findUnfinished(this.#pool) === deletion;
  }

  async #execute(deletion: Readonly<DeletionRecord>, signal: AbortSignal): Promise<void> {
    const { ledger, checkpoints, deletions, externalCopies, resources, runtime } = this.#context;
    const pool = this.#pool;
    const beginPhase = (phase: DeletionProgress["phase"]): StoreTask => {
      signal.throwIfAborted();
      this.progress = { phase, fraction: 0 };
      return { signal, onProgress: (fraction) => (this.progress &&= { phase, fraction }) };
    };
    // The subscription tells the other controllers' probes that this one is alive.
    const unsubscribe = runtime.transport.subscribe(getLeaderSubject(pool), () => {});
    try {
      const historyTask = beginPhase("history");
      await resources.maintenance.waitForJobs(pool);
      await this.#deleteHistory(deletion, historyTask);

      const snapshotIds = await ledger.listSnapshotIds(pool);
      // If another controller has completed the deletion, these may be the snapshots of a new pool.
      await deletions.sync();
      if (!this.#isUnfinished(deletion)) return;
      for (const id of snapshotIds) await ledger.deleteStream(getSnapshotStream(pool, id), beginPhase("snapshots"));

      beginPhase("replicas");
      await externalCopies?.deletePool(pool, () => deletions.sync().then(() => this.#isUnfinished(deletion)));
      await deleteProjectionFiles(checkpoints, pool, true);
      await this.#revokeTokens(deletion, signal);

      const manualStep = await ledger.purge(beginPhase("purge"));
      await ledger.deleteCopies?.(pool, undefined, beginPhase("purge"));
      const { deletionId } = deletion;
      await this.#appendIfUnfinished(deletion, {
        type: "PoolDeletionCompleted",
        data: { pool, deletionId, manualStep },
      });
    } finally {
      unsubscribe();
      this.progress = undefined;
    }
  }

  /** The stream is deleted only while it ends at the recorded head. */
  async #deleteHistory(deletion: Readonly<DeletionRecord>, task: StoreTask): Promise<void> {
    const { ledger, sendProbe } = this.#context;
    const { pool, deletionId } = deletion;
    while (this.#isUnfinished(deletion)) {
      task.signal?.throwIfAborted();
      if (deletion.head !== null) await ledger.deleteStream(pool, { ...task, head: deletion.head });
      const head = await ledger.readHead(pool);
      if (head.position === 0) return;
      // Another controller is appending. A probe makes it read the records.
      if (deletion.head !== null) sendProbe(getLeaderSubject(pool), {});
      await this.#appendIfUnfinished(deletion, { type: "PoolDeleted", data: { pool, deletionId, head } });
    }
  }

  /** A token that is limited to this pool must not give access to a later pool of the same name. */
  async #revokeTokens(deletion: Readonly<DeletionRecord>, signal: AbortSignal): Promise<void> {
    const { ledger, deletions, runtime } = this.#context;
    const access = new AccessStream(ledger, runtime);
    await access.sync();
    await deletions.sync();
    if (!this.#isUnfinished(deletion)) return;
    const tokenIds = access.table
      .listRecords(undefined, runtime.clock.wallMs())
      .filter(({ claims }) => claims.pool === this.#pool && access.table.findRevocation(claims) === undefined)
      .map(({ claims }) => claims.tokenId)
      .toArray();
    for (const tokenId of tokenIds) {
      signal.throwIfAborted();
      await access.appendEvent(CONTROLLER_ACTOR, () => ({ type: "TokenRevoked", data: { tokenId } }));
      await yieldToEventLoop(runtime.clock);
    }
    if (tokenIds.length > 0) await sleep(runtime.clock, MAX_STALENESS_MS, signal);
  }

  #appendIfUnfinished(deletion: Readonly<DeletionRecord>, event: DeletionEvent): Promise<void> {
    const { deletions } = this.#context;
    return deletions.appendEvent(CONTROLLER_ACTOR, () => (this.#isUnfinished(deletion) ? event : undefined));
  }
}
