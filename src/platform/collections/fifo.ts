/** A first-in, first-out queue. `Array.shift` is O(n) for a long array. */
export class Fifo<Item> {
  #incoming: Item[] = [];
  #outgoing: Item[] = [];

  get size(): number {
    return this.#incoming.length + this.#outgoing.length;
  }

  push(item: Item): void {
    this.#incoming.push(item);
  }

  unshift(item: Item): void {
    this.#outgoing.push(item);
  }

  peek(): Item | undefined {
    return this.#outgoing.at(-1) ?? this.#incoming[0];
  }

  shift(): Item | undefined {
    if (this.#outgoing.length === 0) [this.#outgoing, this.#incoming] = [this.#incoming.reverse(), this.#outgoing];
    return this.#outgoing.pop();
  }

  *drain(): Generator<Item> {
    while (this.size > 0) yield this.shift()!;
  }
}
