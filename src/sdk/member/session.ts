// The connection of a member or a worker to its controller: it sends the heartbeats, and applies responses and pushes.
// Heartbeats have their own timer, so that a slow registration does not cause a timeout.
import { RpcClient } from "../rpc/rpc-client.ts";
import { parseCursor } from "../../protocol/cursor.ts";
import { hasCode, LeaseholdError } from "../../protocol/errors.ts";
import type { Fields } from "../../protocol/operations.ts";
import type { Grant, Push, HeartbeatResponse } from "../../protocol/results.ts";
import { getPushSubject } from "../../protocol/subjects.ts";
import { coalesceCalls } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import type { Runtime } from "../../platform/runtime.ts";
import type { TransportStatus } from "../../platform/transport.ts";
import { Drain } from "./drain.ts";
import { Fence } from "./fence.ts";
import { processState } from "./scope.ts";
import type { HeartbeatThread } from "./heartbeat-thread.ts";
import type { Lease, Participant } from "./lease.ts";
import { parsePushes } from "./pushes.ts";
import { Registrar } from "./registrar.ts";
import { ReleaseQueue } from "./release-queue.ts";
import { SessionStateMachine } from "./session-state.ts";
import { StatusFeed } from "./status.ts";

type RegistrationFields = Pick<
  Fields<"register">,
  "role" | "slots" | "maxBatchSize" | "maxBatchMs" | "pipelines" | "index" | "address" | "port" | "capacity" | "labels"
>;

/** The behaviour that differs between a member and a worker. */
export interface Role {
  readonly registrationFields: RegistrationFields;
  /** The tokens of the running leases that are not lost. */
  listTokens(): number[];
  /** The members that run any lease, including a lost one. */
  listBusyMemberIds?(): string[];
  startLease(grant: Grant): void;
  stopLease(token: number): void;
  loseLease(token: number): void;
  /** Awaited before a process that was declared dead registers again. */
  recoverFromDeath?(): Promise<void>;
  /** Transfers the leases to a ledger that has replaced the one which granted them. */
  reclaimLeases?(): Promise<void>;
  /** Called when the drain state or the pending releases may have changed. */
  onChange(): void;
  /** Called when the process can never register again. */
  onFatalError(error: LeaseholdError): void;
}

export interface SessionOptions {
  readonly pool: string;
  readonly processId: string;
  readonly poolKey: string | undefined;
  readonly configDigest: string | undefined;
  readonly participants: readonly Participant<Lease>[];
  readonly requestTimeoutMs: number | undefined;
}

/** The values at the time that a heartbeat or a registration was sent. `statedTimeoutMs` is 0 in the first. */
interface SendInfo {
  readonly sentAt: number;
  readonly statedTimeoutMs: number;
}

export class Session {
  readonly runtime: Runtime;
  readonly options: SessionOptions;
  readonly incarnation: string;
  readonly rpcClient: RpcClient;
  /** Child submissions have their own window and batches, so they cannot delay state calls or releases. */
  readonly submitRpcClient: RpcClient;
  readonly status = new StatusFeed();
  readonly fence: Fence = new Fence(this);
  readonly releases: ReleaseQueue = new ReleaseQueue(this);
  readonly registrar: Registrar;
  readonly drain: Drain = new Drain(this);
  readonly role: Role;
  readonly scheduleHeartbeat: () => void;
  /** The latest position that the ledger is known to have. */
  cursor: string | undefined;
  highestToken = 0;
  heartbeatMs = 0;
  timeoutMs = 0;
  /** A worker has none: if it hangs, it should lose its containers. */
  heartbeatThread: HeartbeatThread | undefined;

  readonly #machine = new SessionStateMachine();
  readonly #subscriptions: Cancel[];
  #lastSentAt = -Infinity;
  /** The ledger position of the last applied heartbeat response. */
  #responsePosition = 0;
  #cancelTick: Cancel | undefined;

