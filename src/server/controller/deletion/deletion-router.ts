// The requests to one pool that its deletions decide, and that therefore do not reach its loop.
import { rejectUnlessCreatingPool } from "../requests/missing-pool.ts";
import type { RequestBatch } from "../requests/request-batch.ts";
import {
  answerDeletionCommand,
  listDeletionCommands,
  rejectForDeletedPool,
  tryRejectFormerProcess,
} from "./deletion-requests.ts";
import type { DeletionTarget } from "./deletion-requests.ts";

export interface DeletionRouterOptions extends Omit<DeletionTarget, "epoch"> {
  /** The term of this controller, if it leads the pool. */
  readonly getEpoch: () => string | undefined;
}

export class DeletionRouter {
  readonly #options: DeletionRouterOptions;

  constructor(options: DeletionRouterOptions) {
    this.#options = options;
  }

  /** Returns false if the batch has none. Otherwise calls `onRemainder` afterwards, if it has other commands too. */
  tryAnswerCommands(requestBatch: RequestBatch, onRemainder: () => void): boolean {
    const commands = listDeletionCommands(requestBatch);
    if (commands.length === 0) return false;
    const hasRemainder = commands.length < requestBatch.commands.length;
    const target = { ...this.#options, epoch: this.#options.getEpoch() };
    requestBatch.pin();
    void Promise.all(commands.map((command) => answerDeletionCommand(target, command))).then(
      () => hasRemainder && onRemainder(),
    );
    return true;
  }

  /** For the leader of the pool whose ledger has `ledgerId`. */
  tryRejectFormerProcess(requestBatch: RequestBatch, ledgerId: string): boolean {
    const { context, pool } = this.#options;
    return tryRejectFormerProcess(requestBatch, context.deletions.listDeletions(pool), ledgerId);
  }

  /** Returns false unless a deletion is unfinished. */
  tryRejectDuringDeletion(requestBatch: RequestBatch): boolean {
    const { context, pool } = this.#options;
    const deletion = context.deletions.findUnfinished(pool);
    if (deletion !== undefined) rejectForDeletedPool(requestBatch, deletion);
    return deletion !== undefined;
  }

  /** For a pool that has no ledger. Returns false if the batch may create the pool, as far as deletions decide that. */
  tryAnswerForMissingPool(requestBatch: RequestBatch): boolean {
    const { context, pool } = this.#options;
    const rejectRemainder = (): void => void rejectUnlessCreatingPool(context.runtime, pool, [requestBatch]);
    if (this.tryAnswerCommands(requestBatch, rejectRemainder)) return true;
    const deletion = context.deletions.listDeletions(pool).at(-1);
    // A process that is restarted automatically must not create a deleted pool again.
    if (deletion === undefined || requestBatch.commands.some(({ request }) => request.op === "configure")) return false;
    rejectForDeletedPool(requestBatch, deletion);
    return true;
  }
}
