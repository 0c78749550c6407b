// A program in any language as the work and the participants of one member. The member that runs it sends the
// heartbeats, fences and drains. The two processes have one lifetime: when the program ends, the member drains or crashes.
import type { AdvertisedPipeline, Failure } from "../../events/catalog.ts";
import { systemClock as clock, sleep, waitWithTimeout } from "../../platform/clock.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { validateJson } from "../../protocol/json.ts";
import { toFailure } from "../member/failure.ts";
import { drainProcess } from "../member/guard.ts";
import type { Labels } from "../member/labels.ts";
import type { ExecutionLease, Participant } from "../member/lease.ts";
import type { MemberSettings } from "../member/member.ts";
import { processState, runInScope } from "../member/scope.ts";
import { createInputError } from "../rpc/arguments.ts";
import { applyOutcome, createLeaseMessage, createWorkError, performRequest, reportProgress } from "./lease-calls.ts";
import type { Outcome, Request } from "./lease-calls.ts";
import { ProgramProtocolError } from "./messages.ts";
import type { ProgramMessage } from "./messages.ts";
import { ProgramProcess } from "./program-process.ts";
import type { ProgramExit } from "./program-process.ts";
import { ProgramTree } from "./program-tree.ts";
import { ServedLease } from "./served-lease.ts";

const PROTOCOL_VERSION = 1;
/** How many ended leases a late error can be recorded against. */
const MAX_RETAINED_LEASES = 256;
/** How long the end of a lease waits for the threads and subprocesses that it has started. */
const LEFTOVER_TIMEOUT_MS = 1_000;
const LEFTOVER_POLL_MS = 5;
/** How long a crash waits for the controller to acknowledge the lease's log. */
const LOG_FLUSH_TIMEOUT_MS = 1_000;
const SLOW_START_WARNING_MS = 5_000;
const CHANNEL_HINT =
  'messages use file descriptor 3, and each must be flushed; for standard input and output, append "<&3 >&3" to the command';

export interface ProgramOptions {
  readonly command: string;
  readonly startupValues: unknown;
  readonly processMarker: string;
  /** From an abort, or from the end of the channel, until SIGKILL. */
  readonly graceMs: number;
  readonly onWarning: (message: string) => void;
  /** The program has failed outside a call, so the member has to drain. */
  readonly onFailure: (message: string) => void;
  /** The program has ended during a call, so the member has to exit. `tokens` has the lease if that is charged. */
  readonly onCrash: (crash: { tokens: number[]; error: Failure }) => void;
}

type ProgramSettings = Pick<
  MemberSettings,
  "work" | "participants" | "pipelines" | "labels" | "maxBatchSize" | "maxBatchMs"
>;

/** An `enter`, `work` or `leave` message that has no outcome yet. */
interface Call extends PromiseWithResolvers<unknown> {
  readonly type: "enter" | "work" | "leave";
  readonly served: ServedLease;
}

export class Program {
  readonly #options: ProgramOptions;
  readonly #process: ProgramProcess;
  readonly #exitHandled: Promise<void>;
  readonly #ready = Promise.withResolvers<ProgramSettings>();
  /** Undefined until the program is ready. */
  #tree: ProgramTree | undefined;
  /** By token, oldest first. */
  readonly #leases = new Map<number, ServedLease>();
  /** The lease that is between its first `enter` and the end of its last `leave`. */
  #activeLease: ServedLease | undefined;
  #call: Call | undefined;
  #firstTenantId: string | undefined;
  #hasSeveralTenants = false;
  /** `stopping` is a kill or a close by this process, so the exit that follows is no crash. */
  #state: "running" | "stopping" | "ended" = "running";

