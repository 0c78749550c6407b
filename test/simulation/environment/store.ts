// A simulated ledger server for one pool. Each call has latency in both directions.
import { createRestoredCommit } from "../../../src/audit/restore.ts";
import {
  getSnapshotStream,
  isSameHead,
  LedgerConflictError,
  LedgerError,
  SNAPSHOT_PREFIX,
} from "../../../src/storage/ledger/ledger.ts";
import type { Commit, Head, Ledger, Redaction, StoreTask, StreamDeletion } from "../../../src/storage/ledger/ledger.ts";
import { History } from "../checks/history.ts";
import type { AppendListener } from "../checks/history.ts";
import { POOL } from "./stored-streams.ts";
import { Machine } from "./simulator.ts";
import type { Simulator } from "./simulator.ts";

export { POOL };
const FOLLOW_INTERVAL_MS = 250;
const COMMITS_PER_REDACTION_STEP = 16;

/** The last is an append that times out and is committed later. */
export const APPEND_FAULTS = [
  "fails before its commit",
  "fails after its commit",
  "commits after it has failed",
] as const;

export class Store {
  readonly simulator: Simulator;
  /** All ledgers of the run. The last is the current one. */
  readonly histories: History[];
  readonly onAppended: AppendListener[] = [];
  recordedRestoreCount = 0;
  maxLatencyMs = 2;
  pickAppendFault: () => (typeof APPEND_FAULTS)[number] | undefined = () => undefined;

  constructor(simulator: Simulator) {
    this.simulator = simulator;
    this.histories = [new History(simulator, this.onAppended)];
  }

  get history(): History {
    return this.histories.at(-1)!;
  }

  get wasReplaced(): boolean {
    return this.histories.length > 1;
  }

  get wasTrimmed(): boolean {
    return this.histories.some(({ state }) => state.retention.startPosition > 0);
  }

  /** Replaces the ledger with its first `keptCommits` commits. 0 gives an empty ledger. */
  replace(keptCommits: number): void {
    this.histories.push(this.history.createBackup(keptCommits));
  }

  /** The other streams stay. The checks treat what follows as a replaced ledger. */
  deletePool(): void {
    const { stored, commits } = this.history;
    if (commits.length === 0) return;
    this.replace(0);
    for (const stream of stored.listOtherStreams()) this.history.stored.setStream(stream, stored.listCommits(stream));
  }

  /** Replaces the ledger as `ledger restore` does, which records it. `keptCommits` is at least 1. */
  restore(keptCommits: number): void {
    const { position, hash } = this.history.stored.getHead(POOL);
    this.replace(keptCommits);
    const { history, simulator } = this;
    const backupHead = history.stored.getHead(POOL);
    const fields = { backupHead, replacedHead: { position, hash }, sharedPosition: backupHead.position };
    const { clock, random } = new Machine(simulator, "restore");
    history.append(
      createRestoredCommit(fields, Math.max(clock.wallMs(), history.state.progress.at), random),
      simulator.now,
    );
    this.recordedRestoreCount += 1;
  }
}

function createUnavailableError(): LedgerError {
  return new LedgerError("ledger_unavailable", "the simulated store did not respond");
}

/** One controller's connection to the store. */
export class StoreLink implements Ledger {
  disconnectedUntil = 0;
  slowUntil = 0;
  /** The ledger and its position at this controller's last append or head read. */
  seen: { readonly history: History; readonly position: number } | undefined;
  readonly #store: Store;
  readonly #machine: Machine;

  constructor(store: Store, machine: Machine) {
    this.#store = store;
    this.#machine = machine;
  }

  listPools(): Promise<string[]> {
    return this.#call(({ commits }) => (commits.length === 0 ? [] : [POOL]));
  }

