// Tracks process heartbeats and their deadlines, in memory only.
//
// A deadline expires only up to the last echo of the leader's own heartbeat. The broker delivers in order, so when an
// echo arrives, every process heartbeat that reached the broker earlier has been read. A late echo means that the
// leader was stalled or disconnected, so every process then gets a full timeout again.
import type { Lease } from "../../../../projections/leases.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Process } from "../../../../projections/process.ts";
import { LEADER_HEARTBEAT_MS } from "../../../protocol/limits.ts";

interface HeartbeatRecord {
  readonly at: number | undefined;
  /** The time by which the process has fenced itself, unless another heartbeat arrives. */
  readonly deadline: number;
}

export class FailureDetector {
  readonly #state: PoolState;
  readonly #records = new WeakMap<Process, HeartbeatRecord>();
  readonly #leaseHeartbeats = new WeakMap<Lease, number>();
  #reachableSince = 0;
  #lastEchoAt = 0;
  /** Every message that was sent to this controller up to this time has arrived. */
  #receivedThrough = 0;

  constructor(state: PoolState, now: number) {
    this.#state = state;
    this.resetDeadlines(now);
  }

  get leaderHeartbeatMs(): number {
    return Math.min(LEADER_HEARTBEAT_MS, this.#state.settings.pool.memberTimeoutMs / 4);
  }

  /** The start of the current period in which members could reach this controller. */
  get reachableSince(): number {
    return this.#reachableSince;
  }

  isReachable(now: number): boolean {
    const { memberTimeoutMs, heartbeatMs } = this.#state.settings.pool;
    // A shorter outage cannot have dropped all heartbeats of a live process.
    return now - this.#lastEchoAt <= this.leaderHeartbeatMs + (memberTimeoutMs - heartbeatMs) / 2;
  }

  getProcessHeartbeatAt(process: Process): number | undefined {
    return this.#records.get(process)?.at;
  }

  getLastHeartbeatAt(lease: Lease): number | undefined {
    return this.#leaseHeartbeats.get(lease);
  }

  /**
   * `reportedTimeoutMs` is the timeout that the process applies, which may be an earlier, longer setting. `tokens` are
   * the leases that it runs. A heartbeat without `tokens` covers the leases that it is known to have run in this term:
   * after a restore, the ledger may list leases that it finished long ago.
   */
  recordHeartbeat(
    process: Process,
    now: number,
    reportedTimeoutMs: number | undefined,
    tokens?: readonly number[],
  ): void {
    this.#records.set(process, { at: now, deadline: this.#getDeadline(now, reportedTimeoutMs) });
    // A heartbeat that was buffered during an election or a stall does not prove that its sender still runs.
    if (this.#receivedThrough === 0 || !this.isReachable(now)) return;
    const reportedTokens = tokens && new Set(tokens);
    for (const lease of process.leases) {
      const isRunning =
        reportedTokens?.has(lease.token) ?? (lease.unobservedMs === 0 || this.#leaseHeartbeats.has(lease));
      if (isRunning) this.#leaseHeartbeats.set(lease, now);
    }
  }

  /**
   * Called when a registration is decided and when it is answered. Never shortens a deadline from a later heartbeat.
   */
  extendDeadline(process: Process, decidedAt: number, reportedTimeoutMs: number | undefined): void {
    const { at = 0, deadline = 0 } = this.#records.get(process) ?? {};
    this.#records.set(process, {
      at: Math.max(at, decidedAt),
      deadline: Math.max(deadline, this.#getDeadline(decidedAt, reportedTimeoutMs)),
    });
  }

  recordEcho(sentAt: number, now: number): void {
    if (!this.isReachable(now)) this.resetDeadlines(now);
    this.#lastEchoAt = now;
    this.#receivedThrough = sentAt;
  }

  resetDeadlines(now: number): void {
    this.#reachableSince = this.#lastEchoAt = now;
    const fencingDeadline = this.#state.settings.getFencingDeadline(now);
    for (const process of this.#state.members.table.values()) {
      const { at, deadline = 0 } = this.#records.get(process) ?? {};
      this.#records.set(process, { at, deadline: Math.max(deadline, fencingDeadline) });
    }
  }

  listOverdueProcesses(): Process[] {
    return [...this.#state.members.table.values()].filter(
      (process) => this.#records.get(process)!.deadline <= this.#receivedThrough,
    );
  }

  #getDeadline(receivedAt: number, reportedTimeoutMs: number | undefined): number {
    const { settings } = this.#state;
    return reportedTimeoutMs === undefined
      ? settings.getFencingDeadline(receivedAt)
      : receivedAt + Math.max(reportedTimeoutMs, settings.pool.memberTimeoutMs);
  }
}
