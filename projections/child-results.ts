// Copies of the results that an unfinished parent needs after retention has removed its children. A chunk is the payload
// of one `ChildResultsRetained`. Pages list the chunks, and are read from the checkpoint, so the copies use no heap.
import type { EventData } from "../src/events/catalog.ts";
import type { Payloads } from "./payloads.ts";
import { ColdTable, joinKey } from "./tables.ts";
import type { Checkpoint } from "./tables.ts";

/** A page covers this many consecutive child indexes, and a chunk belongs to one page. */
export const CHILDREN_PER_RESULT_PAGE = 256;

/** The index of each child in the payload at `position`. It is null once a retry has replaced that child's result. */
type ResultChunk = readonly [position: number, childIndexes: readonly (number | null)[]];

export interface ResultRef {
  readonly position: number;
  /** In the payload's `children`. */
  readonly offset: number;
}

/** The fields of a child group's row. Both totals are absent unless it has a chunk. */
export interface ResultOwner {
  readonly id: number;
  readonly total: number;
  retainedCount?: number | undefined;
  retainedBytes?: number | undefined;
}

function getPageKey({ id }: ResultOwner, childIndex: number): string {
  return joinKey(String(id), String(Math.floor(childIndex / CHILDREN_PER_RESULT_PAGE)));
}

/** After each change, the caller marks the owner's row as dirty. */
export class ChildResults {
  readonly pages: ColdTable<{ readonly chunks: readonly ResultChunk[] }>;
  readonly #payloads: Payloads;

  constructor(checkpoint: Checkpoint, payloads: Payloads) {
    this.pages = new ColdTable("child-results", checkpoint);
    this.#payloads = payloads;
  }

  /** The copies in the page that covers `childIndex`, by child index. */
  getPage(owner: ResultOwner, childIndex: number): Map<number, ResultRef> {
    const refs = new Map<number, ResultRef>();
    for (const [position, childIndexes] of this.#listChunks(owner, childIndex))
      for (const [offset, index] of childIndexes.entries()) if (index !== null) refs.set(index, { position, offset });
    return refs;
  }

  addChunk(owner: ResultOwner, data: EventData<"ChildResultsRetained">, position: number, payload?: string): void {
    const { tenantId, childIndexes, bytes } = data;
    const chunks = [...this.#listChunks(owner, childIndexes[0]!), [position, childIndexes] as const];
    this.pages.put(getPageKey(owner, childIndexes[0]!), { chunks });
    this.#payloads.add(position, tenantId, payload);
    owner.retainedCount = (owner.retainedCount ?? 0) + childIndexes.length;
    owner.retainedBytes = (owner.retainedBytes ?? 0) + bytes;
  }

  deleteResult(owner: ResultOwner, childIndex: number): void {
    if (!this.getPage(owner, childIndex).has(childIndex)) return;
    const chunks = this.#listChunks(owner, childIndex).map(([position, childIndexes]): ResultChunk => [
      position,
      childIndexes.map((index) => (index === childIndex ? null : index)),
    ]);
    this.pages.put(getPageKey(owner, childIndex), { chunks });
    owner.retainedCount! -= 1;
  }

  deleteAll(owner: ResultOwner): void {
    if (owner.retainedBytes === undefined) return;
    for (let childIndex = 0; childIndex < owner.total; childIndex += CHILDREN_PER_RESULT_PAGE) {
      const chunks = this.#listChunks(owner, childIndex);
      for (const [position] of chunks) this.#payloads.release(position);
      if (chunks.length > 0) this.pages.delete(getPageKey(owner, childIndex));
    }
    owner.retainedCount = owner.retainedBytes = undefined;
  }

  #listChunks(owner: ResultOwner, childIndex: number): readonly ResultChunk[] {
    return (owner.retainedBytes && this.pages.get(getPageKey(owner, childIndex))?.chunks) || [];
  }
}
