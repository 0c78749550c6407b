// The supervisor's handle on one child process.
//
//   starting → ready → draining → exited, and to exited from anywhere by a crash or a kill
import { fork } from "node:child_process";
import type { ChildProcess } from "node:child_process";
import { randomBytes } from "node:crypto";
import type { Logger } from "pino";
import { killProcessTree } from "../member/process-table.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { parseDrainReason } from "../../protocol/reasons.ts";
import type { MemberInfo } from "../../protocol/results.ts";
import { systemClock as clock } from "../../platform/clock.ts";
import type { Cancel } from "../../platform/clock.ts";
import { buildChildEnvironment } from "./environment.ts";
import type { Capabilities, Crash, Envelope, LaunchConfig, ChildCommand, ChildReport } from "./messages.ts";

const CHILD_MAIN_URL = new URL("./child-main.js", import.meta.url);
/** A process that has run this long, or has finished a lease, is not in a crash loop. */
const STABLE_AFTER_MS = 30_000;
/** Reports that may be missed before the event loop counts as blocked. */
const MAX_MISSED_REPORTS = 3;
/** How long a process that has finished may wait for the reader of its output. */
const OUTPUT_FLUSH_TIMEOUT_MS = 20_000;

export type ChildState = "starting" | "ready" | "draining";

export class Child {
  /** Has no common prefix after `process-`, so that ids remain distinct when a narrow column truncates them. */
  readonly processId = `process-${randomBytes(8).toString("hex")}`;
  readonly startedAt = clock.monotonicMs();
  state: ChildState = "starting";
  capabilities: Capabilities | undefined;
  hasLeased = false;
  hasServed = false;
  /** The time without a lease, as the process last reported it. */
  idleMs = 0;
  /** The reason for its first drain. */
  drainReason: string | undefined;
  /** Excludes a process that was stopped while it loaded, which is routine in a shutdown. */
  wasKilled = false;

  readonly #process: ChildProcess;
  readonly #launch: LaunchConfig;
  readonly #log: Logger;
  readonly #ready = Promise.withResolvers<boolean>();
  readonly #exited = Promise.withResolvers<LeaseholdError | undefined>();
  /** Resolves with false if the process exits before it is ready. */
  readonly ready = this.#ready.promise;
  /** Resolves with the cause after a crash. A drain, or a kill that a tenant's work caused, is not a crash. */
  readonly exited = this.#exited.promise;
  readonly #cancelStartTimeout: Cancel;
  #cancelKill: Cancel | undefined;
  #killAt = Infinity;
  #lastReportAt = this.startedAt;
  #unhealthySince: number | undefined;
  #holdsLease = false;
  #isEndExpected = false;
  #isFlushingOutput = false;
  #hasExited = false;
  #reportedCrash: Crash | undefined;
  #failure: LeaseholdError | undefined;

