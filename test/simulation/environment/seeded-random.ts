/** The only source of randomness in a run: a 32-bit counter, initialized from the seed, and an integer hash. */
export class SeededRandom {
  #counter: number;

  constructor(seed: number) {
    this.#counter = hashInteger(seed);
  }

  nextFraction(): number {
    this.#counter = (this.#counter + 0x9e3779b9) | 0;
    return hashInteger(this.#counter) / 2 ** 32;
  }

  nextBoolean(probability: number): boolean {
    return this.nextFraction() < probability;
  }

  /** An integer from `min` to `max`, inclusive. */
  nextInteger(min: number, max: number): number {
    return min + Math.floor(this.nextFraction() * (max - min + 1));
  }

  /** Log-uniform, so that short delays are as common as long outages. */
  nextDuration(minMs: number, maxMs: number): number {
    return Math.round(minMs * (maxMs / minMs) ** this.nextFraction());
  }

  pick<Item>(items: readonly Item[]): Item {
    return items[this.nextInteger(0, items.length - 1)]!;
  }

  /** Includes each item with `probability`. */
  pickSubset<Item>(items: readonly Item[], probability: number): Item[] {
    return items.filter(() => this.nextBoolean(probability));
  }

  pickOptional<Value>(probability: number, value: Value): Value | undefined {
    return this.nextBoolean(probability) ? value : undefined;
  }
}

function hashInteger(value: number): number {
  let bits = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
  return (bits ^ (bits >>> 16)) >>> 0;
}
