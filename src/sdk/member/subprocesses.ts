// The subprocesses of a lease and their descendants: marking them when they start, and killing them when it ends.
import type { ChildProcess } from "node:child_process";
import { randomBytes } from "node:crypto";
import { subscribe } from "node:diagnostics_channel";
import { getSingleton } from "../../protocol/package-copies.ts";
import { sleep } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { attributionStorage, processState, runInScope } from "./scope.ts";
import { classifyProcesses, listPids, OWNER_VARIABLE, readLastPid, sendSignal } from "./process-table.ts";
import type { ProcessEntry } from "./process-table.ts";

/** The owner of a process that was started outside any lease. */
const SHARED = "shared";
/** The owner of a process that was started synchronously, by a worker thread or by native code. */
const UNKNOWN = "unknown";
const KILL_TIMEOUT_MS = 2_000;
const KILL_POLL_MS = 2;
/** Up to this many new pids are read one by one, which is cheaper than listing /proc. */
const MAX_PROBED_PIDS = 16;
/** A lower bound for the time in which a host uses every pid once. */
const MIN_PID_WRAP_MS = 5_000;
const MAX_READING_AGE_MS = 100;

/** The last pid as of the end of the latest lease. */
let lastReading = { pid: 0, at: -Infinity };

interface SpawnMessage {
  readonly process: ChildProcess;
  readonly options: { envPairs?: string[]; readonly detached?: boolean };
}

const registry = getSingleton("subprocesses", () => ({
  processMarker: randomBytes(8).toString("hex"),
  leaseCount: 0,
  isSubscribed: false,
  /** By pid: the owners of this thread's running children, which may have cleared their environment. */
  childOwners: new Map<number, string>(),
  /** The keys of the processes that were running before the first lease, or that `runOutsideLease` started. */
  sharedKeys: undefined as Set<string> | undefined,
  /** By key: for a process of `UNKNOWN` owner, the active leases that may have started it. */
  candidateOwners: new Map<string, Set<string>>(),
}));

/** Unique even where a pid is reused. */
function getProcessKey({ pid, startTicks }: ProcessEntry): string {
  return `${pid}@${startTicks}`;
}

function markSubprocess({ process: child, options }: SpawnMessage): void {
  const subprocesses = attributionStorage.getStore()?.subprocesses;
  if (subprocesses === undefined && processState.guard === undefined) return;
  const owner = subprocesses?.ownerId ?? SHARED;
  const inherited = (options.envPairs ?? []).filter((pair) => !pair.startsWith(`${OWNER_VARIABLE}=`));
  options.envPairs = [...inherited, `${OWNER_VARIABLE}=${registry.processMarker}/${owner}`];
  subprocesses?.add(child, options.detached === true);
  child.once("spawn", () => registry.childOwners.set(child.pid!, owner));
  child.once("exit", () => registry.childOwners.delete(child.pid!));
}

function subscribeToSpawns(): void {
  if (registry.isSubscribed) return;
  registry.isSubscribed = true;
  subscribe("tracing:child_process.spawn:start", (message) => markSubprocess(message as SpawnMessage));
}

/** Marks the subprocesses that have no spawn event too, through the environment that they inherit. */
export function markAllSubprocesses(processMarker = registry.processMarker): void {
  process.env[OWNER_VARIABLE] = registry.processMarker = processMarker;
  subscribeToSpawns();
}

/** `sessionOwners` gives the owners of detached children's sessions, by session id. */
function findOwnedProcesses(
  pids: readonly number[],
  sessionOwners?: ReadonlyMap<number | undefined, string>,
): { readonly entry: ProcessEntry; readonly owner: string }[] {
  const { processMarker, childOwners, sharedKeys } = registry;
  const isGuarded = processState.guard !== undefined;
  return classifyProcesses<string>(pids, (entry, marker, parentOwner) => {
    if (marker?.startsWith(`${processMarker}/`)) return marker.slice(processMarker.length + 1);
    if (sharedKeys?.has(getProcessKey(entry))) return SHARED;
    const owner = sessionOwners?.get(entry.sessionId) ?? childOwners.get(entry.pid) ?? parentOwner;
    if (owner !== undefined || !isGuarded) return owner;
    const isFromThisProcess =
      marker === processMarker || entry.parentPid === process.pid || entry.sessionId === process.pid;
    return isFromThisProcess ? UNKNOWN : undefined;
  });
}

function markAsShared(pids: readonly number[]): void {
  const sharedKeys = (registry.sharedKeys ??= new Set());
  for (const { entry } of findOwnedProcesses(pids)) sharedKeys.add(getProcessKey(entry));
}

/**
 * Runs `action` outside the current lease. What it starts, such as a timer, a thread or a subprocess, belongs to the
 * process and outlives the lease, so it must hold nothing of the tenant.
 */
export function runOutsideLease<Result>(action: () => Result): Result {
  if (registry.sharedKeys === undefined) return runInScope(undefined, action);
  const lastPidBefore = readLastPid();
  try {
    return runInScope(undefined, action);
  } finally {
    // A synchronous subprocess has no spawn event, and may have left a daemon.
    const lastPid = readLastPid();
    const isNew = (pid: number): boolean =>
      lastPid > lastPidBefore ? pid > lastPidBefore && pid <= lastPid : pid > lastPidBefore || pid <= lastPid;
    if (lastPid !== lastPidBefore) markAsShared(listPids().filter(isNew));
  }
}

