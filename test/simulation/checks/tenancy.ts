// Checks members and workers: which tenant is in which process, and which process acts as the owner of a lease.
import type { ProcessHandle } from "../../../src/sdk/member/handle.ts";
import type { ContainerLease, ExecutionLease } from "../../../src/sdk/member/lease.ts";
import type { Store } from "../environment/store.ts";
import type { Machine } from "../environment/simulator.ts";
import type { History } from "./history.ts";
import type { WireMessage } from "./messages.ts";

export type AnyLease = ExecutionLease | ContainerLease;

/** The state that these checks keep for a member or worker process. */
export class Host {
  readonly machine: Machine;
  /** Undefined until its first registration succeeds. */
  handle: ProcessHandle | undefined;
  incarnation = "";
  readonly startedTokens = new Set<number>();
  /** Tokens for which the process has received `lease_lost`. */
  readonly lostTokens = new Set<number>();
  /** Leases whose work has returned. */
  readonly finishedTokens = new Set<number>();
  hasFailedToLeave = false;
  /** Number of its containers' polls that are in flight. */
  openPolls = 0;
  /** The largest `timeoutMs` that the process has sent. */
  maxTimeoutMs = 0;

  constructor(machine: Machine) {
    this.machine = machine;
  }
}

/** A lease that is active in a process, from the first participant's `enter` to the end of its `leave`. */
export interface ActiveLease {
  readonly host: Host;
  readonly lease: AnyLease;
  /** Identifies the member or container, which may have one active lease at a time. */
  readonly slotKey: string;
  /** The ledger that was in use when it began. */
  readonly history: History;
  /** When it began to run unfenced while another owner exists, or after the ledger revoked its lease. */
  conflictSince: number | undefined;
}

export class TenancyCheck {
  readonly activeLeases = new Set<ActiveLease>();
  /** Execution run to its number of acknowledged page writes. */
  readonly syncedPages = new Map<string, number>();
  readonly #store: Store;

  constructor(store: Store) {
    this.#store = store;
    store.simulator.afterEachStep.push(() => this.#checkOwners());
  }

  recordEnter(host: Host, lease: AnyLease): void {
    const { simulator } = this.#store;
    const { token, tenantId } = lease;
    const { name } = host.machine;
    const slotKey = "memberId" in lease ? `member ${lease.memberId}` : `container ${tenantId}/${lease.containerId}`;
    simulator.trace?.(name, `enters lease ${token} of tenant ${tenantId} as ${slotKey}`);
    const other = [...this.activeLeases].find(
      (activeLease) => activeLease.host === host && activeLease.slotKey === slotKey,
    );
    if (other !== undefined)
      simulator.fail("isolated", `${slotKey} of ${name} starts lease ${token} inside lease ${other.lease.token}`);
    if (host.hasFailedToLeave)
      simulator.fail("isolated", `${name} starts lease ${token} after a tenant failed to leave`);
    if ("memberId" in lease && host.startedTokens.has(token))
      simulator.fail("one outcome", `${name} runs lease ${token} twice`);
    host.startedTokens.add(token);
    this.activeLeases.add({ host, lease, slotKey, history: this.#store.history, conflictSince: undefined });
  }

  recordLeave(host: Host, lease: AnyLease): void {
    this.#store.simulator.trace?.(host.machine.name, `has left lease ${lease.token}`);
    for (const activeLease of this.activeLeases) if (activeLease.lease === lease) this.activeLeases.delete(activeLease);
  }

  checkSent(host: Host, { op, token, outcome, output, timeoutMs = 0, incarnation }: WireMessage): void {
    host.incarnation = incarnation;
    host.maxTimeoutMs = Math.max(host.maxTimeoutMs, timeoutMs);
    if (op !== "release") return;
    const { simulator } = this.#store;
    const { name } = host.machine;
    if ([...this.activeLeases].some((activeLease) => activeLease.host === host && activeLease.lease.token === token)) {
      simulator.fail("isolated", `${name} reports lease ${token} before its tenant has left`);
    }
    if (outcome === "completed" && !(host.finishedTokens.has(token) && output.token === token)) {
      simulator.fail(
        "one outcome",
        `${name} reports lease ${token} as completed with an output that its work did not return`,
      );
    }
  }

  #checkOwners(): void {
    for (const activeLease of this.activeLeases)
      if (!activeLease.host.machine.isAlive) this.activeLeases.delete(activeLease);
    for (const activeLease of this.activeLeases) {
      const otherOwner = "containerId" in activeLease.lease ? this.#findOtherOwner(activeLease) : undefined;
      const reason = this.#store.history.leases.get(activeLease.lease.token)?.ending?.data.reason;
      const isRevoked = (reason === "declared_dead" || reason === "superseded") && isActingAsOwner(activeLease);
      if (otherOwner === undefined && !isRevoked) activeLease.conflictSince = undefined;
      else this.#checkConflict(activeLease, otherOwner);
    }
  }

  #findOtherOwner(activeLease: ActiveLease): ActiveLease | undefined {
    for (const other of this.activeLeases) {
      if (
        other !== activeLease &&
        other.slotKey === activeLease.slotKey &&
        isActingAsOwner(activeLease) &&
        isActingAsOwner(other)
      )
        return other;
    }
    return undefined;
  }

  /** The only exception: a lease from a replaced ledger may stay active for one member timeout. */
  #checkConflict(activeLease: ActiveLease, otherOwner: ActiveLease | undefined): void {
    const { simulator, history, histories } = this.#store;
    const { host, lease, slotKey } = activeLease;
    const durationMs = simulator.now - (activeLease.conflictSince ??= simulator.now);
    const isExempt = (each: ActiveLease): boolean =>
      durationMs <= each.host.maxTimeoutMs &&
      (each.history !== history || histories.slice(0, -1).some(({ leases }) => leases.has(each.lease.token)));
    if (isExempt(activeLease) || (otherOwner !== undefined && isExempt(otherOwner))) return;
    simulator.fail(
      "one owner",
      otherOwner === undefined
        ? `${host.machine.name} runs lease ${lease.token} unfenced, although the ledger has revoked it`
        : `${slotKey} has two unfenced owners, ${host.machine.name} and ${otherOwner.host.machine.name}`,
    );
  }
}

/** Whether the process still acts on the lease: it is not fenced, and has not received `lease_lost`. */
function isActingAsOwner({ host, lease }: ActiveLease): boolean {
  return host.handle?.isFenced !== true && !host.lostTokens.has(lease.token);
}
