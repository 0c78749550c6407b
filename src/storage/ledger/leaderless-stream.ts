// One process's replica of a stream that has no leader: any controller or command appends to it conditionally, and
// decides again after a conflict.
import type { z } from "zod";
import type { Actor } from "../../events/envelope.ts";
import type { Runtime } from "../../platform/runtime.ts";
import { decodeUntypedCommit, verifyCommit } from "./chain.ts";
import type { UntypedEvent } from "./chain.ts";
import { CommitBuilder } from "./commit-builder.ts";
import { isSameHead, LedgerConflictError, LedgerError } from "./ledger.ts";
import type { Head, Ledger } from "./ledger.ts";
import { hasHistory } from "./lookups.ts";

export interface RecordMetadata extends Head {
  readonly at: string;
  readonly actor: Actor;
}

/** The fold of such a stream. */
export interface RecordTable<Event> {
  readonly head: Head;
  applyEvent(event: Event, metadata: RecordMetadata): void;
}

export interface StreamDefinition<Event> {
  readonly name: string;
  readonly schema: z.ZodType<Event>;
}

/** Yields the events that follow `after`. Throws a `LedgerError` at the first one that is corrupt or unknown. */
export async function* readRecords<Event>(
  ledger: Ledger,
  { name, schema }: StreamDefinition<Event>,
  after: Head,
): AsyncGenerator<[Event, RecordMetadata]> {
  let previous = after;
  for await (const commit of ledger.read(name, after.position)) {
    verifyCommit(commit, previous);
    previous = commit;
    for (const stored of decodeUntypedCommit(commit)) {
      const event = schema.safeParse(stored).data;
      if (event === undefined) {
        throw new LedgerError(
          "ledger_unsupported",
          `event ${stored.position} of ${name} was written by a newer release of Leasehold; upgrade to read it`,
        );
      }
      const { position, hash, at, actor } = stored;
      if (position > after.position) yield [event, { position, hash, at: new Date(at).toISOString(), actor }];
    }
  }
}

export class LeaderlessStream<Event extends UntypedEvent, Table extends RecordTable<Event>> {
  readonly #ledger: Ledger;
  readonly #definition: StreamDefinition<Event>;
  readonly #createTable: () => Table;
  readonly #runtime: Pick<Runtime, "clock" | "random">;
  #table: Table;
  #syncedAt = -Infinity;
  #startedReadCount = 0;
  #lastCompletedRead = 0;
  #pendingSync: Promise<void> | undefined;
  #lastAppend: Promise<unknown> = Promise.resolve();

  constructor(
    ledger: Ledger,
    definition: StreamDefinition<Event>,
    createTable: () => Table,
    runtime: Pick<Runtime, "clock" | "random">,
  ) {
    this.#ledger = ledger;
    this.#definition = definition;
    this.#createTable = createTable;
    this.#runtime = runtime;
    this.#table = createTable();
  }

  get table(): Table {
    return this.#table;
  }

  /** The table reflects every append that finished at least this long ago. */
  get stalenessMs(): number {
    return this.#runtime.clock.monotonicMs() - this.#syncedAt;
  }

  /** Resolves once the table reflects every append that finished before the call. Concurrent calls share reads. */
  async sync(): Promise<void> {
    const startedReadCount = this.#startedReadCount;
    while (this.#lastCompletedRead <= startedReadCount) {
      await (this.#pendingSync ??= this.#readNewEvents().finally(() => (this.#pendingSync = undefined)));
    }
  }

  /** Appends the event that `decide` returns for the current table, if any. `decide` runs again after a conflict. */
  appendEvent(actor: Actor, decide: (table: Table) => Event | undefined): Promise<void> {
    // Serialized, or n concurrent appends of one process would cause n² conflicts.
    const appended = this.#lastAppend.then(() => this.#appendWithRetry(actor, decide));
    this.#lastAppend = appended.catch(() => {});
    return appended;
  }

  async #appendWithRetry(actor: Actor, decide: (table: Table) => Event | undefined): Promise<void> {
    const { clock, random } = this.#runtime;
    for (;;) {
      await this.sync();
      const event = decide(this.#table);
      if (event === undefined) return;
      const builder = new CommitBuilder<Event>(this.#table.head, clock.wallMs(), random);
      builder.add(event, random.id(), actor);
      try {
        await this.#ledger.append(this.#definition.name, builder.seal());
        return await this.sync();
      } catch (error) {
        if (!(error instanceof LedgerConflictError)) throw error;
      }
    }
  }

  async #readNewEvents(): Promise<void> {
    const [ledger, { name }, { head }] = [this.#ledger, this.#definition, this.#table];
    const [readNumber, startedAt] = [++this.#startedReadCount, this.#runtime.clock.monotonicMs()];
    if (!isSameHead(await ledger.readHead(name), head)) {
      // A replaced ledger is folded into a new table, so that no request sees a partial one.
      const table = (await hasHistory(ledger, name, head)) ? this.#table : this.#createTable();
      for await (const [event, metadata] of readRecords(ledger, this.#definition, table.head)) {
        table.applyEvent(event, metadata);
      }
      this.#table = table;
    }
    [this.#lastCompletedRead, this.#syncedAt] = [readNumber, startedAt];
  }
}