  constructor(runtime: Runtime, options: SessionOptions, role: Role) {
    const { pool, processId, requestTimeoutMs } = options;
    this.runtime = runtime;
    this.options = options;
    this.incarnation = runtime.random.id();
    this.role = role;
    this.scheduleHeartbeat = coalesceCalls(runtime.clock, () => this.#tick());
    this.registrar = new Registrar(this, this.#machine);
    this.rpcClient = RpcClient.createForProcess(runtime, pool, processId, requestTimeoutMs);
    this.submitRpcClient = RpcClient.createForProcess(runtime, pool, processId, requestTimeoutMs);
    this.#subscriptions = [
      runtime.transport.subscribe(getPushSubject(pool, processId), (message) => {
        for (const push of parsePushes(message, this.incarnation)) this.#handlePush(push);
      }),
      runtime.transport.onStatus((status) => this.#handleTransportStatus(status)),
    ];
    processState.guard?.sessions.add(this);
  }

  /** The controller epoch for lease calls. Undefined until the process has registered with the current controller. */
  get epoch(): string | undefined {
    return this.#machine.leaseEpoch;
  }

  get isRegistered(): boolean {
    return this.#machine.heartbeatEpoch !== undefined;
  }

  register(): Promise<void> {
    this.#machine.restart();
    return this.registrar.register();
  }

  /** Also stops the heartbeats, so the controller will declare the process dead. */
  forget(): void {
    this.#machine.stop("forgotten");
    this.#cancelTick?.();
  }

  /** Call it when a call with `epoch` has reached a different controller. */
  invalidateEpoch(epoch: string): void {
    if (epoch === this.epoch) this.registrar.registerAgain();
  }

  /** Tracks the highest known position, so that a ledger restored from an earlier backup is detected. */
  advanceCursor(cursor: string): void {
    if (this.cursor === undefined || parseCursor(cursor).position > parseCursor(this.cursor).position)
      this.cursor = cursor;
  }

  close(): void {
    this.#machine.stop("closed");
    processState.guard?.sessions.delete(this);
    this.#cancelTick?.();
    for (const cancel of this.#subscriptions) cancel();
    this.fence.close();
    this.rpcClient.close();
    this.submitRpcClient.close();
    this.registrar.close();
    this.status.end();
  }

  getHeartbeatFields(): Fields<"heartbeat"> & { leases: number[] } {
    const { incarnation, timeoutMs } = this;
    const busy = this.role.listBusyMemberIds?.() ?? [];
    return { incarnation, leases: this.#listTokens(), busy, drainReason: this.drain.reportedReason, timeoutMs };
  }

  captureSendInfo(): SendInfo {
    return { sentAt: this.runtime.clock.monotonicMs(), statedTimeoutMs: this.timeoutMs };
  }

  /** Lost leases are applied first, so that they cannot write again when fencing ends. */
  applyResponse(response: HeartbeatResponse, { sentAt, statedTimeoutMs }: SendInfo): void {
    for (const token of response.lost) this.role.loseLease(token);
    const hasNewTimings = response.heartbeatMs !== this.heartbeatMs || response.memberTimeoutMs !== this.timeoutMs;
    [this.heartbeatMs, this.timeoutMs, this.#lastSentAt] = [response.heartbeatMs, response.memberTimeoutMs, sentAt];
    this.advanceCursor(response.cursor);
    this.#responsePosition = parseCursor(response.cursor).position;
    // The controller relies on the timeout in the request, so a longer one applies only once a request has stated it.
    this.fence.recordAcknowledgement(sentAt, Math.min(response.memberTimeoutMs, statedTimeoutMs || Infinity));
    if (response.drainReason !== null) this.drain.begin(response.drainReason, response.drainDeadlineMs ?? undefined);
    const previousTokens = new Set(this.#listTokens());
    for (const grant of response.grants) this.#startLease(grant);
    // A busy process always has unreported grants in flight, so ask again only if this response started a lease.
    const lacksGrants = response.hasMoreGrants && this.#listTokens().some((token) => !previousTokens.has(token));
    for (const token of response.stop) this.role.stopLease(token);
    // The controller must learn the new timeout, and grants that it pushed during a registration were dropped.
    if (hasNewTimings || lacksGrants || this.#machine.state.name === "registering") this.scheduleHeartbeat();
    this.role.onChange();
  }

  #listTokens(): number[] {
    return [...new Set([...this.role.listTokens(), ...this.releases.listTokens()])];
  }

  #tick(): void {
    this.#cancelTick?.();
    if (this.#machine.isStopped || this.heartbeatMs === 0) return;
    this.#cancelTick = this.runtime.clock.setTimer(this.heartbeatMs, () => this.#tick());
    this.heartbeatThread?.recordTick();
    this.releases.resend();
    this.registrar.registerIfNeeded();
    if (this.isRegistered) void this.#sendHeartbeat();
  }

  async #sendHeartbeat(): Promise<void> {
    const { state, heartbeatEpoch: epoch } = this.#machine;
    const sendInfo = this.captureSendInfo();
    // A response that overlaps a registration may have stale lease statuses.
    const isCurrent = (): boolean => state.name === "registered" && state === this.#machine.state;
    try {
      const options = { isUrgent: true, isSingleAttempt: true, timeoutMs: this.timeoutMs };
      const response = await this.rpcClient.call("heartbeat", { ...this.getHeartbeatFields(), epoch }, options);
      if (!isCurrent() || sendInfo.sentAt <= this.#lastSentAt) return;
      // A delayed duplicate of a resume took effect. This response has no lease statuses, and must not end fencing.
      if (response.isReclaiming) this.registrar.registerAgain();
      else this.applyResponse(response, sendInfo);
    } catch (error) {
      if (!isCurrent() || hasCode(error, "unavailable", "ledger_damaged")) return;
      this.registrar.handleRejection(error);
      this.registrar.registerAgain();
    }
  }

  /** A grant that is not started now is repeated in a heartbeat response, if it is still valid. */
  tryStartLease(grant: Grant): boolean {
    const canStart = this.#machine.state.name === "registered" && !this.fence.isFenced;
    if (canStart) this.#startLease(grant);
    return canStart;
  }

  #startLease(grant: Grant): void {
    const last = ("batch" in grant && grant.batch?.at(-1)) || grant;
    this.highestToken = Math.max(this.highestToken, last.token);
    this.role.startLease(grant);
  }

  #handlePush(push: Push): void {
    switch (push.op) {
      case "lease":
        // A push from another epoch may belong to another ledger, which its cursor would conceal. A grant from before
        // the last heartbeat response was in that response, or had ended. One from the same commit was valid, and may
        // not have fitted in the response.
        if (push.epoch !== this.epoch || parseCursor(push.cursor).position < this.#responsePosition) return;
        if (this.tryStartLease(push.lease)) this.advanceCursor(push.cursor);
        return;
      case "interrupt":
        return this.role.stopLease(push.token);
      case "drain":
        return this.drain.begin(push.reason, push.deadlineMs);
      case "check":
        this.rpcClient.retryPending();
        this.submitRpcClient.retryPending();
        return this.scheduleHeartbeat();
    }
  }

  #handleTransportStatus(status: TransportStatus): void {
    if (status.type === "closed") {
      const { cause } = status;
      return this.role.onFatalError(
        new LeaseholdError("unavailable", `the connection to NATS ended: ${cause.message}`, { cause }),
      );
    }
    if (status.type === "credentials_rejected") return this.status.emit({ type: "error", error: status.cause });
    if (status.type === "forbidden" || status.type === "denial_ended") return;
    this.status.emit({ type: status.type });
    if (status.type === "disconnected") return;
    this.registrar.isResumptionUnsupported = false;
    this.registrar.registerAgain();
  }
}
