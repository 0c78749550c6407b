import type { Actor, DomainEvent, EventMetadata } from "../../events/envelope.ts";
import type { Random } from "../../platform/random.ts";
import { sealCommit } from "./chain.ts";
import type { UntypedEvent } from "./chain.ts";
import { estimateMaxBytes, FactsEncoder } from "./facts.ts";
import type { Commit, Head, StoredPayload } from "./ledger.ts";
import { getPayloadDigest } from "./payloads.ts";

/** Allowance for a store that keeps whole events: their field names, digest, hash and salt, and its own metadata. */
const STORE_BYTES_PER_EVENT = 456;

/** Collects the events of one commit. `Event` is the stream's event type, by default that of a pool. */
export class CommitBuilder<Event extends UntypedEvent = DomainEvent> {
  readonly after: Head;
  readonly #random: Random;
  #at: number;
  readonly #facts = new FactsEncoder();
  readonly #payloads: StoredPayload[] = [];
  /** Computed as events are added, which overlaps the previous commit's append. */
  readonly #digests: string[] = [];
  #bytes = 0;

  constructor(after: Head, at: number, random: Random) {
    this.after = after;
    this.#at = at;
    this.#random = random;
  }

  get size(): number {
    return this.#payloads.length;
  }

  /** An upper bound on the commit's size in any store. */
  get bytes(): number {
    return this.#bytes;
  }

  /** Sets the timestamp of the events that are added next. */
  advanceTo(at: number): void {
    this.#at = at;
  }

  add(event: Event, correlationId: string, actor: Actor, requestDigest?: string): EventMetadata {
    const { payload } = event;
    const factBytes = this.#facts.add(event, this.#at, correlationId, actor, requestDigest);
    const stored = payload === undefined ? "" : this.#random.salt() + payload;
    this.#payloads.push(stored);
    this.#digests.push(getPayloadDigest(stored));
    this.#bytes += factBytes + estimateMaxBytes(payload ?? "") + 3 * correlationId.length + STORE_BYTES_PER_EVENT;
    return { position: this.after.position + this.size, at: this.#at, correlationId, requestDigest };
  }

  seal(): Commit {
    return sealCommit(this.after, this.#facts.serialize(), this.#payloads, this.#digests);
  }
}