  listStreams(): Promise<string[]> {
    return this.#call(({ commits, stored }) => [
      ...stored.listOtherStreams().filter((stream) => !stream.startsWith(SNAPSHOT_PREFIX)),
      ...(commits.length === 0 ? [] : [POOL]),
    ]);
  }

  listSnapshotIds(pool: string): Promise<string[]> {
    const prefix = getSnapshotStream(pool, "");
    return this.#call(({ stored }) =>
      stored.listOtherStreams().flatMap((stream) => (stream.startsWith(prefix) ? stream.slice(prefix.length) : [])),
    );
  }

  readHead(stream: string): Promise<Head> {
    return this.#call((history) => this.#observeHead(history, stream));
  }

  readStart(stream: string): Promise<Head> {
    return this.#call(({ stored }) => stored.getStart(stream));
  }

  append(stream: string, ...commits: Commit[]): Promise<void> {
    const { simulator, pickAppendFault } = this.#store;
    const [expected, decidedAt] = [commits[0]!.previous, simulator.now];
    const appendIfAtHead = (history: History): void => {
      const { stored } = history;
      if (!isSameHead(stored.getHead(stream), expected)) return;
      if (stream === POOL) for (const commit of commits) history.append(commit, decidedAt);
      else stored.setStream(stream, [...stored.listCommits(stream), ...commits]);
    };
    const write = (history: History): boolean => {
      appendIfAtHead(history);
      return isSameHead(this.#observeHead(history, stream), commits.at(-1)!);
    };
    const fault = pickAppendFault();
    return this.#call((history) => {
      if (fault === undefined) {
        if (write(history)) return;
        throw new LedgerConflictError(stream, expected);
      }
      simulator.count(`fault: an append ${fault}`);
      simulator.trace?.("FAULT", `an append of ${this.#machine.name} ${fault}`);
      if (fault === "fails after its commit") write(history);
      if (fault === "commits after it has failed") {
        simulator.scheduleAfter(
          simulator.random.nextDuration(5, 1_000),
          () => history === this.#store.history && appendIfAtHead(history),
        );
      }
      throw createUnavailableError();
    });
  }

  async *read(stream: string, after: number): AsyncGenerator<Commit> {
    yield* await this.#call(({ stored }) => stored.listCommits(stream, after));
  }

  async *follow(pool: string, after: number, signal: AbortSignal): AsyncGenerator<Commit> {
    for (let position = after; !signal.aborted; await this.#machine.sleep(FOLLOW_INTERVAL_MS, signal)) {
      for await (const commit of this.read(pool, position)) {
        if (signal.aborted) return;
        yield commit;
        position = commit.position;
      }
    }
  }

  trim(stream: string, start: Head, task?: StoreTask): Promise<void> {
    this.#store.simulator.trace?.(this.#machine.name, `trims ${stream} to ${start.position}`);
    return this.#runTaskStep(task, ({ stored }) => stored.trimPool(start));
  }

  /** Each step is one call, so a fault can interrupt a redaction between any two. */
  async redact(stream: string, { ranges, rewritePayloads }: Redaction, task?: StoreTask): Promise<void> {
    const isInRange = ({ previous, position }: Commit): boolean =>
      ranges.some(([first, last]) => first <= position && previous.position < last);
    for (let after: number | undefined = 0; after !== undefined;) {
      after = await this.#runTaskStep<number | undefined>(task, ({ stored }) => {
        const remaining = stored.listCommits(stream).filter((commit) => commit.position > after! && isInRange(commit));
        for (const commit of remaining.slice(0, COMMITS_PER_REDACTION_STEP)) {
          const payloads = rewritePayloads(commit);
          if (payloads !== undefined) stored.setPayloads(stream, commit, payloads);
        }
        return remaining[COMMITS_PER_REDACTION_STEP]?.previous.position;
      });
    }
  }

  deleteStream(stream: string, task?: StreamDeletion): Promise<void> {
    this.#store.simulator.trace?.(this.#machine.name, `deletes ${stream}`);
    return this.#runTaskStep(task, ({ stored, commits }) => {
      if (stream !== POOL) return stored.setStream(stream, undefined);
      if (!task?.head || isSameHead(commits.at(-1) ?? task.head, task.head)) this.#store.deletePool();
    });
  }

  purge(): Promise<undefined> {
    return this.#call(() => undefined);
  }

  setImporting(): Promise<void> {
    return Promise.reject(new Error("nothing is imported in a simulation"));
  }

  async isImporting(): Promise<boolean> {
    return false;
  }

  async close(): Promise<void> {}

  async #runTaskStep<Result>(task: StoreTask | undefined, action: (history: History) => Result): Promise<Result> {
    task?.signal?.throwIfAborted();
    const { pool = POOL, head } = task?.recordedAt ?? {};
    return this.#call((history) => {
      const commits = pool === POOL ? history.commits : history.stored.listCommits(pool);
      if (head && !commits.some((commit) => isSameHead(commit, head))) throw new LedgerConflictError(POOL, head);
      return action(history);
    });
  }

  #observeHead(history: History, stream: string): Head {
    const head = history.stored.getHead(stream);
    if (stream === POOL) this.seen = { history, position: head.position };
    return head;
  }

  /** A call that was sent still executes if its caller crashes or is paused. */
  #call<Result>(action: (history: History) => Result): Promise<Result> {
    const { simulator, maxLatencyMs } = this.#store;
    const sampleLatencyMs = (): number =>
      simulator.now < this.slowUntil
        ? simulator.random.nextDuration(20, 1_500)
        : 0.05 + simulator.random.nextFraction() * maxLatencyMs;
    return new Promise((resolve, reject) => {
      if (simulator.now < this.disconnectedUntil) {
        return void simulator.scheduleAfter(
          simulator.random.nextDuration(1, 2_000),
          () => reject(createUnavailableError()),
          this.#machine,
        );
      }
      simulator.scheduleAfter(sampleLatencyMs(), () => {
        try {
          const result = action(this.#store.history);
          simulator.scheduleAfter(sampleLatencyMs(), () => resolve(result), this.#machine);
        } catch (error) {
          simulator.scheduleAfter(sampleLatencyMs(), () => reject(error), this.#machine);
        }
      });
    });
  }
}
