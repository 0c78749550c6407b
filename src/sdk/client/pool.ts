import type { EventType, ExecutionStatus } from "../../events/catalog.ts";
import type { PoolEvent } from "../../events/envelope.ts";
import type { PipelineChecks, Pipelines } from "../pipelines/pipelines.ts";
import type { Declarations } from "../pipelines/typed.ts";
import type { TypedPool } from "./typed-pool.ts";
import { hasCode } from "../../protocol/errors.ts";
import type { Fields, Result } from "../../protocol/operations.ts";
import type { ContainerInfo, Demand, ExecutionInfo, MemberInfo, Page, PoolInfo } from "../../protocol/results.ts";
import type {
  ErasureInfo,
  QueueEntry,
  ScheduleInfo,
  StateEntry,
  Submitted,
  TenantInfo,
} from "../../protocol/results.ts";
import type { PausedInstance, PoolDeletion } from "../../protocol/results.ts";
import type { CompactionInfo } from "../../protocol/results.ts";
import type { ActivityInfo, InstanceInfo, StorageInfo, TenantSummaryPage } from "../../protocol/monitoring.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { cancelMany, retryMany } from "./bulk.ts";
import type { BulkFilter, CancellableStatus } from "./bulk.ts";
import { eraseTenant } from "./erasure.ts";
import type { ErasureOptions } from "./erasure.ts";
import { deletePool } from "./delete-pool.ts";
import type { DeleteOptions } from "./delete-pool.ts";
import { compactPool } from "./compaction.ts";
import type { CompactionOptions } from "./compaction.ts";
import { readEvents, serializeTimeRange } from "./events.ts";
import type { EventOptions } from "./events.ts";
import { readLog } from "./logs.ts";
import type { LogOptions } from "./logs.ts";
import type { LogEntry } from "../../protocol/logs.ts";
import { collectPages } from "../rpc/pages.ts";
import { runProjection } from "./projection.ts";
import type { Projected, ProjectionOptions } from "./projection.ts";
import type { RpcClient } from "../rpc/rpc-client.ts";
import { getTracingApi } from "../tracing/api.ts";
import { traceSubmits } from "../tracing/spans.ts";
import type { TraceSubmit } from "../tracing/spans.ts";
import { ResultWaiters } from "./result-waiters.ts";
import type { ExecutionRef } from "./result-waiters.ts";
import { queryUsage } from "./usage.ts";
import type { UsageEntry, UsageQuery } from "./usage.ts";

export type PoolConfig = Fields<"configure">;
export type Submission = Fields<"submit">;
export type ContainerDefinition = Fields<"ensureContainer">;
export type ScheduleDefinition = Fields<"ensureSchedule">;
export type QueueQuery = Fields<"queue">;

export interface ContainerRef {
  readonly tenantId: string;
  readonly containerId: string;
}

export interface ExecutionQuery {
  readonly tenantId?: string | undefined;
  readonly status?: ExecutionStatus | undefined;
  readonly pipeline?: string | undefined;
  readonly instance?: string | undefined;
  readonly parentExecutionId?: string | undefined;
  /** By submit time. Default: `"oldest"`. */
  readonly order?: "oldest" | "newest" | undefined;
  /** Submit time. `since` is inclusive, and `until` is exclusive. */
  readonly since?: Date | string | undefined;
  readonly until?: Date | string | undefined;
  /** After this time, a search for matches ends its page where it is, even if it is empty. At most 5 s, the default. */
  readonly maxScanMs?: number | undefined;
  readonly limit?: number | undefined;
  readonly after?: string | null | undefined;
}

/** Drops other fields, so that callers can pass a submit result or an execution as the ref. */
function pickExecutionRef({ tenantId, executionId }: ExecutionRef): ExecutionRef {
  return { tenantId, executionId };
}

/** The client API of one pool. Every call is idempotent, and is retried until `requestTimeoutMs`. */
export class Pool {
  readonly name: string;
  readonly #runtime: Runtime;
  readonly #rpcClient: RpcClient;
  readonly #waiters: ResultWaiters;
  readonly #poolKey: string | undefined;
  readonly #pipelines: PipelineChecks | undefined;

  /** Use `client.pool(name)`. */
  constructor(name: string, runtime: Runtime, rpcClient: RpcClient, poolKey?: string, pipelines?: PipelineChecks) {
    this.name = name;
    this.#runtime = runtime;
    this.#rpcClient = rpcClient;
    this.#waiters = new ResultWaiters(rpcClient, runtime.clock);
    this.#poolKey = poolKey;
    this.#pipelines = pipelines;
  }

