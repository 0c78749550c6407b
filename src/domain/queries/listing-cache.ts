// Caches the state of paged listings between requests, within a byte budget that tenants share fairly.

export const LISTING_IDLE_TIMEOUT_MS = 15 * 60_000;

interface Partition<Value> {
  byteCount: number;
  /** Least recently used first. */
  readonly entries: Map<string, CacheEntry<Value>>;
}

interface CacheEntry<Value> {
  readonly tenantId: string | undefined;
  readonly key: string;
  readonly value: Value;
  readonly usedAt: number;
}

/**
 * An LRU cache with a partition for each tenant. Eviction takes from the largest partition, so a tenant cannot evict
 * the listings of one that uses less. A sole entry is kept, whatever its size.
 */
export class ListingCache<Value extends { readonly byteCount: number }> {
  readonly #maxBytes: number;
  readonly #partitions = new Map<string | undefined, Partition<Value>>();
  /** Of all partitions, least recently used first. */
  readonly #entries = new Set<CacheEntry<Value>>();
  #byteCount = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  get(tenantId: string | undefined, key: string, now: number): Value | undefined {
    for (const entry of this.#entries) {
      if (now - entry.usedAt <= LISTING_IDLE_TIMEOUT_MS) break;
      this.#delete(entry);
    }
    const value = this.#partitions.get(tenantId)?.entries.get(key)?.value;
    if (value !== undefined) this.set(tenantId, key, value, now);
    return value;
  }

  set(tenantId: string | undefined, key: string, value: Value, now: number): void {
    const replaced = this.#partitions.get(tenantId)?.entries.get(key);
    if (replaced !== undefined) this.#delete(replaced);
    const entry = { tenantId, key, value, usedAt: now };
    const partition = this.#partitions.getOrInsertComputed(tenantId, () => ({ byteCount: 0, entries: new Map() }));
    partition.entries.set(key, entry);
    partition.byteCount += value.byteCount;
    this.#entries.add(entry);
    this.#byteCount += value.byteCount;

    while (this.#byteCount > this.#maxBytes && this.#entries.size > 1) {
      const largest = this.#partitions.values().reduce((a, b) => (b.byteCount > a.byteCount ? b : a));
      this.#delete(largest.entries.values().next().value!);
    }
  }

  #delete(entry: CacheEntry<Value>): void {
    const partition = this.#partitions.get(entry.tenantId)!;
    partition.entries.delete(entry.key);
    partition.byteCount -= entry.value.byteCount;
    if (partition.entries.size === 0) this.#partitions.delete(entry.tenantId);
    this.#entries.delete(entry);
    this.#byteCount -= entry.value.byteCount;
  }
}
