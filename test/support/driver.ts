// Runs one pool without a broker, a ledger or a clock. Each call is one commit, decided by the controller's handlers.
// Time advances only on request. Requests and replies are serialized as JSON, as on the wire.
import { foldEvent } from "../../projections/fold.ts";
import { MAX_QUEUE_CACHE_BYTES, PoolState } from "../../projections/pool-state.ts";
import type { Replica } from "../../src/storage/checkpoints/replica.ts";
import { CheckpointStore } from "../../src/storage/checkpoints/store.ts";
import { PendingCommit, CONTROLLER_ACTOR } from "../../src/server/controller/commit/pending-commit.ts";
import { Deliveries } from "../../src/server/controller/commit/deliveries.ts";
import { RequestBatch } from "../../src/server/controller/requests/request-batch.ts";
import { handleCommand } from "../../src/server/controller/requests/handlers.ts";
import type { CommitView, DeferredResult } from "../../src/server/controller/requests/handlers.ts";
import { FailureDetector } from "../../src/server/controller/commit/failure-detector.ts";
import { Query, PendingResult } from "../../src/server/controller/reads/query.ts";
import type { QueryContext } from "../../src/server/controller/reads/query.ts";
import type { DomainEvent, PoolEvent } from "../../src/events/envelope.ts";
import { LEDGER_FORMAT } from "../../src/events/catalog.ts";
import type { EventType } from "../../src/events/catalog.ts";
import { RULES_VERSION } from "../../src/events/rules-version.ts";
import { toEventRecords } from "../../src/storage/ledger/event-records.ts";
import type { EventRecord } from "../../src/storage/ledger/event-records.ts";
import { decodeRecords, parseRecord } from "./records.ts";
import { endsCommit } from "../../src/storage/ledger/format-1.ts";
import { EMPTY_HEAD } from "../../src/storage/ledger/ledger.ts";
import { IN_MEMORY } from "../../src/storage/ledger/sqlite/sqlite-file.ts";
import { MAX_PAGE_BYTES } from "../../src/protocol/limits.ts";
import { formatCursor } from "../../src/protocol/cursor.ts";
import { LeaseholdError } from "../../src/protocol/errors.ts";
import type { Fields, OperationName, Result } from "../../src/protocol/operations.ts";
import { ADMIN, getInboxPrefix, getRequestSubject } from "../../src/protocol/subjects.ts";
import type { Caller } from "../../src/protocol/subjects.ts";
import { assignContainers } from "../../src/domain/commands/containers.ts";
import { admitDueWork } from "../../src/domain/commands/due-work.ts";
import { expireLeases, expireProcess, applyPendingTransitions } from "../../src/domain/commands/pending-transitions.ts";
import type { Transport } from "../../src/platform/transport.ts";

const POOL = "etl";

type OwnFields<Name extends OperationName> = Omit<Fields<Name>, "incarnation">;

/** Lets queries and commands read the content of finished executions synchronously. */
function attachHistory(state: PoolState, history: readonly EventRecord[]) {
  state.payloads.loaded = { get: (position) => history[position - 1]!.payload };
  return state;
}

/** Folds the events of `history` after the state's position, up to the position `through`. */
export function replayEvents(state: PoolState, history: readonly EventRecord[], through = history.length) {
  const { position } = state.progress;
  const start = history.slice(0, position).findLast(({ body }) => endsCommit(body)) ?? EMPTY_HEAD;
  const end = history.findIndex((record) => record.position >= through && endsCommit(record.body)) + 1;
  for (const event of decodeRecords(history.slice(start.position, end), start)) {
    if (event.position > position && event.position <= through) foldEvent(state, event, event);
  }
  return attachHistory(state, history);
}

/** Returns a partial store that has only the live state of `source`, copied as JSON like a snapshot. */
export function copyLiveState(source: CheckpointStore) {
  const store = new CheckpointStore(IN_MEMORY);
  const liveState = store.beginImport();
  liveState.addPayloads([...source.listLivePayloads()]);
  for (const rows of source.listLiveRows()) liveState.addRows(JSON.parse(JSON.stringify(rows)));
  liveState.finish(source.head);
  return store;
}

