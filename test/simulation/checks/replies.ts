// Checks each message from a controller against the ledger, at the time it is sent.
import { isDeepStrictEqual } from "node:util";
import type { PoolState } from "../../../projections/pool-state.ts";
import { NO_POOL_KEY } from "../../../projections/queue.ts";
import { parseCursor } from "../../../src/protocol/cursor.ts";
import type { RawJson } from "../../../src/protocol/json.ts";
import { listContainerEntries } from "../../../src/domain/queries/containers.ts";
import { serializeExecution } from "../../../src/domain/queries/executions.ts";
import { buildPage } from "../../../src/domain/queries/page.ts";
import { getPoolInfo } from "../../../src/domain/queries/pool.ts";
import { listQueueEntries } from "../../../src/domain/queries/queue.ts";
import { listScheduleEntries } from "../../../src/domain/queries/schedules.ts";
import type { Network, Packet } from "../environment/network.ts";
import { POOL } from "../environment/store.ts";
import type { Store, StoreLink } from "../environment/store.ts";
import type { Machine } from "../environment/simulator.ts";
import { classifyEstimates } from "./estimates.ts";
import { getExecutionKey } from "./history.ts";
import type { History } from "./history.ts";
import { parsePacket } from "./messages.ts";
import type { WireMessage } from "./messages.ts";

function hasCursor({ events }: History, cursor: string): boolean {
  const { position, hash } = parseCursor(cursor);
  return events[position - 1]?.hash === hash;
}

function hasGrant(
  { leases, inputs }: History,
  { token, tenantId, memberId, executionId = null, input }: WireMessage,
): boolean {
  const grant = leases.get(token)?.grant;
  if (grant?.tenantId !== tenantId || grant?.memberId !== memberId || grant?.executionId !== executionId) return false;
  return isDeepStrictEqual(input, JSON.parse(inputs.get(getExecutionKey({ tenantId, executionId })) ?? "{}").input);
}

function hasExecution({ inputs }: History, { tenantId, executionId }: WireMessage): boolean {
  return inputs.has(getExecutionKey({ tenantId, executionId }));
}

function hasOutcome(history: History, { tenantId, executionId, run, status, output, isErased }: WireMessage): boolean {
  const outcomes = history.outcomes.get(getExecutionKey({ tenantId, executionId })) ?? [];
  // After a trim, a late duplicate of a submit is a new execution, whose runs count from 1 again.
  const candidates = outcomes.slice(run - 1, history.state.retention.startPosition > 0 ? undefined : run);
  return candidates.some((outcome) => {
    if (outcome.status !== status) return false;
    if (isErased && output === null) return history.mayLackContent(tenantId);
    return isDeepStrictEqual(output, JSON.parse(outcome.payload ?? "{}").output ?? null);
  });
}

function hasHeartbeatResponse(history: History, _: WireMessage, { cursor, grants }: WireMessage): boolean {
  return hasCursor(history, cursor) && grants.every((grant: WireMessage) => hasGrant(history, grant));
}

