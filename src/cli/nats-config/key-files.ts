// Each user's nkey is generated once and stored in its own file. So the broker configuration contains no secret, and
// regenerating it for a new tenant invalidates no existing key.
import { hash } from "node:crypto";
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseEnv } from "node:util";
import { LeaseholdError } from "../../protocol/errors.ts";
import { createUserSeed, getPublicKey } from "../../platform/nats/nkeys.ts";
import type { User } from "./users.ts";

const PLAIN_NAME = /^[a-z0-9_-]{1,64}(\/[a-z0-9_-]{1,64})?$/;

export interface KeyedUser extends User {
  readonly keyFile: string;
  readonly publicKey: string;
}

/** Appends a digest to any name that a file system could truncate, reject or confuse with another. */
function getKeyFileName({ role, name }: Pick<User, "role" | "name">): string {
  if (name === undefined) return `${role}.env`;
  if (PLAIN_NAME.test(name)) return `${role}-${name.replace("/", ".")}.env`;
  return `${role}-${name.replace(/[^\w-]/gu, "_").slice(0, 64)}+${hash("sha256", name).slice(0, 32)}.env`;
}

export function ensureUserKeys(dir: string, users: readonly User[]): KeyedUser[] {
  mkdirSync(dir, { recursive: true, mode: 0o700 });
  return users.map((user) => {
    const keyFile = join(dir, getKeyFileName(user));
    if (!existsSync(keyFile)) {
      writeFileSync(keyFile, `LEASEHOLD_NATS_NKEY=${createUserSeed()}\n`, { mode: 0o600, flag: "wx" });
    }
    // The decoder removes a byte order mark.
    const publicKey = getPublicKey(parseEnv(new TextDecoder().decode(readFileSync(keyFile))).LEASEHOLD_NATS_NKEY ?? "");
    if (publicKey !== undefined) return { ...user, keyFile, publicKey };
    const problem = `${keyFile} has no line LEASEHOLD_NATS_NKEY=SU…; fix it, or delete it to generate a new key`;
    throw new LeaseholdError("invalid_request", problem);
  });
}