export class Driver {
  readonly history: EventRecord[] = [];
  store = new CheckpointStore(IN_MEMORY);
  /** At 0, every queued execution that can be evicted from the heap is evicted. */
  cacheLimitBytes = MAX_QUEUE_CACHE_BYTES;
  state = attachHistory(new PoolState(this.store, () => this.cacheLimitBytes), this.history);
  now = Date.parse("2027-01-01T00:00:00Z");
  /** The source of jitter. */
  getFraction = () => 0.5;
  #idCount = 0;
  #reachableSince = 0;
  readonly #random = {
    id: () => `id-${++this.#idCount}`,
    salt: () => `salt-${++this.#idCount}`,
    fraction: () => this.getFraction(),
  };

  constructor(config?: Fields<"configure">) {
    this.#commit((commit) => commit.emit({ type: "PoolCreated", data: { ledgerId: "driven", format: LEDGER_FORMAT } }));
    this.#electController();
    if (config !== undefined) this.sendRequest("configure", config);
  }

  get head() {
    return this.history.at(-1) ?? EMPTY_HEAD;
  }

  /** Returns the result of one request. Throws a rejection, as the SDK does. */
  sendRequest<Name extends OperationName>(
    op: Name,
    fields: Fields<Name> & { correlationId?: string },
    caller: Caller = ADMIN,
  ) {
    let reply: any;
    const transport = { maxPayloadBytes: 2 ** 20, publish: (_: string, json: string) => (reply = JSON.parse(json)) };
    const requestBatch = RequestBatch.open(transport as unknown as Transport, {
      subject: getRequestSubject(POOL, caller),
      reply: `${getInboxPrefix(POOL, caller)}.driver`,
      data: Buffer.from(JSON.stringify({ correlationId: this.#random.id(), op, ...fields })),
      isNoResponders: false,
    })!;
    for (const command of requestBatch.commands) {
      const decided = this.#commit((commit) => {
        commit.setActor(requestBatch.getActor(command.request), command.request.correlationId);
        return handleCommand(commit, command, { failureDetector: new FailureDetector(this.state, this.now) });
      });
      const result = decided instanceof Query ? this.#runQuery(decided) : decided;
      requestBatch.setResult(
        command.index,
        typeof result === "function" ? (result as DeferredResult)(this.#createCommitView()) : result,
      );
    }
    if (!reply.ok) throw new LeaseholdError(reply.error.code, reply.error.message);
    return reply.result as Result<Name>;
  }

  /** Submits with an explicit `executionId`. */
  submit(tenantId: string, executionId: string, fields: Partial<Fields<"submit">> = {}) {
    return this.sendRequest("submit", { tenantId, executionId, pipeline: "sync", ...fields });
  }

  getExecution(tenantId: string, executionId: string) {
    return this.sendRequest("execution", { tenantId, executionId });
  }

  /** Registers a new incarnation of a member process or a worker. */
  registerProcess(id: string, registration: OwnFields<"register"> = {}) {
    const incarnation = this.#random.id();
    const sendRequest = <Name extends OperationName>(op: Name, fields: OwnFields<Name>) =>
      this.sendRequest(op, { ...fields, incarnation } as Fields<Name>, { kind: "member", id });
    const findProcess = () => [...this.state.members.table.values()].find((each) => each.incarnation === incarnation);
    const listLeases = () => [...(findProcess()?.leases ?? [])];
    sendRequest("register", registration);
    return {
      id,
      sendRequest,
      listLeases,
      /** The execution id of its oldest lease. */
      getRunningId: () => listLeases()[0]?.executionId,
      /** Releases its oldest lease. */
      release: (outcome: Fields<"release">["outcome"] = "completed", overrides: Partial<Fields<"release">> = {}) =>
        sendRequest("release", { token: listLeases()[0]!.token, outcome, ...overrides }),
      /** Declares the process dead, as a member timeout does. */
      timeOut: () => void this.#commit((commit) => findProcess() && expireProcess(commit, findProcess()!)),
    };
  }

  /** Advances time, expires leases and admits due work. No process times out. */
  advanceTime(ms: number) {
    this.now += ms;
    this.#commit((commit) => {
      expireLeases(commit, this.#reachableSince);
      admitDueWork(commit, { isExhausted: () => false, isBlocked: () => false, charge() {} });
    });
  }

  /** For an event that no request causes. */
  emit(event: DomainEvent) {
    this.#commit((commit) => commit.emit(event));
  }

  saveCheckpoint() {
    this.store.save(this.state, this.head);
    return true;
  }

  /** Simulates a new controller that loads the last checkpoint after an outage of `outageMs`. */
  restart(outageMs = 0) {
    this.state = replayEvents(new PoolState(this.store, () => this.cacheLimitBytes), this.history);
    this.now += outageMs;
    this.#electController();
    this.advanceTime(0);
  }

  /** Simulates a new controller without a checkpoint, which loads a snapshot of the current state. */
  restartFromSnapshot() {
    this.saveCheckpoint();
    this.store = copyLiveState(this.store);
    this.restart();
  }

  /** For the events that a controller appends by itself. */
  emitEvent(event: DomainEvent) {
    this.#commit((commit) => commit.emit(event));
  }

  listEvents<Type extends EventType>(...types: Type[]) {
    const bodies = this.history
      .map(parseRecord)
      .filter(({ type }) => types.length === 0 || types.includes(type as Type));
    return bodies as PoolEvent<Type>[];
  }

  /** The ids of the executions that were leased, in order. */
  listGrantedIds() {
    return this.listEvents("LeaseGranted").map(({ data }) => data.executionId);
  }

  #electController() {
    this.#reachableSince = this.now;
    const data = { controllerId: "driver", epoch: this.#random.id(), rulesVersion: RULES_VERSION };
    this.#commit((commit) => commit.emit({ type: "ControllerElected", data }));
  }

  /** Pending transitions that do not fit go into further commits. */
  #commit<Value>(decide: (commit: PendingCommit) => Value): Value {
    const commit = new PendingCommit(this.state, this.head, this.now, this.now, this.#random);
    const decided = decide(commit);
    commit.setActor(CONTROLLER_ACTOR, commit.correlationId);
    if (applyPendingTransitions(commit)) assignContainers(commit);
    if (commit.builder.size > 0) this.history.push(...toEventRecords(commit.builder.seal()));
    if (!commit.hasSpace) this.#commit(() => {});
    return decided;
  }

  /** Omits the parts that need a running loop: waiting requests and the event feed. */
  #createCommitView() {
    const { state, now } = this;
    const cursor = formatCursor(state.settings.ledgerId, this.head);
    return {
      pool: POOL,
      state,
      cursor,
      deliveries: new Deliveries(state, now, cursor, { maxPageBytes: MAX_PAGE_BYTES, checkGrant: () => true }),
    } as CommitView;
  }

  #runQuery(query: Query) {
    const { state, store, now } = this;
    const checkpointWaiters = { waitFor: () => new PendingResult(0, () => this.saveCheckpoint()) };
    const context = { pool: POOL, state, now, replica: { state, store } as Replica, checkpointWaiters };
    for (;;) {
      const result = query.run(context as unknown as QueryContext);
      if (!(result instanceof PendingResult)) return result;
      result.start(() => {});
    }
  }
}

export type DrivenProcess = ReturnType<Driver["registerProcess"]>;

/** Returns the code and message of the rejection that `call` throws, or undefined. */
export function catchRejection(call: () => unknown) {
  try {
    call();
  } catch (error) {
    if (error instanceof LeaseholdError) return { code: error.code, message: error.message };
    throw error;
  }
  return undefined;
}
