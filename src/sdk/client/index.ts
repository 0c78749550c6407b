// The `leasehold` entry point.
export { Client, connect } from "./client.ts";
export type { ClientOptions } from "./client.ts";
export { isLeased, Pool } from "./pool.ts";
export type { ContainerDefinition, ContainerRef, ExecutionQuery, PoolConfig, QueueQuery, Submission } from "./pool.ts";
export type { ScheduleDefinition } from "./pool.ts";
export { TokenClient } from "./tokens.ts";
export type { TokenClientOptions } from "./tokens.ts";
export type {
  IssuedToken,
  TokenInfo,
  TokenQuery,
  TokenRequest,
  TokenRevocation,
  TokenScope,
} from "../../protocol/tokens.ts";
export type { DeleteOptions } from "./delete-pool.ts";
export type { DeletionProgress, PoolDeletion } from "../../protocol/results.ts";
export type { CompactionOptions } from "./compaction.ts";
export type { CompactionInfo, MaintenanceProgress } from "../../protocol/results.ts";
export type { ActivityBucket, ActivityInfo, DiskUse, StorageInfo } from "../../protocol/monitoring.ts";
export type { InstanceInfo, TenantSummary, TenantSummaryPage } from "../../protocol/monitoring.ts";
export type { ControllerReport, Fault } from "../../protocol/controller-list.ts";
export type { LogOptions } from "./logs.ts";
export type { LogEntry } from "../../protocol/logs.ts";
export type { EventOptions } from "./events.ts";
export type { Projected, ProjectionCheckpoint, ProjectionOptions, Snapshot } from "./projection.ts";
export type { ExecutionRef } from "./result-waiters.ts";
export type { EventData, EventPayload, EventType, ExecutionStatus, Failure } from "../../events/catalog.ts";
export type { Actor, PoolEvent } from "../../events/envelope.ts";
export { errorCodes, LeaseholdError } from "../../protocol/errors.ts";
export type { ErrorCode } from "../../protocol/errors.ts";
export type { ContainerInfo, Demand, ExecutionInfo, MemberInfo, Page, PoolInfo } from "../../protocol/results.ts";
export type { QueueEntry, ScheduleInfo, StateEntry, Submitted, TenantInfo } from "../../protocol/results.ts";
export type { ConnectionOptions } from "../../platform/nats/nats.ts";
export type { ErasureInfo, PausedInstance, ScheduleTick } from "../../protocol/results.ts";
export type { ErasureOptions } from "./erasure.ts";
export type { BulkFilter } from "./bulk.ts";
export type { UsageEntry, UsageQuery } from "./usage.ts";
export { definePipelines } from "../pipelines/pipelines.ts";
export type { Implementation, Pipelines } from "../pipelines/pipelines.ts";
export type { ChildCounts } from "../../events/catalog.ts";
export type { TypedLease, TypedResult } from "../pipelines/typed.ts";
export type { TypedPool, TypedRef } from "./typed-pool.ts";
