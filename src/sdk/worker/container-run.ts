// One worker's lease on a container, from its grant to its release. Restarts the container's code when it throws.
import { hash } from "node:crypto";
import { once } from "node:events";
import { collectPages } from "../rpc/pages.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import { hasCode, LeaseholdError } from "../../protocol/errors.ts";
import type { ContainerGrant } from "../../protocol/results.ts";
import { getBackoffMs, sleep } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import { toFailure } from "../member/failure.ts";
import { LeaseHandle } from "../member/lease-handle.ts";
import type { ContainerLease } from "../member/lease.ts";
import { runLeaseLifecycle } from "../member/lease-lifecycle.ts";
import type { Session } from "../member/session.ts";

const INITIAL_RESTART_DELAY_MS = 100;
const MAX_RESTART_DELAY_MS = 30_000;

/** `entries` are in the order of `listState`. */
export function digestState(entries: readonly (readonly [name: string, value: string])[]): string {
  return hash("sha256", JSON.stringify(entries.map(([name, value]) => [name, hash("sha256", value)])));
}

type ContainerCode = (container: ContainerLease) => unknown;

/**
 * One invocation of a container's code. Code that throws often leaks a timer or a loop, which would run concurrently
 * with the next attempt. So each attempt has its own signal, and its lease rejects calls once it has ended.
 */
class ContainerAttempt {
  readonly lease: ContainerLease;
  readonly #leaseHandle: LeaseHandle;
  readonly #abortController = new AbortController();
  #isEnded = false;

  constructor({ leaseHandle, tenantId, containerId, metadata }: ContainerRun) {
    this.#leaseHandle = leaseHandle;
    this.lease = {
      tenantId,
      containerId,
      metadata: structuredClone(metadata ?? null),
      get token(): number {
        return leaseHandle.token;
      },
      signal: AbortSignal.any([leaseHandle.signal, this.#abortController.signal]),
      state: {
        get: async (name) => this.#getActiveHandle().state.get(name),
        set: async (name, value) => this.#getActiveHandle().state.set(name, value),
      },
      submit: async (work) => this.#getActiveHandle().submit(work),
      commit: async (changes) => this.#getActiveHandle().commit(changes),
    };
  }

  readonly abort = (): void => {
    this.#abortController.abort(new LeaseholdError("interrupted", "the container's code threw, and is restarted"));
  };

  end(): void {
    this.#isEnded = true;
    this.abort();
  }

  #getActiveHandle(): LeaseHandle {
    if (!this.#isEnded) return this.#leaseHandle;
    throw new LeaseholdError("lease_lost", "this attempt of the container has ended, and accepts no more calls");
  }
}

export class ContainerRun {
  readonly leaseHandle: LeaseHandle;
  readonly tenantId: string;
  readonly containerId: string;
  readonly isDynamic: boolean;
  /** The code gets a copy, so a reclaim restores the granted metadata even if the code has mutated it. */
  readonly metadata: unknown;
  /** The ledger that granted it. */
  readonly ledgerId: string | undefined;
  /** The digest of the state that earlier owners wrote. */
  initialStateDigest: string | undefined;
  /** The token with which a reclaim has begun to overwrite the stored state. A retry must complete the overwrite. */
  overwritingToken: number | undefined;
  /** Cancels the timeout for its code to stop. */
  cancelStopTimer: Cancel | undefined;
  readonly #code: ContainerCode;

  constructor(session: Session, grant: ContainerGrant, code: ContainerCode) {
    this.#code = code;
    this.leaseHandle = new LeaseHandle(session, grant.token);
    this.tenantId = grant.tenantId;
    this.containerId = grant.containerId;
    this.isDynamic = grant.dynamic;
    this.metadata = grant.metadata;
    this.ledgerId = session.cursor && parseCursor(session.cursor).ledgerId;
  }

  async #loadState(): Promise<Map<string, string>> {
    const entries = await collectPages((paging) => this.leaseHandle.call("listState", paging));
    const state = new Map(entries.map(({ name, value }) => [name, value]));
    this.initialStateDigest = digestState([...state]);
    return state;
  }

  /** Resolves once the signal has aborted and the code has ended. Never rejects. */
  async run(): Promise<void> {
    const { leaseHandle } = this;
    const { session } = leaseHandle;
    const { clock, random } = session.runtime;
    let failureCount = 0;
    for (let consecutiveFailures = 0; leaseHandle.abortReason === undefined;) {
      const startedAt = clock.monotonicMs();
      const failure = await this.#runAttempt();
      if (failure === undefined || leaseHandle.abortReason !== undefined) break;
      const wasUnreachable = leaseHandle.isUnreachableError(failure.thrown);
      if (!wasUnreachable) this.#reportFailure(++failureCount, failure.thrown);
      consecutiveFailures = clock.monotonicMs() - startedAt > MAX_RESTART_DELAY_MS ? 1 : consecutiveFailures + 1;
      // A failure that an unreachable controller caused must not delay the restart once the controller is back.
      const maxMs = wasUnreachable ? session.heartbeatMs : MAX_RESTART_DELAY_MS;
      const backoffMs = getBackoffMs(consecutiveFailures, INITIAL_RESTART_DELAY_MS, maxMs);
      await sleep(clock, backoffMs * (0.75 + random.fraction() / 4), leaseHandle.signal);
      // Running code may continue while the worker is fenced, but none is started: the container may be reassigned.
      while (session.fence.isFenced && !leaseHandle.signal.aborted)
        await sleep(clock, session.heartbeatMs, leaseHandle.signal);
    }
    leaseHandle.end();
  }

  async #runAttempt(): Promise<{ readonly thrown: unknown } | undefined> {
    const { leaseHandle } = this;
    try {
      if (!this.isDynamic) leaseHandle.stateMirror ??= await this.#loadState();
    } catch (thrown) {
      return { thrown };
    }
    const attempt = new ContainerAttempt(this);
    const { lease } = attempt;
    const work = async (): Promise<void> => {
      try {
        await this.#code(lease);
      } catch (thrown) {
        // Abort before the participants leave, so that leaked work stops while the tenant is still set up.
        attempt.abort();
        throw thrown;
      }
      // Code that sets timers or listeners and returns is still running, so the participants leave only on abort.
      if (!lease.signal.aborted) await once(lease.signal, "abort");
    };
    const result = await runLeaseLifecycle(leaseHandle, lease, work, attempt.abort);
    attempt.end();
    return "thrown" in result ? result : undefined;
  }

  #reportFailure(failures: number, thrown: unknown): void {
    const { status } = this.leaseHandle.session;
    status.emit({ type: "error", error: thrown });
    this.leaseHandle.call("containerFailed", { failures, error: toFailure(thrown) }).catch((error: unknown) => {
      if (!hasCode(error, "lease_lost", "fenced", "closed")) status.emit({ type: "error", error });
    });
  }
}
