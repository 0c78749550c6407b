import { RankedList } from "../src/platform/collections/ranked-list.ts";
import { isWaiting } from "./executions.ts";
import type { Execution } from "./executions.ts";
import type { History, HistoryTable } from "./history.ts";
import { assertDefined } from "./invariant.ts";
import { joinKey } from "./tables.ts";

/** An execution that resumes from its own state does not reread earlier data, so it would miss the submit's changes. */
function isJoinable({ status, hasWrittenState }: Execution): boolean {
  return isWaiting(status) && !hasWrittenState;
}

/** Finds the waiting execution that a submit with a `dedupeKey` joins. */
export class DedupeIndex {
  /** Maps a joined submit's id to the execution that it joined, so that a retry gets the same result. */
  readonly joined: HistoryTable<string>;
  /** A key has several executions if one was requeued while its successor was waiting. */
  readonly #waiting = new Map<string, RankedList<Execution>>();

  constructor(history: History) {
    this.joined = history.createTable("joined");
  }

  findWaiting(tenantId: string, dedupeKey: string | undefined): Execution | undefined {
    return dedupeKey === undefined ? undefined : this.#waiting.get(joinKey(tenantId, dedupeKey))?.first();
  }

  addToIndex(execution: Execution): void {
    if (execution.dedupeKey === undefined || !isJoinable(execution)) return;
    const key = joinKey(execution.tenantId, execution.dedupeKey);
    this.#waiting.getOrInsertComputed(key, () => new RankedList((a, b) => a.position - b.position)).add(execution);
  }

  removeFromIndex(execution: Execution): void {
    if (execution.dedupeKey === undefined || !isJoinable(execution)) return;
    const key = joinKey(execution.tenantId, execution.dedupeKey);
    const waiting = assertDefined(this.#waiting.get(key), "dedupe entry", execution);
    waiting.delete(execution);
    if (waiting.size === 0) this.#waiting.delete(key);
  }
}
