// Trims, redacts and deletes streams. Rows of `commits` are only overwritten: `sqlite-schema.ts` gives the reason.
import { prepareSelect } from "../../../platform/sqlite.ts";
import { isSameHead, LedgerConflictError } from "../ledger.ts";
import type { Commit, Head, Redaction, StoreTask } from "../ledger.ts";
import type { SqliteReader } from "./sqlite-reader.ts";
import { encodeEvents } from "../commit-row.ts";
import { redactInSteps } from "../row-scans.ts";
import type { RedactionTarget, Rewrite } from "../row-scans.ts";
import { takeStepRows } from "./sqlite-steps.ts";
import type { StepRunner } from "./sqlite-steps.ts";

/** The approximate size of a row without `events` and `facts`. */
const ROW_OVERHEAD_BYTES = 100;

type RowLocation = [id: number, isOld: number, last: number, eventsBytes: number, factsBytes: number];

function prepareStatements({ database }: StepRunner) {
  return {
    locateRows: prepareSelect<RowLocation>(
      database,
      `SELECT id, is_old, last, octet_length(events), coalesce(octet_length(facts), 0)
       FROM live_commits WHERE stream = ? AND last > ? AND last <= ? ORDER BY last`,
    ),
    // The integers 0 and 1 have the same size in a record.
    zeroRow: database.prepare(
      `UPDATE commits SET is_live = 0, events = CAST(zeroblob(octet_length(events)) AS TEXT),
         facts = iif(facts IS NULL, NULL, zeroblob(octet_length(facts))) WHERE rowid = ?`,
    ),
    overwriteEvents: database.prepare("UPDATE commits SET events = CAST(? AS TEXT) WHERE rowid = ?"),
    selectFacts: prepareSelect<[Uint8Array | null]>(
      database,
      "SELECT facts FROM live_commits WHERE stream = ? AND last = ?",
    ),
    insertRow: database.prepare(
      "INSERT INTO commits (stream, first, last, hash, events, facts) VALUES (?, ?, ?, ?, CAST(? AS TEXT), ?)",
    ),
    addDeadBytes: database.prepare("UPDATE compaction SET dead_bytes = dead_bytes + ?"),
    setStart: database.prepare("INSERT OR REPLACE INTO starts VALUES (?, ?, ?)"),
    deleteStart: database.prepare("DELETE FROM starts WHERE stream = ?"),
  };
}

/** The synchronous methods must be called inside a write transaction. */
export class SqliteRemoval {
  readonly #steps: StepRunner;
  readonly #reader: SqliteReader;
  readonly #statements: ReturnType<typeof prepareStatements>;

  constructor(steps: StepRunner, reader: SqliteReader) {
    this.#steps = steps;
    this.#reader = reader;
    this.#statements = prepareStatements(steps);
  }

  async trim(stream: string, start: Head, task: StoreTask): Promise<void> {
    await this.#runStep(task, () => this.#moveStart(stream, start));
    // The start is read in each step, because a restore may move it back.
    await this.#removeInSteps(start, task, () => this.#removeRows(stream, 0, this.#reader.readStart(stream).position));
  }

