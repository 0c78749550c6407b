// A replica at any retained position, in a temporary store. It is reused for a short step forwards, which is what the
// slider makes most often; any other seek starts from the nearest snapshot.
import { Replica } from "../../storage/checkpoints/replica.ts";
import { TEMPORARY_STORE } from "../../storage/checkpoints/store.ts";
import type { Head, Ledger } from "../../storage/ledger/ledger.ts";
import { hasHistory, readEvents } from "../../storage/ledger/lookups.ts";

/** About the interval between two snapshots. */
const MAX_STEP_EVENTS = 50_000;
/** The replica has tenants' content, so it does not wait for the next request to notice an erasure. */
const IDLE_TIMEOUT_MS = 5_000;

interface OpenReplica {
  readonly pool: string;
  readonly replica: Replica;
  /** Up to this head, no removal has completed since the replica read the ledger. */
  checkedHead: Head;
}

export class SeekableReplica {
  readonly #ledger: Ledger;
  #open: OpenReplica | undefined;
  #idleTimer: NodeJS.Timeout | undefined;
  #lastSeek: Promise<unknown> = Promise.resolve();

  constructor(ledger: Ledger) {
    this.#ledger = ledger;
  }

  /**
   * Calls `action` with a replica at `position`. Calls run one at a time. With `needsHistory`, the replica also has the
   * executions that finished before the nearest snapshot, which takes a replay of the retained history.
   */
  runAt<Result>(
    target: { pool: string; position: number; needsHistory: boolean; signal: AbortSignal },
    action: (replica: Replica) => Promise<Result>,
  ): Promise<Result> {
    const result = this.#lastSeek.then(async () => {
      target.signal.throwIfAborted();
      clearTimeout(this.#idleTimer);
      try {
        const replica = await this.#seek(target).catch((error: unknown) => {
          // A failed fold leaves a partially applied commit.
          this.close();
          throw error;
        });
        return await action(replica);
      } finally {
        this.#idleTimer = setTimeout(() => this.close(), IDLE_TIMEOUT_MS).unref();
      }
    });
    this.#lastSeek = result.catch(() => {});
    return result;
  }

  close(): void {
    clearTimeout(this.#idleTimer);
    this.#open?.replica.close();
    this.#open = undefined;
  }

  async #seek({ pool, position, needsHistory, signal }: Parameters<SeekableReplica["runAt"]>[0]): Promise<Replica> {
    const [ledger, open] = [this.#ledger, this.#open];
    const checkedHead = await ledger.readHead(pool);
    const distance = position - (open?.replica.head.position ?? Infinity);
    const isNear = open?.pool === pool && distance >= 0 && distance <= MAX_STEP_EVENTS;
    if (
      isNear &&
      !(needsHistory && open.replica.state.history.isPartial) &&
      (await this.#isCurrent(open, checkedHead))
    ) {
      for await (const events of readEvents(ledger, pool, open.replica.head, position))
        open.replica.applyEvents(events);
      open.checkedHead = checkedHead;
      return open.replica;
    }
    this.close();
    const options = { ledger, pool, path: TEMPORARY_STORE, until: position, signal };
    const replica = await (needsHistory ? Replica.replay(options) : Replica.replayTo(options));
    return (this.#open = { pool, replica, checkedHead }).replica;
  }

  /** False if the ledger was replaced, or may have lost content that the replica still has. */
  async #isCurrent({ pool, replica, checkedHead }: OpenReplica, head: Head): Promise<boolean> {
    if (head.position - checkedHead.position > MAX_STEP_EVENTS) return false;
    for (const each of [replica.head, checkedHead]) if (!(await hasHistory(this.#ledger, pool, each))) return false;
    for await (const { facts } of this.#ledger.read(pool, checkedHead.position))
      if (facts.includes('"RemovalCompleted"')) return false;
    return true;
  }
}
