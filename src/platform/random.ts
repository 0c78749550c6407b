import { randomBytes } from "node:crypto";

/** Randomness is injected everywhere, so that a seed reproduces a run. */
export interface Random {
  /** Unique across processes and machines, but not secret. */
  id(): string;
  /** 144 cryptographically random bits. */
  salt(): string;
  /** In the range [0, 1). */
  fraction(): number;
}

const SALT_CHARS = 24;
const SALTS_PER_REFILL = 256;

/** Ids begin with a timestamp, so that inserts into an index on them are sequential. */
function createIdGenerator(): () => string {
  const origin = randomBytes(8).toString("base64url").slice(0, 10);
  let prefixAt = 0;
  let prefix = "";
  let count = 0;
  return () => {
    const now = Date.now();
    if (now > prefixAt) {
      prefixAt = now;
      prefix = [now.toString(36), origin].join("");
      count = 0;
    }
    return prefix + (count++).toString(36);
  };
}

function createSaltGenerator(): () => string {
  let encoded = "";
  let offset = 0;
  return () => {
    if (offset === encoded.length) {
      encoded = randomBytes((SALTS_PER_REFILL * SALT_CHARS * 3) / 4).toString("base64url");
      offset = 0;
    }
    return encoded.slice(offset, (offset += SALT_CHARS));
  };
}

export const systemRandom: Random = { id: createIdGenerator(), salt: createSaltGenerator(), fraction: Math.random };
