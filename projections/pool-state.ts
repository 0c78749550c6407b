import type { ExecutionStatus } from "../src/events/catalog.ts";
import { Activity } from "./activity.ts";
import { AppliedRequests } from "./applied-requests.ts";
import { ChildResults } from "./child-results.ts";
import { Children } from "./children.ts";
import { Containers } from "./containers.ts";
import { DedupeIndex } from "./dedupe.ts";
import { Executions, isFinished, listPayloadPositions } from "./executions.ts";
import type { Execution } from "./executions.ts";
import { foldChildOutcome } from "./fold-children.ts";
import { findShare } from "./fold-shares.ts";
import { Footprints } from "./footprints.ts";
import { History } from "./history.ts";
import type { HistoryTable } from "./history.ts";
import { InstancePauses } from "./instance-pauses.ts";
import { InstanceStateTable } from "./instance-state.ts";
import { Instances } from "./instances.ts";
import { Leases } from "./leases.ts";
import { Logs } from "./logs.ts";
import { Members } from "./members.ts";
import { Payloads } from "./payloads.ts";
import { FairQueue } from "./queue.ts";
import { Retention } from "./retention.ts";
import { Schedules } from "./schedules.ts";
import { Settings } from "./settings.ts";
import { EMPTY_CHECKPOINT, Table } from "./tables.ts";
import type { ChangeSource, Checkpoint } from "./tables.ts";
import { TenantErasures } from "./tenant-erasures.ts";
import { Throttling } from "./throttling.ts";
import { Usage } from "./usage.ts";
import { Workloads } from "./workloads.ts";

/** Increment it when a fold or a row changes its meaning. Stored projections of another version are rebuilt. */
export const PROJECTION_VERSION = 9;

/** Fewer than are folded between two collections of the young generation. */
const EVENTS_PER_REALLOCATION = 1_000;

/** Above this total, queued executions wait long enough that they are evicted to the store. */
export const MAX_QUEUE_CACHE_BYTES = 16 * 1024 * 1024;

interface Progress {
  /** The position and time of the last event. */
  position: number;
  at: number;
  lastToken: number;
  /** When a worker last began to reclaim containers from a ledger that this one replaced. */
  reclaimingSince: number;
}

/** All of a pool's projections. Commands and queries read it, and only `foldEvent` modifies it. */
export class PoolState {
  readonly progress: Progress;
  readonly settings: Settings;
  readonly footprints = new Footprints();
  readonly payloads: Payloads;
  readonly history: History;
  readonly executions: Executions;
  readonly children: Children;
  readonly childResults: ChildResults;
  readonly instances: Instances;
  readonly instancePauses: InstancePauses;
  readonly dedupe: DedupeIndex;
  readonly throttling: Throttling;
  readonly queue: FairQueue;
  readonly schedules: Schedules;
  readonly members: Members;
  readonly leases: Leases;
  readonly logs: Logs;
  readonly containers: Containers;
  readonly instanceState: InstanceStateTable;
  /** The ids of operators' state writes, by tenant, so that none is applied twice. */
  readonly appliedWriteIds: HistoryTable<true>;
  readonly appliedRequests: AppliedRequests;
  readonly usage: Usage;
  readonly workloads: Workloads;
  readonly activity: Activity;
  readonly retention: Retention;
  readonly tenantErasures: TenantErasures;
  /** All tables except the executions and the payloads, which are stored separately. */
  readonly tables: readonly ChangeSource[];
  readonly #progressTable = new Table<Progress>("progress");
  #reallocateAtPosition = 0;

