// The types that the page and the controller exchange. They are not part of the public API.
import type { UsageTotals } from "../../events/usage-totals.ts";
import type { Failure } from "../../events/catalog.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { ContainerInfo, ExecutionInfo, MemberInfo, Page, PoolInfo } from "../../protocol/results.ts";
import type { QueueEntry, Rotation } from "../../protocol/results.ts";

export type WorkFilter = Readonly<
  Pick<Fields<"executions">, "tenantId" | "status" | "pipeline" | "instance" | "parentExecutionId" | "order">
>;

/** Each view reads the fields that apply to it. */
export interface SnapshotQuery extends WorkFilter {
  /** Default: all. */
  readonly views?: readonly (ViewName | "info")[] | undefined;
  /** A ledger position. Default: the current state. */
  readonly at?: number | undefined;
  /** With `at`: a time between that event and the next, in epoch milliseconds. */
  readonly time?: number | undefined;
  /** With `at`: also lists what finished before the nearest snapshot, which takes a replay of the retained history. */
  readonly shouldReplayAll?: boolean | undefined;
  readonly poolKey?: string | undefined;
  readonly kindId?: string | undefined;
  readonly after?: string | undefined;
  readonly limit?: number | undefined;
  /** The duration that the timeline covers. */
  readonly spanMs?: number | undefined;
  /** The execution that is open. */
  readonly storyTenantId?: string | undefined;
  readonly storyExecutionId?: string | undefined;
}

/** A count that stops at a limit. */
export interface BoundedCount {
  readonly count: number;
  readonly isComplete: boolean;
}

export type ListedExecution = Omit<ExecutionInfo, "output" | "progress" | "lateError">;

/** The results of the pool's queries. */
export interface PoolViews {
  readonly rotation: Rotation;
  /** `isTruncated`: the queue continues, but this is the last page that can be read in its order. */
  readonly queue: Page<QueueEntry> & { readonly isTruncated: boolean };
  readonly queueCount: BoundedCount;
  /** `listedSince` is set at a past position, if executions that were submitted earlier are omitted. */
  readonly executions: Page<ListedExecution> & { readonly listedSince?: string };
  readonly executionCount: BoundedCount;
  readonly members: Page<MemberInfo>;
  readonly containers: Page<ContainerInfo>;
  readonly execution: ExecutionInfo | null;
}

/** One lease. Times are in epoch milliseconds. */
export interface LeaseInterval {
  readonly token: number;
  readonly memberId: string;
  readonly tenantId: string;
  readonly executionId: string;
  readonly start: number;
  /** Both are null while it is held. */
  readonly end: number | null;
  readonly outcome: string | null;
}

export interface Timeline {
  readonly from: number;
  readonly to: number;
  /** Whether it covers less than the requested span, because there were too many events. */
  readonly isCut: boolean;
  readonly bars: LeaseInterval[];
}

export interface TenantUsage extends UsageTotals {
  readonly tenantId: string;
  /** Its open leases, and their time so far. Neither is included in the other totals. */
  runningCount: number;
  runningMs: number;
}

export interface UsageSummary {
  readonly since: number;
  /** A cached summary is older than its snapshot. */
  readonly until: number;
  readonly tenantCount: number;
  /** The tenants with the largest sum of `heldMs` and `runningMs`. */
  readonly top: TenantUsage[];
}

export interface StoreLag {
  /** Its number under `projections/`. */
  readonly store: string;
  readonly position: number | null;
  readonly problem: string | null;
}

/** The data that is read from the ledger and the checkpoint stores. */
export interface ArchiveViews {
  readonly timeline: Timeline;
  /** Null while no stored projection can be used. */
  readonly usage: UsageSummary | null;
  /** Always current, because the ledger does not record it. */
  readonly lag: { readonly head: number; readonly stores: StoreLag[] };
}

export type ViewName = keyof (PoolViews & ArchiveViews);

export type Snapshot<Name extends ViewName = never> = Pick<PoolViews & ArchiveViews, Name> & {
  readonly info: PoolInfo;
  readonly isPast: boolean;
  /** The time of the views, in epoch milliseconds. */
  readonly time: number;
  /** The last position that retention has removed, or 0, and the last position of the ledger. */
  readonly start: number;
  readonly head: number;
};

export interface HistoryQuery {
  readonly tenantId: string;
  readonly executionId: string;
  /** The execution's submit and finish times, which limit the range that is read. */
  readonly since: string;
  readonly until?: string | undefined;
  readonly at: number;
  /** Continues an earlier response: its `scannedThrough`, and the position of the last grant among its steps. */
  readonly after?: number | undefined;
  readonly grantPosition?: number | undefined;
}

export interface HistoryStep {
  readonly position: number;
  readonly at: string;
  readonly type: string;
  readonly text: string;
  readonly actor: string | null;
  readonly error: Failure | undefined;
}

export interface ExecutionHistory {
  readonly steps: HistoryStep[];
  readonly scannedThrough: number;
  readonly hasMore: boolean;
}

export interface ExecutionSearch {
  readonly tenantIds: string[];
  /** False if further tenants may have an execution with the id. */
  readonly isComplete: boolean;
}
