// The pool's counts of submits, grants and outcomes in time buckets, for charts. No decision reads them. Each range is a
// ring of rows that are overwritten, so its size does not depend on the history, and an idle pool has none in memory.
import { isRuleActive } from "../src/events/rules-version.ts";
import type { Settings } from "./settings.ts";
import { ColdTable, joinKey } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

export interface ActivityRange {
  readonly bucketMs: number;
  readonly bucketCount: number;
}

export const ACTIVITY_RANGES = {
  hour: { bucketMs: 60_000, bucketCount: 60 },
  day: { bucketMs: 900_000, bucketCount: 96 },
} as const satisfies Record<string, ActivityRange>;

const COVERAGE_KEY = "coverage";
/** Beyond this count, the two oldest gaps are merged. */
const MAX_GAP_COUNT = 16;

export interface ActivityCounts {
  submitted: number;
  started: number;
  completed: number;
  failed: number;
  cancelled: number;
  retried: number;
  waitedMs: number;
  maxWaitedMs: number;
}

interface BucketRow extends ActivityCounts {
  readonly startAt: number;
}

/** A period whose events were not counted. `until` is exclusive. */
type Gap = readonly [since: number, until: number];

interface CoverageRow {
  /** Ascending and disjoint. The first one starts at 0. */
  readonly gaps: readonly Gap[];
}

export function createActivityCounts(): ActivityCounts {
  return { submitted: 0, started: 0, completed: 0, failed: 0, cancelled: 0, retried: 0, waitedMs: 0, maxWaitedMs: 0 };
}

function getBucketKey({ bucketMs, bucketCount }: ActivityRange, startAt: number): string {
  return joinKey(String(bucketMs), String((startAt / bucketMs) % bucketCount));
}

export class Activity {
  readonly table: ColdTable<BucketRow | CoverageRow>;
  readonly #settings: Settings;
  readonly #progress: { readonly at: number };
  /** The current bucket of each range. Until `#dirtyUntil`, they are already dirty in `table`. */
  #dirtyRows: BucketRow[] = [];
  #dirtyUntil = 0;

  constructor(checkpoint: Checkpoint, settings: Settings, progress: { readonly at: number }) {
    this.table = new ColdTable("activity", checkpoint);
    this.#settings = settings;
    this.#progress = progress;
  }

  get #isCounting(): boolean {
    return isRuleActive("activity", this.#settings.election?.rulesVersion);
  }

  /** Undefined if nothing was counted in the bucket, or if a later one has replaced it. */
  getBucket(range: ActivityRange, startAt: number): BucketRow | undefined {
    const row = this.table.get(getBucketKey(range, startAt)) as BucketRow | undefined;
    return row?.startAt === startAt ? row : undefined;
  }

  listGaps(): readonly Gap[] {
    return this.#isCounting ? (this.table.get(COVERAGE_KEY) as CoverageRow).gaps : [[0, Infinity]];
  }

  increment(name: "submitted" | "completed" | "failed" | "cancelled" | "retried"): void {
    for (const row of this.#getDirtyRows()) row[name] += 1;
  }

  applyGrant(waitedMs: number): void {
    for (const row of this.#getDirtyRows()) {
      row.started += 1;
      row.waitedMs += waitedMs;
      row.maxWaitedMs = Math.max(row.maxWaitedMs, waitedMs);
    }
  }

  /** Call before `Settings.applyElection`. */
  applyElection(rulesVersion: number | undefined): void {
    if (!this.#isCounting && isRuleActive("activity", rulesVersion))
      this.table.put(COVERAGE_KEY, { gaps: [[0, this.#progress.at]] });
    this.#dirtyUntil = 0;
  }

  /** For a restore or an import: the ledger that it was copied from may have had events since `previousEventAt`. */
  applyDiscontinuity(previousEventAt: number): void {
    if (!this.#isCounting) return;
    const gaps: Gap[] = [...this.listGaps(), [previousEventAt, this.#progress.at]];
    if (gaps.length > MAX_GAP_COUNT) gaps.splice(0, 2, [0, gaps[1]![1]]);
    this.table.put(COVERAGE_KEY, { gaps });
  }

  markStored(): void {
    this.#dirtyRows = [];
    this.#dirtyUntil = 0;
  }

  #getDirtyRows(): readonly BucketRow[] {
    if (this.#progress.at >= this.#dirtyUntil) this.#openBuckets(this.#progress.at);
    return this.#dirtyRows;
  }

  #openBuckets(at: number): void {
    const { bucketMs } = ACTIVITY_RANGES.hour;
    this.#dirtyUntil = at - (at % bucketMs) + bucketMs;
    this.#dirtyRows = (this.#isCounting ? Object.values(ACTIVITY_RANGES) : []).map((range) => {
      const startAt = at - (at % range.bucketMs);
      const row = this.getBucket(range, startAt) ?? { startAt, ...createActivityCounts() };
      this.table.put(getBucketKey(range, startAt), row);
      return row;
    });
  }
}
