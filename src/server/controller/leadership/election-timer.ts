// Decides when a standby starts an election. If the leader's process has exited, the broker answers a probe with "no
// responders" immediately. The pool's leader is probed when `PeerMonitor` reports its controller as disconnected, or when
// its heartbeat is overdue. A leader that hangs, or whose machine is down, is detected only by the election timeout.
import { addAbortListener } from "node:events";
import { getLeaderSubject } from "../../../protocol/subjects.ts";
import { sleep, waitWithTimeout } from "../../../platform/clock.ts";
import type { Runtime } from "../../../platform/runtime.ts";
import { ELECTION_TIMEOUT_MS } from "./leader-heartbeat.ts";
import { LEADER_HEARTBEAT_MS } from "../../../protocol/limits.ts";
import type { LeaderHeartbeat } from "./leader-heartbeat.ts";
import type { HostContext } from "./host-context.ts";

/** Makes the standby that leads the fewest pools start its election first. */
const DELAY_PER_LED_POOL_MS = 20;
const MAX_DELAY_MS = 150;
/** A standby with a complete store goes first, because it can answer every request. */
const PARTIAL_STORE_DELAY_MS = 300;
/** A leader heartbeat is overdue after this long. */
const PROBE_AFTER_MS = LEADER_HEARTBEAT_MS + 100;

/** Returns whether the broker responded in time. The round trip also reads every message that is still buffered. */
export async function pingBroker({ clock, transport }: Runtime, timeoutMs: number): Promise<boolean> {
  let isConnected = false;
  const flushed = transport.flush().then(() => (isConnected = true));
  await waitWithTimeout(clock, timeoutMs, flushed);
  return isConnected;
}

export class ElectionTimer {
  readonly #context: HostContext;
  readonly #pool: string;
  readonly #isPartial: () => boolean;
  #electionAt = 0;
  #probeAt = Infinity;
  /** The sender of the heartbeat that the current timeout runs from. */
  #leaderId: string | undefined;
  /** Incremented by each `#scheduleElection`, so that the response to an earlier probe is ignored. */
  #generation = 0;
  #sleepAbort = new AbortController();

  constructor(context: HostContext, pool: string, isPartial: () => boolean) {
    this.#context = context;
    this.#isPartial = isPartial;
    this.#pool = pool;
    this.resetTimeout();
    this.#sendProbe(0);
  }

  get isDue(): boolean {
    return this.#electionAt <= this.#now();
  }

  recordHeartbeat({ controllerId, successor }: LeaderHeartbeat): void {
    if (successor === this.#context.controllerId) return this.#scheduleElection(0);
    if (successor === null) return this.#scheduleElection(this.#computeDelayMs());
    this.resetTimeout();
    // A named successor may not have subscribed to probes yet, so only a leader that has sent a heartbeat is probed.
    if (successor === undefined) [this.#leaderId, this.#probeAt] = [controllerId, this.#now() + PROBE_AFTER_MS];
  }

  resetTimeout(): void {
    this.#scheduleElection(ELECTION_TIMEOUT_MS + this.#computeDelayMs());
  }

  /** Resolves when the election is due, or when `signal` aborts. */
  async waitUntilDue(signal: AbortSignal): Promise<void> {
    const { clock } = this.#context.runtime;
    using _wake = addAbortListener(signal, () => this.#sleepAbort.abort());
    using _watcher = this.#context.peers.addWatcher({
      getControllerId: () => this.#leaderId,
      onDisconnected: () => this.#sendProbe(this.#computeDelayMs()),
    });
    while (!signal.aborted) {
      if (this.#probeAt <= this.#now()) this.#sendProbe(this.#computeDelayMs());
      if (!this.isDue) {
        this.#sleepAbort = new AbortController();
        await sleep(clock, Math.min(this.#electionAt, this.#probeAt) - this.#now(), this.#sleepAbort.signal);
      } else if (!(await pingBroker(this.#context.runtime, ELECTION_TIMEOUT_MS))) {
        this.#electionAt = Math.max(this.#electionAt, this.#now() + LEADER_HEARTBEAT_MS);
      } else if (this.isDue) {
        break;
      }
    }
  }

  /** If no leader is subscribed, schedules the election after `delayMs` instead of the full timeout. */
  #sendProbe(delayMs: number): void {
    const generation = this.#generation;
    this.#probeAt = Infinity;
    this.#context.sendProbe(getLeaderSubject(this.#pool), {}, () => {
      if (generation === this.#generation) this.#scheduleElection(delayMs);
    });
  }

  #computeDelayMs(): number {
    const { ledPools, runtime } = this.#context;
    const delayMs = Math.min(MAX_DELAY_MS, (ledPools.size + runtime.random.fraction()) * DELAY_PER_LED_POOL_MS);
    return this.#isPartial() ? PARTIAL_STORE_DELAY_MS + delayMs : delayMs;
  }

  #scheduleElection(delayMs: number): void {
    this.#electionAt = this.#now() + delayMs;
    this.#probeAt = Infinity;
    this.#leaderId = undefined;
    this.#generation += 1;
    this.#sleepAbort.abort();
  }

  #now(): number {
    return this.#context.runtime.clock.monotonicMs();
  }
}