/** For each operation, what must be durable before its reply. Later events cannot invalidate these predicates. */
const DURABILITY_CHECKS: Record<string, (history: History, request: WireMessage, result: any) => boolean> = {
  submit: (history, _, result) => hasExecution(history, result),
  results: (history, _, { finished }) => finished.every((each: WireMessage) => hasOutcome(history, each)),
  cancel: ({ outcomes }, { tenantId, executionId }, result) =>
    result !== "cancelled" ||
    !!outcomes.get(getExecutionKey({ tenantId, executionId }))?.some(({ status }) => status === result),
  retry: ({ events }, { executionId, run }, result) =>
    result !== "retried" ||
    events.some(({ type, data }) => type === "ExecutionRetried" && data.executionId === executionId && data.run > run),
  setState: ({ events }, { writeId }) =>
    events.some(({ type, data }) => type === "StateSet" && data.writeId === writeId),
  ensureContainer: ({ leases }, _, { token }) => token === null || leases.has(token),
  events: (history, _, { events }) => events.every(({ cursor }: WireMessage) => hasCursor(history, cursor)),
  register: hasHeartbeatResponse,
  resume: hasHeartbeatResponse,
  heartbeat: hasHeartbeatResponse,
  release: (history, { token }, { next }) =>
    history.leases.get(token)?.ending !== undefined && (next === null || hasGrant(history, next)),
  commit: (history, { token, sequence, state = {} }, { cursor, submitted }) =>
    hasCursor(history, cursor) &&
    submitted.every((each: WireMessage) => hasExecution(history, each)) &&
    Object.keys(state).every((name) => history.leases.get(token)?.writes.has(`${sequence} ${name}`)),
  reportLateError: (history, { token, tenantId }) =>
    history.mayLackContent(tenantId) ||
    history.events.some(({ type, data }) => type === "LateErrorReported" && data.leaseToken === token),
  eraseTenant: ({ events }, _, { position }) => events[position - 1]?.type === "TenantErasureRequested",
  reclaim: ({ leases }, _, { token }) => token === null || leases.has(token),
};

/** Queries whose results depend only on the ledger. */
const QUERIES: Record<string, (state: PoolState, request: WireMessage) => string> = {
  pool: (state) => JSON.stringify(getPoolInfo(POOL, state)),
  queue: (state, request) => (buildPage(listQueueEntries(state, request), request.limit) as RawJson).text,
  execution: (state, { tenantId, executionId }) => {
    const execution = state.executions.get(tenantId, executionId);
    return execution === undefined ? "null" : (serializeExecution(state, execution) as string);
  },
  containers: (state, request) => (buildPage(listContainerEntries(state, request), request.limit) as RawJson).text,
  schedules: (state, request) => (buildPage(listScheduleEntries(state, request), request.limit) as RawJson).text,
};

/** Consecutive skips of a schedule are counted in the leader's memory, and a replay has only the first. */
function omitCountedSkips(op: string, result: WireMessage): WireMessage {
  if (op !== "schedules") return result;
  const uncounted = { nextTickAtUtc: null, lastTickAtUtc: null, skippedCount: 0 };
  return {
    ...result,
    entries: result.entries.map((entry: WireMessage) => (entry.lastSkipped ? { ...entry, ...uncounted } : entry)),
  };
}

interface SentRequest {
  readonly request: WireMessage;
  readonly firstSentAt: number;
  /** The ledger and its length at that time. */
  readonly history: History;
  readonly position: number;
}

const LEASE_OPERATIONS = new Set(["commit", "getState", "listState", "extend", "progress", "containerFailed"]);

export class ReplyChecks {
  readonly controllers = new Map<Machine, StoreLink>();
  readonly #store: Store;
  readonly #requests = new Map<string, SentRequest>();
  /**
   * Per controller and request, the number of deliveries that arrived while the lease was open and have no reply yet.
   */
  readonly #validCallCounts = new Map<string, number>();

  constructor(network: Network, store: Store) {
    this.#store = store;
    network.onSent.push((packet) => this.#checkSent(packet));
    network.onDelivered.push(
      (packet, { machine }) => this.controllers.has(machine) && this.#recordReceived(machine, packet),
    );
  }

  #recordReceived({ name }: Machine, packet: Packet): void {
    for (const { op, token, correlationId } of parsePacket(packet)) {
      if (!LEASE_OPERATIONS.has(op) || this.#store.history.leases.get(token)?.ending !== undefined) continue;
      const key = `${name} ${correlationId}`;
      this.#validCallCounts.set(key, (this.#validCallCounts.get(key) ?? 0) + 1);
    }
  }

  #checkLeaseWasOpen({ name }: Machine, { op, token, correlationId }: WireMessage): void {
    const key = `${name} ${correlationId}`;
    const pendingCount = this.#validCallCounts.get(key) ?? 0;
    if (pendingCount === 0)
      this.#store.simulator.fail("one outcome", `${name} accepts a ${op} of lease ${token}, which had ended`);
    this.#validCallCounts.set(key, pendingCount - 1);
  }

