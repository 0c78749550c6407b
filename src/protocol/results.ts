// Result schemas. Times are ISO 8601 in UTC, and fields that do not apply are null.
import { z } from "zod";
import {
  advertisedPipeline,
  childCounts,
  executionStatus,
  failure,
  rateLimit,
  role,
  schedulingMode,
  workOptions,
} from "../events/catalog.ts";
import { errorCodes } from "./errors.ts";

const string = z.string();
const integer = z.int();
const time = z.iso.datetime();

export function page<Entry extends z.ZodType>(entry: Entry) {
  return z.object({ entries: z.array(entry), next: string.nullable() });
}

/** The `error` of a reply that is not `ok`. */
export const rejection = z.object({
  code: z.enum(errorCodes),
  message: string,
  resumeCursor: string.optional(),
  isIndexing: z.literal(true).optional(),
});

export const submitted = z.object({ tenantId: string, executionId: string, duplicate: z.boolean() });

/** What blocks the grant of a queued execution, other than its turn and an idle member. */
const blockedBy = z
  .enum([
    "pool_paused",
    "tenant_paused",
    "instance_paused",
    "deadlock",
    "tenant_erasing",
    "crash_backoff",
    "memory_limit",
    "rate_limited",
    "max_concurrent",
    "no_member",
  ])
  .nullable();

/** Present only while an interrupted lease has not ended: what is to become of its execution. */
const interruption = z.enum(["cancel", "requeue"]).optional();

export const queueEntry = z.object({
  executionId: string,
  borrowerTenantId: string,
  pipelineRtId: string,
  pipelineName: string.nullable(),
  executionClass: integer,
  queuedAtUtc: time,
  positionInTenant: integer,
  tenantsAheadInRotation: integer,
  leasedOnMemberId: string.nullable(),
  leaseExpiresAtUtc: time.nullable(),
  /** Present only if the request has `explain`. */
  blockedBy: blockedBy.optional(),
  estimatedStartAtUtc: time.nullable().optional(),
  /** Present only with `explain`, on leased work. */
  attempt: integer.optional(),
  interruption,
});

export const rotation = z.object({
  poolKey: string.nullable(),
  /** Up to 100 of the keys under which work is queued. */
  poolKeys: z.array(string.nullable()),
  /** The kind of member that the ring is for. Null if no such ring has work. */
  kindId: string.nullable(),
  /** Up to 50 of the key's `ringCount` rings that have work. The work that no member takes is last. */
  rings: z.array(
    z.object({
      kindId: string,
      memberCount: integer,
      tenantCount: integer,
      /** The first three of the `pipelineCount` pipelines that the kind declares. Empty if it takes any. */
      pipelines: z.array(string),
      pipelineCount: integer,
    }),
  ),
  ringCount: integer,
  /** The number of tenants in the ring, and the number of blocked tenants with queued work. */
  inRing: integer,
  braked: integer,
  /** Up to 24 tenants in ring order, followed by up to 8 blocked ones. */
  seats: z.array(
    z.object({
      tenantId: string,
      queued: integer,
      weight: integer,
      grantsThisTurn: integer,
      blockedBy,
      /** The first five of its queued executions. */
      first: z.array(queueEntry),
    }),
  ),
});

/** The tick that submitted an execution. `tickAtUtc` is its nominal time, without jitter or delay. */
const scheduleTick = z.object({ scheduleId: string, tickAtUtc: time });

