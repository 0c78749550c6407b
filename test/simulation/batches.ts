// The load and the checks for batches. The checker verifies their events, and this what the ledger cannot show.
import { isUnstarted } from "../../src/events/batch-rules.ts";
import type { ExecutionLease } from "../../src/sdk/member/lease.ts";
import type { MemberSettings } from "../../src/sdk/member/member.ts";
import type { LedgerEvent } from "../../src/storage/ledger/chain.ts";
import type { History } from "./checks/history.ts";
import type { WireMessage } from "./checks/messages.ts";
import type { ActiveLease, Host, TenancyCheck } from "./checks/tenancy.ts";
import type { SeededRandom } from "./environment/seeded-random.ts";
import type { Store } from "./environment/store.ts";

/** The rounding of a timer. */
const TOLERANCE_MS = 2;

export const BATCH_COVERAGE = [
  "batch: a further execution completed",
  "batch: an execution was returned before it started",
  "batch: a lease was lost with its batch",
  "batch: a tenant waited for its deficit",
];

export function pickBatchSettings(random: SeededRandom): Partial<MemberSettings> {
  return { maxBatchSize: random.pick([1, 3, 8]), maxBatchMs: random.pick([100, 400, 1_000]) };
}

export class BatchCheck {
  readonly #store: Store;
  readonly #tenancy: TenancyCheck;
  /** Per process, the entry of the participants under which each token's work has run. */
  readonly #entries = new WeakMap<Host, Map<number, ActiveLease>>();
  readonly #progress = new WeakMap<ActiveLease, { startedAt: number; lastToken: number; isWorking: boolean }>();

  constructor(store: Store, tenancy: TenancyCheck) {
    this.#store = store;
    this.#tenancy = tenancy;
    store.onAppended.push((history, event) => this.#checkEvent(history, event));
  }

  async runWork(host: Host, lease: ExecutionLease, maxBatchMs: number, work: () => Promise<unknown>): Promise<unknown> {
    const { simulator } = this.#store;
    const { token, tenantId, memberId } = lease;
    const subject = `${host.machine.name} runs lease ${token}`;
    const entry = this.#tenancy.activeLeases
      .values()
      .find((each) => each.host === host && each.slotKey === `member ${memberId}`);
    if (entry?.lease.tenantId !== tenantId)
      return simulator.fail("isolated", `${subject} outside its tenant's context`);
    const entries = this.#entries.getOrInsert(host, new Map());
    if (entries.has(token)) simulator.fail("one outcome", `${subject} twice`);
    entries.set(token, entry);

    const progress = this.#progress.getOrInsert(entry, { startedAt: simulator.now, lastToken: 0, isWorking: false });
    if (progress.isWorking || token < progress.lastToken) simulator.fail("isolated", `${subject} out of order`);
    if (simulator.now - progress.startedAt > maxBatchMs + TOLERANCE_MS)
      simulator.fail("contained", `${subject} more than ${maxBatchMs} ms after its batch began`);
    Object.assign(progress, { lastToken: token, isWorking: true });
    return work().finally(() => (progress.isWorking = false));
  }

  checkSent(host: Host, { op, token, reason }: WireMessage): void {
    const entry = op === "release" ? this.#entries.get(host)?.get(token) : undefined;
    if (entry === undefined) return;
    const { simulator } = this.#store;
    if (this.#tenancy.activeLeases.has(entry))
      simulator.fail("isolated", `${host.machine.name} reports lease ${token} before its tenant has left`);
    if (reason === "not_started")
      simulator.fail("billed", `${host.machine.name} reports that lease ${token} never ran`);
  }

  /** `state` does not have the event yet. */
  #checkEvent({ state }: History, { type, data }: LedgerEvent): void {
    const { simulator } = this.#store;
    if (type === "LeaseGranted" && data.batchToken !== undefined) {
      const execution = state.executions.get(data.tenantId, data.executionId)!;
      const { ringEntries, items } = state.queue.getPipelineQueueOrThrow(execution);
      const hasIdleMember = ringEntries.some(({ ring }) => ring.idleSlots.length >= ring.active.size + items.size - 1);
      if (hasIdleMember && state.queue.getRemainingConcurrency(data.tenantId) > 0)
        simulator.fail("fair", `lease ${data.token} waits in a batch although an idle member could start it`);
    } else if (type === "LeaseGranted") {
      if (state.members.getSlot(data.memberId)!.process.ring!.active.toArray().at(-1)!.dueRound > 0)
        simulator.count("batch: a tenant waited for its deficit");
    } else if ("heldMs" in data) {
      if (isUnstarted(data)) simulator.count("batch: an execution was returned before it started");
      if (data.isBatchLoss) simulator.count("batch: a lease was lost with its batch");
      const { batchToken = data.token } = state.leases.get(data.token)!;
      if (batchToken !== data.token && data.outcome === "completed")
        simulator.count("batch: a further execution completed");
    }
  }
}
