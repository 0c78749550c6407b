import { Heap, INDEX_FIELD } from "./heap.ts";
import type { IndexedItem } from "./heap.ts";

export interface LinkedItem<Item> extends IndexedItem {
  previous: Item | undefined;
  next: Item | undefined;
}

/** A priority queue for items that mostly arrive in order. Those are in a linked list, and only the others in a heap. */
export class PriorityQueue<Item extends LinkedItem<Item>> {
  readonly #isBefore: (a: Item, b: Item) => boolean;
  #head: Item | undefined;
  #tail: Item | undefined;
  #heap: Heap<Item> | undefined;

  constructor(isBefore: (a: Item, b: Item) => boolean) {
    this.#isBefore = isBefore;
  }

  get first(): Item | undefined {
    const [head, top] = [this.#head, this.#heap?.first];
    return head === undefined || (top !== undefined && this.#isBefore(top, head)) ? top : head;
  }

  /** Overwrites the fields of `LinkedItem`. */
  add(item: Item): void {
    const tail = this.#tail;
    item.heapIndex = item.previous = item.next = undefined;
    if (tail === undefined) this.#head = this.#tail = item;
    else if (this.#isBefore(item, tail)) (this.#heap ??= new Heap<Item>(this.#isBefore, INDEX_FIELD)).add(item);
    else [item.previous, tail.next, this.#tail] = [tail, item, item];
  }

  /** `item` must be present. */
  delete(item: Item): void {
    if (item.heapIndex !== undefined) return this.#heap!.delete(item);
    const { previous, next } = item;
    if (previous === undefined) this.#head = next;
    else previous.next = next;
    if (next === undefined) this.#tail = previous;
    else next.previous = previous;
    // Garbage in the old generation would keep its young neighbours alive.
    item.previous = item.next = undefined;
  }
}
