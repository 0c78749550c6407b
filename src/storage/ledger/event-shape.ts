// An event's shape is its type and the keys of its data, in order. Shapes are cached in a trie, because a history has few.

type DataFactory = (values: readonly unknown[], index: number) => object;

/** Names come from files that anyone can write, and keys become source text. This also excludes `__proto__`. */
const NAME = /^[a-z]\w{0,63}$/i;
const MAX_KEYS = 64;
/** A tenant chooses which optional fields its events have. */
const MAX_CACHED_SHAPES = 4_096;

const roots = new Map<string, EventShape>();
let cachedCount = 0;

export class EventShape {
  readonly type: string;
  readonly keyCount: number;
  /** The type, followed by the keys. */
  readonly names: readonly string[];
  readonly json: string;
  readonly #children = new Map<string, EventShape>();
  #factory: DataFactory | undefined;

  private constructor(names: readonly string[]) {
    const name = names.at(-1);
    if (typeof name !== "string" || !NAME.test(name))
      throw new RangeError("an event's type or key is not an identifier");
    if (names.length > 1 + MAX_KEYS) throw new RangeError(`an event's data has more than ${MAX_KEYS} keys`);
    [this.type, this.keyCount, this.names, this.json] = [names[0]!, names.length - 1, names, JSON.stringify(names)];
    cachedCount += 1;
  }

  /** The shape without keys. Like `withKey`, it throws `RangeError` for a name that no event can have. */
  static getRoot(type: string): EventShape {
    if (cachedCount > MAX_CACHED_SHAPES) {
      roots.clear();
      cachedCount = 0;
    }
    return roots.get(type) ?? roots.getOrInsert(type, new EventShape([type]));
  }

  static fromNames([type, ...keys]: readonly string[]): EventShape {
    return keys.reduce((shape, key) => shape.withKey(key), EventShape.getRoot(type!));
  }

  withKey(key: string): EventShape {
    return this.#children.get(key) ?? this.#children.getOrInsert(key, new EventShape([...this.names, key]));
  }

  /** The values begin at `index`. */
  createData(values: readonly unknown[], index: number): object {
    return (this.#factory ??= this.#compileFactory())(values, index);
  }

  /** With an object literal, decoding takes a quarter less time than with an assignment for each key. */
  #compileFactory(): DataFactory {
    const keys = this.names.slice(1);
    const fields = keys.map((key, offset) => `${key}: values[index + ${offset}]`);
    try {
      // oxlint-disable-next-line typescript/no-implied-eval
      return new Function("values", "index", `return { ${fields.join()} }`) as DataFactory;
    } catch {
      // Node.js was started with `--disallow-code-generation-from-strings`.
      return (values, index) => Object.fromEntries(keys.map((key, offset) => [key, values[index + offset]]));
    }
  }
}
