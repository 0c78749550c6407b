// Recognizes canonical JSON: UTF-8 that `stringifyExactly` would reproduce, byte for byte, from its parsed value. It
// builds no value. It also declines some canonical JSON, which the caller then parses like any other.

/** Returned in place of an index. */
export const DECLINED = -1;

/** Receives the index of a member's key, that of its value, and the index after the value. */
export type MemberListener = (keyStart: number, valueStart: number, end: number) => void;

const [SPACE, QUOTE, COMMA, MINUS, DOT, ZERO, NINE, COLON] = [0x20, 0x22, 0x2c, 0x2d, 0x2e, 0x30, 0x39, 0x3a];
const [OPEN_BRACKET, BACKSLASH, CLOSE_BRACKET, OPEN_BRACE, CLOSE_BRACE] = [0x5b, 0x5c, 0x5d, 0x7b, 0x7d];
const [LOWER_E, LOWER_F, LOWER_N, LOWER_T] = [0x65, 0x66, 0x6e, 0x74];
/** The characters after a backslash. `\u` is declined, because it is canonical only for rare characters. */
const IS_SHORT_ESCAPE = Uint8Array.from({ length: 256 }, (_, code) =>
  Number('"\\bfnrt'.includes(String.fromCharCode(code))),
);
/** A decimal of this length has at most 15 digits, which a double keeps. */
const MAX_EXACT_NUMBER_BYTES = 15;
/** As in `-0.0000012345678901234567`. */
const MAX_NUMBER_BYTES = 25;
/** Bounds the search for a duplicate key, which is quadratic. */
const MAX_OBJECT_KEYS = 128;
const HIGH_BITS = 0x80808080 | 0;

/** 0 unless one of the four bytes of `word` is a quotation mark, a backslash or a control character. */
function findSpecialBytes(word: number): number {
  // Subtracting sets the high bit of a byte that is below the subtrahend, and `~word` excludes non-ASCII bytes.
  // The first XOR swaps the quotation mark with the space, which puts it next to the control characters.
  const borrows = ((word ^ 0x02020202) - 0x21212121) | ((word ^ 0x5c5c5c5c) - 0x01010101);
  return borrows & ~word & HIGH_BITS;
}

/** Skips ordinary characters of a string, eight bytes at a time, so it may stop up to seven bytes early. */
function skipOrdinaryBytes(view: DataView, start: number, lastStart: number): number {
  let index = start;
  while (
    index <= lastStart &&
    (findSpecialBytes(view.getInt32(index, true)) | findSpecialBytes(view.getInt32(index + 4, true))) === 0
  )
    index += 8;
  return index;
}

/** Each method takes the index of a value's first byte, and returns the index after its last one, or `DECLINED`. */
export class CanonicalScanner {
  readonly #bytes: Buffer;
  readonly #view: DataView;
  /** A stack with the key hashes of all open objects. */
  readonly #keyHashes: number[] = [];
  #keyCount = 0;

  /** `bytes` must be valid UTF-8. */
  constructor(bytes: Buffer) {
    this.#bytes = bytes;
    this.#view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  }

  /** `onMember` is called for the members of this object only. `maxDepth` includes the object itself. */
  skipObject(start: number, maxDepth: number, onMember?: MemberListener): number {
    const bytes = this.#bytes;
    if (bytes[start] !== OPEN_BRACE || maxDepth === 0) return DECLINED;
    if (bytes[start + 1] === CLOSE_BRACE) return start + 2;
    const firstKey = this.#keyCount;
    let end = start;
    do {
      const keyStart = end + 1;
      const keyEnd = this.#skipKey(keyStart, firstKey);
      if (keyEnd === DECLINED || bytes[keyEnd] !== COLON) return DECLINED;
      end = this.#skipValue(keyEnd + 1, maxDepth - 1);
      if (end === DECLINED) return DECLINED;
      onMember?.(keyStart, keyEnd + 1, end);
    } while (bytes[end] === COMMA);
    this.#keyCount = firstKey;
    return bytes[end] === CLOSE_BRACE ? end + 1 : DECLINED;
  }

  /** `skipItem` replaces the scan of each item. */
  skipArray(start: number, maxDepth: number, skipItem?: (start: number) => number): number {
    const bytes = this.#bytes;
    if (bytes[start] !== OPEN_BRACKET || maxDepth === 0) return DECLINED;
    if (bytes[start + 1] === CLOSE_BRACKET) return start + 2;
    let end = start;
    do {
      end = skipItem === undefined ? this.#skipValue(end + 1, maxDepth - 1) : skipItem(end + 1);
      if (end === DECLINED) return DECLINED;
    } while (bytes[end] === COMMA);
    return bytes[end] === CLOSE_BRACKET ? end + 1 : DECLINED;
  }

  #skipValue(start: number, maxDepth: number): number {
    switch (this.#bytes[start]) {
      case QUOTE:
        return this.#skipString(start);
      case OPEN_BRACE:
        return this.skipObject(start, maxDepth);
      case OPEN_BRACKET:
        return this.skipArray(start, maxDepth);
      case LOWER_T:
        return this.#skipLiteral(start, "true");
      case LOWER_F:
        return this.#skipLiteral(start, "false");
      case LOWER_N:
        return this.#skipLiteral(start, "null");
      default:
        return this.#skipNumber(start);
    }
  }