export const execution = z.object({
  tenantId: string,
  executionId: string,
  pipeline: string,
  pipelineName: string.nullable(),
  executionClass: integer,
  instance: string.nullable(),
  poolKey: string.nullable(),
  dedupeKey: string.nullable(),
  /** The execution whose lease submitted it. */
  parentExecutionId: string.nullable(),
  schedule: scheduleTick.nullable(),
  status: executionStatus,
  attempts: integer,
  /** Starts at 1; each explicit retry increments it. */
  run: integer,
  submittedAtUtc: time,
  dueAtUtc: time.nullable(),
  queuedAtUtc: time.nullable(),
  finishedAtUtc: time.nullable(),
  positionInTenant: integer.nullable(),
  tenantsAheadInRotation: integer.nullable(),
  blockedBy,
  /** Null unless it is queued and there is a basis for an estimate. */
  estimatedStartAtUtc: time.nullable(),
  /** The execution that has this one's instance. */
  heldBehind: string.nullable(),
  leasedOnMemberId: string.nullable(),
  leaseExpiresAtUtc: time.nullable(),
  interruption,
  /** Of its current run, or as they were at its outcome. Null if that run has no child and has not waited. */
  children: childCounts.nullable(),
  /** The last progress that any attempt of this run reported. Without one, a waiting parent has `children` here. */
  progress: z.unknown(),
  output: z.unknown(),
  /** Of the last attempt that failed, until one succeeds. */
  error: failure.nullable(),
  /** The last error that its code threw after its lease had ended. It does not affect the outcome. */
  lateError: failure.nullable(),
  /** An erasure or content retention has removed some of its content, which is null instead. */
  isErased: z.literal(true).optional(),
});

export const member = z.object({
  memberId: string,
  /** The same as `memberId`, unless the process has several slots. */
  processId: string,
  incarnation: string,
  role,
  status: z.enum(["idle", "leased", "draining"]),
  drainReason: string.nullable(),
  poolKey: string.nullable(),
  registeredAtUtc: time,
  /** The last heartbeat that the leader received. Heartbeats are not in the ledger. */
  lastHeartbeatAtUtc: time.nullable(),
  tenantId: string.nullable(),
  executionId: string.nullable(),
  token: integer.nullable(),
  leaseExpiresAtUtc: time.nullable(),
  /** Present only while it holds a batch: the number of its executions that have not ended. */
  batchSize: integer.optional(),
  maxBatchSize: integer,
  pipelines: z.array(advertisedPipeline),
  containerCount: integer.nullable(),
  capacity: integer.nullable(),
  index: integer.nullable(),
  address: string.nullable(),
  port: integer.nullable(),
  labels: z.record(string, string),
});

export const container = z.object({
  containerId: string,
  tenantId: string,
  status: z.enum(["unassigned", "assigned", "stopping"]),
  workerId: string.nullable(),
  token: integer.nullable(),
  poolKey: string.nullable(),
  dynamic: z.boolean(),
  /** When it was last assigned or became unassigned. */
  sinceUtc: time,
  /** The number of errors thrown under the current lease, and the last one. */
  failures: integer,
  error: failure.nullable(),
  metadata: z.unknown(),
});

export const pausedInstance = z.object({ tenantId: string, instance: string, pausedAtUtc: time });

export const stateEntry = z.object({ name: string, value: string });

export const schedule = z.object({
  tenantId: string,
  scheduleId: string,
  cron: string.nullable(),
  everyMs: integer.nullable(),
  timeZone: string.nullable(),
  jitterMs: integer,
  overlap: z.boolean(),
  isPaused: z.boolean(),
  /** Null while it is paused. */
  nextTickAtUtc: time.nullable(),
  lastTickAtUtc: time.nullable(),
  /** Why the last tick submitted nothing: `unfinished`, or the error code of its rejected submit. */
  lastSkipped: string.nullable(),
  /** The number of consecutive skipped ticks, up to the last tick. */
  skippedCount: integer,
  lastExecutionId: string.nullable(),
  submit: workOptions.extend({ input: z.unknown().optional() }),
});

export const hourlyUsage = z.object({
  tenantId: string,
  hourUtc: time,
  leases: integer,
  waitedMs: integer,
  heldMs: integer,
  workMs: integer,
  /** The time so far of open leases. Only the current hour has any. */
  runningMs: integer,
});

