import { measureString } from "../../../../projections/footprints.ts";
import type { LivePayload } from "../../../../projections/payloads.ts";

/** The size of an entry with its key, excluding its strings. */
const ENTRY_BYTES = 192;

/**
 * The payloads of the commits that a controller read last, so that requests for neighbouring executions share one
 * read. It has two generations, and drops the older one when the newer has reached half of the limit.
 */
export class PayloadCache {
  readonly #generationBytes: number;
  #newer = new Map<string, LivePayload>();
  #older = new Map<string, LivePayload>();
  #newerBytes = 0;
  #scopeCount = 0;

  constructor(limitBytes: number) {
    this.#generationBytes = limitBytes / 2;
  }

  /** Positions identify payloads only within one pool and one term. */
  createScope(): number {
    return ++this.#scopeCount;
  }

  get(scope: number, position: number): LivePayload | undefined {
    const key = `${scope} ${position}`;
    return this.#newer.get(key) ?? this.#older.get(key);
  }

  add(scope: number, payload: LivePayload): void {
    if (this.#newerBytes >= this.#generationBytes)
      [this.#older, this.#newer, this.#newerBytes] = [this.#newer, new Map(), 0];
    this.#newer.set(`${scope} ${payload.position}`, payload);
    this.#newerBytes += ENTRY_BYTES + measureString(payload.text) + measureString(payload.tenantId);
  }
}
