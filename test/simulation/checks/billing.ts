// Compares each lease's billed time with the heartbeats delivered to a controller, which the ledger does not record.
import type { LedgerEvent } from "../../../src/storage/ledger/chain.ts";
import type { Network } from "../environment/network.ts";
import type { Store } from "../environment/store.ts";
import { START_TIME_MS } from "../environment/simulator.ts";
import type { History } from "./history.ts";
import { parsePacket } from "./messages.ts";

/** Each controller rounds its own clock to milliseconds. */
const TOLERANCE_MS = 5;

export class BillingCheck {
  readonly #store: Store;
  /** Token to the last delivery time of a message that reports the lease as running. */
  readonly #heartbeatTimes = new Map<number, number>();

  constructor(network: Network, store: Store) {
    this.#store = store;
    network.onDelivered.push((packet) => {
      for (const { op, incarnation, leases } of parsePacket(packet)) {
        for (const token of leases ?? (op === "heartbeat" ? this.#listTokens(incarnation) : []))
          this.#heartbeatTimes.set(token, START_TIME_MS + store.simulator.now);
      }
    });
    store.onAppended.push((history, body) => this.#checkEvent(history, body));
  }

  /** A heartbeat without `leases` covers all leases of its process. */
  #listTokens(incarnation: string): number[] {
    const process = [...this.#store.history.state.members.table.values()].find(
      (each) => each.incarnation === incarnation,
    );
    return [...(process?.leases ?? [])].map(({ token }) => token);
  }

  #checkEvent(history: History, { type, data, at }: LedgerEvent): void {
    const { simulator } = this.#store;
    // After a clock jump, pool time is not comparable with simulator time.
    if (!("heldMs" in data) || simulator.counters.has("fault: jump a clock")) return;
    const { token, heldMs, workMs } = data;
    const { grantedAt, lastCallAt, restoredGap } = history.leases.get(token)!;
    const lastSeenAt = Math.max(lastCallAt, this.#heartbeatTimes.get(token) ?? 0);
    // An expiry that the holder reports proves that the holder is alive.
    let maxHeldMs = type === "LeaseLost" ? lastSeenAt - grantedAt : Infinity;
    // A backup that is up to date causes no election.
    const electedAt = history.state.settings.election!.at;
    if (
      restoredGap !== undefined &&
      (type === "LeaseReleased" ? lastCallAt : lastSeenAt) < restoredGap.to &&
      electedAt >= restoredGap.to
    ) {
      const observedMs = at - grantedAt - (restoredGap.to - restoredGap.from);
      maxHeldMs = Math.min(maxHeldMs, Math.max(observedMs, workMs));
      simulator.count("check: a lease from a backup was not billed for the backup's age");
    }
    if (heldMs <= maxHeldMs + TOLERANCE_MS) return;
    simulator.fail("billed", `lease ${token} bills ${heldMs} ms, but was held for at most ${maxHeldMs} ms`);
  }
}
