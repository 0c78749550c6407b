/** Balances the cost of summing block lengths at a million items against the cost of splicing one block. */
const BLOCK_ITEMS = 1024;

/**
 * A sorted list with rank queries, so that reported queue positions come from the list that the scheduler uses.
 * Appending and removing the first item are O(1); other operations are a binary search plus one step per block. No two
 * items may compare as equal, and an item's sort key must not change while it is in the list.
 */
export class RankedList<Item> {
  readonly #compare: (a: Item, b: Item) => number;
  #blocks: Item[][] = [];
  /** The number of empty slots at the start of the first block. `shift` would move the whole block for each removal. */
  #headOffset = 0;
  #size = 0;

  constructor(compare: (a: Item, b: Item) => number) {
    this.#compare = compare;
  }

  get size(): number {
    return this.#size;
  }

  first(): Item | undefined {
    return this.#blocks[0]?.[this.#headOffset];
  }

  last(): Item | undefined {
    return this.#blocks.at(-1)?.at(-1);
  }

  add(item: Item): void {
    this.#size += 1;
    const tail = this.#blocks.at(-1);
    if (tail === undefined) {
      this.#blocks = [[item]];
    } else if (this.#compare(item, tail.at(-1)!) > 0) {
      if (tail.length < BLOCK_ITEMS) tail.push(item);
      else this.#blocks.push([item]);
    } else {
      const index = this.#findBlockIndex(item);
      const block = this.#blocks[index]!;
      block.splice(this.#findOffset(block, item), 0, item);
      if (block.length > 2 * BLOCK_ITEMS) this.#blocks.splice(index + 1, 0, block.splice(BLOCK_ITEMS));
    }
  }

  delete(item: Item): boolean {
    const isFirst = this.first() === item;
    const index = isFirst ? 0 : this.#findBlockIndex(item);
    const block = this.#blocks[index];
    if (block === undefined) return false;
    if (isFirst) {
      block[this.#headOffset++] = undefined as Item;
      if (2 * this.#headOffset >= block.length) this.#compactHead();
    } else {
      const offset = this.#findOffset(block, item);
      if (block[offset] !== item) return false;
      block.splice(offset, 1);
    }
    if (block.length === 0) this.#blocks.splice(index, 1);
    this.#size -= 1;
    return true;
  }

  /** Returns the item that compares as equal to `probe`. */
  find(probe: Item): Item | undefined {
    const block = this.#blocks[this.#findBlockIndex(probe)] ?? [];
    const item = block[this.#findOffset(block, probe)];
    return item !== undefined && this.#compare(item, probe) === 0 ? item : undefined;
  }

  /** `successor` must compare as equal to the listed `item`. */
  replace(item: Item, successor: Item): void {
    const [head, tail] = [this.#blocks[0]!, this.#blocks.at(-1)!];
    if (head[this.#headOffset] === item) head[this.#headOffset] = successor;
    else if (tail.at(-1) === item) tail[tail.length - 1] = successor;
    else {
      const block = this.#blocks[this.#findBlockIndex(item)]!;
      block[this.#findOffset(block, item)] = successor;
    }
  }

  /** The number of items before `item`. */
  getRank(item: Item): number {
    const index = this.#findBlockIndex(item);
    let rank = this.#findOffset(this.#blocks[index] ?? [], item);
    for (let before = 0; before < index; before += 1) rank += this.#blocks[before]!.length;
    return rank;
  }

  at(rank: number): Item | undefined {
    let offset = rank + this.#headOffset;
    for (const block of this.#blocks) {
      if (offset < block.length) return block[offset];
      offset -= block.length;
    }
    return undefined;
  }

  toArray(): Item[] {
    this.#compactHead();
    return ([] as Item[]).concat(...this.#blocks);
  }

  *[Symbol.iterator](): Generator<Item> {
    this.#compactHead();
    for (const block of this.#blocks) yield* block;
  }

  #compactHead(): void {
    if (this.#headOffset > 0) this.#blocks[0]!.splice(0, this.#headOffset);
    this.#headOffset = 0;
  }

  /** Also compacts the first block, so offsets are valid until the first item is next removed. */
  #findBlockIndex(item: Item): number {
    this.#compactHead();
    return findFirstIndex(this.#blocks.length, (index) => this.#compare(this.#blocks[index]!.at(-1)!, item) >= 0);
  }

  #findOffset(block: Item[], item: Item): number {
    return findFirstIndex(block.length, (index) => this.#compare(block[index]!, item) >= 0);
  }
}

/** Binary search over `0..length` for a test that is false up to some index and true from there on. */
export function findFirstIndex(length: number, test: (index: number) => boolean): number {
  let low = 0;
  let high = length;
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Orders by code unit, so that no result depends on a locale. */
export function compareStrings(a: string, b: string): number {
  return a < b ? -1 : a > b ? 1 : 0;
}
