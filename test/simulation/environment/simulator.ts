// A discrete-event scheduler. A step is one timer, message or store response, plus all promises that it settles.
// Nothing else runs between steps, so the seed alone determines the order.
import { nextTick } from "node:process";
import { setImmediate } from "node:timers/promises";
import { Heap } from "../../../src/audit/checker/heap.ts";
import { sleep } from "../../../src/platform/clock.ts";
import type { Cancel, Clock } from "../../../src/platform/clock.ts";
import type { Random } from "../../../src/platform/random.ts";
import { SeededRandom } from "./seeded-random.ts";

export const START_TIME_MS = Date.parse("2027-03-01T11:59:50Z");
/** Far above the step count of any valid run. Ends a busy loop. */
const MAX_STEPS = 500_000;

/**
 * The pool's guarantees, single ownership, correct billing, recovery, and the absence of errors that no fault explains.
 */
export type Guarantee =
  | "durable"
  | "isolated"
  | "contained"
  | "billed"
  | "erased"
  | "one outcome"
  | "fair"
  | "replayable"
  | "one owner"
  | "recovers"
  | "no unexpected error";

export class GuaranteeViolationError extends Error {
  override readonly name = "GuaranteeViolationError";
}

interface Task {
  at: number;
  order: number;
  isDeferred: boolean;
  readonly machine: Machine | undefined;
  run: (() => void) | undefined;
}

export class Simulator {
  readonly random: SeededRandom;
  /** Undefined unless tracing is on, so that `trace?.(…)` does not evaluate its arguments. */
  readonly trace: ((source: string, description: string) => void) | undefined;
  /** Number of occurrences of each fault, event and response. */
  readonly counters = new Map<string, number>();
  readonly afterEachStep: (() => void)[] = [];
  now = 0;
  steps = 0;
  /** The time at which all faults injected so far have ended and all delayed messages have arrived. */
  faultsEndAt = 0;
  readonly #tasks = new Heap<Task>((a, b) => a.at < b.at || (a.at === b.at && a.order < b.order));
  #order = 0;
  #idCount = 0;
  #violation: GuaranteeViolationError | undefined;

  constructor(seed: number, print?: (line: string) => void) {
    this.random = new SeededRandom(seed);
    this.trace =
      print &&
      ((source, description) =>
        print(`${(this.now / 1000).toFixed(4).padStart(9)}  ${source.padEnd(9)} ${description}`));
  }

  count(name: string): void {
    this.counters.set(name, (this.counters.get(name) ?? 0) + 1);
  }

  createId(): string {
    return (this.#idCount += 1).toString(36).padStart(4, "0");
  }

  /** Ends the run after this step. It does not throw, because the code under test might catch that. */
  fail(guarantee: Guarantee, problem: string): void {
    if (this.#violation !== undefined) return;
    this.trace?.("VIOLATION", `${guarantee}: ${problem}`);
    this.#violation = new GuaranteeViolationError(`${guarantee}: ${problem} (at ${(this.now / 1000).toFixed(4)} s)`);
  }

  reportUnexpectedError(source: string, error: unknown): void {
    this.fail("no unexpected error", `${source} threw ${(error as Error | undefined)?.stack ?? String(error)}`);
  }

  /** A task with a `machine` is deferred while that machine is paused, and dropped if it has crashed. */
  scheduleAt(at: number, run: () => void, machine?: Machine): Cancel {
    const task: Task = { at, order: (this.#order += 1), isDeferred: false, machine, run };
    this.#tasks.add(task);
    return () => (task.run = undefined);
  }

  scheduleAfter(delayMs: number, run: () => void, machine?: Machine): Cancel {
    return this.scheduleAt(this.now + delayMs, run, machine);
  }

  /** Runs steps until `isDone()`, or for `limitMs`, and returns `isDone()`. Throws `GuaranteeViolationError`. */
  async runUntil(isDone: () => boolean, limitMs: number): Promise<boolean> {
    const deadline = this.now + limitMs;
    for (;;) {
      // A tick that is queued from a microtask runs once no microtask is left, and costs no system call.
      await Promise.resolve();
      await new Promise((resolve) => nextTick(resolve));
      for (const check of this.afterEachStep) check();
      if (this.steps >= MAX_STEPS) this.fail("recovers", `the run has not ended after ${MAX_STEPS} steps`);
      if (this.#violation !== undefined) throw this.#violation;
      if (isDone() || !this.#runStep(deadline)) break;
    }
    // Node.js reports an unhandled rejection only from its event loop.
    await setImmediate();
    return isDone();
  }

  async runFor(ms: number): Promise<void> {
    await this.runUntil(() => false, ms);
  }

  /** Runs steps until `promise` settles. */
  async run<Value>(promise: Promise<Value>, description = "a call", limitMs = 120_000): Promise<Value> {
    let isSettled = false;
    void Promise.allSettled([promise]).then(() => (isSettled = true));
    if (await this.runUntil(() => isSettled, limitMs)) return promise;
    this.fail("recovers", `${description} has not ended after ${limitMs} ms`);
    throw this.#violation!;
  }

  #runStep(deadline: number): boolean {
    for (let task = this.#tasks.first; task !== undefined && task.at <= deadline; task = this.#tasks.first) {
      this.#tasks.delete(task);
      const { machine, run } = task;
      if (run === undefined || machine?.isAlive === false) continue;
      if (machine !== undefined && task.at < machine.pausedUntil) {
        // Deferred tasks keep their order, even if the pause is extended.
        if (!task.isDeferred) task.order = this.#order += 1;
        [task.at, task.isDeferred] = [machine.pausedUntil, true];
        this.#tasks.add(task);
        continue;
      }
      this.now = task.at;
      this.steps += 1;
      try {
        run();
      } catch (error) {
        this.reportUnexpectedError(machine?.name ?? "the simulator", error);
      }
      return true;
    }
    this.now = deadline;
    return false;
  }
}

/** One operating-system process, with clocks of its own. */
export class Machine {
  readonly name: string;
  readonly clock: Clock;
  readonly random: Random;
  isAlive = true;
  pausedUntil = 0;
  wallOffsetMs = 0;

  constructor(simulator: Simulator, name: string) {
    const { random } = simulator;
    const bootedMsAgo = random.nextInteger(0, 1_000_000);
    this.name = name;
    this.clock = {
      wallMs: () => START_TIME_MS + Math.floor(simulator.now) + this.wallOffsetMs,
      monotonicMs: () => bootedMsAgo + simulator.now,
      // Like Node.js timers: the delay is an integer of at least 1 ms, and the callback is slightly late.
      setTimer: (delayMs, callback) =>
        simulator.scheduleAfter(Math.max(1, Math.ceil(delayMs)) + random.nextFraction(), callback, this),
      defer: (callback) => void simulator.scheduleAfter(0.02, callback, this),
    };
    this.random = {
      id: () => simulator.createId(),
      salt: () => simulator.createId(),
      fraction: () => random.nextFraction(),
    };
  }

  sleep(ms: number, signal?: AbortSignal): Promise<void> {
    return sleep(this.clock, ms, signal);
  }
}
