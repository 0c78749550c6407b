// A controller's part in a pool that it does not lead. It follows the ledger, checks the leader's heartbeats against
// it, requests a handover if the leader has more than its share of pools, and starts an election when the timer is due.
import { addAbortListener } from "node:events";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { checkNotImporting } from "../../../storage/ledger/importing.ts";
import { HistoryTrimmedError, LedgerConflictError } from "../../../storage/ledger/ledger.ts";
import { hasHistory } from "../../../storage/ledger/lookups.ts";
import { getLeaderSubject } from "../../../protocol/subjects.ts";
import { sleep } from "../../../platform/clock.ts";
import { MAX_UNCONFIRMED_HEARTBEATS, SplitBrainError } from "./leader-heartbeat.ts";
import type { LeaderHeartbeat } from "./leader-heartbeat.ts";
import type { HostContext } from "./host-context.ts";
import { ElectionTimer } from "./election-timer.ts";
import { Term } from "./term.ts";

/** Otherwise a standby that can read the ledger but not write it would make a healthy leader resign repeatedly. */
const HANDOVER_COOLDOWN_MS = 60_000;

const CHECKPOINT_INTERVAL_MS = 5_000;

const getEpoch = (replica: Replica): string | undefined => replica.state.settings.election?.epoch;

export class Standby {
  readonly #context: HostContext;
  readonly #pool: string;
  readonly #electionTimer: ElectionTimer;
  #lastHeartbeat: LeaderHeartbeat | undefined;
  #hasOtherLeader = false;
  #following: { readonly replica: Replica; readonly stop: AbortController } | undefined;
  /** Consecutive heartbeats that the replica did not confirm. Either it lags, or they come from another ledger. */
  #unconfirmedCount = 0;
  #nextHandoverAt = 0;

  constructor(context: HostContext, pool: string) {
    this.#context = context;
    this.#pool = pool;
    this.#electionTimer = new ElectionTimer(context, pool, () => this.#isPartial);
  }

  /** The last heartbeat of another controller. Cleared when this one is elected. */
  get lastLeaderHeartbeat(): LeaderHeartbeat | undefined {
    return this.#lastHeartbeat;
  }

  /** Whether another controller has led the pool since this one did, and so may have answered incoming requests. */
  get hasOtherLeader(): boolean {
    return this.#hasOtherLeader;
  }

