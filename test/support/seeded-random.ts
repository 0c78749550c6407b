import { hash } from "node:crypto";

/** A seeded generator, for tests whose choices depend on earlier results and cannot be generated in advance. */
export function createSeededRandom(seed: string | number) {
  let counter = 0;
  const nextInteger = (bound: number) => hash("sha256", `${seed}:${counter++}`, "buffer").readUInt32LE() % bound;
  return { nextInteger, pick: <Item>(items: readonly Item[]) => items[nextInteger(items.length)]! };
}
export type SeededRandom = ReturnType<typeof createSeededRandom>;
