// Declares each operation once. Request validation, client types, JSON Schemas, HTTP routes, token scopes and the
// controller's scheduling are derived from here. A tenant's `tenantId` always comes from its subject.
import { z } from "zod";
import { childCounts, eventTypes, executionStatus, role, schedulingMode } from "../events/catalog.ts";
import { poolEvent } from "../events/envelope.ts";
import { command, query } from "./declaration.ts";
import type { Operation } from "./declaration.ts";
import { content, count, cursor, delayMs, dictionary, durationMs, id, instant, list } from "./fields.ts";
import { labels, paging, positive, reason, traceparent, tracestate, waitMs } from "./fields.ts";
import { MAX_AWAITED_RESULTS, MAX_CONTAINERS_PER_WORKER, MAX_ERROR_CHARS, MAX_PAGE_ENTRIES } from "./limits.ts";
import { MAX_RATE_LIMIT_GRANTS, MAX_SLOTS, MIN_MEMBER_TIMEOUT_MS, MIN_SCHEDULE_INTERVAL_MS } from "./limits.ts";
import { MAX_BATCH_MS, MAX_BATCH_SIZE, MAX_PAGE_SCAN_MS, MAX_TENANT_POOL_KEYS } from "./limits.ts";
import { logLines, logPage } from "./logs.ts";
import { activity, activityRange, instance, storage, tenantOrder, tenantSummaryPage } from "./monitoring.ts";
import * as results from "./results.ts";
import type { CallerKind } from "./subjects.ts";

const OPERATORS: CallerKind[] = ["admin"];
const CLIENTS: CallerKind[] = ["admin", "tenant"];
const PROCESSES: CallerKind[] = ["member"];

const emptyResult = z.object({});
const executionRef = { tenantId: id, executionId: id };
const containerRef = { tenantId: id, containerId: id };
const scheduleRef = { tenantId: id, scheduleId: id };
/** The whole pool without `tenantId`. A tenant may pause and resume only its own instances and schedules. */
const pauseTarget = { tenantId: id.optional(), instance: id.optional(), scheduleId: id.optional() };
const work = {
  pipeline: id,
  pipelineName: id.optional(),
  input: content,
  executionClass: z.int32().optional(),
  instance: id.optional(),
  poolKey: id.optional(),
  dedupeKey: id.optional(),
  delayMs: delayMs.optional(),
  leaseTtlMs: durationMs.optional(),
  retries: count.optional(),
};
const submission = { ...work, traceparent: traceparent.nullish(), tracestate: tracestate.nullish() };
const tenantChange = z.strictObject({
  weight: positive.nullish(),
  maxConcurrent: count.nullish(),
  maxQueued: count.nullish(),
  maxQueuedBytes: count.nullish(),
  poolKeys: list(id, MAX_TENANT_POOL_KEYS).nullish(),
  rateLimit: z.strictObject({ max: positive.max(MAX_RATE_LIMIT_GRANTS), perMs: durationMs }).nullish(),
});

const processRef = { incarnation: id };
/** With `epoch`, a call is rejected by any leader that the process has not registered with since its election. */
const leaseRef = { ...processRef, token: positive, epoch: id.optional() };
const processStatus = {
  /** Tokens of the leases that are running, or whose release is not acknowledged yet. */
  leases: list(positive, MAX_CONTAINERS_PER_WORKER).optional(),
  /** Members of this process that are running work, with or without a lease. */
  busy: list(z.string(), MAX_SLOTS).optional(),
  drainReason: reason.nullish(),
  /** The member timeout after which the process fences itself; 0 until it has received one. */
  timeoutMs: delayMs.optional(),
};
const registration = {
  ...processRef,
  ...processStatus,
  role: role.optional(),
  slots: positive.max(MAX_SLOTS).optional(),
  /** Above 1, a grant can have a `batch`, whose executions must start within `maxBatchMs`. */
  maxBatchSize: positive.max(MAX_BATCH_SIZE).optional(),
  maxBatchMs: positive.max(MAX_BATCH_MS).optional(),
  poolKey: id.optional(),
  configDigest: id.optional(),
  pipelines: list(z.strictObject({ name: id, inputSchema: content, outputSchema: content }), 1_000).optional(),
  index: count.optional(),
  address: id.optional(),
  port: count.max(65_535).optional(),
  capacity: count.max(MAX_CONTAINERS_PER_WORKER).optional(),
  labels: labels.optional(),
  highestToken: count.optional(),
  /** Numbers the process's registrations, so that a late duplicate cannot undo a later one. */
  sequence: positive.optional(),
  /** The cursor of the last acknowledgement that the process received. */
  cursor: cursor.optional(),
};
const register = command(PROCESSES, "natural", registration, results.heartbeatResponse, {
  consistency: "durable",
  createsPool: true,
  isHeartbeat: true,
});
/**
 * `sequence` identifies the registration that started the reclaim, so that a late duplicate cannot affect the next one.
 */
