// The current lease, and the state of `guardProcess()`. Every installed copy of the package shares them.
import { AsyncLocalStorage } from "node:async_hooks";
import { LeaseholdError } from "../../protocol/errors.ts";
import { getSingleton } from "../../protocol/package-copies.ts";
import { getTracingApi } from "../tracing/api.ts";
import type { LeaseTrace } from "./lease-trace.ts";
import type { Attribution, ErrorOwner } from "./attribution.ts";
import type { ContainerLease, ExecutionLease } from "./lease.ts";
import type { Session } from "./session.ts";

/** Timers and promises retain their async context, so the end of a lease clears `lease` in this shared object. */
export interface Scope {
  lease: ExecutionLease | ContainerLease | undefined;
  readonly attribution: Attribution;
  /** Set for the work of a batch's execution. */
  readonly owner?: ErrorOwner;
  readonly trace: LeaseTrace | undefined;
}

const storage = getSingleton("scope", () => new AsyncLocalStorage<Scope | undefined>());

/**
 * The lease that is charged for what the calling code does. It is separate from `storage` because a callback of a shared
 * connection is charged to the lease that uses the connection, but must not get that lease from `currentLease()`.
 */
export const attributionStorage = getSingleton("attribution", () => new AsyncLocalStorage<Attribution | undefined>());

/** Also replaces the caller's trace context, which may be another tenant's. */
export function runInScope<Result>(scope: Scope | undefined, action: () => Result): Result {
  const api = getTracingApi();
  const run = api === undefined ? action : () => api.context.with(scope?.trace?.context ?? api.ROOT_CONTEXT, action);
  return storage.run(scope, () => attributionStorage.run(scope?.attribution, run));
}

export function getScope(): Scope | undefined {
  return storage.getStore();
}

export function isInScope(): boolean {
  return storage.getStore()?.lease !== undefined;
}

/** The lease of the calling code. Throws `no_lease` outside a lease, and in a callback that has outlived its lease. */
export function currentLease<Lease extends ExecutionLease | ContainerLease = ExecutionLease>(): Lease {
  const lease = storage.getStore()?.lease;
  if (lease === undefined)
    throw new LeaseholdError("no_lease", "this code runs outside any lease, or has outlived its own");
  return lease as Lease;
}

/** Declared here, so that its readers do not import the guard's handlers. */
export interface ProcessGuard {
  /** The members and workers that are open. */
  readonly sessions: Set<Session>;
  readonly activeLeases: Set<Attribution>;
  readonly redact: ((text: string) => string) | undefined;
  /** Counts SIGCHLD, which also covers synchronous subprocesses and those of worker threads. */
  subprocessExitCount: number;
  hasTerminationSignal: boolean;
}

/** `guard` is undefined unless `guardProcess()` has been called. */
export const processState = getSingleton<{ guard?: ProcessGuard }>("guard", () => ({}));