  constructor(options: ProgramOptions) {
    this.#options = options;
    this.#process = new ProgramProcess(
      options.command,
      options.processMarker,
      (message) => this.#handleMessage(message),
      (error) => this.#handleProtocolError(error),
    );
    this.#process.sendMessage({ type: "start", version: PROTOCOL_VERSION, startupValues: options.startupValues });
    this.#exitHandled = this.#process.ended.then((exit) => this.#handleExit(exit));
  }

  /** Resolves with the member's settings once the program has sent `ready`. */
  waitUntilReady(): Promise<ProgramSettings> {
    const warn = (): void => this.#options.onWarning(`the program has not sent "ready" yet: ${CHANNEL_HINT}`);
    return this.#ready.promise.finally(clock.setTimer(SLOW_START_WARNING_MS, warn));
  }

  getResidentBytes(): number {
    return this.#tree?.getResidentBytes() ?? 0;
  }

  close(): Promise<void> {
    if (this.#state === "running") this.#state = "stopping";
    return this.#process.close(this.#options.graceMs);
  }

  #kill(drainReason: string): void {
    if (this.#state !== "running") return;
    this.#state = "stopping";
    this.#process.kill();
    drainProcess(drainReason);
  }

  #createSettings(ready: ProgramMessage<"ready">): ProgramSettings {
    const { pipelines, participants: names = [], labels, maxBatchSize, maxBatchMs } = ready;
    if (!names.every((name) => typeof name === "string"))
      throw new ProgramProtocolError('sent "ready" with participants that are not strings');
    const leftoverCheck: Participant = {
      name: "program",
      enter: (lease) => (this.#activeLease = this.#getServedLease(lease)),
      leave: () => runInScope(undefined, () => this.#waitForLeftovers().finally(() => (this.#activeLease = undefined))),
    };
    const participants = names.map((name): Participant => ({
      name,
      enter: (lease) => this.#callProgram("enter", lease, name),
      leave: (lease) => this.#callProgram("leave", lease, name),
    }));
    return {
      participants: [leftoverCheck, ...participants],
      work: (lease) => this.#callProgram("work", lease),
      pipelines: pipelines?.map((each) => (typeof each === "string" ? { name: each } : (each as AdvertisedPipeline))),
      labels: labels as Labels | undefined,
      maxBatchSize,
      maxBatchMs,
    };
  }

  #getServedLease(lease: ExecutionLease): ServedLease {
    this.#hasSeveralTenants ||= (this.#firstTenantId ??= lease.tenantId) !== lease.tenantId;
    if (this.#leases.size > MAX_RETAINED_LEASES) {
      const [oldest] = this.#leases.values();
      // The first lease of a long batch is still needed for `leave`.
      if (oldest!.lease === undefined) this.#leases.delete(oldest!.handle.token);
    }
    return this.#leases.getOrInsertComputed(lease.token, () => new ServedLease());
  }

  async #callProgram(type: Call["type"], lease: ExecutionLease, participant?: string): Promise<unknown> {
    // Nothing of the tenant remains in a program that has ended, and work that it has not begun is requeued.
    if (this.#state !== "running") return type === "leave" ? undefined : lease.yield();
    const { token, tenantId } = lease;
    const call: Call = { type, served: this.#getServedLease(lease), ...Promise.withResolvers() };
    this.#call = call;
    this.#process.sendMessage(
      type === "leave" ? { type, token, participant, tenantId } : createLeaseMessage(type, lease, participant),
    );
    const stopWatching = call.served.watch(this.#options.graceMs, {
      notify: (message) => this.#process.sendMessage(message),
      kill: (code) => this.#kill(`the program was killed, because it did not end lease ${token} (${code})`),
    });
    return call.promise.finally(stopWatching);
  }

  #takeCall(): Call | undefined {
    const call = this.#call;
    this.#call = undefined;
    return call;
  }

  #handleMessage(message: ProgramMessage): Promise<void> | void {
    if ((message.type === "ready") !== (this.#tree === undefined))
      throw new ProgramProtocolError('must send "ready" once, as its first message');
    if (message.type === "ready") {
      const settings = this.#createSettings(message);
      this.#tree = new ProgramTree(this.#options.processMarker, message.allowsThreads === true);
      return this.#ready.resolve(settings);
    }
    const served = this.#leases.get(message.token);
    if (served === undefined) {
      const [oldestToken = -Infinity] = this.#leases.keys();
      if (this.#leases.size < MAX_RETAINED_LEASES || message.token > oldestToken)
        throw new ProgramProtocolError(`sent "${message.type}" with the token ${message.token}, which no lease had`);
    }
    const lease = served?.lease;
    if (served !== undefined) served.hasSentMessage = true;
    switch (message.type) {
      case "complete":
      case "fail":
      case "retryAfter":
      case "yield":
      case "waitForChildren":
        if (served !== undefined && served === this.#call?.served) return this.#endCall(message);
        if (message.type === "fail") served?.recordLateError(createWorkError(message));
        return this.#drainAfterLateMessage(message.token);
      case "log":
        if (lease === undefined) return this.#drainAfterLateMessage(message.token);
        return lease.log(message.message as string, message.fields as object | undefined);
      case "progress":
        if (lease === undefined) return this.#drainAfterLateMessage(message.token);
        return reportProgress(lease, message);
      default:
        return this.#answerRequest(served, message);
    }
  }

  #drainAfterLateMessage(token: number): void {
    drainProcess(`lease ${token} left a task in the program, which sent a message after the outcome`);
  }

  #endCall(outcome: Outcome): void {
    const { served, resolve, reject } = this.#takeCall()!;
    try {
      resolve(applyOutcome(served.lease!, outcome));
    } catch (error) {
      if (outcome.type !== "fail") return reject(error);
      if (outcome.isFatal === true) served.attribution.chargeError(error, served.owner);
      // This process gets no SIGCHLD for the program's subprocesses, which a signal to every process may have ended.
      if (this.#tree!.checkSubprocessExit()) processState.guard!.subprocessExitCount += 1;
      reject(served.unreachableError ?? error);
    }
  }

  async #answerRequest(served: ServedLease | undefined, request: Request): Promise<void> {
    const { token, id } = request;
    if (validateJson(id, []) !== undefined) throw new ProgramProtocolError("sent an id that JSON cannot hold exactly");
    try {
      if (served?.lease === undefined) {
        this.#drainAfterLateMessage(token);
        throw new LeaseholdError("lease_lost", `lease ${token} has ended, and accepts no more calls`);
      }
      served.unreachableError = undefined;
      const result = (await performRequest(served.lease, served.handle, request)) ?? null;
      this.#process.sendMessage({ type: "reply", token, id, result });
    } catch (error) {
      if (served?.handle.isUnreachableError(error)) served.unreachableError = error;
      const { code, message } = toFailure(error, "invalid_request");
      this.#process.sendMessage({ type: "reply", token, id, error: { code, message } });
    }
  }

  /** Once the program has served two tenants, what it has written may be either's, so it is not recorded. */
  #createError(code: string, message: string, details: string | undefined): Error {
    const stack = details && !this.#hasSeveralTenants ? `${message}\n${details}` : undefined;
    return Object.assign(new Error(message), { code, stack });
  }

  /** The channel cannot be trusted after an invalid message, so the program is killed. */
  #handleProtocolError(thrown: unknown): void {
    const { code, message } = toFailure(thrown, "program_protocol_error");
    const error = this.#createError(code, message, thrown instanceof ProgramProtocolError ? thrown.line : undefined);
    const call = this.#call;
    if (call !== undefined && call.type !== "leave") call.served.attribution.chargeError(error, call.served.owner);
    else this.#reportFailure(error);
    this.#kill("the program was killed, because it violated the protocol");
  }

  /** For a failure that leaves every outcome as it is. */
  #reportFailure(error: Error): void {
    if (this.#tree === undefined) {
      const hint = this.#process.hasUnreadMessage ? `\nIt did not read "start": ${CHANNEL_HINT}` : "";
      this.#ready.reject(createInputError(`exec: ${toFailure(error).stack ?? error.message}${hint}`));
    } else if (this.#activeLease !== undefined) this.#activeLease.recordLateError(error);
    else this.#options.onFailure(error.message);
  }

  async #handleExit({ description, signal, isSuccess }: ProgramExit): Promise<void> {
    const wasRunning = this.#state === "running";
    this.#state = "ended";
    const message = `the program ${description}${this.#tree === undefined ? ' before it sent "ready"' : ""}`;
    const error = this.#createError("process_crashed", message, this.#process.stderrTail);
    const served = this.#call?.served ?? this.#activeLease;
    const isCrash = wasRunning && !(await served?.isExitExpected(signal));
    const call = this.#takeCall();
    if (isCrash && call !== undefined && call.type !== "leave") return this.#reportCrash(call.served, error);
    if (isCrash && !(isSuccess && this.#leases.size > 0)) this.#reportFailure(error);
    drainProcess(message);
    if (call?.type === "leave") call.resolve(undefined);
    else call?.reject(call.served.handle.abortReason ?? error);
  }

  /**
   * Another tenant's leftover code may have caused the crash, so a first attempt is then not charged. A later attempt is,
   * or work that crashes every program would be retried indefinitely.
   */
  async #reportCrash({ handle, owner, hasSentMessage }: ServedLease, error: Error): Promise<void> {
    const isUnread = this.#process.hasUnreadMessage && !hasSentMessage && this.#leases.size > 1;
    const isCharged = !isUnread && (!this.#hasSeveralTenants || owner.execution!.attempt > 1);
    if (handle.log !== undefined) await waitWithTimeout(clock, LOG_FLUSH_TIMEOUT_MS, handle.log.flush());
    this.#options.onCrash({ tokens: isCharged ? [handle.token] : [], error: toFailure(error) });
  }

  #findLeftover({ attribution }: ServedLease): string | undefined {
    return this.#state === "running" ? this.#tree!.findLeftover(attribution.subprocesses) : undefined;
  }

  /** The program may have cached what a lease has started, so it is killed together with any that remains. */
  async #waitForLeftovers(): Promise<void> {
    const served = this.#activeLease!;
    let leftover = this.#findLeftover(served);
    if (leftover === undefined) return;
    const deadline = served.attribution.getDeadline(LEFTOVER_TIMEOUT_MS);
    const processCount = this.#tree!.listProcesses().length;
    while (leftover !== undefined && clock.monotonicMs() < deadline) {
      leftover = this.#findLeftover(served);
      // After the check, because a thread that ends the program disappears before its process does.
      await sleep(clock, LEFTOVER_POLL_MS);
    }
    if (leftover !== undefined) this.#kill(`lease ${served.handle.token} left ${leftover}`);
    if (leftover !== undefined || this.#tree!.listProcesses().length < processCount)
      await waitWithTimeout(
        clock,
        served.attribution.getDeadline(LEFTOVER_TIMEOUT_MS) - clock.monotonicMs(),
        this.#exitHandled,
      );
  }
}
