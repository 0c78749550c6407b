// The entry point of a supervised process. It waits for the start command, loads the module or starts the program,
// and runs one member or worker. When that closes, it exits, even if the module has open handles.
import { once } from "node:events";
import { Worker as Thread } from "node:worker_threads";
import { toFailure } from "../member/failure.ts";
import { startMember, startWorker } from "../member-entry.ts";
import type { ExecutionLease, Lease, Member, Participant, UncaughtError, Worker } from "../member-entry.ts";
import { drainProcess, flushOutput, installGuard } from "../member/guard.ts";
import { mergeLabels } from "../member/labels.ts";
import { shutDownTracing } from "../member/lease-trace.ts";
import { killProcessTree } from "../member/process-table.ts";
import { attributionStorage, processState } from "../member/scope.ts";
import type { Program } from "../program/program.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { MAX_CONTAINERS_PER_WORKER } from "../../protocol/limits.ts";
import { sleep, systemClock } from "../../platform/clock.ts";
import { loadAdapter } from "./adapter.ts";
import type { Adapter } from "./adapter.ts";
import type { Envelope, ChildCommand, ChildReport, Role, StartCommand } from "./messages.ts";
import { createRedactor } from "./redact.ts";
import type { WatchdogData } from "./watchdog-thread.ts";

const MIB = 1024 * 1024;
/** The share of `killGraceMs` for aborted work to end. The remainder is for notifying the controller. */
const CLOSE_GRACE_FRACTION = 0.8;
/** Lower, so that a program is killed before the member leaves the pool without its lease. */
const PROGRAM_GRACE_FRACTION = 0.6;

const [start] = (await once(process, "message")) as [StartCommand];
const { settings, processId } = start;
const { maxLeases = Infinity } = settings;
const values: unknown = JSON.parse(start.valuesJson);
/** The guard replaces `process.exit`. */
const exitProcess = process.exit.bind(process);
const registered = Promise.withResolvers<Member | Worker>();
const activity = { running: 0, leaseCount: 0, idleSince: systemClock.monotonicMs(), hasServed: false };
let isReady = false;
let isExiting = false;
/** The first uncaught error that made the process drain. */
let fatalError: string | undefined;
/** Undefined for a module. */
let program: Program | undefined;
let programError: string | undefined;

function sendReport(leasehold: ChildReport, onSent = (): void => {}): void {
  process.send!({ leasehold } satisfies Envelope, onSent);
}

function exitWithReport(last: ChildReport): void {
  if (isExiting) return;
  isExiting = true;
  void new Promise<void>((resolve) => sendReport(last, resolve)).then(async () => {
    await program?.close();
    await shutDownTracing();
    await flushOutput();
    // The supervisor has exited, so this process must kill the module's subprocesses itself.
    if (!process.connected) killProcessTree(process.pid, processId);
    exitProcess(last.type === "drained" ? 0 : 1);
  });
}

function exitWithError(thrown: unknown): void {
  exitWithReport({
    type: "failed",
    code: thrown instanceof LeaseholdError ? thrown.code : "closed",
    message: toFailure(thrown).message,
  });
}

function onUncaughtError(uncaught: UncaughtError): void {
  const message = `uncaught ${uncaught.error.stack ?? uncaught.error.message}`;
  if (!isReady) return exitWithReport({ type: "failed", code: "closed", message });
  sendReport({ type: "uncaught", uncaught });
  // The supervisor logs it, and no erasure reaches a log.
  if (uncaught.isFatal) fatalError ??= uncaught.tenantId === undefined ? message : "a lease caused an uncaught error";
}

function drain(reason: string, deadlineMs: number | undefined): void {
  // No work has begun, and the registration may be waiting for an unavailable controller.
  if (!isReady) return exitWithReport({ type: "drained", reason });
  void registered.promise.then((each) => each.drain(reason, { deadlineMs }));
}

function becomeReady(): void {
  if (!isReady) sendReport({ type: "ready" });
  isReady = true;
}

function checkMemory(): void {
  const { maxMemoryMb } = settings;
  if (maxMemoryMb === undefined) return;
  const usedMb = Math.ceil((program?.getResidentBytes() ?? process.memoryUsage.rss()) / MIB);
  if (usedMb <= maxMemoryMb) return;
  const excess = `the process uses ${usedMb} MiB, above the limit of ${maxMemoryMb}`;
  if (activity.hasServed || activity.running > 0) return drainProcess(excess);
  // A replacement would exceed the limit too, so a drain would cause a restart loop.
  throw new LeaseholdError("invalid_request", `maxMemoryMb: before any work, ${excess}; increase it`);
}

/** Not called when the last lease starts: work that yields to a drain would then never finish. */
function checkLeaseCount(): void {
  if (activity.leaseCount >= maxLeases) drainProcess(`the process has reached maxLeases (${maxLeases})`);
}

function reportAlive(): void {
  const idleMs = activity.running > 0 ? 0 : systemClock.monotonicMs() - activity.idleSince;
  sendReport({ type: "alive", idleMs, hasServed: activity.hasServed });
}

/** The first to enter and the last to leave. A drain in `leave` is sent with the release, so no grant follows it. */
const observer: Participant<Lease> = {
  name: "supervisor",
  enter(lease) {
    if (++activity.leaseCount === 1) sendReport({ type: "first_lease" });
    // With several slots, a grant can be under way when the limit is reached. A worker's drain stops its containers.
    if (activity.leaseCount > maxLeases) {
      checkLeaseCount();
      (lease as Partial<ExecutionLease>).yield?.();
    }
    activity.running += 1;
    // The first lease can come with the registration, and block the loop before `startMember` has resolved.
    becomeReady();
  },
  leave() {
    const isFirst = !activity.hasServed;
    Object.assign(activity, { running: activity.running - 1, idleSince: systemClock.monotonicMs(), hasServed: true });
    if (isFirst) reportAlive();
    checkLeaseCount();
    checkMemory();
  },
};

