// Every event type of a pool's ledger. `data` has the event's fields; `payload` is tenant content, which the hash chain
// covers only by digest so that an export can omit it. Durations are relative to the event's `at`.
import { z } from "zod";

/** The version of the stored format, recorded by `PoolCreated` or `FormatUpgraded`. */
export const LEDGER_FORMAT = 2;

const string = z.string();
const integer = z.number().int();

export const waitingStatus = z.enum(["scheduled", "held", "queued"]);
const finalStatus = z.enum(["completed", "failed", "cancelled"]);
/** An execution with the status `waiting` waits for its children. */
export const executionStatus = z.enum([...waitingStatus.options, "leased", "waiting", ...finalStatus.options]);
/** The children of one run. Those without an outcome are only in `total`. */
export const childCounts = z.object({ total: integer, completed: integer, failed: integer, cancelled: integer });
export const role = z.enum(["member", "worker"]);
export const failure = z.object({ code: string, message: string, stack: string.optional() });
export const logFields = z.record(string, z.unknown());
export const advertisedPipeline = z
  .object({ name: string, inputSchema: z.unknown(), outputSchema: z.unknown() })
  .partial({ inputSchema: true, outputSchema: true });

export const schedulingMode = z.enum(["round-robin", "fair-share"]);

/** At most `max` grants in any `perMs`. */
export const rateLimit = z.object({ max: integer, perMs: integer });

/** In a settings change, an absent field is unchanged and `null` resets it to its default. */
const settingsChange = z
  .object({
    heartbeatMs: integer.nullable(),
    memberTimeoutMs: integer.nullable(),
    leaseTtlMs: integer.nullable(),
    maxLeaseMs: integer.nullable(),
    retries: integer.nullable(),
    retryBackoffMs: integer.nullable(),
    maxRetryBackoffMs: integer.nullable(),
    retryJitter: z.number().nullable(),
    maxLostLeases: integer.nullable(),
    scheduling: schedulingMode.nullable(),
    retentionMs: integer.nullable(),
    contentRetentionMs: integer.nullable(),
    lender: string.nullable(),
    borrowers: z.array(string).nullable(),
  })
  .partial();
const tenantChange = z
  .object({
    weight: integer.nullable(),
    maxConcurrent: integer.nullable(),
    maxQueued: integer.nullable(),
    maxQueuedBytes: integer.nullable(),
    rateLimit: rateLimit.nullable(),
    poolKeys: z.array(string).nullable(),
  })
  .partial();

/** The tenant's work terminated a process. `count` is its number of recent faults; it gets no lease for `backoffMs`. */
const fault = z.object({ count: integer, backoffMs: integer });

const head = z.object({ position: integer, hash: string });
const processFields = { memberId: string, incarnation: string };
const executionFields = { tenantId: string, executionId: string };
const instanceFields = { tenantId: string, instance: string };
const containerFields = { tenantId: string, containerId: string };
const leaseFields = {
  tenantId: string,
  /** Null where the lease is a container's. */
  executionId: string.nullable(),
  containerId: string.optional(),
  memberId: string,
  token: integer,
};
const containerLeaseFields = { ...leaseFields, ...containerFields };
const leaseEndFields = {
  ...leaseFields,
  pipeline: string.nullable(),
  attempt: integer,
  /** The execution's new status; null for a container. */
  status: executionStatus.nullable(),
  /** The backoff, or the delay that the work requested, if `status` is `scheduled`. */
  delayMs: integer.optional(),
  /** A fixed code. With `other`, the member's own text is in the payload. */
  reason: string.optional(),
  waitedMs: integer,
  heldMs: integer,
  /** The part of the time since the grant that `heldMs` excludes. Absent where it is 0. */
  unbilledMs: integer.optional(),
  /** As reported by the member; 0 if it reported none. */
  workMs: integer,
  /**
   * The lease ended, or may have ended, through another tenant's fault, or its batch did not start it. It is not billed,
   * and not counted as lost.
   */
  isWaived: z.literal(true).optional(),
  /** It was lost together with other leases of its batch, any of which may be the cause. It is not counted as lost. */
  isBatchLoss: z.literal(true).optional(),
  fault: fault.optional(),
};
/** The highest token that the process has seen, and whether it comes from a replaced ledger. */
const registrationFields = {
  highestToken: integer,
  isReclaiming: z.boolean(),
  /** The sequence number of this registration within the process. */
  sequence: integer.optional(),
};

