/** Two different ids for which `hash` returns the same value. */
export function findCollidingIds(hash: (id: string) => number) {
  const idsByHash = new Map<number, string>();
  for (let index = 0; ; index += 1) {
    const id = `id-${(index * 2_654_435_761).toString(36)}`;
    const earlierId = idsByHash.getOrInsert(hash(id), id);
    if (earlierId !== id) return [earlierId, id];
  }
}
