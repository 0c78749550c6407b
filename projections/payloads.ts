// The content that live state refers to. No row contains content: it has the ledger position of the payload's event.
import type { Checkpoint } from "./tables.ts";

/** The text of a payload that an erasure or content retention has removed. Any other text is a JSON object. */
export const ERASED = "";

/** The tenant of a payload that is not live, but is kept for a format 1 retry. No real tenant id is empty. */
export const RETAINED_FOR_RETRY = "";

const LARGE_CHARS = 16 * 1024;

export interface LivePayload {
  readonly position: number;
  readonly tenantId: string;
  readonly text: string;
}

/** Payloads that were read from the ledger. */
export interface LoadedPayloads {
  get(position: number): string | undefined;
}

export interface PayloadChanges {
  /** Applied first. */
  readonly deletedPositions: readonly number[];
  readonly added: readonly LivePayload[];
  /** Applied last: deletes every payload that is `RETAINED_FOR_RETRY`. */
  readonly deletesRetained?: boolean;
}

/** The payloads that were added during one checkpoint interval. Arrays cost less CPU time than a map. */
class Generation {
  readonly storedPosition: number;
  /** Both are sparse, and indexed by the distance from `storedPosition`. Only a live payload has a tenant. */
  readonly texts: (string | undefined)[] = [];
  readonly tenantIds: (string | undefined)[] = [];
  /** Payloads up to `storedPosition` that were added again, by a format 1 retry or by `restoreDeferred`. */
  readonly restored = new Map<number, LivePayload>();
  readonly deletedPositions: number[] = [];
  deletesRetained = false;

  constructor(storedPosition: number) {
    this.storedPosition = storedPosition;
  }

  getText(position: number): string | undefined {
    const index = position - this.storedPosition;
    return index > 0 ? this.texts[index] : this.restored.get(position)?.text;
  }
}

/**
 * Unless it is evicted, a payload stays in memory for one full checkpoint interval, which is when results are usually
 * requested. Only those that are still live at a checkpoint are written to the store.
 */
export class Payloads {
  /** Set by whoever reads the ledger for this state's queries and commands. */
  loaded: LoadedPayloads | undefined;
  /** Set by whoever appends this state's events. Payloads up to this position can be read from the ledger. */
  durablePosition = 0;
  /** Live payloads that are in no checkpoint, by ascending position; see `deferAfter`. */
  readonly deferred = new Map<number, LivePayload>();
  readonly #checkpoint: Checkpoint;
  #recent = new Generation(0);
  #recentBefore = this.#recent;

  constructor(checkpoint: Checkpoint) {
    this.#checkpoint = checkpoint;
  }

  /** Returns the reference for a row: `position`, or undefined if the event has no payload. */
  add(position: number, tenantId: string, text: string | undefined): number | undefined {
    if (text === undefined) return undefined;
    const { storedPosition, texts, tenantIds, restored } = this.#recent;
    const index = position - storedPosition;
    if (index > 0) [texts[index], tenantIds[index]] = [text, tenantId];
    else restored.set(position, { position, tenantId, text });
    return position;
  }

  /** Call when live state no longer refers to the payload. */
  release(position: number | undefined): void {
    if (position === undefined) return;
    const { storedPosition, tenantIds, restored, deletedPositions } = this.#recent;
    if (position > storedPosition) return void (tenantIds[position - storedPosition] = undefined);
    if (this.deferred.delete(position)) return;
    restored.delete(position);
    deletedPositions.push(position);
  }

  /**
   * Frees a payload that has been released and will rarely be read, before the garbage collector copies it to the old
   * generation. By default, only a large one. It keeps one that the next checkpoint writes, as after `retainForRetry`.
   */
  evict(position: number | undefined, minChars = LARGE_CHARS): void {
    if (position === undefined || position > this.durablePosition) return;
    const isRecent = position > this.#recent.storedPosition;
    const { storedPosition, texts, tenantIds } = isRecent ? this.#recent : this.#recentBefore;
    const index = position - storedPosition;
    // V8 converts a negative index to a string, which takes longer than the rest of the fold's work on a payload.
    if (index <= 0 || (isRecent && tenantIds[index] !== undefined)) return;
    if ((texts[index]?.length ?? 0) >= minChars) texts[index] = undefined;
  }

  /** A format 1 `ExecutionRetried` does not repeat the input, so it stays readable until `releaseRetained`. */
  retainForRetry(position: number): void {
    this.add(position, RETAINED_FOR_RETRY, this.getText(position));
  }

  releaseRetained(): void {
    this.#recent.deletesRetained = true;
  }

  /** For a live payload, which may be `ERASED`. */
  getText(position: number): string {
    return this.#getRecent(position) ?? this.#checkpoint.getPayload(position);
  }

  /** For a live payload. Undefined if there is none, or it was erased. */
  getContent(position: number | undefined): string | undefined {
    return position === undefined ? undefined : this.getText(position) || undefined;
  }

  /** For a payload that is no longer live. Undefined if it has to be read from the ledger, where it is durable. */
  findReleased(position: number): string | undefined {
    return this.#getRecent(position) ?? this.loaded?.get(position);
  }

  listChanges(): PayloadChanges {
    const { storedPosition, texts, tenantIds, restored, deletedPositions, deletesRetained } = this.#recent;
    const added = [...restored.values()];
    tenantIds.forEach((tenantId, index) => {
      if (tenantId !== undefined) added.push({ position: storedPosition + index, tenantId, text: texts[index]! });
    });
    return { deletedPositions, added, deletesRetained };
  }

  /** Moves the live payloads after `position` from the next checkpoint to `deferred`. Call it just before a save. */
  deferAfter(position: number): void {
    const { storedPosition, tenantIds } = this.#recent;
    for (const payload of this.listChanges().added) {
      if (payload.position <= position) continue;
      this.deferred.set(payload.position, payload);
      tenantIds[payload.position - storedPosition] = undefined;
    }
  }

  /** Adds the deferred payloads to the next checkpoint. */
  restoreDeferred(): void {
    for (const { position, tenantId, text } of this.deferred.values()) this.add(position, tenantId, text);
    this.deferred.clear();
  }

  /** `position` is that of the checkpoint. */
  markStored(position: number): void {
    [this.#recentBefore, this.#recent] = [this.#recent, new Generation(position)];
  }

  #getRecent(position: number): string | undefined {
    return this.#recent.getText(position) ?? this.#recentBefore.getText(position) ?? this.deferred.get(position)?.text;
  }
}
