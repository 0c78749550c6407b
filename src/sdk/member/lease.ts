// The public types of a lease.
import type { ChildCounts } from "../../events/catalog.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { ExecutionInfo, ScheduleTick, Submitted } from "../../protocol/results.ts";

/** A child submission: new work for the lease's own tenant. */
export type HandIn = Omit<Fields<"submit">, "tenantId">;

declare const yielded: unique symbol;

/** What `yield()` and `waitForChildren()` return. A typed pipeline's handler may return it in place of its output. */
export type Yielded = void & { readonly [yielded]: true };

export interface LeaseState {
  /** Resolves with null if `name` is not set. */
  get(name: string): Promise<string | null>;
  /** Resolves once the value is durable. Null deletes it. */
  set(name: string, value: string | null): Promise<void>;
}

export interface Changes {
  readonly submit?: readonly HandIn[] | undefined;
  readonly state?: Readonly<Record<string, string | null>> | undefined;
}

export interface Lease {
  readonly tenantId: string;
  /** The fencing token, higher than every earlier one in the pool. Pass it to your database to reject stale holders. */
  readonly token: number;
  /** Aborts when the work should stop. Its `reason` is a `LeaseholdError`. */
  readonly signal: AbortSignal;
  /** Scoped to the tenant and the instance. Throws `no_instance` for an execution without an instance. */
  readonly state: LeaseState;
  submit(work: HandIn): Promise<Submitted>;
  /** Submits work and writes state atomically, in one append. */
  commit(changes: Changes): Promise<Submitted[]>;
}

export interface ExecutionLease<Input = unknown> extends Lease {
  readonly executionId: string;
  readonly pipeline: string;
  readonly pipelineName: string | null;
  readonly instance: string | null;
  readonly input: Input;
  /** The W3C trace context that the submit carried. */
  readonly traceparent: string | null;
  readonly tracestate: string | null;
  /** The tick that submitted this execution, or null if no schedule did. */
  readonly schedule: Readonly<ScheduleTick> | null;
  /** Starts at 1. */
  readonly attempt: number;
  readonly memberId: string;
  /** Makes the lease last at least `ms` from now. */
  extend(ms: number): Promise<void>;
  /** Aborts when the process begins to drain. Long-running work can then save its progress and `yield()`. */
  readonly draining: AbortSignal;
  /** Aborts `signal`. However the work then ends, the execution is requeued at the front without using a retry. */
  yield(): Yielded;
  /**
   * Return its result. The attempt then ends without using a retry, and the execution is `waiting` until each of its
   * children has an outcome. After that the work runs again from the start, with a higher `waitCount`.
   */
  waitForChildren(): Yielded;
  /** How many times this run has waited for its children. */
  readonly waitCount: number;
  /** The children of this run, as of the grant or of this lease's last submit. */
  readonly children: Readonly<ChildCounts>;
  /** The children of this run that have an outcome, in the order in which they were submitted. */
  listChildren(): AsyncIterable<ExecutionInfo>;
  /** Reports progress. Calls are throttled: one value per second is recorded, and the last value. */
  progress(value: unknown): void;
  /** Adds a line to the execution's log. It never throws or waits, and the lines are recorded before the outcome. */
  log(message: string, fields?: object): void;
}

export interface ContainerLease<Metadata = unknown> extends Lease {
  readonly containerId: string;
  readonly metadata: Metadata;
}

/** Sets a tenant up in the process before the work, and removes every trace of it afterwards. */
export interface Participant<LeaseType extends Lease = ExecutionLease> {
  readonly name: string;
  enter?(lease: LeaseType): unknown;
  /** Runs whenever `enter` was called, even if that threw. If it throws, the process is drained. */
  leave?(lease: LeaseType): unknown;
}
