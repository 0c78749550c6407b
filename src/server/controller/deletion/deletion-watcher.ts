// Tells a pool's host that the pool which it has loaded was deleted, even if the name is already in use again.
import type { DeletionLog } from "../../../storage/deletions/deletion-log.ts";
import { DELETIONS_STREAM } from "../../../storage/ledger/ledger.ts";
import type { FaultRegistry } from "../resources/faults.ts";

export class DeletionWatcher {
  readonly #deletions: DeletionLog;
  readonly #faults: FaultRegistry;
  readonly #pool: string;
  /** The number of deletions of this name at the last `reset`. */
  #knownCount: number | undefined;

  constructor({ deletions, faults }: { deletions: DeletionLog; faults: FaultRegistry }, pool: string) {
    this.#deletions = deletions;
    this.#faults = faults;
    this.#pool = pool;
  }

  /** Whether a deletion has been recorded since the last `reset`. */
  get isDeleted(): boolean {
    const { length } = this.#deletions.listDeletions(this.#pool);
    return length > (this.#knownCount ?? length);
  }

  /** Call before each load of the pool. */
  reset(): void {
    this.#knownCount = this.#deletions.listDeletions(this.#pool).length;
  }

  async sync(): Promise<void> {
    this.#faults.reportReadError(DELETIONS_STREAM, await this.#deletions.syncUnlessCorrupt());
  }
}
