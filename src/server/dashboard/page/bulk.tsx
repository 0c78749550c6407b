// Cancels or retries every execution that matches a filter. The matches are listed before the confirmation, so that the
// count in the dialog is exactly what the action applies to.
import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { WorkFilter } from "../types.ts";
import { ApiError, postJson } from "./api.ts";
import { FilterSummary } from "./components.tsx";
import type { Action, ActionRun } from "./dialog.tsx";
import { formatCount, formatQuantity } from "./format.ts";
import { fetchSnapshot } from "./snapshot.ts";
import { useViewContext } from "./view-context.ts";

const BATCH_SIZE = 250;
/** Above this count, the remaining matches are listed while the action runs. */
const MAX_COUNTED = 5_000;
const LIST_TIMEOUT_MS = 10_000;

const CANCEL = { operation: "cancel", label: "Cancel", result: "cancelled" } as const;
const RETRY = { operation: "retry", label: "Retry", result: "retried" } as const;
type BulkKind = typeof CANCEL | typeof RETRY;
const KINDS_BY_STATUS = new Map<string | undefined, BulkKind>([
  ...["queued", "scheduled", "held", "waiting"].map((status) => [status, CANCEL] as const),
  ...["failed", "cancelled"].map((status) => [status, RETRY] as const),
]);

type Reply = { ok: true; result: string } | { ok: false; error: { message: string } };

/** It keeps its state after an error, so that a second submit of the dialog continues it. */
class BulkJob {
  /** The requests for the matches that are listed and have no result yet. */
  pending: object[] = [];
  /** The requests that got an error. They are set aside, so that they do not block the others. */
  failed: object[] = [];
  firstErrorMessage: string | undefined;
  /** The cursor of the matches that are not listed yet. Null if there are none. */
  next: string | null | undefined;
  changedCount = 0;
  skippedCount = 0;
  readonly #pool: string;
  readonly #kind: BulkKind;
  readonly #filter: WorkFilter;

  constructor(pool: string, kind: BulkKind, filter: WorkFilter) {
    this.#pool = pool;
    this.#kind = kind;
    this.#filter = filter;
  }

  /** Lists up to `MAX_COUNTED` matches before any is changed, because a page after a change waits for a checkpoint. */
  async listMatches(signal: AbortSignal, onProgress?: (count: number) => void): Promise<void> {
    while (this.next !== null && this.pending.length < MAX_COUNTED && !signal.aborted) {
      onProgress?.(this.pending.length);
      // Newest first, so that no later submit is included.
      const query = { ...this.#filter, order: "newest", limit: 2 * BATCH_SIZE, after: this.next } as const;
      const { executions } = await fetchSnapshot(
        this.#pool,
        ["executions"],
        query,
        AbortSignal.timeout(LIST_TIMEOUT_MS),
      );
      for (const { tenantId, executionId, run } of executions.entries)
        this.pending.push({ tenantId, executionId, run: this.#kind === RETRY ? run : undefined, actor: "dashboard" });
      this.next = executions.next;
    }
    this.pending.reverse();
  }

  async sendBatch(): Promise<void> {
    const batch = this.pending.slice(0, BATCH_SIZE);
    const replies = await postJson<Reply[]>(`v1/pools/${this.#pool}/${this.#kind.operation}`, batch);
    this.pending.splice(0, batch.length);
    for (const [index, reply] of replies.entries()) {
      if (reply.ok) this[reply.result === this.#kind.result ? "changedCount" : "skippedCount"] += 1;
      else {
        this.failed.push(batch[index]!);
        this.firstErrorMessage ??= reply.error.message;
      }
    }
  }

  requeueFailed(): void {
    [this.pending, this.failed, this.firstErrorMessage] = [[...this.pending, ...this.failed], [], undefined];
  }

  formatTotals(): string {
    const skipped = this.skippedCount === 0 ? "" : `; ${formatCount(this.skippedCount)} had changed status meanwhile`;
    const failed = this.failed.length === 0 ? "" : `; ${formatCount(this.failed.length)} got an error`;
    return `${formatQuantity(this.changedCount, "execution")} ${this.#kind.result}${skipped}${failed}`;
  }
}

async function runJob(job: BulkJob, total: number | undefined, { signal, setProgress }: ActionRun): Promise<string> {
  job.requeueFailed();
  try {
    while (job.pending.length > 0 || job.next !== null) {
      if (signal.aborted) return `Stopped: ${job.formatTotals()}.`;
      setProgress(
        <>
          <progress max={total} value={total && job.changedCount + job.skippedCount + job.failed.length} />
          {job.formatTotals()}. Closing this stops it.
        </>,
      );
      await (job.pending.length > 0 ? job.sendBatch() : job.listMatches(signal));
    }
    if (job.firstErrorMessage !== undefined) throw new Error(job.firstErrorMessage);
  } catch (error) {
    const message = `${(error as Error).message} (so far, ${job.formatTotals()})`;
    throw error instanceof ApiError ? new ApiError(error.status, message) : new Error(message);
  }
  return `${job.formatTotals()}.`;
}

function createAction(job: BulkJob, { label }: BulkKind, filter: WorkFilter): Action {
  const total = job.next === null ? job.pending.length : undefined;
  const matches = formatQuantity(job.pending.length, `${filter.status} execution`);
  return {
    title: `${label} ${total === undefined ? "at least " : ""}${matches}?`,
    verb: `${label} ${total === undefined ? "all" : formatCount(total)}`,
    isDangerous: true,
    subject: <FilterSummary filter={filter} />,
    body: (
      <p>
        {total === undefined && "The count stopped there, and this applies to all further matches too. "}
        {filter.status === "waiting" && "Their unfinished descendants are cancelled too. "}
        Work that is submitted from now on is not affected. If you stop partway, the changes so far remain.
      </p>
    ),
    run: (run) => runJob(job, total, run),
  };
}

/** Give it another `key` when `filter` changes. */
export function BulkButton({ filter }: { filter: WorkFilter }): JSX.Element | null {
  const { pool, at, confirm } = useViewContext();
  const [state, setState] = useState<{ count?: number; problem?: string }>({});
  const [unmounted] = useState(() => new AbortController());
  useEffect(() => () => unmounted.abort(), []);
  const kind = KINDS_BY_STATUS.get(filter.status);
  if (kind === undefined || at !== undefined) return null;

  const isCounting = state.count !== undefined;
  const countMatches = async (): Promise<void> => {
    const job = new BulkJob(pool, kind, filter);
    await job.listMatches(unmounted.signal, (count) => setState({ count }));
    if (unmounted.signal.aborted) return;
    setState(job.pending.length === 0 ? { problem: "Nothing matches." } : {});
    if (job.pending.length > 0) confirm(createAction(job, kind, filter));
  };
  return (
    <>
      <span class="note-inline" role="status">
        {state.problem}
      </span>
      <button
        aria-disabled={isCounting}
        onClick={() =>
          isCounting ||
          void countMatches().catch(({ message }: Error) => setState({ problem: `Could not count: ${message}` }))
        }
      >
        {isCounting ? `Counting… ${formatCount(state.count!)}` : `${kind.label} all ${filter.status}…`}
      </button>
    </>
  );
}
