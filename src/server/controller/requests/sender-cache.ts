// What a leader remembers of recent requests, for two minutes and within a quota. A sender's flood evicts only its own.
import type { Quota } from "../resources/quota.ts";
import type { RequestBatch } from "./request-batch.ts";

const TTL_MS = 120_000;
/** The size of an entry, excluding its strings. */
const ENTRY_BYTES = 384;

interface Entry<Value> {
  readonly value: Value;
  readonly at: number;
  readonly bytes: number;
}

export class SenderCache<Value> {
  readonly #quota: Quota;
  /** By sender, then by key, oldest first. */
  readonly #bySender = new Map<string, Map<string, Entry<Value>>>();

  constructor(quota: Quota) {
    this.#quota = quota;
  }

  get({ sender }: RequestBatch, key: string): Value | undefined {
    return this.#bySender.get(sender)?.get(key)?.value;
  }

  /** `valueChars` is the length of the strings in `value` whose size the sender controls. */
  set({ sender, caller }: RequestBatch, key: string, value: Value, valueChars: number, now: number): void {
    const bytes = ENTRY_BYTES + 2 * (key.length + valueChars);
    this.#evictWhile(sender, () => !this.#quota.admits(sender, caller.kind !== "tenant"));
    // Every sender keeps its last entry, so thousands of them can exceed even the limit for trusted ones.
    const isExhausted = (): boolean => !this.#quota.admits(sender, true);
    while (isExhausted() && this.#bySender.size > 0) this.#evictWhile(this.#bySender.keys().next().value!, isExhausted);
    const entries = this.#bySender.getOrInsertComputed(sender, () => new Map());
    this.#quota.add(sender, bytes - (entries.get(key)?.bytes ?? 0));
    entries.delete(key);
    entries.set(key, { value, at: now, bytes });
  }

  evictExpired(now: number): void {
    for (const sender of this.#bySender.keys()) this.#evictWhile(sender, ({ at }) => at + TTL_MS <= now);
  }

  #evictWhile(sender: string, shouldEvict: (oldest: Entry<Value>) => boolean): void {
    const entries = this.#bySender.get(sender);
    for (const [key, entry] of entries ?? []) {
      if (!shouldEvict(entry)) return;
      entries!.delete(key);
      this.#quota.add(sender, -entry.bytes);
    }
    this.#bySender.delete(sender);
  }
}
