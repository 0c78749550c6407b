// The process-wide handlers that charge uncaught errors, exits and pending work to leases. Only a host installs them.
import { constants } from "node:os";
import type { Failure } from "../../events/catalog.ts";
import { toFailure } from "./failure.ts";
import { attributionStorage, getScope, processState, runInScope } from "./scope.ts";
import type { Attribution } from "./attribution.ts";
import { trackConnections } from "./connections.ts";
import { trackPendingWork } from "./pending-work.ts";
import type { ProcessGuard } from "./scope.ts";
import { markAllSubprocesses } from "./subprocesses.ts";
import { createInputError, validateFunction, validateTimeout } from "../rpc/arguments.ts";

export const DEFAULT_SHUTDOWN_DEADLINE_MS = 20_000;

export interface UncaughtError {
  readonly error: Failure;
  /** Of the lease that caused it. Undefined if no lease did. */
  readonly tenantId: string | undefined;
  readonly executionId: string | undefined;
  /** Whether the process drains because of it. False for a running container, which is restarted instead. */
  readonly isFatal: boolean;
}

export interface GuardOptions {
  /** Default: prints the stack to standard error. */
  readonly onUncaughtError?: ((uncaught: UncaughtError) => void) | undefined;
  /** Removes secrets from the message, the causes and the stack of every error that the process records. */
  readonly redact?: ((text: string) => string) | undefined;
  /** From SIGTERM or SIGINT until running work is aborted and requeued. Default: 20 s. */
  readonly shutdownDeadlineMs?: number | undefined;
}

function printUncaughtError({ error }: UncaughtError): void {
  process.stderr.write(`Uncaught ${error.stack ?? error.message}\n`);
}

/** Node.js buffers what it writes to a full pipe, and `process.exit()` discards that buffer. */
function hasBufferedOutput(): boolean {
  return process.stdout.writableLength > 0 || process.stderr.writableLength > 0;
}

/** Resolves when everything written to standard output and error so far has left the process, or cannot be delivered. */
export async function flushOutput(): Promise<void> {
  const streams = [process.stdout, process.stderr].filter((stream) => stream.writableLength > 0);
  await Promise.all(streams.map((stream) => new Promise((resolve) => stream.write("", resolve))));
}

/** Drains every member and worker of a guarded process. */
export function drainProcess(reason: string, deadlineMs?: number): void {
  for (const session of processState.guard!.sessions) session.drain.begin(reason, deadlineMs);
}

/** Whether an exit would cost anyone but `caller`, which is undefined outside a lease. */
function wouldExitAffectOthers(guard: ProcessGuard, caller: Attribution | undefined): boolean {
  if (guard.sessions.size === 0) return false;
  if (guard.activeLeases.values().some((lease) => lease !== caller && !lease.leaseHandle.isLost)) return true;
  // An exit would lose a decided outcome, log lines or earlier leases' output, or restart a container without backoff.
  if (caller === undefined) return false;
  if (caller.leaseHandle.log?.hasUnsentLines) return true;
  return !caller.isRunning || caller.hasEarlierOutcomes || caller.owner.execution === undefined || hasBufferedOutput();
}

/** `processMarker` lets a supervisor find this process's descendants after it has died. */
export function installGuard(options: GuardOptions, processMarker?: string): void {
  const { onUncaughtError = printUncaughtError, redact, shutdownDeadlineMs = DEFAULT_SHUTDOWN_DEADLINE_MS } = options;
  validateFunction("onUncaughtError", onUncaughtError);
  if (redact !== undefined) validateFunction("redact", redact);
  if (shutdownDeadlineMs !== 0) validateTimeout("shutdownDeadlineMs", shutdownDeadlineMs);
  if (processState.guard !== undefined)
    throw createInputError("guardProcess() has already been called in this process");
  const guard: ProcessGuard = {
    sessions: new Set(),
    activeLeases: new Set(),
    redact,
    subprocessExitCount: 0,
    hasTerminationSignal: false,
  };
  processState.guard = guard;
  markAllSubprocesses(processMarker);
  trackPendingWork();
  trackConnections();

  const exitProcess = process.exit.bind(process);
  const exitErrors = new WeakSet<object>();
  const handleError = (thrown: unknown): void => {
    const lease = attributionStorage.getStore();
    const owner = lease?.findOwner(getScope());
    runInScope(undefined, () => {
      const error = toFailure(thrown, "uncaught_error");
      const isFatal = lease?.chargeError(thrown, owner!) ?? true;
      if (lease === undefined) drainProcess(`an uncaught error occurred outside any lease (${error.code})`);
      if (isFatal) process.exitCode = 1;
      onUncaughtError({ error, tenantId: lease?.tenantId, executionId: owner?.execution?.executionId, isFatal });
      if (guard.sessions.size === 0) void flushOutput().then(() => exitProcess(1));
    });
  };
  const handleUncaught = (thrown: unknown): void => {
    if (!exitErrors.has(thrown as object)) handleError(thrown);
  };
  // A listener for rejections of its own, because the module may add one, which would suppress `uncaughtException`.
  process.on("uncaughtException", handleUncaught).on("unhandledRejection", handleUncaught);
  // When the reader has gone, every write fails, including the one that would report that failure.
  for (const stream of [process.stdout, process.stderr]) stream.on("error", () => {});

  process.exit = (...args): never => {
    if (!wouldExitAffectOthers(guard, attributionStorage.getStore())) return exitProcess(...args);
    const error = Object.assign(new Error(`process.exit(${args[0] ?? ""}) was called`), { code: "process_exit" });
    // Charged before it is thrown, since the caller may catch it.
    exitErrors.add(error);
    handleError(error);
    throw error;
  };

  process.on("SIGCHLD", () => (guard.subprocessExitCount += 1));
  for (const signal of ["SIGTERM", "SIGINT"] as const) {
    process.on(signal, () => {
      guard.hasTerminationSignal = true;
      drainProcess(signal, shutdownDeadlineMs);
      const isUnhandled = guard.sessions.size === 0 && process.listenerCount(signal) === 1;
      if (isUnhandled) void flushOutput().then(() => exitProcess(128 + constants.signals[signal]));
    });
  }
}

/**
 * Installs what the supervisor installs in its processes: handlers for uncaught errors, `process.exit()`, SIGTERM and
 * SIGINT, and the tracking of what each lease starts. Call it once, before `startMember` or `startWorker`.
 */
export function guardProcess(options: GuardOptions = {}): void {
  installGuard(options);
}
