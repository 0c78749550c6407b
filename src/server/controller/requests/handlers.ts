// Maps each operation to its command or its query.
import type { Container } from "../../../../projections/containers.ts";
import type { Execution } from "../../../../projections/executions.ts";
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Schedule } from "../../../../projections/schedules.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { RawJson } from "../../../protocol/json.ts";
import { operations } from "../../../protocol/operations.ts";
import type { OperationName, Request } from "../../../protocol/operations.ts";
import { rejectOtherTenant } from "../../../protocol/requests.ts";
import { checkMayEndPause, pauseTarget, resumeTarget } from "../../../domain/commands/pauses.ts";
import {
  reportContainerFailure,
  createContainer,
  ensureContainer,
  removeContainer,
} from "../../../domain/commands/containers.ts";
import type { CommandContext } from "../../../domain/commands/command-context.ts";
import { requestErasure } from "../../../domain/commands/erasure.ts";
import { reportLateError } from "../../../domain/commands/faults.ts";
import {
  commitWrites,
  extendLease,
  requireInstance,
  leavePool,
  reportProgress,
  releaseLease,
} from "../../../domain/commands/lease-calls.ts";
import { writeLog } from "../../../domain/commands/logs.ts";
import { checkEpoch, requireHeldLease } from "../../../domain/commands/leases.ts";
import type { LeaseClaim } from "../../../domain/commands/leases.ts";
import {
  drainMember,
  registerProcess,
  requireRegisteredProcess,
  applyHeartbeat,
} from "../../../domain/commands/processes.ts";
import { reclaimContainer, restoreState } from "../../../domain/commands/reclaim.ts";
import { setState } from "../../../domain/commands/set-state.ts";
import { ensureSchedule, removeSchedule } from "../../../domain/commands/schedules.ts";
import { checkPoolKey, configurePool } from "../../../domain/commands/settings.ts";
import { cancelExecution, interruptExecution, retryExecution } from "../../../domain/commands/execution-control.ts";
import { submitExecution } from "../../../domain/commands/submit.ts";
import { getActivity } from "../../../domain/queries/activity.ts";
import { getLeaseChildCounts, listChildEntries } from "../../../domain/queries/children.ts";
import {
  listContainerEntries,
  serializeContainer,
  describeRemovedContainer,
} from "../../../domain/queries/containers.ts";
import { getErasureInfo } from "../../../domain/queries/erasure.ts";
import { serializeExecution, serializeInput } from "../../../domain/queries/executions.ts";
import { requireExecution } from "../../../domain/history.ts";
import { listPausedInstanceEntries } from "../../../domain/queries/instance-pauses.ts";
import { listInstanceEntries } from "../../../domain/queries/instances.ts";
import { readMemberTime } from "../../../domain/queries/member-time.ts";
import { listMemberEntries } from "../../../domain/queries/members.ts";
import { buildPage } from "../../../domain/queries/page.ts";
import type { PageEntry } from "../../../domain/queries/page.ts";
import { getDemand } from "../../../domain/queries/demand.ts";
import { getPoolInfo, listTenantEntries } from "../../../domain/queries/pool.ts";
import { listQueueEntries } from "../../../domain/queries/queue.ts";
import { getRotation } from "../../../domain/queries/rotation.ts";
import { getRunningUsage } from "../../../domain/queries/running-usage.ts";
import { describeRemovedSchedule, listScheduleEntries, serializeSchedule } from "../../../domain/queries/schedules.ts";
import { listExecutionEntries, listStateEntries, listUsageEntries } from "../../../domain/queries/stored.ts";
import { buildTenantSummaryPage } from "../../../domain/queries/tenant-summaries.ts";
import type { Deliveries } from "../commit/deliveries.ts";
import { readEventPage } from "../reads/event-feed.ts";
import type { FeedSource } from "../reads/event-feed.ts";
import type { Command } from "./request-batch.ts";
import type { FailureDetector } from "../commit/failure-detector.ts";
import { pollCompaction } from "../reads/compaction-poll.ts";
import { queryLog } from "../reads/log-query.ts";
import { Query, queryInSteps, queryStoredPage } from "../reads/query.ts";
import type { QueryContext } from "../reads/query.ts";
import { queryStorage } from "../reads/storage-query.ts";

/** A handler's dependencies in addition to the `CommandContext`. */
export interface Services {
  readonly failureDetector: FailureDetector;
  readonly reportMissingSubmits?: (message: string) => void;
}