/** The options of a submit, excluding `input`. */
export const workOptions = z.object({
  pipeline: string,
  pipelineName: string.optional(),
  executionClass: integer.optional(),
  instance: string.optional(),
  poolKey: string.optional(),
  dedupeKey: string.optional(),
  delayMs: integer.optional(),
  leaseTtlMs: integer.optional(),
  retries: integer.optional(),
});
const scheduleFields = { tenantId: string, scheduleId: string };
/** The tick that submitted an execution. */
const tickFields = { scheduleId: string.optional(), tickAt: integer.optional() };
/** In epoch milliseconds: the nominal tick time, and the time at which it fires, which includes the jitter. */
const nextTick = z.object({ tickAt: integer, dueAt: integer }).nullable();

export const eventData = {
  PoolCreated: z.object({ ledgerId: string, format: integer }),
  PoolConfigured: z.object({
    settings: settingsChange,
    tenantDefaults: tenantChange.optional(),
    tenants: z.array(tenantChange.extend({ tenantId: string })),
  }),
  /** Ends an import. Everything before it was copied verbatim from an export. */
  LedgerImported: z.object({ eventCount: integer }),
  /** Follows the last event of a restored backup. `replacedHead` is null where the replaced history was lost. */
  LedgerRestored: z.object({
    restoreId: string,
    backupHead: head,
    replacedHead: head.nullable(),
    /** The last position that the replaced history shared with the backup. */
    sharedPosition: integer,
  }),
  /** The pool was created in an earlier format, and continues in this one. */
  FormatUpgraded: z.object({ format: integer }),
  /** The pool's state at `head` is stored. `digest` is the head hash of the snapshot's stream. */
  SnapshotTaken: z.object({ snapshotId: string, head, digest: string, bytes: integer }),
  /** The commits up to `start`, which is the head of the snapshot, and the earlier snapshots are being deleted. */
  HistoryTrimmed: z.object({ snapshotId: string, start: head }),
  /**
   * The payloads up to the head of the snapshot are being removed, except for those that it refers to. The snapshot
   * `replacedSnapshotId`, which the previous expiry needed, is deleted afterwards.
   */
  ContentExpired: z.object({ snapshotId: string, throughPosition: integer, replacedSnapshotId: string.optional() }),
  /** Until a `RemovalCompleted` covers its `TenantErased`, the tenant can add nothing and is excluded from its rings. */
  TenantErasureRequested: z.object({ tenantId: string }),
  /** The tenant has no work, schedules, containers or state left, and its earlier payloads are being removed. */
  TenantErased: z.object({ tenantId: string }),
  /**
   * The stores have completed the removals that are recorded up to `throughPosition`. With `manualStep`, an erased
   * tenant's bytes remain in the store's files until an operator has done what it says.
   */
  RemovalCompleted: z.object({ throughPosition: integer, manualStep: string.optional() }),
  ControllerElected: z.object({ controllerId: string, epoch: string, rulesVersion: integer.optional() }),

  /** A paused tenant is removed from its rings. A null `tenantId` stops all grants, and preserves the ring order. */
  LeasingPaused: z.object({ tenantId: string.nullable(), reason: string.optional() }),
  LeasingResumed: z.object({ tenantId: string.nullable() }),
  /** A tenant reached its rate limit or is in a backoff, and is excluded from its rings until `TenantUnthrottled`. */
  TenantThrottled: z.object({
    tenantId: string,
    forMs: integer,
    isBackoff: z.literal(true).optional(),
    /** Its requeued work has used its share of the controller's memory. */
    isOverBudget: z.literal(true).optional(),
  }),
  TenantUnthrottled: z.object({ tenantId: string }),
  /** Its executions are held, and so leave their queues, until `InstanceResumed`. */
  InstancePaused: z.object({ ...instanceFields, isByOperator: z.literal(true).optional() }),
  InstanceResumed: z.object(instanceFields),

  ScheduleEnsured: z.object({
    ...scheduleFields,
    cron: string.optional(),
    everyMs: integer.optional(),
    timeZone: string.optional(),
    jitterMs: integer.optional(),
    overlap: z.boolean(),
    submit: workOptions,
    next: nextTick,
  }),
  /** Follows the event of the execution that it submitted or joined. If there is none, `skipped` is the reason. */
  ScheduleTicked: z.object({
    ...scheduleFields,
    tickAt: integer,
    executionId: string.nullable(),
    skipped: string.optional(),
    /**
     * The number of consecutive skipped ticks before it. Of consecutive skips for one reason, only the first is an
     * event.
     */
    skippedBefore: integer.optional(),
    next: nextTick,
  }),
  ScheduleRemoved: z.object(scheduleFields),
  SchedulePaused: z.object({ ...scheduleFields, isByOperator: z.literal(true).optional() }),
  /** `next` is the first tick that is not due yet, so the ticks of the pause never fire. */
  ScheduleResumed: z.object({ ...scheduleFields, next: nextTick }),

  MemberRegistered: z.object({
    ...processFields,
    ...registrationFields,
    role,
    /** With more than one slot, the members are `<memberId>#1` to `<memberId>#<slots>`. */
    slots: integer,
    /** Both are absent for a member that takes no batches. */
    maxBatchSize: integer.optional(),
    maxBatchMs: integer.optional(),
    /** Members that still run work for which this ledger has no lease. */
    busy: z.array(string),
    poolKey: string.optional(),
    configDigest: string.optional(),
    pipelines: z.array(advertisedPipeline).optional(),
    index: integer.optional(),
    address: string.optional(),
    port: integer.optional(),
    capacity: integer.optional(),
    labels: z.record(string, string).optional(),
  }),
  MemberResumed: z.object({ ...processFields, ...registrationFields, leaseCount: integer }),
  MemberSuperseded: z.object(processFields),
  /** After `deadlineMs`, the process requeues its running work. A later request can only shorten the deadline. */
  MemberDrainRequested: z.object({
    ...processFields,
    /** An operator's or the host program's text, or a fixed phrase. What a tenant's code added is in the payload. */
    reason: string,
    deadlineMs: integer.optional(),
    /** The tenant whose erasure removes the payload. The event is not shown to that tenant. */
    tenantId: string.optional(),
  }),
  /** A busy member has reported that it is idle. */
  MemberFreed: z.object({ memberId: string }),
  /** `crash.tokens` are the leases that caused a crash. It is absent where the cause is unknown. */
  MemberLeft: z.object({ ...processFields, crash: z.object({ tokens: z.array(integer).optional() }).optional() }),
  MemberDeclaredDead: z.object(processFields),

  /** A submit was accepted. `status` says whether it is queued yet. */
  ExecutionQueued: workOptions.extend({
    ...executionFields,
    ...tickFields,
    executionClass: integer,
    status: waitingStatus,
    /** The execution whose lease submitted it. */
    parentExecutionId: string.optional(),
    /** The ancestor that owns its instance, and lends it while it waits for its children. */
    instanceAncestorId: string.optional(),
    traceparent: string.optional(),
    /** Only in format 1. Format 2 has it in the payload. */
    tracestate: string.optional(),
  }),
  /** A submit joined a waiting execution with its `dedupeKey`. `delayMs` is present if it shortened the delay. */
  ExecutionJoined: z.object({
    ...executionFields,
    submittedAs: string,
    executionClass: integer,
    delayMs: integer.optional(),
  }),
  /** Existing executions become children of this one's run: its lease submitted or joined them, or one was retried. */
  ChildrenAttached: z.object({
    ...executionFields,
    children: z.array(
      z.object({
        executionId: string,
        /** Present if it has finished already. */
        outcome: z.object({ status: finalStatus, position: integer }).optional(),
        /** It is a child already, whose retry replaces this outcome in the counts. */
        retriedStatus: finalStatus.optional(),
        /** With `retriedStatus`: its index among the run's children. */
        childIndex: integer.optional(),
        instanceAncestorId: string.optional(),
      }),
    ),
    /** A limit kept further work from becoming children, so the run cannot wait. */
    isIncomplete: z.literal(true).optional(),
  }),
  /** The payload has the results of children of this unfinished run, which retention is about to remove. */
  ChildResultsRetained: z.object({ ...executionFields, childIndexes: z.array(integer).min(1), bytes: integer }),
  /** The run has not waited for its children in time, so retention may remove the copies of their results. */
  ChildResultsReleased: z.object(executionFields),
  /** A scheduled, held or waiting execution is queued. */
  ExecutionAdmitted: z.object(executionFields),
  /** An execution that became due, or was displaced, waits for another execution of its instance. */
  ExecutionHeld: z.object(executionFields),
  ExecutionCancelled: z.object(executionFields),
  /** `submit` and the payload repeat the original submit, which retention may remove. Format 1 has neither. */
  ExecutionRetried: z.object({
    ...executionFields,
    run: integer,
    status: waitingStatus,
    submit: workOptions
      .omit({ delayMs: true })
      .extend({
        ...tickFields,
        executionClass: integer,
        parentExecutionId: string.optional(),
        traceparent: string.optional(),
        position: integer,
        submittedAt: integer,
        /** Of all earlier runs. */
        attempts: integer,
        logPageCount: integer.optional(),
      })
      .optional(),
  }),

  LeaseGranted: z.object({
    ...leaseFields,
    ...executionFields,
    pipeline: string,
    attempt: integer,
    ttlMs: integer,
    /** For each execution of a batch after the first: the token of the first. Its `ttlMs` applies to the whole batch. */
    batchToken: integer.optional(),
  }),
  LeaseExtended: z.object({ ...leaseFields, ttlMs: integer, isGrace: z.boolean() }),
  /** With `isRequeue`, the execution is requeued instead of cancelled, unless a request without it follows. */
  InterruptRequested: z.object({ ...leaseFields, isRequeue: z.literal(true).optional() }),
  ProgressReported: z.object({ ...leaseFields, sequence: integer }),
  /** `firstLine` numbers the lease's lines from 0. With `isTruncated`, a marker follows them and ends the lease's log. */
  LogWritten: z.object({
    ...leaseFields,
    ...executionFields,
    attempt: integer,
    firstLine: integer,
    lineCount: integer,
    bytes: integer,
    isTruncated: z.literal(true).optional(),
  }),
  LeaseReleased: z.object({
    ...leaseEndFields,
    outcome: z.enum(["completed", "failed", "cancelled", "returned", "refused"]),
    /** The payload has no error, so the execution keeps its earlier one. */
    hasReasonOnly: z.literal(true).optional(),
  }),
  LeaseExpired: z.object({ ...leaseEndFields, outcome: z.literal("expired") }),
  LeaseLost: z.object({ ...leaseEndFields, outcome: z.literal("lost") }),
  /** Code that a lease started threw after the lease had ended. `memberId` is the process. */
  LateErrorReported: z.object({
    ...executionFields,
    memberId: string,
    leaseToken: integer,
    attempt: integer,
    fault: fault.optional(),
  }),

  /** `sequence` numbers the lease's writes; it is 0 for state that a reclaim restored. */
  StateWritten: z.object({ ...leaseFields, instance: string, name: string, sequence: integer, isDeleted: z.boolean() }),

  /** An operator's write, while no lease had the instance. */
  StateSet: z.object({
    tenantId: string,
    instance: string,
    name: string,
    isDeleted: z.boolean(),
    writeId: string.optional(),
  }),

  /** A container was created, or its metadata or pool key changed. */
  ContainerEnsured: z.object({ ...containerFields, isDynamic: z.boolean(), poolKey: string.optional() }),
  ContainerRemoved: z.object(containerFields),
  ContainerAssigned: z.object(containerLeaseFields),
  ContainerReclaimed: z.object({
    ...containerLeaseFields,
    previousToken: integer,
    /** After a replacement by an empty ledger: this lease's lost submissions. Earlier leases' may be missing too. */
    missingSubmits: z.object({ count: integer, lastExecutionId: string.nullable() }).optional(),
  }),
  /** The container's code threw for the `failures`th time under this lease. Its worker restarts it. */
  ContainerFailed: z.object({ ...containerLeaseFields, failures: integer }),
} as const;

