// The state machine of a `Session`. It does no I/O.
//
//   unregistered, stale → registering → registered, or back after a failure
//   registered → stale (reconnect, new controller) or unregistered (rejected heartbeat)
//   any → forgotten → unregistered (`register()`), and any → closed, which is final

type StableState =
  /** The controller does not list the process, so it sends no heartbeats. */
  | { readonly name: "unregistered" }
  /** The process must register again. Heartbeats continue, but lease calls wait. */
  | { readonly name: "stale"; readonly epoch: string }
  | { readonly name: "registered"; readonly epoch: string }
  /** No heartbeats and no automatic registration. Lease calls continue while `epoch` is valid. */
  | { readonly name: "forgotten" | "closed"; readonly epoch: string | undefined };

export type SessionState =
  | StableState
  /** Lease calls wait. Transitions apply to `next`, which becomes the state when `attempt` settles. */
  | { readonly name: "registering"; readonly attempt: Promise<void>; readonly next: StableState };

export class SessionStateMachine {
  #state: SessionState = { name: "unregistered" };

  /** Every transition creates a new object, so a comparison by identity detects any transition in between. */
  get state(): SessionState {
    return this.#state;
  }

  /** The epoch for heartbeats. Undefined unless the controller lists the process. */
  get heartbeatEpoch(): string | undefined {
    const state = this.#stableState;
    return state.name === "registered" || state.name === "stale" ? state.epoch : undefined;
  }

  /** The epoch for lease calls. Undefined while they must wait for a registration. */
  get leaseEpoch(): string | undefined {
    return getValidEpoch(this.#state);
  }

  get isStopped(): boolean {
    const { name } = this.#stableState;
    return name === "forgotten" || name === "closed";
  }

  get needsRegistration(): boolean {
    return this.#state.name === "unregistered" || this.#state.name === "stale";
  }

  get #stableState(): StableState {
    return this.#state.name === "registering" ? this.#state.next : this.#state;
  }

  beginRegistration(attempt: Promise<void>): void {
    this.#state = { name: "registering", attempt, next: this.#stableState };
  }

  endRegistration(): void {
    this.#state = { ...this.#stableState };
  }

  becomeRegistered(epoch: string): void {
    if (!this.isStopped) this.#become({ name: "registered", epoch });
  }

  becomeStale(epoch: string): void {
    if (!this.isStopped) this.#become({ name: "stale", epoch });
  }

  becomeUnregistered(): void {
    if (!this.isStopped) this.#become({ name: "unregistered" });
  }

  /** Makes lease calls wait for the next registration. */
  invalidateEpoch(): void {
    const state = this.#stableState;
    if (state.name === "registered") this.becomeStale(state.epoch);
    if (state.name === "forgotten") this.#become({ name: "forgotten", epoch: undefined });
  }

  stop(name: "forgotten" | "closed"): void {
    this.#become({ name, epoch: getValidEpoch(this.#stableState) });
  }

  restart(): void {
    if (this.isStopped) this.#become({ name: "unregistered" });
    else this.invalidateEpoch();
  }

  #become(next: StableState): void {
    if (this.#stableState.name === "closed") return;
    this.#state = this.#state.name === "registering" ? { ...this.#state, next } : next;
  }
}

function getValidEpoch(state: SessionState): string | undefined {
  return "epoch" in state && state.name !== "stale" ? state.epoch : undefined;
}
