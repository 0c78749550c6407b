// One ledger. Checks each event as it is appended, and keeps the indexes that the other checks query.
import { foldEvent } from "../../../projections/fold.ts";
import { NO_POOL_KEY } from "../../../projections/queue.ts";
import { PoolState } from "../../../projections/pool-state.ts";
import { Checker } from "../../../src/audit/checker/checker.ts";
import { ViolationError } from "../../../src/audit/checker/violation.ts";
import type { Rule } from "../../../src/audit/checker/violation.ts";
import type { EventData, EventType } from "../../../src/events/catalog.ts";
import { decodeCommit } from "../../../src/storage/ledger/chain.ts";
import type { LedgerEvent } from "../../../src/storage/ledger/chain.ts";
import { EMPTY_HEAD } from "../../../src/storage/ledger/ledger.ts";
import type { Commit } from "../../../src/storage/ledger/ledger.ts";
import { StoredStreams } from "../environment/stored-streams.ts";
import { START_TIME_MS } from "../environment/simulator.ts";
import type { Guarantee, Simulator } from "../environment/simulator.ts";

const GUARANTEES: Record<Rule, Guarantee> = {
  chain: "replayable",
  head: "replayable",
  restored: "replayable",
  trimmed: "replayable",
  snapshot: "replayable",
  retention: "replayable",
  erasure: "isolated",
  time: "replayable",
  "one-lease": "isolated",
  "tokens-rise": "one outcome",
  "no-stale-write": "one outcome",
  "one-outcome": "one outcome",
  "one-ending": "one outcome",
  logs: "one outcome",
  "one-tick": "one outcome",
  "fan-in": "one outcome",
  "fair-turns": "fair",
  routing: "fair",
};

/** Any other event type may change the order that a `queue` reply reported. */
const ORDER_PRESERVING_TYPES = new Set<EventType>([
  "ControllerElected",
  "MemberRegistered",
  "MemberResumed",
  "MemberFreed",
  "StateWritten",
  "ProgressReported",
  "LogWritten",
  "LeaseExtended",
]);

export type Ending = LedgerEvent<"LeaseReleased" | "LeaseExpired" | "LeaseLost">;

export interface RecordedLease {
  readonly grant: EventData<"InterruptRequested">;
  /** `sequence` and `name` of each state write. */
  readonly writes: Set<string>;
  readonly grantedAt: number;
  /** The time of its grant, or of its holder's last event. */
  lastCallAt: number;
  /** For a lease that is open in a backup: from the backup's last event to its restore. */
  restoredGap?: { readonly from: number; readonly to: number };
  ending?: Ending;
}

/** Called for each new event, and not for those that a backup copies. */
export type AppendListener = (history: History, event: LedgerEvent) => void;

interface Ref {
  readonly tenantId: string;
  readonly executionId: string | null;
}

export function getExecutionKey({ tenantId, executionId }: Ref): string {
  return `${tenantId}/${executionId}`;
}

export class History {
  readonly commits: Commit[] = [];
  readonly events: LedgerEvent[] = [];
  readonly stored = new StoredStreams(this.commits);
  /** A replay from the first event, which no checkpoint, failed append or takeover has touched. */
  readonly state = new PoolState();
  readonly leases = new Map<number, RecordedLease>();
  /** Execution key to the outcome of each run. */
  readonly outcomes = new Map<string, { readonly status: string; readonly payload: string | undefined }[]>();
  /** Execution key to the payload of its submit. */
  readonly inputs = new Map<string, string | undefined>();
  /** Controller id to the election time of its successor. */
  readonly deposedAt = new Map<string, number>();
  /** The execution that a `queue` reply reported as next. Cleared by any event that may change the order. */
  expectedNextGrant: string | undefined;
  /** Source to its last submitted row. Undefined in a backup, which may have lost rows. */
  #lastRows: Map<string, number> | undefined = new Map();
  /** Bounds on pool time minus simulator time in the current term. */
  #offsetMs = { min: -Infinity, max: Infinity };
  #lastDecidedAt = 0;
  readonly #simulator: Simulator;
  readonly #checker = new Checker(new Map());
  readonly #listeners: readonly AppendListener[];