  /** A view of the pool that gives new work and containers this `poolKey`, and filters `queue` and `demand` by it. */
  withPoolKey(poolKey: string): Pool {
    return new Pool(this.name, this.#runtime, this.#rpcClient, poolKey, this.#pipelines);
  }

  /** A view of the pool whose `submit`, `ensureSchedule` and `result` are typed and validated by `pipelines`. */
  withPipelines<All extends Declarations>(pipelines: Pipelines<All>): TypedPool<All> {
    return new Pool(this.name, this.#runtime, this.#rpcClient, this.#poolKey, pipelines) as unknown as TypedPool<All>;
  }

  /** Creates the pool, or merges `config` into its settings. `null` resets a setting or a tenant to the defaults. */
  configure(config: PoolConfig = {}): Promise<PoolInfo> {
    return this.#rpcClient.call("configure", config);
  }

  /** The pool's settings, leader and counts. */
  info(): Promise<PoolInfo> {
    return this.#rpcClient.call("pool", {});
  }

  /** Permanently removes the pool's history, projections and relay stream. Resolves with the record that remains. */
  delete(options: DeleteOptions = {}): Promise<PoolDeletion> {
    return deletePool(this.#rpcClient, this.#runtime.random, options);
  }

  /** The records of the deleted pools that had this name, oldest first. */
  async deletions(): Promise<PoolDeletion[]> {
    return (await this.#rpcClient.call("deletions", {}, { isUrgent: true })).deletions;
  }

  /** The tenants that are paused or have settings of their own. */
  tenants(): Promise<TenantInfo[]> {
    return collectPages((paging) => this.#rpcClient.call("tenants", paging));
  }

  /**
   * One page of the tenants that have unfinished work, schedules, containers, settings, a pause or recent member time,
   * each with its limits, backlog and member time.
   */
  tenantSummaries(query: Fields<"tenantSummaries"> = {}): Promise<TenantSummaryPage> {
    return this.#rpcClient.call("tenantSummaries", query);
  }

  /** Submits, grants, outcomes and waiting time, by the minute for an `hour` or by 15 minutes for a `day`. */
  activity(query: Fields<"activity"> = {}): Promise<ActivityInfo> {
    return this.#rpcClient.call("activity", query);
  }

  /** Disk use, what is retained, and the progress of removals and erasures. */
  storage(): Promise<StorageInfo> {
    return this.#rpcClient.call("storage", {});
  }

  /** The work that more members could take if they declared `pipelines`. `[]` is any; the default is like the others. */
  demand({ pipelines }: { readonly pipelines?: readonly string[] | undefined } = {}): Promise<Demand> {
    return this.#rpcClient.call("demand", { poolKey: this.#poolKey, pipelines: pipelines as string[] | undefined });
  }

  /** Resolves once the execution is durable. With a `dedupeKey`, the result may be an existing waiting execution. */
  submit(submission: Submission): Promise<Submitted> {
    const api = getTracingApi();
    if (api === undefined) return this.#sendSubmit(submission);
    const send = async (traceSubmit: TraceSubmit): Promise<Submitted[]> => [
      await this.#sendSubmit(traceSubmit({ ...submission })),
    ];
    return traceSubmits(api, { pool: this.name, parent: api.context.active() }, send).then(([submitted]) => submitted!);
  }

  async #sendSubmit(submission: Submission): Promise<Submitted> {
    // The id is generated before the first attempt, so that the controller can deduplicate a retry. Such a retry is not
    // reported as `duplicate`.
    const isIdGenerated = submission?.executionId === undefined;
    const executionId = isIdGenerated ? this.#runtime.random.id() : submission.executionId;
    const submitted = await this.#rpcClient.call("submit", this.#prepareSubmission({ ...submission, executionId }));
    if (isIdGenerated) submitted.duplicate = submitted.executionId !== executionId;
    return this.#pipelines === undefined ? submitted : Object.assign(submitted, { pipeline: submission.pipeline });
  }

  /** Throws `not_found` for an unknown execution. */
  async execution(ref: ExecutionRef): Promise<ExecutionInfo & { input: unknown }> {
    const [execution, { input }] = await Promise.all([
      this.#rpcClient.call("execution", pickExecutionRef(ref)),
      this.#rpcClient.call("input", pickExecutionRef(ref)),
    ]);
    return { ...execution, input };
  }

  /** Resolves when the execution is completed, failed or cancelled. There is no timeout. */
  result(ref: ExecutionRef, { signal }: { signal?: AbortSignal | undefined } = {}): Promise<ExecutionInfo> {
    const [finished, pipelines] = [this.#waiters.waitForResult(ref, signal), this.#pipelines];
    if (pipelines === undefined) return finished;
    return finished.then((execution) => pipelines.checkResult(execution, (ref as { pipeline?: string }).pipeline));
  }

  /** The lines that the execution's attempts have logged, in order. Throws `not_found` for an unknown execution. */
  logs(ref: ExecutionRef, options: LogOptions = {}): AsyncIterable<LogEntry> {
    return readLog(this.#rpcClient, ref, options);
  }

  /** One page of the executions that match all the given filters. */
  async executions(query: ExecutionQuery = {}): Promise<Page<ExecutionInfo>> {
    return this.#rpcClient.call("executions", { ...query, ...serializeTimeRange(query) });
  }

  /** Leased work first, then by tenants ahead, then by position. */
  queue(query: QueueQuery = {}): Promise<Page<QueueEntry>> {
    return this.#rpcClient.call("queue", this.#addPoolKey(query));
  }

  /** Cancels an execution that is not running. */
  async cancel(ref: ExecutionRef): Promise<Result<"cancel">> {
    return this.#rpcClient.call("cancel", pickExecutionRef(ref));
  }

  /**
   * Aborts the signal of the current attempt. Unless the work still succeeds, the execution ends as `cancelled`. With
   * `requeue`, it returns to the front of its queue instead, without using a retry.
   */
  async interrupt(ref: ExecutionRef, options: Pick<Fields<"interrupt">, "requeue"> = {}): Promise<Result<"interrupt">> {
    const execution = await this.#findExecution(ref);
    if (execution === undefined) return "not_found";
    return this.#rpcClient.call("interrupt", { ...options, ...pickExecutionRef(ref), attempt: execution.attempts });
  }

  /** Runs failed or cancelled work again under the same id, with its retries restored. */
  async retry(ref: ExecutionRef): Promise<Result<"retry">> {
    const execution = await this.#findExecution(ref);
    if (execution === undefined) return "not_found";
    return this.#rpcClient.call("retry", { ...pickExecutionRef(ref), run: execution.run });
  }

  /** Cancels the waiting executions that match `filter`, in batches. Resolves with their count. */
  cancelMany(filter: BulkFilter<CancellableStatus>): Promise<number> {
    return cancelMany(this.#rpcClient, filter);
  }

  /** Retries the failed executions that match `filter`, in batches. Resolves with their count. */
  retryMany(filter: BulkFilter<"failed" | "cancelled">): Promise<number> {
    return retryMany(this.#rpcClient, filter);
  }

  /**
   * Stops granting executions to the whole pool, one tenant or one instance, or stops one schedule's ticks. Running work
   * continues, and submits are accepted.
   */
  async pause(target: Fields<"pause"> = {}): Promise<void> {
    await this.#rpcClient.call("pause", target);
  }

  /** Ends only the pause of exactly this target: resuming the pool leaves paused tenants paused. */
  async resume(target: Fields<"unpause"> = {}): Promise<void> {
    await this.#rpcClient.call("unpause", target);
  }

  pausedInstances(query: Pick<Fields<"pausedInstances">, "tenantId" | "instance"> = {}): Promise<PausedInstance[]> {
    return collectPages((paging) => this.#rpcClient.call("pausedInstances", { ...query, ...paging }));
  }

  /** Creates or updates a schedule. An unchanged definition has no effect, and keeps the next tick. */
  async ensureSchedule(definition: ScheduleDefinition): Promise<ScheduleInfo> {
    const submit = this.#prepareSubmission(definition.submit);
    return this.#rpcClient.call("ensureSchedule", { ...definition, submit });
  }

  /** Executions that the schedule has created are kept. */
  async removeSchedule({ tenantId, scheduleId }: Fields<"removeSchedule">): Promise<Result<"removeSchedule">> {
    return this.#rpcClient.call("removeSchedule", { tenantId, scheduleId });
  }

  schedules(query: { tenantId?: string | undefined } = {}): Promise<ScheduleInfo[]> {
    return collectPages((paging) => this.#rpcClient.call("schedules", { ...query, ...paging }));
  }

  /** Leases, and their waiting, held and working time, for each tenant and period. */
  usage(query: UsageQuery = {}): Promise<UsageEntry[]> {
    return queryUsage(this.#rpcClient, query);
  }

  members(): Promise<MemberInfo[]> {
    return collectPages((paging) => this.#rpcClient.call("members", paging));
  }

  /**
   * Permanently drains the member's whole process: it finishes its leases, accepts no more, and leaves the pool. Work
   * that still runs after `deadlineMs` is aborted and requeued without using a retry.
   */
  async drain(
    memberId: string,
    reason = "requested by an operator",
    options: { deadlineMs?: number | undefined } = {},
  ): Promise<void> {
    await this.#rpcClient.call("drain", { ...options, memberId, reason });
  }

  /** Creates the container if it does not exist. Changed metadata restarts it. */
  ensureContainer(definition: ContainerDefinition): Promise<ContainerInfo> {
    return this.#rpcClient.call("ensureContainer", this.#addPoolKey(definition));
  }

  /** The container's state is kept for a later container with the same id. */
  async removeContainer({ tenantId, containerId }: ContainerRef): Promise<Result<"removeContainer">> {
    return this.#rpcClient.call("removeContainer", { tenantId, containerId });
  }

  containers(query: { tenantId?: string | undefined } = {}): Promise<ContainerInfo[]> {
    return collectPages((paging) => this.#rpcClient.call("containers", { ...query, ...paging }));
  }

  /** One page of the instances that have state, by tenant and name. */
  instances(query: Fields<"instances"> = {}): Promise<Page<InstanceInfo>> {
    return this.#rpcClient.call("instances", query);
  }

  /** Sorted by name. A container's `instance` is its id. */
  state(query: { tenantId: string; instance: string }): Promise<StateEntry[]> {
    return collectPages((paging) => this.#rpcClient.call("state", { ...query, ...paging }));
  }

  /** Lets an operator repair state; null deletes. Throws `instance_leased` while the instance is leased. */
  async setState(write: Omit<Fields<"setState">, "writeId">): Promise<void> {
    await this.#rpcClient.call("setState", { ...write, writeId: this.#runtime.random.id() });
  }

  /**
   * Cancels the tenant's work, and permanently removes its schedules, containers, state and content. Resolves when the
   * content is gone, unless the result has a `manualStep`. There is no timeout once the request is recorded.
   */
  eraseTenant(target: Fields<"eraseTenant">, options: ErasureOptions = {}): Promise<ErasureInfo> {
    return eraseTenant(this.#rpcClient, this.#runtime.clock, target, options);
  }

  /** The tenant's latest erasure. Throws `not_found` if it has never been erased. */
  erasure(target: Fields<"erasure">): Promise<ErasureInfo> {
    return this.#rpcClient.call("erasure", target);
  }

  /** Applies `retentionMs` and `contentRetentionMs` now, and resolves when that is complete. */
  compact(options: CompactionOptions = {}): Promise<CompactionInfo> {
    return compactPool(this.#rpcClient, options);
  }

  /** In order, without gaps or duplicates, across reconnects and failovers. */
  events<Type extends EventType = EventType>(options: EventOptions<Type> = {}): AsyncIterable<PoolEvent<Type>> {
    return readEvents(this.#rpcClient, options);
  }

  /** Folds events into a custom state, and yields it after each page. With a checkpoint, it resumes after a restart. */
  project<State, Type extends EventType = EventType>(
    options: ProjectionOptions<State, Type>,
  ): AsyncIterable<Projected<State>> {
    return runProjection(this.#rpcClient, this.#runtime.clock, options);
  }

  #addPoolKey<Request extends object>(fields: Request): Request {
    return this.#poolKey === undefined ? fields : { ...fields, poolKey: this.#poolKey };
  }

  #prepareSubmission<Work extends ScheduleDefinition["submit"]>(work: Work): Work {
    return this.#addPoolKey(this.#pipelines?.checkWork(work) ?? work);
  }

  async #findExecution(ref: ExecutionRef): Promise<ExecutionInfo | undefined> {
    try {
      return await this.#rpcClient.call("execution", pickExecutionRef(ref));
    } catch (error) {
      if (hasCode(error, "not_found")) return undefined;
      throw error;
    }
  }
}

export function isLeased(entry: Pick<QueueEntry, "leasedOnMemberId">): boolean {
  return entry.leasedOnMemberId !== null;
}
