/** Where a heap keeps the index of each item. */
interface Indexes<Item> {
  get(item: Item): number | undefined;
  set(item: Item, index: number): void;
  delete(item: Item): void;
}

export interface IndexedItem {
  heapIndex: number | undefined;
}

/** For items that are in at most one heap. It is several times faster than a `Map`. */
export const INDEX_FIELD: Indexes<IndexedItem> = {
  get: (item) => item.heapIndex,
  set: (item, index) => void (item.heapIndex = index),
  delete: (item) => void (item.heapIndex = undefined),
};

/** A binary heap that supports deleting any item. */
export class Heap<Item> {
  readonly #isBefore: (a: Item, b: Item) => boolean;
  readonly #items: Item[] = [];
  readonly #indexes: Indexes<Item>;

  constructor(isBefore: (a: Item, b: Item) => boolean, indexes: Indexes<NoInfer<Item>> = new Map()) {
    this.#indexes = indexes;
    this.#isBefore = isBefore;
  }

  get size(): number {
    return this.#items.length;
  }

  get first(): Item | undefined {
    return this.#items[0];
  }

  add(item: Item): void {
    this.#sift(item, this.#items.push(item) - 1);
  }

  /** Adds `item`, or moves it after a change of its sort key. */
  update(item: Item): void {
    this.#sift(item, this.#indexes.get(item) ?? this.#items.push(item) - 1);
  }

  delete(item: Item): void {
    const index = this.#indexes.get(item);
    if (index === undefined) return;
    this.#indexes.delete(item);
    const last = this.#items.pop()!;
    if (last !== item) this.#sift(last, index);
  }

  /** Sifts `item` up or down from `index` until the heap order holds. */
  #sift(item: Item, index: number): void {
    const items = this.#items;
    for (;;) {
      const parent = (index - 1) >> 1;
      const left = 2 * index + 1;
      const child = left + 1 < items.length && this.#isBefore(items[left + 1]!, items[left]!) ? left + 1 : left;
      const movesUp = index > 0 && this.#isBefore(item, items[parent]!);
      if (!movesUp && !(child < items.length && this.#isBefore(items[child]!, item))) return this.#put(item, index);
      const next = movesUp ? parent : child;
      this.#put(items[next]!, index);
      index = next;
    }
  }

  #put(item: Item, index: number): void {
    this.#items[index] = item;
    this.#indexes.set(item, index);
  }
}
