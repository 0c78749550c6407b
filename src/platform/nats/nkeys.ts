import { nkeys } from "@nats-io/transport-node";

export function createUserSeed(): string {
  return Buffer.from(nkeys.createUser().getSeed() as Uint8Array).toString();
}

/** Undefined if `seed` is not a user seed. */
export function getPublicKey(seed: string): string | undefined {
  try {
    return seed.startsWith("SU") ? (nkeys.fromSeed(Buffer.from(seed)).getPublicKey() as string) : undefined;
  } catch {
    return undefined;
  }
}