/** The pool just after a commit. That commit is durable, unless the operation's `consistency` is `memory`. */
export interface CommitView {
  readonly pool: string;
  readonly state: PoolState;
  readonly cursor: string;
  readonly deliveries: Deliveries;
  readonly feed: FeedSource;
}

/** A result that is computed after the commit. Only a page of events is a promise. */
export type DeferredResult = (view: CommitView) => unknown;

/** Any value other than a `DeferredResult` or a `Query` is final, but is also sent only after the commit. */
type HandlerResult = DeferredResult | Query | Rejection | object | string | undefined | void;
type Handler<Name extends OperationName> = (
  context: CommandContext,
  request: Request<Name>,
  command: Command,
  services: Services,
) => HandlerResult;

interface DeduplicatedHandler<Name extends OperationName> {
  readonly execute: Handler<Name>;
  /** Returns the result of a duplicate, without changing the state. */
  readonly onDuplicate: Handler<Name>;
}

type Handlers = {
  [Name in OperationName]: (typeof operations)[Name]["idempotency"] extends "deduplicated"
    ? DeduplicatedHandler<Name>
    : Handler<Name>;
};

function getProcessId({ requestBatch: { caller } }: Command): string {
  return (caller as { id: string }).id;
}

function createProcessHandler<Req>(
  execute: (context: CommandContext, processId: string, request: Req) => HandlerResult,
) {
  return (context: CommandContext, request: Req, command: Command): HandlerResult =>
    execute(context, getProcessId(command), request);
}

function createQueryHandler<Req>(read: (context: QueryContext, request: Req, services: Services) => unknown) {
  return (_: CommandContext, request: Req, __: Command, services: Services): Query =>
    new Query((context) => read(context, request, services));
}

function createListHandler<Req extends { readonly limit?: number | undefined }>(
  list: (state: PoolState, request: Req, services: Services) => Iterable<PageEntry> | Rejection,
) {
  return createQueryHandler<Req>(({ state, maxPageBytes }, request, services) =>
    buildPage(list(state, request, services), request.limit, maxPageBytes),
  );
}

function createExecutionHandler(read: (state: PoolState, execution: Execution, now: number) => string | Rejection) {
  return createQueryHandler(({ state, now }, { tenantId, executionId }: Request<"execution">) => {
    const execution = requireExecution(state, tenantId, executionId);
    const json = execution instanceof Rejection ? execution : read(state, execution, now);
    return typeof json === "string" ? new RawJson(json) : json;
  });
}

/** Deferred, so that the result names the worker that the same commit assigns the container to. */
function deferContainerResult(container: Container | Rejection): HandlerResult {
  if (container instanceof Rejection) return container;
  return ({ state }: CommitView) =>
    new RawJson(serializeContainer(state, state.containers.get(container) ?? container));
}

type StateOwner = [tenantId: string, instance: string];

function requireStateOwner(state: PoolState, command: Command, claim: LeaseClaim): StateOwner | Rejection {
  const lease = requireHeldLease(state, getProcessId(command), claim);
  if (lease instanceof Rejection) return lease;
  const instance = requireInstance(lease);
  return instance instanceof Rejection ? instance : [lease.tenantId, instance];
}

function queryState(tenantId: string, instance: string, paging: Request<"state" | "listState">): Query {
  return queryStoredPage(paging, ({ replica }, after) => listStateEntries(replica, tenantId, instance, after));
}

/** Only a tenant is restricted to its `poolKeys`. */
function checkPoolKeyAccess(
  { state }: CommandContext,
  { requestBatch: { caller } }: Command,
  poolKey?: string,
): Rejection | undefined {
  return caller.kind === "tenant" ? checkPoolKey(state, caller.id, poolKey) : undefined;
}

function handleDuplicateContainer(
  { state, now }: CommandContext,
  request: Request<"ensureContainer" | "createContainer">,
): HandlerResult {
  const container = state.containers.get(request);
  return container === undefined ? describeRemovedContainer(request, now) : deferContainerResult(container);
}

function toScheduleResult({ state }: CommandContext, schedule: Schedule | Rejection): HandlerResult {
  return schedule instanceof Rejection ? schedule : new RawJson(serializeSchedule(state, schedule));
}

