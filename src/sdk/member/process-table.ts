// Linux's process table, read from /proc. On other systems, it is empty.
import { closeSync, openSync, readdirSync, readFileSync, readSync } from "node:fs";

/** Marks subprocesses, and survives `setsid` and a double fork. Its value is `<process>` or `<process>/<owner>`. */
export const OWNER_VARIABLE = "LEASEHOLD_OWNER";

const IS_LINUX = process.platform === "linux";
/** Indexes into the fields of /proc/PID/stat that follow the command name. */
const [STATE, PARENT_PID, SESSION_ID, CHILD_PAGE_FAULTS, START_TICKS, EXIT_SIGNAL] = [0, 1, 3, 8, 19, 35];
/** Bounds the passes of `killProcessTree` over a tree that keeps forking. */
const MAX_KILL_PASSES = 20;

export interface ProcessEntry {
  readonly pid: number;
  readonly parentPid: number;
  readonly sessionId: number;
  readonly startTicks: number;
  /** Of the children that it has waited for, so it grows when one of them ends. */
  readonly childPageFaults: number;
}

function readIfAccessible<Value>(read: () => Value): Value | undefined {
  try {
    return read();
  } catch (error) {
    // The process has exited, or belongs to another user.
    if (/^(ENOENT|ESRCH|EACCES|EPERM)$/.test((error as NodeJS.ErrnoException).code ?? "")) return undefined;
    throw error;
  }
}

function readProcessFile(pid: number, name: string): string | undefined {
  return readIfAccessible(() => readFileSync(`/proc/${pid}/${name}`, "latin1"));
}

export function listThreadIds(pid: number): string[] {
  return readIfAccessible(() => readdirSync(`/proc/${pid}/task`)) ?? [];
}

export function readThreadName(pid: number, threadId: string): string | undefined {
  return readProcessFile(pid, `task/${threadId}/comm`)?.trimEnd();
}

/** The first `byteCount` bytes of the process's executable. Empty if that cannot be read. */
export function readExecutableHeader(pid: number, byteCount: number): Buffer {
  const fd = readIfAccessible(() => openSync(`/proc/${pid}/exe`, "r"));
  if (fd === undefined) return Buffer.alloc(0);
  try {
    const header = Buffer.alloc(byteCount);
    return header.subarray(0, readSync(fd, header));
  } finally {
    closeSync(fd);
  }
}

export function readResidentBytes(pid: number): number {
  return 1024 * Number(/^VmRSS:\s*(\d+) kB/m.exec(readProcessFile(pid, "status") ?? "")?.[1] ?? 0);
}

/** Undefined for a process that has exited, a zombie and a thread. */
export function readEntry(pid: number): ProcessEntry | undefined {
  const stat = readProcessFile(pid, "stat");
  const fields = stat?.slice(stat.lastIndexOf(")") + 2).split(" ");
  if (fields === undefined || fields[STATE] === "Z" || fields[EXIT_SIGNAL] === "-1") return undefined;
  return {
    pid,
    parentPid: Number(fields[PARENT_PID]),
    sessionId: Number(fields[SESSION_ID]),
    startTicks: Number(fields[START_TICKS]),
    childPageFaults: Number(fields[CHILD_PAGE_FAULTS]),
  };
}

export function listPids(): number[] {
  return IS_LINUX ? readdirSync("/proc").map(Number).filter(Number.isInteger) : [];
}

const loadAverageBuffer = Buffer.alloc(128);
let loadAverageFd: number | undefined;

/** The pid that the kernel allocated last. While it is unchanged, nothing has started a process. */
export function readLastPid(): number {
  if (!IS_LINUX) return 0;
  loadAverageFd ??= openSync("/proc/loadavg", "r");
  const length = readSync(loadAverageFd, loadAverageBuffer, 0, loadAverageBuffer.length, 0);
  return Number(loadAverageBuffer.toString("latin1", loadAverageBuffer.lastIndexOf(0x20, length - 1), length));
}

let ownStartTicks: number | undefined;

/**
 * Classifies the live processes among `pids`, except those that are older than this one. `classify` gets the value of
 * `OWNER_VARIABLE` and the result for the parent. Processes whose result is undefined are omitted.
 */
export function classifyProcesses<Owner>(
  pids: Iterable<number>,
  classify: (entry: ProcessEntry, marker: string | undefined, parentOwner: Owner | undefined) => Owner | undefined,
): { readonly entry: ProcessEntry; readonly owner: Owner }[] {
  const minStartTicks = (ownStartTicks ??= readEntry(process.pid)?.startTicks ?? 0);
  const results = new Map<number, { entry: ProcessEntry; owner: Owner } | undefined>([[process.pid, undefined]]);
  const resolve = (pid: number): { entry: ProcessEntry; owner: Owner } | undefined => {
    if (results.has(pid)) return results.get(pid);
    results.set(pid, undefined);
    const entry = readEntry(pid);
    if (entry === undefined || entry.startTicks < minStartTicks) return undefined;
    const marker = readProcessFile(pid, "environ")
      ?.split("\0")
      .findLast((pair) => pair.startsWith(`${OWNER_VARIABLE}=`))
      ?.slice(OWNER_VARIABLE.length + 1);
    const owner = classify(entry, marker, resolve(entry.parentPid)?.owner);
    if (owner !== undefined) results.set(pid, { entry, owner });
    return results.get(pid);
  };
  return [...pids].flatMap((pid) => resolve(pid) ?? []);
}

/** A negative `pid` names a process group. Returns false if nothing received the signal. */
export function sendSignal(pid: number, signal: NodeJS.Signals | 0): boolean {
  try {
    return process.kill(pid, signal);
  } catch {
    return false;
  }
}

/** Those of `pids` that originate from the session leader `leaderPid`. This process is never among them. */
export function listDescendants(leaderPid: number, processMarker: string, pids: readonly number[]): ProcessEntry[] {
  return classifyProcesses<true>(pids, ({ sessionId }, marker, parentOwner) =>
    sessionId === leaderPid || marker?.split("/")[0] === processMarker ? true : parentOwner,
  ).map(({ entry }) => entry);
}

export function killDescendants(leaderPid: number, processMarker: string): void {
  const killedPids = new Set<number>();
  for (let pass = 0; pass < MAX_KILL_PASSES; pass += 1) {
    const entries = listDescendants(leaderPid, processMarker, listPids());
    const pids = entries.map(({ pid }) => pid).filter((pid) => !killedPids.has(pid));
    if (pids.length === 0) return;
    for (const pid of pids) {
      sendSignal(pid, "SIGKILL");
      killedPids.add(pid);
    }
  }
}

/**
 * Kills the session leader `leaderPid`, which may be this process, and every process that originates from it. If /proc
 * cannot be read, it kills the leader's process group and then throws.
 */
export function killProcessTree(leaderPid: number, processMarker: string): void {
  try {
    killDescendants(leaderPid, processMarker);
  } finally {
    sendSignal(-leaderPid, "SIGKILL");
  }
}