  constructor(simulator: Simulator, listeners: readonly AppendListener[]) {
    this.#simulator = simulator;
    this.#listeners = listeners;
  }

  createBackup(commitCount: number): History {
    const copy = new History(this.#simulator, this.#listeners);
    copy.#lastRows = undefined;
    for (const commit of this.commits.slice(0, commitCount)) copy.append(commit, undefined);
    copy.stored.restoreFrom(this.stored, commitCount);
    const restoredGap = { from: copy.state.progress.at, to: START_TIME_MS + this.#simulator.now };
    for (const { token } of copy.state.leases.listLeases()) copy.leases.get(token)!.restoredGap = restoredGap;
    return copy;
  }

  /** Whether this ledger records a reason why content of the tenant may be gone. */
  mayLackContent(tenantId: string): boolean {
    const { lastTrim, lastExpiry } = this.state.retention.current;
    return (lastTrim ?? lastExpiry ?? this.state.tenantErasures.table.get(tenantId)) !== undefined;
  }

  /** Whether the state at any position from `firstPosition` on satisfies the predicate. It replays the whole history. */
  hasStateSince(firstPosition: number, predicate: (state: PoolState) => boolean): boolean {
    const state = new PoolState();
    return this.events.some((event) => {
      foldEvent(state, event, event);
      return event.position >= firstPosition && predicate(state);
    });
  }

  /** `decidedAt` is when the controller built the commit. It is undefined for a commit that a backup copies. */
  append(commit: Commit, decidedAt: number | undefined): void {
    const simulator = this.#simulator;
    this.commits.push(commit);
    try {
      for (const event of decodeCommit(commit, this.events.at(-1) ?? EMPTY_HEAD)) {
        const { type, data, position, at } = event;
        if (decidedAt !== undefined) {
          simulator.trace?.(
            "ledger",
            `${position} ${type} ${(JSON.stringify(data) + (event.payload ?? "")).replaceAll('"', "")}`,
          );
          simulator.count(`event: ${type}`);
          this.#checkTime(type, at - decidedAt, decidedAt - this.#lastDecidedAt);
        }
        this.events.push(event);
        this.#checker.check(event);
        this.#recordEvent(event);
        if (decidedAt !== undefined) for (const listener of this.#listeners) listener(this, event);
        foldEvent(this.state, event, event);
      }
      this.#lastDecidedAt = decidedAt ?? this.#lastDecidedAt;
    } catch (error) {
      if (error instanceof ViolationError) simulator.fail(GUARANTEES[error.rule], error.message);
      else simulator.fail("replayable", `the ledger cannot be replayed: ${String(error)}`);
    }
  }

  /**
   * Within a term, pool time advances at the rate of simulator time, even if the wall clock jumps. An event may have
   * been decided up to `sinceLastMs` before its commit was built, during the append of the previous commit.
   */
  #checkTime(type: EventType, offsetMs: number, sinceLastMs: number): void {
    if (type === "PoolCreated" || type === "LedgerRestored" || type === "ControllerElected")
      this.#offsetMs = { min: offsetMs, max: offsetMs };
    const min = Math.max(this.#offsetMs.min, offsetMs);
    const max = Math.min(this.#offsetMs.max, offsetMs + sinceLastMs);
    this.#offsetMs = { min, max };
    if (min - max > 2) this.#simulator.fail("one outcome", `the pool's time has jumped by ${Math.round(min - max)} ms`);
  }

  #recordEvent(event: LedgerEvent): void {
    const { type, data, at, payload } = event;
    const { expectedNextGrant } = this;
    const isCall =
      type === "StateWritten" || type === "ProgressReported" || (type === "LeaseExtended" && !data.isGrace);
    if (isCall) this.leases.get(data.token)!.lastCallAt = at;
    const isNeutralRelease =
      type === "LeaseReleased" && data.status !== "queued" && !this.state.queue.rings.isFairShare;
    const hasOneRing = this.state.queue.rings.routingTables.get(NO_POOL_KEY)?.memberRings.size === 1;
    if (!hasOneRing || (!ORDER_PRESERVING_TYPES.has(type) && !isNeutralRelease)) this.expectedNextGrant = undefined;
    switch (type) {
      case "ControllerElected": {
        const previousId = this.state.settings.election?.controllerId;
        if (previousId !== undefined) this.deposedAt.set(previousId, this.#simulator.now);
        return void this.deposedAt.delete(data.controllerId);
      }
      case "LeaseGranted":
        if (expectedNextGrant !== undefined && hasOneRing) this.#checkExpectedGrant(expectedNextGrant, data);
        return void this.leases.set(data.token, { grant: data, writes: new Set(), grantedAt: at, lastCallAt: at });
      case "ContainerAssigned":
      case "ContainerReclaimed":
        return void this.leases.set(data.token, { grant: data, writes: new Set(), grantedAt: at, lastCallAt: at });
      case "TenantErased":
        for (const key of this.#lastRows?.keys() ?? [])
          if (key.startsWith(`${data.tenantId}/`)) this.#lastRows!.delete(key);
        return;
      case "TenantThrottled":
        return data.isOverBudget && this.#simulator.count("check: a tenant reached its memory limit");
      case "ExecutionQueued":
        this.inputs.set(getExecutionKey(data), payload);
        return this.#recordRow(data, payload);
      case "ExecutionCancelled":
        return this.#recordOutcome(data, "cancelled", undefined);
      case "StateWritten":
        return this.#recordWrite(data, payload);
      case "LeaseReleased":
      case "LeaseExpired":
      case "LeaseLost":
        this.leases.get(data.token)!.ending = event;
        return this.#recordOutcome(data, data.status, payload);
      default:
        return;
    }
  }

  #checkExpectedGrant(expectedNextGrant: string, grant: Ref): void {
    if (this.state.executions.get(grant.tenantId, grant.executionId!)!.poolKey !== undefined) return;
    this.#simulator.count("check: a grant matched the reported order");
    if (getExecutionKey(grant) !== expectedNextGrant)
      this.#simulator.fail(
        "fair",
        `${expectedNextGrant} was reported as next, but ${getExecutionKey(grant)} got the lease`,
      );
  }

  #recordOutcome(ref: Ref, status: string | null, payload: string | undefined): void {
    if (status !== "completed" && status !== "failed" && status !== "cancelled") return;
    this.outcomes.set(getExecutionKey(ref), [...(this.outcomes.get(getExecutionKey(ref)) ?? []), { status, payload }]);
  }

  /** The simulated work includes its lease token in each value. */
  #recordWrite({ token, sequence, name }: EventData<"StateWritten">, payload: string | undefined): void {
    if (sequence === 0) return;
    const { writes } = this.leases.get(token)!;
    if (writes.has(`${sequence} ${name}`))
      this.#simulator.fail("one outcome", `write ${sequence} of lease ${token} is applied twice`);
    writes.add(`${sequence} ${name}`);
    const writerToken = Number(/ by (\d+)/.exec(payload ?? "")?.[1] ?? token);
    // A reclaim assigns a new token, and a pending write is then sent with that token.
    const isReclaimed = this.state.leases.get(token)!.previousToken !== undefined;
    if (writerToken !== token && !isReclaimed)
      this.#simulator.fail("one outcome", `a write of lease ${writerToken} is recorded under lease ${token}`);
  }

  /** A poller commits each row together with its cursor, so no interruption may skip or duplicate a row. */
  #recordRow({ tenantId, pipeline }: EventData<"ExecutionQueued">, payload: string | undefined): void {
    if (pipeline !== "row" || this.#lastRows === undefined) return;
    const { source, row } = (JSON.parse(payload!) as { input: { source: string; row: number } }).input;
    const key = `${tenantId}/${source}`;
    const lastRow = this.#lastRows.get(key) ?? 0;
    if (row !== lastRow + 1)
      this.#simulator.fail("one outcome", `row ${row} of ${key} is submitted after row ${lastRow}`);
    this.#lastRows.set(key, row);
  }
}