  constructor(launch: LaunchConfig, log: Logger) {
    const { execArgv, startTimeoutMs } = launch.settings;
    this.#launch = launch;
    // A separate process group keeps a terminal's Ctrl-C from reaching the child and its subprocesses.
    this.#process = fork(CHILD_MAIN_URL, [], {
      detached: true,
      env: buildChildEnvironment(launch),
      execArgv: [...execArgv],
      serialization: "advanced",
      stdio: ["ignore", "inherit", "inherit", "ipc"],
    });
    this.#log = log.child({ memberId: this.processId, childPid: this.pid });
    this.#process
      .on("message", (envelope: Envelope | null) => envelope?.leasehold && this.#handleReport(envelope.leasehold))
      .on("error", (cause) => this.#recordFailure(`could not be started: ${cause.message}`))
      .on("exit", () => this.#handleExit())
      .on("close", (code, signal) =>
        this.#handleClose(signal === null ? `exited with code ${code}` : `was ended by ${signal}`),
      );
    this.#cancelStartTimeout = clock.setTimer(startTimeoutMs, () => {
      const loadStep = "command" in launch.code ? 'get "ready" from its program' : "load its module";
      const step = this.capabilities === undefined ? loadStep : "register";
      this.#recordFailure(`did not ${step} in ${startTimeoutMs} ms`);
      this.#killGroup();
    });
    this.#sendCommand({ ...launch, type: "start", processId: this.processId, supervisorPid: process.pid });
  }

  get pid(): number | undefined {
    return this.#process.pid;
  }

  /** For a process that has crashed: which of its leases are charged. */
  get crash(): Crash {
    return this.#reportedCrash ?? { error: { code: "process_crashed", message: this.#failure!.message } };
  }

  get isStable(): boolean {
    return this.hasServed || this.#lastReportAt - this.startedAt >= STABLE_AFTER_MS;
  }

  get isIdle(): boolean {
    return this.state === "ready" && this.idleMs > 0 && !this.#holdsLease;
  }

  /** A later call can only shorten the deadline. */
  drain(reason: string, deadlineMs = this.#launch.settings.drainDeadlineMs): void {
    if (this.#hasExited || this.#isFlushingOutput) return;
    if (this.state !== "draining") this.#log.info({ reason: parseDrainReason(reason).phrase }, "process is draining");
    this.state = "draining";
    this.drainReason ??= reason;
    this.#sendCommand({ type: "drain", reason, deadlineMs });
    if (this.capabilities === undefined) return this.#kill("it had not loaded its module");
    const waitMs = (deadlineMs ?? Infinity) + this.#launch.settings.killGraceMs;
    if (clock.monotonicMs() + waitMs >= this.#killAt) return;
    this.#killAt = clock.monotonicMs() + waitMs;
    this.#cancelKill?.();
    this.#cancelKill = clock.setTimer(waitMs, () => this.#kill("it did not drain by its deadline"));
  }

  /** Applies the controller's view of this process, which cannot report its own state while blocked or stopped. */
  applyMemberStatus(members: readonly MemberInfo[]): void {
    if (this.state === "starting") return;
    const { pollMs, settings } = this.#launch;
    const now = clock.monotonicMs();
    const drainReason = members[0]?.drainReason ?? null;
    if (drainReason !== null && this.state === "ready") this.drain(drainReason);
    this.#holdsLease = members.some(({ token, containerCount }) => token !== null || (containerCount ?? 0) > 0);
    // An unlisted but responsive process registers again by itself, and a worker may have containers to reclaim.
    const isLost = members.length === 0 && now - this.#lastReportAt > pollMs * MAX_MISSED_REPORTS;
    const hasOutlivedLease = !this.#holdsLease && members.some(({ status }) => status !== "idle");
    this.#unhealthySince = isLost || hasOutlivedLease ? (this.#unhealthySince ?? now) : undefined;
    if (now - (this.#unhealthySince ?? now) < settings.killGraceMs) return;
    this.#kill(isLost ? "it is unregistered and unresponsive" : "it is still running after its lease ended");
  }

  #kill(reason: string): void {
    if (this.#hasExited || this.#isEndExpected || this.#isFlushingOutput) return;
    this.#log.warn({ reason }, "killing the process");
    this.wasKilled = this.capabilities !== undefined;
    this.#isEndExpected = true;
    this.state = "draining";
    this.#killGroup();
  }

  #killGroup(): void {
    try {
      if (this.pid !== undefined) killProcessTree(this.pid, this.processId);
    } catch (error) {
      this.#log.warn({ reason: (error as Error).message }, "cannot search for descendants outside the process group");
    }
  }

  /** Errors are ignored: they mean that the process is exiting, which its `close` event reports. */
  #sendCommand(command: ChildCommand): void {
    if (this.#process.connected) this.#process.send(command, () => {});
  }

  #handleReport(report: ChildReport): void {
    this.#lastReportAt = clock.monotonicMs();
    switch (report.type) {
      case "loaded":
        this.capabilities = report.capabilities;
        return;
      case "ready":
        this.#cancelStartTimeout();
        if (this.state === "starting") this.state = "ready";
        this.#log.info({ role: this.capabilities?.role }, "process is ready");
        return this.#ready.resolve(true);
      case "first_lease":
        this.hasLeased = true;
        return;
      case "alive":
        [this.idleMs, this.hasServed] = [report.idleMs, report.hasServed];
        return;
      case "warning":
        return this.#log.warn(report.message);
      case "uncaught": {
        const { error, tenantId, executionId } = report.uncaught;
        // An execution's error is in the ledger, where it can be erased. A stopped container's error is recorded nowhere.
        const reason = executionId === undefined ? (error.stack ?? error.message) : undefined;
        return this.#log.error({ tenantId, executionId, reason }, "uncaught error");
      }
      case "exiting":
        this.#reportedCrash ??= report.crash;
        return;
      case "draining":
      case "drained":
        if (this.state === "ready") this.drain(report.reason);
        if (report.type === "draining") return;
        this.#isEndExpected = true;
        return this.#waitForOutputFlush();
      case "failed":
        this.#failure ??= new LeaseholdError(report.code, report.message);
        // A lease that caused the failure has reported it in its release.
        this.#reportedCrash ??= { tokens: [] };
        return this.#waitForOutputFlush();
    }
  }

  /** Its work has ended, so the deadlines for work no longer apply. */
  #waitForOutputFlush(): void {
    this.state = "draining";
    this.#isFlushingOutput = true;
    this.#cancelKill?.();
    this.#cancelKill = clock.setTimer(OUTPUT_FLUSH_TIMEOUT_MS, () => this.#killGroup());
  }

  #recordFailure(description: string): LeaseholdError {
    return (this.#failure ??= new LeaseholdError("closed", `the process ${description}`));
  }

  /** Its subprocesses hold tenant data too, so they are killed with it. */
  #handleExit(): void {
    this.#hasExited = true;
    this.#killGroup();
  }

  #handleClose(description: string): void {
    this.#hasExited = true;
    this.#cancelStartTimeout();
    this.#cancelKill?.();
    const failure = this.#isEndExpected ? undefined : this.#recordFailure(description);
    if (failure === undefined) this.#log.info("process has exited");
    else this.#log.error({ code: failure.code, reason: failure.message }, "process crashed");
    this.#ready.resolve(false);
    this.#exited.resolve(failure);
  }
}