export class LeaseSubprocesses {
  readonly ownerId = String(++registry.leaseCount);
  /** Whether SIGTERM or SIGINT ended a child, and not through `child.kill()`. */
  wasChildTerminated = false;
  /** Whether `killRemaining` ended a child that the lease's code had not signalled, and may still have a reference to. */
  wasRunningChildKilled = false;
  /** Undefined until the lease has spawned a child. */
  #children: Set<ChildProcess> | undefined;
  /** Detached children, and those that have exited and left their process group behind. */
  #sessionLeaders: Set<ChildProcess> | undefined;
  #lastChild: ChildProcess | undefined;
  readonly #clock: Clock;
  readonly #startedAt: number = 0;
  /** Undefined without the guard, where only spawn events are used. */
  readonly #lastPidAtStart: number | undefined;

  constructor(clock: Clock) {
    this.#clock = clock;
    subscribeToSpawns();
    if (processState.guard === undefined) return;
    if (registry.sharedKeys === undefined) markAsShared(listPids());
    this.#startedAt = clock.monotonicMs();
    // An earlier value only widens the range, and saves a busy member one of its two system calls for each lease.
    const isFresh = this.#startedAt - lastReading.at <= MAX_READING_AGE_MS;
    this.#lastPidAtStart = isFresh ? lastReading.pid : readLastPid();
  }

  get hasSpawned(): boolean {
    return this.#children !== undefined;
  }

  add(child: ChildProcess, isDetached: boolean): void {
    const children = (this.#children ??= new Set()).add(child);
    this.#lastChild = child;
    if (isDetached) (this.#sessionLeaders ??= new Set()).add(child);
    // A child that fails to start emits only `close`.
    child.once("close", () => children.delete(child));
    child.once("exit", (code, signal) => {
      children.delete(child);
      // A shell exits with 128 plus the number of the signal that ended its command.
      const isTerminated = signal === "SIGTERM" || signal === "SIGINT" || code === 143 || code === 130;
      this.wasChildTerminated ||= isTerminated && !child.killed;
      // The pid of an empty group can be reused by an unrelated process.
      if (isDetached && !sendSignal(-child.pid!, 0)) this.#sessionLeaders!.delete(child);
    });
  }

  /** Kills what the lease has left running, and returns whether there was any. Throws if /proc cannot be read. */
  killRemaining(): boolean {
    const pids = this.listCandidatePids();
    if (pids.length === 0 && !this.hasSpawned) return false;
    const sessionOwners = new Map([...(this.#sessionLeaders ?? [])].map(({ pid }) => [pid, this.ownerId]));
    const processes = findOwnedProcesses(pids, sessionOwners).filter(({ entry, owner }) =>
      owner === UNKNOWN ? this.#isLastCandidate(getProcessKey(entry)) : owner === this.ownerId,
    );
    for (const child of this.#children ?? []) {
      // A child that was already exiting reports its own exit status.
      if (!child.killed) child.once("exit", (_code, signal) => (this.wasRunningChildKilled ||= signal === "SIGKILL"));
      child.kill("SIGKILL");
    }
    for (const { entry } of processes) sendSignal(entry.pid, "SIGKILL");
    for (const { pid } of this.#sessionLeaders ?? []) if (pid !== undefined) sendSignal(-pid, "SIGKILL");
    return processes.length > 0 || (this.#children?.size ?? 0) > 0;
  }

  /** Call it after `killRemaining`. Resolves with false if a process is still running after `KILL_TIMEOUT_MS`. */
  async waitUntilKilled(): Promise<boolean> {
    const deadline = this.#clock.monotonicMs() + KILL_TIMEOUT_MS;
    do {
      // At least one more pass: a process that was in `fork` or `exec` is invisible to the first.
      await sleep(this.#clock, KILL_POLL_MS);
      if (!this.killRemaining()) return true;
    } while (this.#clock.monotonicMs() < deadline);
    return false;
  }

  /** Call it once the lease has ended. */
  dispose(): void {
    this.#lastChild = undefined;
    for (const [key, candidates] of registry.candidateOwners) {
      candidates.delete(this.ownerId);
      if (candidates.size === 0) registry.candidateOwners.delete(key);
    }
  }

  /** The kernel allocates pids in ascending order, so a short lease's processes lie in a range. */
  listCandidatePids(): number[] {
    const lastPidAtStart = this.#lastPidAtStart;
    if (lastPidAtStart === undefined) return this.hasSpawned ? listPids() : [];
    if (registry.candidateOwners.size > 0) return listPids();
    const lastPid = readLastPid();
    lastReading = { pid: lastPid, at: this.#clock.monotonicMs() };
    const newPidCount = lastPid - lastPidAtStart;
    const isInRange = (pid: number): boolean => pid > lastPidAtStart && pid <= lastPid;
    // A container runtime may emulate /proc/loadavg with a constant or a stale value.
    if (this.#lastChild?.pid !== undefined && !isInRange(this.#lastChild.pid)) return listPids();
    if (newPidCount === 0) return [];
    if (newPidCount < 0 || lastReading.at - this.#startedAt > MIN_PID_WRAP_MS) return listPids();
    if (newPidCount > MAX_PROBED_PIDS) return listPids().filter(isInRange);
    return Array.from({ length: newPidCount }, (_, index) => lastPid - index);
  }

  /** Any lease that was active when the process was first seen may need it, so the last of them to end kills it. */
  #isLastCandidate(key: string): boolean {
    const candidates = registry.candidateOwners.getOrInsertComputed(
      key,
      () => new Set([...processState.guard!.activeLeases].map(({ subprocesses }) => subprocesses.ownerId)),
    );
    candidates.delete(this.ownerId);
    return candidates.size === 0;
  }
}