  recordHeartbeat(heartbeat: LeaderHeartbeat): void {
    // Compare with the previous heartbeat, which the replica has had a full interval to reach.
    const { position } = (this.#lastHeartbeat ?? heartbeat).head;
    [this.#lastHeartbeat, this.#hasOtherLeader] = [heartbeat, true];
    this.#electionTimer.recordHeartbeat(heartbeat);
    if (this.#following === undefined) return;
    const { replica, stop } = this.#following;
    this.#context.ledger.notifyAppend?.(this.#pool, heartbeat.head.position);
    const isUpToDate = getEpoch(replica) === heartbeat.epoch && replica.head.position >= position;
    this.#unconfirmedCount = isUpToDate ? 0 : this.#unconfirmedCount + 1;
    // This is the leader's last heartbeat, so check now that this ledger is not a copy.
    if (heartbeat.successor !== undefined) this.#unconfirmedCount = MAX_UNCONFIRMED_HEARTBEATS;
    else if (isUpToDate && !this.#isPartial) this.#requestHandoverIfUnbalanced(heartbeat);
    if (this.#unconfirmedCount >= MAX_UNCONFIRMED_HEARTBEATS || replica.checkSuperseded()) stop.abort();
  }

  recordOtherLeader(): void {
    this.#hasOtherLeader = true;
    this.#electionTimer.resetTimeout();
  }

  handleReconnect(): void {
    this.#electionTimer.resetTimeout();
  }

  recordOwnElection(): void {
    [this.#lastHeartbeat, this.#hasOtherLeader] = [undefined, false];
  }

  /** Resolves with undefined if `closing` aborted, the ledger or the store was replaced, or a trim passed it. */
  async followUntilElected(replica: Replica, closing: AbortSignal): Promise<Term | undefined> {
    const { ledger, runtime } = this.#context;
    const isReplaced = async (): Promise<boolean> => !(await hasHistory(ledger, this.#pool, replica.head));
    this.#unconfirmedCount = 0;
    for (;;) {
      try {
        await this.#followLedger(replica, closing);
        if (closing.aborted || replica.checkSuperseded()) return undefined;
        if (this.#unconfirmedCount >= MAX_UNCONFIRMED_HEARTBEATS) {
          await this.#checkSplitBrain(replica);
          if (await isReplaced()) return undefined;
        }
        const epoch = getEpoch(replica);
        await replica.catchUp();
        this.#detectOtherElection(replica, epoch);
        // An import may have started since the load. One that starts after this check conflicts with the election.
        await checkNotImporting(ledger, this.#pool);
        if (this.#electionTimer.isDue && !closing.aborted) return await Term.elect(this.#context, this.#pool, replica);
      } catch (error) {
        if (error instanceof SplitBrainError) throw error;
        if (error instanceof HistoryTrimmedError) return undefined;
        if (error instanceof LedgerConflictError && !(await isReplaced())) {
          this.recordOtherLeader();
          continue;
        }
        this.#nextHandoverAt = runtime.clock.monotonicMs() + HANDOVER_COOLDOWN_MS;
        // The error may only mean that the ledger was replaced after the replica read it.
        if (await isReplaced()) return undefined;
        throw error;
      }
    }
  }

  get #isPartial(): boolean {
    return this.#following?.replica.state.history.isPartial ?? false;
  }

  /** Applies commits until the election is due, or the ledger or the checkpoint store needs to be checked again. */
  async #followLedger(replica: Replica, closing: AbortSignal): Promise<void> {
    if (closing.aborted) return;
    const stop = new AbortController();
    const abort = (): void => stop.abort();
    const applyCommits = async (): Promise<void> => {
      for await (const commit of this.#context.ledger.follow(this.#pool, replica.head.position, stop.signal)) {
        const epoch = getEpoch(replica);
        replica.apply(commit);
        this.#detectOtherElection(replica, epoch);
      }
    };
    // Otherwise the unsaved changes of every idle pool would stay in the heap.
    const savePeriodically = async (): Promise<void> => {
      for (;;) {
        await sleep(this.#context.runtime.clock, CHECKPOINT_INTERVAL_MS, stop.signal);
        if (stop.signal.aborted) return;
        replica.saveSoon();
        await replica.checkMissingPayloads();
      }
    };
    this.#following = { replica, stop };
    using _closing = addAbortListener(closing, abort);
    try {
      await Promise.all([
        applyCommits(),
        savePeriodically(),
        this.#electionTimer.waitUntilDue(stop.signal).finally(abort),
      ]);
    } finally {
      abort();
      this.#following = undefined;
    }
  }

  /** Another standby won, and has not sent its first heartbeat yet. An election now would only depose it. */
  #detectOtherElection(replica: Replica, previousEpoch: string | undefined): void {
    const epoch = getEpoch(replica);
    if (epoch !== previousEpoch && epoch !== this.#lastHeartbeat?.epoch) this.recordOtherLeader();
  }

  async #checkSplitBrain(replica: Replica): Promise<void> {
    const [{ ledger }, heartbeat] = [this.#context, this.#lastHeartbeat!];
    this.#unconfirmedCount = 0;
    if (await hasHistory(ledger, this.#pool, heartbeat.head)) return;
    // A trim may have passed a late heartbeat of this or an earlier term, or of a term that the replica has not read.
    const { position: start } = await ledger.readStart(this.#pool);
    const electedAt = replica.state.settings.election?.at ?? 0;
    const mayBeOwnLeader = heartbeat.electedAt <= electedAt || replica.head.position < start;
    if (heartbeat.head.position >= start || !mayBeOwnLeader) throw new SplitBrainError(this.#pool, heartbeat);
  }

  #requestHandoverIfUnbalanced({ leads }: LeaderHeartbeat): void {
    const { controllerId, ledPools, runtime, tryAcquireHandover, sendProbe } = this.#context;
    const shouldRequest = leads > ledPools.size + 1 && runtime.clock.monotonicMs() >= this.#nextHandoverAt;
    if (shouldRequest && tryAcquireHandover()) sendProbe(getLeaderSubject(this.#pool), { successor: controllerId });
  }
}