const reclaimRef = { ...processRef, ...containerRef, sequence: positive.optional() };
const errorString = z.string().max(MAX_ERROR_CHARS);
const failure = z.strictObject({ code: id, message: errorString, stack: errorString.optional() });
const stateChanges = dictionary(z.string().nullable());

export const operations = {
  configure: command(
    OPERATORS,
    "deduplicated",
    {
      heartbeatMs: durationMs.nullish(),
      memberTimeoutMs: durationMs.min(MIN_MEMBER_TIMEOUT_MS).nullish(),
      leaseTtlMs: durationMs.nullish(),
      maxLeaseMs: durationMs.nullish(),
      retries: count.nullish(),
      retryBackoffMs: delayMs.nullish(),
      maxRetryBackoffMs: delayMs.nullish(),
      /** The maximum fraction of each backoff that is added to it at random. */
      retryJitter: z.number().min(0).max(1).nullish(),
      maxLostLeases: positive.nullish(),
      /** How long events are kept, and how long the payloads of finished work are. Default: no limit. */
      scheduling: schedulingMode.nullish(),
      retentionMs: durationMs.nullish(),
      contentRetentionMs: durationMs.nullish(),
      lender: id.nullish(),
      borrowers: list(id, 50_000).nullish(),
      tenantDefaults: tenantChange.nullish(),
      tenants: dictionary(tenantChange.nullable()).optional(),
    },
    results.poolInfo,
    { consistency: "durable", createsPool: true },
  ),
  pool: query(OPERATORS, {}, results.poolInfo),
  /** Replies within a quarter of a second. Send it again until `isComplete`. */
  delete: command(
    OPERATORS,
    { keyField: "deletionId" },
    { deletionId: id.optional(), ledgerId: id.optional() },
    results.poolDeletion.extend({ progress: results.deletionProgress.nullable() }),
  ),
  deletions: query(OPERATORS, {}, z.object({ deletions: z.array(results.poolDeletion) })),
  tenants: query(OPERATORS, paging, results.page(results.tenantSettings)),
  /** `search` is a part of the id, in any case. Default `order`: `id`. */
  tenantSummaries: query(
    OPERATORS,
    { search: id.optional(), order: tenantOrder.optional(), ...paging },
    tenantSummaryPage,
    { resultSize: "large" },
  ),
  /** The instances that have state. */
  instances: query(OPERATORS, { tenantId: id.optional(), ...paging }, results.page(instance), {
    consistency: "checkpoint",
  }),
  /** The last `hour` (default) in buckets of a minute, or the last `day` in buckets of 15 minutes. */
  activity: query(OPERATORS, { range: activityRange.optional() }, activity),
  storage: query(OPERATORS, {}, storage),
  /** `pipelines` is what the further members would declare. By default they are like the registered ones. */
  demand: query(OPERATORS, { poolKey: id.optional(), pipelines: list(id, 1_000).optional() }, results.demand),
  /** The front of one ring. By default the first pool key that has work, and its first ring with a runnable tenant. */
  rotation: query(OPERATORS, { poolKey: id.optional(), kindId: id.optional() }, results.rotation),
  members: query(OPERATORS, paging, results.page(results.member)),
  drain: command(
    OPERATORS,
    "deduplicated",
    { memberId: z.string().max(512), reason, deadlineMs: delayMs.optional() },
    emptyResult,
  ),
  /** The inverse is `unpause`, because `resume` is a process operation. */
  pause: command(CLIENTS, "deduplicated", { ...pauseTarget, reason: reason.optional() }, emptyResult),
  unpause: command(CLIENTS, "deduplicated", pauseTarget, emptyResult),
  pausedInstances: query(
    CLIENTS,
    { tenantId: id.optional(), instance: id.optional(), ...paging },
    results.page(results.pausedInstance),
  ),
  /** Applies retention now. Until the result `isDone`, repeat the request with its `asOfUtc`. */
  compact: command(
    OPERATORS,
    "natural",
    { asOfUtc: instant.optional(), waitMs: waitMs.optional() },
    results.compaction,
  ),
  setState: command(
    OPERATORS,
    { keyField: "writeId" },
    { tenantId: id, instance: id, name: id, value: z.string().nullable(), writeId: id.optional() },
    emptyResult,
    { resultSize: "small" },
  ),
  /** Replies once the request is recorded. The SDK and HTTP then poll `erasure` until it has completed. */
  eraseTenant: command(OPERATORS, "deduplicated", { tenantId: id }, results.erasure, { resultSize: "small" }),
  erasure: query(OPERATORS, { tenantId: id }, results.erasure, { resultSize: "small" }),

  submit: command(
    CLIENTS,
    { keyField: "executionId" },
    { tenantId: id, executionId: id.optional(), ...submission },
    results.submitted,
    { scope: "submit", resultSize: "small" },
  ),
  execution: query(CLIENTS, executionRef, results.execution),
  /** Separate from `execution`, because an input and an output together may not fit one message. */
  input: query(CLIENTS, executionRef, z.object({ input: z.unknown(), isErased: z.literal(true).optional() })),
  /** With `waitMs`, a request at the end of an unfinished execution's log waits for a line or the outcome. */
  logs: query(CLIENTS, { ...executionRef, ...paging, waitMs: waitMs.optional() }, logPage, { resultSize: "large" }),
  /** Replies as soon as any of the executions is finished or unknown, or else after `waitMs`. */
  results: query(
    CLIENTS,
    {
      tenantId: id.optional(),
      refs: list(z.strictObject(executionRef), MAX_AWAITED_RESULTS),
      waitMs: waitMs.optional(),
    },
    z.object({ finished: z.array(results.execution), unknown: z.array(z.object(executionRef)) }),
  ),
  executions: query(
    CLIENTS,
    {
      tenantId: id.optional(),
      status: executionStatus.optional(),
      pipeline: id.optional(),
      instance: id.optional(),
      parentExecutionId: id.optional(),
      /** By the time of the submit. Default: `oldest`. */
      order: z.enum(["oldest", "newest"]).optional(),
      since: instant.optional(),
      until: instant.optional(),
      /** After this time, a search for matches ends its page where it is. Default: the maximum. */
      maxScanMs: count.max(MAX_PAGE_SCAN_MS).optional(),
      ...paging,
    },
    results.page(results.execution),
    { consistency: "checkpoint", resultSize: "large" },
  ),
  queue: query(
    CLIENTS,
    { tenantId: id.optional(), poolKey: id.optional(), explain: z.boolean().optional(), ...paging },
    results.page(results.queueEntry),
    { resultSize: "large" },
  ),
  cancel: command(
    CLIENTS,
    "deduplicated",
    executionRef,
    z.enum(["cancelled", "already_leased", "already_finished", "not_found"]),
    { resultSize: "small" },
  ),
  /** `attempt` here and `run` in `retry` identify the target, so that a late duplicate cannot affect its successor. */
  interrupt: command(
    CLIENTS,
    "deduplicated",
    { ...executionRef, attempt: count.optional(), requeue: z.boolean().optional() },
    z.enum(["interrupted", "already_interrupted", "not_leased", "already_finished", "not_found"]),
  ),
  retry: command(
    CLIENTS,
    "natural",
    { ...executionRef, run: positive.optional() },
    z.enum(["retried", "not_failed", "not_found"]),
  ),

  ensureSchedule: command(
    CLIENTS,
    "deduplicated",
    {
      ...scheduleRef,
      cron: z
        .string()
        .regex(/^[\w\s*?,/#@+-]{1,256}$/, "must be a cron pattern, such as */5 * * * *")
        .optional(),
      everyMs: durationMs.min(MIN_SCHEDULE_INTERVAL_MS).optional(),
      timeZone: id.optional(),
      jitterMs: delayMs.optional(),
      /** Submits even while the previous run is unfinished. */
      overlap: z.boolean().optional(),
      submit: z.strictObject(work),
    },
    results.schedule,
  ),
  removeSchedule: command(CLIENTS, "deduplicated", scheduleRef, z.enum(["removed", "not_found"]), {
    resultSize: "small",
  }),
  schedules: query(CLIENTS, { tenantId: id.optional(), ...paging }, results.page(results.schedule)),
  /** Lists the hours that start between `since` and `until`. */
  usage: query(
    CLIENTS,
    { tenantId: id.optional(), since: instant.optional(), until: instant.optional(), ...paging },
    results.page(results.hourlyUsage),
    { consistency: "checkpoint" },
  ),

  ensureContainer: command(
    CLIENTS,
    "deduplicated",
    { ...containerRef, metadata: content, poolKey: id.optional() },
    results.container,
    { consistency: "durable" },
  ),
  removeContainer: command(CLIENTS, "deduplicated", containerRef, z.enum(["removed", "not_found"]), {
    resultSize: "small",
  }),
  containers: query(CLIENTS, { tenantId: id.optional(), ...paging }, results.page(results.container)),
  state: query(CLIENTS, { tenantId: id, instance: id, ...paging }, results.page(results.stateEntry), {
    consistency: "checkpoint",
  }),

  /** Reads one page. `cursor` is the end of the scan, which is past the last event if a filter skipped some. */
  events: query(
    CLIENTS,
    {
      after: z.union([cursor, z.literal("now")], { error: 'must be the cursor of an event, or "now"' }).nullish(),
      since: instant.optional(),
      until: instant.optional(),
      types: list(z.enum(eventTypes), 256).optional(),
      tenantId: id.optional(),
      payloads: z.boolean().optional(),
      /** Returns `runs` instead of `events`. See compact-events.ts. */
      encoding: z.literal("compact").optional(),
      limit: positive.max(MAX_PAGE_ENTRIES).optional(),
      waitMs: waitMs.optional(),
    },
    z.object({
      events: z.array(poolEvent),
      runs: z.array(z.unknown()).optional(),
      cursor: z.string(),
      head: z.int(),
      isPastUntil: z.boolean(),
    }),
    { consistency: "ledger" },
  ),

  register,
  /** A registration by a process that still runs leases. */
  resume: register,
  /** Without `leases`, it only extends the process's deadline, and the response has no lease statuses. */
  heartbeat: command(
    PROCESSES,
    "natural",
    { ...processRef, ...processStatus, epoch: id.optional() },
    results.heartbeatResponse,
    { isHeartbeat: true },
  ),
  /** With `crash`, it is sent on behalf of a process that has exited. `tokens` are the leases that caused the exit. */
  leave: command(
    PROCESSES,
    "natural",
    {
      ...processRef,
      crash: z.strictObject({ tokens: list(positive, MAX_SLOTS).optional(), error: failure.optional() }).optional(),
    },
    emptyResult,
  ),
  reportLateError: command(
    PROCESSES,
    "natural",
    { ...processRef, ...executionRef, token: positive, attempt: positive, error: failure },
    emptyResult,
  ),
  release: command(
    PROCESSES,
    "natural",
    {
      ...processRef,
      token: positive,
      outcome: z.enum(["completed", "failed", "returned", "refused", "expired"]),
      output: content,
      error: failure.optional(),
      /** The failure is permanent, so the execution is not retried. */
      isFinal: z.boolean().optional(),
      reason: reason.optional(),
      /** With `returned`: how long the work waits before it is queued again. */
      delayMs: delayMs.optional(),
      workMs: delayMs.optional(),
      /** The process drains because of this lease's uncaught error. */
      isCrash: z.boolean().optional(),
      /** The work may have stopped early because of an interrupt, so a requeue discards its result. */
      isPartial: z.boolean().optional(),
      /** With the reason `children`: how many children the run has at least. */
      childCount: count.optional(),
      drainReason: reason.nullish(),
    },
    z.object({ next: results.executionGrant.nullable() }),
  ),
  extend: command(PROCESSES, "natural", { ...leaseRef, ttlMs: durationMs }, z.object({ ttlMs: z.int() })),
  progress: command(PROCESSES, "natural", { ...leaseRef, sequence: positive, progress: content }, emptyResult),
  /** `firstLine` is the number of lines that the lease has sent before. */
  log: command(
    PROCESSES,
    "natural",
    { ...leaseRef, firstLine: count, lines: logLines },
    z.object({ isTruncated: z.boolean() }),
  ),
  getState: query(PROCESSES, { ...leaseRef, name: id }, z.object({ value: z.string().nullable() })),
  listState: query(PROCESSES, { ...leaseRef, ...paging }, results.page(results.stateEntry), {
    consistency: "checkpoint",
  }),
  /** Child submissions and state changes, in one append. `sequence` numbers a lease's state changes, from 1. */
  commit: command(
    PROCESSES,
    "natural",
    {
      ...leaseRef,
      sequence: positive.optional(),
      state: stateChanges.optional(),
      submit: list(z.strictObject({ ...submission, executionId: id }), MAX_PAGE_ENTRIES).optional(),
    },
    z.object({ submitted: z.array(results.submitted), cursor: z.string(), children: childCounts.optional() }),
  ),
  /** The children of the lease's run that have an outcome, in the order in which they became its children. */
  listChildren: query(PROCESSES, { ...leaseRef, ...paging }, results.page(results.execution), { resultSize: "large" }),

  createContainer: command(
    PROCESSES,
    "deduplicated",
    { ...processRef, ...containerRef, metadata: content, dynamic: z.boolean().optional() },
    results.container,
    { consistency: "durable" },
  ),
  containerFailed: command(PROCESSES, "natural", { ...leaseRef, failures: positive, error: failure }, emptyResult),
  /** The result's `token` is the new lease, or null if the container was removed or another worker owns it. */
  reclaim: command(
    PROCESSES,
    "natural",
    {
      ...reclaimRef,
      previousToken: positive,
      metadata: content,
      /** The ledger that granted the container, and the submissions under that grant. */
      ledgerId: id.optional(),
      submitCount: count.optional(),
      lastExecutionId: id.optional(),
      cursor: cursor.optional(),
    },
    z.object({ token: z.int().nullable(), mustRestart: z.boolean(), isLeaseUnknown: z.boolean() }),
  ),
  /** Restores a reclaimed container's state. If another worker owns the container, it writes only absent keys. */
  restoreState: command(PROCESSES, "natural", { ...reclaimRef, state: stateChanges }, emptyResult),
} as const;

export type OperationName = keyof typeof operations;

export function listOperations(predicate: (operation: Operation) => boolean | undefined): OperationName[] {
  return (Object.keys(operations) as OperationName[]).filter((name) => predicate(operations[name]));
}

type RequestSchema<Name extends OperationName> = (typeof operations)[Name]["request"];

/** A validated request, as a handler receives it. */
export type Request<Name extends OperationName> = z.output<RequestSchema<Name>>;
/** A request as a caller writes it. */
export type Fields<Name extends OperationName> = Omit<z.input<RequestSchema<Name>>, "correlationId" | "op" | "actor">;
export type Result<Name extends OperationName> = z.infer<(typeof operations)[Name]["result"]>;