  #checkSent(packet: Packet): void {
    const { machine } = packet.from;
    for (const message of parsePacket(packet)) {
      if (!this.controllers.has(machine)) this.#recordRequest(message);
      else if (message.ok === true) this.#checkReply(machine, message);
      else if (message.ok === false) this.#store.simulator.count(`rejection: ${message.error.code}`);
      else if (message.op === "lease")
        this.#expectDurable(machine, "a grant", (history) => hasGrant(history, message.lease));
    }
  }

  #recordRequest(request: WireMessage): void {
    if (this.#requests.has(request.correlationId)) return;
    const { simulator, history } = this.#store;
    this.#requests.set(request.correlationId, {
      request,
      firstSentAt: simulator.now,
      history,
      position: history.events.length,
    });
  }

  /** Accepts any ledger, because a reply may be sent just after the ledger that it depends on was replaced. */
  #expectDurable({ name }: Machine, description: string, predicate: (history: History) => boolean): void {
    if (!this.#store.histories.some(predicate))
      this.#store.simulator.fail("durable", `${name} sends ${description} that is not in the ledger`);
  }

  #checkReply(machine: Machine, { correlationId, result }: WireMessage): void {
    const { simulator } = this.#store;
    const sent = this.#requests.get(correlationId)!;
    const { request, firstSentAt } = sent;
    const { op } = request;
    if (LEASE_OPERATIONS.has(op)) this.#checkLeaseWasOpen(machine, request);
    const isRecorded = DURABILITY_CHECKS[op];
    if (isRecorded !== undefined)
      this.#expectDurable(machine, `a reply to ${op}`, (each) => isRecorded(each, request, result));

    const { seen } = this.controllers.get(machine)!;
    // A controller that has only completed the pool's deletion has read none of its history.
    if (seen === undefined && op === "delete") return;
    const { history, position } = seen!;
    if (firstSentAt > (history.deposedAt.get(machine.name) ?? Infinity)) {
      simulator.fail("durable", `${machine.name} replies to a ${op} that was sent after it had been deposed`);
    }
    const runQuery = QUERIES[op];
    if (runQuery === undefined || position !== history.events.length) return;
    // The replay has all content.
    if (result.isErased)
      return this.#expectDurable(machine, "a removal", (each) => each.mayLackContent(request.tenantId));
    simulator.count("check: a query result matched a replay");
    const normalize = (each: WireMessage): WireMessage => classifyEstimates(omitCountedSkips(op, each));
    const matchesState = (state: PoolState): boolean =>
      isDeepStrictEqual(normalize(result), normalize(JSON.parse(runQuery(state, request))));
    if (matchesState(history.state))
      return op === "queue" ? this.#recordExpectedGrant(history, result.entries) : undefined;
    // A read runs at its position within a commit, which is never before the request was sent.
    if (history.hasStateSince(sent.history === history ? sent.position : 0, matchesState)) return;
    const replayed = runQuery(history.state, request);
    simulator.fail(
      "replayable",
      `${machine.name} replies to ${op} with ${JSON.stringify(result)}; a replay gives ${replayed}`,
    );
  }

  #recordExpectedGrant(history: History, entries: WireMessage[]): void {
    // With several kinds of member, each has a next entry of its own.
    if (history.state.queue.rings.routingTables.get(NO_POOL_KEY)?.memberRings.size !== 1) return;
    for (const {
      borrowerTenantId: tenantId,
      executionId,
      positionInTenant,
      tenantsAheadInRotation,
      blockedBy,
    } of entries) {
      const isFirst = positionInTenant === 1 && tenantsAheadInRotation === 0 && blockedBy === null;
      if (isFirst && history.state.executions.get(tenantId, executionId)!.poolKey === undefined) {
        history.expectedNextGrant = getExecutionKey({ tenantId, executionId });
      }
    }
  }
}
