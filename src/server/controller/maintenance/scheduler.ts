// The part of maintenance that all pools of one controller share.
import type { PendingRemoval } from "../../../../projections/retention.ts";
import type { Clock } from "../../../platform/clock.ts";
import { Semaphore } from "../../../platform/semaphore.ts";
import type { MaintenanceContext } from "./context.ts";
import { Purger } from "./purger.ts";

/** More than one, so that a long job does not delay every other pool's. */
const MAX_CONCURRENT_JOBS = 2;

/**
 * Handles the copies that are outside the ledger's store. It must be idempotent. The removals stay pending until it has
 * resolved, and it is called again after a backoff if it rejects.
 */
export type RemovalHook = (context: MaintenanceContext, removals: readonly PendingRemoval[]) => Promise<void>;

export class MaintenanceScheduler {
  readonly slots = new Semaphore(MAX_CONCURRENT_JOBS);
  readonly purger: Purger;
  /** They run in order, before the store calls. No hook occupies a slot. */
  readonly preRemovalHooks: RemovalHook[] = [];
  /** They run in order, after the store calls and before the purge. */
  readonly removalHooks: RemovalHook[] = [];
  readonly #lastJobs = new Map<string, Promise<void>>();

  constructor(clock: Clock) {
    this.purger = new Purger(clock);
  }

  /** Starts `job` after the pool's previous one, which may belong to an earlier term. `job` must not reject. */
  startJob(pool: string, job: () => Promise<void>): void {
    const ended = this.waitForJobs(pool).then(job);
    this.#lastJobs.set(pool, ended);
    void ended.then(() => this.#lastJobs.get(pool) === ended && this.#lastJobs.delete(pool));
  }

  /** Once the pool's term has ended, this resolves when its maintenance makes no further store call. */
  async waitForJobs(pool: string): Promise<void> {
    await this.#lastJobs.get(pool);
  }
}
