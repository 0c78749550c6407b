// The processes and threads of a supervised program. Those that exist when it is ready are its own, and any later one
// belongs to a lease, unless it is a thread of the language's runtime.
import {
  listDescendants,
  listPids,
  listThreadIds,
  readEntry,
  readLastPid,
  readResidentBytes,
} from "../member/process-table.ts";
import type { ProcessEntry } from "../member/process-table.ts";
import type { LeaseSubprocesses } from "../member/subprocesses.ts";
import { isRuntimeThread } from "./runtime-threads.ts";

export class ProgramTree {
  readonly #processMarker: string;
  /** The program's own processes, by pid. */
  readonly #entries: Map<number, ProcessEntry>;
  readonly #threadIds: Set<string>;
  readonly #allowsThreads: boolean;
  /** A container runtime may emulate the last pid with a constant. */
  readonly #hasPidCounter = readLastPid() > process.pid;
  /** The last pid as of the latest check that found nothing. */
  #lastCleanPid: number | undefined;

  constructor(processMarker: string, allowsThreads: boolean) {
    this.#allowsThreads = allowsThreads;
    this.#processMarker = processMarker;
    this.#entries = new Map(listDescendants(process.pid, processMarker, listPids()).map((each) => [each.pid, each]));
    this.#threadIds = new Set(this.#entries.keys().flatMap(listThreadIds));
  }

  /** Its own processes that are still running. */
  listProcesses(): ProcessEntry[] {
    const entries = [...this.#entries.keys()].flatMap((pid) => readEntry(pid) ?? []);
    return entries.filter((entry) => this.#isOwn(entry));
  }

  getResidentBytes(): number {
    return this.listProcesses().reduce((sum, { pid }) => sum + readResidentBytes(pid), 0);
  }

  /** Whether the program has waited for the end of a subprocess since the last call. */
  checkSubprocessExit(): boolean {
    const changed = this.listProcesses().filter(
      ({ pid, childPageFaults }) => childPageFaults !== this.#entries.get(pid)!.childPageFaults,
    );
    for (const entry of changed) this.#entries.set(entry.pid, entry);
    return changed.length > 0;
  }

  /** Describes a process or a thread that is not the program's own, for a drain reason. */
  findLeftover(subprocesses: LeaseSubprocesses): string | undefined {
    // Threads take their ids from the same counter.
    const lastPid = readLastPid();
    if (this.#hasPidCounter && lastPid === this.#lastCleanPid) return undefined;
    const pids = this.#hasPidCounter ? subprocesses.listCandidatePids() : listPids();
    if (listDescendants(process.pid, this.#processMarker, pids).some((entry) => !this.#isOwn(entry)))
      return "a subprocess";
    if (!this.#allowsThreads && this.#entries.keys().some((pid) => this.#hasLeftoverThread(pid)))
      return "a worker thread in the program; join it, or set allowsThreads if it belongs to a thread pool";
    this.#lastCleanPid = lastPid;
    return undefined;
  }

  #hasLeftoverThread(pid: number): boolean {
    return listThreadIds(pid).some((id) => !this.#threadIds.has(id) && !isRuntimeThread(pid, id));
  }

  #isOwn({ pid, startTicks }: ProcessEntry): boolean {
    return this.#entries.get(pid)?.startTicks === startTicks;
  }
}