  /** Moves the start to the head first, so that no reader takes a partially deleted stream for a history. */
  async deleteStream(stream: string, task: StoreTask, expectedHead?: Head): Promise<void> {
    const head = await this.#runStep(task, () => {
      const current = this.#reader.readHead(stream);
      if (!isSameHead(current, expectedHead ?? current)) return undefined;
      this.#moveStart(stream, current);
      return current;
    });
    if (head === undefined) return;
    await this.#removeInSteps(head, task, () => {
      // A concurrent deletion has finished, so any rows are those of a new stream.
      if (head.position === 0 || !isSameHead(this.#reader.readStart(stream), head)) return undefined;
      const position = this.#removeRows(stream, 0, Infinity);
      if (this.#statements.locateRows.get(stream, 0, Infinity) !== undefined) return position;
      this.#statements.deleteStart.run(stream);
      return undefined;
    });
  }

  redact(stream: string, redaction: Redaction, task: StoreTask): Promise<void> {
    const target: RedactionTarget = {
      clock: this.#steps.clock,
      head: this.#reader.readHead(stream),
      readBatch: (after, maxRows) => this.#reader.readBatch(stream, after, maxRows),
      applyRewrites: (rewrites) =>
        this.#runStep(task, () => this.#applyRewrites(stream, rewrites, redaction.rewritePayloads)),
    };
    return redactInSteps(target, redaction, task);
  }

  trimAtOnce(stream: string, start: Head): void {
    this.#moveStart(stream, start);
    while (this.#removeRows(stream, 0, start.position) !== undefined);
  }

  /** Discards each commit that has an event after `position`, and the whole stream if `position` is before its start. */
  truncate(stream: string, position: number): void {
    const isBeforeStart = position < this.#reader.readStart(stream).position;
    if (isBeforeStart) this.#statements.deleteStart.run(stream);
    while (this.#removeRows(stream, isBeforeStart ? 0 : position, Infinity) !== undefined);
  }

  #runStep<Result>({ signal, recordedAt }: StoreTask, step: () => Result): Promise<Result> {
    return this.#steps.runStep(signal, () => {
      if (recordedAt !== undefined) this.#checkHistory(recordedAt.pool, recordedAt.head);
      return step();
    });
  }

  #moveStart(stream: string, start: Head): void {
    if (start.position <= this.#reader.readStart(stream).position) return;
    if (this.#statements.locateRows.get(stream, 0, Infinity) !== undefined) this.#checkHistory(stream, start);
    this.#statements.setStart.run(stream, start.position, start.hash);
  }

  /** Throws if a restore has replaced the history that ends at `head`. */
  #checkHistory(stream: string, head: Head): void {
    const start = this.#reader.readStart(stream);
    if (head.position < start.position || isSameHead(head, start)) return;
    if (this.#reader.readHashAt(stream, head.position) !== head.hash) throw new LedgerConflictError(stream, head);
  }

  /** `step` returns the last position that it has removed, or undefined when it is done. */
  async #removeInSteps(end: Head, task: StoreTask, step: () => number | undefined): Promise<void> {
    for (let first: number | undefined; ;) {
      const position = await this.#runStep(task, step);
      if (position === undefined) return;
      first ??= position;
      if (position < end.position) task.onProgress?.((position - first) / (end.position - first));
    }
  }

  /** Removes the first rows that end in (`after`, `last`]. Returns the last removed position, or undefined for none. */
  #removeRows(stream: string, after: number, last: number): number | undefined {
    const rows = takeStepRows(
      this.#statements.locateRows.iterate(stream, after, last),
      ([, , , eventsBytes, factsBytes]) => eventsBytes + factsBytes,
    );
    for (const row of rows) this.#removeRow(row);
    return rows.at(-1)?.[2];
  }

  #removeRow([id, isOld, , eventsBytes, factsBytes]: RowLocation): void {
    // The compaction frees every page of that table, and with them the copies that a deletion leaves.
    if (isOld) return this.#steps.database.exec(`DELETE FROM old_commits WHERE rowid = ${id}`);
    this.#statements.zeroRow.run(id);
    this.#statements.addDeadBytes.run(eventsBytes + factsBytes + ROW_OVERHEAD_BYTES);
  }

  #applyRewrites(stream: string, rewrites: readonly Rewrite[], rewritePayloads: Redaction["rewritePayloads"]): void {
    for (const { original, payloads: planned } of rewrites) {
      const [current] = this.#reader.readBatch(stream, original.previous.position, 1).commits;
      if (current?.hash !== original.hash) continue;
      // A concurrent redaction may have changed the commit since it was read.
      const isUnchanged = current.payloads.every((stored, index) => stored === original.payloads[index]);
      const payloads = isUnchanged ? planned : rewritePayloads(current);
      if (payloads !== undefined) this.#replaceEvents(stream, { ...current, payloads });
    }
  }

  /** Pads the new `events` to the size of the old. Moves the row if they are longer, as a digest can be. */
  #replaceEvents(stream: string, commit: Commit): void {
    const { previous, position, hash } = commit;
    const row = this.#statements.locateRows.get(stream, position - 1, position)!;
    const [id, isOld, , eventsBytes] = row;
    const events = encodeEvents(commit);
    if (!isOld && events.length <= eventsBytes) {
      const padded = Buffer.alloc(eventsBytes, " ");
      padded.set(events);
      this.#statements.overwriteEvents.run(padded, id);
      this.#statements.addDeadBytes.run(eventsBytes - events.length);
      return;
    }
    const [facts] = this.#statements.selectFacts.get(stream, position)!;
    this.#removeRow(row);
    this.#statements.insertRow.run(stream, previous.position + 1, position, hash, events, facts);
  }
}
