// Commands that the controller itself issues from outside the loop, and whose commit it awaits.
import type { CommandContext } from "../../../domain/commands/command-context.ts";
import { toError } from "../../../protocol/errors.ts";
import { CONTROLLER_ACTOR } from "../commit/pending-commit.ts";
import type { PendingCommit } from "../commit/pending-commit.ts";
import { NOT_LEADER } from "../requests/dispatcher.ts";

interface InternalCommand {
  readonly decide: (context: CommandContext) => void;
  readonly resolve: () => void;
  readonly reject: (error: unknown) => void;
}

export class InternalCommands {
  readonly #queued: InternalCommand[] = [];
  /** Those in the pending commit. */
  readonly #decided: InternalCommand[] = [];
  readonly #appending = new Set<InternalCommand>();
  #isClosed = false;

  get hasQueued(): boolean {
    return this.#queued.length > 0;
  }

  get hasDecided(): boolean {
    return this.#decided.length > 0;
  }

  add<Result>(decide: (context: CommandContext) => Result): Promise<Result> {
    if (this.#isClosed) return Promise.reject(toError(NOT_LEADER));
    let result: Result;
    return new Promise((resolve, reject) =>
      this.#queued.push({ decide: (context) => (result = decide(context)), resolve: () => resolve(result), reject }),
    );
  }

  fillCommit(commit: PendingCommit): void {
    while (this.hasQueued && commit.hasSpace) {
      const command = this.#queued.shift()!;
      this.#decided.push(command);
      commit.setActor(CONTROLLER_ACTOR, undefined);
      command.decide(commit);
    }
  }

  /** Resolves the commands of the pending commit once `append` has succeeded. */
  resolveAfter(append: Promise<void>): void {
    for (const command of this.#decided.splice(0)) {
      this.#appending.add(command);
      // An append's error ends the loop, which reports it and calls `close`.
      append.then(
        () => this.#appending.delete(command) && command.resolve(),
        () => {},
      );
    }
  }

  close(): void {
    this.#isClosed = true;
    for (const { reject } of [...this.#appending, ...this.#decided, ...this.#queued]) reject(toError(NOT_LEADER));
  }
}
