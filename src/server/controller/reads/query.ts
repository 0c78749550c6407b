// A read. It runs on the state at the time that it is dispatched, and its result is sent after that commit is durable.
import type { PoolState } from "../../../../projections/pool-state.ts";
import type { Replica } from "../../../storage/checkpoints/replica.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { MAX_PAGE_SCAN_MS } from "../../../protocol/limits.ts";
import { ContentNeeded } from "../../../domain/history.ts";
import { PageBuilder } from "../../../domain/queries/page.ts";
import type { ScanResult } from "../../../domain/queries/page.ts";
import type { MaintenanceRunner } from "../maintenance/runner.ts";
import type { CheckpointWaiters } from "./checkpoint-waiters.ts";
import type { LongPolls } from "./long-polls.ts";

export interface QueryContext {
  readonly pool: string;
  readonly state: PoolState;
  readonly now: number;
  readonly maxPageBytes: number;
  readonly replica: Replica;
  readonly longPolls: LongPolls;
  readonly checkpointWaiters: Pick<CheckpointWaiters, "waitFor">;
  readonly maintenance: MaintenanceRunner;
}

export class Query {
  /** Returns the result, or a `PendingResult`. */
  readonly run: (context: QueryContext) => unknown;

  constructor(run: Query["run"]) {
    this.run = run;
  }

  /** Returns this query, delayed until the checkpoint store includes the event at `position`. */
  afterCheckpoint(position: number): Query {
    return new Query((context) =>
      context.replica.store.head.position < position ? context.checkpointWaiters.waitFor(position) : this.run(context),
    );
  }
}

/** Without `result`, the query runs again when the dispatcher next serves its sender. */
export type Resume = (result?: unknown) => void;

/** Returned by a query that has to wait. */
export class PendingResult {
  /** The memory that the wait retains, excluding its message. */
  readonly bytes: number;
  readonly start: (resume: Resume) => void;

  constructor(bytes: number, start: PendingResult["start"]) {
    this.bytes = bytes;
    this.start = start;
  }
}

const YIELD = new PendingResult(0, (resume) => resume());

/** A query that lets other requests run at each `yield` of `start`, and is then resumed with the current time. */
export function queryInSteps(start: (context: QueryContext) => Generator<void, unknown, number>): Query {
  let steps: Generator<void, unknown, number> | undefined;
  return new Query((context) => {
    const { done, value } = (steps ??= start(context)).next(context.now);
    return done ? value : YIELD;
  });
}

/** A page whose content takes longer to read from the ledger ends early, so that its request does not time out. */
const MAX_PAGE_READ_MS = 500;

interface Paging {
  readonly after?: string | null | undefined;
  readonly limit?: number | undefined;
  readonly maxScanMs?: number | undefined;
}

/** A scan that passes many rows without a match yields, and continues when the query runs again. */
export function queryStoredPage(
  { after, limit, maxScanMs = MAX_PAGE_SCAN_MS }: Paging,
  scan: (context: QueryContext, after: Paging["after"]) => Iterable<ScanResult> | Rejection,
): Query {
  let page: PageBuilder | undefined;
  let firstReadAt: number | undefined;
  let startedAt: number | undefined;
  return new Query((context) => {
    page ??= new PageBuilder(limit, context.maxPageBytes);
    const entries = scan(context, page.scannedThrough ?? after);
    if (entries instanceof Rejection) return entries;
    startedAt ??= context.now;
    const result = page.fill(entries) ?? (context.now - startedAt < maxScanMs ? YIELD : page.finishScan());
    if (!(result instanceof ContentNeeded)) return result;
    firstReadAt ??= context.now;
    return page.size > 0 && context.now - firstReadAt >= MAX_PAGE_READ_MS ? page.finishEarly() : result;
  });
}