/** A value that is absent or invalid is left for `startMember` or `startWorker` to default or reject. */
function limitToMaxLeases(count: number | undefined): number | undefined {
  return count !== undefined && count > maxLeases ? maxLeases : count;
}

function register(adapter: Adapter, role: Role): Promise<Member | Worker> {
  const { connection, pool, poolKey, configDigest } = start;
  const closeGraceMs = settings.killGraceMs * CLOSE_GRACE_FRACTION;
  const participants = [observer, ...(adapter.participants ?? [])];
  const labels = mergeLabels(adapter.labels, settings.labels);
  const common = { ...connection, pool, poolKey, configDigest, labels, participants, closeGraceMs };
  const { pipelines, stopTimeoutMs } = adapter;
  if (role === "member") {
    const slots = limitToMaxLeases(adapter.slots);
    const { maxBatchSize = adapter.maxBatchSize, maxBatchMs = adapter.maxBatchMs } = settings;
    const work = adapter.work!.bind(adapter);
    return startMember({ ...common, memberId: processId, slots, maxBatchSize, maxBatchMs, pipelines, work });
  }
  const capacity = limitToMaxLeases(
    adapter.capacity ?? (maxLeases < MAX_CONTAINERS_PER_WORKER ? maxLeases : undefined),
  );
  return startWorker({ ...common, workerId: processId, capacity, stopTimeoutMs, run: adapter.run!.bind(adapter) });
}

async function relayStatus(handle: Member | Worker): Promise<void> {
  const statuses = handle.status();
  if (handle.drainReason !== null) sendReport({ type: "draining", reason: handle.drainReason });
  for await (const status of statuses) {
    if (status.type === "draining") sendReport(status);
    if (status.type === "fenced" || status.type === "declared_dead")
      sendReport({ type: "warning", message: status.type });
    if (status.type === "error") sendReport({ type: "warning", message: toFailure(status.error).message });
  }
}

async function reportPeriodically(): Promise<never> {
  for (;;) {
    await sleep(systemClock, start.pollMs);
    reportAlive();
    checkMemory();
  }
}

async function startProgram(command: string): Promise<Adapter> {
  const { Program } = await import("../program/program.ts");
  program = new Program({
    command,
    startupValues: values,
    processMarker: processId,
    graceMs: settings.killGraceMs * PROGRAM_GRACE_FRACTION,
    onWarning: (message) => sendReport({ type: "warning", message }),
    onFailure(message) {
      programError ??= message;
      if (!isReady) exitWithReport({ type: "failed", code: "closed", message });
    },
    onCrash(crash) {
      sendReport({ type: "exiting", crash });
      exitWithReport({ type: "failed", code: "closed", message: crash.error.message });
    },
  });
  return program.waitUntilReady() as Promise<Adapter>;
}

async function serve(): Promise<void> {
  const { code } = start;
  const adapter = await ("command" in code ? startProgram(code.command) : loadAdapter(code.moduleUrl, values));
  checkMemory();
  const role = start.role ?? (adapter.work === undefined ? "worker" : "member");
  const concurrency = Math.min(role === "member" ? (adapter.slots ?? 1) : (adapter.capacity ?? Infinity), maxLeases);
  // `register` rejects invalid `pipelines`.
  const pipelines = Array.isArray(adapter.pipelines) ? adapter.pipelines.map((each) => each?.name) : [];
  sendReport({ type: "loaded", capabilities: { role, concurrency, pipelines, hasRun: adapter.run !== undefined } });

  const handle = await register(adapter, role);
  registered.resolve(handle);
  void relayStatus(handle);
  if (activity.running === 0) activity.idleSince = systemClock.monotonicMs();
  becomeReady();
  const cause = await Promise.race([handle.closed(), reportPeriodically()]);
  if (cause !== undefined) throw cause;
  // A signal to every process of a service also ends an idle program.
  if (!processState.guard!.hasTerminationSignal) fatalError ??= programError;
  if (fatalError === undefined) exitWithReport({ type: "drained", reason: handle.drainReason! });
  else exitWithReport({ type: "failed", code: "closed", message: fatalError });
}

const workerData: WatchdogData = { supervisorPid: start.supervisorPid, graceMs: settings.killGraceMs, processId };
new Thread(new URL("./watchdog-thread.js", import.meta.url), { workerData, execArgv: [] }).unref();

process.on("message", (command: ChildCommand) => command.type === "drain" && drain(command.reason, command.deadlineMs));
process.on("disconnect", () => drain("the supervisor has exited", 0));
// A service manager may signal every process of the service, and not only the supervisor.
for (const signal of ["SIGTERM", "SIGINT"]) process.on(signal, () => drain(signal, settings.shutdownDeadlineMs));
process.on("exit", (exitCode) => {
  const token = attributionStorage.getStore()?.leaseHandle.token;
  const error = { code: "process_exit", message: `process.exit(${exitCode}) was called` };
  // A write to the IPC channel is attempted synchronously, so it needs no further iteration of the event loop.
  if (!isExiting) sendReport({ type: "exiting", crash: { tokens: token === undefined ? [] : [token], error } });
});
installGuard(
  { onUncaughtError, redact: createRedactor(values), shutdownDeadlineMs: settings.shutdownDeadlineMs },
  processId,
);

await serve().catch(exitWithError);
