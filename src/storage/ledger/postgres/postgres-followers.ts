// Wakes the followers of a stream. LISTEN does not work through a transaction pooler, and NOTIFY serializes the commits
// of the whole server. So followers learn of an append from the thread of this process that made it, or from
// `Ledger.notifyAppend`. One query in each `CHECK_INTERVAL_MS`, for all followers, finds any other.
import { addAbortListener } from "node:events";
import { BroadcastChannel } from "node:worker_threads";
import { sleep } from "../../../platform/clock.ts";
import type { Clock } from "../../../platform/clock.ts";
import type { Head } from "../ledger.ts";

const CHECK_INTERVAL_MS = 1_000;

export type ReadHeads = (streams: string[], signal: AbortSignal) => Promise<Head[]>;

export class Follower implements Disposable {
  position: number;
  readonly #resources = new DisposableStack();
  #woken = Promise.withResolvers<void>();

  constructor(position: number, signal: AbortSignal, onDispose: () => void) {
    this.position = position;
    this.#resources.use(addAbortListener(signal, () => this.wake()));
    this.#resources.defer(onDispose);
  }

  wake(): void {
    this.#woken.resolve();
  }

  /** Resolves at once if it was woken since the last call. */
  async waitUntilWoken(): Promise<void> {
    await this.#woken.promise;
    this.#woken = Promise.withResolvers();
  }

  [Symbol.dispose](): void {
    this.#resources.dispose();
  }
}

export class Followers {
  readonly #clock: Clock;
  readonly #readHeads: ReadHeads;
  readonly #channel: BroadcastChannel;
  readonly #followers = new Map<string, Set<Follower>>();
  readonly #closed = new AbortController();
  #isChecking = false;

  /** `ledgerName` is the same for all handles of a ledger. */
  constructor(clock: Clock, ledgerName: string, readHeads: ReadHeads) {
    this.#clock = clock;
    this.#readHeads = readHeads;
    this.#channel = new BroadcastChannel(`leasehold ${ledgerName}`).unref();
    this.#channel.onmessage = ({ data }) => (data as string[]).forEach((stream) => this.wakeFollowers(stream));
  }

  addFollower(stream: string, position: number, signal: AbortSignal): Follower {
    const followers = this.#followers.getOrInsert(stream, new Set());
    const follower = new Follower(position, signal, () => {
      followers.delete(follower);
      if (followers.size === 0) this.#followers.delete(stream);
    });
    followers.add(follower);
    if (!this.#isChecking) void this.#checkPeriodically();
    return follower;
  }

  /** Wakes the followers on this handle that are before `position`. */
  wakeFollowers(stream: string, position = Infinity): void {
    for (const follower of this.#followers.get(stream) ?? []) if (follower.position < position) follower.wake();
  }

  /** Wakes the followers on every handle in this process. */
  announceAppends(streams: readonly string[]): void {
    if (!this.#closed.signal.aborted) this.#channel.postMessage(streams);
    for (const stream of streams) this.wakeFollowers(stream);
  }

  close(): void {
    this.#closed.abort();
    this.#channel.close();
  }

  async #checkPeriodically(): Promise<void> {
    const { signal } = this.#closed;
    this.#isChecking = true;
    do {
      await sleep(this.#clock, CHECK_INTERVAL_MS, signal);
      const streams = [...this.#followers.keys()];
      // After a failure all followers wake, and get the error from their own reads.
      const heads = streams.length === 0 ? [] : await this.#readHeads(streams, signal).catch(() => []);
      streams.forEach((stream, index) => this.wakeFollowers(stream, heads[index]?.position));
    } while (this.#followers.size > 0 && !signal.aborted);
    this.#isChecking = false;
  }
}