export type EventType = keyof typeof eventData;
export type EventData<Type extends EventType> = z.infer<(typeof eventData)[Type]>;
export const eventTypes = Object.keys(eventData) as [EventType, ...EventType[]];

const submitted = z.object({ input: z.unknown(), tracestate: string }).partial();
const outcome = z.object({ output: z.unknown(), error: failure }).partial();

/** The shape of `payload`, for the types that can have one. */
export const eventPayloads = {
  ExecutionQueued: submitted,
  ExecutionRetried: submitted,
  ChildResultsRetained: z.object({ children: z.array(z.unknown()) }),
  MemberDrainRequested: z.object({ reason: string }),
  LeaseReleased: outcome.extend({ reason: string.optional() }),
  LeaseExpired: outcome,
  LeaseLost: outcome,
  LateErrorReported: z.object({ error: failure }),
  ScheduleEnsured: z.object({ input: z.unknown() }),
  SchedulePaused: z.object({ reason: string }),
  InstancePaused: z.object({ reason: string }),
  ProgressReported: z.object({ progress: z.unknown() }),
  LogWritten: z.object({
    lines: z.array(
      z.object({ at: integer, message: string, fields: logFields.optional(), isTruncated: z.literal(true).optional() }),
    ),
  }),
  StateWritten: z.object({ value: string }),
  StateSet: z.object({ value: string }),
  ContainerEnsured: z.object({ metadata: z.unknown() }),
  ContainerFailed: z.object({ error: failure }),
} as const;

export type EventPayload<Type extends EventType> = Type extends keyof typeof eventPayloads
  ? z.infer<(typeof eventPayloads)[Type]>
  : never;

export type ExecutionStatus = z.infer<typeof executionStatus>;
export type FinalStatus = z.infer<typeof finalStatus>;
export type ChildCounts = z.infer<typeof childCounts>;
export type WaitingStatus = z.infer<typeof waitingStatus>;
/** The fields by which every event of a lease identifies it. */
export type LeaseFields = Omit<EventData<"InterruptRequested">, "isRequeue">;
export type LeaseEndData = EventData<"LeaseReleased" | "LeaseExpired" | "LeaseLost">;
export type SchedulingMode = z.infer<typeof schedulingMode>;
export type RateLimit = z.infer<typeof rateLimit>;
export type Fault = z.infer<typeof fault>;
export type Failure = z.infer<typeof failure>;
export type AdvertisedPipeline = z.infer<typeof advertisedPipeline>;
