// One term of leadership: its election, the pool's clock, the loop and the leader heartbeats.
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { LEDGER_FORMAT } from "../../../events/catalog.ts";
import type { DomainEvent } from "../../../events/envelope.ts";
import { RULES_VERSION } from "../../../events/rules-version.ts";
import { CommitBuilder } from "../../../storage/ledger/commit-builder.ts";
import type { Head } from "../../../storage/ledger/ledger.ts";
import type { PoolCounters } from "../resources/pool-counters.ts";
import { getLeaderHeartbeatSubject } from "../../../protocol/subjects.ts";
import { CONTROLLER_ACTOR } from "../commit/pending-commit.ts";
import { SplitBrainError } from "./leader-heartbeat.ts";
import type { LeaderHeartbeat } from "./leader-heartbeat.ts";
import type { HostContext } from "./host-context.ts";
import { Loop } from "../loop/loop.ts";

export class Term {
  readonly epoch: string;
  readonly #context: HostContext;
  readonly #pool: string;
  readonly #electedAt: number;
  readonly #offsetMs: number;
  readonly #electionEvents: DomainEvent[] = [];
  #head: Head;
  #loop: Loop | undefined;
  #successor: string | null | undefined;
  /** Epochs of other leaders' heartbeats: those received since our last heartbeat, and those of the interval before. */
  #otherEpochs = new Set<string>();
  #previousOtherEpochs: string[] = [];
  #conflictingHeartbeat: LeaderHeartbeat | undefined;

  private constructor(context: HostContext, pool: string, replica: Replica) {
    const { clock, random } = context.runtime;
    this.epoch = random.id();
    this.#context = context;
    this.#pool = pool;
    this.#head = replica.head;
    // Pool time is monotonic within a term, so a jump of the wall clock neither expires nor prolongs a lease.
    this.#electedAt = Math.max(replica.state.progress.at, clock.wallMs());
    this.#offsetMs = this.#electedAt - clock.monotonicMs();
  }

  /** Throws `LedgerConflictError` if another controller appended first. Creates the pool if its ledger is empty. */
  static async elect(context: HostContext, pool: string, replica: Replica): Promise<Term> {
    const { controllerId, ledger, runtime } = context;
    const term = new Term(context, pool, replica);
    const events = term.#electionEvents;
    if (replica.head.position === 0)
      events.push({ type: "PoolCreated", data: { ledgerId: runtime.random.salt(), format: LEDGER_FORMAT } });
    else if (replica.state.retention.current.format2Position === undefined)
      events.push({ type: "FormatUpgraded", data: { format: LEDGER_FORMAT } });
    events.push({ type: "ControllerElected", data: { controllerId, epoch: term.epoch, rulesVersion: RULES_VERSION } });
    const builder = new CommitBuilder(replica.head, term.#electedAt, runtime.random);
    for (const event of events) builder.add(event, term.epoch, CONTROLLER_ACTOR);
    const commit = builder.seal();
    await ledger.append(pool, commit);
    replica.apply(commit);
    return term;
  }

  /** The last commit that was acknowledged in this term. */
  get head(): Head {
    return this.#head;
  }

  /** The current pool time. */
  now(): number {
    return Math.max(this.#electedAt, Math.floor(this.#context.runtime.clock.monotonicMs() + this.#offsetMs));
  }

  /** Leads until `resign`, or throws. `onLoop` receives the loop before its first iteration. */
  async lead(replica: Replica, counters: PoolCounters, onLoop: (loop: Loop) => void): Promise<void> {
    const { controllerId, runtime, ledPools } = this.#context;
    const pool = this.#pool;
    const now = (): number => this.now();
    const sendHeartbeat = (fields: Pick<LeaderHeartbeat, "outlasted" | "successor">): void => {
      const heartbeat: LeaderHeartbeat = {
        controllerId,
        epoch: this.epoch,
        head: replica.head,
        electedAt: this.#electedAt,
        sentAt: now(),
        leads: ledPools.size,
        ...fields,
      };
      runtime.transport.publish(getLeaderHeartbeatSubject(pool), JSON.stringify(heartbeat));
    };
    const onConfirmed = (): void => {
      if (this.#conflictingHeartbeat !== undefined) throw new SplitBrainError(pool, this.#conflictingHeartbeat);
      sendHeartbeat({ outlasted: this.#previousOtherEpochs });
      // This head check may have started before those heartbeats arrived, so they are reported after the next one.
      [this.#previousOtherEpochs, this.#otherEpochs] = [[...this.#otherEpochs], new Set()];
    };
    const loop = new Loop({ ...this.#context, pool, replica, counters, now, onConfirmed });
    this.#loop = loop;
    ledPools.add(pool);
    try {
      onLoop(loop);
      await loop.run(this.#electionEvents.splice(0));
    } finally {
      this.#head = replica.head;
      this.#loop = undefined;
      ledPools.delete(pool);
    }
    sendHeartbeat({ successor: this.#successor });
  }

  /** Hands the pool over to `successor`, or to any controller if it is null. */
  resign(successor: string | null): void {
    this.#successor ??= successor;
    this.#loop?.stop();
  }

  /**
   * Heartbeats of a deposed leader can arrive long after its term. But on this ledger its head check fails once it has
   * received our heartbeat, so a leader whose `outlasted` includes our epoch has a different ledger.
   */
  handleLeaderHeartbeat(heartbeat: LeaderHeartbeat): void {
    const { epoch, electedAt, outlasted } = heartbeat;
    if (epoch === this.epoch) return this.#loop?.recordEcho(heartbeat.sentAt);
    this.#otherEpochs.add(epoch);
    const isOlder = electedAt < this.#electedAt || (electedAt === this.#electedAt && epoch < this.epoch);
    if (isOlder && outlasted?.includes(this.epoch)) this.#conflictingHeartbeat = heartbeat;
  }
}
