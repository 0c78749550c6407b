/** A larger collection is rehashed too seldom to matter, and would cost too much to copy. */
export const MAX_REALLOCATED_SIZE = 512;

/**
 * Copies a small collection with high churn, which gains over a tenth in throughput. V8 rehashes such a collection every
 * few changes. After it survives a full GC, that happens in the old generation, where it is several times slower and
 * retains the deleted entries. A copy starts in the young generation. No iterator over the original may be open.
 */
export function reallocateCollection<Collection extends Map<unknown, unknown> | Set<unknown>>(
  collection: Collection,
): Collection {
  if (collection.size > MAX_REALLOCATED_SIZE) return collection;
  return (collection instanceof Map ? new Map(collection) : new Set(collection)) as Collection;
}