  constructor(checkpoint: Checkpoint = EMPTY_CHECKPOINT, getCacheLimitBytes = (): number => MAX_QUEUE_CACHE_BYTES) {
    const [progress] = [...checkpoint.listRows(this.#progressTable.name)] as Progress[];
    this.progress = progress ?? { position: 0, at: 0, lastToken: 0, reclaimingSince: 0 };
    this.settings = new Settings(checkpoint);
    this.retention = new Retention(checkpoint);
    this.history = new History(checkpoint, this.retention, this.progress);
    this.payloads = new Payloads(checkpoint);
    this.dedupe = new DedupeIndex(this.history);
    this.throttling = new Throttling(checkpoint);
    this.schedules = new Schedules(checkpoint, this.payloads, this.footprints);
    this.tenantErasures = new TenantErasures(checkpoint);
    this.queue = new FairQueue(
      checkpoint,
      this.settings,
      this.throttling,
      this.tenantErasures,
      this.footprints,
      this.progress,
    );
    this.children = new Children(checkpoint, this.history, this.footprints, ({ token }) => this.leases.get(token));
    this.childResults = new ChildResults(checkpoint, this.payloads);
    this.instancePauses = new InstancePauses(checkpoint, this.footprints);
    this.instances = new Instances(this.children, this.instancePauses);
    this.executions = new Executions(
      checkpoint,
      this.history,
      this.queue,
      this.children,
      this.footprints,
      getCacheLimitBytes,
    );
    this.members = new Members(checkpoint, this.history, this.settings, this.queue.rings);
    this.leases = new Leases(checkpoint, this.history);
    this.logs = new Logs(checkpoint, this.history, this.payloads);
    this.containers = new Containers(checkpoint, this.history, this.payloads, this.footprints);
    this.instanceState = new InstanceStateTable(checkpoint, this.payloads);
    this.appliedWriteIds = this.history.createTable("write-ids");
    this.appliedRequests = new AppliedRequests(this.history);
    this.usage = new Usage(checkpoint);
    this.workloads = new Workloads(checkpoint, this.settings, this.progress);
    this.activity = new Activity(checkpoint, this.settings, this.progress);
    this.tables = [
      this.#progressTable,
      this.settings.poolTable,
      this.settings.tenantTable,
      this.history.greatestIds.table,
      this.dedupe.joined,
      this.children.groupTable,
      this.children.linkTable,
      this.children.finishedIds,
      this.children.attachedIds,
      this.childResults.pages,
      this.throttling.pauses,
      this.instancePauses.table,
      this.throttling.throttles,
      this.throttling.grantTimes,
      this.throttling.faults.table,
      this.queue.table,
      this.queue.rings.shares.table,
      this.queue.rings.shares.clocks,
      this.queue.rings.deficits.table,
      this.queue.rings.deficits.rounds,
      this.schedules.table,
      this.members.table,
      this.members.latestIncarnations,
      this.members.departures,
      this.leases.table,
      this.leases.lateErrorTokens,
      this.logs.livePages,
      this.logs.sealedPages,
      this.containers.table,
      this.containers.tombstones,
      this.instanceState.table,
      this.appliedWriteIds,
      this.appliedRequests.table,
      this.usage.table,
      this.workloads.table,
      this.activity.table,
      this.retention.table,
      this.retention.pendingRemovals,
      this.retention.erasures,
      this.tenantErasures.table,
    ];

    for (const lease of this.leases.listLeases()) {
      this.members.attachLease(lease);
      const share = findShare(this, lease);
      if (share !== undefined && this.leases.batches.isFirst(lease)) share.leaseCount += 1;
    }
    for (const execution of checkpoint.listLiveExecutions()) {
      this.indexExecution(execution);
      // Evict after each one, or a queue that fits the heap as references would not fit during the load.
      this.executions.markStored();
    }
    for (const lease of this.leases.listLeases())
      if (!this.leases.batches.isFirst(lease)) this.queue.adjustLeaseCount(lease.tenantId, -1);
    this.queue.rings.finishLoading();
    this.markStored();
  }

  /** How many rows the next checkpoint has to write. */
  get changeCount(): number {
    return this.tables.reduce((sum, table) => sum + table.changeCount, this.executions.changed.size);
  }

  /** The number of scheduled, held, queued and waiting executions. */
  getWaitingCount(tenantId: string): number {
    return this.queue.getQueuedCount(tenantId) + this.executions.getDeferredCount(tenantId);
  }

  /** Call when a checkpoint includes all changes, so that finished executions can be evicted. */
  markStored(): void {
    for (const table of this.tables) table.markStored();
    this.executions.markStored();
    this.payloads.markStored(this.progress.position);
    this.usage.markStored();
    this.activity.markStored();
    this.reallocateIfDue();
    this.#progressTable.put("progress", this.progress);
  }

  /** Call between two commits. See `reallocateCollection`. */
  reallocateIfDue(): void {
    if (this.progress.position < this.#reallocateAtPosition) return;
    this.#reallocateAtPosition = this.progress.position + EVENTS_PER_REALLOCATION;
    for (const each of [this.executions, this.footprints, this.queue, this.members, this.leases.table])
      each.reallocate();
  }

  /** Adds `execution` to every index that applies to its status. */
  indexExecution(execution: Execution): void {
    if (execution.status === "queued") {
      execution.joined ??= this.progress.position;
      execution.queuedAt ??= this.progress.at;
    }
    this.executions.addToIndex(execution);
    this.instances.addToIndex(execution);
    this.dedupe.addToIndex(execution);
    if (!isFinished(execution.status)) this.children.addToIndex(execution);
    if (execution.status === "leased") this.queue.adjustLeaseCount(execution.tenantId, 1);
    if (execution.status === "queued") this.queue.add(execution, this.progress.position);
  }

  setExecutionStatus(execution: Execution, status: ExecutionStatus, dueAt?: number): void {
    this.executions.removeFromIndex(execution);
    this.instances.removeFromIndex(execution);
    this.dedupe.removeFromIndex(execution);
    this.children.removeFromIndex(execution);
    if (execution.status === "leased") this.queue.adjustLeaseCount(execution.tenantId, -1);
    if (execution.status === "queued") this.queue.remove(execution);
    execution.status = status;
    execution.changedAt = this.progress.at;
    execution.dueAt = dueAt;
    if (isFinished(status)) this.#moveToHistory(execution);
    if (status === "completed" || status === "failed" || status === "cancelled") this.activity.increment(status);
    this.workloads.applyStatus(execution);
    this.indexExecution(execution);
  }

  /** `change` may modify sort keys. The status, the waiting time and the tenant's turn are preserved. */
  reindexExecution(execution: Execution, change: () => void): void {
    const indexes = [this.executions, this.instances];
    for (const index of indexes) index.removeFromIndex(execution);
    if (execution.status === "queued") this.queue.reorder(execution, change);
    else change();
    for (const index of indexes) index.addToIndex(execution);
  }

  #moveToHistory(execution: Execution): void {
    const { status, inputPosition } = execution;
    for (const position of listPayloadPositions(execution)) this.payloads.release(position);
    if (status === "completed") this.payloads.evict(inputPosition);
    if (status !== "completed" && inputPosition !== undefined && this.retention.current.format2Position === undefined)
      this.payloads.retainForRetry(inputPosition);
    execution.finishPosition = this.progress.position;
    this.logs.seal(execution);
    execution.inputBytes = 0;
    execution.joined = undefined;
    foldChildOutcome(this, execution);
  }
}
