import { joinKey } from "../../../projections/tables.ts";
import { findFirstIndex } from "../../platform/collections/ranked-list.ts";
import type { RankedList } from "../../platform/collections/ranked-list.ts";
import { Rejection } from "../../protocol/errors.ts";
import { RawJson } from "../../protocol/json.ts";
import { DEFAULT_PAGE_ENTRIES, MAX_PAGE_BYTES } from "../../protocol/limits.ts";
import { ContentNeeded } from "../history.ts";

/** A serialized entry, with the `after` cursor for the entry that follows it. */
export type PageEntry = readonly [after: string, json: string];

/**
 * An entry, a position that a search has passed without finding one, or the reason why an entry cannot be listed. An
 * expensive entry counts as `extraCost` passed positions.
 */
export type ScanResult = readonly [after: string, json?: string | undefined | Rejection, extraCost?: number];

const MAX_SKIPPED_PER_STEP = 256;

export const INVALID_PAGE_CURSOR = new Rejection("invalid_request", "after: must be the `next` of the previous page");

export function formatIsoTime(ms: number): string {
  return new Date(ms).toISOString();
}

export function formatIsoTimeOrNull(ms: number | null | undefined): string | null {
  return ms === undefined || ms === null ? null : formatIsoTime(ms);
}

/** Collects JSON strings up to `maxBytes`. The first is accepted whatever its size. */
export class BoundedList {
  readonly #maxBytes: number;
  readonly #items: string[] = [];
  #bytes = 0;

  constructor(maxBytes = MAX_PAGE_BYTES) {
    this.#maxBytes = maxBytes;
  }

  get size(): number {
    return this.#items.length;
  }

  tryAdd(json: string, jsonBytes = Buffer.byteLength(json)): boolean {
    const bytes = this.#bytes + jsonBytes + 1;
    if (bytes > this.#maxBytes && this.#items.length > 0) return false;
    this.#bytes = bytes;
    this.#items.push(json);
    return true;
  }

  toString(): string {
    return `[${this.#items.join(",")}]`;
  }
}

export class PageBuilder {
  /** Where the scan resumes after `fill` has returned undefined. */
  scannedThrough: string | undefined;
  readonly #limit: number;
  readonly #list: BoundedList;
  #lastAfter: string | null = null;

  constructor(limit = DEFAULT_PAGE_ENTRIES, maxBytes?: number) {
    this.#list = new BoundedList(maxBytes);
    this.#limit = limit;
  }

  get size(): number {
    return this.#list.size;
  }

  /**
   * The page, or undefined where the scan has passed `maxSkipped` positions without an entry and is not finished. It
   * stops before the first entry that lacks its content, and returns what that one and the following ones need.
   */
  fill(entries: Iterable<ScanResult>, maxSkipped = MAX_SKIPPED_PER_STEP): RawJson | Rejection | undefined {
    const refs: ContentNeeded["refs"][number][] = [];
    let [skippedCount, lookaheadCount, entryCount] = [0, 0, this.#list.size];
    for (const [after, json, extraCost = 0] of entries) {
      if (json !== undefined && entryCount++ >= this.#limit) {
        if (refs.length > 0) break;
        return this.finishEarly();
      }
      if (json instanceof ContentNeeded) refs.push(...json.refs);
      else if (json instanceof Rejection) return json;
      else if (refs.length === 0) {
        this.scannedThrough = after;
        if (json !== undefined && !this.#list.tryAdd(json)) return this.finishEarly();
        if (json !== undefined) this.#lastAfter = after;
      }
      skippedCount += json === undefined ? 1 : extraCost;
      if (skippedCount >= maxSkipped && refs.length === 0) return undefined;
      if (refs.length > 0 && (lookaheadCount += 1 + extraCost) >= MAX_SKIPPED_PER_STEP) break;
    }
    return refs.length > 0 ? new ContentNeeded(refs) : this.#finish(null);
  }

  /** The page with the entries so far, of which there must be one. */
  finishEarly(): RawJson {
    return this.#finish(this.#lastAfter);
  }

  /** The page with the entries so far, if any. The next one continues the scan. Call it after `fill` has paused. */
  finishScan(): RawJson {
    return this.#finish(this.scannedThrough!);
  }

  #finish(next: string | null): RawJson {
    return new RawJson(`{"entries":${this.#list.toString()},"next":${JSON.stringify(next)}}`);
  }
}

export function buildPage(
  entries: Iterable<ScanResult> | Rejection,
  limit?: number,
  maxBytes?: number,
): RawJson | Rejection {
  return entries instanceof Rejection ? entries : new PageBuilder(limit, maxBytes).fill(entries, Infinity)!;
}

export interface TenantPaging {
  readonly tenantId?: string | undefined;
  readonly after?: string | null | undefined;
}

export function findRankAfter<Item>(sorted: RankedList<Item>, getKey: (item: Item) => string, key: string): number {
  return findFirstIndex(sorted.size, (rank) => getKey(sorted.at(rank)!) > key);
}

/** Yields the requested range of a list whose sort keys begin with the tenant id. */
export function* scanTenantRange<Item>(
  sorted: RankedList<Item>,
  getKey: (item: Item) => string,
  { tenantId, after }: TenantPaging,
): Generator<Item> {
  const prefix = tenantId === undefined ? "" : joinKey(tenantId, "");
  const floor = after && after > prefix ? after : prefix;
  for (let rank = findRankAfter(sorted, getKey, floor); rank < sorted.size; rank += 1) {
    const item = sorted.at(rank)!;
    if (!getKey(item).startsWith(prefix)) return;
    yield item;
  }
}
