// Group commit for the pools that share a store: concurrent calls share one transaction, and appends share its sync.
import { yieldToEventLoop } from "../../platform/clock.ts";
import type { Clock } from "../../platform/clock.ts";
import { Fifo } from "../../platform/collections/fifo.ts";

/** A group is closed at either limit. At that size the sync is a small fraction of its cost. */
const MAX_GROUP_BYTES = 512 * 1024;
const MAX_GROUP_CALLS = 256;

export interface PoolCall {
  readonly pool: string;
  /** The caller may reuse this memory as soon as `add` returns. */
  readonly events?: Uint8Array;
  /** The size of a call without `events`. */
  readonly bytes?: number;
}

/** Returns one result per call, or fails all calls. It must not use the calls' memory after it returns. */
export type RunGroup<Call, Result> = (calls: readonly Call[]) => readonly Result[] | Promise<readonly Result[]>;

interface PendingCall<Call, Result> extends PromiseWithResolvers<Result> {
  readonly call: Call;
}

export class GroupCommit<Call extends PoolCall, Result> {
  readonly #clock: Clock;
  readonly #run: RunGroup<Call, Result>;
  readonly #isPerCallError: (error: unknown) => boolean;
  readonly #pending = new Fifo<PendingCall<Call, Result>>();
  /** The pool of the last group, if that had one call. While no other pool is active, its calls run without delay. */
  #soloPool: string | undefined;
  #running: Promise<void> | undefined;

  /** If one call can cause a group's error, the group is retried call by call, so that other pools do not fail. */
  constructor(clock: Clock, run: RunGroup<Call, Result>, isPerCallError = (_error: unknown): boolean => false) {
    this.#isPerCallError = isPerCallError;
    this.#clock = clock;
    this.#run = run;
  }

  /** Resolves when no call is pending. */
  async waitUntilDrained(): Promise<void> {
    await this.#running;
  }

  /** Calls run in arrival order. */
  async add(call: Call): Promise<Result> {
    if (this.#running === undefined && call.pool === (this.#soloPool ??= call.pool)) {
      return (await this.#run([call]))[0]!;
    }
    const result = Promise.withResolvers<Result>();
    this.#pending.push({ ...result, call: call.events ? { ...call, events: Buffer.from(call.events) } : call });
    this.#running ??= this.#runAll();
    return result.promise;
  }

  async #runAll(): Promise<void> {
    while (this.#pending.size > 0) {
      // Lets other pools with pending requests add their calls to this group.
      await yieldToEventLoop(this.#clock);
      await this.#runNext();
    }
    this.#running = undefined;
  }

  async #runNext(): Promise<void> {
    const group: PendingCall<Call, Result>[] = [];
    for (let bytes = 0; bytes < MAX_GROUP_BYTES && group.length < MAX_GROUP_CALLS && this.#pending.size > 0;) {
      group.push(this.#pending.shift()!);
      const { call } = group.at(-1)!;
      bytes += call.events?.length ?? call.bytes ?? 0;
    }
    // No pool has an empty name.
    this.#soloPool = group.length === 1 ? group[0]!.call.pool : "";
    await this.#runGroup(group);
  }

  async #runGroup(group: readonly PendingCall<Call, Result>[]): Promise<void> {
    try {
      const results = await this.#run(group.map(({ call }) => call));
      group.forEach(({ resolve }, index) => resolve(results[index]!));
    } catch (error) {
      const shouldRetrySeparately = group.length > 1 && this.#isPerCallError(error);
      for (const pendingCall of group) {
        if (shouldRetrySeparately) await this.#runGroup([pendingCall]);
        else pendingCall.reject(error);
      }
    }
  }
}