function handleRegistration(
  context: CommandContext,
  request: Request<"register">,
  command: Command,
  { failureDetector }: Services,
): HandlerResult {
  const process = registerProcess(context, getProcessId(command), request, command.isLedgerReplaced ?? false);
  if (process instanceof Rejection) return process;
  const extendDeadline = (): void => failureDetector.extendDeadline(process, context.now, request.timeoutMs);
  extendDeadline();
  return ({ deliveries }: CommitView) => {
    // A new process applies the timeout in this response, which a later command of the same commit may have raised.
    extendDeadline();
    return deliveries.serializeHeartbeatResponse(process, request.leases ?? []);
  };
}

/** `PoolHost` has already answered the request, unless its search of small raw messages missed it. */
function rejectHostOperation(): Rejection {
  return new Rejection("invalid_request", "op: send it in a message of its own, and without JSON escapes");
}

const handlers: Handlers = {
  configure: {
    execute: (context, request) =>
      configurePool(context, request) ?? (({ pool, state }: CommitView) => getPoolInfo(pool, state)),
    onDuplicate: createQueryHandler(({ pool, state }) => getPoolInfo(pool, state)),
  },
  pool: createQueryHandler(({ pool, state }) => getPoolInfo(pool, state)),
  delete: rejectHostOperation,
  deletions: rejectHostOperation,
  tenants: createListHandler((state, { after }) => listTenantEntries(state, after)),
  tenantSummaries: (_, request, __, { failureDetector }) =>
    queryInSteps(function* ({ state, now, maxPageBytes }) {
      const listRunningRows = () => getRunningUsage(state, failureDetector, now, undefined);
      const memberTime = yield* readMemberTime(state, now, listRunningRows);
      return yield* buildTenantSummaryPage(state, request, memberTime, maxPageBytes);
    }),
  instances: (_, request) =>
    queryStoredPage(request, ({ replica }, after) => listInstanceEntries(replica, { ...request, after })),
  activity: createQueryHandler(({ state, now }, { range }) => getActivity(state, now, range)),
  storage: queryStorage,
  demand: createQueryHandler(({ state, now }, scope) => getDemand(state, now, scope)),
  rotation: createQueryHandler(({ state, now }, request) => getRotation(state, request, now)),
  members: createListHandler((state, { after }, { failureDetector }) =>
    listMemberEntries(state, after, (process) => failureDetector.getProcessHeartbeatAt(process)),
  ),
  drain: { execute: drainMember, onDuplicate: () => undefined },
  pause: {
    execute: (context, request, { requestBatch }) => pauseTarget(context, request, requestBatch.caller),
    onDuplicate: () => undefined,
  },
  unpause: {
    execute: (context, request, { requestBatch }) => resumeTarget(context, request, requestBatch.caller),
    onDuplicate: () => undefined,
  },
  pausedInstances: createListHandler((state, request) => listPausedInstanceEntries(state, request)),
  setState,
  compact: ({ now }, request) => pollCompaction(request, now),
  eraseTenant: {
    execute(context, request) {
      requestErasure(context, request);
      return getErasureInfo(context.state, request.tenantId);
    },
    onDuplicate: ({ state }, { tenantId }) => getErasureInfo(state, tenantId),
  },
  erasure: createQueryHandler(({ state, maintenance }, { tenantId }) => getErasureInfo(state, tenantId, maintenance)),

  submit: (context, request, command) =>
    checkPoolKeyAccess(context, command, request.poolKey) ??
    submitExecution(context, request, request.executionId ?? context.random.id()),
  execution: createExecutionHandler(serializeExecution),
  input: createExecutionHandler(serializeInput),
  logs: (_, request) => queryLog(request),
  results: createQueryHandler(({ longPolls, maxPageBytes }, { tenantId, refs, waitMs = 0 }) =>
    tenantId === undefined || refs.every((ref) => ref.tenantId === tenantId)
      ? longPolls.pollResults(refs, waitMs, maxPageBytes)
      : rejectOtherTenant(tenantId),
  ),
  executions: (_, request) =>
    queryStoredPage(request, ({ replica, now }, after) => listExecutionEntries(replica, { ...request, after }, now)),
  queue: createQueryHandler(({ state, now, maxPageBytes }, request) =>
    buildPage(listQueueEntries(state, { ...request, now }), request.limit, maxPageBytes),
  ),
  cancel: { execute: cancelExecution, onDuplicate: () => "cancelled" },
  interrupt: { execute: interruptExecution, onDuplicate: () => "interrupted" },
  retry: retryExecution,

  ensureSchedule: {
    execute: (context, request, command) =>
      checkPoolKeyAccess(context, command, request.submit.poolKey) ??
      toScheduleResult(context, ensureSchedule(context, request)),
    onDuplicate(context, request) {
      const schedule = context.state.schedules.get(request);
      return schedule === undefined ? describeRemovedSchedule(request) : toScheduleResult(context, schedule);
    },
  },
  removeSchedule: {
    execute: (context, request, { requestBatch }) =>
      checkMayEndPause(context, request, requestBatch.caller) ?? removeSchedule(context, request),
    onDuplicate: () => "removed",
  },
  schedules: createListHandler((state, request) => listScheduleEntries(state, request)),
  usage: ({ state }, request, _, { failureDetector }) =>
    queryStoredPage(request, ({ replica, now }, after) =>
      listUsageEntries(replica, { ...request, after }, getRunningUsage(state, failureDetector, now, request.tenantId)),
    ),

  ensureContainer: {
    execute: (context, request, command) =>
      checkPoolKeyAccess(context, command, request.poolKey) ?? deferContainerResult(ensureContainer(context, request)),
    onDuplicate: handleDuplicateContainer,
  },
  removeContainer: { execute: removeContainer, onDuplicate: () => "removed" },
  containers: createListHandler((state, request) => listContainerEntries(state, request)),
  state: (_, request) => queryState(request.tenantId, request.instance, request),
  events({ state }, request) {
    const arrivalPosition = state.progress.position;
    return ({ feed }: CommitView) => readEventPage(feed, request, arrivalPosition);
  },

  register: handleRegistration,
  resume: handleRegistration,
  heartbeat(context, request, command) {
    // Check the epoch first: after a restore, the ledger may list a live process as dead until it registers again.
    const process =
      checkEpoch(context.state, request.epoch) ??
      requireRegisteredProcess(context.state, getProcessId(command), request.incarnation);
    if (process instanceof Rejection) return process;
    applyHeartbeat(context, process, request);
    return ({ deliveries }: CommitView) => deliveries.serializeHeartbeatResponse(process, request.leases);
  },
  leave: createProcessHandler(leavePool),
  reportLateError: createProcessHandler(reportLateError),
  release(context, request, command) {
    const slot = releaseLease(context, getProcessId(command), request);
    if (slot instanceof Rejection) return slot;
    const { requestBatch } = command;
    return ({ deliveries }: CommitView) => deliveries.serializeNextLease(slot, requestBatch.replyChars);
  },
  extend: createProcessHandler(extendLease),
  progress: createProcessHandler(reportProgress),
  log: createProcessHandler(writeLog),
  getState(context, request, command) {
    const owner = requireStateOwner(context.state, command, request);
    if (owner instanceof Rejection) return owner;
    return new RawJson(JSON.stringify({ value: context.state.instanceState.get(...owner, request.name) }));
  },
  listState(context, request, command) {
    const owner = requireStateOwner(context.state, command, request);
    return owner instanceof Rejection ? owner : queryState(...owner, request);
  },
  commit(context, request, command) {
    const submitted = commitWrites(context, getProcessId(command), request);
    if (submitted instanceof Rejection) return submitted;
    const children = getLeaseChildCounts(context.state, request.token);
    return ({ cursor }: CommitView) => ({ submitted, cursor, children });
  },
  listChildren: (_, request, command) =>
    queryStoredPage(request, ({ state }, after) => {
      const lease = requireHeldLease(state, getProcessId(command), request);
      return lease instanceof Rejection ? lease : listChildEntries(state, lease, after);
    }),

  createContainer: {
    execute: (context, request, command) =>
      deferContainerResult(createContainer(context, getProcessId(command), request)),
    onDuplicate: handleDuplicateContainer,
  },
  containerFailed: createProcessHandler(reportContainerFailure),
  reclaim: (context, request, command, { reportMissingSubmits: warn = () => {} }) =>
    reclaimContainer(context, getProcessId(command), request, {
      hasLostSubmits: command.isLedgerReplaced ?? false,
      warn,
    }),
  restoreState: createProcessHandler(restoreState),
};

export function handleCommand(
  context: CommandContext,
  command: Command,
  services: Services,
  isDuplicate = false,
): HandlerResult {
  const { request } = command;
  const entry = handlers[request.op] as Handler<OperationName> | DeduplicatedHandler<OperationName>;
  const handler = typeof entry === "function" ? entry : isDuplicate ? entry.onDuplicate : entry.execute;
  const result = handler(context, request, command, services);
  const needsCheckpoint = result instanceof Query && operations[request.op].consistency === "checkpoint";
  return needsCheckpoint ? result.afterCheckpoint(context.state.progress.position) : result;
}