/** `waiting` is for a free maintenance slot, and `replicas` for the relay and the other controllers. */
export const maintenanceProgress = z.object({
  phase: z.enum(["waiting", "snapshot", "trim", "redact", "replicas", "purge"]),
  /** Of the phase's current step, from 0 to 1. */
  fraction: z.number(),
});

export const erasure = z.object({
  tenantId: string,
  /** The ledger position of its `TenantErasureRequested`. */
  position: integer,
  /** `stopping` the tenant's work, then `removing` its content. It ends as `erased`, or with a `manualStep`. */
  status: z.enum(["stopping", "removing", "erased", "manual_step_due"]),
  requestedAtUtc: time,
  completedAtUtc: time.nullable(),
  previouslyErasedAtUtc: time.nullable(),
  /** `executions` counts the unfinished ones, which were cancelled or interrupted. */
  removed: z.object({ executions: integer, schedules: integer, containers: integer, stateEntries: integer }),
  /** Not cancelled yet. */
  waitingExecutions: integer,
  /** While `removing`: what the leader is doing, and why its last attempt failed, if it did. */
  progress: maintenanceProgress.nullable(),
  problem: string.nullable(),
  manualStep: string.nullable(),
});

export const tenantLimits = z.object({
  weight: integer,
  maxConcurrent: integer.nullable(),
  maxQueued: integer,
  maxQueuedBytes: integer,
  rateLimit: rateLimit.nullable(),
  poolKeys: z.array(string),
});
export const tenantSettings = tenantLimits.extend({ tenantId: string, isPaused: z.boolean() });

/** `ledgerId` is null if corruption hid it. `head` is the pool's last event, and is null until that is recorded. */
export const poolDeletion = z.object({
  pool: string,
  deletionId: string,
  ledgerId: string.nullable(),
  head: z.object({ position: integer, hash: string }).nullable(),
  requestedAtUtc: time,
  requestedBy: string,
  isComplete: z.boolean(),
  /** What an operator has to do before the pool's bytes are gone from the store's files. */
  manualStep: string.nullable(),
});
export type PoolDeletion = z.infer<typeof poolDeletion>;

export const deletionProgress = z.object({
  phase: z.enum(["history", "snapshots", "replicas", "purge"]),
  fraction: z.number(),
});
export type DeletionProgress = z.infer<typeof deletionProgress>;

/** The last position whose event, and whose finished work's content, retention has removed. 0 if there is none. */
export const removedPositions = { trimmedThrough: integer, contentExpiredThrough: integer };

export const compaction = z.object({
  isDone: z.boolean(),
  /** The time from which the retention periods are counted back. */
  asOfUtc: string,
  progress: maintenanceProgress.nullable(),
  ...removedPositions,
  /** If set, removed data remains in the store's files until an operator has done this. */
  manualStep: string.nullable(),
});

export const poolInfo = z.object({
  pool: string,
  ledgerId: string,
  position: integer,
  ...removedPositions,
  controllerId: string.nullable(),
  isPaused: z.boolean(),
  tenantDefaults: tenantLimits,
  settings: z.object({
    heartbeatMs: integer,
    memberTimeoutMs: integer,
    leaseTtlMs: integer,
    maxLeaseMs: integer,
    retries: integer,
    retryBackoffMs: integer,
    maxRetryBackoffMs: integer,
    retryJitter: z.number(),
    maxLostLeases: integer,
    scheduling: schedulingMode,
    retentionMs: integer.nullable(),
    contentRetentionMs: integer.nullable(),
    lender: string.nullable(),
    borrowers: z.array(string).nullable(),
  }),
  counts: z.object({
    scheduled: integer,
    held: integer,
    queued: integer,
    leased: integer,
    waiting: integer,
    members: integer,
    workers: integer,
    containers: integer,
  }),
});

/**
 * A supervisor's scaling input. It excludes work that another member could not run, such as that over `maxConcurrent`.
 */
export const demand = z.object({ queued: integer, longestWaitMs: integer, unassignedContainers: integer });