  #skipLiteral(start: number, literal: string): number {
    for (let offset = 1; offset < literal.length; offset += 1)
      if (this.#bytes[start + offset] !== literal.charCodeAt(offset)) return DECLINED;
    return start + literal.length;
  }

  /** Declines what parsing would drop or reorder: a key that equals one since `firstKey`, and an integer key. */
  #skipKey(start: number, firstKey: number): number {
    const bytes = this.#bytes;
    const end = bytes[start] === QUOTE ? this.#skipString(start) : DECLINED;
    if (end === DECLINED || (end > start + 2 && this.#skipDigits(start + 1) === end - 1)) return DECLINED;
    if (this.#keyCount - firstKey === MAX_OBJECT_KEYS) return DECLINED;
    // A key has one canonical form, so equal keys have equal hashes. A collision only declines.
    let hash = 0;
    for (let index = start + 1; index < end; index += 1) hash = (Math.imul(hash, 257) + bytes[index]!) | 0;
    for (let key = firstKey; key < this.#keyCount; key += 1) if (this.#keyHashes[key] === hash) return DECLINED;
    this.#keyHashes[this.#keyCount++] = hash;
    return end;
  }

  #skipString(start: number): number {
    const bytes = this.#bytes;
    for (let index = start + 1; ;) {
      index = skipOrdinaryBytes(this.#view, index, bytes.length - 8);
      let byte;
      do {
        if (index >= bytes.length) return DECLINED;
        byte = bytes[index++]!;
      } while (byte >= SPACE && byte !== QUOTE && byte !== BACKSLASH);
      if (byte === QUOTE) return index;
      if (byte < SPACE || IS_SHORT_ESCAPE[bytes[index++] ?? 0] === 0) return DECLINED;
    }
  }

  #skipDigits(start: number): number {
    const bytes = this.#bytes;
    let index = start;
    while (index < bytes.length && bytes[index]! >= ZERO && bytes[index]! <= NINE) index += 1;
    return index;
  }

  #skipNumber(start: number): number {
    const bytes = this.#bytes;
    const integerStart = bytes[start] === MINUS ? start + 1 : start;
    const integerEnd = this.#skipDigits(integerStart);
    const hasLeadingZero = bytes[integerStart] === ZERO;
    if (integerEnd === integerStart || (hasLeadingZero && integerEnd > integerStart + 1)) return DECLINED;
    let end = bytes[integerEnd] === DOT ? this.#skipDigits(integerEnd + 1) : integerEnd;
    if (end > integerEnd && (end === integerEnd + 1 || bytes[end - 1] === ZERO)) return DECLINED;
    const hasExponent = bytes[end] === LOWER_E;
    // Below 0.000001, the canonical form has an exponent.
    const mayNeedExponent = hasLeadingZero && end - integerEnd > 7;
    if (!hasExponent && !mayNeedExponent && end - start <= MAX_EXACT_NUMBER_BYTES) return end;
    // The canonical exponent has a sign.
    if (hasExponent) end = this.#skipDigits(end + 2);
    if (end - start > MAX_NUMBER_BYTES) return DECLINED;
    const literal = bytes.toString("latin1", start, end);
    return String(Number(literal)) === literal ? end : DECLINED;
  }
}
