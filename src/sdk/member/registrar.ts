// The registration protocol: `register` or `resume`, and the reclaim that a replaced ledger requires.
import { hasCode } from "../../protocol/errors.ts";
import type { HeartbeatResponse } from "../../protocol/results.ts";
import type { SessionStateMachine } from "./session-state.ts";
import type { Session } from "./session.ts";

export class Registrar {
  requestCount = 0;
  isResumptionUnsupported = false;
  readonly #session: Session;
  readonly #machine: SessionStateMachine;
  #nextSuccess = Promise.withResolvers<void>();

  constructor(session: Session, machine: SessionStateMachine) {
    this.#session = session;
    this.#machine = machine;
  }

  /** Resolves after the next successful registration, or on `close()`. */
  get nextSuccess(): Promise<void> {
    return this.#nextSuccess.promise;
  }

  /** Starts an attempt, or returns the one in progress. */
  register(): Promise<void> {
    const machine = this.#machine;
    if (machine.state.name === "registering") return machine.state.attempt;
    const attempt = this.#runAttempt().finally(() => {
      machine.endRegistration();
      if (machine.leaseEpoch === undefined) return;
      this.#nextSuccess.resolve();
      this.#nextSuccess = Promise.withResolvers<void>();
    });
    machine.beginRegistration(attempt);
    return attempt;
  }

  /** After a failure, the next tick retries. */
  registerIfNeeded(): void {
    if (!this.#machine.needsRegistration) return;
    this.register().catch((error: unknown) => this.#session.status.emit({ type: "error", error }));
  }

  registerAgain(): void {
    this.#machine.invalidateEpoch();
    this.registerIfNeeded();
  }

  /** Applies the rejection of a heartbeat or a registration. */
  handleRejection(error: unknown): void {
    if (hasCode(error, "controller_changed", "unavailable")) return;
    this.#machine.becomeUnregistered();
    if (hasCode(error, "superseded", "pool_deleted")) this.#session.role.onFatalError(error);
    if (hasCode(error, "declared_dead")) this.#session.fence.markDeclaredDead();
  }

  close(): void {
    this.#nextSuccess.resolve();
  }

  async #runAttempt(): Promise<void> {
    const { fence, releases, role } = this.#session;
    for (;;) {
      if (fence.isDeclaredDead) await role.recoverFromDeath?.();
      if (this.isResumptionUnsupported && role.listTokens().length > 0) return;
      const wasDead = fence.isDeclaredDead;
      try {
        return await releases.withReleasesPaused(() => this.#registerAndReclaim());
      } catch (error) {
        this.#machine.invalidateEpoch();
        this.handleRejection(error);
        if (wasDead || !hasCode(error, "declared_dead")) throw error;
      }
    }
  }

  async #registerAndReclaim(): Promise<void> {
    const session = this.#session;
    let sendInfo = session.captureSendInfo();
    let response = await this.#sendRegistration(session.cursor);
    while (response.isReclaiming) {
      this.#machine.becomeStale(response.epoch);
      // The new ledger's next leader will not know of a longer timeout that the old ledger granted.
      session.fence.limitDeadline(sendInfo.sentAt + response.memberTimeoutMs);
      await session.role.reclaimLeases?.();
      // The new ledger's cursor makes the next registration adopt that ledger. The old cursor restarts the reclaim.
      const cursor = (await this.#fetchCursor(response.epoch)) ?? session.cursor;
      sendInfo = session.captureSendInfo();
      response = await this.#sendRegistration(cursor);
    }
    if (this.#machine.isStopped) return;
    this.#machine.becomeRegistered(response.epoch);
    session.cursor = response.cursor;
    session.applyResponse(response, sendInfo);
  }

  /**
   * Returns a cursor past all writes of a reclaim, so that a backup from before them is not adopted. Returns undefined
   * if the controller has changed, because the ledger may then have changed too.
   */
  async #fetchCursor(epoch: string): Promise<string | undefined> {
    const { rpcClient, incarnation, timeoutMs } = this.#session;
    try {
      return (await rpcClient.call("heartbeat", { incarnation, timeoutMs, epoch }, { isUrgent: true })).cursor;
    } catch (error) {
      if (hasCode(error, "controller_changed", "pool_not_found")) return undefined;
      throw error;
    }
  }

  async #sendRegistration(cursor: string | undefined): Promise<HeartbeatResponse> {
    const { role, rpcClient, status, options } = this.#session;
    const { poolKey, configDigest } = options;
    const common = { ...role.registrationFields, poolKey, configDigest, ...this.#session.getHeartbeatFields() };
    const op = role.listTokens().length > 0 ? "resume" : "register";
    const highestToken = common.leases.reduce((a, b) => Math.max(a, b), this.#session.highestToken);
    const sequence = ++this.requestCount;
    try {
      const response = await rpcClient.call(op, { ...common, highestToken, cursor, sequence }, { isUrgent: true });
      if (!response.isReclaiming) status.emit({ type: op === "resume" ? "resumed" : "registered" });
      return response;
    } catch (error) {
      const isRejected = !hasCode(error, "unavailable", "closed", "declared_dead", "superseded", "ledger_damaged");
      this.isResumptionUnsupported ||= op === "resume" && isRejected && common.role === "member";
      throw error;
    }
  }
}