const leaseFields = { token: integer, memberId: string, tenantId: string };
const singleGrant = z.object({
  ...leaseFields,
  executionId: string,
  pipeline: string,
  pipelineName: string.optional(),
  instance: string.optional(),
  traceparent: string.optional(),
  tracestate: string.optional(),
  schedule: scheduleTick.optional(),
  attempt: integer,
  /** Both are absent if the run has no child and has not waited. */
  children: childCounts.optional(),
  waitCount: integer.optional(),
  /** How long this attempt was queued before the grant. */
  waitedMs: integer,
  /** The remaining TTL. */
  ttlMs: integer,
  input: z.unknown().optional(),
});
/** `batch` has the further executions of the tenant that run, in order, before the participants leave. */
export const executionGrant = singleGrant.extend({ batch: z.array(singleGrant).optional() });
export const containerGrant = z.object({
  ...leaseFields,
  containerId: string,
  dynamic: z.boolean(),
  metadata: z.unknown().optional(),
});
export const grant = z.union([executionGrant, containerGrant]);

/** The response to a registration and to each heartbeat. It lets the process recover from lost messages. */
export const heartbeatResponse = z.object({
  /** Identifies the election. While it is unchanged, the ledger has not been replaced. */
  epoch: string,
  cursor: string,
  heartbeatMs: integer,
  memberTimeoutMs: integer,
  drainReason: string.nullable(),
  /** The remaining time until a draining process must requeue its work. */
  drainDeadlineMs: integer.nullable(),
  /** A worker from a replaced ledger must reclaim its containers. Until it has, it gets no lease statuses. */
  isReclaiming: z.boolean(),
  /** Tokens that the process listed but no longer holds, and tokens whose work it must stop. */
  lost: z.array(integer),
  stop: z.array(integer),
  /** Leases that the process holds but did not list. */
  grants: z.array(grant),
  /** Not all of those fit this response. */
  hasMoreGrants: z.boolean(),
});

export type Submitted = z.infer<typeof submitted>;
export type QueueEntry = z.infer<typeof queueEntry>;
export type Rotation = z.infer<typeof rotation>;
export type ExecutionInfo = z.infer<typeof execution>;
export type ScheduleTick = z.infer<typeof scheduleTick>;
export type MemberInfo = z.infer<typeof member>;
export type ContainerInfo = z.infer<typeof container>;
export type ScheduleInfo = z.infer<typeof schedule>;
export type PausedInstance = z.infer<typeof pausedInstance>;
export type StateEntry = z.infer<typeof stateEntry>;
export type TenantInfo = z.infer<typeof tenantSettings>;
export type PoolInfo = z.infer<typeof poolInfo>;
export type ErasureInfo = z.infer<typeof erasure>;
export type MaintenanceProgress = z.infer<typeof maintenanceProgress>;
export type CompactionInfo = z.infer<typeof compaction>;
export type Demand = z.infer<typeof demand>;
export type ExecutionGrant = z.infer<typeof executionGrant>;
export type ContainerGrant = z.infer<typeof containerGrant>;
export type Grant = z.infer<typeof grant>;
export type HeartbeatResponse = z.infer<typeof heartbeatResponse>;

export interface Page<Entry> {
  entries: Entry[];
  /** Pass it as `after` for the following page. Null on the last one. */
  next: string | null;
}

/** A message that the controller pushes to a process. It may be lost: the next heartbeat response repeats it. */
export const push = z.discriminatedUnion("op", [
  z.object({ op: z.literal("lease"), incarnation: string, epoch: string, cursor: string, lease: grant }),
  z.object({ op: z.literal("interrupt"), incarnation: string, token: integer }),
  z.object({ op: z.literal("drain"), incarnation: string, reason: string, deadlineMs: integer.optional() }),
  z.object({ op: z.literal("check"), incarnation: string }),
]);
export type Push = z.infer<typeof push>;
